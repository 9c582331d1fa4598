"""What 50 splits cost beside one, and the selector beside `screen`. Both peers are our own."""

import numpy as np
import pandas as pd
import scipy.sparse

import screenfit as sf

from .genotypes import simulate_genotypes
from .harness import Comparison, timed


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
    np.testing.assert_array_equal(many.screen.selected, single.screen.selected)
    return Comparison(f"50 splits: {work}", "50 times one split", fifty, 50 * one, 2)


def small_splits():
    X, y = with_response(simulate_genotypes(320, 2_000), True)
    yield compare_splits("320 x 2,000 int8, 2 classes", X, y)
    X, y = with_response(np.random.default_rng(0).normal(size=(200, 2_000)), False)
    yield compare_splits("200 x 2,000 float64, keep 10", X, y, keep=10)
    yield compare_splits("the same in 100 clusters", X, y, keep=10, clusters=np.arange(200) // 2)


def large_splits():
    X, y = with_response(simulate_genotypes(), True)
    yield compare_splits("5,000 x 100,000 int8, keep 50", X, y, keep=50)
    yield compare_splits("5,000 x 100,000 int8", X, y)


def other_splits():
    X, y = with_response(np.random.default_rng(0).standard_normal((1_000, 20_000), "f4"), False)
    yield compare_splits("1,000 x 20,000 float32", X, y)
    X, y = with_response(word_counts(5_000, 100_000), True)
    yield compare_splits("5,000 x 100,000 word counts", X, y)


def unshared_splits():
    """Here the splits share little: each makes its own pass over X, or the fits are the work."""
    X, y = with_response(np.random.default_rng(0).normal(size=(300, 5_000)), False)
    yield compare_splits("300 x 5,000 float64 by correlation", X, y, method="correlation")
    X, y = with_response(simulate_genotypes(10_000, 200), False)
    yield compare_splits("10,000 x 200 int8", X, y)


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
    "splits-other": other_splits,
    "splits-unshared": unshared_splits,
    "selector": selector,
}
