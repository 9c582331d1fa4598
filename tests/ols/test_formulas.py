"""Formulas and data frames."""

import pickle
import re
import warnings

import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.stats import zscore  # noqa: F401, which a formula calls

import screenfit as sf
from screenfit._data import DataTable
from screenfit._data.formula import formula_effects, parse_formula, term_factors


def people(rows=150, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "a": random.gamma(3, size=rows),
            "b": random.normal(size=rows),
            "g": random.choice(["low", "mid", "top"], rows),
            "h": random.choice(["x", "y"], rows),
            "k": random.integers(1, 4, rows),
            "w": random.uniform(1, 2, rows),
        }
    )
    return frame.assign(y=np.log(frame.a) + frame.b * (frame.g == "top") + random.normal(size=rows))


@pytest.fixture(params=["pandas", "polars", "dict"])
def as_table(request):
    if request.param == "pandas":
        return lambda frame: frame
    convert = dict if request.param == "dict" else pytest.importorskip("polars").DataFrame
    return lambda frame: convert(frame.to_dict("list"))


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ log(a) + C(g) * b",
        "np.sqrt(a) ~ 0 + g + h + I(b ** 2)",
        "y ~ poly(a, 3) + bs(b, df=4):h + center(w)",
        "y ~ g:h + C(k) + cr(a, df=3, constraints='center')",
        "y ~ C(g, contr.sum) * a + C(k, Treatment(2)) + C(h, levels=['y', 'x'])",
        "y ~ (a + b + g) ** 2 + scale(w) + {k > 1}",
        "y ~ . - w",
    ],
)
def test_formulas_equal_formulaic_and_statsmodels(backend, as_table, formula):
    frame = people()
    y, X = formulaic.model_matrix(formula, frame)
    expected = sm.OLS(np.asarray(y), np.asarray(X, float)).fit()
    fit = sf.ols(formula, data=as_table(frame), device=backend.device)
    assert fit.names == list(X.columns)
    assert_allclose(fit.tvalue, expected.tvalues, 1e-7)
    # Five rows lack some levels, and have other means and knots.
    for one in (fit, pickle.loads(pickle.dumps(fit))):
        new = as_table(frame.iloc[4::-1, ::-1].drop(columns="y"))
        assert_allclose(one.predict(new), expected.fittedvalues[4::-1])


@pytest.mark.parametrize("cov", [None, "HC3"])
def test_anova_equals_statsmodels(backend, cov):
    formula = "y ~ g * h * b + np.log(a)"
    fit = sf.ols(formula, data=people(), cov=cov, device=backend.device)
    expected = sm.stats.anova_lm(smf.ols(formula, people()).fit(), typ=2, robust=cov)
    table = fit.anova().to_frame().set_index("term")
    expected = expected.loc[table.index]
    assert_allclose(table[["df_num", "statistic", "pvalue"]], expected[["df", "F", "PR(>F)"]])
    if cov is None:
        assert_allclose(table.sum_sq, expected.sum_sq)


def test_a_factors_name_tests_its_dummies():
    frame = people()
    expected = sf.compare(sf.ols("y ~ b", frame), sf.ols("y ~ b + g", frame))
    for fit, name in (
        (sf.ols("y ~ b + C(g, contr.sum)", frame), "g"),
        (sf.ols("y ~ C(g) + b", frame), "C(g)"),
        (sf.ols(frame[["b", "g"]], frame.y), "g"),
    ):
        assert_allclose(fit.f_test(name).pvalue, expected.pvalue)
    assert sf.compare(sf.ols("y ~ a + I(a**2)", frame), sf.ols("y ~ poly(a, 3)", frame)).df_num == 1


@pytest.mark.parametrize("intercept", [True, False])
def test_text_columns_become_dummies(backend, as_table, intercept):
    frame = people()
    columns = ["a", "g", "k", "b", "h"]
    X = as_table(frame[columns])
    fit = sf.ols(X, frame.y.to_numpy(), intercept=intercept, device=backend.device)
    expected = smf.ols(f"y ~ {int(intercept)} + {' + '.join(columns)}", frame).fit()
    assert_allclose(fit.tvalue, expected.tvalues[fit.names])
    assert_allclose(fit.predict(as_table(frame.iloc[:3, ::-1])), expected.fittedvalues[:3])
    for new, message in (
        (frame.assign(g="other"), "'g' holds 'other'"),
        (frame.drop(columns="k"), "no column 'k'"),
        (frame.assign(k="one"), "'k' held numbers"),
    ):
        for one in (fit, sf.ols("y ~ g + k", frame)):
            with pytest.raises((ValueError, TypeError), match=message):
                one.predict(as_table(new))


def test_columns_by_name(backend, as_table):
    frame = people(400).assign(site=np.arange(400) % 17)
    options = {"weights": "w", "clusters": "site", "by": ["h", "k"], "device": backend.device}
    table = as_table(frame.drop(columns="a"))
    rows = frame[(frame.h == "y") & (frame.k == 2)]
    clusters = {"groups": rows.site.factorize()[0]}
    expected = smf.wls("y ~ b + g", rows, weights=rows.w).fit(
        cov_type="cluster", cov_kwds=clusters, use_t=True
    )
    for fit in (sf.ols("y ~ .", data=table, **options), sf.ols(table, "y", **options)):
        assert fit.groups[4] == ("y", 2)
        assert_allclose(fit.pvalue[4], expected.pvalues[fit.names])
        assert_allclose(fit.predict(as_table(frame))[rows.index], expected.fittedvalues)


def test_several_responses():
    frame = people().assign(z=lambda frame: frame.y.where(frame.a > 1))
    fit = sf.ols("y + exp10(z) ~ g", data=frame)
    assert_allclose(fit.coef[:, 1], smf.ols("I(10 ** z) ~ g", frame).fit().params)
    assert fit.to_frame().response.unique().tolist() == ["y", "exp10(z)"]


@pytest.mark.parametrize("dtypes", [None, "numpy_nullable", "pyarrow", "object", "category"])
def test_frames_with_gaps_equal_clean_ones(dtypes):
    if dtypes == "pyarrow":
        pytest.importorskip(dtypes)
    frame = people().assign(flag=lambda frame: frame.w > 1.5).astype({"k": float})
    frame.loc[3, "g"] = frame.loc[5, "k"] = frame.loc[8, "y"] = None
    frame.loc[8, "g"] = "a level that only a lost row has"
    clean = frame.dropna()
    if dtypes == "object":
        frame = frame.astype(object)
    elif dtypes == "category":
        frame["g"] = frame.g.astype("category").cat.add_categories("unused")
    elif dtypes:
        frame = frame.convert_dtypes(dtype_backend=dtypes)
    for call in (
        lambda data: sf.ols("y ~ g * log(a) + I(k * k) + flag", data),
        lambda data: sf.ols(data, "y"),
    ):
        fit, expected = call(frame), call(clean)
        assert fit.names == expected.names and "3 left out" in repr(fit)
        assert_allclose(fit.tvalue, expected.tvalue)
    assert_allclose(sf.ols("y ~ scale(k)", frame).tvalue[1], sf.ols("y ~ k", frame).tvalue[1])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_small_integers_do_not_wrap(dtype):
    frame = people().assign(u=np.arange(100, 250), v=np.arange(150) % 7 * 40)
    formula = "y ~ u:v + I(u ** 3) + I(v - u) + poly(v, 2, raw=True)"
    narrow = frame.astype({"u": dtype, "v": dtype})
    expected = sf.ols(formula, frame.astype({"u": float, "v": float})).coef
    assert_allclose(sf.ols(formula, narrow).coef, expected, 1e-12)
    assert_allclose(
        sf.ols(formula, pytest.importorskip("polars").DataFrame(narrow.to_dict("series"))).coef,
        expected,
        1e-12,
    )


def test_names_are_never_evaluated():
    frame = people()[["y", "a", "b", "w", "g"]]
    expected = sf.ols("y ~ .", frame).coef
    frame.columns = ["y", "a b", "class", "os.getcwd()", "1 / 0"]
    for fit in (
        sf.ols(frame, "y"),
        sf.ols("y ~ .", frame),
        sf.ols("y ~ I(`a b`) + Q('class') + `os.getcwd()` + C(`1 / 0`)", frame),
    ):
        assert_allclose(fit.coef, expected)
        assert_allclose(fit.predict(frame), fit.fitted)


def test_a_formula_sees_the_callers_names():
    frame, power, extra = people().rename(columns={"a": "C", "w": "log"}), 2, np.arange(150.0)

    def cube(values):
        return values**3

    fit = sf.ols("y ~ cube(b) + I(C ** power) + extra + log(b + 9) + C(k)", frame)
    X = np.c_[cube(frame.b), frame.C**power, extra, np.log(frame.b + 9), frame.k == 2, frame.k == 3]
    assert_allclose(fit.coef, sf.ols(X, frame.y).coef)
    assert_allclose(fit.predict(frame), fit.fitted)


def test_dates_count_in_days():
    frame = people().assign(day=pd.date_range("2020-01-01", periods=150, unit="s"))
    fit = sf.ols(frame[["day"]], frame.y)
    assert_allclose(fit.coef[1], sf.ols(np.arange(150), frame.y).coef[1])
    assert_allclose(fit.predict(frame.astype({"day": "M8[ns]"})), fit.fitted)
    assert_allclose(fit.predict(frame.iloc[3]), fit.fitted[3:4])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ a + (", "cannot be parsed"),
        ("a + b", "response ~ terms"),
        ("y ~ a | g | h", "response ~ terms"),
        ("y ~ a | g[b]", "Slopes that vary by group"),
        ("y ~ age", "data has no column 'age'"),
        ("y ~ log(age)", "'log.age.' cannot be evaluated: NameError"),
        ("g ~ a", "levels 'low', 'mid', 'top'"),
        ("y ~ log(k - 1)", r"-inf in row \d+, column 'log.k - 1.'"),
        ("y ~ 0", "no terms"),
        ("y ~ I(a[:9])", "has 9 rows"),
    ],
)
def test_bad_formulas_get_a_clear_error(formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sf.ols(formula, data=people())


def test_a_repeated_column_name_is_ambiguous_in_a_formula():
    frame = people().rename(columns={"b": "a"})
    with pytest.raises(ValueError, match="several columns named 'a'"):
        sf.ols("y ~ a", frame)
    assert sf.ols(frame[["a"]], frame.y).names == ["Intercept", "a", "a"]


@pytest.mark.parametrize(
    "labels",
    [[7, -3, 0], [10**15, 5, 6], [0.5, np.nan, 2.0], ["b", None, "a"], [True, False, True]],
)
def test_any_labels_make_groups(backend, kernels, labels):
    frame = people().assign(by=labels * 50)
    fit = sf.ols("y ~ a + b", frame, by="by", device=backend.device)
    expected = frame.groupby("by").apply(lambda rows: smf.ols("y ~ a + b", rows).fit().params)
    assert fit.groups.tolist() == expected.index.tolist()
    assert_allclose(fit.coef, expected)


def test_comparisons_keep_gaps(as_table):
    frame = people()
    frame.loc[3, "g"] = frame.loc[5, "b"] = None
    formula = "I(g == 'top') ~ C(b > 0) + I((b < 1) * a)"
    fit = sf.ols(formula, as_table(frame.astype(object).where(frame.notna(), None)))
    assert_allclose(fit.tvalue, sf.ols(formula, frame.dropna()).tvalue)
    assert sf.ols("y ~ I(b.fillna(0) > 1)", frame).n_obs == 150


def test_one_new_row_as_plain_values():
    frame = people()
    fit = sf.ols("y ~ g + b", frame)
    assert_allclose(fit.predict(frame.iloc[2].to_dict()), fit.fitted[2:3])
    assert np.isnan(fit.predict({"g": None, "b": 1.0})).all()


def test_effects_after_a_bar_are_set_apart():
    frame = people().rename(columns={"h": "a|b^c"})
    text = "y ~ . + I((a > 1) | (b > 1)) - w | g + k^`a|b^c` + C(k):np.round(w)"
    _, right = parse_formula(text, list(frame))
    assert [term[0][0] for term in right.terms[1:]] == ["a", "b", "I((a > 1) | (b > 1))"]
    effects = formula_effects(right, DataTable(frame, "data"), {})
    counts = {name: [len(one.groups()[1]) for one in keys] for name, keys in effects.items()}
    assert counts == {"g": [3], "k:a|b^c": [3, 2], "C(k):np.round(w)": [3, 2]}


@pytest.mark.parametrize("left", ["y - a", "(y - a)", "y / w", "-y", "100 * y", "y**2", "y - 1"])
def test_operators_on_the_left_are_arithmetic(left):
    frame = people()
    assert_allclose(sf.ols(f"{left} ~ b", frame).coef, sf.ols(frame.b, frame.eval(left)).coef)


@pytest.mark.parametrize(
    ("formula", "remedy"),
    [
        ("y ~ a + a**2", "I(a ** 2)"),
        ("y ~ g * (b + log(a)^3)", "I(log(a) ** 3)"),
        ("y ~ . + a**2", "I(a ** 2)"),
        ("y ~ a + a*a", "I(a * a)"),
        ("y ~ a + a:a", "I(a * a)"),
        ("y ~ g + a - b", "I(a - b)"),
        ("y + a - b ~ g", "I(y + a - b)"),
        ("y ~ g + a / w", "To divide, write it inside I(...)"),
        ("y ~ I(a^2)", "A power is written **"),
        ("y + 1 ~ g", "I(y + 1)"),
        ("y^2 ~ g", "I(y**2)"),
    ],
)
def test_an_operator_that_was_meant_as_arithmetic_is_refused(formula, remedy):
    with pytest.raises(ValueError, match=re.escape(remedy)):
        sf.ols(formula, people())


@pytest.mark.parametrize("terms", ["0 + a - 1", "a * b - b:a", "-1 + a", ". ** 2 - a:b", ". - w"])
def test_operators_on_terms_are_kept(terms):
    frame = people()[["y", "a", "b", "w"]]
    expected = formulaic.model_matrix(f"y ~ {terms}", frame).rhs.columns
    assert sf.ols(f"y ~ {terms}", frame).names == list(expected)


def test_a_term_is_found_however_it_is_spaced():
    fit = sf.ols("y ~ g:I(a ** 2) + b", people())
    assert term_factors("I(a**2):g + b") == [set(name.split(":")) for name in ("b", "g:I(a ** 2)")]
    assert "g[low]:I(a ** 2)" in fit.names


@pytest.mark.parametrize("terms", ["batch/sample", "batch + batch:sample", "b + b:batch/sample"])
def test_combinations_that_never_occur_are_not_terms(backend, terms):
    sample = np.random.default_rng(0).permutation(150) % 50
    frame = people().assign(sample=[f"s{at:02}" for at in sample], batch=(sample // 5).astype(str))
    with warnings.catch_warnings(action="error"):
        fit = sf.ols(f"y ~ {terms}", frame, device=backend.device)
    same = smf.ols("y ~ b:sample" if terms[1] == " " else "y ~ sample", frame).fit()
    assert len(fit.names) == len(same.params)
    assert_allclose(fit.fitted, same.fittedvalues)
    assert_allclose(fit.predict(frame[:9]), same.fittedvalues[:9])
    if terms[1] != " ":
        means = frame.groupby("sample").y.mean()
        coef = dict(zip(fit.names, fit.coef, strict=True))
        assert_allclose(coef["batch[0]:sample[T.s02]"], means.s02 - means.s00)
        assert_allclose(coef["batch[3]:sample[s17 vs s15]"], means.s17 - means.s15)
    with pytest.warns(sf.ScreenfitWarning, match="1 predictions are NaN.*batch and sample"):
        assert np.isnan(fit.predict({"batch": "0", "sample": "s49", "b": 1.0})).all()


@pytest.mark.filterwarnings("ignore::screenfit.ScreenfitWarning")
@pytest.mark.parametrize("seed", range(12))
def test_empty_cells_never_change_the_fitted_values(seed):
    random, frame = np.random.default_rng(seed), people(90, seed)
    cells = frame.groupby(["g", "h", "k"]).ngroup()
    frame = frame[cells.isin(random.choice(18, 8))].astype({"k": "category"})
    terms = ["g * k", "g:k", "0 + g:h:k", "g / h / k", "g * h * k", "b * g:k"][seed % 6]
    X = np.asarray(formulaic.model_matrix(terms, frame), float)
    fit = sf.ols(f"y ~ {terms}", frame)
    assert_allclose(fit.fitted, X @ np.linalg.lstsq(X, frame.y)[0], atol=1e-9)
    assert fit.df_resid == len(X) - np.linalg.matrix_rank(X)


def above_median(values):
    return values > np.median(values)


def filled(values):
    return values.fillna(values.mean())


def clipped(values):
    return values.clip(upper=values.mean() + 2 * values.std())


@pytest.mark.parametrize(
    "term",
    [
        "zscore(a)",
        "a.rank()",
        "np.cumsum(a)",
        "lag(a)",
        "above_median(a)",
        "filled(b)",
        "clipped(a)",
        "pd.qcut(a, 3, labels=False)",
        "C(pd.cut(a, 2, labels=False))",
        "I(a - a.groupby(g).transform('mean'))",
        "g.map(g.value_counts())",
        "I(a / len(a))",
        "I(a - a.iloc[0])",
    ],
)
def test_a_function_of_a_whole_column_predicts_only_that_column(term):
    frame = people()
    frame.loc[140, "b"] = None
    fit = pickle.loads(pickle.dumps(own := sf.ols(f"y ~ {term}", frame)))
    assert_allclose(fit.predict(frame), own.fitted)
    for new in (frame[:30], frame[::-1]):
        with pytest.raises(ValueError, match="depends on the rest of the column"):
            fit.predict(new)


@pytest.mark.parametrize("seed", range(20))
def test_predictions_for_the_fits_own_rows_are_its_fitted_values(as_table, seed):
    random, frame = np.random.default_rng(seed), people(seed=seed)
    frame["dose"] = (frame.k - 0.5).astype(str)
    frame["day"] = [f"{1 + at % 28} May 2021" for at in range(150)]
    factors = [
        *("a", "g", "C(k)", "dose", "day", "log(a)", "scale(b)", "poly(w, 2)", "bs(a, df=4)"),
        *("I(b > b.median())", "I(dose == '0.5')", "day.str.len()", "pd.cut(w, [0, 1.5, 2])"),
        *("I(h == 'x')", "C(h, contr.sum)", "np.where(b > 0, 'up', 'down')", "w.round(1)"),
    ]
    first, second, third = random.choice(factors, 3, replace=False)
    with warnings.catch_warnings(action="ignore"):  # some terms are aliased
        fit = sf.ols(f"y ~ {first} + {second}:{third}", as_table(frame))
    for count in (1, 7):
        rows = random.choice(150, count)
        assert_allclose(fit.predict(as_table(frame.iloc[rows])), fit.fitted[rows], 1e-6)


def test_text_is_compared_as_it_is_written():
    frame = people().assign(dose=lambda frame: frame.k - 0.5)
    found = sf.ols("y ~ I((dose == '0.5') * b) + I(dose**2)", frame.astype({"dose": str}))
    assert_allclose(found.coef, sf.ols("y ~ I((dose == 0.5) * b) + I(dose**2)", frame).coef)


def test_the_callers_function_replaces_a_standard_one():
    from math import log  # noqa: F401, which takes one number and so replaces nothing

    def scale(values):
        return values / 100

    frame, center = people(), 3
    fit = sf.ols("y ~ scale(b) + center(w) + I(center * log(a))", frame)
    X = np.c_[scale(frame.b), frame.w - frame.w.mean(), center * np.log(frame.a)]
    assert_allclose(fit.coef, sf.ols(X, frame.y).coef)
    assert_allclose(predict_elsewhere(fit, frame[:3]), fit.fitted[:3])
    with pytest.raises(ValueError, match="name 'scale' is not defined"):
        predict_elsewhere(pickle.loads(pickle.dumps(fit)), frame)


def predict_elsewhere(fit, new):
    return fit.predict(new)


def test_names_with_dots_work_inside_calls():
    frame = people()[[*"yabgw"]]
    dotted = frame.set_axis(["y", "Petal.Length", "x.1", "class.name", "w.max"], axis=1)
    terms = "np.sqrt({0}) + I({1} - {1}.mean()) + C({2}):{0} + {{{3} ** 2}}"
    fit = sf.ols("y ~ " + terms.format(*dotted.columns[1:]), dotted)
    assert_allclose(fit.coef, sf.ols("y ~ " + terms.format(*"abgw"), frame).coef)
    assert fit.names[1:3] == ["np.sqrt(Petal.Length)", "I(x.1 - x.1.mean())"]
    assert_allclose(fit.predict(dotted[:4]), fit.fitted[:4])
    fit = sf.ols("log(Petal.Length) ~ . - x.1 - class.name", dotted)
    assert fit.names == ["Intercept", "y", "w.max"]


@pytest.mark.filterwarnings("ignore::screenfit.ScreenfitWarning")
@pytest.mark.parametrize("terms", ["g * k", "g / k", "g + k + h:k", "b * g + g:k"])
@pytest.mark.parametrize("seed", range(3))
def test_relabelling_levels_changes_no_test_where_cells_are_empty(terms, seed):
    random, frame = np.random.default_rng(seed), people(seed=seed)
    frame = frame[frame.groupby(["g", "k"]).ngroup().isin(random.permutation(9)[:7])]
    tables = []
    for _ in range(3):
        orders = {name: random.permutation(frame[name].unique()) for name in "ghk"}
        relabelled = frame.astype({name: pd.CategoricalDtype(one) for name, one in orders.items()})
        tables.append(sf.ols(f"y ~ {terms}", relabelled).anova().to_frame()[["df_num", "pvalue"]])
        assert_allclose(tables[-1], tables[0], 1e-7)
