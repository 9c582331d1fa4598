"""The default scan of numbers whose noise is not normal, not constant, or curved in a covariate."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy import special

import screenfit as sf
from screenfit._backend.devices import to_host
from tests.simulated import assert_only_the_classical_test_is_fooled, share_with_a_hit


def rare(rng, rows=1_000, width=200, pull=0.0):
    return 1.0 * (rng.random((rows, width)) < rng.uniform(0.002, 0.03, width) * (1 + pull))


@pytest.mark.parametrize("rows", [12, 40, 400])
def test_a_normal_response_nearly_always_gets_the_classical_numbers(rows):
    rng = np.random.default_rng(rows)
    X, Z = rare(rng, rows, 30) + (np.arange(rows) < 2)[:, None], rng.normal(size=(rows, rows // 10))
    Y = Z.sum(axis=1, keepdims=True) + rng.normal(size=(rows, 400))
    ours, plain = (sf.scan(X, Y, covariates=Z, cov=cov) for cov in (None, "classical"))
    assert np.mean(np.isclose(ours.pvalue, plain.pvalue, 1e-12, 0).all(axis=0)) > 0.94


@pytest.mark.parametrize("noise", ["gamma", "poisson", "lognormal"])
def test_skewed_noise_gives_no_hits_among_rare_features(noise):
    rng = np.random.default_rng(0)
    X, Y = (
        rare(rng),
        getattr(rng, noise)(*{"gamma": [4], "poisson": [1]}.get(noise, []), size=(1_000, 200)),
    )
    ours, plain = sf.scan(X, Y), sf.scan(X, Y, cov="classical")
    assert share_with_a_hit(ours.pvalue) <= 0.08 < 0.12 < share_with_a_hit(plain.pvalue)
    assert_allclose(ours.stderr, plain.stderr)
    assert not (ours.pvalue < plain.pvalue * (1 - 1e-12)).any()


def test_skewed_features_on_few_rows_give_no_hits():
    rng = np.random.default_rng(1)
    X, Y = rng.lognormal(size=(2, 60, 200))
    with pytest.warns(sf.ScreenfitWarning, match="gross outlier"):
        assert share_with_a_hit(sf.scan(X, Y).pvalue) <= 0.08


def test_spread_and_features_that_follow_a_covariate_give_no_hits():
    rng = np.random.default_rng(2)
    group = 1.0 * (np.arange(1_000) < 200)[:, None]
    X, Y = rare(rng, pull=6 * group), rng.normal(size=(1_000, 200)) * (1 + group / 2)
    ours, plain = (sf.scan(X, Y, covariates=group, cov=cov) for cov in (None, "classical"))
    assert share_with_a_hit(ours.pvalue) <= 0.08 < 0.3 < share_with_a_hit(plain.pvalue)
    assert "the spread follows the covariates" in repr(ours)


@pytest.mark.parametrize("covariates", [1, 4])
@pytest.mark.parametrize("power", [1, 2])
def test_counts_that_are_curved_in_the_covariates_give_no_hits(covariates, power):
    rng = np.random.default_rng(3)
    Z = rng.normal(size=(1_000, covariates))
    index = Z.sum(axis=1, keepdims=True) / np.sqrt(covariates) if power == 1 else Z[:, :1]
    X = rng.binomial(2, special.expit(-2 + index * rng.normal(size=150)))
    Y = rng.poisson(np.exp(0.8 * index) if power == 1 else 0.5 + index**2, (1_000, 60))
    assert share_with_a_hit(sf.scan(X, Y, covariates=Z).pvalue) <= 0.12
    assert share_with_a_hit(sf.scan(X, Y, covariates=Z, cov="classical").pvalue) > 0.8
    if covariates == 1:
        screens = [sf.screen(X, y, covariates=Z, categorical_y=False).pvalue for y in Y.T]
        assert share_with_a_hit(np.transpose(screens)) <= 0.12


def test_the_tail_equals_that_of_permutations():
    rng = np.random.default_rng(4)
    y, x = rng.lognormal(size=500), np.arange(500) < 8
    y[x] += 3.5
    sums = y[rng.integers(0, 500, (1_000_000, 8))].mean(axis=1)
    expected = np.mean(np.abs(sums - y.mean()) >= y[x].mean() - y.mean())
    assert 1e-4 < expected < 0.01 and sf.scan(x, y).pvalue[0] == pytest.approx(expected, rel=0.25)
    assert sf.scan(x, y, cov="classical").pvalue[0] < expected / 30


def test_a_few_carriers_with_a_large_effect_are_found():
    rng = np.random.default_rng(5)
    x = np.arange(1_000) < 15
    Y = rng.lognormal(size=(1_000, 100)) + 6 * x[:, None]
    assert np.mean(sf.scan(x, Y).pvalue < 5e-5) > 0.8


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_backends_containers_and_codings_agree(backend, kernels, layout):
    rng = np.random.default_rng(6)
    Z = rng.normal(size=(1_200, 2))
    X = np.c_[
        rare(rng, 1_200, 30), rng.binomial(2, 0.3, (1_200, 5)), rng.lognormal(size=(1_200, 5))
    ]
    Y = rng.lognormal(size=(1_200, 4)) * np.exp(Z[:, :1] * [0, 0, 0.6, 0.6]) + X[:, [3, 32, 9, 37]]
    X[rng.random(X.shape) < 0.02], Y[:50, 1] = np.nan, np.nan
    expected = sf.scan(X, Y, covariates=Z, device="cpu")
    assert np.sum(expected.pvalue > 2 * sf.scan(X, Y, covariates=Z, cov="classical").pvalue) > 3
    for cells in (X, 2 - X):
        data = backend.sparse(sp.csr_array(cells)) if layout == "sparse" else backend(cells)
        found = sf.scan(data, backend(Y), covariates=backend(Z), device=backend.device)
        assert_allclose(to_host(found.log_pvalue), expected.log_pvalue, rtol=1e-7)
    alone = sf.screen(X, Y[:, 2], covariates=Z, method="correlation")
    assert_allclose(alone.pvalue, expected.pvalue[:, 2], rtol=1e-7)


def test_a_gross_outlier_is_named():
    rng = np.random.default_rng(7)
    y = np.where(np.arange(300) == 17, 999, rng.normal(size=300))
    with pytest.warns(sf.ScreenfitWarning, match="y has a gross outlier in row 17"):
        sf.scan(rng.normal(size=(300, 4)), y)


def test_skewed_noise_on_twenty_rows_gives_few_hits():
    rng = np.random.default_rng(0)
    X, Y = rng.lognormal(size=(20, 200)), rng.gamma(2, size=(20, 600))
    assert share_with_a_hit(sf.scan(X, Y).pvalue) < 0.07
    assert share_with_a_hit(sf.scan(X, Y, cov="classical").pvalue) > 0.12


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("noise", ["spread", "skewed"])
def test_matched_sets_that_differ_in_spread_or_level_give_no_hits(size, noise):
    rng = np.random.default_rng(5)
    sets = np.arange(600) // size
    level, labels = rng.normal(size=600)[sets, None], np.char.add("set ", sets.astype(str))
    X = rng.binomial(2, special.expit(-2 + level * rng.normal(size=200)))
    Y = level + rng.lognormal(size=(600, 200))
    if noise == "spread":
        Y = np.exp(level / 2) * rng.normal(size=Y.shape)
        assert share_with_a_hit(sf.scan(X, Y, covariates=labels, cov="classical").pvalue) > 0.12
    with warnings.catch_warnings(action="ignore"):  # a lognormal draw can be a gross outlier
        assert share_with_a_hit(sf.scan(X, Y, covariates=labels).pvalue) <= 0.09
    screens = [sf.screen(X, y, covariates=labels).pvalue for y in Y.T[:40]]
    assert share_with_a_hit(np.transpose(screens)) <= 0.15


def test_the_spread_of_matched_sets_is_the_same_on_every_backend(backend):
    rng = np.random.default_rng(6)
    X, sets = (
        rng.binomial(2, 0.3, (300, 60)),
        np.char.add("set ", (np.arange(300) // 3).astype(str)),
    )
    y = rng.gamma(1, size=300) + X[:, 0]
    found = backend.host(sf.scan(backend(X), y, covariates=sets).log_pvalue)
    assert_allclose(found, sf.scan(X, y, covariates=sets).log_pvalue, 1e-6)
    assert found[0] < np.log(1e-8)


@pytest.mark.parametrize("shape", ["product", "cell"])
def test_a_spread_that_follows_two_covariates_together_gives_no_hits(shape):
    rng, rows = np.random.default_rng(0), 2_000
    Z = rng.normal(size=(rows, 2)) if shape == "product" else rng.choice([-1, 1], (rows, 2))
    index = np.clip(Z[:, :1] * Z[:, 1:], -2, 2)
    X = 1 * (rng.random((rows, 200)) < np.repeat([0.005, 0.2], 100) * np.exp(index - 0.5))
    Y = np.exp(index / 2) * rng.normal(size=(rows, 60))
    Z = np.c_[Z, rng.normal(size=rows)]
    assert_only_the_classical_test_is_fooled(X, Y, Z, classical_over=0.3, screened=30)
