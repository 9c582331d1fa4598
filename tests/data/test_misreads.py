"""Input that could give a wrong answer in silence gives the right one, or a message."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import screenfit as sf
from screenfit._data import read_vector

pytestmark = pytest.mark.filterwarnings("error::screenfit.ScreenfitWarning")

ROWS = 200
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 3))
TWO, THREE = RNG.integers(0, 2, ROWS), RNG.integers(0, 3, ROWS)
Y = X[:, 0] + TWO + RNG.normal(size=ROWS)
LOST = np.arange(ROWS) % 11 == 3
ANSWERS = np.array(["no", "yes"], object)[TWO]

# Each takes one column in some role, and gives numbers that depend on how it was read.
AS_LABELS = {
    "screen, y": lambda one: sf.screen(X, one).statistic,
    "screen, X": lambda one: sf.screen(one, Y).statistic,
    "strata": lambda one: sf.screen(X, Y, strata=one).statistic,
    "scan, y": lambda one: sf.scan(X, one).coef,
    "scan, X": lambda one: sf.scan(one, Y).coef,
    "covariates": lambda one: sf.scan(X, Y, covariates=one).coef,
    "screen_and_fit, y": lambda one: sf.screen_and_fit(X, one).screen.statistic,
    "ols, X": lambda one: sf.ols(one, Y).coef,
    "formula": lambda one: sf.ols("y ~ g", {"y": Y, "g": one}).coef,
    "C": lambda one: sf.ols("y ~ C(g)", {"y": Y, "g": one}).coef,
    "by": lambda one: sf.ols(X, Y, by=one).coef,
    "by a name": lambda one: sf.ols("y ~ 1", {"y": Y, "g": one}, by="g").coef,
    "clusters": lambda one: sf.ols(X, Y, clusters=one).n_obs,
}


@pytest.mark.parametrize("role", AS_LABELS)
def test_a_mark_left_as_text_is_missing(role):
    call = AS_LABELS[role]
    expected = call(np.where(LOST, None, ANSWERS))
    for mark in ("NA", "?", "nan"):
        with pytest.warns(sf.ScreenfitWarning, match="read as a missing value"):
            assert_allclose(call(np.where(LOST, mark, ANSWERS)), expected)
    for dtype in "SU":
        assert_allclose(call(np.where(LOST, " ", ANSWERS).astype(dtype)), expected)


@pytest.mark.parametrize("role", AS_LABELS)
@pytest.mark.parametrize("twin", ["Yes", "yes."])
def test_two_spellings_of_a_word_are_pointed_out(role, twin):
    with pytest.raises(sf.ScreenfitWarning, match=r"holds both .*different levels"):
        AS_LABELS[role](np.where(LOST, twin, ANSWERS))


def test_a_categorical_keeps_every_string():
    regions = pd.Categorical(np.array(["EU", "NA", "eu"])[THREE])
    assert sf.ols(X, Y, by=regions).groups.tolist() == ["EU", "NA", "eu"]


def test_a_slope_has_the_sign_of_the_numbers_whatever_stands_beside_it():
    scale = pd.CategoricalDtype(["low", "unused", "mid", "high"], ordered=True)
    columns = {
        "digits": (np.array(["5", "10"])[TWO], 5 + 5 * TWO),
        "words": (ANSWERS, TWO),
        "later words": (np.array(["yes", "zero"])[TWO], TWO),
        "truth": (np.array(["FALSE", "true"])[TWO], TWO),
        "doses": (np.array(["0,5", "1,5", "2,5"])[THREE], THREE),
        "two of a scale": (pd.Categorical.from_codes(3 * TWO, dtype=scale), TWO),
        "scale": (pd.Categorical.from_codes(THREE + (THREE > 0), dtype=scale), THREE + (THREE > 0)),
    }
    together = sf.scan({name: one for name, (one, _) in columns.items()}, Y).coef
    for slope, (column, numbers) in zip(together, columns.values(), strict=True):
        assert_allclose([slope, *sf.scan(column, Y).coef], stats.linregress(numbers, Y).slope)


MINUTES = pd.Timestamp("2021-05-01") + pd.to_timedelta(RNG.integers(0, 10**6, ROWS), "min")
DATES = {
    "PM": (
        [f"{one.month}/{one.day}/{one.year} {one:%I:%M %p}".replace(" 0", " ") for one in MINUTES],
        MINUTES,
    ),
    "May": (MINUTES.sort_values().strftime("%d %b %Y"), MINUTES.sort_values().floor("D")),
    "day first": (MINUTES.strftime("%d.%m.%Y %H:%M"), MINUTES),
    "month names": (MINUTES.strftime("%B %Y"), MINUTES.to_period("M").to_timestamp()),
    "C's": (MINUTES.strftime("%a %b %d %H:%M:%S %Y"), MINUTES),
    "months": (MINUTES.strftime("%m/%Y"), MINUTES.to_period("M").to_timestamp()),
    "periods": (MINUTES.to_period("M"), MINUTES.to_period("M").to_timestamp()),
    "quarters": (MINUTES.to_period("Q").astype(str), MINUTES.to_period("Q").to_timestamp()),
    "NumPy's months": (MINUTES.to_numpy().astype("M8[M]"), MINUTES.to_period("M").to_timestamp()),
    "milliseconds": (
        (MINUTES + pd.to_timedelta(THREE * 123, "ms")).as_unit("ns"),
        (MINUTES + pd.to_timedelta(THREE * 123, "ms")).as_unit("ms"),
    ),
}


@pytest.mark.parametrize("name", DATES)
def test_dates_in_any_form_are_the_same_dates(name):
    given, dates = (pd.Series(one) if name[0] != "N" else one for one in DATES[name])
    for role in ("screen, X", "screen, y", "scan, X", "scan, y", "covariates", "ols, X", "formula"):
        assert_array_equal(AS_LABELS[role](given), AS_LABELS[role](dates))


@pytest.mark.parametrize("form", [pd.Series, lambda stamps: pd.Series(stamps).astype(str)])
def test_stamps_a_nanosecond_apart_stay_apart(form):
    stamps = np.datetime64("2021-05-01T08:00:00.123456001") + THREE.astype("m8[ns]")
    assert_allclose(sf.screen(form(stamps), Y).statistic, sf.screen(THREE, Y).statistic)
    stamps[LOST] = np.datetime64("NaT", "ns")
    codes, labels = read_vector(pd.Series(stamps), "by").groups()
    assert_array_equal(codes, np.where(LOST, -1, THREE))
    assert_array_equal(labels, np.unique(stamps[~LOST]))


@pytest.mark.parametrize("role", ["screen, y", "screen, X", "scan, y", "covariates", "formula"])
@pytest.mark.parametrize(
    ("values", "code"), [(TWO + 1, -9), (THREE.astype("i1"), -127), (Y, -999), (Y + 9, 999)]
)
def test_a_code_for_missing_values_is_named(role, values, code):
    with pytest.warns(sf.ScreenfitWarning, match=f"holds {code}, far from its other values"):
        AS_LABELS[role](np.where(LOST, code, values))


def test_a_code_is_named_in_any_container_unless_it_is_declared(backend):
    calls = np.where(LOST, -127, [THREE, TWO]).astype("i1").T
    for given in (backend(calls), backend.sparse(sparse.csr_array(calls.astype("f4")))):
        for function in (sf.screen, sf.scan):
            with pytest.warns(sf.ScreenfitWarning, match="missing_value=-127"):
                function(given, Y)
            function(given, Y, missing_value=-127)
    with pytest.warns(sf.ScreenfitWarning, match="y holds -9"):
        sf.ols(backend(X), backend(np.where(LOST, -9.0, TWO + 1)))
    sf.screen(backend(RNG.integers(-128, 128, (ROWS, 300), "i1")), Y)  # where -127 is a value


class Annotated:
    """The parts of AnnData that matter here. As there, a row is again such an object."""

    X = sparse.csr_array(X)
    var_names = pd.Index(["a", "b", "c"])
    obs_names = pd.Index([f"cell{at}" for at in range(ROWS)])
    shape = X.shape

    def __len__(self):
        return ROWS

    def __getitem__(self, key):
        return self


def test_an_annotated_matrix_is_read_with_its_names():
    assert sf.screen(Annotated(), Y).names.tolist() == ["a", "b", "c"]
    assert sf.Screener(1).fit(Annotated(), Y).get_support().tolist() == [True, False, False]
    assert_allclose(sf.scan(Annotated(), Y).coef, sf.scan(X, Y).coef)
    assert_allclose(sf.ols(Annotated(), Y).coef, sf.ols(X, Y).coef)
    with pytest.raises(ValueError, match=r"y\.reindex\(X\.obs_names\)"):
        sf.markers(Annotated(), pd.Series(TWO, Annotated.obs_names).sort_values())


@pytest.mark.parametrize("words", [("control", "case"), ("Healthy", "COVID"), ("WT", "KO")])
@pytest.mark.parametrize("form", [np.asarray, pd.Categorical])
def test_a_reference_class_counts_as_zero_however_it_sorts(words, form):
    y, events = form(np.where(LOST, None, np.array(words)[TWO])), np.where(LOST, np.nan, TWO)
    for call in (
        lambda one: sf.scan(Y, one).coef,
        lambda one: sf.logit(Y, one).coef,
        lambda one: sf.logit("g ~ x", {"g": one, "x": Y}).coef,
        lambda one: sf.screen_and_fit(np.c_[Y, X], one).coef,
        lambda one: sf.screen(Y, one, method="correlation").statistic,
    ):
        assert_allclose(call(y), call(events))
    ordered = pd.Categorical(y, words[::-1], ordered=True)
    assert_allclose(sf.scan(Y, ordered).coef, sf.scan(Y, 1 - events).coef)


@pytest.mark.parametrize("function", [sf.screen, sf.scan, sf.ols, sf.screen_and_fit])
def test_what_is_not_understood_is_refused_unread(function):
    class Endless:
        def __len__(self):
            return ROWS

        def __getitem__(self, key):
            pytest.fail("It was read.")

    for given in (Endless(), iter(X), set(Y)):
        for arguments in ((given, Y), (X, given)):
            with pytest.raises(TypeError, match=r"which is not understood\. Pass an array"):
                function(*arguments)


def random_column(random):
    """Text or numbers as a file may hold them, with two values or many."""
    count = random.choice([2, 2, 5, 40])
    codes = random.integers(0, count, ROWS)
    forms = ["{0}", "{0}.25", "{0},5", "-{0}e2", "{1:%d %b %Y}", "{0:03}", "level {0}"]
    form = random.choice(forms[: 7 if count == 2 else 5])
    text = np.array([form.format(code * 7, MINUTES[code]) for code in codes.tolist()], object)
    return np.where(random.random(ROWS) < 0.05, random.choice([None, "NA", "", "?"]), text)


@pytest.mark.parametrize("seed", range(8))
def test_a_columns_result_depends_on_no_other_column_and_no_container(seed):
    pl, random = pytest.importorskip("polars"), np.random.default_rng(seed)
    columns = {f"c{at}": random_column(random) for at in range(6)}
    frame = pd.DataFrame(columns)
    containers = [
        frame,
        frame.astype(object).to_numpy(),
        frame.fillna("").to_numpy().astype("S"),
        pl.DataFrame({name: one.tolist() for name, one in columns.items()}),
    ]
    with warnings.catch_warnings(action="ignore"):  # of "NA" among words, and of codes
        for call in (lambda one: sf.screen(one, TWO).statistic, lambda one: sf.scan(one, Y).coef):
            alone = [call(column)[0] for column in columns.values()]
            for container in containers:
                assert_allclose(call(container), alone, 1e-9)


@pytest.mark.parametrize("mark", ["NA", "", "NULL", "N/A"])
def test_pandas_and_polars_give_one_answer_for_one_file(mark):
    columns = {"answer": ANSWERS, "flag": TWO > 0, "count": THREE, "age": (50 + 9 * Y).astype(int)}
    table = pd.DataFrame(columns).astype(object).mask(np.tile(LOST, (4, 1)).T).assign(y=X[:, 1])
    text, found = table.to_csv(index=False, na_rep=mark), []
    for read in (pd.read_csv, pytest.importorskip("polars").read_csv):
        frame = read(io.StringIO(text))
        with warnings.catch_warnings(action="ignore"):
            screens = [sf.screen(frame, frame[name]).statistic for name in columns]
            fit = sf.ols("y ~ flag + count + age", frame)
        found.append((np.concatenate([*screens, fit.coef]), fit.names))
    assert_allclose(found[0][0], found[1][0])
    assert found[0][1] == found[1][1]
