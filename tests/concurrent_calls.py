"""Calls the package from threads and joblib workers, in a process that a test can time out."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import scipy.linalg  # noqa: F401  (so that its BLAS is among those compared)
from joblib import Parallel, delayed
from numpy.testing import assert_allclose
from scipy import sparse
from threadpoolctl import threadpool_info

import screenfit as sf
from screenfit._backend import devices, dispatch

RNG = np.random.default_rng(0)
X = RNG.integers(0, 3, (400, 600), dtype=np.int8)
FLOATS, Y = RNG.normal(size=(400, 60)), RNG.integers(0, 2, 400)
FRAME = pd.DataFrame(
    {"amount": FLOATS[:, 0].astype(str), "word": np.array(["a", "b"])[X[:, 0] % 2]}
)
CALLS = [
    lambda: sf.screen(X, Y).log_pvalue,
    lambda: sf.screen(sparse.csr_array(X), Y, method="chi2", n_jobs=1).log_pvalue,
    lambda: sf.screen(FRAME, Y).log_pvalue,
    lambda: sf.scan(X, FLOATS[:, 0], covariates=FLOATS[:, 1:3]).tvalue,
    lambda: sf.ols(FLOATS[:, 1:], FLOATS[:, 0]).tvalue,
    lambda: sf.screen_and_fit(X, Y, splits=2).log_pvalue,
]


def blas_threads():
    return {
        one["filepath"]: one["num_threads"]
        for one in threadpool_info()
        if one["user_api"] == "blas"
    }


def answer(number, kernels):
    """The result of one call, made in many blocks, and whether BLAS was left as it was."""
    dispatch.FORCED, devices.WORK_BYTES = kernels, 1 << 20
    before = blas_threads()
    return CALLS[number % len(CALLS)](), blas_threads() == before


def in_threads(jobs, kernels):
    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(answer, jobs, [kernels] * len(jobs)))


def main(ways):
    before, jobs = blas_threads(), range(2 * len(CALLS))
    # Threads come first, and so race to import modules and to load kernels.
    found = {"threads": in_threads(jobs, True)}
    for way in ways:
        found[way] = Parallel(2, backend=way)(delayed(answer)(job, True) for job in jobs)
    expected = [answer(job, False)[0] for job in range(len(CALLS))] * 2
    for way, answers in found.items():
        for (values, restored), right in zip(answers, expected, strict=True):
            assert_allclose(values, right, rtol=1e-7, atol=1e-9, err_msg=way)
            assert restored or way.startswith("thread"), way  # threads see each other's limit
    assert blas_threads() == before, (before, blas_threads())
    print(*found)


if __name__ == "__main__":
    from tests import concurrent_calls  # so that workers find `answer` by name

    concurrent_calls.main(sys.argv[1:])
