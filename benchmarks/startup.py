"""What a new process pays: the import, and a first large call with and without compiled kernels."""

import os
import subprocess
import sys
import tempfile

from .harness import Comparison

SCRIPT = """
import time
start = time.perf_counter()
import screenfit as sf
times = [time.perf_counter() - start]
import numpy as np
rng = np.random.default_rng(0)
X, y = rng.integers(0, 3, (2000, 20_000), dtype=np.int8), rng.normal(size=2000)
stack = rng.normal(size=(200, 2000, 5))
if "weights" in "{call}":
    from scipy import sparse
    weights = sparse.random_array(X.shape, density=0.02, format="csr", rng=rng)
for _ in range(2):
    start = time.perf_counter()
    sf.{call}
    times.append(time.perf_counter() - start)
print(*times)
"""
CALLS = {
    "`screen`": "screen(X, y > 0)",
    "`screen` of sparse weights": "screen(weights, y > 0)",
    "`scan`": "scan(X, y)",
    "`ols`": "ols(stack, y[None])",
}


def in_new_process(call, cache):
    """The seconds of the import, the first call and the second."""
    command, environment = (
        [sys.executable, "-c", SCRIPT.format(call=call)],
        {"NUMBA_CACHE_DIR": cache},
    )
    return map(float, subprocess.check_output(command, env=os.environ | environment).split())


def startup():
    for name, call in CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            for when in ("after installing", "in a later process"):
                importing, first, second = in_new_process(call, cache)
                yield Comparison(f"first large {name} {when}", "the second", first, second)
    yield Comparison("`import screenfit`", "the limit", importing, 0.5, 1)


CASES = {"startup": startup}
