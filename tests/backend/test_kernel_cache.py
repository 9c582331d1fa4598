"""Numba's cache on disk never serves stale machine code, and never makes a call fail."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import screenfit
from screenfit._backend.cpu import kernel

PROBE = """
from ..limit import LIMIT
from . import kernel

@kernel
def probe():
    return LIMIT
"""


def test_a_change_in_another_file_reaches_a_cached_kernel(tmp_path):
    package = tmp_path / "screenfit"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(screenfit.__file__).parent, package, ignore=ignore)
    (package / "_backend" / "cpu" / "probe.py").write_text(PROBE)
    script = (
        "from screenfit._backend.cpu.probe import probe;"
        "print(probe(), sum(probe.stats.cache_hits.values()))"
    )

    def value_and_cache_hits(limit):
        (package / "_backend" / "limit.py").write_text(f"LIMIT = {limit}\n")
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
        return tuple(map(int, printed.split()))

    assert [value_and_cache_hits(limit) for limit in (1, 1, 22)] == [(1, 0), (1, 1), (22, 0)]


def test_kernels_run_where_no_cache_folder_can_be_found():
    # Numba finds no place to cache a function without a file, as in a read-only container.
    assert kernel(eval("lambda x: x + 1"))(1) == 2


def test_kernels_run_when_the_disk_is_full(monkeypatch):
    attempts = []

    def save(*arguments):
        attempts.append(arguments)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", save)
    assert kernel(lambda x: x + 1)(1) == 2
    assert attempts
