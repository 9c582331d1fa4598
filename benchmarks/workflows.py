"""`screen_and_fit` and the selector, beside scikit-learn, statsmodels and our own simpler calls."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse

import screenfit as sf

from .genotypes import simulate_genotypes
from .harness import Comparison, timed, timed_once


def with_response(X, binary):
    """y depends on the first three features."""
    first = X[:, :3].toarray() if scipy.sparse.issparse(X) else X[:, :3]
    y = (first / first.std(axis=0)).sum(axis=1) + np.random.default_rng(1).normal(size=len(first))
    return X, y > np.median(y) if binary else y


def word_counts(rows, words):
    rng = np.random.default_rng(0)
    columns = (words ** rng.random(20 * rows)).astype(int) - 1
    entries = np.ones(len(columns)), (np.repeat(np.arange(rows), 20), columns)
    return scipy.sparse.csr_matrix(entries, (rows, words))


def compare_splits(work, X, y, **options):
    one, single = timed(lambda: sf.screen_and_fit(X, y, **options), 1)
    fifty, many = timed(lambda: sf.screen_and_fit(X, y, splits=50, **options), 1)
    assert many.significant.size and set(many.significant) <= {0, 1, 2}
    np.testing.assert_allclose(many.screen.score, single.screen.score, atol=1e-12)
    return Comparison(f"50 splits: {work}", "50 times one split", fifty, 50 * one, 2)


def small_splits():
    X, y = with_response(simulate_genotypes(320, 2_000), True)
    yield compare_splits("320 x 2,000 int8, 2 classes", X, y)
    X, y = with_response(np.random.default_rng(0).normal(size=(200, 2_000)), False)
    yield compare_splits("200 x 2,000 float64, keep 10", X, y, keep=10)
    yield compare_splits("the same in 100 clusters", X, y, keep=10, clusters=np.arange(200) // 2)


def large_splits():
    X, rng = simulate_genotypes(), np.random.default_rng(1)
    signal = 0.2 * (X[:, :6] / X[:, :6].std(axis=0)).sum(axis=1) + rng.normal(size=len(X))
    for work, y in {"numbers": signal, "2 classes": signal > np.median(signal)}.items():
        work = f"5,000 x 100,000 int8, {work}"
        ours, result = timed(partial(sf.screen_and_fit, X, y))
        assert set(result.significant) == set(range(6))
        plain = timed(partial(sf.screen, X, y))[0]
        yield Comparison(f"screen_and_fit: {work}", "`screen`", ours, plain, 1 / 15)
        fifty = timed_once(partial(sf.screen_and_fit, X, y, splits=50))[0]
        yield Comparison(f"50 splits: {work}", "50 times one split", fifty, 50 * ours, 2)


def growth():
    small, large = (
        timed(partial(sf.screen_and_fit, *with_response(simulate_genotypes(rows, 2_000), False)))[0]
        for rows in (5_000, 50_000)
    )
    yield Comparison(
        "screen_and_fit: 50,000 x 2,000", "10 times 5,000 rows", large, 10 * small, 1 / 1.2
    )


def other_splits():
    X, y = with_response(np.random.default_rng(0).standard_normal((1_000, 20_000), "f4"), False)
    yield compare_splits("1,000 x 20,000 float32", X, y)
    X, y = with_response(word_counts(5_000, 100_000), True)
    yield compare_splits("5,000 x 100,000 word counts", X, y)


def splits_by_method():
    X, y = with_response(np.random.default_rng(0).normal(size=(300, 5_000)), False)
    yield compare_splits("300 x 5,000 float64 by correlation", X, y, method="correlation")
    yield compare_splits("the same by the Kolmogorov filter", X, y, method="kolmogorov")
    yield compare_splits('the same by LR-SIS with keep="fdr"', X, y, keep="fdr")


def tall_splits():
    """Here the fits are the work, and splits cannot share them."""
    X, y = with_response(simulate_genotypes(10_000, 200), False)
    yield compare_splits("10,000 x 200 int8", X, y)


def split_by_hand(X, y, rows, keep):
    """SelectKBest on some rows, and the HC3 p-values of its features on the others."""
    from sklearn.feature_selection import SelectKBest, f_regression
    from statsmodels.api import OLS, add_constant

    others = np.setdiff1d(np.arange(len(y)), rows)
    selector = SelectKBest(f_regression, k=keep).fit(X[rows], y[rows])
    chosen = selector.transform(X[others])
    design = add_constant(chosen.toarray() if scipy.sparse.issparse(X) else chosen)
    with warnings.catch_warnings(action="ignore"):  # rare words are aliased, or have leverage 1
        pvalues = OLS(y[others], design).fit(cov_type="HC3", use_t=True).pvalues[1:]
    return selector.get_support(indices=True), pvalues


def one_split():
    rng = np.random.default_rng(0)
    for work, X, keep in [
        ("200 x 2,000 float64", rng.normal(size=(200, 2_000)), 21),
        ("2,000 x 20,000 int8", simulate_genotypes(2_000, 20_000), 144),
        ("400,000 x 20 float64", rng.normal(size=(400_000, 20)), 20),
        ("10,000 x 50,000 word counts", word_counts(10_000, 50_000), 587),
    ]:
        X, y = with_response(X, False)
        call = partial(sf.screen_and_fit, X, y, method="correlation", cov="HC3", prune=None)
        ours, result = timed(call, 0.5)
        theirs, (chosen, _) = timed(partial(split_by_hand, X, y, result.screening_rows, keep), 0.5)
        assert {0, 1, 2} <= set(chosen) & set(result.significant)
        yield Comparison(f"screen_and_fit: {work}", "SelectKBest, statsmodels", ours, theirs, 1)


def cross_validation():
    from sklearn.feature_selection import SelectKBest, chi2
    from sklearn.model_selection import cross_val_score
    from sklearn.naive_bayes import BernoulliNB
    from sklearn.pipeline import make_pipeline

    for work, X in {
        "320 x 2,000 int8": simulate_genotypes(320, 2_000),
        "2,000 x 20,000 int8": simulate_genotypes(2_000, 20_000),
        "1,000 x 5,000 float64": np.random.default_rng(0).random((1_000, 5_000)),
        "5,000 x 100,000 word counts": word_counts(5_000, 100_000),
    }.items():
        X, y = with_response(X, True)
        ours, theirs = (
            timed(partial(cross_val_score, make_pipeline(one, BernoulliNB()), X, y), 0.5)[0]
            for one in (sf.Screener(10), SelectKBest(chi2, k=10))
        )
        yield Comparison(f"Screener in 5 folds: {work}", "`SelectKBest(chi2)`", ours, theirs, 1)


def selector():
    small, large = simulate_genotypes(320, 2_000), simulate_genotypes(2_000, 50_000)
    inputs = {
        "320 x 2,000": small,
        "320 x 2,000 frame": pd.DataFrame(small).add_prefix("snp"),
        "2,000 x 50,000": large,
        "5,000 x 100,000 sparse": word_counts(5_000, 100_000),
    }
    for work, X in inputs.items():
        y = np.arange(X.shape[0]) % 2
        plain, result = timed(lambda X=X, y=y: sf.screen(X, y), 0.5)
        ours, fitted = timed(lambda X=X, y=y: sf.Screener().fit(X, y), 0.5)
        np.testing.assert_array_equal(fitted.get_support(indices=True), np.sort(result.selected))
        yield Comparison(f"Screener.fit: {work}", "screen", ours, plain, 1 / 1.5)


CASES = {
    "splits-small": small_splits,
    "splits-large": large_splits,
    "splits-growth": growth,
    "splits-other": other_splits,
    "splits-methods": splits_by_method,
    "splits-tall": tall_splits,
    "one-split": one_split,
    "cross-validation": cross_validation,
    "selector": selector,
}
