"""The block scheduler and the choice of device."""

import _thread
import io
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import screenfit as sf
from screenfit._backend.devices import CPU, choose_device
from screenfit._blocks.scheduler import Scheduler, _thread_pools
from tests.reference import assert_same_screen, mixed_columns


@pytest.mark.parametrize("count", [1, 2, 7, 1000, 100_003])
@pytest.mark.parametrize("item_bytes", [1, 5000, 10**9])
def test_blocks_cover_everything_once_within_the_work_space(backend, count, item_bytes):
    scheduler = Scheduler(backend.device)
    blocks = scheduler.split(count, item_bytes)
    assert [0, *(block.stop for block in blocks)] == [*(block.start for block in blocks), count]
    widest = max(block.stop - block.start for block in blocks)
    assert widest == 1 or widest * item_bytes * scheduler.workers <= backend.device.work_bytes()


def test_results_come_in_order_with_few_blocks_in_flight(backend):
    scheduler, loaded, ahead = Scheduler(backend.device), [], []

    def work(block):
        time.sleep(0.002 * (block % 3))
        return block * 2

    def collect(block, result):
        assert result == 2 * block == 2 * len(ahead)
        ahead.append(len(loaded) - block)

    scheduler.run(work, range(200), collect, lambda block: loaded.append(block) or block)
    assert len(ahead) == 200
    assert max(ahead) <= 2 * scheduler.workers + 1


@pytest.mark.parametrize("failure", ["load", "work", "interrupt"])
def test_a_failure_stops_the_run_and_its_threads(backend, failure):
    before, started = threading.active_count(), []

    def step(name, block):
        if block == 3 and failure == name:
            raise OSError("disk gone")
        if block == 3 and (failure, name) == ("interrupt", "work"):
            _thread.interrupt_main()
        time.sleep(0.001)
        started.append(block)
        return block

    with pytest.raises(KeyboardInterrupt if failure == "interrupt" else OSError):
        Scheduler(backend.device).run(
            lambda block: step("work", block), range(5000), load=lambda block: step("load", block)
        )
    assert threading.active_count() == before
    assert max(started) < 200


def test_n_jobs_caps_threads_and_blas_is_restored():
    def blas_threads():
        return [one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas"]

    before = blas_threads()
    seen = Scheduler(CPU, 1).run(lambda *_: (threading.get_ident(), max(blas_threads())), range(4))
    assert set(seen) == {(threading.get_ident(), 1)}
    assert blas_threads() == before


def test_each_worker_limits_openmp_for_itself():
    pytest.importorskip("sklearn.cluster")  # which loads an OpenMP runtime
    _thread_pools.cache_clear()

    def openmp_threads(*_):
        return max(one["num_threads"] for one in threadpool_info() if one["user_api"] == "openmp")

    before = openmp_threads()
    assert set(Scheduler(CPU, 2).run(openmp_threads, range(4))) == {1}
    assert openmp_threads() == before


def test_one_job_means_one_thread_between_the_passes_too():
    with Scheduler(CPU, 1).activate():
        assert {one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas"} == {1}


def test_calls_from_several_threads_agree(backend, limit_work_space):
    X, y = mixed_columns()
    expected = sf.screen(X, y, device="cpu")
    limit_work_space(20_000)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: sf.screen(backend(X), y), range(4)):
            assert_same_screen(found, expected)


@pytest.mark.parametrize(
    ("terminal", "progress", "shown"),
    [(True, True, True), (True, False, False), (False, True, False)],
)
def test_progress_shows_only_to_someone_watching(monkeypatch, terminal, progress, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr("screenfit._blocks.scheduler.PROGRESS_DELAY_SECONDS", 0)
    Scheduler(CPU, progress=progress).run(lambda *_: None, range(9))
    assert ("0/9" in stream.getvalue()) == shown


def test_without_a_gpu_cuda_raises_and_auto_falls_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "screenfit._backend.cuda.device", None)
    X, y = mixed_columns()
    assert sf.screen(X, y, device="auto").device == "cpu"
    with pytest.raises(RuntimeError, match=r"device='cuda:1' needs a working GPU.*'cuda13' extra"):
        sf.screen(X, y, device="cuda:1")
    monkeypatch.setenv("SCREENFIT_DEVICE", "cuda")
    with pytest.raises(RuntimeError, match="SCREENFIT_DEVICE='cuda'"):
        sf.screen(X, y)
    assert choose_device("cpu", CPU) is CPU


def test_results_come_back_where_the_input_lives(backend):
    X, y = mixed_columns()
    pulled = sf.screen(backend(X), backend(y), device="cpu")
    pushed = sf.screen(X, y, device=backend.device)
    assert (pulled.device, pushed.device) == ("cpu", backend.device.name)
    assert isinstance(pushed.score, np.ndarray)
    np.testing.assert_allclose(backend.host(pulled.score), pushed.score)


def test_import_is_light_and_small_calls_compile_nothing():
    script = """
import sys
import screenfit as sf
assert not {"numpy", "scipy", "pandas", "numba"} & set(sys.modules)
import numpy as np
rng = np.random.default_rng(0)
X, y = rng.integers(0, 2, (320, 2000)), rng.integers(0, 2, 320)
for method in ("lr", "chi2", "ig", "kolmogorov", "correlation"):
    sf.screen(X, y, method=method)
    sf.screen(rng.normal(size=(100, 500)), y[:100], method=method)
sf.ols(rng.normal(size=(100, 5)), y[:100]).pvalue
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_small_jobs_are_not_spread_over_every_core(monkeypatch):
    monkeypatch.setattr("screenfit._blocks.scheduler.available_cores", lambda: 64)
    scheduler = Scheduler(CPU)
    assert len(scheduler.split(20_000, 100, scanned_bytes=2000)) == 2
    assert len(scheduler.split(20_000, 100, scanned_bytes=200_000)) > 60
