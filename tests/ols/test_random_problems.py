"""Random combinations of data, containers and options, against statsmodels."""

import os
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import screenfit as sf
from screenfit._backend import dispatch
from tests.regression import reference

COVS = [None, None, "HC0", "HC1", "HC2", "HC3", "CR1"]
SEEDS = int(os.environ.get("SCREENFIT_SEEDS", "25"))


def draw(random):
    """X (fits, rows, columns), y (fits, rows, responses), and the column that is aliased."""
    fits, responses = random.choice([1, 1, 3]), random.choice([1, 1, 2, 9])
    columns = random.choice([1, 2, 7, 9, 17, 36])
    rows = 10 * columns + random.choice([30, 170, 300])
    X = random.normal(random.choice([0, 3]), 1, (fits, rows, columns))
    if columns > 30:
        X *= (np.arange(rows)[:, None] % columns == np.arange(columns)) | (
            random.random(X.shape) < 0.05
        )
    X = np.round(X * 64) / 64 * 2.0 ** random.integers(-3, 4, columns)  # exact in float32
    y = random.standard_t(5, (fits, rows, responses)) * random.choice([1, 1e-3])
    y += (X / X.std(axis=(0, 1))) @ random.normal(0, 0.3, (columns, responses)) + random.choice(
        [0, 50]
    )
    aliased = random.integers(2, columns) if columns > 2 and random.random() < 0.25 else None
    if aliased is not None:
        X[..., aliased] = X[..., 0] - 2 * X[..., 1]
    if random.random() < 0.5:
        X[random.random(X.shape) < 0.02 / columns] = np.nan
    if random.random() < 0.5:
        y[random.random(y.shape[: random.integers(2, 4)]) < 0.02] = np.nan
    return X, y, aliased


def call(random, backend, X, y, options):
    """The fit in a random form, its X, and what puts a value for each row in the shape of y."""
    (fits, rows, columns), responses = X.shape, y.shape[2]
    form = random.choice(["stack", "array", "frame", "formula", "csr", "csc"])
    if form == "stack":
        X = backend(np.asarray(X, random.choice(["f4", "f8"]), order=random.choice(["C", "F"])))
        fit = sf.ols(X, backend(y), **options)
        return fit, X, lambda values: backend.host(values).reshape(fits, rows, -1), backend.host
    order = random.permutation(fits * rows)
    X, y = X.reshape(-1, columns)[order], y.reshape(-1, responses)[order]
    options = {
        name: one.reshape(-1)[order] if np.ndim(one) else one for name, one in options.items()
    }
    options |= {"by": order // rows if fits > 1 else None, "device": backend.device}
    if form in ("frame", "formula"):
        X = pd.DataFrame(X).add_prefix("x")
    if form == "formula":
        y = pd.DataFrame(y).add_prefix("y")
        terms = " + ".join([str(int(options.pop("intercept"))), *X])
        fit = sf.ols(f"{' + '.join(y)} ~ {terms}", X.join(y), **options)
    else:
        X = getattr(scipy.sparse, f"{form}_array")(X) if form in ("csr", "csc") else X
        fit = sf.ols(X, y, **options)
    return fit, X, lambda values: values[np.argsort(order)].reshape(fits, rows, -1), np.asarray


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_fits_equal_statsmodels(backend, limit_work_space, monkeypatch, seed):
    random = np.random.default_rng(seed)
    X, y, aliased = draw(random)
    (fits, rows, columns), responses = X.shape, y.shape[2]
    each = {"cov": random.choice(COVS), "intercept": bool(random.random() < 0.8)}
    if random.random() < 0.5:
        each["weights"] = random.gamma(2, size=(fits, rows)) * (random.random((fits, rows)) > 0.03)
    if each["cov"] == "CR1":
        each["clusters"] = random.integers(0, random.choice([20, 90]), (fits, rows))
    monkeypatch.setattr(dispatch, "FORCED", random.choice([None, True]))
    monkeypatch.setattr("screenfit._linear.fit.CHEAP_MEATS", random.choice([0, 1e7]))
    if random.random() < 0.6:
        room = 1 if backend.device.threaded and backend.device.kernels else 12  # others are slow
        limit_work_space(int(random.choice([200, 600]) * rows * room), divides=False)
    options = each | {"solver": str(random.choice(["auto", "auto", "auto", "qr", "cholesky"]))}
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit, given, by_row, host = call(random, backend, X, y, options)
    assert len(caught) == (aliased is not None)

    def by_term(values):
        return host(values).reshape(fits, -1, responses)

    kept = np.arange(columns + each["intercept"]) != (
        -1 if aliased is None else aliased + each["intercept"]
    )
    tested = np.flatnonzero(kept)[-2:]
    listed = np.union1d(tested, np.flatnonzero(~kept))
    by = None if fit.groups is None else fit._inputs().groups.codes
    band = fit.predict(given, "confidence", by=by)
    residuals, leverage, means, upper = map(
        by_row, (fit.residuals, fit.leverage, band.mean, band.upper)
    )
    coef, stderr, pvalue = map(by_term, (fit.coef, fit.stderr, fit.pvalue))
    joint, overall, aic = map(by_term, (fit.f_test(listed).statistic, fit.fvalue, fit.aic))
    single = by_term(fit.anova().pvalue)
    assert np.isnan(coef[:, ~kept]).all()
    for at, response in {(0, 0), (fits - 1, responses - 1), (fits // 2, responses // 2)}:
        own = {name: one[at] if np.ndim(one) else one for name, one in each.items()}
        outcome = y[at, :, response] + 0 * X[at].sum(axis=1)
        expected = reference(X[at][:, kept[each["intercept"] :]], outcome, **own)
        used, terms, scale = expected.used, (at, kept, response), expected.scale**0.5
        assert_allclose((coef[terms] - expected.params) / expected.bse, 0, atol=1e-6)
        assert_allclose(stderr[terms], expected.bse, 1e-7)
        assert_allclose(pvalue[terms], expected.pvalues, 1e-5, 1e-30)
        slopes = pvalue[at, each["intercept"] :, response].copy()
        slopes[: 0 if aliased is None else 2] = np.nan  # the aliased column can stand in for either
        assert_allclose(single[at, :, response], slopes, 1e-7, 1e-300)
        assert_allclose(aic[at, 0, response], expected.aic, 1e-8, 1e-6)
        test = expected.f_test(np.eye(kept.sum())[-len(tested) :])
        assert_allclose(joint[at, 0, response], test.fvalue, 1e-6)
        if each["cov"] != "CR1" or columns < 10:
            assert_allclose(overall[at, 0, response], expected.fvalue, 1e-6)
        assert_allclose(residuals[at, used, response], expected.resid, atol=1e-7 * scale)
        assert_allclose(means[at, used, response], expected.fittedvalues, atol=1e-7 * scale)
        basis = np.linalg.qr(expected.model.wexog)[0]
        assert_allclose(
            leverage[at, used, response % leverage.shape[2]], (basis**2).sum(axis=1), 1e-7, 1e-14
        )
        ratios = (upper - means)[at, used, response] / expected.get_prediction().se_mean
        assert np.nanmax(ratios) - np.nanmin(ratios) < 1e-5 and 1.96 < np.nanmin(ratios) < 2.2
