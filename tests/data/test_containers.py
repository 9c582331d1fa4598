"""The same values give the same screen however they are held, and are never changed."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import screenfit as sf
from screenfit._backend.devices import to_host
from screenfit._data import Classes
from screenfit._data.layouts.dense import count_values
from tests.reference import assert_same_screen, crosstab, mixed_columns


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def polars_frame(X):
    return pytest.importorskip("polars").from_numpy(X)


def arrow_table(X):
    return pytest.importorskip("pyarrow").table({str(j): x for j, x in enumerate(X.T)})


ANY_NUMBERS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "big-endian": lambda X: X.astype(">f8"),
    "lists": np.ndarray.tolist,
    "pandas": pd.DataFrame,
    "nullable": lambda X: pd.DataFrame(X).convert_dtypes(),
    "arrow-backed": lambda X: pd.DataFrame(X).convert_dtypes(dtype_backend="pyarrow"),
    "pandas sparse": lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
    "polars": polars_frame,
    "arrow": arrow_table,
    "csr": sparse.csr_matrix,
    "csc": sparse.csc_array,
    "coo": sparse.coo_array,
    "lil": sparse.lil_array,
}


@pytest.mark.parametrize("container", ANY_NUMBERS)
def test_containers_agree(backend, kernels, container):
    X, y = mixed_columns()
    found = sf.screen(ANY_NUMBERS[container](X), y, device=backend.device)
    assert_same_screen(found, sf.screen(X, y, device="cpu"))


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i8", "f2", "f4", "U1", "O"])
@pytest.mark.parametrize("order", "CF")
def test_dtypes_agree(backend, dtype, order):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 2, (700, 41)), rng.integers(0, 3, 700)
    given = X.astype(dtype, order=order)
    found = sf.screen(
        given if dtype in ("f2", "U1", "O") else backend(given), y, device=backend.device
    )
    assert_same_screen(found, sf.screen(X.astype(float), y))


@pytest.mark.parametrize("dtype", ["i1", "i8", "f4"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("rows", "width", "classes"), [(1300, 2309, 2), (9001, 5, 3), (800, 64, 40)]
)
def test_counts_match_a_loop(backend, kernels, dtype, order, rows, width, classes):
    rng = np.random.default_rng(rows)
    values = np.array([-3, 0, 1, np.nan if dtype == "f4" else 100], dtype)
    slots = rng.choice(5, (rows, width + 3), p=[0.05, 0.8, 0.05, 0.05, 0.05])
    X = backend(np.asarray(np.append(values, 7).astype(dtype)[slots], order=order))[:, 3:]
    y = rng.integers(-1, classes, rows)
    with backend.device.activate():
        found = count_values(X, values, Classes(y, classes, backend.device))
    expected = [
        [np.sum(slots[y == k, 3:] == at, axis=0) for k in range(classes)] for at in range(4)
    ]
    assert_array_equal(backend.host(found), expected)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_untidy_sparse_input_reads_as_its_dense_form(backend, kernels, layout):
    rng = np.random.default_rng(0)
    indices, values = rng.integers(0, 60, 1800), rng.integers(-1, 2, 1800).astype(float)
    kind = sparse.csc_matrix if layout == "csc" else sparse.csr_matrix
    X = kind((values, indices, np.arange(0, 1801, 30)), shape=(60, 60))
    X = X.tocoo() if layout == "coo" else X
    y, given = rng.integers(0, 2, 60), backend.sparse(X)
    before = to_host(given.data).copy()
    assert_same_screen(sf.screen(given, y, device=backend.device), sf.screen(X.toarray(), y))
    assert_array_equal(to_host(given.data), before)


def test_sparse_input_with_nothing_stored(backend):
    result = sf.screen(sparse.csr_array((30, 4)), np.arange(30) % 2, device=backend.device)
    assert np.isnan(result.pvalue).all()
    assert len(result.selected) == 0


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("method", ["lr", "chi2", "kolmogorov"])
def test_chunking_changes_nothing(backend, limit_work_space, monkeypatch, container, method):
    X, y = mixed_columns()
    expected = sf.screen(X, y, method=method, device="cpu")
    limit_work_space(20_000)
    monkeypatch.setattr("screenfit._data.layouts.dense.EXACT_ROWS", 70)
    assert_same_screen(sf.screen(container(X), y, method=method, device=backend.device), expected)


def test_a_value_that_the_sample_misses_is_counted(backend, kernels):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 2, (600, 700), dtype=np.int8), rng.integers(0, 2, 600)
    X[599, 698], X[1, 3] = 2, -1
    for given in (backend(X), sparse.csr_array(X)):
        tables = sf.count_tables(given, y, device=backend.device)
        for j in (2, 3, 698):
            assert_array_equal(to_host(tables[j]), crosstab(X[:, j], y))


def test_a_cell_count_past_float32(backend, kernels):
    x = np.zeros(2**24 + 7, np.int8)
    x[:3] = 1
    y = Classes(x, 2, backend.device)
    with backend.device.activate():
        found = count_values(backend(x[:, None]), np.array([0], np.int8), y)
    assert_array_equal(backend.host(found).ravel(), [2**24 + 4, 0])


def test_memory_follows_the_cells_that_occur():
    rng = np.random.default_rng(0)
    rows = 50_000
    binary = sparse.random_array((rows, 10_000), density=2e-4, rng=rng, dtype=bool)
    X = sparse.hstack([binary, sparse.csc_array(np.arange(rows)[:, None])], format="csc")
    y = rng.permutation(rows) % 5000
    tracemalloc.start()
    result = sf.screen(X, y, categorical=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.df[-1] == (rows - 1) * 4999
    assert result.pvalue[-1] > 0.05
    assert peak < 256 << 20


@pytest.mark.parametrize(
    "form",
    [
        lambda y: y[:, None],
        list,
        lambda y: y == 1,
        lambda y: np.array(["a", "b"])[y],
        pd.Series,
        pd.Categorical,
    ],
)
def test_forms_of_y(backend, form):
    X, y = mixed_columns()
    found = sf.screen(backend(X), form(y % 2))
    assert_array_equal(backend.host(found.ranking), sf.screen(X, y % 2).ranking)


def test_transform_keeps_the_container(backend):
    X, y = mixed_columns()
    frame = pd.DataFrame(X).add_prefix("c")
    result = sf.screen(frame, y, keep=5)
    expected = X[:, result.selected]
    assert_array_equal(backend.host(result.transform(backend(X))), expected)
    for layout in (sparse.coo_array, sparse.dok_array):
        assert_array_equal(result.transform(layout(X)).toarray(), expected)
    shuffled = result.transform(frame.iloc[:, ::-1])
    assert list(shuffled) == list(result.names[result.selected])
    assert_array_equal(shuffled, expected)
    with pytest.raises(ValueError, match=r"shape \(300, 3\), but the screen was of 44"):
        result.transform(X[:, :3])
    with pytest.raises(ValueError, match="'c30'"):
        result.transform(frame.drop(columns="c30"))


def test_polars_text_and_nulls_read_as_pandas_does():
    pl = pytest.importorskip("polars")
    rng = np.random.default_rng(0)
    text = rng.choice(np.array(["low", "high", "mid", None]), 200).tolist()
    flags = rng.choice(np.array([True, False, None]), 200).tolist()
    order, y = ["low", "mid", "high"], rng.integers(0, 3, 200)
    theirs = pl.DataFrame(
        {"text": text, "flag": flags, "enum": pl.Series(text, dtype=pl.Enum(order))}
    )
    ours = pd.DataFrame({"text": text, "flag": flags, "enum": pd.Categorical(text, order, True)})
    result = sf.screen(theirs, pl.Series(y))
    assert_same_screen(result, sf.screen(ours, y))
    assert sf.count_tables(theirs, y).levels("enum").tolist() == order
    assert result.transform(theirs).columns == list(result.names[result.selected])
