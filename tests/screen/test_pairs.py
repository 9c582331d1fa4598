import itertools
import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.stats.multitest import multipletests

import screenfit as sf
from benchmarks import pair_error_rates as rates
from screenfit._backend import to_host
from screenfit._blocks import Scheduler
from screenfit._screen.pairs import search

from ..stores import Chunked

TESTS = ["interaction", "joint"]


def study(seed=0, rows=150, width=9, classes=2):
    """Whole numbers with 2 to 4 levels, some rare, linked or missing, and an interaction."""
    rng = np.random.default_rng(seed)
    X = rng.binomial(rng.integers(1, 4, width), rng.uniform(0.05, 0.5, width), (rows, width)) * 1.0
    X[:, 1] = np.where(rng.random(rows) < 0.9, X[:, 0], X[:, 1])
    y = np.where(rng.random(rows) < 0.5, X[:, 2] + X[:, 3], rng.integers(0, classes, rows))
    X[:, ::3][rng.random(X[:, ::3].shape) < 0.1] = np.nan
    return X, y % classes


def poisson_fit(a, b, y, test):
    """G, X2 and df of a Poisson log-linear model, on the combinations of levels that occur."""
    cells = pd.crosstab([a, b], y).stack()
    a, b, y = (cells.index.codes[axis].astype(int) for axis in range(3))
    terms = [(a, b), (a, y), (b, y)] if test == "interaction" else [(a, b), (y, y)]
    design = np.hstack([pd.get_dummies(one * 1000 + other, dtype=float) for one, other in terms])
    design = scipy.linalg.orth(design)
    if len(cells) == design.shape[1]:
        return 0, 0, 0
    with warnings.catch_warnings(action="ignore"):
        fit = sm.GLM(cells.to_numpy(), design, sm.families.Poisson()).fit(tol=1e-10)
    return fit.deviance, fit.pearson_chi2, len(cells) - design.shape[1]


def check_against_poisson(hits, X, y, test):
    found = hits.to_frame().set_index(["first_position", "second_position"])
    for pair in itertools.combinations(range(X.shape[1]), 2):
        a, b = X[:, pair].T
        g, pearson, df = poisson_fit(a, b, y, test)
        assert (pair in found.index) == (df > 0)
        if df:
            row = found.loc[pair]
            assert (row.df, row.n_obs) == (df, np.isfinite(a + b + y).sum())
            assert_allclose(row.statistic, g, 1e-7, 1e-6)
            assert_allclose(row.pvalue, stats.chi2.sf(min(g, pearson), df), 1e-4, 2e-3 * (g < 1e-5))


def assert_same_hits(found, expected, count=None):
    for name in ("first", "second", "df", "n_obs"):
        assert_array_equal(to_host(getattr(found, name)), getattr(expected, name)[:count], name)
    for name in ("statistic", "log_pvalue"):
        assert_allclose(to_host(getattr(found, name)), getattr(expected, name)[:count], 1e-9, 1e-9)
    assert found.n_tests == expected.n_tests


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize(("rows", "classes"), [(25, 2), (60, 4), (300, 2), (5000, 3)])
def test_statistics_are_those_of_a_poisson_fit(test, rows, classes):
    X, y = study(rows, rows, 8, classes)
    y[:3] = np.nan
    check_against_poisson(sf.screen_pairs(X, y, test=test, top=None), X, y, test)


def test_joint_is_scipys_g_and_a_screen_of_the_combined_levels():
    X, y = study(rows=400, classes=3)
    X = np.nan_to_num(X)
    hits = sf.screen_pairs(X, y, test="joint", top=10)
    combined = X[:, hits.first] * 4 + X[:, hits.second]
    tables = (stats.contingency.crosstab(one, y).count for one in combined.T)
    expected = [stats.chi2_contingency(one, False, "log-likelihood") for one in tables]
    assert_allclose(hits.statistic, [one.statistic for one in expected], 1e-10)
    assert_array_equal(hits.df, sf.screen(combined, y, categorical=True).df)


def test_levels_that_fall_into_separate_parts_keep_their_df():
    """Four cells that can show an interaction, and one that shares no level with them."""
    a, b = np.repeat([[0, 0, 1, 1, 2], [0, 1, 0, 1, 2]], 20, axis=1)
    X, y = np.column_stack([a, b, a]) * 1.0, (a != b) ^ (np.arange(100) % 10 == 0)
    hits = sf.screen_pairs(X, y)
    assert hits.df.tolist() == [1, 1] and hits.n_tests == 3
    check_against_poisson(hits, X, y, "interaction")


@pytest.mark.parametrize("test", TESTS)
def test_the_bound_drops_no_pair_that_an_exhaustive_search_keeps(backend, kernels, test):
    for seed, (rows, classes) in enumerate([(40, 2), (130, 3), (700, 2)]):
        X, y = study(seed, rows, 30, classes)
        X = X.clip(0, 2)  # a GPU compiles a kernel for each shape of table
        every = sf.screen_pairs(X, y, test=test, top=None)
        found = sf.screen_pairs(backend(X), backend(y), test=test, top=7)
        backend.host(found.pvalue)
        assert_same_hits(found, every, 7)
        for count in (3, len(every) // 3):  # a limit that a pair only just meets
            limit = every.pvalue[count] * (1 + 1e-7)
            found = sf.screen_pairs(backend(X), y, test=test, top=None, max_pvalue=limit)
            assert_same_hits(found, every, np.count_nonzero(every.pvalue <= limit))


def test_every_pair_is_counted_alike_on_every_backend(backend, kernels):
    X, y = study(1, 200, 8, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "MAX_GRID_CELLS", 0)  # which counts by sorting
        expected = sf.screen_pairs(X, y, top=None)
    assert_same_hits(sf.screen_pairs(backend(X), y, top=None), expected)


def test_panels_and_blocks_change_nothing(backend, limit_work_space):
    X, y = study(2, 200, 24)
    X[:, 20], X[:, 5] = X[:, 2], 1  # a copy makes ties, and a constant makes no pairs
    expected = sf.screen_pairs(X, y, top=15)
    assert expected.n_tests == 23 * 22 // 2
    limit_work_space(12_000)
    assert_same_hits(sf.screen_pairs(backend(X), y, top=15), expected)


def test_sparse_x_equals_dense(backend):
    X, y = study(3)
    for form in (scipy.sparse.csr_array, scipy.sparse.csc_array):
        found = sf.screen_pairs(backend.sparse(form(X)), y, device=backend.device)
        assert_same_hits(found, sf.screen_pairs(X, y))


def test_stores_and_dask_equal_memory(monkeypatch):
    import dask.array

    X, y = study(4, width=20)
    expected = sf.screen_pairs(X, y, top=20)
    monkeypatch.setattr("screenfit._backend.devices.WORK_BYTES", 30_000)
    monkeypatch.setattr(search, "PANEL_CELLS", 150)
    for store in (Chunked(X, (50, 6)), dask.array.from_array(X, (80, 7))):
        assert_same_hits(sf.screen_pairs(store, y, top=20), expected)
        within = sf.screen_pairs(store, y, features=[2, 3, 17])
        assert_same_hits(within, sf.screen_pairs(X, y, features=[2, 3, 17]))


def test_a_cluster_of_processes_equals_memory():
    import dask.array
    from distributed import Client

    X, y = study(5, width=20)
    with Client(n_workers=1, threads_per_worker=2, dashboard_address=None):
        found = sf.screen_pairs(dask.array.from_array(X, (80, 7)), y, top=20)
    assert_same_hits(found, sf.screen_pairs(X, y, top=20))


def test_a_bed_file_equals_its_genotypes(tmp_path):
    from bed_reader import open_bed, to_bed

    X, y = study(6, rows=151)
    to_bed(tmp_path / "a.bed", X.clip(0, 2))
    with open_bed(tmp_path / "a.bed") as bed:
        assert_same_hits(sf.screen_pairs(bed, y), sf.screen_pairs(X.clip(0, 2), y))


def test_columns_are_read_as_a_screen_reads_them():
    rng = np.random.default_rng(0)
    X, y = study(7, rows=240, width=4)
    size, shop = rng.permutation(240) / 7, rng.integers(0, 40, 240)
    frame = pd.DataFrame(X).add_prefix("x").assign(size=size, shop=[f"s{one}" for one in shop])
    codes = np.column_stack([X, pd.qcut(size, 4, False), shop])
    for test in TESTS:
        check_against_poisson(sf.screen_pairs(frame, y, test=test), codes, y, test)
    frame.loc[:9, "shop"], codes[:10, -1] = None, np.nan
    hits = sf.screen_pairs(frame, y, missing="level")
    check_against_poisson(hits, np.nan_to_num(codes, nan=-1), y, "interaction")
    marked = sf.screen_pairs(np.nan_to_num(X, nan=-9).astype(np.int8), y, missing_value=-9)
    assert_same_hits(marked, sf.screen_pairs(X, y))


def test_id_columns_and_many_classes_take_little_memory():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(0, 20_000, (30_000, 2)), rng.integers(0, 2, (30_000, 2))])
    tracemalloc.start()
    by_id = sf.screen_pairs(X, X[:, 2] != X[:, 3], categorical=True, top=1)
    y = 2 * rng.integers(0, 1000, 30_000) + (X[:, 2] != X[:, 3])
    by_class = sf.screen_pairs(X[:, 2:], y, categorical_y=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (by_id.first[0], by_id.second[0], by_class.df[0]) == (2, 3, 1999)
    assert peak < 100e6


def test_features_narrows_the_search_and_keeps_the_positions(backend):
    X, y = study(8)
    found = sf.screen_pairs(backend(X), y, features=["h", "c", 3, "c"], names=list("abcdefghi"))
    expected = sf.screen_pairs(X[:, [2, 3, 7]], y)
    assert found.n_tests == 3
    assert_array_equal(backend.host(found.second), np.array([2, 3, 7])[expected.second])
    assert_allclose(backend.host(found.statistic), expected.statistic)
    assert found.to_frame().loc[0, ["first", "second"]].tolist() == ["c", "d"]


@pytest.mark.parametrize("method", ["bh", "holm", "bonferroni"])
def test_corrections_count_every_pair(backend, method):
    X, y = study(9, rows=400)
    hits = sf.screen_pairs(backend(X), y, test="joint", top=10)
    family = np.r_[backend.host(hits.pvalue), np.ones(hits.n_tests - 10)]
    expected = multipletests(family, method=method.replace("bh", "fdr_bh"))[1][:10]
    assert_allclose(backend.host(hits.adjusted(method)), expected)


def test_results_print_and_pickle_even_when_empty():
    X, y = study()
    hits = pickle.loads(pickle.dumps(sf.screen_pairs(X, y, names=["<b>", *"abcdefgh"])))
    assert "Interaction test of 36 pairs" in repr(hits) and "<b>" not in hits._repr_html_()
    for cells in (X, np.ones((150, 3))):
        none = sf.screen_pairs(cells, y, max_pvalue=1e-200)
        assert len(none) == len(none.to_frame()) == len(none.adjusted()) == 0
        assert "0 of the 0 kept" in repr(none)


def test_the_progress_bar_counts_each_pair_once(monkeypatch):
    from contextlib import nullcontext

    steps = {}
    monkeypatch.setattr(search, "PANEL_CELLS", 80)
    monkeypatch.setattr(
        Scheduler,
        "progress_bar",
        lambda _, total, unit="block": nullcontext(
            lambda step=1: steps.setdefault((unit, total), []).append(step)
        ),
    )
    sf.screen_pairs(*study())
    assert sum(steps["pair", 36]) == 36


def test_a_search_of_over_a_day_is_refused_before_x_is_read():
    store = Chunked(np.broadcast_to(np.int8(0), (100_000, 5_000_000)), (100_000, 100))
    with pytest.raises(ValueError, match=r"days here\. Pass features="):
        sf.screen_pairs(store, np.arange(100_000) % 2, missing_value=-1, n_jobs=1)
    assert not store.reads.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": "both"}, "test must be one of"),
        ({"top": 0}, "top must be"),
        ({"max_pvalue": 2}, "max_pvalue must"),
        ({"features": [1]}, "features names 1 column"),
        ({"features": ["z", 1]}, "features lists 'z'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sf.screen_pairs(*study(), **options)


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("1,000 rows, 5% cases", 0, 0.125),
        ("500 rows, strong main effects, linked, alleles from 2%", 0, 0.125),
        ("500 rows, odds ratio 3", 0.75, 1),
    ],
)
def test_size_and_power(name, least, most):
    draw = (rates.NULLS | rates.MAIN_EFFECTS | rates.INTERACTIONS)[name]
    assert least <= rates.share_with_hit(draw, "interaction", 40) <= most
