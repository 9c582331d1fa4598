"""Text that spells numbers or dates is read as them; codes and words stay levels."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import screenfit as sf
from screenfit._data.text import read_spelled
from tests.reference import assert_same_screen

pytestmark = pytest.mark.filterwarnings("error::screenfit.ScreenfitWarning")

ROWS = 300
RNG = np.random.default_rng(0)
Y = RNG.integers(0, 2, ROWS)
GAP = np.arange(ROWS) % 37 == 5
AMOUNT = np.round(RNG.normal(500 + 300 * Y, 900), 2)
AGE = RNG.integers(18, 70, ROWS) + 15 * Y
DATES = pd.Timestamp("2021-01-01") + pd.to_timedelta(RNG.integers(0, 400, ROWS) + 60 * Y, "D")
CODE = RNG.integers(0, 30, ROWS)
NOISE = RNG.normal(size=(ROWS, 2))


def written(form, values, gap=None):
    text = [form(value) if callable(form) else form.format(value) for value in values.tolist()]
    return text if gap is None else np.where(GAP, gap, text).tolist()


def gappy(values):
    return pd.Series(values).mask(GAP)


def frame(column):
    return pd.DataFrame({"word": np.array(["None", "EU", "-"])[CODE % 3], "x": column})


def continental(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


NUMBERS = {
    "plain": (written("{}", AMOUNT), AMOUNT),
    "exponents": (written("{:.8E}", AMOUNT), AMOUNT),
    "padded": (written("{:10.2f} ", AMOUNT), AMOUNT),
    **{
        f"gap {gap!r}": (written("{}", AMOUNT, gap), gappy(AMOUNT))
        for gap in ("NA", "?", "-", "", " ", "n/a", "NULL", ".", "nan")
    },
    "ages and ?": (written("{}", AGE, "?"), gappy(AGE)),
    "counts and NA": (written("{}", CODE, "NA"), gappy(CODE)),
    "decimal comma": (written(lambda value: f"{value}".replace(".", ","), AMOUNT), AMOUNT),
    "thousands": (written("{:,.2f}", AMOUNT, "-"), gappy(AMOUNT)),
    "doses": (written("{}", CODE % 3 + 0.5), CODE % 3 + 0.5),
    "doses with commas": (written("{},5", CODE % 3, "NA"), gappy(CODE % 3 + 0.5)),
    "dollars": (written("${:,.2f}", AMOUNT), AMOUNT),
    "percent": (written("{} %", AGE, "#DIV/0!"), gappy(AGE)),
    "millions": (written("{:,}", AGE * 30_001), AGE * 30_001),
    "continental": (written(continental, AMOUNT), AMOUNT),
    "spaced": (written(lambda value: continental(value).replace(".", "\xa0"), AMOUNT), AMOUNT),
}
TIMES = {
    **{
        form: (written(f"{{:{form}}}", DATES, "NA"), gappy(DATES))
        for form in (
            "%Y-%m-%d",
            "%Y/%m/%d",
            "%d/%m/%Y",
            "%m/%d/%Y",
            "%d.%m.%Y",
            "%b %d, %Y",
            "%d-%b-%Y",
            "%A, %d %B %Y",
        )
    },
    "few days": (
        written("{:02} May 2021", 1 + CODE % 4),
        pd.Timestamp("2021-05-01") + pd.to_timedelta(CODE % 4, "D"),
    ),
    "zoned": (written(str, DATES.tz_localize("Europe/Paris")), DATES.tz_localize("Europe/Paris")),
    "clock": ([f"{age // 60}:{age % 60:02}" for age in AGE], pd.to_timedelta(AGE, "min")),
    "durations": (written(str, DATES - DATES.min()), DATES - DATES.min()),
}


@pytest.mark.parametrize("name", NUMBERS | TIMES)
def test_text_reads_as_what_it_spells(backend, name):
    text, clean = (NUMBERS | TIMES)[name]
    found = sf.screen(frame(text), Y, device=backend.device)
    assert_same_screen(found, sf.screen(frame(clean), Y))
    assert found.binned[1] == (name != "few days") and found.n_levels[0] == 3


@pytest.mark.parametrize(
    "name", ["plain", "ages and ?", "doses", "doses with commas", "%d/%m/%Y", "few days"]
)
def test_in_every_function_and_role(name):
    text, clean = (NUMBERS | TIMES)[name]
    for method in ("lr", "kolmogorov", "correlation"):
        found, expected = (sf.screen(one, Y, method=method) for one in (text, clean))
        assert_same_screen(found, expected)
        found, expected = (sf.screen(NOISE, one, method=method) for one in (text, clean))
        assert_allclose(found.statistic, expected.statistic)
    assert_array_equal(sf.count_tables(text, Y)[0], sf.count_tables(clean, Y)[0])
    for call in (
        lambda one: sf.scan(one, Y),
        lambda one: sf.scan(NOISE, one),
        lambda one: sf.scan(NOISE, AGE + NOISE[:, 0], covariates=one),
        lambda one: sf.ols(one, Y),
        lambda one: sf.ols(NOISE, one),
        lambda one: sf.ols("y ~ x", {"y": Y, "x": one}),
    ):
        assert_allclose(call(text).coef, call(clean).coef)
    found, expected = (sf.screen_and_fit(frame(one), Y) for one in (text, clean))
    assert_allclose(found.log_pvalue, expected.log_pvalue)
    found, expected = (sf.screen_and_fit(NOISE, one) for one in (text, clean))
    assert_allclose(found.coef, expected.coef)
    selector = sf.Screener(2).fit(frame(text), Y)
    assert selector.transform(frame(text)).x.tolist() == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (written("{:,}", AGE * 31), r"'1,\d+' may mean 1\d+ or 1\.\d+.*thousands=','"),
        (written("{}", AMOUNT, "refused"), "'refused' is not a plain number"),
        (written("{}", AGE, "<18"), "'<18' is not a plain number"),
        (written(lambda value: f"{'$€'[value > 0]}{value}", AMOUNT), "is not a plain number"),
        (written("{} mg/l", AMOUNT), "mg/l' is not a plain number"),
        (written(lambda value: f"{abs(value)}" + "-" * (value < 500), AMOUNT), "-' is not a plain"),
        (
            [f"{1 + at % 12:02}/{1 + at % 7:02}/2020" for at in range(ROWS)],
            "day or the month first",
        ),
        (written("{:%Y-%m-%d}", DATES, "2021-02-30"), "'2021-02-30' is not a date"),
        (written("{:%d/%m/%y}", DATES), "order and century"),
    ],
)
def test_unclear_text_is_refused_unless_listed(text, message):
    with pytest.raises(ValueError, match=f"Column 'x' of X holds .*{message}.*categorical="):
        sf.screen(frame(text), Y)
    with pytest.raises(ValueError, match=f"y holds .*{message}.*categorical_y=True"):
        sf.screen(NOISE, text)
    assert sf.screen(frame(text), Y, categorical="x").n_levels[1] == len(set(text))
    assert sf.screen(frame(pd.Categorical(text)), Y).n_levels[1] == len(set(text))
    assert sf.screen(NOISE, Y, strata=np.repeat(text[: ROWS // 4], 4)).df.min() > 0


@pytest.mark.parametrize(
    "text",
    [
        written("1:{}", 10 + 10 * (CODE % 4)),
        written(lambda code: ["1", "2", "3+"][code], CODE % 3),
        written(lambda code: ["AA", "Aa", "aa"][code], CODE % 3),
        written("{:05}", CODE * 997),
        written("{}", 10**17 + CODE),
        written("{0}_{0}", CODE),
        written("id{}", CODE),
        written("{0}/{0}", CODE),
        written("1.{}.0", CODE),
    ],
    ids=lambda text: text[0],
)
def test_codes_stay_levels(text):
    assert sf.count_tables(frame(text), Y).levels("x").tolist() == sorted(set(text))
    assert sf.count_tables(NOISE, text).classes.tolist() == sorted(set(text))


@pytest.mark.parametrize(
    "text",
    [
        written("{}", 90_000 + 37 * CODE),
        written("{}", CODE),
        written("{}", CODE + 1, "X"),
        written("{:03}.1", AGE),
        written("{}", CODE % 3 + 0.5, "ca. 2"),
        written("01/{:02}/2020", 2 + CODE % 5),
        written("{:,}", 900 + CODE % 2 * 300),
    ],
)
def test_what_may_be_codes_stay_levels_and_say_so(text):
    with pytest.warns(sf.ScreenfitWarning, match="'x' of X .*read as levels"):
        assert sf.screen(frame(text), Y).n_levels[1] == len(set(text))
    assert sf.screen(frame(text), Y, categorical=["x"]).n_levels[1] == len(set(text))


def test_other_whole_numbers_are_numbers_and_say_so():
    text = frame(written("{}", AGE))
    with pytest.warns(sf.ScreenfitWarning, match="'x' of X .*read as numbers.*categorical="):
        assert_same_screen(sf.screen(text, Y), sf.screen(frame(AGE), Y))
    assert_same_screen(sf.screen(text, Y, categorical=False), sf.screen(frame(AGE), Y))
    assert sf.screen(text, Y, categorical=True).n_levels[1] == len(set(AGE))


def test_whole_numbers_as_text_ask_for_dummies_in_a_model():
    years = written("{}", 1990 + CODE)
    with pytest.warns(sf.ScreenfitWarning, match="covariates .*read as levels"):
        found = sf.scan(NOISE, AMOUNT, covariates=years)
    assert_allclose(found.tvalue, sf.scan(NOISE, AMOUNT, covariates=pd.Categorical(CODE)).tvalue)


@pytest.mark.parametrize(("gap", "missing_value"), [("NA", None), ("-9", -9), ("unk", "unk")])
def test_genotypes_as_text(backend, gap, missing_value):
    rng = np.random.default_rng(1)
    X = rng.integers(0, 3, (ROWS, 70)) * (np.arange(70) % 2 == 0)
    X[9:, 1] = 2 * Y[9:]
    missing = rng.random(X.shape) < 0.02
    text, clean = np.where(missing, gap, X.astype(str)), np.where(missing, np.nan, X)
    for method in ("lr", "kolmogorov", "correlation"):
        found = sf.screen(
            text, Y, method=method, missing_value=missing_value, device=backend.device
        )
        assert_same_screen(found, sf.screen(clean, Y, method=method))
    assert_allclose(
        sf.scan(text, AMOUNT, missing_value=missing_value).coef, sf.scan(clean, AMOUNT).coef
    )


def test_a_dash_is_missing_only_among_numbers():
    text = {"few": written("{}", CODE % 2, "-"), "strand": np.array(["+", "-"])[CODE % 2]}
    found, listed = (sf.count_tables(text, Y, categorical=one) for one in (None, ["few"]))
    assert found.levels("few").tolist() == [0, 1]
    assert found.levels("strand").tolist() == ["+", "-"]
    assert listed.levels("few").tolist() == ["-", "0", "1"]


def test_one_word_in_two_unicode_forms_is_one_level():
    text = np.array(["S\u00e3o", " Sa\u0303o", "Lima"])[CODE % 3]
    assert sf.count_tables(text, Y).levels(0).tolist() == ["Lima", "S\u00e3o"]


def test_each_column_has_its_own_notation():
    steps = CODE * 125 + 1000
    text = {
        "a": [*written("{:,}", steps[1:]), "1,000.5"],
        "b": [*written("{:,}", steps[1:]), "0,5"],
    }
    clean = np.column_stack([[*steps[1:], 1000.5], [*steps[1:] / 1000, 0.5]])
    assert_allclose(sf.scan(pd.DataFrame(text), AMOUNT).coef, sf.scan(clean, AMOUNT).coef)


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ([*written(continental, AGE[:-3] * 30.5), "1.500", "2.250", "1.750"], [1500, 2250, 1750]),
        ([*written("{:,.1f}", AGE[:-3] * 30.5), "1,500", "2,250", "1,750"], [1500, 2250, 1750]),
        ([*written("{},5", AGE[:-3]), "41,500", "62,250", "51,750"], [41.5, 62.25, 51.75]),
        (
            [*written("{:%d/%m/%Y}", DATES[:-3]), "01/02/2021", "03/04/2021", "05/06/2021"],
            pd.to_datetime(["2021-02-01", "2021-04-03", "2021-06-05"]),
        ),
        (
            [*written("{:%m/%d/%Y}", DATES[:-3]), "01/02/2021", "03/04/2021", "05/06/2021"],
            pd.to_datetime(["2021-01-02", "2021-03-04", "2021-05-06"]),
        ),
    ],
)
def test_new_rows_are_read_in_the_notation_of_the_fit(text, clean):
    y = sf.ols(text, AGE).fitted + 0.1 * NOISE[:, 0]
    table, new, expected = frame(text), frame(text)[-3:], frame(text)[-3:].assign(x=clean)
    for fit in (
        sf.ols(table, y),
        sf.ols("y ~ word + x", table.assign(y=y)),
        sf.logit(table, Y),
        sf.screen_and_fit(table, y),
    ):
        assert_allclose(fit.predict(new), fit.predict(expected))
    fit = sf.screen_and_fit(NOISE, y, covariates=table)
    found, expected = (fit.predict(NOISE[-3:], covariates=one) for one in (new, expected))
    assert_allclose(found, expected)


@pytest.mark.parametrize("reader", ["pandas", "pandas text", "polars", "polars text"])
def test_a_csv_file_reads_as_the_table_that_was_saved(reader):
    table = pd.DataFrame({"amount": gappy(AMOUNT), "seen": gappy(DATES), "few": gappy(CODE % 3)})
    library, _, as_text = reader.partition(" ")
    options = (
        {"pandas": {"dtype": str}, "polars": {"infer_schema": False}}[library] if as_text else {}
    )
    read = pytest.importorskip(library).read_csv
    found = read(io.StringIO(table.to_csv(index=False, na_rep="?")), **options)
    assert_same_screen(sf.screen(found, Y), sf.screen(table, Y))


@given(
    st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=20),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_any_notation_gives_the_number_back(values, marks):
    strings = [f"{value:,.2f}".translate(str.maketrans(",.", marks)) for value in values]
    found, _ = read_spelled(np.array(strings, object))
    assert_array_equal(found, [float(f"{value:.2f}") for value in values])
