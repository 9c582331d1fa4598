"""`python -m screenfit.demo`: find 5 features among 2,500, with p-values that hold."""

import time

import numpy as np

from ._workflows.screen_and_fit import screen_and_fit

# Small enough that nothing is compiled.
ROWS, FEATURES, EFFECTS = 400, 2_500, (1.0, -1.0, 0.9, -0.9, 0.8)


def main() -> None:
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (ROWS, FEATURES), np.int8)
    active = np.sort(rng.choice(FEATURES, len(EFFECTS), replace=False))
    y = X[:, active] @ EFFECTS + rng.normal(0, 0.5, ROWS)
    planted = ", ".join(f"x{at} ({effect:+})" for at, effect in zip(active, EFFECTS, strict=True))
    print(f"Simulated {ROWS} rows of {FEATURES:,} binary features. y depends on\n{planted}.\n")

    start = time.perf_counter()
    result = screen_and_fit(X, y)
    seconds = time.perf_counter() - start
    found = np.isin(result.significant, active)
    print(result, end="\n\n")
    print(f"Found {found.sum()} of the {len(active)} true features, and {(~found).sum()} false.")
    print(f"Device: {result.device}. Time: {seconds:.2f} s, with loading the libraries.")


if __name__ == "__main__":
    main()
