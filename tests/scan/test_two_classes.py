"""The logistic scan, against statsmodels, exact tests and simulated nulls."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import screenfit as sf
from screenfit._backend.devices import to_host
from tests.reference import firth
from tests.simulated import share_with_a_hit


def study(rows=1_500, seed=0):
    """Features from rare to common and skewed. The last three matter."""
    rng = np.random.default_rng(seed)
    X = np.c_[
        rng.binomial(2, np.geomspace(0.004, 0.4, 21), (rows, 21)), rng.lognormal(size=(rows, 3))
    ]
    X[:, -1], X[:, -2], Z = X[:, 6], X[::-1, 20], rng.normal(size=(rows, 2))
    X[:, 6] = X[::-1, 7]
    log_odds = -2.5 + Z[:, 0] + 2 * X[:, -1] + 0.7 * X[:, -2] + 0.3 * X[:, -3]
    return X, 1.0 * (rng.random(rows) < special.expit(log_odds)), Z


@pytest.mark.parametrize("layout", ["dense", "sparse"])
@pytest.mark.parametrize("missing", [0, 0.05])
def test_odds_ratios_equal_statsmodels(backend, kernels, layout, missing):
    X, y, Z = study()
    X[np.random.default_rng(1).random(X.shape) < missing] = np.nan
    data = backend.sparse(sp.csr_array(X)) if layout == "sparse" else backend(X)
    frame = sf.scan(data, backend(y), covariates=backend(Z), device=backend.device).to_frame()
    assert (frame.pvalue[-3:] < 1e-3).all()
    for x, ours in zip(X.T, frame.itertuples(), strict=True):
        rows = ~np.isnan(x)
        design = sm.add_constant(np.c_[Z, x][rows])
        if not x[rows] @ y[rows]:
            assert ours.coef == pytest.approx(firth(design, y[rows])[-1], abs=ours.stderr / 4)
            continue
        fit, close = sm.Logit(y[rows], design).fit(disp=False), ours.pvalue < 1e-3
        assert ours.coef == pytest.approx(
            fit.params[-1], abs=fit.bse[-1] * (3e-3 if close else 0.25)
        )
        assert ours.stderr == pytest.approx(fit.bse[-1], rel=1e-2 if close else 0.3)
        assert ours.n_obs == rows.sum()
    assert_allclose(np.log(frame.odds_ratio_upper), frame.coef + 1.959964 * frame.stderr, 1e-5)


def test_a_common_feature_gets_raos_score_test():
    X, y, Z = study(6_000)
    X, base = X[:, 15:21], sm.add_constant(Z)
    null = sm.GLM(y, base, sm.families.Binomial()).fit()
    expected = [null.score_test(exog_extra=x[:, None])[1][0] for x in X.T]
    assert_allclose(sf.scan(X, y, covariates=Z).pvalue, expected, rtol=0.02)


def test_a_rare_risk_variant_is_near_fishers_test(backend):
    y, x = np.arange(10_000) < 200, np.zeros(10_000)
    x[:23] = x[200:396] = 1
    result = sf.scan(backend(np.c_[x, 1 - x, 2 * x + 5]), backend(y))
    exact = stats.fisher_exact([[23, 177], [196, 9_604]])
    assert ((backend.host(result.pvalue) / exact.pvalue - 0.75) ** 2 < 0.25**2).all()
    assert_allclose(backend.host(result.coef), np.log(exact.statistic) * np.array([1, -1, 0.5]))


def test_a_feature_that_separates_gets_firths_estimate(backend):
    _, y, Z = study(300)
    x = y * (np.arange(300) % 4 == 0)
    result = sf.scan(backend(np.c_[x, y]), backend(y), covariates=backend(Z))
    expected = [firth(sm.add_constant(np.c_[Z, one]), y)[-1] for one in (x, y)]
    assert_allclose(backend.host(result.coef), expected, rtol=1e-4)
    assert (backend.host(result.pvalue) > 0).all() and backend.host(result.pvalue).max() < 1e-6


def test_a_rare_hit_that_separates_needs_no_refit_for_firths_estimate(monkeypatch):
    _, y, Z = study(40_000)
    x = np.isin(np.arange(40_000), np.flatnonzero(y * (Z[:, 0] < 0))[:4])
    monkeypatch.delattr("screenfit._scan.logistic.fit_logistic")
    result = sf.scan(x, y, covariates=Z)
    expected = firth(sm.add_constant(np.c_[Z, x]), y)[-1]
    assert result.pvalue[0] < 1e-3 and abs(result.coef[0] - expected) < 2e-3 * result.stderr[0]
    assert_allclose(result.odds_ratio, np.exp(result.coef))


@pytest.mark.parametrize("batches", [4, 50])
def test_a_batch_without_cases_says_nothing(backend, batches):
    X, y, _ = study()
    batch = np.arange(1_500) % batches
    y[batch == 0], X[:, 0] = 0, (batch == 0) * (np.arange(1_500) < 700)
    rest = batch > 0
    expected = sf.scan(X[rest], y[rest], covariates=pd.Categorical(batch[rest]))
    result = sf.scan(backend(X), backend(y), covariates=pd.Categorical(batch))
    assert np.isnan(backend.host(result.pvalue)[0]) and (backend.host(result.n_obs) == 1_500).all()
    assert_allclose(backend.host(result.log_pvalue), expected.log_pvalue, rtol=0.01)
    assert_allclose(backend.host(result.coef)[-3:], expected.coef[-3:], rtol=1e-4)


def test_matched_pairs_give_the_conditional_odds_ratio_and_mcnemars_test(backend):
    rng = np.random.default_rng(2)
    y, pair = np.arange(600) % 2, pd.Categorical(np.arange(600) // 2)
    x = 1.0 * (rng.random(600) < 0.3 + 0.2 * y)
    up, down = np.sum(x[1::2] > x[::2]), np.sum(x[1::2] < x[::2])
    result = sf.scan(backend(x), backend(y), covariates=pair)
    assert_allclose(backend.host(result.coef), np.log(up / down), rtol=1e-6)
    assert_allclose(backend.host(result.stderr), np.sqrt(1 / up + 1 / down), rtol=1e-6)
    mcnemar = stats.chi2.logsf((up - down) ** 2 / (up + down), 1)
    assert_allclose(backend.host(result.log_pvalue), mcnemar, rtol=0.03)


def test_few_rows_keep_the_guarded_linear_test_for_many_valued_features(backend):
    rng = np.random.default_rng(3)
    y = np.arange(10) % 2
    X = np.c_[y + 0.1 * rng.normal(size=10), y, rng.integers(0, 3, 10)]
    pvalue = to_host(sf.scan(backend(X), backend(y)).pvalue)
    assert_allclose(pvalue[0], sf.scan(X, y, cov="guarded").pvalue[0])
    assert pvalue[0] < 1e-3 and 2 * 0.5**10 / 2 < pvalue[1] < 0.01


@pytest.mark.parametrize("curved", [False, True])
def test_cases_and_features_that_follow_a_covariate_give_no_hits(curved):
    rng = np.random.default_rng(4)
    c = rng.normal(size=(1_000, 1))
    X = rng.binomial(2, special.expit(-2 + c * rng.normal(size=150)))
    Y = rng.random((1_000, 60)) < special.expit(-2.5 + (c * c if curved else 2 * c))
    result = sf.scan(X, Y, covariates=c)
    assert share_with_a_hit(result.pvalue) <= 0.12 and 0.85 < result.inflation < 1.15
    assert share_with_a_hit(sf.scan(X, Y, covariates=c, cov="guarded").pvalue) > 0.5
    assert not curved or "spline of x0" in repr(result)


def test_matched_pairs_give_no_hits():
    rng = np.random.default_rng(5)
    pair, first = np.arange(200) // 2, rng.random((100, 60)) < 0.5
    X = rng.binomial(2, special.expit(rng.normal(size=(100, 150))[pair]))
    Y = np.stack([first, ~first], axis=1).reshape(200, 60)
    assert share_with_a_hit(sf.scan(X, Y, covariates=pd.Categorical(pair)).pvalue) <= 0.12


def test_rare_variants_have_the_power_of_fishers_test():
    rng = np.random.default_rng(6)
    x = np.arange(5_000) < 50
    Y = rng.random((5_000, 60)) < np.where(x, 0.2, 0.02)[:, None]
    tables = [np.bincount(2 * x + y).reshape(2, 2) for y in Y.T]
    exact = np.mean([stats.fisher_exact(table).pvalue < 5e-6 for table in tables])
    assert 0.5 < exact <= np.mean(sf.scan(x, Y).pvalue < 5e-6) + 0.04
