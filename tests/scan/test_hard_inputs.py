"""Hard inputs, each through `scan`, `scan_hits`, correlations, `screen_and_fit` and `Screener`."""

import tracemalloc
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy import stats

import screenfit as sf
from tests import datasets
from tests.stores import Chunked


class Found(NamedTuple):
    log_pvalue: np.ndarray  # NaN where a feature was not tested
    best: np.ndarray
    significant: set  # after a family-wise correction
    result: object


def of_scan(X, y, **options):
    result = sf.scan(X, y, **options)
    log_pvalue, hits = result.log_pvalue.ravel(), np.flatnonzero(result.adjusted("holm") <= 0.05)
    return Found(log_pvalue, np.argsort(log_pvalue, kind="stable"), set(hits), result)


def of_hits(X, y, **options):
    hits = sf.scan_hits(X, y, top=1000, **options)
    log_pvalue = np.full(len(hits.names), np.nan)
    log_pvalue[hits.feature] = hits.log_pvalue
    significant = set(hits.feature[hits.adjusted("bonferroni") <= 0.05])
    return Found(log_pvalue, hits.feature, significant, hits)


def of_screen(result):
    significant = set(np.flatnonzero(result.adjusted("holm") <= 0.05))
    return Found(result.log_pvalue, result.ranking, significant, result)


def of_correlation(X, y, **options):
    return of_screen(sf.screen(X, y, method="correlation", **options))


def of_selector(X, y, covariates=None, **options):
    pytest.importorskip("sklearn")
    return of_screen(sf.Screener(**options).fit(X, y, covariates=covariates).result_)


def of_both_steps(X, y, **options):
    result = sf.screen_and_fit(X, y, **options)
    log_pvalue = np.where(result.frequency > 0, result.log_pvalue, np.nan)
    return Found(log_pvalue, result.selected, set(result.significant), result)


def through(*functions):
    return pytest.mark.parametrize("run", functions, ids=lambda function: function.__name__[3:])


SLOPES, LEVELS = (of_scan, of_hits, of_correlation), (of_selector, of_both_steps)
through_all, through_fits = through(*SLOPES, *LEVELS), through(*SLOPES, of_both_steps)


def study(rows=200, width=6, seed=0):
    """Binary features, of which the third matters."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 2, (rows, width))
    return X, 2.0 * X[:, 2] + rng.normal(size=rows)


def assert_same(found, expected, rtol=1e-8):
    np.testing.assert_allclose(found.log_pvalue, expected.log_pvalue, rtol=rtol, atol=1e-10)
    assert found.significant == expected.significant


def test_small_tables_through_the_selector():
    x = np.array([1, 1, 0, 0])[:, None]
    assert of_selector(x, x).result.statistic == pytest.approx(8 * np.log(2))
    for labels in ([0, 1, 2], [7, -3, 40], ["c", "a", "b"]):
        result = of_selector(
            np.array(labels)[[0, 1, 1, 2], None], [0, 1, 1, 0], method="chi2"
        ).result
        assert (result.statistic[0], result.df[0]) == (pytest.approx(4), 2)
    x, y = np.arange(1002)[:, None] >= 1000, np.arange(1002) == 0
    assert of_selector(x, y, method="chi2").result.statistic == pytest.approx(0.002, abs=1e-5)


@through(*LEVELS)
def test_relabelling_changes_nothing(run):
    X, y = study(300)
    X += X[::-1]
    for labels in ([7, -3, 40], ["c", "a", "b"]):
        found = run(np.array(labels)[X], y, categorical=True)
        assert_same(found, run(X, y, categorical=True))


@through_all
def test_constant_and_empty_columns_change_no_other(run):
    X, y = study()
    found = run(np.c_[X, np.full(200, 0.1), np.full(200, np.nan)], y)
    assert np.isnan(found.log_pvalue[6:]).all() and max(found.best[:6]) < 6
    assert_same(found._replace(log_pvalue=found.log_pvalue[:6]), run(X, y))


@through_all
def test_a_large_perfect_table_has_a_finite_log_pvalue(run):
    x = np.arange(100_000, dtype=np.int32) // 50_000
    assert -np.inf < run(x[:, None], x).log_pvalue[0] < -30_000
    assert -np.inf < run(np.arange(64)[:, None] % 2, np.arange(64) % 2).log_pvalue[0] < -18


@through_all
def test_the_stronger_of_two_underflows_is_first(run):
    X, noise = study(20_000, 3)
    found = run(X[:, :2], 8 * X[:, 0] + 12 * X[:, 1] + 3 * noise)
    assert (
        found.best.tolist() == [1, 0] and -np.inf < found.log_pvalue[1] < found.log_pvalue[0] < -750
    )


def test_ids_and_thin_levels_do_not_beat_a_modest_feature():
    rng = np.random.default_rng(1)
    thin, true = rng.permutation(5_000) // 5, rng.integers(0, 2, 5_000)
    X = pd.DataFrame({"id": np.arange(5_000), "thin": thin}).map("k{}".format).assign(true=true)
    y = rng.random(5_000) < 0.42 + 0.16 * true
    for run in LEVELS:
        found = run(X, y)
        assert found.best[0] == 2 and found.significant == {2}
    for run in SLOPES:
        with pytest.raises(ValueError, match=r"'id' of X .* more than two levels"):
            run(X, y)


@through_all
@pytest.mark.parametrize("contain", [np.asarray, sp.csr_array])
def test_a_signal_among_mostly_zeros(run, contain):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(3_000, 20)) * (rng.random((3_000, 20)) < 0.05)
    assert run(contain(X), 2 * X[:, 4] + rng.normal(size=3_000)).significant == {4}


def test_the_selector_takes_the_same_words_from_tfidf(data_folder):
    text = pytest.importorskip("sklearn.feature_extraction.text")
    counts, y, _ = datasets.words(data_folder, binary=False)
    weighted = text.TfidfTransformer().fit_transform(counts)
    assert (
        np.sum(
            sf.Screener().fit(weighted, y).get_support()
            & sf.Screener().fit(counts > 0, y).get_support()
        )
        >= 130
    )


def test_ages_are_numbers_and_labels_are_classes():
    rng = np.random.default_rng(3)
    age, labels = rng.integers(18, 91, (2, 2_000)), rng.choice(np.delete(np.arange(20), 7), 2_000)
    result = sf.screen_and_fit(age.T, age[0] + rng.integers(0, 50, 2_000))
    assert result.fit.names == ["Intercept", "x0", "x1"] and result.screen.binned.all()
    assert result.coef[0] == pytest.approx(1, abs=0.1)
    assert of_selector(age.T, labels).result.df.tolist() == [3 * 18] * 2
    assert of_selector(age[:1].T, age[1]).result.df.tolist() == [3 * 3]


@through_all
def test_rare_noise_beside_few_cases_gives_no_hit(run):
    rng = np.random.default_rng(3)
    columns = np.repeat(np.arange(100_000), rng.integers(1, 21, 100_000))
    X = sp.csc_array((np.ones(len(columns)), (rng.integers(0, 5_000, len(columns)), columns))) > 0
    found = run(X, np.arange(5_000) < 100)
    assert not found.significant and len(found.best) > (0 if run is of_both_steps else 100)


def untidy(X, kind):
    """Each entry stored twice as halves, beside stored zeros, with the indices falling."""
    lines = X if kind is sp.csr_array else X.T
    indices = np.tile(np.arange(lines.shape[1])[::-1], 2 * len(lines))
    starts = 2 * lines.shape[1] * np.arange(len(lines) + 1)
    return kind((np.tile(lines[:, ::-1] / 2, 2).ravel(), indices, starts), X.shape)


@through_all
def test_containers_agree_and_stay_unchanged(run):
    X, y = study()
    expected, locked = run(X, y), np.repeat(X, 2, axis=1)[:, ::2]
    locked.flags.writeable = False
    dense = [
        X.astype(np.int8),
        X.astype(bool),
        np.asfortranarray(X, float),
        locked,
        pd.DataFrame(X),
    ]
    for data in [*dense, sp.coo_array(X), Chunked(X, (50, 2))]:
        assert_same(run(data, y), expected)
    for kind in (sp.csr_array, sp.csc_array):
        data = untidy(X, kind)
        assert_same(run(data, y), expected)
        assert (data.indices == untidy(X, kind).indices).all() and data.nnz == 2 * X.size
    assert_same(run(pytest.importorskip("polars").DataFrame(X), y), expected)


def test_the_selector_reads_a_store_in_pieces(limit_work_space):
    pytest.importorskip("sklearn")
    X, y = study(200, 400)
    limit_work_space(200_000)
    store = Chunked(X, (200, 10))
    kept = sf.Screener(1).fit_transform(store, y)
    assert (kept == X[:, 2:3]).all() and store.largest < X.size / 4


@through(*LEVELS)
def test_a_column_of_many_levels_takes_memory_for_its_cells(run):
    X, y = study(60_000, 3)
    frame = (
        pd.DataFrame(X).assign(many=pd.Categorical(np.arange(60_000) % 50_000)).rename(columns=str)
    )
    y = np.argsort(np.argsort(y)) // 12  # 5,000 classes, of which a grid would take 1 GB
    tracemalloc.start()
    found = run(frame, y, categorical_y=run is of_selector)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.best[0] == 2 and peak < 128 << 20


def test_counts_past_float32_are_exact(monkeypatch):
    monkeypatch.setattr("screenfit._backend.dispatch.FORCED", False)
    x, y = np.full(2**24 + 7, -1, np.int8), np.zeros(2**24 + 7, np.int8)
    x[:4], y[:4] = [1, 2, 3, 4], [1, 3, 2, 4]
    result = sf.scan(x, y, missing_value=-1, cov="classical")
    assert result.n_obs[0] == 4 and result.tvalue[0] == pytest.approx(0.8 / np.sqrt(0.18))


def test_untested_features_do_not_count_in_corrections():
    X, y = study()
    X[:, 1] = 0
    result = sf.scan(X, y)
    expected = np.insert(stats.false_discovery_control(np.delete(result.pvalue, 1)), 1, np.nan)
    np.testing.assert_allclose(result.adjusted("bh"), expected)
    hits = sf.scan_hits(X, y, top=6)
    np.testing.assert_allclose(hits.adjusted("bh"), expected[hits.feature])


@through_all
def test_forms_of_y(run):
    X, y = study()
    expected = run(X, y > 1)
    for given in (
        (y > 1)[:, None],
        (y > 1).tolist(),
        np.where(y > 1, "b", "a"),
        pd.Series(y > 1) * 1,
    ):
        assert_same(run(X, given), expected)


@through_all
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: (pd.DataFrame(X), pd.Series(y)[::-1]), "indexes of X and y differ"),
        (lambda X, y: (pd.DataFrame(X), pd.Series(y, 7 + np.arange(200))), "indexes of X and y"),
        (lambda X, y: (X, np.ones(200)), "^y (is constant|has)"),
        (lambda X, y: (X[:0], y[:0]), "^(X|y) has 0 rows|0 sample"),
        (lambda X, y: (X, y[1:]), "X has 200 rows but y has 199"),
        (lambda X, y: (X * 1j, y), "X .*complex|Complex data"),
        (lambda X, y: (X, y * 1j), "y .*complex"),
    ],
)
def test_bad_input_is_named(run, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(*change(*study()))


@through_fits
def test_refusals_of_linear_models(run):
    X, y = study()
    with pytest.raises(ValueError, match=r"classes.*(screen|lr)"):
        run(X, np.array(list("abc"))[np.arange(200) % 3])
    with pytest.raises(ValueError, match="199 covariate terms"):
        run(X, y, covariates=np.eye(200, 199))
    with pytest.raises(ValueError, match="y is infinite in row 5"):
        run(X, np.where(np.arange(200) == 5, np.inf, y))
    with pytest.raises(ValueError, match=r"X is infinite in row \d+, column 6"):
        run(np.c_[X, np.where(np.arange(200) % 9, y, np.inf)], y)


@through_all
def test_names_stay_text(run):
    X, y = study()
    names = ["a b", "class", "<script>", "os.getcwd()", "$x^$", "x[0]"]
    frame, given = pd.DataFrame(X, columns=names), pd.DataFrame({"os.getcwd() ": np.sin(y)})
    found = run(frame, y, covariates=given)
    assert_same(found, run(X, y, covariates=np.sin(y)))
    assert "&lt;script&gt;" in found.result._repr_html_()
    assert "<script>" not in found.result._repr_html_()


@through_all
@pytest.mark.parametrize(("scale", "offset"), [(1e15, 0), (1e-15, 0), (1, 1e9)])
def test_units_change_nothing(run, scale, offset):
    rng = np.random.default_rng(4)
    X, z = rng.integers(0, 1000, (2, 200, 4)).astype(float)
    y = X[:, 1] + z[:, 0] + rng.integers(0, 1000, 200)
    found = run(X * scale + offset, y * scale + offset, covariates=z * scale + offset)
    assert_same(found, run(X, y, covariates=z))


@through_fits
def test_narrow_types_equal_their_float64_values(run):
    rng = np.random.default_rng(5)
    X = rng.integers(0, 256, (200, 4), np.uint8)
    y, z = (X[:, 1] * 100.0 + rng.integers(0, 7000, 200)).astype(np.int16), X[::-1, 0]
    assert_same(run(X, y, covariates=z), run(X * 1.0, y * 1.0, covariates=z * 1.0))
    X = (1000 + rng.normal(size=(500_000, 2))).astype(np.float32)
    y = (0.02 * X[:, 0] + rng.normal(size=500_000)).astype(np.float32)
    assert_same(run(X, y), run(X.astype(float), y.astype(float)))


@through_fits
@pytest.mark.filterwarnings("ignore::screenfit.ScreenfitWarning")
def test_aliased_covariates_and_features(run):
    (X, y), rng = study(), np.random.default_rng(6)
    a, b, group = *(1e6 + rng.normal(size=(2, 200))), np.arange(200) % 2
    expected = run(X, y, covariates=np.c_[a, b, group])
    extra = np.c_[a, b, group, a + b, a - b, 1 - group, np.ones(200)]
    assert_same(run(X, y, covariates=extra), expected, rtol=1e-6)
    found = run(np.c_[X, a + b, a - b], y, covariates=np.c_[a, b, group])
    assert not (found.log_pvalue[6:] < 0).any() and found.significant == {2}


def test_nist_filip_keeps_its_last_term(data_folder):
    lines = (data_folder / "nist" / "Filip.dat").read_text().splitlines()
    certified, (y, x) = lines[40].split(), np.loadtxt(lines[60:]).T
    options = {"covariates": x[:, None] ** np.arange(1, 10), "cov": "classical"}
    for result in (sf.scan(x**10, y, **options), sf.scan_hits(x**10, y, top=1, **options)):
        np.testing.assert_allclose([*result.coef, *result.stderr], np.double(certified[1:]), 1e-6)


@through_fits
def test_near_perfect_fits_keep_their_errors(run):
    X, noise = study(400)
    x, noise = X[:, :1] + np.sin(noise)[:, None], np.cos(100 * noise)
    found, rough = (run(x, x[:, 0] + size * noise) for size in (1e-9, 1e-3))
    if run is of_both_steps:
        ratio = rough.result.fit.stderr[1] / found.result.fit.stderr[1]
    elif run is of_correlation:
        ratio = found.result.statistic[0] / rough.result.statistic[0]
    else:
        ratio = rough.result.stderr[0] / found.result.stderr[0]
    assert ratio == pytest.approx(1e6, rel=1e-3)


@through_all
def test_a_shared_cause_is_adjusted_away(run):
    rng = np.random.default_rng(7)
    z = rng.normal(size=600)
    X, y = z[:, None] + rng.normal(size=(600, 3)), z + rng.normal(size=600)
    assert run(X, y).significant and not run(X, y, covariates=z).significant


def test_a_fit_outlives_changes_to_x():
    X, y = study()
    expected, result = sf.screen_and_fit(X, y).fit.residuals, sf.screen_and_fit(X, y)
    X[:], y[:] = 0, 0
    np.testing.assert_array_equal(result.fit.residuals, expected)


@through_all
def test_noise_with_few_positives_on_word_counts(run):
    rng = np.random.default_rng(8)
    X = rng.poisson(1 / np.arange(2, 202), (300, 200))
    assert sum(bool(run(X, rng.random(300) < 0.1).significant) for _ in range(40)) <= 3


def test_the_selector_finds_heterozygotes_and_skips_copies():
    rng = np.random.default_rng(9)
    X = rng.binomial(2, 0.5, (300, 50))
    X[:, 30] = X[:, 9]
    result = of_selector(X, 1.5 * (X[:, 9] == 1) + rng.normal(size=300), prune=0.9).result
    assert result.selected[0] == result.proxy[30] == 9 and 30 not in result.selected
