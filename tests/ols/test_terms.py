"""Terms by name, and tests of terms that other terms determine in part or in whole."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.stats.outliers_influence import variance_inflation_factor

import screenfit as sf
from tests.ols.test_fits import sample

aliasing = pytest.mark.filterwarnings("ignore:.*Aliased")


def people(rows=240, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 3)), columns=["y", "x", "z"])
    frame["person"] = random.integers(0, 12, rows)
    frame["educ"] = random.integers(8, 20, 12)[frame.person]
    frame["town"] = np.array([*"uuuvvvvwwwww"])[frame.person]
    return frame.assign(g=random.choice([*"abc"], rows), h=random.choice([*"pqr"], rows))


def by_rank(frame, smaller, larger):
    """The F test of the columns `larger` against `smaller`, where all dummies are kept."""

    def fit(terms):
        parts = [frame[[one]] if one in "xz" else labels(one) for one in terms]
        design = np.column_stack([np.ones(len(frame)), *parts])
        coef, _, rank, _ = np.linalg.lstsq(design, frame.y, rcond=1e-10)
        return np.sum((frame.y - design @ coef) ** 2), rank

    def labels(term):
        return pd.get_dummies(frame.groupby(term.split(":")).ngroup(), dtype=float)

    (rss, rank), (less, more) = fit(smaller), fit(larger)
    return more - rank, rss - less if more > rank else np.nan


@aliasing
@pytest.mark.parametrize("formula", ["A + B", "B + A"])
@pytest.mark.parametrize("cov", [None, "HC1"])
def test_a_factor_that_another_determines_has_no_test(backend, formula, cov):
    frame = {"A": list("aaaabbbb"), "B": list("ppqqrrss"), "y": [1, 2, 1, 3, 90, 91, 93, 92]}
    fit = sf.ols(f"y ~ {formula}", frame, cov=cov, device=backend.device)
    table = fit.anova().to_frame().set_index("term")
    assert table.df_num.to_dict() == {"A": 0, "B": 2} and np.isnan(table.pvalue["A"])
    assert fit.f_test("A").df_num == 0 and np.isnan(fit.f_test("A").pvalue)
    assert_allclose(table.sum_sq["B"], 0.25 + 4)
    assert_allclose(fit.f_test("B").pvalue, table.pvalue["B"])
    assert fit.f_test(["A", "B"]).df_num == 3 and np.isnan(fit["A"].pvalue)


@aliasing
@pytest.mark.parametrize("seed", range(6))
def test_a_terms_test_compares_ranks_and_fits_under_any_labels(seed):
    random, frame = np.random.default_rng(seed), people(seed=seed)
    frame = frame[frame.g + frame.h != "abc"[seed % 3] + "pq"[seed % 2]]  # an empty cell
    frame = frame.assign(person=frame.person.map("p{}".format), educ=frame.educ.map("e{}".format))
    terms = ["x", "town", "person", "educ", "g", "h", "g:h"]

    def tests(frame, cov):
        formula = f"y ~ {' + '.join(random.permutation(terms[:-1]))} + g:h"
        table = sf.ols(formula, frame, cov=cov).anova().to_frame().set_index("term")
        return table.loc[terms, ["df_num", "sum_sq", "statistic"]].to_numpy(float)

    expected = []
    for term in terms:
        others = [one for one in terms if term not in (one, *one.split(":"))]
        expected.append(by_rank(frame, others, [*others, term]))
    assert_allclose(tests(frame, None)[:, :2], expected, 1e-7)
    relabelled = frame.copy()
    for name in terms[1:-1]:
        levels = frame[name].unique()
        relabelled[name] = frame[name].map(
            dict(zip(levels, random.permutation(levels), strict=True))
        )
    for cov in (None, "HC3", "guarded"):
        assert_allclose(tests(relabelled, cov), tests(frame, cov), 1e-7)


def test_the_columns_of_an_array_are_tested_by_rank_too(backend):
    X, y, _ = sample(batch=(2,), columns=4)
    X[0, :, 3] = 1e6 * X[0, :, 0] - 1e-3 * X[0, :, 1] * 1e6
    with pytest.warns(sf.ScreenfitWarning):
        fit = sf.ols(backend(X), backend(y))
    assert backend.host(fit.anova().df_num).tolist() == [[0, 0, 1, 0], [1, 1, 1, 1]]
    small = sf.ols(backend(X[0, :, 2:]), backend(y[0]))
    gain = backend.host(small.rss) - backend.host(fit.rss)[0]
    assert_allclose(backend.host(fit.f_test([1, 2]).sum_sq)[0], gain)


@pytest.mark.parametrize("formula", ["y ~ g + x", "y ~ g * x", None])
def test_a_group_without_the_reference_level(backend, formula):
    frame = people()[["y", "g", "x", "town"]].query("g != 'a' or town != 'v'")
    with pytest.warns(sf.ScreenfitWarning, match="reference level is absent"):
        inputs = (formula, frame) if formula else (frame, "y")
        fit = sf.ols(*inputs, by="town", device=backend.device)
    for name in ("coef", "stderr", "pvalue"):
        assert np.isnan(getattr(fit["g"], name)).tolist() == [[False] * 2, [True] * 2, [False] * 2]
    alone = sf.ols(formula or "y ~ g + x", frame.query("town == 'v'"))
    assert_allclose(fit["x"].coef[1], np.nan if "*" in (formula or "") else alone["x"].coef)
    assert_allclose(fit.anova().pvalue[1], alone.anova().pvalue)
    assert_allclose(fit.predict(frame)[frame.town == "v"], alone.fitted)
    assert np.isnan(fit.conf_int()[1, 1]).all() and np.isnan(fit.f_test("g[T.b] = 0").pvalue[1])


def test_a_response_without_the_reference_level():
    frame = people()
    with pytest.warns(sf.ScreenfitWarning):
        fit = sf.ols("y + z ~ g", frame.assign(z=frame.z.where(frame.g != "a")))
    assert np.isnan(fit.coef).tolist() == [[False, True]] * 3


def test_a_term_that_never_varies_within_a_person():
    with pytest.warns(sf.ScreenfitWarning, match="Coefficients of 'educ'"):
        fit = sf.ols("y ~ educ + x + C(person)", people())
    assert np.isnan([fit["educ"].coef, fit["educ"].pvalue, fit.f_test("educ").pvalue]).all()
    assert_allclose(fit["x"].pvalue, sf.ols("y ~ x + C(person)", people())["x"].pvalue)
    assert "depend on which level" in repr(fit)


def test_terms_answer_to_their_spelling_in_the_formula():
    frame = people().assign(**{"a b": lambda frame: frame.z**3})
    spellings = ["I(x**2)", "np.log( educ+1 )", 'C(g,Treatment("b"))', "{z*1e1}", "`a b`", "x:h"]
    spellings += ["I((x>0)==True)", "bs(person,df=4)"]
    fit = sf.ols(f"y ~ x + {' + '.join(spellings)}", frame)
    found = [fit.f_test(one).pvalue for one in ("x", *spellings)]
    assert_allclose(np.sort(found[1:]), np.sort(fit.anova().pvalue[1:]))
    assert fit["h:x"].names == fit["x:h"].names and fit["I(x**2)"].names == ["I(x ** 2)"]
    with pytest.raises(ValueError, match="also takes equations"):
        fit.f_test("x + h:x")


@pytest.mark.parametrize(
    ("text", "R", "q"),
    [
        ("x = z", [[0, 1, -1, 0, 0, 0]], 0),
        ("x + 2*z = 1, Intercept = 0.5", [[0, 1, 2, 0, 0, 0], [1, 0, 0, 0, 0, 0]], [1, 0.5]),
        (["g[T.b] = g[T.c]", "x"], [[0, 0, 0, 0, 1, -1], [0, 1, 0, 0, 0, 0]], 0),
        ("I(x**2) = -x / 2", [[0, 0.5, 0, 1, 0, 0]], 0),
        ("`z` - 1e-1 = 0", [[0, 0, 1, 0, 0, 0]], 0.1),
    ],
)
def test_equations(text, R, q):
    fit = sf.ols("y ~ x + z + I(x**2) + g", people(), cov="HC1")
    assert_allclose(fit.f_test(text).statistic, fit.f_test(R=R, q=q).statistic)


@pytest.mark.parametrize("text", ["x = w", "x * z = 1", "g = 0", "x = ", "1 = 1", "x = 1 / 0"])
def test_bad_equations_get_a_clear_error(text):
    with pytest.raises(ValueError, match="linear equations"):
        sf.ols("y ~ x + z + g", people()).f_test(text)


def test_coefficients_by_name(backend):
    X, y, _ = sample(batch=(2,), responses=(4,))
    fit = sf.ols(backend(X), backend(y), names=["a", "b", "c"])
    assert_allclose(backend.host(fit["b"].pvalue), backend.host(fit.pvalue)[:, 2])
    chosen = fit[["c", "a"]]
    assert_allclose(backend.host(chosen.coef), backend.host(fit.coef)[:, [3, 1]])
    assert chosen.to_frame().term.tolist() == ["c", "a"] * 8 and "Intercept" not in repr(chosen)
    one = sf.ols(backend(X[0]), backend(y[0, :, 0]))
    assert float(one["x1"].stderr) == backend.host(one.stderr)[2]
    with pytest.raises(ValueError, match="lists 'd'"):
        fit["d"]


def test_dummies_do_not_hide_other_terms():
    fit = sf.ols("y ~ C(id) + x + z", people().assign(id=np.arange(240) % 60))
    lines = repr(fit).splitlines()
    assert [line.split()[0] for line in lines[-3:-1]] == ["x", "z"] and "22 more" in lines[-1]
    assert len(repr(fit["id"]).splitlines()) == 6 + 59
    labels = fit.plot(terms=["z", "x"]).get_yticklabels()
    assert [label.get_text() for label in labels] == ["z", "x"]


@pytest.mark.parametrize("intercept", [True, False])
def test_variance_inflation_factors(backend, intercept):
    X, y, _ = sample(rows=80)
    X[:, 2] += 2 * X[:, 0]
    found = backend.host(sf.ols(backend(X), backend(y), intercept=intercept).vif)
    if intercept:
        expected = [variance_inflation_factor(np.c_[X, np.ones(80)], at) for at in range(3)]
        assert_allclose(found, [np.nan, *expected])
    else:
        assert_allclose(found, np.linalg.inv(X.T @ X).diagonal() * np.sum(X * X, axis=0))
