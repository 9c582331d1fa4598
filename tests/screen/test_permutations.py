"""Permutations, strata and covariates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import screenfit as sf
from screenfit._backend.devices import CPU
from screenfit._screen.permutations import Shuffler
from tests.reference import assert_same_screen, g_and_df, mixed_columns


def shuffles(y, strata, count, seed=0):
    return Shuffler(np.where(np.isnan(y), -1, strata), seed, CPU).shuffle(
        y, slice(0, count), np.nan
    )


@pytest.mark.parametrize("dtype", [float, np.int8])
def test_shuffles_are_uniform_within_strata_and_alike_on_every_device(backend, kernels, dtype):
    rows, strata = np.arange(7, dtype=dtype), np.array([1, 0, 1, 0, 1, -1, 1])
    with backend.device.activate():
        drawn = backend.host(Shuffler(strata, 3, backend.device).shuffle(rows, slice(0, 9600), -1))
    assert_array_equal(drawn[100:200], Shuffler(strata, 3, CPU).shuffle(rows, slice(100, 200), -1))
    assert_array_equal(np.sort(drawn[:, [1, 3]]), np.tile([1, 3], (9600, 1)))
    counts = np.unique(drawn, axis=0, return_counts=True)[1]
    assert len(counts) == 2 * 24
    assert stats.chisquare(counts).pvalue > 0.01
    assert not np.array_equal(drawn[:50], Shuffler(strata, 4, CPU).shuffle(rows, slice(0, 50), -1))


@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"missing": "level"},
        {"strata": np.arange(120) % 3, "calibrate": False},
        {"method": "chi2", "strata": np.arange(120) // 70, "calibrate": False},
        {"categorical": True},
        {"method": "kolmogorov"},
        {"method": "correlation"},
    ],
    ids=lambda options: "-".join(map(str, options.values() if "method" in options else options))[
        :12
    ],
)
def test_permutation_pvalues_match_a_loop(backend, kernels, container, options):
    X, y = mixed_columns(rows=120)
    X, y = X[:, 22:], np.where(np.arange(120) == 5, np.nan, y)
    found = sf.screen(container(X), y, permutations=15, device=backend.device, **options)
    field = "score" if options.get("method") == "correlation" else "statistic"
    matched = sum(
        getattr(sf.screen(X, one, **options | {"calibrate": False}), field)
        >= getattr(found, field) - 1e-8
        for one in shuffles(y, options.get("strata", 0), 15)
    )
    tested = found.to_frame().perm_pvalue.notna()
    assert tested.sum() >= 19
    assert_allclose(found.perm_pvalue[tested], (1 + matched[tested]) / 16)


@pytest.mark.parametrize("classes", [2, 20])
def test_max_t_matches_a_loop(backend, kernels, limit_work_space, monkeypatch, classes):
    rng = np.random.default_rng(0)
    y = (np.arange(200) % classes).astype(float)
    X = rng.integers(0, rng.integers(2, 5, 90), (200, 90)).astype(np.int8)
    X[:70, 0] = y[:70] % 2
    best = [sf.screen(X, one, calibrate=False).log_pvalue.min() for one in shuffles(y, 0, 39, 7)]
    limit_work_space(200_000)
    monkeypatch.setattr("screenfit._screen.permutations.BATCH_BYTES", 30_000)
    found = sf.screen(backend(X), y, permutations=39, seed=7, calibrate=False, keep="fwer")
    own = backend.host(found.log_pvalue)
    expected = (1 + np.sum(np.array(best)[:, None] <= own + 1e-9, axis=0)) / 40
    assert_allclose(backend.host(found.adjusted("maxT")), expected)
    assert sorted(backend.host(found.selected)) == np.flatnonzero(expected <= 0.05).tolist()
    assert_allclose(own, sf.screen(X, y, calibrate=False).log_pvalue)


def test_strata_add_up_and_remove_confounding(backend):
    rng = np.random.default_rng(0)
    site = rng.integers(0, 3, 900)
    y = rng.random(900) < 0.2 + 0.3 * site
    X = rng.random((900, 3)) < 0.1 + 0.35 * site[:, None]
    X[:, 1] &= ~y | (rng.random(900) < 0.6)
    X[site == 0, 2] = False
    names = np.array(["a", "b", "c"])[site]
    within = sf.screen(backend(X), y, strata=names)
    expected = sum(np.array([g_and_df(x[site == k], y[site == k]) for x in X.T]) for k in range(3))
    assert_allclose(backend.host(within.statistic), expected[:, 0])
    assert_array_equal(backend.host(within.df), [3, 3, 2])
    assert sf.screen(X, y).pvalue[0] < 1e-10 < 0.01 < backend.host(within.pvalue)[0]
    assert (sf.screen(X, y).enriched[1], within.enriched[1]) == (True, False)
    linear = sf.screen(backend(X), y, strata=names, method="correlation")
    assert_allclose(backend.host(linear.pvalue), sf.scan(X, y, covariates=names).pvalue)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("method", ["lr", "chi2"])
def test_permutations_within_strata_rank_as_the_screen_does(backend, container, method):
    """A shuffle's own screen ranks it against the data, when they are two columns of one X."""
    rng = np.random.default_rng(0)
    X, y, strata = rng.binomial(2, 0.3, (120, 5)), rng.integers(0, 2, 120), np.arange(120) % 8
    options = {"strata": strata, "method": method}
    found = sf.screen(container(X), y, permutations=15, device=backend.device, **options)
    rows = Shuffler(strata, 0, CPU).shuffle(np.arange(120.0), slice(0, 15), np.nan).astype(int)
    labels = Shuffler(strata, 0, CPU).shuffle(y, slice(0, 15), -1)
    assert_array_equal(y[rows], labels)
    for x, pvalue in zip(X.T, found.perm_pvalue, strict=True):
        ranking = sf.screen(np.c_[x[np.argsort(rows)].T, x], y, **options).ranking
        assert pvalue == (1 + ranking.tolist().index(15)) / 16


def test_covariates_are_regressed_out_of_y(backend):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(500, 2))
    X = z[:, :1] + rng.normal(size=(500, 4))
    y = 3 * z[:, 0] + rng.normal(size=500)
    found = sf.screen(backend(X), backend(y), covariates=backend(z))
    assert_allclose(backend.host(found.statistic), sf.screen(X, y, covariates=z).statistic)
    assert sf.screen(X, y).pvalue.max() < 1e-10 < 0.01 < backend.host(found.pvalue).min()


@pytest.mark.parametrize("missing", ["omit", "level"])
@pytest.mark.parametrize(("levels", "classes"), [(100, 2), (100, 20), (3, 40), (3, 70)])
def test_many_levels_or_classes_match_a_loop(backend, kernels, levels, classes, missing):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, levels, (280, 6)).astype(float), np.arange(280.0) % classes
    X[rng.random(X.shape) < 0.05] = np.nan
    options = {"categorical": True, "missing": missing, "calibrate": False}
    found = sf.screen(X, y, permutations=9, device=backend.device, **options)
    drawn = np.array([sf.screen(X, one, **options).statistic for one in shuffles(y, 0, 9)])
    assert_allclose(found.perm_pvalue, (1 + (drawn >= found.statistic - 1e-8).sum(axis=0)) / 10)


def test_permutations_leave_the_rest_unchanged(backend):
    X, y = mixed_columns()
    assert_same_screen(sf.screen(backend(X), y, permutations=5), sf.screen(X, y))
