"""How often screen_and_fit and max(T) report a false feature, and how often a true one.

python -m benchmarks.error_rates                    # every case
python -m benchmarks.error_rates skewed --runs 200  # one case, sooner
python -m benchmarks.error_rates --scan             # `scan`, on nulls that strain its errors
"""

import argparse
from dataclasses import dataclass
from functools import partial

import numpy as np

import screenfit as sf

ROWS, FEATURES, ALPHA = 400, 500, 0.05
BLOCK = 10  # correlated features come in blocks, and each true feature opens one
ACTIVE = np.array([0, 10, 20])
SPREADING = np.arange(495, 500)  # the features that set the variance of a heteroskedastic y
CLUSTERS = np.repeat(np.arange(80), ROWS // 80)
SPLIT_RUNS = 5  # 50 splits get one run in this many


def genotypes(rng):
    return rng.binomial(2, rng.uniform(0.1, 0.5, FEATURES), (ROWS, FEATURES)).astype(np.int8)


def rare(rng):
    """1% to 8% of the rows carry each feature, and 8% each true one."""
    share = np.exp(rng.uniform(np.log(0.01), np.log(0.08), FEATURES))
    share[ACTIVE], share[SPREADING] = 0.08, 0.04
    return (rng.random((ROWS, FEATURES)) < share).astype(np.int8)


def correlated(rng):
    """Normal, with a correlation of 0.7 within each block."""
    shared = np.repeat(rng.normal(size=(ROWS, FEATURES // BLOCK)), BLOCK, axis=1)
    return np.sqrt(0.7) * shared + np.sqrt(0.3) * rng.normal(size=(ROWS, FEATURES))


def clustered(rng):
    """Half of each feature's variance lies between clusters."""
    return rng.normal(size=(80, FEATURES))[CLUSTERS] + rng.normal(size=(ROWS, FEATURES))


def by_cluster(rng):
    """Binary and constant within clusters, carried by 10% to 50% of them."""
    share = rng.uniform(0.1, 0.5, FEATURES)
    share[ACTIVE] = 0.5
    return (rng.random((80, FEATURES)) < share)[CLUSTERS].astype(np.int8)


def normal(rng, X, signal):
    return signal + rng.normal(size=ROWS)


def skewed(rng, X, signal):
    return signal + rng.lognormal(size=ROWS) / np.sqrt(np.e * (np.e - 1))


def heteroskedastic(rng, X, signal, noise=normal):
    """The standard deviation is 4 times larger where a spreading feature is at its highest."""
    spread = 1 + 3 * (X[:, SPREADING] == X[:, SPREADING].max(axis=0)).any(axis=1)
    return signal + noise(rng, X, 0) * spread / np.sqrt(np.mean(spread**2))


def skewed_heteroskedastic(rng, X, signal):
    return heteroskedastic(rng, X, signal, lambda *_: rng.exponential(size=ROWS) - 1)


def binary(rng, X, signal):
    """One row in 11 is a case: those that are highest on a logistic scale."""
    liability = signal + rng.logistic(size=ROWS) * np.sqrt(3) / np.pi
    return liability > np.quantile(liability, 10 / 11)


def clustered_normal(rng, X, signal):
    return signal + (rng.normal(size=80)[CLUSTERS] + rng.normal(size=ROWS)) / np.sqrt(2)


def clustered_skewed(rng, X, signal):
    return signal + skewed(rng, X, 0)[CLUSTERS] + 0.5 * rng.normal(size=ROWS)


@dataclass(frozen=True)
class Case:
    title: str
    features: object
    response: object
    effect: float  # of one standard deviation of a true feature, in those of the noise
    missing: float = 0.0

    def draw(self, seed, with_signal):
        rng = np.random.default_rng([seed, with_signal])
        X = self.features(rng)
        true = X[:, ACTIVE] - X[:, ACTIVE].mean(axis=0)
        signal = with_signal * self.effect * (true / true.std(axis=0)).sum(axis=1)
        y = self.response(rng, X, signal)
        if self.missing:
            X = np.where(rng.random(X.shape) < self.missing, np.nan, X)
        return X, y

    @property
    def clusters(self):
        return CLUSTERS if self.features in (clustered, by_cluster) else None


CASES = {
    "normal": Case("Normal y", genotypes, normal, 0.45),
    "skewed": Case("Skewed y", genotypes, skewed, 0.45),
    "heteroskedastic": Case("Heteroskedastic y", genotypes, heteroskedastic, 0.45),
    "binary": Case("1:10 binary y", genotypes, binary, 1.5),
    "rare": Case("Rare features", rare, normal, 0.45),
    "rare-skewed": Case("Rare features, skewed y", rare, skewed, 0.45),
    "rare-heteroskedastic": Case("Rare features, heteroskedastic y", rare, heteroskedastic, 0.45),
    "rare-both": Case(
        "Rare features, skewed and heteroskedastic y", rare, skewed_heteroskedastic, 0.45
    ),
    "rare-binary": Case("Rare features, 1:10 binary y", rare, binary, 1.0),
    "correlated": Case("Correlated features", correlated, normal, 0.7),
    "missing": Case("20% of X missing", genotypes, normal, 0.55, missing=0.2),
    "clustered": Case("Clustered features and y", clustered, clustered_normal, 0.7),
    "by-cluster": Case("Features of whole clusters", by_cluster, clustered_normal, 1.5),
    "by-cluster-skewed": Case("The same, skewed y", by_cluster, clustered_skewed, 1.5),
}


def split_hits(case, X, y, seed, **options):
    return sf.screen_and_fit(X, y, clusters=case.clusters, seed=seed, **options).significant


def max_t_hits(case, X, y, seed):
    options = {}
    if case.features is clustered:  # tables of 5 rows hold too little, but a correlation pools them
        options = {"strata": CLUSTERS, "method": "correlation"}
    if case.features is by_cluster:  # whole clusters are what can be exchanged
        X, y = X[:: ROWS // 80], np.bincount(CLUSTERS, y)
    hits = sf.screen(X, y, keep="fwer", permutations=199, seed=seed, **options).selected
    # This tests independence, so it is right to find a feature that only spreads y.
    spread = case.response in (heteroskedastic, skewed_heteroskedastic)
    return np.setdiff1d(hits, SPREADING) if spread else hits


def measure(case, find, runs):
    """The share of runs with a false hit, without and with true features, and the power."""
    false, found = np.zeros(2), 0
    for seed in range(runs):
        for with_signal in (0, 1):
            hits = find(case, *case.draw(seed, with_signal), seed)
            width = BLOCK if case.features is correlated else 1
            true = np.isin(hits // width, ACTIVE // width) & bool(with_signal)
            false[with_signal] += not true.all()
            found += np.isin(ACTIVE, hits[true]).mean()
    return *(false / runs), found / runs


def scan_rates(runs):
    """The share of noise responses that get a Bonferroni hit, on 1,000 rows and 1,000 features."""
    rng, shape = np.random.default_rng(0), (1_000, runs)
    features = {
        "Common": rng.binomial(2, rng.uniform(0.1, 0.5, 1_000), (1_000, 1_000)),
        "Rare": rng.random((1_000, 1_000)) < rng.uniform(0.001, 0.03, 1_000),
        "Lognormal": rng.lognormal(size=(1_000, 1_000)),
    }

    def spread(X):
        """5 where any of ten features is above its median and in its top 3%, and otherwise 1."""
        top = (X[:, :10] >= np.quantile(X[:, :10], 0.97, axis=0)) & (
            X[:, :10] > np.median(X[:, :10], axis=0)
        )
        return 1 + 4 * top.any(axis=1, keepdims=True)

    responses = {
        "Normal": lambda X: rng.normal(size=shape),
        "1 case in 100": lambda X: rng.permuted(np.indices(shape)[0] < 10, axis=0),
        "Lognormal": lambda X: rng.lognormal(size=shape),
        "Exponential": lambda X: rng.exponential(size=shape),
        "Gamma with skewness 1": lambda X: rng.gamma(4, size=shape),
        "t with 3 df": lambda X: rng.standard_t(3, shape),
        "0, 1 or 2, as 90 : 8 : 2": lambda X: rng.choice(3, shape, p=[0.9, 0.08, 0.02]),
        "Normal, spread by features": lambda X: rng.normal(size=shape) * spread(X),
        "Exponential, spread by features": lambda X: (rng.exponential(size=shape) - 1) * spread(X),
    }
    print("Percentages of runs with a false hit: classical / the default / guarded.\n")
    print(f"| y | {' | '.join(f'{name} features' for name in features)} |\n|---|---|---|---|")
    for title, draw in responses.items():
        cells = []
        for X in features.values():
            X, rates = X.astype(np.float32), []
            Y = draw(X)
            for cov in ("classical", None, "guarded"):
                pvalue = sf.scan(X, Y, cov=cov).pvalue
                hit = np.nanmin(pvalue, axis=0) * np.sum(~np.isnan(pvalue), axis=0) <= ALPHA
                rates.append(f"{100 * hit.mean():.0f}")
            cells.append(" / ".join(rates))
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--scan", action="store_true", help="measure scan instead")
    arguments = parser.parse_args()
    if arguments.scan:
        return scan_rates(arguments.runs)
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}")
    methods = [
        (split_hits, arguments.runs),
        (partial(split_hits, keep=10), arguments.runs),
        (partial(split_hits, splits=50), -(-arguments.runs // SPLIT_RUNS)),
        (max_t_hits, arguments.runs),
    ]
    print("Percentages: a false hit on noise / a false hit beside true features / power.\n")
    print("| Case | 1 split | 1 split, keep=10 | 50 splits | max(T) |\n|---|---|---|---|---|")
    failed = False
    for case in map(CASES.get, arguments.cases or CASES):
        cells = []
        for find, runs in methods:
            *errors, power = measure(case, find, runs)
            # A method that finds nothing makes no errors, and must not pass for that.
            wrong = max(errors) > ALPHA + 3 * np.sqrt(ALPHA * (1 - ALPHA) / runs) or power < 0.1
            failed |= wrong
            rates = " / ".join(f"{100 * one:.1f}" for one in errors)
            cells.append(f"{rates} / {100 * power:.0f}" + " FAILED" * bool(wrong))
        print(f"| {case.title} | {' | '.join(cells)} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
