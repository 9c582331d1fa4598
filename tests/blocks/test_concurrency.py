"""Calls from several threads, and from joblib workers, are right and do not hang."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from threadpoolctl import threadpool_info

from screenfit._blocks.scheduler import limit_blas


def test_threads_and_joblib_workers(monkeypatch):
    pytest.importorskip("joblib")
    monkeypatch.delenv("SCREENFIT_DEVICE", raising=False)
    ways = ["threading", "loky"]
    if "fork" in multiprocessing.get_all_start_methods():
        ways.append("multiprocessing")
        monkeypatch.setenv("JOBLIB_START_METHOD", "fork")
    done = subprocess.run(
        [sys.executable, "-m", "tests.concurrent_calls", *ways],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["threads", *ways]


def test_blas_is_restored_when_the_first_caller_in_is_not_the_last_out():
    entered, may_leave = threading.Event(), threading.Event()

    def later_caller():
        with limit_blas():
            entered.set()
            may_leave.wait(30)

    with limit_blas():  # which loads every BLAS
        pass
    before = threadpool_info()
    with ThreadPoolExecutor(1) as pool:
        with limit_blas():
            pool.submit(later_caller)
            assert entered.wait(30)
        may_leave.set()
    assert threadpool_info() == before
