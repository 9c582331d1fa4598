import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import screenfit as sf
from tests.reference import firth


def cases(rows=500, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 4)) * [1, 1, 1e3, 1e-3] + [0, 50, 0, 0]
    return X, rng.random(rows) < expit(X[:, 0] - 1), rng.integers(0, 40, rows)


@pytest.mark.parametrize("cov", ["classical", "HC0", "CR1"])
@pytest.mark.parametrize("intercept", [True, False])
def test_equals_statsmodels(backend, cov, intercept):
    X, y, clusters = cases()
    theirs = {
        "classical": {},
        "HC0": {"cov_type": "HC0"},
        "CR1": {"cov_type": "cluster", "cov_kwds": {"groups": clusters}, "use_t": True},
    }[cov]
    expected = sm.Logit(y, sm.add_constant(X) if intercept else X).fit(disp=0, tol=1e-12, **theirs)
    clusters = clusters if cov == "CR1" else None
    fit = sf.logit(backend(X), backend(y), intercept=intercept, cov=cov, clusters=clusters)
    for ours, name in [(fit.coef, "params"), (fit.stderr, "bse"), (fit.pvalue, "pvalues")]:
        assert_allclose(backend.host(ours), getattr(expected, name), rtol=1e-8)
    assert_allclose(backend.host(fit.conf_int(0.9)), expected.conf_int(0.1), rtol=1e-7)
    assert_allclose(backend.host(fit.predict(backend(X))), expected.predict(), rtol=1e-8)
    assert fit.log_likelihood == pytest.approx(expected.llf, rel=1e-10) and not fit.separated


def test_a_formula_with_text_classes_and_missing_values():
    X, y, clusters = cases()
    frame = pd.DataFrame({"dose": X[:, 0], "site": np.array([*"abcd"])[clusters % 4], "ill": y * 1})
    frame.loc[::13, "dose"] = np.nan
    expected = smf.logit("ill ~ dose * site", frame).fit(disp=0, tol=1e-12)
    fit = sf.logit("ill ~ dose * site", data=frame.assign(ill=np.where(y, "yes", "no")))
    assert_allclose(fit.coef, expected.params[fit.names], rtol=1e-8)
    assert_allclose(fit.fitted, expected.predict(frame), rtol=1e-8)
    assert_allclose(fit.predict(frame), fit.fitted, rtol=1e-8)
    assert fit.n_obs == expected.nobs and "y is 1 for 'yes'" in repr(fit)
    assert repr(pickle.loads(pickle.dumps(fit))) == repr(fit)


def test_sparse_and_aliased_columns():
    X, y, _ = cases()
    X *= X > 0
    fit = sf.logit(scipy.sparse.csr_array(np.c_[X, 2 * X[:, 0]]), y)
    assert_allclose(fit.coef, [*sf.logit(X, y).coef, np.nan], rtol=1e-8)


@pytest.mark.parametrize("complete", [True, False])
def test_separation_gets_firths_estimate_and_a_message(backend, complete):
    X, y, _ = cases(60)
    X = np.c_[X[:, 0], y + 0.1 * X[:, 0] ** 2 / 9 if complete else y & (np.arange(60) < 20)]
    with pytest.warns(UserWarning, match="Firth"):
        fit = sf.logit(backend(X), y)
    assert fit.separated and "Firth" in repr(fit)
    assert_allclose(backend.host(fit.coef), firth(sm.add_constant(X), y), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.arange(500) % 3}, "two classes"),
        ({"y": np.zeros(500)}, "two classes"),
        ({"cov": "HAC"}, "cov must be"),
    ],
)
def test_refusals(change, message):
    X, y, _ = cases()
    with pytest.raises(ValueError, match=message):
        sf.logit(**{"X": X, "y": y} | change)
