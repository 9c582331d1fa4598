"""Run the GPU tests and benchmarks, carry on past failures, and write a report.

python -m benchmarks.gpu_report [FOLDER]
"""

import os
import subprocess
import sys
from pathlib import Path

STEPS = {
    "Tests": "-m pytest gpu_tests -q --tb=short -n auto --maxprocesses 12",
    "Benchmarks": "-m benchmarks --gpu",
}


def main():
    report = Path(sys.argv[1] if len(sys.argv) > 1 else "gpu-report", "report.md")
    report.parent.mkdir(parents=True, exist_ok=True)
    environment, failed = {**os.environ, "SCREENFIT_REQUIRE_GPU": "1"}, False
    with report.open("w") as output:
        for title, arguments in STEPS.items():
            print(f"## {title}\n\n`python {arguments}`\n", file=output, flush=True)
            command = [sys.executable, *arguments.split()]
            step = subprocess.run(command, env=environment, stdout=output, stderr=output)
            print(f"{title}: {'FAILED' if step.returncode else 'passed'}", flush=True)
            failed |= step.returncode != 0
    print(f"The report is in {report}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
