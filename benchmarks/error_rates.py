"""How often each default test reports a false feature, and how often a true one.

python -m benchmarks.error_rates                     # screen_and_fit and max(T), in every case
python -m benchmarks.error_rates skewed --runs 100   # one case, sooner
python -m benchmarks.error_rates --scan              # scan and screen, beside the standard tests
python -m benchmarks.error_rates --scan counts 1000  # the rows that have those words
python -m benchmarks.error_rates --strata            # screen(strata=), beside Mantel-Haenszel
"""

import argparse
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.signal
import scipy.special

import screenfit as sf

from .single_tests import report_scans, report_strata

ROWS, FEATURES, ALPHA = 400, 500, 0.05
BLOCK = 10  # correlated features come in blocks
ACTIVE = np.array([20, 120, 220])
COVARIATE = scipy.special.ndtri(np.arange(0.5, ROWS) / ROWS)
SPREADING = np.arange(495, 500)  # the features that set the variance of a heteroskedastic y
CLUSTERS = np.repeat(np.arange(80), ROWS // 80)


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


def neighbours(rng):
    """Normal, with a correlation of 0.8 between each feature and the next."""
    return scipy.signal.lfilter([0.6], [1, -0.8], rng.normal(size=(ROWS, FEATURES + 20)))[:, 20:]


def linked(rng, rows=ROWS, width=FEATURES):
    """Genotypes whose two haplotypes change slowly along the chromosome."""
    liability = rng.normal(size=(2, rows, width + 60))
    liability = scipy.signal.lfilter([np.sqrt(1 - 0.95**2)], [1, -0.95], liability)[:, :, 60:]
    return (liability > rng.uniform(0, 0.8, width)).sum(axis=0, dtype=np.int8)


def shared_factors(rng):
    """Half of each feature's variance comes from three factors that all features share."""
    loadings = rng.normal(size=(3, FEATURES))
    factors = rng.normal(size=(ROWS, 3)) @ (loadings / np.linalg.norm(loadings, axis=0))
    return factors + rng.normal(size=(ROWS, FEATURES))


def one_factor(rng):
    """Every two features have a correlation of 0.5."""
    return rng.normal(size=(ROWS, 1)) + rng.normal(size=(ROWS, FEATURES))


def with_correlates(rng):
    """Each true feature is followed by one that is it plus noise."""
    X = rng.normal(size=(ROWS, FEATURES))
    X[:, ACTIVE + 1] += X[:, ACTIVE]
    return X


def confounded(rng):
    """Genotypes whose frequencies follow the covariate."""
    log_odds = -1 + COVARIATE[:, None] * rng.normal(size=FEATURES)
    return rng.binomial(2, scipy.special.expit(log_odds)).astype(np.int8)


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


def confounded_cases(rng, X, signal):
    return rng.random(ROWS) < scipy.special.expit(-1.5 + 2 * COVARIATE + signal)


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
    signs: tuple = (1, 1, 1)
    by_max_t: bool = True  # which tests each feature alone, and so cannot tell causes from others

    def draw(self, seed, with_signal):
        rng = np.random.default_rng([seed, with_signal])
        X = self.features(rng)
        true = X[:, ACTIVE] - X[:, ACTIVE].mean(axis=0)
        signal = with_signal * self.effect * (true / true.std(axis=0)) @ self.signs
        y = self.response(rng, X, signal)
        if self.missing:
            X = np.where(rng.random(X.shape) < self.missing, np.nan, X)
        return X, y

    @property
    def clusters(self):
        return CLUSTERS if self.features in (clustered, by_cluster) else None


CASES = {
    "normal": Case("Normal y", genotypes, normal, 0.45),
    "modest": Case("Modest effects", genotypes, normal, 0.35),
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
    "correlated": Case("Blocks of correlated features", correlated, normal, 0.7, by_max_t=False),
    "neighbours": Case("Correlated neighbours", neighbours, normal, 0.4, by_max_t=False),
    "linkage": Case("Linkage", linked, normal, 0.4, by_max_t=False),
    "factors": Case("Shared factors", shared_factors, normal, 0.55, by_max_t=False),
    "hidden": Case("A hidden feature", one_factor, normal, 0.9, signs=(1, 1, -1), by_max_t=False),
    "confounded": Case("Confounded cases", confounded, confounded_cases, 1.4, by_max_t=False),
    "causes-missing": Case("Missing causes", with_correlates, normal, 1.0, 0.1, by_max_t=False),
    "missing": Case("20% of X missing", genotypes, normal, 0.55, missing=0.2),
    "clustered": Case("Clustered features and y", clustered, clustered_normal, 0.7),
    "by-cluster": Case("Features of whole clusters", by_cluster, clustered_normal, 1.5),
    "by-cluster-skewed": Case("The same, skewed y", by_cluster, clustered_skewed, 1.5),
}


def split_hits(case, X, y, seed, **options):
    """Each finding, with the features that it stands for."""
    covariates = COVARIATE if case.features is confounded else None
    result = sf.screen_and_fit(
        X, y, covariates=covariates, clusters=case.clusters, seed=seed, **options
    )
    return [{hit, *np.flatnonzero(result.proxy == hit)} for hit in result.significant]


def max_t_hits(case, X, y, seed):
    options = {}
    if case.features is clustered:  # tables of 5 rows hold too little, but a correlation pools them
        options = {"strata": CLUSTERS, "method": "correlation"}
    if case.features is by_cluster:  # whole clusters are what can be exchanged
        X, y = X[:: ROWS // 80], np.bincount(CLUSTERS, y)
    hits = sf.screen(X, y, keep="fwer", permutations=199, seed=seed, **options).selected
    # This tests independence, so it is right to find a feature that only spreads y.
    spread = case.response in (heteroskedastic, skewed_heteroskedastic)
    return [{hit} for hit in (np.setdiff1d(hits, SPREADING) if spread else hits)]


def measure(case, find, runs):
    """The share of runs with a false hit, without and with true features, and the power."""
    false, found = np.zeros(2), 0
    for seed in range(runs):
        for with_signal in (0, 1):
            hits = find(case, *case.draw(seed, with_signal), seed)
            causes = set(ACTIVE[: len(ACTIVE) * with_signal])
            false[with_signal] += not all(group & causes for group in hits)
            found += len(causes & set().union(*hits)) / len(ACTIVE)
    return *(false / runs), found / runs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--splits", type=int, default=1, help="with more, max(T) is left out")
    parser.add_argument("--scan", action="store_true", help="measure scan instead")
    parser.add_argument("--strata", action="store_true", help="measure screens within strata")
    arguments = parser.parse_args()
    if arguments.scan:
        return int(report_scans(arguments.runs, arguments.cases) > 0)
    if arguments.strata:
        return int(report_strata(arguments.runs) > 0)
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}")
    methods, runs = [partial(split_hits, splits=arguments.splits), max_t_hits], arguments.runs
    print("Percentages: a false hit on noise / a false hit beside true features / power.\n")
    print("| Case | `screen_and_fit` | max(T) |\n|---|---|---|")
    failed = False
    for case in map(CASES.get, arguments.cases or CASES):
        cells = []
        for find in methods[: 1 + (case.by_max_t and arguments.splits == 1)]:
            *errors, power = measure(case, find, runs)
            # A method that finds nothing makes no errors, and must not pass for that.
            wrong = max(errors) > ALPHA + 3 * np.sqrt(ALPHA * (1 - ALPHA) / runs) or power < 0.1
            failed |= wrong
            rates = " / ".join(f"{100 * one:.1f}" for one in errors)
            cells.append(f"{rates} / {100 * power:.0f}" + " FAILED" * bool(wrong))
        print(f"| {case.title} | {' | '.join([*cells, ''][:2])} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
