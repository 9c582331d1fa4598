"""Results as users see them: printed, as HTML, as frames and out of a pickle."""

import pickle
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import screenfit as sf

ODD = ["<script>alert(1)</script>", "$x^$", "a & b", 1234.5678, 1234.5679]
CALLS = {
    "screen": sf.screen,
    "top": lambda X, y: sf.screen(X, y, top=5, keep=5),
    "scan": sf.scan,
    "scan_hits": lambda X, y: sf.scan_hits(X, y, top=5),
    "ols": sf.ols,
    "screen_and_fit": sf.screen_and_fit,
    "count_tables": lambda X, y: sf.count_tables(X * 0, y > 2),
}


def study(names):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(0, 2, (200, len(names))), columns=names)
    return X, X.to_numpy().sum(axis=1) + rng.normal(size=200)


@pytest.mark.parametrize("call", CALLS)
def test_names_are_shown_whole_and_as_text(call):
    result, parser, texts = CALLS[call](*study(ODD)), HTMLParser(), []
    parser.handle_data = texts.append
    parser.feed(result._repr_html_())
    for name in map(str, ODD):
        assert name in texts
        assert name in repr(result)


@pytest.mark.parametrize("call", CALLS)
def test_a_frame_can_be_changed_and_the_result_cannot(call):
    result = CALLS[call](*study(list("abcde")))
    for one in (result, pickle.loads(pickle.dumps(result))):
        frame, expected = one.to_frame(), result.to_frame().copy()
        frame.iloc[0] = frame.iloc[1]
        pd.testing.assert_frame_equal(one.to_frame(), expected)
        arrays = [array for array in vars(one).values() if isinstance(array, np.ndarray)]
        assert not any(array.flags.writeable for array in arrays)


def test_long_names_that_differ_at_one_end_stay_apart_and_wide_ones_line_up():
    long = "how satisfied were you with the " * 10_000
    names = [long + "food", long + "staff", "基因表达", "line\nbreak"]
    lines = repr(sf.screen(*study(names))).splitlines()[4:-1]
    assert len(lines) == 5
    assert all(f"the {end} " in "".join(lines) for end in ("food", "staff"))
    widths = {
        len(line) + 4 * ("基" in line) for line in (one[: one.index(" 200 ")] for one in lines[1:])
    }
    assert len(widths) == 1
    assert max(widths) < 100


@pytest.mark.parametrize("unit", ["ns", "us"])
def test_dates_stay_dates(unit):
    days = pd.to_datetime(["2020-01-01", "2021-06-30"]).as_unit(unit)
    X = pd.DataFrame({"day": days.repeat(20)})
    tables = sf.count_tables(X, X.day, categorical=True, categorical_y=True)
    assert list(tables.levels("day")) == list(days)
    assert repr(tables).count("2021-06-30") == 2
    assert sf.screen(X, X.day, categorical_y=True).enriched[0] == days[1]


@pytest.mark.parametrize("count", [1, 999, 1000, 1001, 12_345])
def test_default_names_count_up(count):
    result = sf.screen(np.eye(4, count), [0, 0, 1, 1])
    assert result.names.tolist() == [f"x{at}" for at in range(count)]


def test_float32_levels_print_as_they_were_written():
    tables = sf.count_tables(np.float32([0.1, 0.1, 0.3, 0.3]), [0, 0, 1, 1], categorical=True)
    assert [line.split()[1] for line in repr(tables).splitlines()[4:6]] == ["0.1", "0.3"]
    np.testing.assert_array_equal(tables["x0"], [[2, 0], [0, 2]])


def test_a_selected_position_finds_its_table(backend):
    X, y = backend([[0, 0], [1, 0], [0, 1], [1, 1]]), [0, 0, 1, 1]
    table = sf.count_tables(X, y)[sf.screen(X, y).selected[0]]
    np.testing.assert_array_equal(backend.host(table), [[2, 0], [0, 2]])


def test_tables_are_found_by_name_or_position():
    X, y = study(["a", "b", "a", ("c", 1)])
    tables = sf.count_tables(X, y > 2)
    for key, at in [("b", 1), (("c", 1), 3), (2, 2), (-1, 3)]:
        np.testing.assert_array_equal(tables[key], pd.crosstab(X.iloc[:, at], y > 2))
    with pytest.raises(ValueError, match="Several columns are named 'a'"):
        tables["a"]
    with pytest.raises(ValueError, match="'z', which X does not have"):
        tables["z"]
