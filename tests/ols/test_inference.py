"""F tests, nested models, predictions and tables, on arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import screenfit as sf
from tests.ols.test_fits import SETTINGS, cut, on, sample
from tests.regression import reference


@pytest.mark.parametrize("setting", ["classical", "no intercept", "HC3", "weighted clusters"])
def test_tests_and_intervals_equal_statsmodels(backend, setting):
    X, y, settings = sample(batch=(2,), responses=(3,), gaps=0.03, **SETTINGS[setting])
    fit = sf.ols(backend(X), backend(y), **on(backend, settings))
    expected = reference(X[1], y[1, :, 2], **cut(settings, 1))
    count = len(fit.names)
    R, q = np.random.default_rng(0).normal(size=(2, count)), [0.5, -1]
    for test, theirs in (
        (fit.f_test(["x0", -1]), expected.f_test(np.eye(count)[[-3, -1]])),
        (fit.f_test(R=R, q=q), expected.f_test((R, q))),
        (fit.f_test(R=np.r_[R, R[:1] + R[1:]], q=[*q, -0.5]), expected.f_test((R, q))),
    ):
        found = [test.statistic, test.df_num, test.df_denom, test.pvalue]
        wanted = [theirs.fvalue, theirs.df_num, theirs.df_denom, theirs.pvalue]
        assert_allclose([backend.host(one)[1, 2] for one in found], wanted)
    assert_allclose(backend.host(fit.anova().pvalue)[1, :, 2], expected.pvalues[-3:])

    new, weights = sample(rows=5, seed=1)[0], np.arange(1.0, 6)
    design = np.c_[np.ones(5), new][:, -count:]
    theirs = expected.get_prediction(design, weights=weights)
    assert_allclose(backend.host(fit.predict(backend(new)))[1, :, 2], theirs.predicted_mean)
    for interval in ("confidence", "prediction"):
        found = fit.predict(backend(new), interval, 0.8, weights=backend(weights))
        ends = np.stack([backend.host(one)[1, :, 2] for one in (found.lower, found.upper)], axis=1)
        assert_allclose(
            ends,
            theirs.conf_int(interval == "prediction", 0.2)
            if "clusters" not in setting
            else clustered_ends(expected, theirs, interval),
        )


def clustered_ends(expected, prediction, interval):
    """statsmodels predicts with the residual degrees of freedom, even for clusters."""
    from scipy import stats

    error = prediction.se_obs if interval == "prediction" else prediction.se_mean
    half = stats.t.ppf(0.9, expected.df_resid_inference) * error
    return np.stack([prediction.predicted_mean - half, prediction.predicted_mean + half], axis=1)


def test_tests_that_cannot_be_made_are_nan(backend):
    X, y, _ = sample()
    with pytest.warns(sf.ScreenfitWarning):
        fit = sf.ols(backend(np.c_[X, X[:, 0]]), backend(y))
    assert_allclose(backend.host(fit.f_test([3, 4]).pvalue), reference(X, y).pvalues[3])
    assert np.isnan(backend.host(fit.f_test([4]).pvalue))
    assert np.isnan(backend.host(fit.f_test(R=[0, 1, 0, 0, 1]).pvalue))
    few = sf.ols(backend(X), backend(y), clusters=np.arange(60) % 3)
    assert np.isnan(backend.host(few.fvalue)) and backend.host(few.f_test([1, 2]).pvalue) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a list of terms"),
        ({"terms": ["x9", 4]}, "lists 'x9', 4"),
        ({"terms": []}, "lists nothing"),
        ({"R": [1, 0]}, "each of the 4 terms"),
        ({"R": np.eye(4), "q": [1, 2]}, "4 rows"),
        ({"R": [[0, 1, 0, 0]] * 2, "q": [1, 2]}, "contradict"),
    ],
)
def test_bad_hypotheses_get_a_clear_error(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sf.ols(*sample()[:2]).f_test(**arguments)


def test_predictions_broadcast_over_fits(backend):
    X, y, _ = sample(batch=(3,))
    fit, lone = sf.ols(backend(X), backend(y)), sf.ols(backend(X[0]), backend(y[0]))
    assert_allclose(backend.host(fit.predict(backend(X))), backend.host(fit.fitted))
    assert_allclose(
        backend.host(lone.predict(backend(X)))[2], backend.host(fit.predict(backend(X[2])))[0]
    )
    assert_allclose(backend.host(lone.predict(backend(X[0, 5]))), backend.host(lone.fitted)[5:6])
    with pytest.raises(ValueError, match="X_new has 2 columns, but the fit's X had 3"):
        fit.predict(backend(X[0, :, :2]))


def test_grouped_predictions(backend):
    X, y, _ = sample(rows=200)
    by = np.random.default_rng(0).choice(list("abc"), 200)
    fit = sf.ols(backend(X), backend(y), by=by)
    rows = by != "a"
    own = fit.predict(backend(X[rows]), "prediction", by=by[rows])
    assert_allclose(backend.host(own.mean), backend.host(fit.fitted)[rows])
    every = fit.predict(backend(X[rows]), "prediction")
    picked = np.searchsorted(fit.groups, by[rows]), np.arange(rows.sum())
    assert_allclose(backend.host(every.upper)[picked], backend.host(own.upper))
    assert list(own.to_frame()) == ["row", "mean", "lower", "upper"]
    assert every.to_frame()["fit"].unique().tolist() == ["a", "b", "c"]
    with pytest.raises(ValueError, match="'z', for which there is no fit"):
        fit.predict(backend(X[:2]), by=["a", "z"])


@pytest.mark.parametrize("shape", [{}, {"batch": (2,), "responses": (2,)}, {"by": True}])
def test_compare_equals_the_wald_test(backend, shape):
    options = {"by": np.arange(60) % 2} if "by" in shape else {}
    X, y, settings = sample(**({} if options else shape), weights=True)
    y[np.random.default_rng(0).random(y.shape) < 0.05] = np.nan
    options |= on(backend, settings)
    large = sf.ols(backend(X), backend(y), **options)
    small = sf.ols(backend(2 * X[..., 1:2] + 5), backend(y), **options)
    found, expected = sf.compare(small, large), large.f_test([1, 3])
    for name in ("statistic", "df_num", "df_denom", "pvalue", "sum_sq"):
        assert_allclose(backend.host(getattr(found, name)), backend.host(getattr(expected, name)))


def test_compare_refuses_what_it_cannot_test(backend):
    X, y, _ = sample()
    y = (y > 0) * 1.0
    first, second = np.flatnonzero(y)[1:3]
    gappy, other = X.copy(), X[:, :1].copy()
    gappy[first, 2] = other[second] = np.nan

    def fit(X, y=y, **options):
        return sf.ols(backend(X), backend(y), **options)

    for small, large, message in (
        (fit(X[:, :1] ** 2), fit(X), "not nested: 'x0'"),
        (fit(X), fit(X[:, :2]), "not nested: 'x2'"),
        (fit(X[:, :1]), fit(X, intercept=False), "not nested: 'Intercept'"),
        (fit(X[:, :1]), fit(gappy), "different rows"),
        (fit(other), fit(gappy), "different rows"),
        (fit(X[:50, :1], y[:50]), fit(X), "different rows"),
        (fit(X[:, :1], y[::-1].copy()), fit(X), "different y"),
        (fit(X[:, :1], weights=2 - y), fit(X, weights=np.ones(60) + (y == 0) * 3), "weights"),
        (fit(X[:, ::-1].copy()), fit(X), "same columns"),
        (fit(X[:, :1]), fit(X, cov="HC1"), "classical"),
    ):
        with pytest.raises(ValueError, match=message):
            sf.compare(small, large)


def test_frames_have_the_same_columns_for_any_fit(backend):
    X, y, _ = sample(batch=(2, 3), responses=(2,), gaps=0.02)
    fit, lone = sf.ols(backend(X), backend(y)), sf.ols(backend(X[1, 1]), backend(y[1, 1, :, 1]))
    frame = fit.to_frame()
    assert frame.shape == (48, 13) and frame.dtypes.equals(lone.to_frame().dtypes)
    rows = frame[(frame.fit == 4) & (frame.response == 1)].reset_index(drop=True)
    for name, column in lone.to_frame().iloc[:, 2:].items():
        assert rows[name].tolist() == pytest.approx(column.tolist())
    assert fit.anova().to_frame().shape == (36, 9)
    assert "6 designs x 2 responses" in repr(fit) and "36 more rows" in repr(fit)


def test_summary_of_one_fit():
    fit = sf.ols([1, 2, 3, 4, 5], [1, 3, 2, 4, None], names=["<b>$x^$"])
    assert repr(fit).splitlines() == [
        "Least squares",
        "4 rows (1 left out), 2 terms, classical errors, on cpu",
        "sigma 0.94868 on 2 df, R2 0.64 (adjusted 0.46), AIC 12.157, BIC 10.93",
        "F(1, 2) = 3.5556, p = 0.2",
        "",
        "term       coef   stderr   tvalue  pvalue     2.5%   97.5%",
        "Intercept   0.5   1.1619  0.43033   0.709  -4.4992  5.4992",
        "<b>$x^$     0.8  0.42426   1.8856     0.2  -1.0255  2.6255",
    ]
    assert "&lt;b&gt;$x^$" in fit._repr_html_()


@pytest.mark.parametrize("cov", ["HC1", "CR1"])
def test_a_robust_error_that_vanishes_gives_no_p_value(backend, cov):
    codes = np.r_[0, 1, np.arange(58) % 2 + 2]
    X, y = codes[:, None] == np.arange(1, 4), np.random.default_rng(0).normal(size=60)
    fit = sf.ols(backend(X), backend(y), cov=cov, clusters=codes if cov == "CR1" else None)
    assert np.isnan(backend.host(fit.pvalue)).tolist() == [True, True, *[cov == "CR1"] * 2]
    assert np.isnan(backend.host(fit.fvalue)) and np.isnan(backend.host(fit.f_test([1]).pvalue))
    assert f"{cov} error vanishes" in repr(fit)
