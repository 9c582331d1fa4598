"""Check our answers against the peers', time both, and print the ratios.

python -m benchmarks            # every CPU case
python -m benchmarks dense tall # some cases
python -m benchmarks --gpu      # every GPU case
"""

import argparse
import logging
import os
import platform
import sys
import traceback
from importlib import import_module, metadata

# Each suite has CASES, a dict of generators that check both answers and yield Comparisons.
CPU_SUITES = [
    "startup",
    "screening",
    "shapes",
    "pairs",
    "markers",
    "interfaces",
    "scan",
    "regression",
    "workflows",
    "large",
    "bed",
]
GPU_SUITES = [
    "gpu_screening",
    "gpu_scan",
    "gpu_regression",
]
LIBRARIES = [
    "numpy",
    "scipy",
    "numba",
    "scikit-learn",
    "statsmodels",
    "pyfixest",
    "polars-ds",
    "nilearn",
    "scanpy",
    "torch",
]


def describe_machine(gpu):
    installed = {
        one.name.lower().replace("_", "-"): one.version for one in metadata.distributions()
    }
    lines = [
        f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}",
        ", ".join(f"{name} {installed[name]}" for name in LIBRARIES if name in installed),
    ]
    if gpu:
        import cupy

        card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        lines.append(
            f"{card}, CuPy {cupy.__version__}, CUDA {cupy.cuda.runtime.runtimeGetVersion()}"
        )
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help="the cases to run (default: all)")
    parser.add_argument("--gpu", action="store_true", help="run the GPU cases instead")
    arguments = parser.parse_args()
    # These pin OpenBLAS to old kernels, which slows the peers. NumPy reads them as it loads.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)

    logging.disable(logging.INFO)  # some peers turn it on for every library
    cases = {}
    for suite in GPU_SUITES if arguments.gpu else CPU_SUITES:
        cases.update(import_module(f"benchmarks.{suite}").CASES)
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {', '.join(cases)}")

    print(describe_machine(arguments.gpu), end="\n\n")
    print("| Work | Peer | screenfit | Peer's time | Ratio | Target |\n|---|---|---|---|---|---|")
    failed = False
    for name in arguments.cases or cases:
        try:
            for comparison in cases[name]():
                print(comparison.row(), flush=True)
        except Exception:
            failed = True
            print(f"| {name} | FAILED | | | | |\n{traceback.format_exc()}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
