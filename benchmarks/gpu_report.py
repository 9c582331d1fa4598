"""Run the GPU tests and benchmarks within a time limit, and write a report as they go.

python -m benchmarks.gpu_report [FOLDER] [--steps tests benchmarks sanitizer] [--minutes 8]
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from threading import Thread

ROOT = Path(__file__).parent.parent
CASES = ["screen", "scan", "batch", "host", "crossover", "permutations"]  # least proved last
SHARES = {"tests": 3, "benchmarks": 2, "sanitizer": 2}  # of the time; what one leaves passes on
SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck"]
LIBRARIES = ("cupy", "torch", "numpy", "scipy", "numba", "array-api-compat", "pandas", "pytest")
GRACE_SECONDS = 3  # between asking a process to stop and killing it
TAIL_LINES = 25

CARD = """
from cupy.cuda import runtime
card = runtime.getDeviceProperties(0)
print(f"{runtime.getDeviceCount()} x {card['name'].decode()}, "
      f"{card['totalGlobalMem'] / 2**30:.0f} GiB, "
      f"compute capability {card['major']}.{card['minor']}, "
      f"CUDA runtime {runtime.runtimeGetVersion()}, driver {runtime.driverGetVersion()}")
"""


class Report:
    """report.md, which is on disk after each line, and a log of each process beside it."""

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.path = self.folder / "report.md"
        self.path.write_text("")

    def write(self, text):
        with self.path.open("a", encoding="utf-8") as report:
            print(text, file=report)
        print(text, flush=True)

    def run(self, name, command, seconds, quote=lambda line: False, **variables):
        """The command's exit status, or None if it was stopped. Some lines go into the report."""
        paths = [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]
        variables |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that its workers can be stopped with it
        )

        def copy_lines():
            with process.stdout, self._log(name).open("w", 1, encoding="utf-8") as log:
                for line in process.stdout:
                    log.write(line)
                    if quote(line):
                        self.write(line.rstrip())

        reader = Thread(target=copy_lines, daemon=True)
        reader.start()
        try:
            return process.wait(max(seconds - GRACE_SECONDS, 0))
        except subprocess.TimeoutExpired:
            return None
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            reader.join(1)

    def failure(self, name, status):
        """Why a process failed, with the end of its log."""
        reason = "was stopped at its time limit" if status is None else f"ended with {status}"
        lines = self._log(name).read_text(encoding="utf-8").splitlines()[-TAIL_LINES:]
        return "\n".join([f"\n**{name} {reason}.** The end of {name}.log:\n\n```", *lines, "```"])

    def _log(self, name):
        return self.folder / f"{name}.log"


def describe_machine(report):
    """Whether there is a card."""
    installed = {f"{one.name} {one.version}".replace("_", "-") for one in metadata.distributions()}
    libraries = ", ".join(sorted(one for one in installed if one.startswith(LIBRARIES)))
    report.write(f"# GPU report, {time.strftime('%Y-%m-%d %H:%M')}\n")
    report.write(f"{os.cpu_count()} CPU cores, Python {sys.version.split()[0]}, {libraries}\n")
    status = report.run("card", [sys.executable, "-c", CARD], 30, lambda line: " GiB, " in line)
    if status != 0:
        report.write(report.failure("card", status))
    return status == 0


def run_pytest(report, name, seconds, arguments, wrapper=(), **variables):
    plugin = ["-p", "benchmarks.gpu_test_log", f"--report={report.path}", f"--run-name={name}"]
    command = [*wrapper, sys.executable, "-m", "pytest", *plugin, "-q", "--tb=short", *arguments]
    known = len(report.path.read_text(encoding="utf-8"))
    status = report.run(
        name,
        command,
        seconds,
        lambda line: line.startswith("=========") and "SUMMARY" in line,  # the sanitizer's
        SCREENFIT_REQUIRE_GPU="1",
        OPENBLAS_NUM_THREADS="1",
        **variables,
    )
    print(report.path.read_text(encoding="utf-8")[known:], flush=True)  # what the plugin wrote
    if status not in (0, 1):  # the plugin has named the tests that failed
        report.write(report.failure(name, status))
    return status == 0


def run_tests(report, seconds, options):
    # Most of the time goes to compiling on the CPU, and the workers share CuPy's cache on disk.
    workers = [f"--numprocesses={options.workers}", "--max-worker-restart=100"]
    limit = f"--hang-seconds={options.hang_seconds}"
    return run_pytest(report, "tests", seconds, [*workers, limit, *options.tests])


def benchmark_command(case):
    return [sys.executable, "-m", "benchmarks", "--gpu", case]


def run_benchmarks(report, seconds, options):
    """A process for each case, so that none inherits a broken context or a full memory pool."""
    report.write("| Work | Peer | screenfit | Peer's time | Ratio | Target |\n" + "|---" * 6 + "|")
    stop, failures = time.monotonic() + seconds, []

    def is_row(line):
        return line.startswith("| ") and not line.startswith("| Work |") and "| FAILED" not in line

    for done, case in enumerate(options.cases):
        # The cases differ in length, so each may take twice its share of what is left.
        limit = (stop - time.monotonic()) * 2 / (len(options.cases) - done + 1)
        status = report.run(case, benchmark_command(case), limit, is_row)
        if status != 0:
            failures.append(report.failure(case, status))
            report.write(f"| {case} | FAILED: see {case}.log | | | | |")
    for failure in failures:
        report.write(failure)
    return not failures


def run_sanitizer(report, seconds, options):
    program = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path=Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    )
    if not program:
        report.write("compute-sanitizer, of the CUDA toolkit, is not on PATH or in CUDA_PATH.")
        return False
    stop, passed = time.monotonic() + seconds, []
    for done, tool in enumerate(SANITIZER_TOOLS):
        report.write(f"\n### {tool}\n")
        limit = (stop - time.monotonic()) * 2 / (len(SANITIZER_TOOLS) - done + 1)
        wrapper = [program, "--tool", tool, "--error-exitcode", "99"]
        # A stray access that stays inside CuPy's memory pool would go unseen.
        passed.append(
            run_pytest(report, tool, limit, options.kernel_tests, wrapper, SCREENFIT_NO_POOL="1")
        )
    return all(passed)


STEPS = {"tests": run_tests, "benchmarks": run_benchmarks, "sanitizer": run_sanitizer}


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("folder", nargs="?", default="gpu-report", help="for report.md and the logs")
    add("--steps", nargs="+", choices=STEPS, default=["tests", "benchmarks"])
    add("--minutes", type=float, default=8, help="for all steps together")
    add("--tests", nargs="+", default=["gpu_tests"], help="paths, or @FOLDER/tests-left.txt")
    add("--kernel-tests", nargs="+", default=["gpu_tests/test_kernels.py"], help="to sanitize")
    add("--cases", nargs="+", choices=CASES, default=CASES, help="the benchmarks to run")
    add("--workers", type=int, default=min(os.cpu_count(), 14), help="processes for the tests")
    add("--hang-seconds", type=float, default=120, help="after which one test is given up")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    start, report, verdicts = time.monotonic(), Report(options.folder), {}
    stop = start + 60 * options.minutes - 1
    if not describe_machine(report):
        return 1
    for done, step in enumerate(options.steps):
        share = SHARES[step] / sum(SHARES[one] for one in options.steps[done:])
        report.write(f"\n## {step.title()}\n")
        verdicts[step] = STEPS[step](report, (stop - time.monotonic()) * share, options)
    report.write(f"\n## Verdict, after {time.monotonic() - start:.0f} s\n")
    for step, passed in verdicts.items():
        report.write(f"- {step}: {'passed' if passed else 'FAILED'}")
    print(f"The report is in {report.path}")
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers stop too
    sys.exit(main())
