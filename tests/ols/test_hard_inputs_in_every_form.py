"""Each hard regression input, through every form that `ols` takes."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import screenfit as sf
from screenfit._backend import dispatch
from tests.ols.test_accuracy_and_errors import dependent_columns
from tests.ols.test_fits import sample
from tests.regression import LEAST_DIGITS, digits, nist, reference

CONTAINERS = ["array", "frame", "formula", "sparse", "stack", "responses", "groups"]
FORMS = [*CONTAINERS, "weights", "HC3", "clusters", "kernels", "blocks"]


@dataclass
class Form:
    """Fits one regression in its own way. `get` reads that regression's share of a result."""

    name: str
    backend: object

    def fit(self, X, y, intercept=True, **options):
        name, X, y = self.name, np.reshape(X, (len(y), -1)), np.asarray(y)
        self.source = X
        if name == "weights":
            options.setdefault("weights", np.full(len(y), 4.0))
        options |= self.errors(len(y)) | {"device": self.backend.device}
        if name == "groups":
            options = {
                key: np.repeat(one, 2) if np.ndim(one) else one for key, one in options.items()
            }
            X, y, options["by"] = (
                np.repeat(X, 2, axis=0),
                np.repeat(y, 2),
                np.arange(2 * len(y)) % 2,
            )
        if name == "formula":
            self.source = self.new(X).assign(y=y)
            terms = " + ".join([str(int(intercept)), *self.source.columns[:-1]])
            return sf.ols(f"y ~ {terms}", self.source, **options)
        self.source = np.stack([X, X]) if name == "stack" else self.new(X)
        y = np.c_[y, y] if name == "responses" else y
        return sf.ols(self.source, y, intercept=intercept, **options)

    def errors(self, rows):
        return {"HC3": {"cov": "HC3"}, "clusters": {"clusters": np.arange(rows) % 20}}.get(
            self.name, {}
        )

    def new(self, X):
        if self.name in ("frame", "formula"):
            return pd.DataFrame(X).add_prefix("x")
        return scipy.sparse.csr_array(X) if self.name == "sparse" else X

    def get(self, values):
        return (
            values[1] if self.is_batch else values[..., 1] if self.name == "responses" else values
        )

    @property
    def is_batch(self):
        return self.name in ("stack", "groups")

    def reference(self, X, y, **options):
        return reference(X, np.asarray(y, float), **self.errors(len(y)), **options)


@pytest.fixture(params=FORMS)
def form(request, backend, monkeypatch, limit_work_space):
    monkeypatch.setattr(dispatch, "FORCED", request.param == "kernels" or None)
    if request.param == "blocks":
        limit_work_space(8_000, divides=False)  # some of the inputs have only a few rows
    return Form(request.param, backend)


def test_units_and_offsets(backend, form):
    x, y = np.arange(1.0, 5), [1, 3, 2, 4]
    expected = form.reference(x[:, None], y).tvalues[1]
    for column in (1e15 * x, 1e-15 * x, x + 1e9):
        assert_allclose(form.get(form.fit(column, y).tvalue)[1], expected, 1e-11)


def test_dependent_columns_are_aliased_and_named(backend, form):
    y = sample(rows=40)[1]
    for kind in ("dummies", "ones", "sum", "difference"):
        X = np.column_stack(dependent_columns()[kind]).astype(float)
        at = X.shape[1] - 2
        with pytest.warns(sf.ScreenfitWarning, match=f"Aliased.*'x{at}'") as caught:
            fit = form.fit(X, y)
        assert len(caught) == 1 and np.flatnonzero(form.get(fit.aliased)).tolist() == [at + 1]
        rest = np.delete(X, at, axis=1)
        expected = form.reference(rest - rest.mean(axis=0), y).tvalues[1:]
        assert_allclose(np.delete(form.get(fit.tvalue), [0, at + 1]), expected, 1e-7)


def test_filip_keeps_every_term(backend, form, data_folder):
    X, y, _, (coef, *_) = nist(data_folder, "Filip")
    with pytest.warns(sf.ScreenfitWarning, match="Nearly dependent"):
        assert digits(form.get(form.fit(X, y).coef), coef) >= LEAST_DIGITS["Filip"]


def test_narrow_types_equal_their_float64_values(backend, form):
    rows = 2_000 if form.name == "blocks" else 20_000
    X, y = (one.astype(np.float32) + 100 for one in sample(rows=rows, columns=2)[:2])
    for narrow in (X, X.astype(np.uint8)):
        wide = narrow.astype(float)
        expected = form.reference(wide - wide.mean(axis=0), y).tvalues[1:]
        assert_allclose(form.get(form.fit(narrow, y).tvalue)[1:], expected, 1e-9)


def test_near_perfect_and_exact_fits(backend, form):
    X = np.random.default_rng(0).integers(-50, 50, (200, 3)).astype(float)
    noise, line = np.random.default_rng(1).integers(-99, 99, 200) * 2.0**-30, X @ [1.0, -2, 3] + 7
    assert_allclose(form.get(form.fit(X, line + noise).stderr), form.reference(X, noise).bse, 1e-5)
    fit = form.fit(X, line)
    assert_allclose(form.get(fit.coef), [7, 1, -2, 3], 1e-13)
    assert ((fit.stderr >= 0) & (fit.stderr < 1e-12)).all()
    with pytest.warns(sf.ScreenfitWarning, match="as many terms as rows"):
        fit = form.fit(X[:4], line[:4])
    assert_allclose(form.get(fit.coef), [7, 1, -2, 3], 1e-11)
    assert np.isnan(fit.stderr).all()


def test_more_terms_than_rows(backend, form):
    X, y, _ = sample(rows=3)
    if form.is_batch:
        with pytest.warns(sf.ScreenfitWarning, match="2 too few rows"):
            assert np.isnan(form.fit(X, y).coef).all()
    else:
        with pytest.raises(ValueError, match="screen_and_fit"):
            form.fit(X, y)


def test_infinity_and_negative_weights_are_located(backend, form):
    (X, y, _), row = sample(), "row 8[67]" if form.name == "groups" else "row 43"
    with pytest.raises(ValueError, match=r"weights\[\d+\] is -1"):
        form.fit(X, y, weights=np.r_[np.ones(59), -1])
    with pytest.raises(ValueError, match=f"y holds -inf in {row}"):
        form.fit(X, np.where(np.arange(60) == 43, -np.inf, y))
    X[43, 1] = np.inf
    with pytest.raises(ValueError, match=f"X holds inf in {row}, column 'x1'"):
        form.fit(X, y)


def test_zero_weights_and_no_intercept(backend, form):
    X, y, _ = sample()
    weights = np.r_[np.zeros(7), np.linspace(1, 2, 53)]
    fit = form.fit(X, y, intercept=False, weights=weights)
    expected = form.reference(X, y, intercept=False, weights=weights)
    assert form.get(fit.df_resid) == 50
    assert_allclose(form.get(fit.r2), 1 - expected.ssr / expected.uncentered_tss)
    assert_allclose(form.get(fit.fvalue), expected.fvalue)


def test_compare_refuses_other_columns_and_rows(backend, form):
    X, y, _ = sample()
    small, gappy = form.fit(X[:, :1], y), np.where(np.arange(60)[:, None] == 9, np.nan, X)
    for large, message in ((X[:, 1:], "not nested"), (gappy, "different rows")):
        with pytest.raises(ValueError, match="classical" if form.errors(1) else message):
            sf.compare(small, form.fit(large, y))


@pytest.mark.parametrize("columns", [3, 20])
def test_changed_input_gives_right_residuals_or_none(backend, form, columns):
    X, y, _ = sample(columns=columns)
    expected, fit = reference(X, y).resid, form.fit(X, y)
    if isinstance(form.source, pd.DataFrame):
        form.source.iloc[9, 1] = 99.0
    else:
        form.source[(1,) * (form.name == "stack") + (9, 1)] = 99.0
    try:
        found = fit.residuals
    except RuntimeError as error:
        assert "changed after the fit" in str(error)
    else:
        assert_allclose(found, expected, atol=1e-10)


def test_a_common_cause_is_adjusted_for(backend, form):
    z, x, y = np.random.default_rng(0).normal(size=(3, 400))
    with warnings.catch_warnings(action="error"):
        alone, adjusted = form.fit(x + z, y + z), form.fit(np.c_[x + z, z], y + z)
    assert form.get(alone.pvalue)[1] < 1e-6 and form.get(adjusted.pvalue)[1] > 0.05
