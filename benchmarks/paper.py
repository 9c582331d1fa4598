"""The LR-SIS paper's experiment, and a test of its claim about thin tables.

python -m benchmarks.paper experiment
python -m benchmarks.paper thin
"""

import argparse
import math
import time

import numpy as np
import pandas as pd

import screenfit as sf

METHODS = {
    "LR-SIS": "lr",
    "PC-SIS": "chi2",
    "IG-SIS": "ig",
    "KF": "kolmogorov",
    "SIS": "correlation",
}
QUANTILES = [0.05, 0.25, 0.5, 0.75, 0.95]
# The papers rank by the score, and the measures need no p-values.
AS_PUBLISHED = {"rank_by": "score", "calibrate": False}

_RARE = np.geomspace(0.005, 0.1, 1990)
_MIXED = np.geomspace(0.01, 0.5, 1990)
_HALVES = np.array([np.roll([0.25] * 5 + [0.75] * 5, shift) for shift in range(10)])
_UNEQUAL = 0.7 ** np.arange(10)
THIN_DESIGNS = {
    "The paper's design": {"n": 32},
    "Rare features": {"n": 160, "probabilities": [[0.01] * 10, [0.1] * 10], "background": _RARE},
    "Classes 9:1": {"n": 80, "class_shares": [9, 1]},
    "Classes 9:1, some noise rare": {"n": 80, "class_shares": [9, 1], "background": _MIXED},
    "Classes 9:1, all features rare": {
        "n": 160,
        "class_shares": [9, 1],
        "probabilities": [[0.02] * 10, [0.25] * 10],
        "background": _RARE,
    },
    "10 classes": {"n": 50, "probabilities": _HALVES},
    "10 unequal classes, some noise rare": {
        "n": 80,
        "probabilities": _HALVES,
        "class_shares": _UNEQUAL,
        "background": _MIXED,
    },
    "10 unequal classes, all features rare": {
        "n": 160,
        "probabilities": np.where(np.eye(10), 0.5, 0.02),
        "class_shares": _UNEQUAL,
        "background": _RARE,
    },
}


def experiment(repetitions):
    """Quantiles of MMS and means of the other measures, for each n and method."""
    runs = []
    for n in (160, 240, 320):
        for seed in range(repetitions):
            X, y, active = sf.simulate(n, seed=1000 * n + seed)
            for name, method in METHODS.items():
                result = sf.screen(X, y, method=method, keep="ratio", **AS_PUBLISHED)
                runs.append({"n": n, "method": name, **sf.selection_metrics(result, active)})
    groups = pd.DataFrame(runs).groupby(["n", "method"], sort=False)
    sizes = groups["MMS"].quantile(QUANTILES).unstack(sort=False)
    return sizes.rename(columns="MMS {:.0%}".format).join(groups.mean().drop(columns="MMS"))


def thin(repetitions):
    """Of 10 active features, how many each method keeps, and how its textbook test treats noise."""
    rows = {}
    for name, design in THIN_DESIGNS.items():
        found, rejected = np.empty((2, repetitions, 2))
        for seed in range(repetitions):
            X, y, active = sf.simulate(**design, seed=seed)
            # Ties are common here and go to the earlier feature, so mix the active ones in.
            order = np.random.default_rng(seed).permutation(X.shape[1])
            is_active = np.isin(order, active)
            X = X[:, order]
            for at, method in enumerate(["lr", "chi2"]):
                result = sf.screen(X, y, method=method, **AS_PUBLISHED)
                found[seed, at] = sf.selection_metrics(result, is_active)["dc"]
                rejected[seed, at] = np.mean(result.pvalue[~is_active] < 0.001)
        gain = found[:, 0] - found[:, 1]
        rows[name, design["n"]] = {
            "LR-SIS finds": found[:, 0].mean(),
            "PC-SIS finds": found[:, 1].mean(),
            "difference": gain.mean(),
            "its standard error": gain.std(ddof=1) / math.sqrt(repetitions),
            "G's size / 0.001": rejected[:, 0].mean() / 0.001,
            "X2's size / 0.001": rejected[:, 1].mean() / 0.001,
        }
    return pd.DataFrame(rows).T.rename_axis(["design", "n"])


def main():
    studies = {"experiment": experiment, "thin": thin}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=studies)
    parser.add_argument("--repetitions", type=int, default=500)
    arguments = parser.parse_args()
    start = time.perf_counter()
    table = studies[arguments.study](arguments.repetitions)
    print(table.round(5).to_string(), f"\n\n{time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
