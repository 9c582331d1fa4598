"""Statistics, ranking and selection."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.metrics import mutual_info_score
from statsmodels.stats.multitest import multipletests

import screenfit as sf
from tests import datasets
from tests.reference import assert_same_screen, crosstab, from_table, g_and_df, mixed_columns


def planted(seed=0, rows=400, width=60, signals=5):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, rows)
    chance = np.full((rows, width), 0.4)
    chance[:, :signals] += 0.35 * y[:, None]
    return (rng.random((rows, width)) < chance).astype(np.int8), y


def test_zeros_count(backend):
    x = backend([1, 1, 0, 0])
    assert_allclose(backend.host(sf.screen(x, x).statistic), 8 * np.log(2))
    assert_allclose(backend.host(sf.screen(x, x, method="chi2").statistic), 4)


@pytest.mark.parametrize("x", [[0, 1, 1, 2], [-7, 3, 3, 1000], [2.0, 1.0, 1.0, 0.0], list("abbc")])
@pytest.mark.parametrize("y", [[0, 1, 1, 0], [5, -1, -1, 5], list("nyyn")])
def test_labels_do_not_matter(backend, x, y):
    result = sf.screen(x, y, method="chi2", device=backend.device)
    assert_allclose(result.statistic, 4)
    assert_array_equal(result.df, 2)


def test_huge_counts_keep_a_finite_log_pvalue(backend, kernels):
    result = sf.screen(*map(backend, from_table([[50000, 0], [0, 50000]])))
    assert_allclose(backend.host(result.statistic), 200000 * np.log(2))
    assert backend.host(result.pvalue) == 0
    assert_allclose(backend.host(result.log_pvalue), -100000 * np.log(2), rtol=1e-3)


def test_no_continuity_correction(backend):
    result = sf.screen(*map(backend, from_table([[999, 1], [2, 0]])), method="chi2")
    expected = stats.chi2_contingency([[999, 1], [2, 0]], correction=False).statistic
    assert_allclose(backend.host(result.statistic), [expected], rtol=1e-9)
    assert round(expected, 3) == 0.002


@pytest.mark.parametrize("method", ["lr", "chi2"])
def test_stronger_of_two_underflowing_features_ranks_first(backend, method):
    y = np.arange(20000) % 2
    X = np.column_stack([y, y])
    X[:500, 0], X[:100, 1] = 0, 0
    result = sf.screen(backend(X), backend(y), method=method)
    assert_array_equal(backend.host(result.pvalue), [0, 0])
    assert_array_equal(backend.host(result.ranking), [1, 0])


@pytest.mark.parametrize("seed", range(4))
def test_table_methods_match_scipy_and_scikit_learn(backend, kernels, seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, rng.integers(2, 11, 25), (150, 25)).astype(float)
    y = rng.integers(0, 2 + 3 * seed, 150).astype(float) % 10
    X[rng.random(X.shape) < 0.1 * (seed % 2)], y[: 3 * seed] = np.nan, np.nan
    lr, chi2, ig = (
        sf.screen(backend(X), backend(y), method=method, calibrate=False)
        for method in ("lr", "chi2", "ig")
    )
    g, df = np.array([g_and_df(x, y) for x in X.T]).T
    x2 = np.array([g_and_df(x, y, "pearson")[0] for x in X.T])
    tables = [crosstab(x, y) for x in X.T]
    n = np.array([table.sum() for table in tables])
    assert_array_equal(backend.host(lr.df), df)
    assert_array_equal(backend.host(lr.n_obs), n)
    assert_allclose(backend.host(lr.score), g / n, rtol=1e-9)
    assert_allclose(backend.host(lr.pvalue), stats.chi2.sf(g, df), rtol=1e-9)
    assert_allclose(backend.host(chi2.score), x2 / n, rtol=1e-9)
    assert_allclose(backend.host(chi2.pvalue), stats.chi2.sf(x2, df), rtol=1e-9)
    gain = [mutual_info_score(None, None, contingency=one) / np.log(len(one)) for one in tables]
    assert_allclose(backend.host(ig.score), gain, rtol=1e-9)


@pytest.mark.parametrize("container", ["dense", "sparse"])
def test_kolmogorov_matches_scipy(backend, kernels, container):
    X, y = mixed_columns()
    given = backend(X) if container == "dense" else backend.sparse(sparse.csr_array(X))
    result = sf.screen(given, y, method="kolmogorov", device=backend.device).to_frame()
    for j, x in enumerate(X.T[:-1]):
        groups = [x[(y == k) & ~np.isnan(x)] for k in range(3)]
        gaps = [stats.ks_2samp(groups[a], groups[a - 1], method="asymp") for a in range(3)]
        assert result.score[j] == pytest.approx(max(gap.statistic for gap in gaps), abs=1e-12)
        assert result.n_levels[j] == len(np.unique(np.concatenate(groups)))
    assert_array_equal(result.n_obs, np.sum(~np.isnan(X), axis=0))
    assert result.pvalue.isna().all()
    assert list(result.enriched[[30, 33]]) == [2, 2]


def test_correlation_matches_scipy(backend):
    X, classes = mixed_columns()
    y = classes + np.random.default_rng(1).normal(size=len(classes))
    result = sf.screen(backend(X), backend(y), method="correlation")
    tests = [stats.pearsonr(x[~np.isnan(x)], y[~np.isnan(x)]) for x in X.T[:-3]]
    assert_allclose(backend.host(result.score), [abs(one.statistic) for one in tests] + [0] * 3)
    assert_allclose(backend.host(result.pvalue)[:-3], [one.pvalue for one in tests], rtol=1e-8)


@pytest.mark.parametrize("method", ["lr", "chi2", "ig", "kolmogorov", "correlation"])
def test_untestable_columns_change_nothing_else(backend, method):
    X, y = planted()
    padded = np.column_stack([np.ones(400), np.full(400, np.nan), X])
    options = {"method": method, "permutations": 39, "keep": 100}
    plain, found = (sf.screen(backend(one), backend(y), **options) for one in (X, padded))
    assert_array_equal(backend.host(found.score)[:2], 0)
    assert np.isnan(backend.host(found.pvalue)[:2]).all()
    assert list(found.enriched[:2]) == [None, None]
    assert_array_equal(backend.host(found.ranking), [*backend.host(plain.ranking) + 2, 0, 1])
    assert_array_equal(backend.host(found.selected), backend.host(plain.selected) + 2)
    for correction in ("bh", "holm", "maxT"):
        expected = [np.nan, np.nan, *backend.host(plain.adjusted(correction))]
        assert_allclose(backend.host(found.adjusted(correction)), expected, rtol=1e-9)


@pytest.mark.parametrize("method", ["lr", "kolmogorov", "correlation"])
def test_min_count(backend, method):
    X = (np.arange(60)[:, None] < [2, 3, 57, 58]).astype(float)
    result = sf.screen(
        backend(X), np.arange(60) % 2 * (np.arange(60) > 5), method=method, min_count=3
    )
    assert sorted(backend.host(result.selected)) == [1, 2]


def test_equal_tables_tie_and_rank_by_position(backend, kernels):
    X, y = planted()
    result = sf.screen(backend(np.column_stack([X, 1 - X, 5 * X - 2])), backend(y))
    ranking = backend.host(result.ranking)
    assert_array_equal(ranking[:3] - ranking[0], [0, 60, 120])
    assert_array_equal(*np.split(backend.host(result.statistic), 3)[:2])


def test_ids_and_thin_noise_do_not_beat_a_true_feature(backend):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 5000)
    true = rng.random(5000) < 0.46 + 0.08 * y
    X = np.column_stack(
        [np.char.add("id", np.arange(5000).astype(str)), rng.permutation(5000) // 5, true]
    )
    with pytest.warns(sf.ScreenfitWarning, match="1 of X .* read as levels"):
        result = sf.screen(X, y, device=backend.device)
    assert result.ranking[0] == 2
    assert_array_equal(result.n_levels, [5000, 1000, 2])
    assert result.pvalue[2] < 1e-4 < 0.05 < result.pvalue[:2].min()


@pytest.mark.parametrize("method", ["lr", "chi2", "correlation"])
def test_rare_noise_gives_no_bonferroni_hit(backend, method):
    rng = np.random.default_rng(0)
    columns = np.repeat(np.arange(100_000), rng.integers(1, 21, 100_000))
    rows = rng.integers(0, 5000, len(columns))
    X = sparse.csc_array((np.ones(len(rows), bool), (rows, columns)), shape=(5000, 100_000))
    result = sf.screen(X, np.arange(5000) < 100, method=method, device=backend.device)
    assert np.nanmin(result.adjusted("bonferroni")) > 0.05
    assert np.nanmin(result.pvalue) < 0.05


def test_keep_rules(backend):
    X, y = planted(width=200)

    def kept(keep, **options):
        return backend.host(sf.screen(backend(X), backend(y), keep=keep, **options).selected)

    everything = sf.screen(X, y)
    assert_array_equal(kept(None), everything.ranking[: int(400 / np.log(400))])
    assert_array_equal(kept(3), everything.ranking[:3])
    assert (len(kept(0)), len(kept(999))) == (0, 200)
    for keep, method in [("fdr", "fdr_bh"), ("fwer", "holm")]:
        passed = multipletests(everything.pvalue, 0.6, method)[0]
        assert sorted(kept(keep, alpha=0.6)) == np.flatnonzero(passed).tolist()
    assert sorted(kept("ratio")) == [0, 1, 2, 3, 4]


def test_rank_by_tail_discounts_levels(backend):
    rng = np.random.default_rng(3)
    y = rng.integers(0, 2, 600)
    X = backend(np.column_stack([rng.integers(0, 60, 600), rng.random(600) < 0.42 + 0.16 * y]))
    for rank_by, first in [("score", 0), ("tail", 1)]:
        assert backend.host(sf.screen(X, y, categorical=True, rank_by=rank_by).ranking)[0] == first


def test_enriched_is_relative_to_class_size(backend, kernels):
    x, y = from_table([[880, 60, 40], [20, 0, 10]])
    X = np.column_stack([x, 1 - x, 2 * x - 5])
    assert list(sf.screen(backend(X), np.array(["a", "b", "c"])[y]).enriched) == ["c", "b", "c"]


def test_results_do_not_depend_on_the_table_of_logs(backend, monkeypatch):
    X, y = mixed_columns()
    expected = sf.screen(X, y)
    monkeypatch.setattr("screenfit._stats.tables.MAX_TABULATED_ROWS", 10)
    assert_same_screen(sf.screen(backend(X), y), expected)


def test_result_is_frozen_and_pickles_without_the_input(backend):
    X, y = planted(rows=5000)
    result = sf.screen(backend(X), y)
    with pytest.raises(AttributeError):
        result.score = None
    stored = pickle.dumps(result)
    assert len(stored) < X.nbytes / 20
    assert_same_screen(pickle.loads(stored), result)
    assert result.device == backend.device.name


def test_imdb_words(backend, data_folder):
    X, y, words = datasets.words(data_folder)
    result = sf.screen(backend.sparse(X), y, names=words, device=backend.device)
    best = result.to_frame().sort_values("rank").head(3)
    assert X.shape == (1000, 3047)
    assert list(best.feature) == ["bad", "great", "wonderful"]
    assert_allclose(best.statistic, [61.0597, 30.5120, 25.2833], atol=5e-5)
    assert list(best.enriched) == [0, 1, 1]
    assert result.selected.shape == (144,)


def test_tfidf_selects_nearly_the_words_that_presence_does(backend, data_folder):
    from sklearn.feature_extraction.text import TfidfVectorizer

    X, y, _ = datasets.words(data_folder)
    tfidf = TfidfVectorizer().fit_transform(datasets.sentences(data_folder)[0])
    both = (sf.screen(one, y, device=backend.device).selected for one in (X, tfidf))
    assert len(np.intersect1d(*both)) >= 130


def test_splice_and_arabidopsis_match_scipy(backend, data_folder):
    genotypes, flowering = datasets.arabidopsis(data_folder)
    late = np.where(np.isnan(flowering), np.nan, flowering > np.nanmedian(flowering))
    for X, y in [datasets.splice(data_folder), (genotypes, late)]:
        result = sf.screen(X, y, device=backend.device)
        g, df = np.array([g_and_df(x, y) for x in X.T]).T
        assert_allclose(result.statistic, g, rtol=1e-9, atol=1e-11)
        assert_array_equal(result.df, df)


@pytest.mark.parametrize("rank_by", ["score", "tail"])
def test_equal_correlations_rank_by_position(backend, rank_by):
    X, y = planted(rows=160, width=2000)
    found = sf.screen(backend(X), y, method="correlation", rank_by=rank_by, calibrate=False)
    assert_array_equal(
        backend.host(found.ranking), sf.screen(X, y, method="chi2", rank_by="score").ranking
    )


@pytest.mark.parametrize("levels", [3, 60])
@pytest.mark.parametrize("missing", ["omit", "level"])
def test_uneven_strata_add_up_as_in_a_plain_loop(backend, levels, missing):
    rng = np.random.default_rng(levels)
    X = rng.integers(0, levels, (300, 6)).astype(float)
    X[rng.random(X.shape) < 0.1] = np.nan
    y = rng.integers(0, 3, 300).astype(float)
    strata = np.minimum(rng.geometric(0.25, 300), 12)
    y[strata == 2] = np.nan  # a stratum with no rows in use
    options = {"categorical": True, "missing": missing, "calibrate": False}
    for method, power in (("lr", "log-likelihood"), ("chi2", None)):
        found = sf.screen(backend(X), y, strata=strata, method=method, **options)
        expected = np.zeros((2, 6))
        for j, group in np.ndindex(6, 13):
            column = np.nan_to_num(X[:, j], nan=-1) if missing == "level" else X[:, j]
            rows = (strata == group) & ~np.isnan(y + column)
            if rows.any():
                table = stats.contingency.crosstab(column[rows], y[rows]).count
                test = stats.chi2_contingency(table, correction=False, lambda_=power)
                expected[:, j] += test.statistic, test.dof
        assert_allclose(backend.host(found.statistic), expected[0], rtol=1e-10)
        assert_array_equal(backend.host(found.df), expected[1])


@pytest.mark.parametrize(
    ("levels", "options"),
    [(10, {"method": "kolmogorov"}), (10, {"method": "chi2"}), (32, {"categorical": True})],
)
def test_large_tables_stay_within_the_work_space(levels, options):
    X = np.random.default_rng(0).integers(-1, levels, (1000, 6000), dtype=np.int8)
    tracemalloc.start()
    sf.screen(X, np.arange(1000) % 500, missing_value=-1, calibrate=False, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 256 << 20


@pytest.mark.parametrize("width", [500, 1500])
def test_equal_correlations_rank_by_index(backend, width):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        X, y = rng.integers(0, 2, (160, width)), rng.integers(0, 2, 160)
        count, total, both = X.sum(axis=0), y.sum(), y @ X
        squared = (160 * both - count * total) ** 2 / (count * (160 - count))  # equal ratios tie
        expected = np.argsort(-squared, kind="stable")
        found = sf.screen(backend(X), y, method="correlation")
        assert_array_equal(backend.host(found.ranking), expected)
        hits = sf.screen(backend(X), y, method="correlation", top=300)
        assert_array_equal(backend.host(hits.feature), expected[:300])
