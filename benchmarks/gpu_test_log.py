"""A pytest plugin that writes each failure to a report at once, and outlives hung workers."""

import faulthandler
import os
import signal
import sys
import time
from collections import Counter, defaultdict
from itertools import count
from pathlib import Path

import pytest

PROGRESS_EVERY = 100
TRACEBACK_LINES = 40


def pytest_addoption(parser):
    parser.addoption("--report", type=Path, help="the Markdown file to append to")
    parser.addoption("--run-name", default="tests", help="names the list of tests left to run")
    parser.addoption("--hang-seconds", type=float, default=120, help="ends a worker's process")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(Watchdog(config.option.hang_seconds))
    else:
        config.pluginmanager.register(Log(config.option.report, config.option.run_name))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Each function's first case, then each one's second, so that a short run still tries all."""
    turns = defaultdict(count)
    items.sort(key=lambda item: next(turns[item.nodeid.partition("[")[0]]))


class Watchdog:
    """Ends a worker that cannot go on. pytest-xdist fails its test, and starts a new worker."""

    def __init__(self, seconds):
        self.seconds, self.stderr = seconds, os.dup(2)  # pytest captures number 2 during a test

    def pytest_runtest_logstart(self):
        faulthandler.dump_traceback_later(self.seconds, exit=True, file=self.stderr)

    def pytest_runtest_logfinish(self):
        # After an illegal access, every CUDA call in the process fails.
        if cupy := sys.modules.get("cupy"):
            try:
                cupy.cuda.runtime.deviceSynchronize()
            except RuntimeError as error:
                os.write(self.stderr, f"\nThe CUDA context is broken: {error}\n".encode())
                os._exit(1)
        faulthandler.cancel_dump_traceback_later()


class Log:
    def __init__(self, path, name):
        self.path, self.left_path = path, path.with_name(f"{name}-left.txt")
        self.start, self.tests, self.running, self.outcomes = time.monotonic(), [], set(), {}
        signal.signal(signal.SIGTERM, self.cut_off)

    def write(self, text):
        with self.path.open("a", encoding="utf-8") as report:
            print(text, file=report)

    def pytest_collection_finish(self, session):
        self.tests = [item.nodeid for item in session.items]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self.tests = ids

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logstart(self, nodeid):
        self.running.add(nodeid)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            lines = report.longreprtext.splitlines()
            if len(lines) > TRACEBACK_LINES:
                lines[8 : 8 - TRACEBACK_LINES] = ["..."]
            self.write("\n".join([f"\n**FAILED** `{report.nodeid}`\n\n```", *lines, "```\n"]))
        elif report.passed and report.when != "call":
            return
        is_new = report.nodeid not in self.outcomes
        self.outcomes[report.nodeid] = report.outcome
        self.running.discard(report.nodeid)
        if is_new and len(self.outcomes) % PROGRESS_EVERY == 0:
            self.write(f"- {self.tally()}")

    def tally(self):
        counts = Counter(self.outcomes.values())
        outcomes = ", ".join(f"{counts[one]} {one}" for one in ("passed", "failed", "skipped"))
        seconds = time.monotonic() - self.start
        return f"{len(self.outcomes)} of {len(self.tests)} tests in {seconds:.0f} s: {outcomes}"

    def pytest_sessionfinish(self):
        self.write(f"\n**{self.tally()}.**")
        for test in sorted(self.running):
            self.write(f"- Still running: `{test}`")
        left = [test for test in self.tests if self.outcomes.get(test, "failed") == "failed"]
        self.left_path.write_text("".join(f"{test}\n" for test in left), encoding="utf-8")
        if left:
            self.write(f"\n{self.left_path.name} lists the {len(left)} that failed or did not run.")

    def cut_off(self, number, _):
        self.pytest_sessionfinish()
        os._exit(128 + number)
