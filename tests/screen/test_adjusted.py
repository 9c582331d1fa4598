"""Screens that allow for covariates or strata, and the reading of a whole-number y."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.stats.contingency_tables import StratifiedTable

import screenfit as sf
from screenfit._screen import METHODS
from screenfit._screen.methods.tables import TableMethod
from screenfit._stats import pearson
from tests.simulated import share_with_a_hit


@pytest.mark.parametrize("kind", ["rounded", "lognormal", "likert", "zeros"])
@pytest.mark.parametrize("two_valued", [True, False])
def test_covariates_do_not_return_through_ties_or_spread(kind, two_valued):
    rng = np.random.default_rng(0)
    c = 1.0 * (rng.random(600) < 0.5) if two_valued else rng.normal(size=600)
    X, found, max_t = rng.binomial(2, special.expit(-1 + np.outer(c, rng.normal(size=80)))), [], 0
    for seed in range(30):
        noise = rng.normal(size=600)
        y = {
            "rounded": np.round(50 + 2.2 * noise),
            "lognormal": np.exp(c / 2 + noise),
            "likert": np.clip(np.round(3 + c + noise), 1, 5),
            "zeros": np.maximum(c + noise - 0.5, 0),
        }[kind]
        result = sf.screen(X, y, covariates=c, permutations=39, seed=seed)
        found.append(result.pvalue)
        max_t += result.adjusted("maxT").min() <= 0.05
    assert share_with_a_hit(np.transpose(found)) <= 4 / 30 and max_t <= 5
    assert sf.screen(X, y + 0.6 * np.std(y) * X[:, 7], covariates=c).ranking[0] == 7


def test_two_classes_with_covariates_are_pointed_to_the_logistic_test():
    X, y, _ = sf.simulate(200, 20)
    z = np.sin(np.arange(200))
    with pytest.raises(ValueError, match="method='correlation'"):
        sf.screen(X, y, covariates=z)
    found = sf.screen(X, y, covariates=z, method="correlation")
    assert_allclose(found.pvalue, sf.scan(X, y, covariates=z).pvalue)


@pytest.mark.parametrize("method", ["lr", "chi2"])
@pytest.mark.parametrize("count", [2, 10, 50, 150, 170])
def test_strata_keep_the_power_of_the_mantel_haenszel_test(backend, method, count):
    rng = np.random.default_rng(count)
    strata, X = np.arange(2_000) % count, 1 * (rng.random((2_000, 6)) < 0.3)
    y = 1 * (rng.random(2_000) < special.expit(0.6 * X[:, 0] + np.sin(strata)))
    tables = np.bincount(4 * strata + 2 * X[:, 0] + y, minlength=4 * count).reshape(-1, 2, 2)
    expected = stats.chi2.logsf(StratifiedTable(tables.T).test_null_odds().statistic, 1)
    result = sf.screen(backend(X), y, strata=strata, method=method, permutations=19)
    assert backend.host(result.log_pvalue)[0] == pytest.approx(expected, rel=0.08)
    assert backend.host(result.adjusted("maxT"))[0] == 1 / 20


def test_an_effect_that_reverses_between_strata_is_still_found():
    rng = np.random.default_rng(1)
    strata, X = np.arange(1_000) % 2, rng.integers(0, 2, (1_000, 30))
    y = rng.random(1_000) < 0.35 + 0.3 * (X[:, 4] == strata)
    result = sf.screen(X, y, strata=strata, keep="fwer", permutations=99)
    assert result.selected.tolist() == [4] and result.pvalue[4] < 1e-12


@pytest.mark.parametrize("contain", [np.asarray, sp.csr_array])
def test_permutations_within_strata_hold_their_size(contain):
    rng = np.random.default_rng(2)
    strata = np.arange(300) % 30
    X = rng.binomial(2, special.expit(np.sin(strata))[:, None], (300, 600)).astype(float)
    X[:, :300][rng.random((300, 300)) < 0.2] = np.nan
    y = rng.random(300) < special.expit(2 * np.sin(strata))
    pvalue = sf.screen(contain(X), y, strata=strata, permutations=99).perm_pvalue
    for half in (pvalue[:300], pvalue[300:]):
        assert 0.04 < np.mean(half <= 0.1) < 0.15


def test_an_identifier_within_many_strata_takes_little_memory():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame({"id": np.arange(100_000).astype(str), "x": rng.integers(0, 2, 100_000)})
    frame["id"], y = "p" + frame["id"], rng.random(100_000) < 0.4 + 0.05 * frame.x
    tracemalloc.start()
    result = sf.screen(frame, y, strata=np.arange(100_000) // 50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.ranking[0] == 1 and result.n_levels[0] == 100_000 and peak < 150 << 20


def test_correlations_within_thousands_of_pairs_equal_paired_differences(backend):
    rng = np.random.default_rng(4)
    X, y = rng.normal(size=(8_000, 3)), rng.normal(size=8_000)
    result = sf.screen(backend(X), y, strata=np.arange(8_000) // 2, method="correlation")
    dx, dy = X[::2] - X[1::2], y[::2] - y[1::2]
    expected = np.abs(dy @ dx) / np.linalg.norm(dx, axis=0) / np.linalg.norm(dy)
    assert_allclose(backend.host(result.score), expected)


def test_enriched_is_the_class_with_the_highest_mean(backend, kernels):
    y, X = np.where(np.arange(400) < 200, "negative", "positive"), np.zeros((400, 3))
    X[:50, :2], X[200:205, :2], X[300] = 1, 1, [2, 90, 1]
    expected = ["negative", "positive", "positive"]
    for data in (backend(X), backend.sparse(sp.csr_array(X))):
        for strata in (None, np.arange(400) % 2):
            assert sf.screen(data, y, strata=strata).enriched.tolist() == expected
    text = np.array(["a", "b", "c"])[X[:, :1].astype(int)]
    assert sf.screen(text, y).enriched.tolist() == ["positive"]


@pytest.mark.parametrize("seed", range(10))
def test_scores_and_counts_are_measurements_and_labels_are_classes(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 2, (3_000, 3))
    score = np.clip(rng.normal(50, 18, 3_000).round(), 0, 100)
    shares = rng.dirichlet(np.full(20, 3.0))
    with warnings.catch_warnings(action="error"):
        for y in (score, rng.poisson(4, 3_000), rng.poisson(7, 3_000)):
            assert_allclose(sf.screen(X, y).statistic, sf.screen(X, y + 2).statistic)
        for y in (
            rng.integers(0, 20, 3_000),
            np.arange(3_000) % 100,
            rng.choice(20, 3_000, p=shares),
        ):
            assert (sf.screen(X, y).df == len(set(y)) - 1).all()


def test_whole_numbers_that_could_be_either_get_a_message():
    rng = np.random.default_rng(0)
    X, by_size = rng.integers(0, 2, (3_000, 3)), 1 / np.arange(3, 18)
    for y in (rng.integers(0, 91, 3_000), rng.choice(15, 3_000, p=by_size / by_size.sum())):
        with pytest.warns(sf.ScreenfitWarning, match="read as classes.*categorical_y=False"):
            sf.screen(X, y)


def test_ties_at_the_cut_off_get_a_warning():
    X = np.random.default_rng(0).normal(size=(6, 500))
    with pytest.warns(sf.ScreenfitWarning, match="order of the columns decided"):
        sf.screen(X, [0, 0, 0, 1, 1, 1])


def test_too_many_permutations_are_refused_at_once():
    with pytest.raises(ValueError, match="permutations must be at most"):
        sf.screen([0, 1, 0, 1], [0, 1, 1, 0], permutations=10**9)


def test_a_new_statistic_is_one_class(monkeypatch):
    class Negated(TableMethod):
        """Largest where Pearson's statistic is smallest, so that it cannot pass for another."""

        name, title = "negated", "Negated"

        def statistic(self, tables, calibration):
            return 1e3 / (1 + pearson(tables))

    monkeypatch.setitem(METHODS, "negated", Negated())
    X, y, _ = sf.simulate(300, 40)
    ours, plain = (sf.screen(X, y, method=one, permutations=99) for one in ("negated", "chi2"))
    assert_allclose(ours.statistic, 1e3 / (1 + plain.statistic))
    assert (ours.perm_pvalue + plain.perm_pvalue > 1).all() and ours.perm_pvalue[:10].min() == 1


def test_counts_whose_spread_alone_follows_a_covariate_give_no_hits():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(10_000, 2))
    X = rng.binomial(2, 1 / (1 + np.exp(1 - Z[:, :1] * rng.normal(size=40))))
    variance = np.exp(Z[:, 0]) / 2
    responses = rng.poisson(rng.gamma(1 / variance, variance, (20, 10_000)) / 2)
    found = [sf.screen(X, y, covariates=Z, categorical_y=False).pvalue for y in responses]
    assert np.mean(np.array(found) < 0.05) < 0.08


@pytest.mark.parametrize("kind", ["cases", "curve", "counts", "spread"])
@pytest.mark.parametrize("in_strata", [False, True])
def test_permutations_of_correlations_hold_their_size_and_power_beside_covariates(kind, in_strata):
    rng = np.random.default_rng(0)
    c, strata = rng.normal(size=600), np.arange(600) % 3 if in_strata else None
    X = rng.binomial(2, special.expit(-2 + np.outer(c, rng.normal(size=100))))
    X[:, 0] = rng.binomial(2, 0.4, 600)
    false_hits = found = by_holm = 0
    for seed in range(30):
        y = {
            "cases": rng.random(600) < special.expit(-2.5 + 2 * c + 0.8 * X[:, 0]),
            "curve": c * c + 0.25 * X[:, 0] + rng.normal(size=600),
            "counts": 1.0 * rng.poisson(np.exp(c + 0.2 * X[:, 0])),
            "spread": c + 0.35 * X[:, 0] + np.exp(c / 2) * rng.normal(size=600),
        }[kind]
        options = {"covariates": c, "strata": strata, "permutations": 39, "seed": seed}
        result = sf.screen(X, y, method="correlation", keep="fwer", **options)
        false_hits, found = false_hits + np.any(result.selected > 0), found + (0 in result.selected)
        by_holm += result.adjusted("holm")[0] <= 0.05
    assert false_hits <= 4
    assert found >= 0.7 * by_holm > 7


def test_permutations_beside_covariates_are_the_same_on_every_backend(backend):
    rng = np.random.default_rng(1)
    X, c = rng.binomial(2, 0.3, (200, 30)), rng.normal(size=200)
    options = {"method": "correlation", "covariates": c, "permutations": 19}
    for y in (rng.random(200) < special.expit(c), np.exp(c / 2) * rng.normal(size=200)):
        found = backend.host(sf.screen(backend(X), y, **options).perm_pvalue)
        assert_allclose(found, sf.screen(X, y, **options).perm_pvalue)
