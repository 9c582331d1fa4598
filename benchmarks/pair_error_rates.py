"""How often `screen_pairs` finds a pair that is not there, and one that is.

python -m benchmarks.pair_error_rates [runs]
"""

import sys

import numpy as np
from scipy.special import expit, ndtri

import screenfit as sf

WIDTH = 60


def genotypes(rng, rows, low, high, linkage=0.0):
    """Allele counts with frequencies from `low` to `high`, and neighbours correlated."""
    latent = rng.normal(size=(2, rows, WIDTH))
    for column in range(1, WIDTH):
        latent[..., column] *= np.sqrt(1 - linkage**2)
        latent[..., column] += linkage * latent[..., column - 1]
    return (latent < ndtri(rng.uniform(low, high, WIDTH))).sum(axis=0, dtype=np.int8)


def cases(rng, log_odds):
    return rng.random(len(log_odds)) < expit(log_odds)


def noise(rows, low, high, linkage=0.0, shares=(0.5, 0.5)):
    return lambda rng: (
        genotypes(rng, rows, low, high, linkage),
        rng.choice(len(shares), rows, p=shares),
    )


def main_effects(rows, low, high, linkage=0.0):
    """Two neighbours that each triple the odds with every allele."""

    def draw(rng):
        X = genotypes(rng, rows, low, high, linkage)
        return X, cases(rng, np.log(3) * (X[:, 0] + X[:, 1]) - 1)

    return draw


def interaction(rows, odds_ratio):
    """Carrying exactly one of two alleles multiplies the odds, and neither matters alone."""

    def draw(rng):
        X = genotypes(rng, rows, 0.29, 0.3)
        return X, cases(rng, np.log(odds_ratio) * (((X[:, 0] > 0) != (X[:, 1] > 0)) - 0.5))

    return draw


NULLS = {
    "2,000 rows, common alleles": noise(2000, 0.2, 0.5),
    "200 rows, common alleles": noise(200, 0.2, 0.5),
    "40 rows, common alleles": noise(40, 0.2, 0.5),
    "1,000 rows, alleles of 1 to 10%": noise(1000, 0.01, 0.1),
    "1,000 rows, 5% cases": noise(1000, 0.05, 0.5, shares=(0.95, 0.05)),
    "2,000 rows, 2% cases, alleles of 1 to 10%": noise(2000, 0.01, 0.1, shares=(0.98, 0.02)),
    "500 rows, linked": noise(500, 0.05, 0.5, 0.95),
    "300 rows, 6 classes": noise(300, 0.05, 0.5, shares=[1 / 6] * 6),
    "200 rows, X and y cut into 4 intervals": lambda rng: (
        rng.normal(size=(200, WIDTH)),
        rng.normal(size=200),
    ),
    "300 rows, 10 levels": lambda rng: (rng.integers(0, 10, (300, WIDTH)), rng.random(300) < 0.2),
    "100 rows, binary features": lambda rng: (
        rng.random((100, WIDTH)) < 0.5,
        rng.random(100) < 0.5,
    ),
}
MAIN_EFFECTS = {
    "1,000 rows, strong main effects": main_effects(1000, 0.05, 0.5),
    "500 rows, strong main effects, linked, alleles from 2%": main_effects(500, 0.02, 0.3, 0.95),
}
INTERACTIONS = {
    "500 rows, odds ratio 3": interaction(500, 3),
    "2,000 rows, odds ratio 1.75": interaction(2000, 1.75),
}


def share_with_hit(draw, test, runs, pair=None):
    """The share of runs with a Bonferroni hit at 5%: any, or the given pair."""
    rng, count = np.random.default_rng(0), 0
    for _ in range(runs):
        limit = 0.05 / (WIDTH * (WIDTH - 1) / 2)
        hits = sf.screen_pairs(*draw(rng), test=test, max_pvalue=limit, n_jobs=1)
        count += (
            len(hits) > 0 if pair is None else pair in zip(hits.first, hits.second, strict=True)
        )
    return count / runs


def main(runs):
    print("| Data | interaction | joint |\n|---|---|---|")
    for name, draw in (NULLS | MAIN_EFFECTS | INTERACTIONS).items():
        tests = ["interaction"] if name in MAIN_EFFECTS else ["interaction", "joint"]
        pair = (0, 1) if name in INTERACTIONS else None
        shares = [f"{share_with_hit(draw, test, runs, pair):.1%}" for test in tests]
        print("|", " | ".join([name, *shares, ""][:3]), "|", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
