"""What warm calls ask of a GPU, as counted by the emulator cuda-on-cpu. See docs/gpu.md.

path/to/cuda-on-cpu/run python -m benchmarks.gpu_counts
"""

import sys
from importlib.util import find_spec

import numpy as np

import screenfit as sf

ROWS, COLUMNS = 2000, 4000

MEASURES = {
    "launches": lambda counts, X: counts.launches.total(),
    "library calls": lambda counts, X: counts.library_calls.total(),
    "waits": lambda counts, X: counts.syncs,
    "bytes read for each of X": lambda counts, X: counts.read.total() / X.nbytes,
    "bytes written for each of X": lambda counts, X: counts.written.total() / X.nbytes,
    "float64 operations for each cell": lambda counts, X: counts.float64.total() / X.size,
}


def cases():
    """Each call's name, its X, the call, and the most that we aim for in some measures."""
    rng = np.random.default_rng(0)
    genotypes = rng.integers(0, 3, (ROWS, COLUMNS), np.int8)
    classes, y, covariates = (
        rng.integers(0, 2, ROWS),
        rng.normal(size=ROWS),
        rng.normal(size=(ROWS, 5)),
    )
    responses = rng.normal(size=(2000, 100))
    yield (
        "`screen`, int8, two classes",
        genotypes,
        lambda X: sf.screen(X, classes),
        {"launches": 60, "waits": 6},
    )
    yield (
        "`screen`, continuous float32",
        rng.standard_normal((ROWS, COLUMNS), np.float32),
        lambda X: sf.screen(X, classes),
        {"launches": 150, "bytes read for each of X": 8},
    )
    yield (
        "`screen`, int8, 99 permutations",
        genotypes,
        lambda X: sf.screen(X, classes, permutations=99),
        {"bytes written for each of X": 6},
    )
    yield (
        "`scan`, int8, 5 covariates",
        genotypes,
        lambda X: sf.scan(X, y, covariates=covariates),
        {"launches": 40, "float64 operations for each cell": 2},
    )
    yield (
        "`ols`, 2,000 fits of 100 x 5",
        rng.normal(size=(2000, 100, 5)),
        lambda X: sf.ols(X, responses),
        {"launches": 30},
    )


def main():
    import cupy

    if find_spec("cuda_on_cpu") is None:
        sys.exit("Only the emulator can count. Start this with cuda-on-cpu's `run`.")
    import cuda_on_cpu

    print(
        f"| Call | {' | '.join(name.capitalize() for name in MEASURES)} |".replace("of x", "of X")
    )
    print("|---" * (1 + len(MEASURES)) + "|")
    for name, X, call, targets in cases():
        X, cells = cupy.asarray(X), []
        call(X)
        with cuda_on_cpu.counting() as counts:
            call(X)
        for measure, find in MEASURES.items():
            found, target = find(counts, X), targets.get(measure)
            verdict = (
                "" if target is None else f" ({target}: {'met' if found <= target else 'MISSED'})"
            )
            cells.append(f"{found:.3g}{verdict}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
