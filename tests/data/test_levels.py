"""How columns and y become levels and classes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import screenfit as sf
from screenfit._backend import dispatch
from screenfit._data.levels import count_up_to
from tests.reference import assert_same_screen, crosstab, g_and_df, mixed_columns


def level_sizes(backend, x, **options):
    """The rows in each level, which must not depend on whether x is sparse."""
    x, y = np.asarray(x, float)[:, None], np.arange(len(x)) % 2
    sizes = backend.host(sf.count_tables(backend(x), y, **options)[0]).sum(axis=1)
    stored = sf.count_tables(sparse.csc_array(x), y, device=backend.device, **options)
    assert_array_equal(stored[0].sum(axis=1), sizes)
    return sizes.tolist()


@pytest.mark.parametrize(("rows", "bins"), [(40, 4), (203, 4), (1001, 7), (900, 50)])
def test_cuts_match_pandas_without_ties(backend, kernels, rows, bins):
    x, y = np.random.default_rng(rows).normal(size=rows), np.arange(rows) % 3
    expected = crosstab(pd.qcut(x, bins, labels=False), y)
    assert_array_equal(backend.host(sf.count_tables(backend(x), y, bins=bins)[0]), expected)


@pytest.mark.parametrize(
    ("x", "sizes"),
    [
        (np.arange(100) % 10, [10] * 10),
        (np.arange(110) % 11, [30, 30, 30, 20]),
        (np.arange(100) % 10 + 0.5, [30, 20, 30, 20]),
        ([0] * 950 + list(np.arange(50) + 0.5), [950, 17, 16, 17]),
        ([0] * 950 + list(np.arange(19) + 0.5), [950, 19]),
        ([0] * 950 + list(np.arange(-12, 12) + 0.5), [12, 950, 12]),
        ([0.1] * 5 + [0.2] * 40 + [0.3] * 55, [5, 40, 55]),
        (np.arange(12) + 0.5, [6, 6]),
        ([-np.inf, *np.arange(38) + 0.5, np.inf, np.nan], [10] * 4),
    ],
)
def test_reading_rule(backend, kernels, x, sizes):
    assert level_sizes(backend, x) == sizes


def test_categorical_overrides_the_rule(backend):
    assert level_sizes(backend, np.arange(100) % 50 + 0.5, categorical=True) == [2] * 50
    assert level_sizes(backend, np.arange(100) % 20, categorical=[0]) == [5] * 20
    assert level_sizes(backend, np.arange(80) % 8, categorical=False) == [20] * 4
    frame = pd.DataFrame({"zip": np.arange(100) % 20, "age": np.arange(100) % 20})
    assert_array_equal(sf.screen(frame, np.arange(100) % 3, categorical="zip").n_levels, [20, 4])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 10**6), st.integers(2, 8))
def test_cuts_keep_their_promises(backend, seed, bins):
    rng = np.random.default_rng(seed)
    counts = np.ceil(rng.pareto(0.8, rng.integers(2, 60)).clip(max=300)).astype(int)
    sizes = level_sizes(backend, np.repeat(np.arange(len(counts)) / 2 - 3.5, counts), bins=bins)
    edges, runs = {0, *np.cumsum(sizes)}, np.cumsum([0, *counts])
    assert edges <= set(runs)  # equal values stay together
    heavy = np.flatnonzero(counts * bins >= counts.sum())
    assert {*runs[heavy], *runs[heavy + 1]} <= edges
    assert len(sizes) <= bins + len(heavy) + 1


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_signal_among_zeros_is_found(backend, container):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 2000)
    X = (rng.random((2000, 30)) < 0.05) * rng.normal(5, 1, (2000, 30))
    X[:, 7] += (X[:, 7] != 0) * 2 * y
    result = sf.screen(container(X), y, keep="fwer", device=backend.device)
    assert result.selected.tolist() == [7]


@pytest.mark.parametrize("rows", [60, 500, 20000])
@pytest.mark.parametrize("span", [(18, 91), (1950, 2025), (30, 400)])
def test_ages_years_and_areas_are_cut(backend, rows, span):
    x = np.random.default_rng(0).integers(*span, rows)
    result = sf.screen(backend(x), backend(x))
    assert backend.host(result.binned).all()
    assert_array_equal(backend.host(result.df), 9)
    assert "y was cut into 4 intervals; 1 column cut" in repr(result)


@pytest.mark.parametrize("labels", [np.arange(20), np.delete(np.arange(20), 7), np.arange(1, 41.0)])
def test_labels_are_classes(backend, labels):
    y, x = np.tile(labels, 10), np.arange(10 * len(labels)) // 7 % 2
    assert_array_equal(backend.host(sf.screen(backend(x), backend(y)).df), len(labels) - 1)
    assert_array_equal(backend.host(sf.screen(backend(x), y, categorical_y=False).df), 3)


def test_missing_values_in_every_spelling(backend, kernels):
    X, y = mixed_columns()
    X = X[:, :31]
    gap, expected = np.isnan(X), sf.screen(X, y)
    coded = np.where(gap, -127, X).astype(np.int8)
    half_coded = np.where(gap & (np.arange(len(y)) % 2 == 0)[:, None], -127, X)
    assert_allclose(expected.statistic, [g_and_df(x, y)[0] for x in X.T])
    for missing in ("omit", "level"):
        expected = sf.screen(X if missing == "omit" else np.where(gap, -1, X), y)
        for given_X, missing_value in [
            (backend(X), None),
            (backend(coded), -127),
            (backend(half_coded), -127),
            (sparse.csr_array(coded), -127),
            (np.ma.MaskedArray(coded, gap), None),
            (np.where(gap, None, X), None),
            (pd.DataFrame(X).astype("Int8"), None),
            (np.where(gap, "?", coded.astype(str)), "?"),
        ]:
            options = {"missing": missing, "missing_value": missing_value, "device": backend.device}
            assert_same_screen(sf.screen(given_X, y, **options), expected)


@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("method", ["lr", "kolmogorov"])
def test_rows_without_y_are_as_if_absent(backend, kernels, container, method):
    X, y = mixed_columns()
    X[::5, :5] = 17.5
    kept = np.arange(len(y)) % 5 > 0
    found = sf.screen(container(X), np.where(kept, y, np.nan), method=method, device=backend.device)
    assert_same_screen(found, sf.screen(X[kept], y[kept], method=method))
    assert "60 rows left out" in repr(found)


@pytest.mark.parametrize("missing", ["omit", "level"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array])
def test_many_levels_and_classes_match_scipy(backend, container, missing):
    rng = np.random.default_rng(0)
    X, y = rng.integers(-2, [0, 18, 300, 50], (900, 4)) / 2, rng.integers(0, 70, 900)
    X[::9, 1:3] = np.nan
    options = {"categorical": True, "missing": missing, "device": backend.device}
    seen = X if missing == "omit" else np.nan_to_num(X, nan=-9)
    for method, statistic in [("lr", "log-likelihood"), ("chi2", "pearson")]:
        result = sf.screen(container(X), y, method=method, **options)
        expected = np.array([g_and_df(x, y, statistic) for x in seen.T]).T
        assert_allclose([result.statistic, result.df], expected, rtol=1e-9)
    tables = sf.count_tables(container(X), y, **options)
    for j, x in enumerate(seen.T):
        assert_array_equal(tables[j], crosstab(x, y))
        values = np.where(x == -9, x[x > -9].min() - 1, x)  # missing is one below the rest
        assert result.enriched[j] == pd.Series(values).groupby(y).mean().idxmax()


def test_count_tables_carry_the_users_labels():
    frame = pd.DataFrame(
        {
            "base": list("TGAT") * 10,
            "flag": [True, False] * 20,
            "size": pd.Categorical(
                ["small", "large", None, "large"] * 10, ["small", "mid", "large"]
            ),
            "age": np.arange(40) + 20,
            "seen": pd.date_range("2020-01-01", periods=40).as_unit("s"),
        }
    )
    y = ["no"] * 10 + ["yes"] * 30
    tables = sf.count_tables(frame, y, missing="level", bins=2)
    assert tables.classes.tolist() == ["no", "yes"]
    assert tables.table("base").to_dict() == pd.crosstab(frame.base, np.array(y)).to_dict()
    assert tables.levels("flag").tolist() == [False, True]
    assert tables.levels("size").tolist() == [None, "small", "large"]
    assert tables.levels(3).tolist() == ["[20, 39]", "[40, 59]"]
    assert tables.levels("seen")[0] == "[2020-01-01T00:00:00, 2020-01-20T00:00:00]"
    assert tables.to_frame().groupby("feature")["count"].sum().eq(40).all()
    assert [table.shape for table in tables] == [(3, 2), (2, 2), (3, 2), (2, 2), (2, 2)]
    assert "2 columns cut" in repr(tables)


def word_like_columns(seed):
    """Sparse columns of many lengths, with ties, negative, whole, infinite and missing values."""
    rng = np.random.default_rng(seed)
    rows, width = 240, 360
    kind = rng.integers(0, 6, width)
    draws = [
        rng.random((rows, width)),
        rng.geometric(0.6, (rows, width)),
        rng.normal(size=(rows, width)).round(1),
        rng.integers(-3, 14, (rows, width)),
        rng.choice([0.5, 2, np.inf], (rows, width)),
        rng.choice([1, 3, np.nan], (rows, width)),
    ]
    stored = rng.random((rows, width)) < rng.choice([0, 0.01, 0.02, 0.1, 0.5, 1], width)
    y = rng.integers(0, 12, rows).astype(float)
    y[rng.random(rows) < 0.05 * (seed % 2)] = np.nan
    return np.where(stored, np.choose(kind, draws), 0), y


@pytest.mark.parametrize("seed", [0, 1])
def test_sparse_columns_read_as_dense_ones_in_any_grouping(backend, kernels, monkeypatch, seed):
    X, y = word_like_columns(seed)
    with monkeypatch.context() as plain:
        plain.setattr(dispatch, "FORCED", False)
        expected = sf.screen(X, y, calibrate=False)
        cells = sf.count_tables(X, y).to_frame()
    monkeypatch.setattr("screenfit._screen.tabulate.PADDING_CELLS", 3000)
    with_zeros = sparse.csc_array(np.where(X == 0, -99 * (np.arange(360) % 3 == 0), X))
    with_zeros.data[with_zeros.data == -99] = 0
    for matrix in (sparse.csr_array(X), with_zeros, X):
        assert_same_screen(sf.screen(matrix, y, calibrate=False, device=backend.device), expected)
        found = sf.count_tables(matrix, y, device=backend.device).to_frame()
        pd.testing.assert_frame_equal(found, cells)


@pytest.mark.parametrize("targets", [5, 400])
@pytest.mark.parametrize("inclusive", [False, True])
def test_searches_in_sorted_columns_equal_numpys(backend, kernels, targets, inclusive):
    rng = np.random.default_rng(targets)
    columns = [
        rng.integers(0, 40, 90) * 1.0,
        rng.lognormal(0, 9, 70),
        np.array([-np.inf, 0, 1, np.inf]),
        np.array([0, 5e-324]),
        np.full(3, 2.5),
        np.zeros(0),
        np.array([-1e308, 1e308]),
    ]
    columns, size = [*map(np.sort, columns)], np.array([*map(len, columns)])
    values = np.concatenate(columns)
    wanted = rng.choice(np.r_[values, values + 0.5], (targets, len(columns)))
    arrays = map(backend, (values, size.cumsum() - size, size, wanted))
    with backend.device.activate():
        found = backend.host(count_up_to(*arrays, inclusive))
    for column, some, counts in zip(columns, wanted.T, found.T, strict=True):
        assert_array_equal(counts, column.searchsorted(some, "right" if inclusive else "left"))
