"""Features that are missing more often in one class, as when cases and controls are typed apart."""

import numpy as np
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit

import screenfit as sf

ROWS = 1_500


def with_missing(rng, X, y, in_cases, in_controls):
    return np.where(rng.random(X.shape) < np.where(y, in_cases, in_controls)[:, None], np.nan, X)


@pytest.mark.parametrize(("in_cases", "in_controls"), [(0, 0.7), (0.6, 0), (0.02, 0.3)])
def test_pvalues_are_uniform(in_cases, in_controls):
    rng = np.random.default_rng(0)
    y = rng.random(ROWS) < 0.1
    X = with_missing(rng, rng.binomial(2, 0.3, (ROWS, 3_000)), y, in_cases, in_controls)
    result = sf.scan(X, y)
    assert 0.85 < result.inflation < 1.15
    assert 0.005 < np.mean(result.pvalue < 0.01) < 0.016


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("sites", [1, 40])
def test_a_hit_is_tested_as_on_its_own_rows(backend, layout, sites):
    rng = np.random.default_rng(1)
    Z, X = rng.normal(size=(ROWS, 2)), rng.binomial(2, 0.3, (ROWS, 12))
    y = rng.random(ROWS) < expit(-2 + Z[:, 0] + 0.8 * X[:, 0])
    X = with_missing(rng, X, y, 0.02, 0.6)
    covariates = {"a": Z[:, 0], "b": Z[:, 1]}
    if sites > 1:
        covariates["site"] = np.char.add("site ", (np.arange(ROWS) % sites).astype(str))
    found = sf.scan(layout(X), y, covariates=covariates, device=backend.device)
    alone = sf.scan(X[:, 0], np.where(np.isnan(X[:, 0]), np.nan, y), covariates=covariates)
    assert_allclose(found.log_pvalue[0], alone.log_pvalue[0], 1e-5)
    dummies = np.arange(ROWS)[:, None] % sites == np.arange(sites)
    for at, x in enumerate(X.T):
        fit = sm.Logit(1.0 * y, np.c_[x, Z, dummies], missing="drop").fit(disp=False)
        assert abs(found.coef[at] - fit.params[0]) < (0.3 if at else 0.01) * fit.bse[0]
        assert_allclose(found.stderr[at], fit.bse[0], 0.1)


def test_screen_and_fit_finds_the_cause_and_nothing_else():
    rng, false_hits, causes = np.random.default_rng(2), 0, 0
    for _ in range(20):
        X = rng.binomial(2, 0.3, (ROWS, 100))
        y = rng.random(ROWS) < expit(-3.2 + 1.2 * X[:, 0])
        found = sf.screen_and_fit(with_missing(rng, X, y, 0, 0.7), y).significant
        false_hits, causes = false_hits + np.any(found > 0), causes + (0 in found)
    assert false_hits <= 3 and causes >= 17


def test_filled_values_of_rare_features_give_screen_and_fit_no_false_hits():
    rng, false_hits = np.random.default_rng(3), 0
    for _ in range(80):
        X, y = rng.random((ROWS, 200)) < 0.02, rng.random(ROWS) < 0.1
        false_hits += len(sf.screen_and_fit(with_missing(rng, X, y, 0, 0.7), y).significant) > 0
    assert false_hits <= 8
