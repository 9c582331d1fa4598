"""Without an extra, what needs it says which to install, and the rest works."""

import subprocess
import sys

WITHOUT_EXTRAS = """
import sys

class Absent:
    def find_spec(name, path, target=None):
        if name in ("sklearn", "matplotlib", "cupy", "dask", "distributed", "polars", "pyarrow"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Absent)
import numpy as np, pandas as pd
from screenfit import *

X, y = pd.DataFrame({"a": np.arange(40.0), "b": list("pqrs") * 10}), np.arange(40) % 3
for call in (Screener, screen(X, y).plot, ols(X, y).plot, lambda: screen(X, y, device="cuda")):
    try:
        call()
    except (ImportError, RuntimeError) as error:
        print(error)
"""


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delenv("SCREENFIT_DEVICE", raising=False)
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    extras = ["'sklearn' extra", "'plot' extra", "'plot' extra", "'cuda12' or 'cuda13' extra"]
    for message, extra in zip(done.stdout.splitlines(), extras, strict=True):
        assert extra in message
