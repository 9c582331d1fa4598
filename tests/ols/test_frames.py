"""Frames as the readers of files return them, and formulas on new data."""

import decimal
import io
import pickle

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import screenfit as sf
from tests.ols.test_formulas import people

POWER = 2


def with_gaps():
    random, frame = np.random.default_rng(0), people().round(4)
    frame["flag"] = (frame.w > 1.5).astype(object)
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 999, 150), "D")
    frame["id"] = random.integers(0, 12, 150) + 2**60  # as floats, all would be one
    for row, name in enumerate(["b", "g", "flag", "day", "h"]):
        frame.loc[row, name] = None
    return frame


def read(frame, how):
    text = io.StringIO(frame.to_csv(index=False))
    if how in ("csv", "nullable"):
        options = {"dtype_backend": "numpy_nullable"} if how == "nullable" else {}
        return pd.read_csv(text, parse_dates=["day"], **options)
    if how == "polars":
        return pytest.importorskip("polars").read_csv(text, try_parse_dates=True).lazy()
    if how in ("arrow", "table"):
        parquet, file = pytest.importorskip("pyarrow.parquet"), io.BytesIO(frame.to_parquet())
        return (
            parquet.read_table(file)
            if how == "table"
            else pd.read_parquet(file, dtype_backend="pyarrow")
        )
    return {
        "object": lambda: frame.astype(object),
        "text": lambda: frame.astype({"a": str, "y": str, "w": str}),
        "decimal": lambda: frame.assign(a=[decimal.Decimal(str(one)) for one in frame.a]),
        "index": lambda: frame.set_index([np.arange(150) % 3, np.zeros(150)]),
        "records": lambda: frame.to_dict("records"),
    }[how]()


@pytest.mark.parametrize(
    "how",
    [
        "csv",
        "nullable",
        "polars",
        "arrow",
        "table",
        "object",
        "text",
        "decimal",
        "index",
        "records",
    ],
)
@pytest.mark.parametrize(
    "formula",
    [
        None,
        "log(a) + b + g + flag + poly(day, 2)",
        "I(~flag * b) + I(g == 'low') + I(day.dt.month)",
    ],
)
def test_frames_from_files_equal_clean_ones(how, formula):
    def fit(data):
        given = (data, "y") if formula is None else (f"y ~ {formula}", data)
        return sf.ols(*given, weights="w", clusters="id", by="h")

    frame = with_gaps()
    clean = frame.dropna().astype({"flag": bool})
    found, expected = fit(read(frame, how)), fit(clean)
    assert found.names == expected.names and found.groups.tolist() == ["x", "y"]
    assert found.n_obs.sum() == 145
    means = found.predict(read(frame, how))
    assert np.isnan(means[:5]).all()
    assert_allclose(means[5:], expected.fitted)
    assert_allclose(found.tvalue[:, 1], expected.tvalue[:, 1])


@pytest.mark.parametrize("labels", [range(5), pd.MultiIndex.from_product([["u"], [*"yabwh"]])])
def test_columns_whose_names_are_not_text(labels):
    plain = people()[[*"yabwh"]]
    frame, expected = plain.set_axis(labels, axis=1), sf.ols(plain, "y", weights="w", by="h")
    options = {"weights": labels[3], "by": labels[4]}
    for fit in (
        sf.ols(frame, labels[0], **options),
        sf.ols(f"`{labels[0]}` ~ .", frame, **options),
    ):
        assert_allclose(fit.coef, expected.coef)
        assert_allclose(fit.predict(frame.iloc[:, ::-1]), expected.fitted)


def test_lists_of_names():
    frame = people()
    assert_allclose(sf.ols(frame, ["y", "a"]).coef[:, 0], sf.ols(frame.drop(columns="a"), "y").coef)
    with pytest.raises(ValueError, match="no column 'site'"):
        sf.ols(frame, "y", by=["g", "site"])
    with pytest.raises(ValueError, match="weights takes one column"):
        sf.ols(frame, "y", weights=["a", "b"])


def test_whole_numbers_as_text_are_named():
    frame = people()[["y", "a"]].assign(age=(np.arange(150) % 30 + 20).astype(str))
    for given in ((frame, "y"), ("y ~ a + age", frame)):
        with pytest.warns(sf.ScreenfitWarning, match="'age'.*stored as text"):
            fit = sf.ols(*given)
    assert_allclose(sf.ols("y ~ a + C(age)", frame).coef, fit.coef)
    assert_allclose(sf.ols(frame.astype({"age": "category"}), "y").coef, fit.coef)


def test_new_rows_in_other_containers():
    frame = people()[["y", "a", "b", "k"]]
    for fit in (sf.ols(frame.astype({"k": "category"}), "y"), sf.ols("y ~ a + b + C(k)", frame)):
        assert_allclose(fit.predict(frame), fit.fitted)
        assert_allclose(fit.predict(frame.iloc[7, ::-1]), fit.fitted[7:8])
    fit = sf.ols(frame[["a", "b"]].to_numpy(), frame.y, names=["a", "b"])
    assert_allclose(fit.predict(frame[["b", "a"]]), fit.fitted)
    fit = sf.ols(frame.a, frame.y)
    assert_allclose(fit.predict(frame.a[3]), fit.fitted[3:4])


@pytest.mark.parametrize(
    "terms",
    [
        "I(center(a) * center(a))",
        "I(poly(a, 2) + poly(a, 2))",
        "scale(`u v`) + scale(`u-v`) + u_v",
        "I(a / a.max()) + I((b - np.mean(b)) ** 2)",
        "I(sum(center(one) ** 2 for one in (a, b)))",
        "a.map(lambda one: np.log(one))",
        "log(`class`) + bs(day, df=4)",
    ],
)
def test_new_rows_get_the_fits_own_transforms(terms):
    frame = people().assign(day=with_gaps().day.bfill().astype("M8[us]"))
    frame = frame.assign(**{"u v": frame.a, "u-v": frame.b, "u_v": frame.w, "class": frame.a})
    fit = sf.ols(f"y ~ {terms}", frame)
    new = frame[:5].astype({"day": "M8[s]"})
    for one in (fit, pickle.loads(pickle.dumps(fit))):
        assert_allclose(one.predict(new), fit.fitted[:5])


def test_names_that_differ_in_punctuation_keep_their_own_means():
    frame = people().rename(columns={"a": "u v", "b": "u-v"})
    assert_allclose(sf.ols("y ~ center(`u v`) + center(`u-v`)", frame).coef[0], frame.y.mean())


def test_later_changes_to_the_callers_names_change_no_prediction(monkeypatch):
    frame = people()
    fit = sf.ols("y ~ I(a ** POWER) + b", frame)
    monkeypatch.setitem(globals(), "POWER", 3)
    assert_allclose(fit.predict(frame.assign(POWER=5)), fit.fitted)
    monkeypatch.setitem(globals(), "b", np.zeros(150))
    with pytest.raises(ValueError, match="X_new has no column 'b'"):
        fit.predict(frame[["a"]])


def test_a_callers_series_must_have_the_frames_index():
    frame = people().sample(frac=1, random_state=0)
    same, other = frame.b, frame.b.sort_index()
    assert_allclose(sf.ols("y ~ I(a * same)", frame).coef, sf.ols("y ~ a:b", frame).coef)
    assert not same.index.equals(other.index)
    for terms in ("other", "I(a * other)"):
        with pytest.raises(ValueError, match="indexes"):
            sf.ols(f"y ~ {terms}", frame)


@pytest.mark.parametrize(
    "terms",
    [
        "cr(b, df=3, constraints='center')",
        "bs(b, df=2, degree=0)",
        "I(lag(a) > 2)",
        "g.isin(['low'])",
        "g.str.startswith('l')",
        "np.where(b > 0, 'up', 'down')",
    ],
)
def test_a_gap_costs_its_row_and_no_other(terms):
    assert sf.ols(f"y ~ {terms}", with_gaps()).n_obs == 149


def test_a_basis_that_spans_the_intercept_loses_a_column():
    formula = "y ~ bs(a, df=5, include_intercept=True) + b"
    y, X = formulaic.model_matrix(formula, people())
    fit = sf.ols(formula, people())
    assert fit.names == list(X.columns)
    assert_allclose(fit.coef, np.linalg.lstsq(X, y)[0][:, 0])


def test_a_polars_enum_in_a_dict_keeps_the_order_of_its_levels():
    pl = pytest.importorskip("polars")
    dose = pl.Series(["low", "mid", "high"] * 4, dtype=pl.Enum(["mid", "low", "high"]))
    y = np.tile([1.0, 2.0, 5.0], 4) + np.repeat([-1, 1, -2, 2], 3)
    for fit in (sf.ols("y ~ dose", {"y": y, "dose": dose}), sf.ols({"dose": dose}, y)):
        assert list(fit.names) == ["Intercept", "dose[T.low]", "dose[T.high]"]
        assert_allclose(fit.coef, [2, -1, 3])
