"""Responses whose slope in a covariate differs among sites or subjects, as the features' do."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit

import screenfit as sf
from tests.simulated import assert_only_the_classical_test_is_fooled

ROWS, RUNS = 1_200, 60


def study(levels, rng, features=100):
    """The covariates, the mean of y, and features that depend on the covariates alone."""
    age, site = rng.normal(size=ROWS), np.arange(ROWS) % levels
    slopes = rng.normal(size=levels)[site]
    X = rng.binomial(2, expit(-1 + np.outer(age * slopes, rng.normal(size=features))))
    return pd.DataFrame({"age": 50 + 10 * age, "site": pd.Categorical(site)}), age * slopes, X


@pytest.mark.parametrize("levels", [20, 40, 240, 400])
def test_slopes_by_level_give_no_hits_and_hide_no_cause(levels):
    rng = np.random.default_rng(0)
    Z, mean, X = study(levels, rng)
    Y = mean[:, None] + rng.normal(size=(ROWS, RUNS))
    assert_only_the_classical_test_is_fooled(X, Y, Z, classical_over=0.8, screened=RUNS)
    assert np.mean(sf.scan(X[:, :1], Y + X[:, :1] / 2, covariates=Z).pvalue < 1e-3) > 0.8


@pytest.mark.parametrize("levels", [20, 40])
def test_a_split_allows_for_slopes_by_site(levels):
    rng = np.random.default_rng(1)
    Z, mean, X = study(levels, rng)
    results = [sf.screen_and_fit(X, mean + rng.normal(size=ROWS), covariates=Z) for _ in range(10)]
    assert sum(result.to_frame().significant.any() for result in results) <= 2


@pytest.mark.filterwarnings("error:Left out of the covariates")
@pytest.mark.parametrize("levels", [12, 40])
@pytest.mark.parametrize("container", ["dense", "sparse", "missing"])
def test_the_slopes_are_named_and_fitted_as_if_they_were_given(backend, levels, container):
    rng = np.random.default_rng(2)
    Z, mean, X = study(levels, rng, features=3)
    X, y = 1.0 * X, mean + X[:, 0] / 4 + rng.normal(size=ROWS)
    if container == "missing":
        X[rng.random(X.shape) < 0.1] = X[Z.site == 3, 1] = np.nan
    given = scipy.sparse.csc_array(X) if container == "sparse" else backend(X)
    result = sf.scan(given, y, covariates=Z)
    assert "the model has a slope of age for each level of site\n" in repr(result)
    coef, stderr = (
        one if container == "sparse" else backend.host(one) for one in (result.coef, result.stderr)
    )
    for at, x in enumerate(X.T):
        own = Z[x == x]
        sites = 1.0 * pd.get_dummies(own.site.astype(int)).to_numpy()
        fit = sm.OLS(y[x == x], np.c_[x[x == x], sites, sites * own[["age"]].to_numpy()]).fit()
        assert_allclose([coef[at], stderr[at]], [fit.params[0], fit.bse[0]], 1e-7)


@pytest.mark.filterwarnings("error:Left out of the covariates")
@pytest.mark.parametrize("levels", [12, 32])
def test_odds_ratios_are_those_beside_the_slopes(backend, levels):
    rng = np.random.default_rng(3)
    Z, mean, X = study(levels, rng, features=1)
    y = 1.0 * (rng.random(ROWS) < expit(0.8 * mean + X[:, 0] - 0.5))
    result = sf.scan(backend(X), y, covariates=Z)
    assert "the model has a slope of age for each level of site\n" in repr(result)
    sites = 1.0 * pd.get_dummies(Z.site).to_numpy()
    fit = sm.Logit(y, np.c_[X, sites, sites * Z[["age"]].to_numpy()]).fit(disp=False)
    found = [backend.host(one)[0] for one in (result.coef, result.stderr)]
    assert_allclose(found, [fit.params[0], fit.bse[0]], 1e-3)


@pytest.mark.parametrize("noise", ["lognormal", "one case in each set"])
def test_heavy_tails_and_matched_sets_are_not_taken_for_slopes(noise):
    """Slopes would cost sets of five a quarter of their information."""
    rng, runs = np.random.default_rng(4), 100
    Z, _, X = study(sets := ROWS // 5, rng, features=1)
    Y = Z[["age"]].to_numpy() / 10 + rng.gumbel(size=(ROWS, runs))
    if noise == "lognormal":
        Y = rng.lognormal(size=Y.shape)
    else:
        Y = np.tile(Y.reshape(5, sets, runs).max(axis=0), (5, 1)) == Y
    assert np.mean(sf.scan(X, Y, covariates=Z).df_resid <= ROWS - 2 * sets) < 0.08
