"""What is particular to CuPy's arrays as input: streams, a second GPU, scalars and lists."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import screenfit as sf
from screenfit._backend.devices import to_host
from screenfit._screen.tabulate import Tabulator

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.integers(0, 3, (200, 40)).astype(float), RANDOM.normal(size=200)
GROUPS = np.arange(200) % 4


def test_the_stream_that_the_caller_uses_is_current_afterwards(cupy):
    stream = cupy.cuda.Stream().use()
    try:
        sf.screen(cupy.asarray(X), GROUPS), sf.scan(cupy.asarray(X), Y)
        assert cupy.cuda.get_current_stream() == stream
    finally:
        cupy.cuda.Stream.null.use()


@pytest.mark.parametrize("chunks", [(200, 10), (50, 40)])
def test_dask_works_on_the_callers_stream(cupy, monkeypatch, chunks):
    da, count, streams = pytest.importorskip("dask.array"), Tabulator.count, set()

    def noting(function):
        def noted(*arguments):
            streams.add(cupy.cuda.get_current_stream().ptr)
            return function(*arguments)

        return noted

    monkeypatch.setattr(Tabulator, "count", noting(count))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        lazy = da.from_array(X, chunks).map_blocks(noting(cupy.asarray), meta=cupy.empty((0, 0)))
        found = sf.screen(lazy, GROUPS)
        assert streams == {stream.ptr}
        assert cupy.cuda.get_current_stream() == stream
    assert_allclose(to_host(found.statistic), sf.screen(X, GROUPS).statistic)


WITH_ARRAYS = {
    "weights": lambda on: sf.ols(on(X[:, :3]), on(Y), weights=on(GROUPS + 1)).coef,
    "by": lambda on: sf.ols(on(X[:, :3]), on(Y), by=on(GROUPS)).coef,
    "keys": lambda on: sf.ols(on(X[:, :3]), on(Y), by=[on(GROUPS // 2), on(GROUPS % 2)]).coef,
    "prune": lambda on: sf.screen(on(X), on(GROUPS), prune=0.1, device="cpu").selected,
    "strata": lambda on: sf.screen(on(X), on(Y > 0), strata=on(GROUPS)).pvalue,
    "covariates": lambda on: sf.scan(on(X), on(Y), covariates=on(GROUPS)).pvalue,
    "a dict": lambda on: sf.screen({"a": on(X[:, 0]), "b": on(Y)}, on(GROUPS)).statistic,
    "a formula": lambda on: sf.ols("y ~ x", data={"x": on(X[:, 0]), "y": on(Y)}).coef,
    "a list": lambda on: sf.scan([on(row) for row in X], on(Y)).coef,
    "keep": lambda on: sf.screen(on(X), GROUPS, keep=on(np.array(3))).selected,
    "keep to fit": lambda on: sf.screen_and_fit(on(X), Y, keep=on(np.array(3))).selected,
    "missing_value": lambda on: sf.scan(on(X), Y, missing_value=on(np.array(2.0))).n_obs,
}


@pytest.mark.parametrize("gpu", [0, 1])
@pytest.mark.parametrize("call", WITH_ARRAYS)
def test_any_argument_may_be_on_any_gpu(cupy, call, gpu):
    if gpu >= cupy.cuda.runtime.getDeviceCount():
        pytest.skip("this needs two GPUs")

    def upload(array):
        with cupy.cuda.Device(gpu):
            return cupy.asarray(array)

    assert_allclose(to_host(WITH_ARRAYS[call](upload)), WITH_ARRAYS[call](np.asarray), rtol=1e-9)


def test_a_screener_gives_the_frames_that_set_output_asks_for(cupy):
    screener = sf.Screener(3).set_output(transform="pandas")
    pd.testing.assert_frame_equal(
        screener.fit_transform(cupy.asarray(X), GROUPS), screener.fit_transform(X, GROUPS)
    )


@pytest.mark.parametrize("call", ["screen", "scan", "screen_and_fit"])
def test_a_csr_matrix_may_be_larger_than_the_free_memory(backend, cupy, call):
    rng = np.random.default_rng(1)
    matrix = sparse.csr_matrix(rng.random((100, 30_000)) < 0.4, dtype=float)
    y = matrix[:, 7].toarray()[:, 0] + rng.normal(size=100) / 4
    given, pool = backend.sparse(matrix), cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 8 * matrix.nnz)
    try:
        found = getattr(sf, call)(given, y).pvalue
    finally:
        pool.set_limit(0)
    assert_allclose(to_host(found), getattr(sf, call)(matrix, y).pvalue, rtol=1e-9)
