"""NumPy's dtypes in CUDA C."""

import numpy as np


def c_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return {4: "float", 8: "double"}[dtype.itemsize]
    width = {1: "char", 2: "short", 4: "int", 8: "long long"}[dtype.itemsize]
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {width}"
