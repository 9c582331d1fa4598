"""Certified problems, and inputs that are hard or wrong."""

import pickle
import tracemalloc
import warnings
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import screenfit as sf
from tests.ols.test_fits import sample
from tests.regression import LEAST_DIGITS, digits, nist, prostate, reference

Status = sf.FitStatus


@pytest.mark.filterwarnings("ignore:.*Nearly dependent")
@pytest.mark.parametrize("name", LEAST_DIGITS)
def test_nist(backend, kernels, data_folder, name):
    X, y, intercept, (coef, stderr, sigma) = nist(data_folder, name)
    count = 40 if name == "Filip" else 4
    orders = np.argsort(np.random.default_rng(0).random((count, len(y))), axis=1)
    for rows in (slice(None), orders[0], orders):
        fit = sf.ols(backend(X[rows]), backend(y[rows]), intercept=intercept)
        assert digits(backend.host(fit.coef), coef) >= LEAST_DIGITS[name]
        assert digits(backend.host(fit.stderr), stderr) >= min(LEAST_DIGITS[name], 9)
        assert digits(backend.host(fit.sigma), sigma) >= min(LEAST_DIGITS[name], 9)


def test_filip_keeps_every_term_with_a_warning(backend, data_folder):
    X, y, *_ = nist(data_folder, "Filip")
    with pytest.warns(sf.ScreenfitWarning, match="Nearly dependent"):
        fit = sf.ols(backend(X), backend(y))
    assert not backend.host(fit.aliased).any()
    assert backend.host(fit.status) == Status.NEARLY_DEPENDENT
    assert_allclose(backend.host(fit.fvalue), 2162.43954511489, 1e-7)
    assert_allclose(backend.host(fit.f_test(range(1, 11)).statistic), 2162.43954511489, 1e-5)


def test_prostate_gives_the_books_table(backend, data_folder):
    train, test = prostate(data_folder)
    names = list(train.columns[:8])
    fit = sf.ols(backend(train[names]), backend(train.lpsa), names=names)
    book = [27.60, 5.37, 2.75, -1.40, 2.06, 2.47, -1.87, -0.15, 1.74]
    assert backend.host(fit.tvalue).round(2).tolist() == book
    dropped = ["age", "lcp", "gleason", "pgg45"]
    small = sf.ols(backend(train[names].drop(columns=dropped)), backend(train.lpsa))
    for found in (fit.f_test(dropped), sf.compare(small, fit)):
        values = [
            backend.host(getattr(found, one))
            for one in ("statistic", "df_num", "df_denom", "pvalue")
        ]
        assert_allclose(values, [1.66975, 4, 58, 0.16934], atol=5e-6)
    errors = backend.host(fit.predict(backend(test[names]))) - test.lpsa
    assert_allclose(np.mean(errors**2), 0.521274, atol=5e-7)
    errors = sf.ols("lpsa ~ 1", data=train, device=backend.device).predict(test) - test.lpsa
    assert_allclose(np.mean(errors**2), 1.056733, atol=5e-7)


@pytest.mark.parametrize(("scale", "offset"), [(1e15, 0), (1e-15, 0), (1, 1e9), (1e120, 0)])
def test_units_and_offsets(backend, scale, offset):
    fit = sf.ols(backend(scale * np.arange(1.0, 5) + offset), backend([1, 3, 2, 4]))
    assert_allclose(backend.host(fit.tvalue)[1], 4 * 2**0.5 / 3, 1e-12)


@pytest.mark.parametrize(("scale", "how"), [(1e170, "large"), (1e-170, "small")])
def test_values_that_cannot_be_squared_are_refused(backend, scale, how):
    X, y, _ = sample()
    for inputs in ((X * scale, y), (X, y * scale)):
        with pytest.raises(ValueError, match=f"too {how} to square"):
            sf.ols(*map(backend, inputs))


def dependent_columns():
    random = np.random.default_rng(0)
    a, b, c = random.normal(size=(3, 40)) + np.array([[1e6], [1e6], [0]])
    group = np.arange(40) % 2
    return {
        "dummies": [group, 1 - group, c],
        "ones": [a, np.ones(40), c],
        "tenths": [a, np.full(40, 0.1), c],
        "zeros": [a, np.zeros(40), c],
        "copy": [c, c, a],
        "sum": [a, b, a + b, c],
        "difference": [a, b, a - b, c],
        "rounding": [a, 0.3 + 0.1 * (c > 0) - 0.1 * (c > 0), c],
    }


@pytest.mark.parametrize("cov", [None, "HC3"])
@pytest.mark.parametrize("kind", dependent_columns())
def test_the_later_column_is_aliased(backend, kind, cov):
    X, y = np.column_stack(dependent_columns()[kind]).astype(float), sample(rows=40)[1]
    at = X.shape[1] - 2
    with pytest.warns(sf.ScreenfitWarning, match=f"Aliased.*'x{at}'") as caught:
        fit = sf.ols(backend(X), backend(y), cov=cov)
    assert len(caught) == 1
    aliased = backend.host(fit.aliased)
    assert np.flatnonzero(aliased).tolist() == [at + 1]
    rest = np.delete(X, at, axis=1)
    expected = reference(rest - rest.mean(axis=0), y, cov=cov)
    assert np.isnan(backend.host(fit.coef)[aliased]).all()
    assert_allclose(backend.host(fit.pvalue)[~aliased][1:], expected.pvalues[1:], 1e-8)
    assert_allclose(backend.host(fit.predict(backend(X))), expected.fittedvalues, atol=1e-9)
    for ours, theirs in (("df_resid",) * 2, ("aic",) * 2, ("fvalue",) * 2):
        assert_allclose(backend.host(getattr(fit, ours)), getattr(expected, theirs), 1e-8)
    assert (np.isnan(backend.host(fit.vcov)) == aliased | aliased[:, None]).all()
    X[0, at] += 1
    with pytest.warns(sf.ScreenfitWarning, match="1 predictions are NaN"):
        assert np.isnan(backend.host(fit.predict(backend(X[:3])))).tolist() == [True, False, False]


def test_aliasing_without_an_intercept(backend):
    X, y, _ = sample()
    with pytest.warns(sf.ScreenfitWarning, match="'x2'"):
        fit = sf.ols(
            backend(np.c_[X[:, :2], X[:, 0] - X[:, 1], X[:, 2]]), backend(y), intercept=False
        )
    assert_allclose(backend.host(fit.tvalue)[[0, 1, 3]], reference(X, y, intercept=False).tvalues)


@pytest.mark.parametrize("cov", [None, "guarded"])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_bad_fit_spoils_no_other(backend, kernels, cov, grouped):
    X, y, _ = sample(batch=(7,), rows=30)
    X[1, :, 2] = X[1, :, 0] - X[1, :, 1]
    y[2, 3:] = y[3] = y[4, 4:] = np.nan
    X[5, :, 2] = X[5, :, 0] + 1e-7 * X[5, :, 2]
    by = np.arange(210) // 30 if grouped else None
    inputs = (X.reshape(210, 3), y.reshape(210)) if grouped else (X, y)
    with pytest.warns(sf.ScreenfitWarning, match="5 of 7 fits") as caught:
        fit = sf.ols(*map(backend, inputs), by=by, cov=cov)
    assert len(caught) == 1
    assert backend.host(fit.status).tolist() == [0, 2, 4, 4, 3, 1, 0]
    assert backend.host(fit.n_obs).tolist() == [30, 30, 3, 0, 4, 30, 30]
    coef, pvalue = backend.host(fit.coef), backend.host(fit.pvalue)
    for at in (0, 6):
        assert_allclose(
            pvalue[at], backend.host(sf.ols(backend(X[at]), backend(y[at]), cov=cov).pvalue)
        )
    assert_allclose(coef[1, :3], reference(X[1, :, :2], y[1]).params)
    assert_allclose(coef[4], np.linalg.solve(np.c_[np.ones(4), X[4, :4]], y[4, :4]))
    assert_allclose(coef[5], reference(X[5], y[5]).params, 1e-6)
    assert np.isnan(coef[2:4]).all() and np.isnan(pvalue[2:5]).all()
    for values in (fit.f_pvalue, fit.f_test([1, 3]).pvalue, fit.sigma):
        assert np.isnan(backend.host(values)).tolist() == [
            False,
            False,
            True,
            True,
            True,
            False,
            False,
        ]
    assert "too few rows" in repr(fit)


def test_columns_of_zeros_pad_a_stack(backend):
    X, y, _ = sample(batch=(2,), rows=8, columns=10)
    X[0, :, 2:] = X[1, :, 3:] = 0
    with pytest.warns(sf.ScreenfitWarning, match="2 aliased"):
        fit = sf.ols(backend(X), backend(y))
    assert_allclose(backend.host(fit.pvalue)[1, :4], reference(X[1, :, :3], y[1]).pvalues)


def test_float32_equals_float64(backend):
    X, y = (one.astype(np.float32) + 100 for one in sample(rows=500_000)[:2])
    fit, wide = sf.ols(backend(X), backend(y)), X.astype(float)
    expected = reference(wide - wide.mean(axis=0), y.astype(float))
    assert_allclose(backend.host(fit.coef)[1:], expected.params[1:], 1e-11)
    assert_allclose(backend.host(fit.stderr)[1:], expected.bse[1:], 1e-11)


@pytest.mark.parametrize("view", ["fortran", "strided", "reversed", "int8", "bool", "read-only"])
def test_layouts_agree_and_stay_unchanged(backend, kernels, view):
    X, y = (sample(batch=(3,))[0] > 2).astype(float), sample(batch=(3,))[1]
    held = {
        "fortran": lambda: backend(np.asfortranarray(X)),
        "strided": lambda: backend(np.repeat(X, 2, axis=2))[:, :, ::2],
        "reversed": lambda: backend(X[:, ::-1].copy())[:, ::-1, :],
        "read-only": lambda: backend(np.broadcast_to(X, X.shape)),
    }.get(view, lambda: backend(X.astype(view)))()
    expected = reference(X[1], y[1]).tvalues
    assert_allclose(backend.host(sf.ols(held, backend(y)).tvalue)[1], expected)
    assert_allclose(backend.host(sf.ols(held[1, ...], backend(y[1])).tvalue), expected)
    assert_array_equal(backend.host(held), X)


def test_masked_values_are_missing():
    X, y, _ = sample(batch=(2,), gaps=0.1)
    masked = np.ma.masked_equal(np.nan_to_num(X, nan=99), 99)
    assert_allclose(sf.ols(masked, y).coef, sf.ols(X, y).coef)
    assert_allclose(sf.ols(masked[0], list(y[0])).coef, sf.ols(X, y).coef[0])


def test_near_perfect_fit(backend, kernels):
    X = np.random.default_rng(0).integers(-50, 50, (200, 3)).astype(float)
    noise = np.random.default_rng(1).integers(-99, 99, 200) * 2.0**-30
    fit = sf.ols(backend(X), backend(X @ [1.0, -2, 3] + 7 + noise))  # these sums are exact
    expected = reference(X, noise)
    assert_allclose(backend.host(fit.rss), expected.ssr, 1e-6)
    assert_allclose(backend.host(fit.stderr), expected.bse, 1e-6)


@pytest.mark.parametrize("weights", [None, np.r_[1e-20, np.ones(59)]])
def test_a_wild_first_row_costs_no_digits(backend, weights):
    x, y = sample(columns=1)[0][:, 0], sample()[1]
    x[0], y[0] = 1e9, -1e9
    w, u, v = (
        [Fraction(one) for one in values]
        for values in (np.ones(60) if weights is None else weights, x, y)
    )
    w, u, v = map(np.array, (w, u, v))
    centred = u - w @ u / w.sum()
    slope = (w * centred) @ v / ((w * centred) @ u)
    fit = sf.ols(backend(x), backend(y), weights=weights)
    assert_allclose(backend.host(fit.coef)[1], float(slope), 1e-13)
    assert_allclose(backend.host(fit.coef)[0], float(w @ (v - slope * u) / w.sum()), 1e-6)


def test_rows_of_weight_zero_may_hold_anything(backend, limit_work_space):
    limit_work_space(40_000)
    X, y, _ = sample(rows=900)
    weights = np.r_[np.zeros(600), np.ones(300)]
    X[:600], y[:300] = 1e300, np.nan
    fit = sf.ols(backend(X), backend(y), weights=backend(weights))
    assert backend.host(fit.df_resid) == 296
    assert_allclose(backend.host(fit.tvalue), reference(X[600:], y[600:]).tvalues)


def test_exact_fits(backend):
    x = backend([1.0, 2, 4, 8])
    line = sf.ols(x, 3 * x - 1)
    assert_allclose(backend.host(line.coef), [-1, 3])
    assert ((backend.host(line.stderr) >= 0) & (backend.host(line.stderr) < 1e-14)).all()
    flat = sf.ols(x, backend([0.1] * 4))
    assert backend.host(flat.coef).tolist() == [0.1, 0]
    assert np.isnan(backend.host(flat.pvalue)[1]) and np.isnan(backend.host(flat.r2))
    with pytest.warns(sf.ScreenfitWarning, match="as many terms as rows"):
        square = sf.ols(x[:2], 3 * x[:2] - 1)
    assert_allclose(backend.host(square.coef), [-1, 3])
    assert np.isnan(backend.host(square.stderr)).all() and "NaN" in repr(square)


def test_adjusting_for_a_common_cause_gives_a_null_test(backend):
    z, x, y = np.random.default_rng(0).normal(size=(3, 2000, 50))
    pvalue = backend.host(sf.ols(backend(np.stack([x + z, z], -1)), backend(y + z)).pvalue)[:, 1]
    assert 0.035 < np.mean(pvalue < 0.05) < 0.065


def test_guarded_holds_its_size_on_rare_features(backend):
    random = np.random.default_rng(0)
    X = random.random((4000, 300, 1)) < 0.025
    y = random.random((4000, 300)) < 0.09
    with warnings.catch_warnings(action="ignore", category=sf.ScreenfitWarning):
        fits = (sf.ols(backend(X), backend(y), cov=cov) for cov in ("guarded", "HC3"))
        guarded, plain = (np.mean(backend.host(fit.pvalue)[:, 1] < 0.01) for fit in fits)
    assert guarded < 0.01 < 0.2 < plain


@pytest.mark.parametrize("change", ["cell", "column", "y", "weights", "shuffle", "gap"])
def test_changed_input_is_refused(backend, change):
    X, y, _ = sample()
    X, y, weights = backend(X), backend(y), backend(np.ones(60))
    fit = sf.ols(X, y, weights=weights)
    if change == "shuffle":
        X[...], y[...] = (backend(backend.host(one)[::-1].copy()) for one in (X, y))
    elif change == "column":
        X[:, 1] += 1.0
    else:
        target, at = {"y": (y, 9), "weights": (weights, 9)}.get(change, (X, (9, 1)))
        target[at] += np.nan if change == "gap" else 1e-6
    for name in ("residuals", "leverage", "fitted"):
        with pytest.raises(RuntimeError, match="changed after the fit"):
            getattr(fit, name)


def test_results_are_frozen_and_pickle_without_the_input(backend):
    X, y, _ = sample(rows=5000)
    fit = sf.ols(backend(X), backend(y), cov="HC1")
    with pytest.raises(AttributeError):
        fit.coef = None
    stored = pickle.dumps(fit)
    assert len(stored) < 10_000
    again = pickle.loads(stored)
    assert repr(again) == repr(fit)
    new = backend(X[:2])
    assert repr(again.predict(new, "prediction")) == repr(fit.predict(new, "prediction"))
    with pytest.raises(RuntimeError, match="pickle"):
        _ = again.residuals
    with pytest.raises(ValueError, match="read-only"):
        sf.ols(X, y).coef[0] = 0


def test_infinity_and_negative_weights_are_located(backend, limit_work_space):
    limit_work_space(30_000)
    X, y, _ = sample(batch=(2, 2), rows=300, responses=(2,))
    y[1, 0, 250, 1] = -np.inf
    with pytest.raises(ValueError, match=r"y holds -inf in row 250, response 1, fit \[1, 0\]"):
        sf.ols(backend(X), backend(y))
    X[0, 0, 207, 2] = np.inf
    with pytest.raises(ValueError, match="X holds inf in row 207, column 'x2'"):
        sf.ols(backend(X[0, 0]), backend(y[0, 0]), by=np.arange(300) % 4)
    with pytest.raises(ValueError, match=r"weights\[3\] is -1"):
        sf.ols(backend(X[1, 1]), backend(y[1, 1]), weights=backend(2 - np.arange(300)))


X5, Y5 = np.arange(10.0).reshape(5, 2) ** 2, np.array([1.0, 3, 2, 5, 4])


@pytest.mark.parametrize(
    ("X", "y", "options", "message"),
    [
        (np.eye(5), Y5, {}, "6 terms but only 5 rows.*screen_and_fit"),
        (scipy.sparse.eye_array(5, 10**6), Y5, {}, "screen_and_fit"),
        (X5, [1, 2, None, None, None], {}, r"only 2 rows without a missing value.*\(of 5\)"),
        (X5, Y5[:4], {}, "X has 5 rows but y has 4"),
        (X5[:0], Y5[:0], {}, "0 rows"),
        (X5 + 1j, Y5, {}, "X has dtype complex128"),
        (X5, list("ababa"), {}, "y must hold numbers"),
        (X5, None, {}, "no y"),
        (X5, "lpsa", {}, "names a column"),
        (np.ones((2, 5, 1)), np.ones((3, 5)), {}, "do not broadcast"),
        (np.ones((2, 5, 1)), Y5, {"by": Y5}, "without batch axes"),
        (X5, Y5, {"weights": [1, 2]}, "weights has 2"),
        (X5, Y5, {"by": [None] * 5}, "missing in every row"),
        (X5, Y5, {"cov": "hc3"}, "cov must be one of"),
        (X5, Y5, {"cov": "HC3", "clusters": Y5}, "would ignore clusters"),
        (X5, Y5, {"cov": "CR1"}, "needs clusters"),
        (X5, Y5, {"solver": "svd"}, "solver must be one of"),
        (X5, Y5, {"names": ["a"]}, "one name for each of the 2 columns"),
        (pd.DataFrame(X5), pd.Series(Y5)[::-1], {}, "indexes of X and y differ"),
        (pd.DataFrame({"id": list("abcdefghijkl"), "x": 1.0}), range(12), {}, "'id' alone has 11"),
    ],
)
def test_bad_input_gets_a_clear_error(X, y, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sf.ols(X, y, **options)


def test_too_many_results_are_refused_at_once():
    with pytest.raises(MemoryError, match="scan_hits"):
        sf.ols(np.broadcast_to(1.0, (10**6, 50, 1)), np.broadcast_to(1.0, (50, 10**5))[None])


@pytest.mark.parametrize("kind", ["int8", "sparse", "text"])
def test_the_design_is_never_made_whole(monkeypatch, kind):
    monkeypatch.setattr("screenfit._backend.devices.WORK_BYTES", 4 << 20)
    monkeypatch.setattr("screenfit._backend.dispatch.FORCED", False)
    codes = np.random.default_rng(0).integers(0, 60, 100_000)
    dummies = codes[:, None] == np.arange(1, 60)
    X = {"int8": dummies, "sparse": scipy.sparse.csr_array(dummies), "text": pd.Categorical(codes)}
    y = np.random.default_rng(1).normal(size=len(codes))
    sf.ols(X5, Y5)
    tracemalloc.start()
    fit = sf.ols(X[kind], y, cov="HC3")
    assert_allclose(fit.fitted, (np.bincount(codes, y) / np.bincount(codes))[codes])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.3 * 8 * dummies.size
