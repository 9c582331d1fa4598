"""Tables as readers return them give what their clean values give, in every role."""

import datetime as dt
import io
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import screenfit as sf
from screenfit._backend.devices import Device
from screenfit._data import cells, read_predictors, read_vector
from tests.reference import assert_same_screen, crosstab, mixed_columns

pytestmark = pytest.mark.filterwarnings("error::screenfit.ScreenfitWarning")

ROWS = 240
RNG = np.random.default_rng(0)
Y = RNG.integers(0, 2, ROWS)
GAP = RNG.random(ROWS) < 0.06
WHOLE = RNG.integers(0, 3, ROWS) * Y
AMOUNT = np.round(RNG.normal(50 + 5 * Y, 9), 2)
DAYS = RNG.integers(0, 400, ROWS) + 60 * Y
DATES = pd.Series(pd.Timestamp("2021-01-01") + pd.to_timedelta(DAYS, "D")).mask(GAP)
WORDS = np.array(["high", "low", "mid"], object)[WHOLE]
NOISE = RNG.normal(size=(ROWS, 3))


def gappy(values):
    return np.where(GAP, np.nan, values)


def objects(values, gap=None):
    cells = [gap if missing else value for value, missing in zip(values, GAP, strict=True)]
    return pd.Series(cells, dtype=object)


def arrow(values, kind):
    pa = pytest.importorskip("pyarrow")
    return pd.Series(
        pd.arrays.ArrowExtensionArray(pa.array(objects(values), from_pandas=True).cast(kind(pa)))
    )


DECIMALS = [Decimal(f"{value:.2f}") for value in AMOUNT]
SECONDS = [dt.time(day // 60, day % 60) for day in DAYS.tolist()]

# Each is a column, and the floats or strings that it stands for.
COLUMNS = {
    "Int8": (lambda: objects(WHOLE).astype("Int8"), gappy(WHOLE)),
    "UInt64": (lambda: objects(DAYS).astype("UInt64"), gappy(DAYS)),
    "Float64": (lambda: objects(AMOUNT).astype("Float64"), gappy(AMOUNT)),
    "boolean": (lambda: objects(WHOLE > 0).astype("boolean"), gappy(WHOLE > 0)),
    "string": (lambda: objects(WORDS).astype("string[python]"), objects(WORDS)),
    "float16": (lambda: pd.Series(gappy(DAYS).astype("f2")), gappy(DAYS)),
    "past 2**53": (lambda: pd.Series(2**60 + WHOLE, dtype="Int64"), WHOLE),
    "objects past 2**53": (lambda: pd.Series(2**60 + WHOLE).astype(object), WHOLE),
    "objects near 2**64": (
        lambda: pd.Series([2**64 - 3 + one for one in WHOLE.tolist()], dtype=object),
        WHOLE,
    ),
    "sparse float16": (lambda: pd.Series(WHOLE, dtype=pd.SparseDtype("f2", 0)), WHOLE),
    "bool and None": (lambda: objects((WHOLE > 0).tolist()), gappy(WHOLE > 0)),
    "bool and NaN": (lambda: objects((WHOLE > 0).tolist(), np.nan), gappy(WHOLE > 0)),
    "int and NA": (lambda: objects(DAYS.tolist(), pd.NA), gappy(DAYS)),
    "Decimal": (lambda: objects(DECIMALS), gappy(AMOUNT)),
    "Decimal and float": (lambda: objects([*DECIMALS[:9], *AMOUNT[9:]]), gappy(AMOUNT)),
    "float and ?": (lambda: objects(AMOUNT, "?"), gappy(AMOUNT)),
    "int and str": (lambda: objects([*DAYS[:99].tolist(), *map(str, DAYS[99:])]), gappy(DAYS)),
    "spaces": (
        lambda: objects([" " * (at % 2) + one for at, one in enumerate(WORDS)], " "),
        objects(WORDS),
    ),
    "unused category": (
        lambda: objects(WORDS).astype(pd.CategoricalDtype(["high", "none", "low", "mid"])),
        objects(WORDS),
    ),
    "dates": (lambda: DATES, gappy(DAYS)),
    "zoned dates": (lambda: DATES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"), gappy(DAYS)),
    "date objects": (lambda: objects(DATES.dt.date), gappy(DAYS)),
    "durations": (lambda: DATES - DATES.min(), gappy(DAYS)),
    "times of day": (lambda: objects(SECONDS), gappy(DAYS)),
    "sparse with 0": (
        lambda: pd.Series(gappy(WHOLE), dtype=pd.SparseDtype(float, 0)),
        gappy(WHOLE),
    ),
    "sparse with NaN": (lambda: pd.Series(gappy(WHOLE), dtype=pd.SparseDtype(float)), gappy(WHOLE)),
    "sparse with 1": (lambda: pd.Series(WHOLE, dtype=pd.SparseDtype(int, 1)), WHOLE),
    "sparse bool": (lambda: pd.Series(WHOLE > 0, dtype=pd.SparseDtype(bool)), WHOLE > 0),
    "Arrow int": (lambda: arrow(WHOLE, lambda pa: pa.int16()), gappy(WHOLE)),
    "Arrow bool": (lambda: arrow(WHOLE > 0, lambda pa: pa.bool_()), gappy(WHOLE > 0)),
    "Arrow string": (lambda: arrow(WORDS, lambda pa: pa.large_string()), objects(WORDS)),
    "Arrow dictionary": (
        lambda: arrow(WORDS, lambda pa: pa.dictionary(pa.int8(), pa.string())),
        objects(WORDS),
    ),
    "Arrow decimal": (lambda: arrow(DECIMALS, lambda pa: pa.decimal128(9, 2)), gappy(AMOUNT)),
    "Arrow date": (lambda: arrow(DATES.dt.date, lambda pa: pa.date32()), gappy(DAYS)),
    "Arrow timestamp": (lambda: arrow(DATES, lambda pa: pa.timestamp("ms", "CET")), gappy(DAYS)),
}


def pandas_frame(column):
    return pd.DataFrame({"a": NOISE[:, 0], "x": column, "b": NOISE[:, 1], "again": column})


def through_parquet(reader):
    def convert(frame):
        pytest.importorskip("pyarrow")
        return reader(io.BytesIO(frame.to_parquet()))

    return convert


READERS = {
    "pandas": through_parquet(pd.read_parquet),
    "Arrow types": through_parquet(lambda file: pd.read_parquet(file, dtype_backend="pyarrow")),
    "Arrow": through_parquet(lambda file: pytest.importorskip("pyarrow.parquet").read_table(file)),
    "Polars": through_parquet(lambda file: pytest.importorskip("polars").read_parquet(file)),
    "lazy": through_parquet(lambda file: pytest.importorskip("polars").read_parquet(file).lazy()),
}
NOT_IN_PARQUET = (
    "sparse",
    "float and",
    "Decimal and",
    "int and str",
    "float16",
    "Arrow dict",
    "objects near",
)


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_reads_as_its_clean_values(backend, name):
    make, clean = COLUMNS[name]
    frame = pandas_frame(make())
    before = frame.copy()
    expected = sf.screen(pandas_frame(clean), Y)
    for given in (frame, before):  # a copy has its columns in blocks
        assert_same_screen(sf.screen(given, Y, device=backend.device), expected, "2**" not in name)
    pd.testing.assert_frame_equal(frame, before)
    if not expected.binned[1]:
        assert_array_equal(sf.count_tables(frame, Y)["x"], crosstab(np.asarray(clean), Y))


@pytest.mark.parametrize("name", [name for name in COLUMNS if not name.startswith(NOT_IN_PARQUET)])
def test_parquet_readers_agree(name):
    make, clean = COLUMNS[name]
    expected = sf.screen(pandas_frame(clean), Y, keep=2)
    for read in READERS.values():
        frame = read(pandas_frame(make()))
        found = sf.screen(frame, Y, keep=2)
        assert_same_screen(found, expected, "2**" not in name)
        assert found.transform(frame).shape == (ROWS, 2)
        assert type(found.transform(frame)).__module__[:6] == type(frame).__module__[:6]


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_serves_in_every_role(name):
    make, clean = COLUMNS[name]
    column, outcome = make(), NOISE[:, 0] + AMOUNT / 9
    found, expected = (sf.screen(NOISE, one) for one in (column, clean))
    assert_allclose(found.statistic, expected.statistic)
    found, expected = (sf.screen(NOISE, Y, strata=one) for one in (column, clean))
    assert_same_screen(found, expected)
    if "2**" in name:  # a model's terms are floats
        return
    found, expected = (sf.scan(NOISE, outcome, covariates=one) for one in (column, clean))
    assert_allclose(found.tvalue, expected.tvalue, rtol=1e-6)
    found, expected = (sf.screen_and_fit(pandas_frame(one), Y, keep=2) for one in (column, clean))
    assert_allclose(found.log_pvalue, expected.log_pvalue, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("reader", ["as given", *READERS])
def test_large_ids_stay_apart(reader):
    read, ids = READERS.get(reader, lambda frame: frame), DAYS % 40
    frame = read(pd.DataFrame({"id": objects((2**62 + ids).tolist()).astype("Int64")}))
    codes, labels = read_vector(frame, "clusters").groups()
    assert_array_equal(labels[codes][~GAP], (2**62 + ids)[~GAP])
    found, expected = (
        sf.screen_and_fit(NOISE, AMOUNT, clusters=one) for one in (frame, gappy(ids))
    )
    assert_array_equal(found.fitting_rows, expected.fitting_rows)
    with pytest.raises(ValueError, match=r"past 2\*\*53, such as 461168.*Convert it to text"):
        sf.screen(frame, Y)


@pytest.mark.parametrize("method", ["kolmogorov", "correlation"])
@pytest.mark.parametrize("reader", ["as given", "Arrow", "Arrow types", "Enum"])
def test_ordered_categories_count_in_their_order(backend, method, reader):
    order = ["mid", "unused", "high", "low"]
    column = objects(WORDS).astype(pd.CategoricalDtype(order, ordered=True))
    frame = READERS.get(reader, lambda frame: frame)(pandas_frame(column))
    if reader == "Enum":
        pl = pytest.importorskip("polars")
        frame = READERS["Polars"](frame).cast({"x": pl.Enum(order), "again": pl.Enum(order)})
    clean = pandas_frame(gappy(column.cat.codes))
    found = sf.screen(frame, Y, method=method, device=backend.device)
    assert_same_screen(found, sf.screen(clean, Y, method=method))
    with pytest.raises(ValueError, match="'x' of X is text or categorical"):
        sf.screen(pandas_frame(column.cat.as_unordered()), Y, method=method)


def test_an_ordered_y_correlates_in_its_order():
    y = objects(WORDS).astype(pd.CategoricalDtype(["low", "mid", "high"], ordered=True))
    found, expected = (
        sf.screen(NOISE, one, method="correlation") for one in (y, gappy(y.cat.codes))
    )
    assert_same_screen(found, expected)


def test_each_column_may_have_its_own_categories(backend):
    X = np.random.default_rng(1).normal(size=(ROWS, 90))
    cut = {at: pd.qcut(gappy(x), 3 + at % 3) for at, x in enumerate(X.T)}
    frame = pd.DataFrame({at: one.as_unordered() if at % 4 else one for at, one in cut.items()})
    codes = np.column_stack([gappy(one.codes) for one in cut.values()])
    assert len(read_predictors(frame).parts) < 8
    assert_same_screen(sf.screen(frame, Y, device=backend.device), sf.screen(codes, Y), False)
    assert sf.count_tables(frame, Y).levels(77).tolist() == cut[77].categories.tolist()


def test_predictions_match_labels_that_other_columns_share():
    shifted = (np.roll(np.arange(50), at)[:3] for at in range(40))
    frame = pd.DataFrame(
        {at: pd.Categorical.from_codes(WHOLE, one) for at, one in enumerate(shifted)}
    )
    for at in range(1, 40):
        frame[at] = frame[at].sample(frac=1, random_state=at).array
    found = sf.screen_and_fit(frame, 9 * (WHOLE == 1) + NOISE[:, 0], keep=1)
    assert_allclose(found.predict(frame), 9 * (WHOLE == 1), atol=1)


def test_arrow_string_views():
    pa = pytest.importorskip("pyarrow")
    table = pa.table({name: pa.array(WORDS, pa.string_view()) for name in "ab"})
    assert_array_equal(sf.count_tables(table, Y)["b"], crosstab(WORDS, Y))


def test_polars_nan_null_and_empty_columns():
    pl = pytest.importorskip("polars")
    both = [
        None if at % 2 and gap else x
        for at, (x, gap) in enumerate(zip(gappy(AMOUNT), GAP, strict=True))
    ]
    empty = {
        str(kind): pl.Series([None] * ROWS, dtype=kind)
        for kind in (pl.Null, pl.String, pl.Int64, pl.Boolean, pl.Date)
    }
    frame = pl.DataFrame({"x": both, **empty})
    clean = np.column_stack([gappy(AMOUNT), np.full((ROWS, 5), np.nan)])
    for method in ("lr", "kolmogorov", "correlation"):
        assert_same_screen(sf.screen(frame, Y, method=method), sf.screen(clean, Y, method=method))


@pytest.mark.parametrize(
    "dtype", [float, object, "string", "Int64", "category", "M8[s]", "null[pyarrow]"]
)
def test_an_empty_column_is_untestable(dtype):
    pytest.importorskip("pyarrow")
    frame = pandas_frame(pd.Series([None] * ROWS, dtype=dtype))
    assert_array_equal(np.isnan(sf.screen(frame, Y).pvalue), [False, True, False, True])
    assert_array_equal(np.isnan(sf.scan(frame, AMOUNT).pvalue), [False, True, False, True])
    assert sf.count_tables(frame, Y)["x"].sum() == 0


@pytest.mark.parametrize("reader", READERS)
def test_nested_columns_are_named(reader):
    frame = READERS[reader](pandas_frame([[1, 2]] * ROWS))
    with pytest.raises(TypeError, match=r"Column 'x' of X (has the nested type|holds ndarray)"):
        sf.screen(frame, Y)


@pytest.mark.parametrize(
    "names",
    [["a", "b", "a"], [7, 0, 1], pd.MultiIndex.from_tuples([("p", 1), ("p", 2), ("q", 1)])],
    ids=["duplicate", "integer", "MultiIndex"],
)
def test_any_names(names):
    X = np.column_stack([AMOUNT, DAYS % 20, NOISE[:, 0]])
    frame = pd.DataFrame(X, columns=names)
    for categorical in (names[1], [names[1]]):
        found = sf.screen(frame, Y, keep=1, categorical=categorical)
        assert_same_screen(found, sf.screen(X, Y, keep=1, categorical=[1]))
    assert found.to_frame().feature.tolist() == list(names)
    assert_array_equal(found.transform(frame), X[:, :1])
    assert_array_equal(
        sf.count_tables(frame, Y, categorical=[names[1]]).table(names[1]), crosstab(X[:, 1], Y)
    )
    assert_allclose(sf.scan(frame, Y).tvalue, sf.scan(X, Y).tvalue)
    assert_allclose(sf.screen_and_fit(frame, Y).pvalue, sf.screen_and_fit(X, Y).pvalue)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_leftover_index_is_pointed_out(library):
    frame = pytest.importorskip(library).read_csv(io.StringIO(pandas_frame(AMOUNT).to_csv()))
    with pytest.warns(sf.ScreenfitWarning, match="looks like the row index.*index_col=0"):
        sf.screen(frame, Y)


TABLE = pd.DataFrame({"amount": gappy(AMOUNT), "word": WORDS, "whole": WHOLE})
FIELDS = [("amount", ">f8"), ("word", "U4"), ("whole", ">i2")]
TABLES = {
    "dict of lists": lambda: TABLE.to_dict("list"),
    "dict of series": lambda: TABLE.to_dict("series"),
    "records": lambda: TABLE.to_dict("records"),
    "rows": lambda: TABLE.to_numpy().tolist(),
    "structured": lambda: np.array(list(TABLE.itertuples(index=False, name=None)), FIELDS),
    "genfromtxt": lambda: np.genfromtxt(
        io.StringIO(TABLE.to_csv(index=False)), FIELDS, delimiter=",", names=True, usemask=True
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_that_are_not_frames(backend, name):
    table = TABLES[name]()
    found, expected = (
        sf.screen(table, Y, keep=2, device=backend.device),
        sf.screen(TABLE, Y, keep=2),
    )
    assert_same_screen(found, expected)
    kept = found.transform(table)
    assert_same_screen(sf.screen(kept, Y), sf.screen(expected.transform(TABLE), Y))
    assert name == "rows" or isinstance(kept, type(table))


def test_a_dict_is_checked_as_a_frame_is():
    with pytest.raises(ValueError, match=r"X \(dict\) cannot be read as a table"):
        sf.screen({"a": [1, 2], "b": [1]}, [0, 1])
    with pytest.raises(ValueError, match=r"indexes of X\['a'\] and X\['b'\] differ"):
        sf.screen({"a": TABLE.whole, "b": TABLE.whole[::-1]}, Y)
    with pytest.raises(ValueError, match="indexes of X and y differ"):
        sf.screen({"a": TABLE.whole}, pd.Series(Y)[::-1])


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_numpy_matrix():
    found = sf.screen(np.matrix(NOISE), np.matrix(Y).T, keep=2)
    assert_same_screen(found, sf.screen(NOISE, Y, keep=2))
    assert_array_equal(found.transform(np.matrix(NOISE)), NOISE[:, found.selected])


@pytest.mark.parametrize("dtype", ["U", "S", ">U23", "T", "O"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "labels",
    [
        ["A/A", "A/G", "G/G"],
        ["a long first name", "a long first nb", "a long firsu"],
        ["é", "éß", "ɐ𝒜ɐ"],
    ],
)
def test_text_arrays_in_blocks(monkeypatch, dtype, order, labels):
    monkeypatch.setattr(cells, "BLOCK_CELLS", 500)
    stored = [one.encode() for one in labels] if dtype == "S" else labels
    codes = np.sort(np.random.default_rng(0).integers(0, 3, (ROWS, 9)), axis=1)
    text = np.asarray(np.array(stored, dtype)[codes], order=order)
    assert_same_screen(sf.screen(text, Y), sf.screen(codes, Y), False)
    assert sf.count_tables(text, Y).levels(4).tolist() == labels


def scattered_frame(library, X):
    columns = {f"c{at}": x.copy() for at, x in enumerate(X.T)}
    columns |= {name: pd.array(columns[name], "Int16") for name in ("c0", "c1", "c4", "c5")}
    columns |= {"word": WORDS[np.arange(len(X)) % ROWS], "c30": columns["c30"] > 0}
    return READERS.get(library, lambda frame: frame)(pd.DataFrame(columns, copy=False))


@pytest.mark.parametrize("library", ["as given", "Polars", "Arrow"])
def test_a_frame_read_in_sections_gives_the_same(monkeypatch, library):
    X, y = mixed_columns()
    frame = scattered_frame(library, X)

    def results():
        screened = sf.screen(frame, y, prune=0.2, permutations=9)
        fitted = sf.screen_and_fit(frame, y == 2, keep=5, splits=3)
        return screened, fitted, sf.count_tables(frame, y).to_frame()

    expected = results()
    monkeypatch.setattr(Device, "work_bytes", lambda self: 60_000)
    assert any(part.is_stored for part in read_predictors(frame).parts)
    found = results()
    assert_same_screen(found[0], expected[0])
    assert_allclose(found[1].log_pvalue, expected[1].log_pvalue, rtol=1e-9)
    pd.testing.assert_frame_equal(found[2], expected[2])


def test_a_large_frame_is_not_copied(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 3, (2000, 2000)).astype(float), rng.normal(size=2000)
    frame = pd.DataFrame({at: x.copy() for at, x in enumerate(X.T)}, copy=False)
    monkeypatch.setattr(Device, "work_bytes", lambda self: 6 << 20)
    for function in (sf.screen, sf.scan):
        expected = function(X, y)
        function(frame, y)
        tracemalloc.start()
        found = function(frame, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert_allclose(found.log_pvalue, expected.log_pvalue, atol=1e-9)
        assert peak < X.nbytes / 2
