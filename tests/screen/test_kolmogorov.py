"""The Kolmogorov filter against a plain loop, on seeded columns of every awkward kind."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import screenfit as sf
from screenfit._backend.devices import CPU
from screenfit._screen.permutations import Shuffler


def awkward_columns(rng, rows, dtype):
    """Ties, zeros of both signs, infinities and gaps, in shares from none to nearly all."""
    X = rng.normal(size=(rows, 30)) * rng.choice([1, 3, 40], 30)
    X[:, ::2] = X[:, ::2].round()
    floating = np.dtype(dtype).kind == "f"
    for value in [0.0, -0.0, *([np.inf, -np.inf, np.nan, -np.nan] if floating else [])]:
        X[rng.random(X.shape) < rng.choice([0, 0, 0, 0.05, 0.5, 0.97], 30)] = value
    return X.astype(dtype) if floating else X.clip(-127, 127).astype(dtype)


def by_loop(x, y, min_count=1):
    """The gap, the first class that lags at it, the rows, the levels, and if it can be tested."""
    x, y = (one[(x == x) & (y == y)] for one in (x, y))
    classes, (values, counts) = np.unique(y), np.unique(x, return_counts=True)
    best = (0, 0)
    for value in values:
        shares = [Fraction(int((x[y == k] <= value).sum()), int((y == k).sum())) for k in classes]
        best = max(best, (max(shares) - min(shares), -classes[shares.index(min(shares))]))
    testable = len(classes) > 1 and len(x) - counts.max() >= min_count
    return float(best[0]) * testable, -best[1], len(x), len(values), testable


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("classes", "dtype", "min_count"),
    [(2, "f4", 1), (2, "i1", 4), (3, "f8", 25), (20, "f4", 2), (5, "i8", 1)],
)
def test_gaps_match_a_loop(backend, kernels, container, classes, dtype, min_count):
    rng = np.random.default_rng(classes)
    X, y = awkward_columns(rng, 60, dtype), rng.permutation(60) % classes
    y = np.where(np.arange(60) == 7, np.nan, y)
    options = {"method": "kolmogorov", "min_count": min_count, "device": backend.device}
    for part in (X, np.sign(X)):  # sorted, then counted
        found = sf.screen(container(part), y, categorical_y=True, keep=30, **options)
        gap, lagging, rows, levels, testable = np.array(
            [by_loop(x, y, min_count) for x in part.T]
        ).T
        assert_allclose(found.score, gap, atol=1e-12)
        assert_array_equal(found.enriched[gap > 0], lagging[gap > 0])
        assert_array_equal([found.n_obs, found.n_levels], [rows, levels])
        assert_array_equal(np.sort(found.selected), np.flatnonzero(testable))


@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize("classes", [2, 4])
def test_permuted_gaps_match_separate_screens(backend, kernels, container, classes):
    rng = np.random.default_rng(0)
    X, y = awkward_columns(rng, 40, "f8"), np.arange(40) % classes
    found = sf.screen(container(X), y, method="kolmogorov", permutations=19, device=backend.device)
    drawn = Shuffler(np.zeros(40, int), 0, CPU).shuffle(y, slice(0, 19), -1)
    gaps = np.array([sf.screen(X, one, method="kolmogorov").score for one in drawn])
    tested = ~np.isnan(found.perm_pvalue)
    assert tested.sum() > 15
    expected = (1 + (gaps >= found.score - 1e-9).sum(axis=0)) / 20
    assert_allclose(found.perm_pvalue[tested], expected[tested])
    scaled = gaps[:, tested] * np.sqrt(found.n_obs[tested])
    own = (found.score * np.sqrt(found.n_obs))[tested]
    beaten = (scaled.max(axis=1)[:, None] >= own - 1e-8).sum(axis=0)
    assert_allclose(found.adjusted("maxT")[tested], (1 + beaten) / 20)
