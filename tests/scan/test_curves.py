"""Responses that are curved in the covariates, beside features that follow those covariates."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit

import screenfit as sf
from tests.simulated import assert_only_the_classical_test_is_fooled, share_with_a_hit

ROWS, RUNS = 1_500, 60


def confounded(shape, rng):
    """The covariates, the mean of y, and features that depend on the covariates alone."""
    age, sex, site = rng.normal(size=ROWS), rng.choice([-1, 1], ROWS), rng.integers(0, 6, ROWS)
    level = np.linspace(-1.5, 1.5, 6)[site]
    smoker, dose = site % 2, np.where((age > 0.4) & (sex > 0), 2.0, 0.0)
    covariates, mean, beside = {
        "step": ({"age": age, "sex": sex}, 2.0 * (age > 0.4), 2.0 * (age > 0.4)),
        "step in one sex": ({"age": age, "sex": sex}, dose, dose),
        "three-way": (
            {"age": age, "sex": sex, "smoker": smoker},
            1.5 * age * (sex > 0) * smoker,
            2 * age * (sex > 0) * smoker,
        ),
        "product": ({"age": age, "sex": sex}, age + 0.5 * age * sex, sex),
        "slopes": ({"age": age, "site": pd.Categorical(site)}, 0.6 * age * level, level),
        "log": ({"depth": np.exp(1.5 * age)}, 3 * age, 0 * age),
        "cycle": ({"day": age}, 2 * np.sin(2 * age), 0 * age),
    }[shape]
    X = rng.binomial(2, expit(-2 + np.c_[age, beside] @ rng.normal(size=(2, 100))))
    return pd.DataFrame(covariates), mean, X


@pytest.mark.parametrize(
    "shape", ["product", "slopes", "log", "cycle", "step", "step in one sex", "three-way"]
)
def test_a_curve_gives_no_hits_and_hides_no_cause(shape):
    rng = np.random.default_rng(0)
    Z, mean, X = confounded(shape, rng)
    Y = mean[:, None] + rng.normal(size=(ROWS, RUNS))
    assert_only_the_classical_test_is_fooled(X, Y, Z, classical_over=0.8, screened=30)
    # The power is that of a test that knows the true mean.
    Y += 0.2 * X[:, :1]
    found = sf.scan(X[:, :1], Y, covariates=Z).log_pvalue
    known = sf.scan(X[:, :1], Y, covariates=Z.assign(mean=mean), cov="classical").log_pvalue
    assert 0.8 < found.mean() / known.mean() < 1.2


def test_a_product_of_covariates_gives_no_hits_for_two_classes():
    rng = np.random.default_rng(1)
    Z, mean, X = confounded("product", rng)
    Y = rng.random((ROWS, RUNS)) < expit(-1 + 1.5 * mean)[:, None]
    assert share_with_a_hit(sf.scan(X, Y, covariates=Z).pvalue) <= 0.14


@pytest.mark.parametrize("two_classes", [False, True])
def test_a_product_is_named_and_fitted_as_if_it_were_given(backend, two_classes):
    rng = np.random.default_rng(2)
    Z, mean, X = confounded("product", rng)
    mean = 1.5 * mean + X[:, 0] / 2
    y = 1.0 * (rng.random(ROWS) < expit(mean)) if two_classes else mean + rng.normal(size=ROWS)
    result = sf.scan(backend(X), y, covariates=Z.assign(age=1e6 + 1e3 * Z.age))
    assert "the model has the product of age and sex\n" in repr(result)
    design = np.c_[X[:, 0], np.ones(ROWS), Z, Z.age * Z.sex]
    fit = sm.Logit(y, design).fit(disp=False) if two_classes else sm.OLS(y, design).fit()
    assert_allclose(backend.host(result.coef)[0], fit.params[0], 1e-3 if two_classes else 1e-8)


@pytest.mark.parametrize("two_classes", [False, True])
def test_a_sharp_step_is_named_and_found_to_the_row(backend, two_classes):
    rng = np.random.default_rng(5)
    day = np.arange(ROWS) // 30
    X, mean = rng.binomial(2, 0.2 + 0.5 * (day[:, None] > 31), (ROWS, 2)), 5.0 * (day > 31) - 2.5
    y = 1.0 * (rng.random(ROWS) < expit(mean)) if two_classes else mean + rng.normal(size=ROWS)
    result = sf.scan(backend(X), y, covariates={"day": day})
    assert "the model has a spline of day, a step in day\n" in repr(result)
    given = sf.scan(X, y, covariates={"day": day, "late": day > 31})
    assert_allclose(backend.host(result.coef), given.coef, atol=0.1 * given.stderr.min())


def test_a_product_of_three_is_named():
    rng = np.random.default_rng(6)
    Z, mean, X = confounded("three-way", rng)
    result = sf.scan(X, 3 * mean + rng.normal(size=ROWS), covariates=Z)
    assert re.search(r"the product of (age|sex|smoker), \w+ and \w+", repr(result))


def test_a_response_without_noise_gains_only_so_many_terms():
    rng = np.random.default_rng(7)
    Z = rng.normal(size=(ROWS, 2))
    result = sf.scan(rng.random((ROWS, 1)), np.hypot(*Z.T), covariates=Z)
    assert ROWS - 100 < result.df_resid[0] < ROWS - 30


def test_a_refined_spline_is_the_same_on_every_backend(backend):
    rng = np.random.default_rng(3)
    Z, mean, X = confounded("cycle", rng)
    y = np.where(np.arange(ROWS) < 9, np.nan, mean + rng.normal(size=ROWS))
    result = sf.scan(backend(X), y, covariates=Z)
    assert backend.host(result.df_resid)[0] < ROWS - 9 - 3 - 3
    assert_allclose(backend.host(result.pvalue), sf.scan(X, y, covariates=Z).pvalue, 1e-6)


def test_a_feature_tested_alone_in_a_split_is_tested_beside_the_curves():
    rng = np.random.default_rng(4)
    Z, mean, X = confounded("product", rng)
    frames = [
        sf.screen_and_fit(X, 3 * mean + rng.normal(size=ROWS), covariates=Z).to_frame()
        for _ in range(12)
    ]
    alone = pd.concat(frames).alone_pvalue.dropna()
    assert len(alone) > 20 and np.mean(alone < 0.05) < 0.15


def test_a_curved_covariate_cannot_drive_the_terminal():
    rng = np.random.default_rng(0)
    z = rng.normal(size=300)
    result = sf.scan(rng.random((300, 3)), z**2 + rng.normal(size=300), covariates={"a\x1b[2J": z})
    assert "a spline of a\\x1b[2J" in repr(result) and "\x1b" not in repr(result)
