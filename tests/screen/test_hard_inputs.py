"""Inputs that trip screening up, each through every method and through `count_tables`."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import screenfit as sf
from screenfit._backend.devices import to_host
from tests import datasets
from tests.reference import assert_same_screen, crosstab, from_table

TABLE_METHODS = ["lr", "chi2", "ig"]
METHODS = [*TABLE_METHODS, "kolmogorov", "correlation"]
every_way = pytest.mark.parametrize("way", [*METHODS, "count_tables"])


def call(way, X, y, **options):
    if way == "count_tables":
        return sf.count_tables(X, y, **options)
    return sf.screen(X, y, method=way, **options)


def plain_score(method, x, y):
    """For a y of two classes."""
    x, y = np.asarray(x, float), np.asarray(y)
    if method == "kolmogorov":
        return stats.ks_2samp(x[y == y.min()], x[y == y.max()], method="asymp").statistic
    if method == "correlation":
        return abs(np.corrcoef(x, y)[0, 1])
    table = crosstab(x, y)
    power = "pearson" if method == "chi2" else "log-likelihood"
    share = stats.chi2_contingency(table, correction=False, lambda_=power).statistic / len(x)
    return share / (2 * np.log(len(table))) if method == "ig" else share


def assert_plain(way, found, x, y, column=0):
    if way == "count_tables":
        assert_array_equal(to_host(found[column]), crosstab(x, y))
    else:
        assert_allclose(to_host(found.score)[column], plain_score(way, x, y), 1e-8, 1e-12)


def assert_same(way, found, expected):
    if way != "count_tables":
        return assert_same_screen(found, expected)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert_array_equal(to_host(ours), to_host(theirs))
    return None


def binary(rows=200, width=12):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, rows)
    return (rng.random((rows, width)) < 0.3 + np.outer(y, np.linspace(0, 0.4, width))) * 1.0, y


@every_way
@pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy")
@pytest.mark.parametrize("table", [[[2, 0], [0, 2]], [[50000, 0], [0, 50000]], [[999, 1], [2, 0]]])
def test_zeros_count_and_nothing_overflows_or_is_corrected(backend, way, table):
    x, y = from_table(table)
    assert_plain(way, call(way, backend(x.astype(np.int8)), y), x, y)


@pytest.mark.parametrize("method", TABLE_METHODS)
def test_a_perfect_table_has_a_finite_log_pvalue(backend, method):
    found = call(method, *map(backend, from_table([[50000, 0], [0, 50000]])))
    assert -1e5 < backend.host(found.log_pvalue)[0] < -4e4


@every_way
@pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy")
@pytest.mark.parametrize("x", [[-1, 0, 0, 1], [-700, 3, 3, 706], list("1223")])
@pytest.mark.parametrize("y", [[5, -1, -1, 5], list("nyyn")])
def test_labels_do_not_matter(backend, way, x, y):
    found = call(way, x, y, device=backend.device)
    assert_plain(way, found, [0, 1, 1, 2], np.unique(y, return_inverse=True)[1])


def test_count_tables_of_constant_and_missing_columns(backend):
    X, y = binary()
    found = sf.count_tables(backend(np.column_stack([np.ones(200), np.full(200, np.nan), X])), y)
    assert_array_equal(backend.host(found[0]), [np.bincount(y)])
    assert found[1].shape == (0, 2)
    assert_plain("count_tables", found, X[:, 0], y, 2)


@pytest.mark.parametrize("method", METHODS)
def test_the_stronger_of_two_underflowing_features_ranks_first(backend, method):
    y = np.arange(20000) % 2
    X = np.column_stack([y, y])
    X[:500, 0], X[:100, 1] = 0, 0
    for rank_by in ["score"] if method == "kolmogorov" else ["score", "tail"]:
        found = call(method, backend(X), y, rank_by=rank_by)
        assert_array_equal(backend.host(found.ranking), [1, 0])
        assert method == "kolmogorov" or not backend.host(found.pvalue).any()


@every_way
def test_ids_and_thin_noise_beside_a_true_feature(backend, way):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 5000)
    X = pd.DataFrame({"true": rng.random(5000) < 0.46 + 0.08 * y})
    X["id"] = [f"id{at}" for at in range(5000)]
    X["noise"] = pd.Categorical(rng.permutation(5000) // 5)
    if way in ("kolmogorov", "correlation"):
        with pytest.raises(ValueError, match="Column 'id' of X is text"):
            call(way, X, y, device=backend.device)
    elif way == "count_tables":
        assert [len(table) for table in call(way, X, y, device=backend.device)] == [2, 5000, 1000]
    else:
        # By definition IG-SIS ranks by its score, which favours many levels.
        found = call(way, X, y, device=backend.device, rank_by="tail" if way == "ig" else None)
        assert found.ranking[0] == 0
        assert found.pvalue[0] < 1e-4 < 0.05 < found.pvalue[1:].min()


@every_way
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_signal_among_zeros_is_found(backend, way, container):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 8000)
    X = (rng.random((8000, 8)) < 0.05) * rng.normal(5, 1, (8000, 8))
    X[:, 7] += (X[:, 7] != 0) * 8 * y
    found = call(way, container(X), y, device=backend.device)
    if way == "count_tables":
        assert found[7][0].sum() == np.sum(X[:, 7] == 0)
        assert found[7][1, 1] == found[7][-1, 0] == 0
    else:
        assert found.ranking[0] == 7


@pytest.mark.parametrize("method", ["chi2", "ig", "kolmogorov"])
def test_tfidf_selects_nearly_the_words_that_presence_does(data_folder, method):
    from sklearn.feature_extraction.text import TfidfVectorizer

    X, y, _ = datasets.words(data_folder)
    tfidf = TfidfVectorizer().fit_transform(datasets.sentences(data_folder)[0])
    assert len(np.intersect1d(*(call(method, one, y).selected for one in (X, tfidf)))) >= 130


@every_way
@pytest.mark.parametrize(("rows", "span"), [(60, (18, 91)), (20000, (18, 91)), (500, (1950, 2025))])
def test_ages_and_years_are_measurements(backend, way, rows, span):
    x = np.random.default_rng(0).integers(*span, rows)
    found = call(way, backend(x), backend(x))
    if way == "count_tables":
        assert found[0].shape == (4, 4)
    elif way in TABLE_METHODS:
        assert_array_equal(backend.host(found.df), 9)
    else:
        assert_allclose(backend.host(found.score), 1)
        assert ("cut into 4" if way == "kolmogorov" else "read as numbers") in repr(found)


@pytest.mark.parametrize("way", [*TABLE_METHODS, "kolmogorov", "count_tables"])
@pytest.mark.parametrize("labels", [np.arange(20), np.delete(np.arange(20), 7)])
def test_labels_are_classes(backend, way, labels):
    y = np.tile(labels, 10)
    x = backend(np.arange(len(y)) // 7 % 2)
    assert_same(way, call(way, x, y), call(way, x, pd.Categorical(y)))


def test_rare_noise_gives_information_gain_no_bonferroni_hit():
    rng = np.random.default_rng(0)
    columns = np.repeat(np.arange(100_000), rng.integers(1, 21, 100_000))
    rows = rng.integers(0, 5000, len(columns))
    X = sparse.csc_array((np.ones(len(rows), bool), (rows, columns)), shape=(5000, 100_000))
    found = call("ig", X, np.arange(5000) < 100)
    assert np.nanmin(found.pvalue) < 0.05 < np.nanmin(found.adjusted("bonferroni"))


def untidy(X):
    """CSR with every entry stored as two halves, zeros too, and the columns falling."""
    rows, width = X.shape
    halves = np.repeat(X[:, ::-1] / 2, 2, axis=1).ravel()
    indices = np.tile(np.repeat(np.arange(width)[::-1], 2), rows)
    return sparse.csr_array((halves, indices, 2 * width * np.arange(rows + 1)), shape=X.shape)


CONTAINERS = {
    "int8": lambda X: X.astype(np.int8),
    "bool": lambda X: X.astype(bool),
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
    "read-only": lambda X: np.broadcast_to(X, X.shape),
    "float16": lambda X: X.astype(np.float16),
    "big-endian": lambda X: X.astype(">i4"),
    "masked": lambda X: np.ma.MaskedArray(X.astype(int)),
    "pandas": pd.DataFrame,
    "polars": lambda X: pytest.importorskip("polars").from_numpy(X),
    "csr": sparse.csr_array,
    "csc": sparse.csc_matrix,
    "coo": sparse.coo_array,
}


@every_way
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_agree(backend, way, container):
    X, y = binary()
    assert_same(way, call(way, CONTAINERS[container](X), y, device=backend.device), call(way, X, y))


@every_way
def test_untidy_sparse_input_is_read_right_and_left_alone(backend, way):
    X, y = binary()
    given = untidy(X)
    assert_same(way, call(way, given, y, device=backend.device), call(way, X, y))
    for name in ("data", "indices", "indptr"):
        assert_array_equal(getattr(given, name), getattr(untidy(X), name))


@pytest.mark.parametrize("way", ["chi2", "ig", "kolmogorov", "count_tables"])
def test_memory_follows_the_cells_that_occur(way):
    rng, rows = np.random.default_rng(0), 50_000
    rare = sparse.random_array((rows, 10_000), density=2e-4, rng=rng, dtype=bool)
    X = sparse.hstack([rare, sparse.csc_array(np.arange(rows)[:, None])], format="csc")
    options = {} if way == "kolmogorov" else {"categorical": True}
    if way in ("kolmogorov", "count_tables"):  # which take time for each class of each column
        X = X[:, -100:]
    tracemalloc.start()
    found = call(way, X, rng.permutation(rows) % 5000, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(found.levels(-1)) if way == "count_tables" else found.n_levels[-1]) == rows
    assert peak < 256 << 20


@every_way
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_many_blocks_are_exact(backend, limit_work_space, way, container):
    X, y = binary(900, 30)
    limit_work_space(20_000)
    assert_plain(way, call(way, container(X), y, device=backend.device), X[:, -1], y, 29)


def test_a_cell_count_past_float32():
    x, y = np.zeros((2, 2**24 + 8), np.int8)
    x[:3], y[:5] = 1, 1
    assert_array_equal(sf.count_tables(x, y)[0], [[2**24 + 3, 2], [0, 3]])


@pytest.mark.parametrize("method", METHODS)
def test_an_untestable_feature_does_not_count_in_a_correction(backend, method):
    X, y = binary()
    X = np.column_stack([X[:, -1], np.ones(200), X[:, 1]])
    found = call(method, backend(X), y, permutations=99 * (method == "kolmogorov"))
    low, _, high = backend.host(found.perm_pvalue if method == "kolmogorov" else found.pvalue)
    assert 2 * low < high
    assert_allclose(backend.host(found.adjusted("bh")), [2 * low, np.nan, high])


@every_way
@pytest.mark.parametrize(
    "form", [lambda y: y[:, None], list, lambda y: np.array(["a", "b"])[y], lambda y: y == 1]
)
def test_forms_of_y(backend, way, form):
    X, y = binary()
    assert_plain(way, call(way, backend(X), form(y)), X[:, 5], y, 5)


@every_way
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: (pd.DataFrame(X), pd.Series(y)[::-1]), r"indexes of X and y differ \(the"),
        (lambda X, y: (pd.DataFrame(X), pd.Series(y, range(1, 201))), "y has the labels 200"),
        (lambda X, y: (X, y * 0), "y (has only the value 0|is constant)"),
        (lambda X, y: (X[:0], y[:0]), "X has 0 rows"),
        (lambda X, y: (X, y[1:]), "X has 200 rows but y has 199"),
        (lambda X, y: (X + 1j, y), "X has dtype complex128.*real part"),
        (lambda X, y: (X, y + 1j), "y has dtype complex128.*real part"),
    ],
)
def test_bad_input_is_named(way, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(way, *change(*binary()))


@every_way
def test_names_stay_text(way):
    X, y = binary(width=2)
    html = call(way, pd.DataFrame(X, columns=["<script>", "$x^$"]), y)._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html
