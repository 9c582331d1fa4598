"""Large designs that are mostly zeros, and large aliased ones, against statsmodels."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import screenfit as sf
from screenfit._backend import cross_products, dispatch, sparse_rows
from screenfit._backend.devices import Device
from tests.ols.test_fits import SETTINGS, sample
from tests.regression import assert_same, reference, statistics

ROWS = 900


def of_sparse_rows(x, *rest):
    assert isinstance(x, sparse_rows.SparseRows)
    return cross_products(x, *rest)


@pytest.fixture(params=[False, True], ids=["portable", "fused"])
def skipping_zeros(request, monkeypatch):
    """Small inputs count as large, and their sums of products may not fill in their zeros."""
    monkeypatch.setattr(dispatch, "FORCED", request.param)
    monkeypatch.setattr(Device, "work_bytes", lambda self: 400_000)
    monkeypatch.setattr("screenfit._linear.solve.triangularize", None)
    monkeypatch.setattr("screenfit._linear.solve.cross_products", of_sparse_rows)


def scattered(columns=40):
    """With a full column far from 0, and an entry of the first row in a column that is not."""
    X = scipy.sparse.random(ROWS, columns, 0.05, rng=0).toarray()
    X[:, 3], X[0, 5] = np.random.default_rng(0).normal(20, 1, ROWS), 1.0
    return X


@pytest.mark.filterwarnings("ignore:covariance of constraints")
@pytest.mark.parametrize("setting", SETTINGS)
def test_sparse_passes_equal_statsmodels(skipping_zeros, setting):
    X, (_, y, settings) = scattered(), sample(rows=ROWS, responses=(2,), **SETTINGS[setting])
    X[[0, 400, 899], [7, 3, 39]] = y[17] = np.nan
    fit = sf.ols(scipy.sparse.csr_array(X), y, **settings)
    expected, found = reference(X, y[:, 1], **settings), statistics(fit, np.asarray)
    if "clusters" in settings:  # there are too few for the overall test
        assert np.isnan(found["fvalue"]).all()
        found["fvalue"], found["f_pvalue"] = np.full(
            (2, 2), [[expected.fvalue], [expected.f_pvalue]]
        )
    assert_same(found, expected, response=(1,))
    assert_allclose(fit.residuals[expected.used, 1], expected.resid, atol=1e-10)
    assert np.flatnonzero(np.isnan(fit.fitted[:, 0])).tolist() == [0, 17, 400, 899]
    basis = np.linalg.qr(expected.model.wexog)[0]
    assert_allclose(fit.leverage[expected.used], (basis**2).sum(axis=1), 1e-9)
    band = fit.predict(scipy.sparse.csr_array(X), "confidence")
    quantile = (fit.conf_int()[0, 1, 1] - fit.coef[0, 1]) / fit.stderr[0, 1]
    half = (band.upper - band.mean)[expected.used, 1]
    assert_allclose(half, quantile * expected.get_prediction().se_mean)


@pytest.mark.parametrize("kind", ["csc", "bool", "fortran", "frame", "text"])
def test_every_container_of_dummies(skipping_zeros, kind):
    codes, y = np.random.default_rng(0).integers(0, 30, ROWS), sample(rows=ROWS)[1]
    dummies = codes[:, None] == np.arange(1, 30)
    X = {
        "csc": scipy.sparse.csc_matrix(dummies),
        "bool": dummies,
        "fortran": np.asfortranarray(dummies, np.float32),
        "frame": pd.DataFrame(dummies).astype({4: float}),
        "text": pd.Categorical(codes),
    }[kind]
    assert_same(
        statistics(sf.ols(X, y, cov="HC2"), np.asarray), reference(1.0 * dummies, y, cov="HC2")
    )


@pytest.mark.parametrize(
    "formula", ["a * g", "a:g", "0 + g:h + a", "C(g, contr.sum) + a", "C(g, Treatment('c'))*b"]
)
def test_formulas_with_many_levels(skipping_zeros, formula):
    import formulaic

    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(5, 1, (3000, 3)), columns=["y", "a", "b"])
    frame["g"] = random.choice([*"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMN"], 3000)
    frame["h"] = random.choice(["u", "v"], 3000)
    frame.loc[[5, 6], "g"], frame.loc[[6, 7], "a"] = ["a", None], np.nan
    frame.loc[5, "a"] = np.nan  # at the level that has no dummy
    fit = sf.ols(f"y ~ {formula}", data=frame, cov="HC3")
    y, X = formulaic.model_matrix(f"y ~ {formula}", frame)
    expected = reference(X[fit.names].to_numpy(), y.to_numpy()[:, 0], cov="HC3", intercept=False)
    assert fit.n_obs == len(y)
    assert_allclose(fit.tvalue, expected.tvalues, 1e-8)


def test_many_clusters_and_groups(skipping_zeros, monkeypatch):
    monkeypatch.setattr("screenfit._linear.rows.CLUSTER_TABLE_BYTES", 2000)
    X, y, clusters = scattered(), sample(rows=ROWS)[1], np.arange(ROWS) * 7 % 300
    fit = sf.ols(scipy.sparse.csr_array(X), y, clusters=clusters)
    assert_same(statistics(fit, np.asarray), reference(X, y, clusters=clusters))
    half = np.arange(ROWS) % 2
    fit = sf.ols(scipy.sparse.csr_array(X), y, clusters=clusters, by=half)
    assert_allclose(fit.tvalue[1], reference(X[1::2], y[1::2], clusters=clusters[1::2]).tvalues)


def test_many_responses_keep_only_their_variances(skipping_zeros, monkeypatch):
    monkeypatch.setattr("screenfit._linear.fit.CHEAP_MEATS", 0)
    X, y = scattered(), sample(rows=ROWS, responses=(6,))[1]
    fit = sf.ols(scipy.sparse.csr_array(X), y, cov="HC3")
    assert_same(statistics(fit, np.asarray), reference(X, y[:, 5], cov="HC3"), response=(5,))


def test_guarded_finds_rare_columns(skipping_zeros):
    X, y = scattered(), sample(rows=ROWS)[1]
    X[:, 8:10], X[:, 11] = 0, 2
    X[500:504, 8] = X[600:605, 9] = X[700:703, 11] = 1
    fit = sf.ols(scipy.sparse.csr_array(X), y, cov="guarded")
    assert np.flatnonzero(np.isnan(fit.pvalue)).tolist() == [9, 12]
    errors = [reference(X, y, cov=cov).bse for cov in (None, "HC3")]
    assert_allclose(fit.stderr, np.maximum(*errors))


def test_a_rare_first_level_costs_no_digits(skipping_zeros):
    codes, y = np.r_[np.arange(20_000) % 40 + 1, 0, 0], sample(rows=20_002)[1]
    fit, sizes = sf.ols(pd.Categorical(codes), y), np.bincount(codes)
    means = np.bincount(codes, y) / sizes
    assert_allclose(fit.coef[1:], means[1:] - means[0], 1e-11)
    assert_allclose(fit.stderr[1:], fit.sigma * np.sqrt(1 / sizes[1:] + 1 / 2), 1e-10)


@pytest.mark.parametrize("terms", ["a + g", "g + a + h", "h + a + g + b"])
def test_a_factor_of_many_levels_equals_demeaning(terms):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(3, 1, (6000, 2)), columns=["y", "a"])
    frame["g"], frame["h"] = pd.Categorical(np.arange(6000) % 1000), random.choice([*"uvw"], 6000)
    frame["b"] = frame.g.cat.codes % 7  # which the factor spans
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = sf.ols(f"y ~ {terms}", frame)
    assert (
        np.array(fit.names)[fit.aliased].tolist() == ["b"] * len(caught) == ["b"] * ("b" in terms)
    )
    others = pd.get_dummies(frame[["y", "a", *["h"] * ("h" in terms)]], drop_first=True).astype(
        float
    )
    means = others.groupby(frame.g.cat.codes).mean().to_numpy()
    within, means = others.to_numpy() - means[frame.g.cat.codes], means[1:] - means[0]
    slopes, rss = np.linalg.lstsq(within[:, 1:], within[:, 0])[:2]
    spread = np.vecdot(means[:, 1:] @ np.linalg.inv(within[:, 1:].T @ within[:, 1:]), means[:, 1:])
    dummies = [name.startswith("g[") for name in fit.names]
    assert_allclose(fit.coef[dummies], means[:, 0] - means[:, 1:] @ slopes, atol=1e-11)
    assert_allclose(fit.stderr[dummies] ** 2, rss / fit.df_resid * (2 / 6 + spread), 1e-10)


def test_one_hot_columns_are_aliased_without_qr(skipping_zeros):
    codes, y = np.random.default_rng(0).integers(0, 30, ROWS), sample(rows=ROWS)[1]
    X = (
        1.0
        * np.c_[
            codes[:, None] == np.arange(30),
            codes[:, None] // 10 == [1, 2],
            sample(rows=ROWS)[0][:, 0],
        ]
    )
    with pytest.warns(sf.ScreenfitWarning, match="'x29', 'x30', 'x31'"):
        fit = sf.ols(scipy.sparse.csr_array(X), y, cov="HC1")
    expected = reference(np.delete(X, [29, 30, 31], axis=1), y, cov="HC1")
    assert_allclose(fit.tvalue[~fit.aliased], expected.tvalues)
    assert_allclose(fit.fvalue, expected.fvalue)
    X[1, 30] += 1
    with pytest.warns(sf.ScreenfitWarning, match="1 predictions are NaN"):
        means = fit.predict(scipy.sparse.csr_array(X))
    assert_allclose(np.delete(means, 1), np.delete(expected.fittedvalues, 1))


def test_infinity_is_located(skipping_zeros):
    X = scattered()
    X[777, 12] = np.inf
    with pytest.raises(ValueError, match="X holds inf in row 777, column 'x12'"):
        sf.ols(scipy.sparse.csr_array(X), sample(rows=ROWS)[1])


def test_compare_with_many_columns(skipping_zeros):
    X, y = scipy.sparse.csr_array(scattered(60)), sample(rows=ROWS)[1]
    small, large = sf.ols(X[:, :40], y), sf.ols(X, y)
    assert_allclose(sf.compare(small, large).statistic, large.f_test(range(41, 61)).statistic)
    with pytest.raises(ValueError, match="not nested: 'x0' of"):
        sf.compare(small, sf.ols(X[:, 1:], y))


@pytest.mark.parametrize("gap", [0.0, 1e-13, 1e-9, 1e-6])
def test_tall_fits_alias_the_same_columns_as_qr(backend, limit_work_space, gap):
    limit_work_space(40_000)
    X, y, _ = sample(rows=ROWS, columns=5)
    X[:, 3] = X[:, 0] - 2 * X[:, 1] + gap * X[:, 3]
    with pytest.warns(sf.ScreenfitWarning):
        fits = [sf.ols(backend(X), backend(y), solver=solver) for solver in ("auto", "qr")]
    assert_array_equal(backend.host(fits[0].aliased), [0, 0, 0, 0, gap < 1e-11, 0])
    assert_allclose(*(backend.host(fit.tvalue) for fit in fits), 1e-9)


@pytest.mark.parametrize("batch", [(), (6,)])
def test_collinear_fits_get_the_digits_of_qr(backend, limit_work_space, batch):
    limit_work_space(400_000)
    X, y, settings = sample(batch, ROWS, columns=5, weights=True)
    X[..., 3] = X[..., 0] - 2 * X[..., 1] + 1e-4 * X[..., 3]
    fits = [sf.ols(backend(X), backend(y), solver=one, **settings) for one in ("auto", "qr")]
    assert_allclose(*(backend.host(fit.stderr) for fit in fits), 1e-10)
    assert_allclose(*(backend.host(fit.tvalue) for fit in fits), atol=1e-9)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("density", [0.02, 0.6])
def test_products_of_sparse_rows(monkeypatch, fused, density):
    monkeypatch.setattr(dispatch, "FORCED", fused)
    random = np.random.default_rng(0)
    x = scipy.sparse.random_array((200, 90), density=density, format="csr", rng=random)
    weights, origin = random.integers(0, 3, 200) * 0.5, (np.arange(90) % 45 == 3) * 0.7
    design = sparse_rows.sparse_design(x, weights, origin)
    expected = np.c_[np.ones(200), x.toarray() - origin] * np.sqrt(weights)[:, None]
    assert_allclose(design.toarray(), expected)
    (gram,) = sparse_rows.SparseRows(design).grams(weights[:, None])
    assert_allclose(gram, expected.T * weights @ expected, atol=1e-12)
    forms = sparse_rows.quadratic_forms(design, gram)
    assert_allclose(forms, np.vecdot(expected @ gram, expected))
