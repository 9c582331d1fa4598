"""Fixtures shared by the CPU and GPU suites."""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from screenfit._backend import dispatch
from screenfit._backend.devices import Device
from screenfit._blocks import Scheduler
from screenfit._data.stores import Store

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts background jobs with interrupts ignored, and some tests send one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("SCREENFIT_DATA")
    if not folder:
        pytest.skip("set SCREENFIT_DATA to the folder of public data (see docs/data.md)")
    return Path(folder)


@pytest.fixture(params=[False, True], ids=["portable", "fused"])
def kernels(request, backend, monkeypatch):
    """Run a test with the fused kernels forbidden, then forced."""
    if request.param and backend.device.kernels is None:
        pytest.skip("this backend has no fused kernels")
    monkeypatch.setattr(dispatch, "FORCED", request.param)


@pytest.fixture
def limit_work_space(backend, monkeypatch):
    """Call this with a number of bytes, so that small inputs take many blocks.

    The test fails if nothing was then cut into several blocks or sections, unless it passes
    `divides=False` because it compares sizes on both sides of that point.
    """
    counts, required = [], []

    def counting(cut):
        def counted(*arguments, **options):
            found = list(cut(*arguments, **options))
            counts.append(len(found))
            return found

        return counted

    def limit(size, divides=True):
        for kind in {Device, type(backend.device)}:
            monkeypatch.setattr(kind, "work_bytes", lambda self: size)
        if not required:
            monkeypatch.setattr(Scheduler, "split", counting(Scheduler.split))
            monkeypatch.setattr(Store, "chunk_groups", counting(Store.chunk_groups))
            monkeypatch.setattr(Store, "cut", counting(Store.cut))
        required.append(divides)

    yield limit
    assert not any(required) or max(counts, default=0) > 1, "the limit divided nothing"
