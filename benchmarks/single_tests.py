"""Size and power of the default tests of one feature at a time, beside the standard tests.

A case crosses a kind of y, a kind of feature and a role for the covariates. Its size is the share
of null responses with a Bonferroni hit at 5%. Its power is the share of responses whose one true
feature is such a hit.
"""

import warnings
from dataclasses import dataclass
from itertools import product

import numpy as np
import scipy.special
import scipy.stats
import statsmodels.api as sm

import screenfit as sf

ALPHA, FEATURES = 0.05, 200
RESPONSES = ("normal", "skewed", "counts", "cases")
KINDS = ("common", "rare", "lognormal")
ROLES = ("none", "line", "spread", "curve")
# Cases beyond the grid, as (y, features, covariates, rows).
STRAINS = [
    ("cases", "common", "none", 10),
    ("cases", "lognormal", "none", 10),
    ("cases", "lognormal", "none", 24),
    ("skewed", "lognormal", "none", 20),
    ("outliers", "rare", "none", 1000),
    ("outliers", "lognormal", "line", 1000),
    ("lognormal", "rare", "none", 1000),
    ("lognormal", "rare", "spread", 1000),
    ("normal", "rare", "group", 1000),
    ("skewed", "rare", "group", 1000),
    ("normal", "rare", "many", 200),
    ("skewed", "lognormal", "many", 200),
    ("counts", "rare", "many", 1000),
    ("cases", "common", "many", 200),
    ("cases", "rare", "many", 1000),
    ("cases", "common", "pairs", 400),
    ("skewed", "rare", "pairs", 400),
    ("skewed", "common", "pairs", 400),
    ("normal", "common", "uneven pairs", 400),
    ("normal", "common", "product", 1000),
    ("counts", "rare", "product", 1000),
    ("cases", "common", "product", 1000),
    ("normal", "common", "log", 1000),
    ("normal", "common", "cycle", 1000),
    ("normal", "common", "step", 1000),
    ("cases", "common", "step", 1000),
    ("normal", "common", "three-way", 1000),
    ("normal", "common", "site slopes", 1000),
    ("skewed", "rare", "site slopes", 1000),
    ("normal", "common", "subject slopes", 1000),
    ("normal", "rare", "spread product", 1000),
    ("normal", "common", "faint step", 200),
]


@dataclass(frozen=True)
class Case:
    response: str
    kind: str
    role: str
    rows: int

    def covariates(self, rng):
        """What the tests are given, and the index of it that y and the features follow."""
        if self.role == "none":
            return None, np.zeros(self.rows)
        if self.role in ("pairs", "uneven pairs"):
            pair = np.arange(self.rows) // 2
            return np.char.add("pair ", pair.astype(str)), rng.normal(size=self.rows)[pair]
        if self.role == "group":
            group = 1.0 * (np.arange(self.rows) % 5 == 0)
            return group, 2 * group
        Z = rng.normal(size=(self.rows, 30 if self.role == "many" else 2))
        if self.role == "product":
            return Z, Z[:, 0] * (1 + Z[:, 1] / 2)
        if self.role == "spread product":
            return Z, np.clip(Z[:, 0] * Z[:, 1], -2, 2)
        if self.role in ("step", "faint step"):
            return Z, np.sign(Z[:, 0] - 0.4)
        if self.role == "three-way":
            marks = rng.integers(2, size=Z.shape)
            return np.c_[Z[:, 0], marks], 2 * Z[:, 0] * marks.prod(axis=1)
        if self.role in ("site slopes", "subject slopes"):
            level = np.arange(self.rows) // (40 if self.role == "site slopes" else 5)
            age, slopes = Z[:, 0], rng.normal(size=self.rows)[level]
            return {"age": age, "level": np.char.add("no. ", level.astype(str))}, slopes * age
        if self.role == "log":
            return np.exp(1.5 * Z[:, 0]), Z[:, 0]
        if self.role == "cycle":
            return Z[:, 0], np.sin(3 * Z[:, 0])
        return Z, Z[:, :2].sum(axis=1) / np.sqrt(2) if self.role == "many" else Z[:, 0]

    def features(self, rng, index):
        shape, pull = (self.rows, FEATURES), index[:, None] * rng.normal(0, 0.7, FEATURES)
        if self.kind == "lognormal":
            return rng.lognormal(pull / 2, size=shape)
        if self.kind == "common":
            return rng.binomial(2, scipy.special.expit(rng.uniform(-2, 0, FEATURES) + pull))
        carriers = rng.uniform(max(0.002, 2 / self.rows), max(0.03, 8 / self.rows), FEATURES)
        return 1 * (rng.random(shape) < scipy.special.expit(scipy.special.logit(carriers) + pull))

    def draw(self, rng, index, X):
        """A response for each column of X, on which that column has a detectable effect."""
        spreads = self.role in ("spread", "group", "uneven pairs", "spread product")
        mean = (index**2 / 2 if self.role == "curve" else index * (not spreads))[:, None]
        mean = mean / 2 if self.role == "faint step" else mean
        scale = np.exp(index / (5 if self.role == "group" else 2) * spreads)[:, None]

        def effect(information, size=4.4):
            design = np.c_[np.ones(self.rows), index] * np.sqrt(information)
            left = X * np.sqrt(information)
            left = left - design @ np.linalg.lstsq(design, left)[0]
            return size * X / np.maximum(np.linalg.norm(left, axis=0), 1e-9)

        if self.response == "cases":
            if self.role == "pairs":
                first = rng.random(X[::2].shape) < scipy.special.expit(
                    np.diff(-effect(np.ones((self.rows, 1)) / 8), axis=0)[::2]
                )
                return np.stack([first, ~first], axis=1).reshape(X.shape)
            log_odds = scipy.special.logit(np.clip(15 / self.rows, 0.03, 0.5)) + mean
            chance = scipy.special.expit(log_odds)
            return rng.random(X.shape) < scipy.special.expit(
                log_odds + effect(chance * (1 - chance), 3.2 + 60 / self.rows)
            )
        if self.response == "counts":
            rate = 0.5 * np.exp(mean / 2)
            extra = rng.gamma(2 / scale**2, scale**2 / 2, X.shape) if spreads else 1
            return rng.poisson(rate * extra * np.exp(np.minimum(effect(rate, 3.6), 4)))
        noise = {
            "normal": lambda: rng.normal(size=X.shape),
            "skewed": lambda: rng.gamma(2, size=X.shape) / np.sqrt(2) - np.sqrt(2),
            "lognormal": lambda: (rng.lognormal(size=X.shape) - np.exp(0.5)) / 2.16,
            "outliers": lambda: rng.normal(size=X.shape) * (1 + 9 * (rng.random(X.shape) < 0.005)),
        }[self.response]()
        return mean + effect(np.ones_like(scale) / np.mean(scale**2)) + scale * noise

    def standard(self, X, Y, Z, z, wanted):
        """The usual test's name, and its p-values (features, responses) where they are `wanted`."""
        if self.response != "cases" or self.role == "pairs":
            return "t", sf.scan(X, Y, covariates=Z, cov="classical").pvalue
        exact, pvalue = self.kind == "rare" and Z is None, np.ones(wanted.shape)
        base = np.ones((self.rows, 1)) if Z is None else sm.add_constant(Z)

        def deviance(y, design):
            try:
                return -2 * sm.Logit(y, design).fit(disp=False, maxiter=15).llf
            except np.linalg.LinAlgError:
                return np.nan

        for response in range(Y.shape[1]):
            y, features = (
                Y[:, response],
                np.flatnonzero(wanted[:, response] & (z[:, response] > 2.7)),
            )
            null = deviance(y, base) if len(features) and not exact else None
            for at in features:
                if exact:
                    table = np.bincount(2 * X[:, at] + y, minlength=4).reshape(2, 2)
                    pvalue[at, response] = scipy.stats.fisher_exact(table).pvalue
                else:
                    gain = null - deviance(y, np.c_[base, X[:, at]])
                    pvalue[at, response] = scipy.stats.chi2.sf(gain, 1)
        return "Fisher" if exact else "likelihood ratio", pvalue

    def hits(self, seed, with_signal):
        """The standard test's name, and for `scan`, that test and `screen`, each response's hit."""
        rng = np.random.default_rng([seed, with_signal])
        Z, index = self.covariates(rng)
        X = self.features(rng, index)
        Y = self.draw(rng, index, X[:, :50] * with_signal)
        Y[:2, np.ptp(1.0 * Y, axis=0) == 0] = [[0], [1]]  # on few rows, a draw may be constant
        wanted = np.eye(FEATURES, Y.shape[1], dtype=bool) | (not with_signal)
        ours = sf.scan(X, Y, covariates=Z)
        z = np.abs(ours.correlation) * np.sqrt(self.rows)
        name, theirs = self.standard(X, Y, Z, z, wanted)
        found = [ours.pvalue, theirs]
        if (Z is None or self.response != "cases") and self.rows > 20:
            options = {"covariates": Z, "categorical_y": None if Z is None else False}
            found.append(np.transpose([sf.screen(X, y, **options).pvalue for y in Y.T[:25]]))
        hits = []
        for pvalue in found:
            passes = pvalue * np.sum(~np.isnan(pvalue), axis=0) <= ALPHA
            hits.append((passes & wanted[:, : pvalue.shape[1]]).any(axis=0))
        return name, hits

    def measure(self, runs):
        """The standard test's name, and the size and power of `scan`, that test and `screen`."""
        rates = []
        for with_signal in (0, 1):
            with warnings.catch_warnings(action="ignore"):
                names, hits = zip(
                    *(self.hits(at, with_signal) for at in range(runs // 50)), strict=True
                )
            rates.append([np.concatenate(one).mean() for one in zip(*hits, strict=True)])
        return names[0], list(zip(*rates, strict=True))


def allowed_size(runs):
    return ALPHA + 3 * np.sqrt(ALPHA * (1 - ALPHA) / runs)


def as_cell(rates):
    return " / ".join(f"{100 * one:.0f}" for one in rates)


def report_scans(runs, words):
    """Print the cases that match all the words, and return how many miss a target."""
    grid = product(RESPONSES, KINDS, ROLES, (60, 1_000, 10_000))
    print("Percentages: size / power.\n")
    print(
        "| y | Features | Covariates | Rows | `scan` | Standard | `screen` |\n" + "|---" * 7 + "|"
    )
    missed = 0
    for fields in [*grid, *STRAINS]:
        case = Case(*fields)
        is_repeat = case.response == "cases" and case.role == "spread"  # which has no spread apart
        if is_repeat or not set(words) <= {*map(str, fields), "strains" * (fields in STRAINS)}:
            continue
        name, (ours, theirs, *screen) = case.measure(runs)
        notes = " SIZE" * bool(ours[0] > allowed_size(runs))
        notes += " POWER" * bool(theirs[0] <= 1.5 * ALPHA and ours[1] < 0.9 * theirs[1] - 0.02)
        screened = "".join(
            as_cell(one) + " SIZE" * bool(one[0] > allowed_size(runs / 2)) for one in screen
        )
        missed += bool(notes) or "SIZE" in screened
        cells = [*map(str, fields), as_cell(ours) + notes, f"{as_cell(theirs)} ({name})", screened]
        print(f"| {' | '.join(cells)} |", flush=True)
    return missed


def mantel_haenszel(X, y, strata):
    """The Cochran-Mantel-Haenszel p-value of each binary column, with no continuity correction."""
    members = 1.0 * (strata == np.arange(strata.max() + 1)[:, None])
    n, cases, carriers = members.sum(axis=1)[:, None], (members @ y)[:, None], members @ X
    variance = carriers * (n - carriers) * cases * (n - cases) / (n * n * (n - 1))
    departure = y @ X - np.sum(carriers * cases / n, axis=0)
    return scipy.stats.chi2.sf(departure**2 / variance.sum(axis=0), 1)


def report_strata(runs):
    """2,000 rows, whose stratum moves both y and the features. Return how many rows miss."""
    print(
        "Percentages: size / power, for a feature in 30% of rows with a log odds ratio of 0.45.\n"
    )
    print("| Strata | `pvalue` | max(T) | Cochran-Mantel-Haenszel |\n|---|---|---|---|")
    missed = 0
    for count in (2, 10, 50, 150, 170, 500):
        strata, hits = np.arange(2_000) % count, []
        for seed in range(runs):
            rng = np.random.default_rng(seed)
            shift = rng.normal(0, 0.5, count)[strata]
            X = 1.0 * (rng.random((2_000, FEATURES)) < scipy.special.expit(shift - 0.85)[:, None])
            y = 1.0 * (rng.random(2_000) < scipy.special.expit(shift + 0.45 * (X[:, 0] - 0.3)))
            shuffles = 99 * (seed < runs // 4)
            ours = sf.screen(X, y, strata=strata, permutations=shuffles, seed=seed)
            max_t = ours.adjusted("maxT") if shuffles else np.full(FEATURES, np.nan)
            found = np.array(
                [ours.adjusted("bonferroni"), max_t, FEATURES * mantel_haenszel(X, y, strata)]
            )
            hits.append(
                np.c_[found[:, 1:].min(axis=1) <= ALPHA, found[:, 0] <= ALPHA] + 0 * found[:, :2]
            )
        rates = np.nanmean(hits, axis=0)
        wrong = bool(rates[0, 0] > allowed_size(runs) or rates[0, 1] < 0.9 * rates[2, 1])
        missed += wrong
        print(f"| {count} | {' | '.join(map(as_cell, rates))} |" + " MISSED" * wrong, flush=True)
    return missed
