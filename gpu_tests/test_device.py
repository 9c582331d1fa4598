"""What only a GPU can show: streams, memory limits, streaming and large inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import screenfit as sf
from screenfit._backend.devices import to_host
from tests.reference import assert_same_screen

CALLS = {
    "screen": lambda X, y, **options: sf.screen(X, y > 0, **options).log_pvalue,
    "permutations": lambda X, y, **options: (
        sf.screen(X, y > 0, permutations=64, **options).perm_pvalue
    ),
    "scan": lambda X, y, **options: sf.scan(X, y, **options).tvalue,
    "guarded scan": lambda X, y, **options: sf.scan(X, y > 0, **options).tvalue,
    "scan_hits": lambda X, y, **options: sf.scan_hits(X, y, top=50, **options).tvalue,
    "count_tables": lambda X, y, **options: sf.count_tables(X, y > 0, **options)[-1],
    "screen_and_fit": lambda X, y, **options: sf.screen_and_fit(X, y, keep=20, **options).coef,
    "ols": lambda X, y, **options: sf.ols(X.reshape(-1, 1000, 8), y[:1000], **options).tvalue,
}


@pytest.fixture(scope="module")
def genotypes():
    rng = np.random.default_rng(0)
    return rng.integers(0, 3, (4000, 50_000), dtype=np.int8), rng.normal(size=4000)


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "auto"])
def test_host_input_runs_on_the_gpu_and_comes_back(cupy, genotypes, device):
    X, y = genotypes[0][:, :999], genotypes[1]
    result = sf.screen(X, y, device=device)
    assert result.device == "cuda:0"
    assert isinstance(result.pvalue, np.ndarray)
    assert_same_screen(result, sf.screen(X, y, device="cpu"))


def test_a_gpu_that_is_not_there_is_named(cupy):
    with pytest.raises(RuntimeError, match="numbered from 0"):
        sf.screen([0, 1], [0, 1], device="cuda:99")


@pytest.mark.parametrize("view", [np.s_[:, :], np.s_[::-2, 5:], np.s_[:, ::3], np.s_[None, :, :]])
@pytest.mark.parametrize("order", "CF")
def test_staged_uploads_are_exact(backend, genotypes, order, view):
    X = np.asarray(genotypes[0], order=order)[view]
    assert_array_equal(backend.host(backend(X)), X)


@pytest.mark.parametrize("call", CALLS)
def test_a_capped_pool_gives_the_same_answer(cupy, genotypes, call):
    X, y = genotypes
    expected, pool = CALLS[call](X, y, device="cpu"), cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + X.nbytes // 4)
    try:
        found = CALLS[call](X, y, device="cuda")
    finally:
        pool.set_limit(0)
    assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("call", CALLS)
def test_work_queued_on_the_callers_stream_is_waited_for(cupy, genotypes, limit_work_space, call):
    X, y = genotypes[0][:, :8000], genotypes[1]
    expected = CALLS[call](X, y, device="cpu")
    limit_work_space(32 << 20, divides=False)  # some calls then take several blocks
    with cupy.cuda.Stream(non_blocking=True) as stream:
        ready, busy = cupy.asarray(X), cupy.ones((8192, 8192))
        CALLS[call](ready, y)  # compiling would give the stream time to drain
        late = cupy.zeros_like(ready)
        stream.synchronize()
        for _ in range(4):
            busy @ busy
        late += ready
        assert not stream.done
        found = CALLS[call](late, y)
        assert isinstance(found, cupy.ndarray)
        assert_allclose(to_host(found), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("order", "CF")
def test_a_count_beyond_float32_is_exact(backend, kernels, order):
    rows = 2**24 + 5
    X, y = np.ones((rows, 2), np.int8, order), np.arange(rows) >= 2
    X[-2:] = 0
    assert_array_equal(backend.host(sf.count_tables(backend(X), y)[1]), [[0, 2], [2, 2**24 + 1]])


def test_a_second_gpu_is_used_when_it_is_named_or_holds_the_data(cupy, genotypes):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("this needs two GPUs")
    X, y = genotypes[0][:, :8000], genotypes[1]
    with cupy.cuda.Device(1):
        resident = cupy.asarray(X)
    for call in CALLS.values():
        expected, found = call(X, y, device="cpu"), call(resident, y)
        assert found.device.id == 1
        assert_allclose(to_host(found), expected, rtol=1e-9, atol=1e-9)
        assert_allclose(call(X, y, device="cuda:1"), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("order", "CF")
def test_more_cells_than_an_int32_can_index(cupy, genotypes, order):
    X, y = genotypes[0][:, :4999], genotypes[1] > 0
    wide = cupy.asarray(cupy.tile(cupy.asarray(X), (1, 220)), order=order)
    assert wide.size > 2**32
    found = sf.screen(wide, y).statistic.get().reshape(220, -1)
    assert_array_equal(found, np.tile(sf.screen(X, y, device="cpu").statistic, (220, 1)))
