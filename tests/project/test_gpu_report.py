"""The GPU report's own logic, on made-up tests, benchmarks and tools. No GPU is involved."""

import ast
import sys
import time

import pytest

from benchmarks import gpu_report
from benchmarks.__main__ import GPU_SUITES

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the report uses process groups")

TROUBLED = """
import sys, time, types, pytest

def test_fails():
    assert 1 + 1 == 3, "the sum is off"
def test_hangs():
    time.sleep(600)
def test_breaks_the_context():
    def fail():
        raise RuntimeError("illegal address")
    runtime = types.SimpleNamespace(deviceSynchronize=fail)
    sys.modules["cupy"] = types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime))
def test_has_a_new_process():
    assert "cupy" not in sys.modules
def test_skips():
    pytest.skip("no reason")
"""

CUT_OFF = """
import os, signal, time, pytest

@pytest.mark.parametrize("case", ["first", "after the first cases of the others"])
def test_fails(case):
    assert False
def test_is_cut_off():
    assert "test_fails" in open(__file__.replace("test_made_up.py", "out/report.md")).read()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)
def test_never_starts():
    pass
"""


@pytest.fixture
def run_report(tmp_path, monkeypatch):
    """Run the command with a made-up card, and give its exit status and report."""
    monkeypatch.setattr(gpu_report, "CARD", "print('1 x Made-up card, 1 GiB, driver 0')")
    monkeypatch.setattr(gpu_report, "GRACE_SECONDS", 0.2)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")

    def run(*arguments, tests=""):
        (path := tmp_path / "test_made_up.py").write_text(tests)
        chosen = ["--tests", str(path), "--kernel-tests", str(path)]
        status = gpu_report.main([str(tmp_path / "out"), *chosen, *arguments])
        return status, (tmp_path / "out" / "report.md").read_text()

    return run


def test_the_tests_carry_on_past_a_failure_a_hang_and_a_broken_context(run_report, tmp_path):
    status, text = run_report("--steps=tests", "--workers=1", "--hang-seconds=2", tests=TROUBLED)
    assert status == 1
    for expected in ["Made-up card", "numpy ", "the sum is off", "1 passed, 3 failed, 1 skipped"]:
        assert expected in text
    left = (tmp_path / "out" / "tests-left.txt").read_text().split()
    names = [test.rpartition("::")[2] for test in left]
    assert names == ["test_fails", "test_hangs", "test_breaks_the_context"]
    assert all(f"**FAILED** `{test}`" in text for test in left)
    assert "in test_hangs" in (tmp_path / "out" / "tests.log").read_text()


def test_a_run_that_is_cut_off_says_how_far_it_got(run_report):
    status, text = run_report("--steps=tests", "--workers=0", tests=CUT_OFF)
    assert status == 1
    assert "1 of 4 tests" in text
    assert "test_is_cut_off" in text.partition("Still running")[2]
    assert "the 4 that failed or did not run" in text


def test_benchmarks_keep_their_rows_and_carry_on_within_the_limit(run_report, monkeypatch):
    programs = {
        "screen": "print('| first | row |'); raise ValueError('answers differ')",
        "scan": "from signal import *; signal(SIGTERM, SIG_IGN); print('| second |'); pause()",
        "batch": "print('| Work | Peer |'); print('| third |')",
    }
    monkeypatch.setattr(
        gpu_report, "benchmark_command", lambda case: [sys.executable, "-Sc", programs[case]]
    )
    start = time.monotonic()
    status, text = run_report("--steps=benchmarks", "--minutes=0.1", "--cases", *programs)
    assert time.monotonic() - start < 60
    assert status == 1
    rows = [line.split()[1] for line in text.partition("**")[0].splitlines() if line[:2] == "| "]
    assert rows == ["Work", "first", "screen", "second", "scan", "third"]
    assert "answers differ" in text
    assert "scan was stopped at its time limit" in text


@pytest.mark.parametrize("errors", [0, 2])
def test_the_sanitizers_verdict_counts(run_report, tmp_path, monkeypatch, errors):
    monkeypatch.setattr(gpu_report, "SANITIZER_TOOLS", ["memcheck"])
    monkeypatch.setenv("PATH", str(tmp_path))
    (tool := tmp_path / "compute-sanitizer").write_text(
        f'#!/bin/sh\nshift 4; "$@"\necho "========= ERROR SUMMARY: {errors} errors"\n'
        f"exit {99 * bool(errors)}\n"
    )
    tool.chmod(0o755)
    status, text = run_report("--steps=sanitizer", tests="def test_kernel(): pass")
    assert status == bool(errors)
    assert f"ERROR SUMMARY: {errors} errors" in text
    assert "1 passed" in text


def test_without_a_card_the_report_says_why(run_report, monkeypatch):
    monkeypatch.setattr(gpu_report, "CARD", "raise RuntimeError('no driver')")
    status, text = run_report()
    assert status == 1
    assert "RuntimeError: no driver" in text


def test_every_gpu_benchmark_is_in_the_report():
    cases = []
    for suite in GPU_SUITES:  # which cannot be imported without CuPy
        last = ast.parse((gpu_report.ROOT / "benchmarks" / f"{suite}.py").read_text()).body[-1]
        cases += [key.value for key in last.value.keys]
    assert sorted(cases) == sorted(gpu_report.CASES)
