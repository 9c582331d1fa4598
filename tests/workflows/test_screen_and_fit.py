import pickle
import warnings
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
import scipy.stats
import statsmodels.api as sm
from statsmodels.stats.multitest import multipletests

import screenfit as sf
from screenfit._backend.devices import to_host
from screenfit._workflows import screen_and_fit as split_runs
from screenfit._workflows.study import Study
from tests import datasets


def genotypes(rows=200, width=60, seed=1):
    """y depends on the first feature's count and on the second's heterozygotes."""
    rng = np.random.default_rng(seed)
    X = rng.binomial(2, rng.uniform(0.25, 0.5, width), (rows, width)).astype(np.int8)
    return X, 1.5 * X[:, 0] + 2 * (X[:, 1] == 1) + rng.normal(size=rows)


def assert_same(result, expected):
    for name in ("selected", "frequency", "proxy", "fitting_rows"):
        np.testing.assert_array_equal(*(to_host(getattr(one, name)) for one in (result, expected)))
    for name in ("log_pvalue", "coef"):
        found, wanted = (to_host(getattr(one, name)) for one in (result, expected))
        np.testing.assert_allclose(found, wanted, rtol=1e-7, atol=1e-9)


def welch_pvalue(statistic, block, terms):
    """Hotelling's form, with df from the leverages of the feature's own columns."""
    (rows, count), centred = block.shape, block - block.mean(axis=0)
    df = count * (count + 1) / (2 * np.sum(np.diag(centred @ np.linalg.pinv(centred)) ** 2))
    statistic *= rows / (rows - terms) * (df - count + 1) / df
    return scipy.stats.f.sf(statistic, count, df - count + 1)


def expected_pvalues(y, blocks, covariates, cov="guarded", welch=True):
    design = np.column_stack([np.ones(len(y)), covariates, *blocks])
    kinds = {"guarded": ["nonrobust", "HC3"], "classical": ["nonrobust"]}.get(cov, [cov])
    fits = [sm.OLS(y, design).fit(cov_type=kind, use_t=True) for kind in kinds]
    ends = np.cumsum([1 + covariates.shape[1], *(one.shape[1] for one in blocks)])
    found = []
    for block, (start, stop) in zip(blocks, pairwise(ends), strict=True):
        tests = [fit.f_test(np.eye(ends[-1])[start:stop]) for fit in fits]
        found.append(max(float(one.pvalue) for one in tests))
        if cov == "guarded" and welch:
            found[-1] = max(found[-1], welch_pvalue(float(tests[1].fvalue), block, ends[-1]))
    return np.array(found)


@pytest.mark.parametrize("cov", ["guarded", "classical", "HC1"])
def test_pvalues_equal_statsmodels_on_the_rows_held_out(backend, cov):
    rng = np.random.default_rng(0)
    X, y = genotypes(600, 20)
    X = np.column_stack([X, rng.normal(size=(600, 20))])
    Z = rng.normal(size=(600, 2))
    y = y + X[:, 25] + Z[:, 0]
    result = sf.screen_and_fit(backend(X), backend(y), covariates=backend(Z), keep=8, cov=cov)

    rows, chosen = backend.host(result.fitting_rows), backend.host(result.selected)
    frame = result.to_frame()
    assert frame.terms[[0, 1, 25]].tolist() == [1, 2, 1] and len(chosen) <= 8
    blocks = [
        X[rows, at, None] == [1, 2] if frame.terms[at] > 1 else X[rows, at, None] for at in chosen
    ]
    raw = expected_pvalues(y[rows], blocks, Z[rows], cov)
    alone = [expected_pvalues(y[rows], [block], Z[rows], cov)[0] for block in blocks]
    expected = np.ones(40)
    expected[chosen] = multipletests(raw, method="holm")[1]
    np.testing.assert_allclose(backend.host(result.pvalue), expected, rtol=1e-7)
    np.testing.assert_allclose(frame.raw_pvalue[chosen], raw, rtol=1e-7)
    np.testing.assert_allclose(frame.alone_pvalue[chosen], alone, rtol=1e-7)
    assert set(backend.host(result.significant)) == set(np.flatnonzero(expected <= 0.05))
    term = result.fit.names.index("x25")
    assert frame.coef[25] == pytest.approx(backend.host(result.fit.coef)[term])
    np.testing.assert_allclose(
        backend.host(result.conf_int())[25], backend.host(result.fit.conf_int())[term]
    )
    assert backend.host(result.fit.residuals).shape == (300,)
    assert len(set(result.fit.names)) == len(result.fit.names)


def test_two_classes_get_the_logistic_fit_and_its_score_tests(backend):
    rng = np.random.default_rng(1)
    X, z = rng.normal(size=(3_000, 30)), rng.normal(size=3_000)
    y = rng.random(3_000) < scipy.special.expit(z + 0.25 * X[:, 3] - 0.3 * X[:, 9])
    result = sf.screen_and_fit(backend(X), backend(y), covariates=backend(z))
    rows, chosen = backend.host(result.fitting_rows), backend.host(result.selected)
    assert set(backend.host(result.significant)) == {3, 9} and "odds_ratio" in repr(result)
    design, frame = sm.add_constant(np.c_[z, X[:, chosen]][rows]), result.to_frame()
    np.testing.assert_allclose(
        frame.coef[chosen], sm.Logit(y[rows], design).fit(disp=0).params[2:], rtol=1e-6
    )
    for column, at in enumerate(chosen, 2):
        without = sm.GLM(y[rows], np.delete(design, column, 1), sm.families.Binomial()).fit()
        score = without.score_test(exog_extra=design[:, [column]])[1].item()
        assert np.log(frame.raw_pvalue[at]) == pytest.approx(np.log(score), rel=0.02)


@pytest.mark.parametrize("method", ["lr", "chi2", "ig", "kolmogorov", "correlation"])
def test_screen_is_that_of_the_screening_rows(backend, method):
    X, y = genotypes()
    result = sf.screen_and_fit(backend(X), y, method=method, keep=6)
    rows = backend.host(result.screening_rows)
    expected = sf.screen(X[rows], y[rows], method=method, keep=6)
    assert sorted([*rows, *backend.host(result.fitting_rows)]) == list(range(200))
    np.testing.assert_allclose(backend.host(result.screen.score), expected.score, atol=1e-12)
    np.testing.assert_array_equal(backend.host(result.screen.selected), expected.selected)
    assert 0 in backend.host(result.significant)


@pytest.mark.parametrize("method", ["lr", "kolmogorov", "correlation"])
@pytest.mark.parametrize("clustered", [False, True])
def test_held_out_y_never_reaches_the_selection(method, clustered):
    rng = np.random.default_rng(2)
    X, y = genotypes()
    options = {"covariates": rng.normal(size=200), "method": method}
    options["clusters"] = rng.integers(0, 70, 200) if clustered else None
    before = sf.screen_and_fit(X, y, **options)
    y[before.fitting_rows] = 1e3 * X[before.fitting_rows, 7] + rng.exponential(
        size=len(before.fitting_rows)
    )
    after = sf.screen_and_fit(X, y, **options)
    np.testing.assert_array_equal(after.screen.score, before.screen.score)
    assert after.fit.names == before.fit.names


def test_held_out_classes_never_reach_the_selection(monkeypatch):
    rng = np.random.default_rng(3)
    X, y = genotypes()
    z = rng.normal(size=200)
    y = y + 2 * z > 2
    drawn = []
    split = Study.split
    monkeypatch.setattr(Study, "split", lambda *args: drawn.append(split(*args)) or drawn[0])
    before = sf.screen_and_fit(X, y, covariates=z)
    assert "strata" in repr(before.screen)
    y[before.fitting_rows] = X[before.fitting_rows, 7] > 0
    after = sf.screen_and_fit(X, y, covariates=z)
    np.testing.assert_array_equal(after.screen.score, before.screen.score)
    assert after.fit.names == before.fit.names


def awkward_inputs():
    rng = np.random.default_rng(4)
    X, y = genotypes(161, 120)
    z = rng.normal(size=161)
    mixed = np.column_stack([X[:, :60], rng.normal(size=(161, 60))])
    mixed[rng.random(mixed.shape) < 0.05] = np.nan
    gappy = np.where(rng.random(161) < 0.1, np.nan, y)
    return {
        "plain": (X, y, {"keep": 5}),
        "gaps": (mixed, gappy, {"keep": 5}),
        "ties": (X, np.maximum(y, 2), {"keep": 5}),
        "strata": (X, y + 2 * z > 2, {"covariates": z, "keep": 5}),
        "clusters": (mixed, y, {"clusters": rng.integers(0, 60, 161), "keep": 5}),
        "levels": (np.column_stack([X[:, :9], rng.integers(0, 40, 161)]), y, {"categorical": True}),
        "sparse": (scipy.sparse.csr_matrix(X * (X > 1)), gappy, {"keep": 5}),
        "copies": (np.repeat(X[:, :6], 40, axis=1), y, {"keep": 4}),
        "chi2": (mixed, y, {"keep": 5, "method": "chi2"}),
        "ig": (mixed, y, {"keep": 5, "method": "ig"}),
        "rule": (X, y, {"keep": "fdr", "alpha": 0.2}),
        "fwer": (mixed, y > 2, {"keep": "fwer", "alpha": 0.5, "method": "chi2"}),
        "ratio": (mixed, gappy, {"keep": "ratio"}),
        "wide": (np.tile(X, 3), y, {"keep": 2, "prune": None}),
        "correlation": (mixed, gappy, {"keep": 5, "method": "correlation", "covariates": z}),
        "guarded": (X, y > 2, {"keep": "fdr", "alpha": 0.2, "method": "correlation"}),
        "min_count": (X, y, {"keep": "ratio", "method": "correlation", "min_count": 33}),
        "kolmogorov": (mixed, gappy, {"keep": 5, "method": "kolmogorov", "covariates": z}),
        "sparse gaps": (
            scipy.sparse.csc_matrix(mixed * (mixed > 0.5)),
            gappy,
            {"keep": 5, "method": "kolmogorov"},
        ),
    }


@pytest.mark.parametrize("case", awkward_inputs())
def test_a_batch_equals_its_splits_taken_singly(backend, case, monkeypatch):
    X, y, options = awkward_inputs()[case]
    count, split, singles = 7 if case == "correlation" else 5, Study.split, []
    given = backend.sparse(X) if "sparse" in case else backend(X)
    batch = sf.screen_and_fit(given, y, splits=count, device=backend.device, **options)
    for number in range(count):
        monkeypatch.setattr(Study, "split", lambda self, seed, _, at=number: split(self, seed, at))
        singles.append(sf.screen_and_fit(X, y, **options))

    # The paper's rule, on a grid of quantiles that holds every point where they jump.
    pvalues, grid = np.array([one.pvalue for one in singles]), np.arange(7, 141) / 140
    quantiles = np.quantile(pvalues, grid - 1e-9, axis=0, method="inverted_cdf") / grid[:, None]
    expected = np.minimum((1 - np.log(0.05)) * quantiles.min(axis=0), 1)
    assert expected.min() < 0.05
    np.testing.assert_allclose(to_host(batch.pvalue), expected, rtol=1e-6)
    np.testing.assert_allclose(
        to_host(batch.frequency), np.mean([one.frequency for one in singles], 0)
    )
    np.testing.assert_allclose(
        to_host(batch.coef), pd.DataFrame([one.coef for one in singles]).median()
    )
    np.testing.assert_allclose(to_host(batch.fit.coef), singles[0].fit.coef)


@pytest.mark.parametrize("case", ["gaps", "clusters", "sparse"])
def test_blocks_and_kernels_change_nothing(backend, kernels, limit_work_space, monkeypatch, case):
    X, y, options = awkward_inputs()[case]
    expected = sf.screen_and_fit(X, y, splits=4, **options)
    limit_work_space(70_000)
    monkeypatch.setattr(split_runs, "MOST_SPLITS", 2)
    assert_same(sf.screen_and_fit(X, y, splits=4, device=backend.device, **options), expected)


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype(np.float32),
        np.asfortranarray,
        np.ndarray.tolist,
        np.ma.masked_array,
        pd.DataFrame,
        lambda X: pd.DataFrame(X).astype({0: float, 1: "category", 2: "Int64", 3: str}),
        lambda X: pytest.importorskip("polars").DataFrame(X),
        scipy.sparse.csr_matrix,
        scipy.sparse.csc_array,
        scipy.sparse.coo_array,
    ],
)
def test_containers_agree(convert):
    X, y = genotypes(400)
    assert_same(sf.screen_and_fit(convert(X), y, splits=3), sf.screen_and_fit(X, y, splits=3))


def test_split_balances_classes_and_keeps_clusters_whole():
    rng = np.random.default_rng(5)
    X, _ = genotypes()
    y, clusters = np.arange(200) < 20, rng.integers(0, 50, 200)
    seen = set()
    for seed in range(5):
        rows = sf.screen_and_fit(X, y, seed=seed).fitting_rows
        assert (len(rows), y[rows].sum()) == (100, 10)
        result = sf.screen_and_fit(X, y, clusters=clusters, seed=seed)
        assert not set(clusters[result.fitting_rows]) & set(clusters[result.screening_rows])
        assert abs(y[result.fitting_rows].sum() - 10) <= 2
        seen |= {rows.tobytes(), result.fitting_rows.tobytes()}
    assert len(seen) == 10


def test_noise_gets_a_small_model_and_a_large_one_stops_at_its_limit():
    rng = np.random.default_rng(6)
    X = rng.normal(size=(200, 80))
    assert len(sf.screen_and_fit(X, rng.normal(size=200)).selected) <= 8
    result = sf.screen_and_fit(X, X[:, :30] @ 0.7 ** np.arange(30))
    assert len(result.selected) == 21 and "Selection stopped at 21" in repr(result)


@pytest.mark.parametrize(
    ("counts", "text", "groups", "names"),
    [
        ([60, 37, 3], False, [[1, 2]], ["x0[T.1 to 2]"]),
        ([3, 60, 37], False, [[2]], ["x0[T.2]"]),
        ([94, 3, 3], False, [[1, 2]], ["x0[T.1 to 2]"]),
        ([50, 42, 4, 4], False, [[1], [2, 3]], ["x0[T.1]", "x0[T.2 to 3]"]),
        ([60, 37, 3], True, [[1]], ["x0[T.b]"]),
        ([4, 50, 42, 4], True, [[1], [2]], ["x0[T.b]", "x0[T.c]"]),
    ],
)
def test_rare_levels_are_pooled(counts, text, groups, names):
    y = np.random.default_rng(7).normal(size=200)
    x = np.arange(200) % len(counts)
    rows = sf.screen_and_fit(x, y).fitting_rows
    y += x**2
    x[rows] = np.repeat(np.arange(len(counts)), counts)
    result = sf.screen_and_fit(np.array([*"abcd"])[x] if text else x, y, categorical=True)
    assert result.fit.names[1:] == names
    dummies = np.array([np.isin(x[rows], group) for group in groups], float).T
    expected = expected_pvalues(y[rows], [dummies], np.empty((100, 0)))[0]
    assert result.pvalue[0] == pytest.approx(expected)


def test_cluster_errors_equal_their_definitions(backend):
    rng = np.random.default_rng(8)
    clusters = rng.integers(0, 60, 400)
    X = np.column_stack([rng.normal(size=(60, 3))[clusters], rng.normal(size=(400, 3))])
    y = X.sum(axis=1) + rng.normal(size=60)[clusters] + rng.normal(size=400)
    result = sf.screen_and_fit(backend(X), y, clusters=clusters)
    rows, chosen = backend.host(result.fitting_rows), backend.host(result.selected)
    design, groups = sm.add_constant(X[rows][:, chosen]), clusters[rows]
    model = sm.OLS(y[rows], design)
    plain = model.fit()
    by_cluster = model.fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True)

    same = (groups[:, None] == groups).astype(float)
    inverse = np.linalg.pinv(design)
    left = np.eye(len(rows)) - design @ inverse
    forms = [left, left @ same @ left]
    moments = [[np.sum(a * b) for b in forms] for a in forms]
    within, between = np.linalg.solve(moments, [y[rows] @ one @ y[rows] for one in forms])
    moulton = np.diag(inverse @ (within * np.eye(len(rows)) + between * same) @ inverse.T)
    errors = np.max([plain.bse, plain.HC3_se, by_cluster.bse, np.sqrt(moulton)], axis=0)
    df = round(np.trace(forms[1]) ** 2 / moments[1][1])
    expected = 2 * scipy.stats.t.sf(abs(plain.params / errors), df)[1:]
    found = result.to_frame().raw_pvalue[chosen].to_numpy()
    # Only Welch's allowance can raise a p-value further.
    assert (found >= expected * (1 - 1e-7)).all() and (found > 1.5 * expected).any()
    assert np.isclose(found, expected, rtol=1e-6, atol=0).sum() >= 3
    frame = sf.screen_and_fit(backend(X), y, clusters=clusters, cov="CR1").to_frame()
    np.testing.assert_allclose(frame.raw_pvalue[chosen], by_cluster.pvalues[1:], rtol=1e-7)


def false_hits(runs, make):
    hits = 0
    for seed in range(runs):
        X, y, options = make(np.random.default_rng(seed))
        hits += len(sf.screen_and_fit(X, y, **options).significant) > 0
    return hits / runs


def test_noise_with_few_positives_on_simulated_word_counts():
    def make(rng):
        X = rng.poisson(1 / np.arange(2, 302), (400, 300))
        return X, rng.random(400) < 0.1, {}

    assert false_hits(60, make) <= 0.05 + 0.056  # two standard errors of the simulation


def test_noise_with_few_positives_on_real_word_counts(data_folder):
    pytest.importorskip("sklearn")
    X, sentiment, words = datasets.words(data_folder, binary=False)
    assert false_hits(60, lambda rng: (X, rng.random(1000) < 0.1, {})) <= 0.05
    result = sf.screen_and_fit(X, sentiment, splits=20, names=words)
    found = dict(
        zip(result.names[result.significant], result.coef[result.significant], strict=True)
    )
    assert found["bad"] < 0 < found["great"]


def test_rare_features_that_only_spread_y():
    def make(rng):
        X = rng.random((1000, 12)) < 0.03
        return X, rng.normal(size=1000) * (1 + 6 * X[:, :8].any(axis=1)), {"alpha": 0.01}

    assert false_hits(250, make) <= 0.02


def test_a_feature_needs_five_clusters():
    clusters, y = np.arange(400) // 10, np.random.default_rng(14).normal(size=400)
    X = np.zeros((400, 2))
    rows = sf.screen_and_fit(X, y, clusters=clusters).fitting_rows
    X[:] = y[:, None] > 0
    X[rows] = np.arange(200)[:, None] < [40, 50]
    assert sf.screen_and_fit(X, y, clusters=clusters).to_frame().terms.tolist() == [0, 1]
    X *= np.linspace(1, 2, 400)[:, None]
    assert sf.screen_and_fit(X, y, clusters=clusters).to_frame().terms.tolist() == [0, 1]


def test_clustered_noise():
    clusters = np.repeat(np.arange(40), 6)

    def make(rng, **options):
        X = rng.normal(size=(40, 150))[clusters] + 0.2 * rng.normal(size=(240, 150))
        return X, rng.normal(size=40)[clusters] + 0.5 * rng.normal(size=240), options

    # The test is nearly exact here, so this allows two standard errors of the simulation.
    assert false_hits(250, lambda rng: make(rng, clusters=clusters)) <= 0.05 + 0.028
    assert false_hits(20, lambda rng: make(rng, keep=5)) > 0.25


def test_clusters_that_are_also_covariates_leave_the_contrasts_within_them():
    rng = np.random.default_rng(9)
    sites = np.repeat(np.arange(20), 30)
    X = rng.normal(size=(600, 30))
    y = X[:, 4] + 3 * rng.normal(size=20)[sites] + rng.normal(size=600)
    result = sf.screen_and_fit(X, y, clusters=sites, covariates=sites.astype(str), keep=5)
    assert result.significant.tolist() == [4]


def test_a_messy_frame_loses_no_row_and_keeps_to_the_budget():
    rng = np.random.default_rng(10)
    frame = pd.DataFrame({f"t{at}": rng.integers(0, 30, 400) for at in range(12)}).map("v{}".format)
    frame["gappy"] = np.where(rng.random(400) < 0.96, np.nan, rng.normal(size=400))
    frame["dose"] = np.where(rng.random(400) < 0.1, np.nan, rng.normal(size=400))
    y = 2 * frame.dose.fillna(0) + 9 * frame.gappy.fillna(0) + rng.normal(size=400)
    with warnings.catch_warnings(action="error"):
        result = sf.screen_and_fit(frame, y)
        assert sf.screen_and_fit(frame[["gappy", "dose"]], y).fit.n_obs == 200
    assert result.fit.n_obs == 200 and len(result.fit.names) <= 100
    assert "dose" in result.names[result.significant]


@pytest.mark.parametrize("splits", [1, 8])
def test_an_effect_in_heterozygotes_only(backend, splits):
    rng = np.random.default_rng(11)
    X = rng.binomial(2, 0.5, (300, 200)).astype(np.int8)
    y = 1.5 * (X[:, 9] == 1) + rng.normal(size=300)
    result = sf.screen_and_fit(backend(X), y, splits=splits, keep=8)
    assert backend.host(result.screen.ranking)[0] == 9
    assert backend.host(result.significant).tolist() == [9]
    assert result.fit.names[1:3] == ["x9[T.1]", "x9[T.2]"]


@pytest.mark.parametrize("splits", [1, 4])
def test_a_true_feature_and_its_copy(backend, splits):
    X, y = genotypes()
    X[:, 30] = X[:, 0]
    result = sf.screen_and_fit(backend(X), y, splits=splits, keep=6)
    pvalue, proxy = backend.host(result.pvalue), backend.host(result.proxy)
    assert pvalue[0] < 1e-4 and pvalue[30] == 1
    assert (
        np.flatnonzero(proxy == 0).tolist() == [30] and backend.host(result.screen.proxy)[30] == 0
    )
    assert result.to_frame().proxy[30] == "x0" and "x30" in repr(result)
    unpruned = backend.host(sf.screen_and_fit(backend(X), y, splits=splits, prune=None).pvalue)
    assert unpruned[0] < 1e-3 and unpruned[30] == 1


@pytest.mark.parametrize("binary", [False, True])
def test_features_that_follow_a_covariate_neither_count_nor_crowd_out(binary):
    rng = np.random.default_rng(12)
    z = rng.normal(size=1200)
    X = rng.normal(size=(1200, 100)) + 2 * z[:, None] * (np.arange(100) > 0)
    y = X[:, 0] + 2 * z + rng.normal(size=1200)
    result = sf.screen_and_fit(X, y > 0 if binary else y, covariates=z, keep=5)
    assert result.significant.tolist() == [0]


def test_an_exact_fit_finds_only_its_feature(backend):
    X = np.random.default_rng(13).integers(0, 2, (200, 50))
    result = sf.screen_and_fit(backend(X), X[:, 3], splits=3)
    assert backend.host(result.significant).tolist() == [3]
    assert backend.host(result.pvalue)[3] < 1e-20 and np.isfinite(
        backend.host(result.log_pvalue)[3]
    )


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("clusters", [None, np.arange(200) // 4])
def test_nothing_to_select(backend, splits, clusters):
    X, y = genotypes()
    for given, keep in ((X, 0), (0 * X, None)):
        result = sf.screen_and_fit(backend(given), y, keep=keep, splits=splits, clusters=clusters)
        assert (backend.host(result.pvalue) == 1).all() and result.fit.names == ["Intercept"]
        assert "0 of 60" in repr(result) and not result.to_frame().selected.any()
        mean = y[backend.host(result.fitting_rows)].mean()
        np.testing.assert_allclose(backend.host(result.predict(backend(X[:3]))), [mean] * 3)


def test_rows_with_gaps_beside_x_are_left_out():
    X, y = genotypes()
    z, clusters = np.sin(np.arange(200.0)), np.arange(200.0) // 2
    y[:4], z[4:8], clusters[8:12] = np.nan, np.nan, np.nan
    result = sf.screen_and_fit(X, y, covariates=z, clusters=clusters, splits=3)
    rest = sf.screen_and_fit(X[12:], y[12:], covariates=z[12:], clusters=clusters[12:], splits=3)
    np.testing.assert_allclose(result.log_pvalue, rest.log_pvalue)
    assert "12 rows left out" in repr(result)


def test_the_fit_predicts_from_terms_matched_by_name():
    frame = pd.DataFrame(np.random.default_rng(15).normal(size=(200, 3)), columns=list("abc"))
    result = sf.screen_and_fit(frame, 3 * frame.c + frame.b + np.sin(np.arange(200)))
    assert result.fit.names[:3] == ["Intercept", "c", "b"]
    np.testing.assert_allclose(
        result.fit.predict(frame.iloc[result.fitting_rows]), result.fit.fitted
    )


def test_two_text_classes_count_as_0_and_1():
    X, y = genotypes()
    result = sf.screen_and_fit(X, np.where(y > 2, "yes", "no"))
    assert_same(result, sf.screen_and_fit(X, y > 2))
    assert "'yes' counts as 1" in repr(result)


def test_result_prints_pickles_and_changes_nothing(backend):
    X, y = genotypes()
    names, kept = ["<script>", *(f"g{at}" for at in range(59))], (X.copy(), y.copy())
    result = sf.screen_and_fit(backend(X), y, names=names, keep=4, splits=2)
    assert "&lt;script&gt;" in result._repr_html_() and "<script>" not in result._repr_html_()
    copy = pickle.loads(pickle.dumps(result))
    assert all(
        repr(a) == repr(b)
        for a, b in [(copy, result), (copy.fit, result.fit), (copy.screen, result.screen)]
    )
    pd.testing.assert_frame_equal(copy.to_frame(), result.to_frame())
    assert result.device == backend.device.name
    assert np.array_equal(X, kept[0]) and np.array_equal(y, kept[1])
    with pytest.raises(AttributeError):
        result.pvalue = None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.array(list("abc"))[np.arange(200) % 3]}, r"Use screen\(.*against the rest"),
        ({"y": np.arange(200) % 3, "categorical_y": True}, "two classes"),
        ({"y": np.zeros(200)}, "one value on all the 200"),
        ({"y": np.arange(200) == 0}, "all but one"),
        ({"y": np.r_[np.inf, np.arange(199.0)]}, "y.*row 0"),
        ({"y": np.arange(199)}, "200 rows but y has 199"),
        ({"y": np.r_[np.arange(9.0), [np.nan] * 191]}, r"9 rows \(of 200\)"),
        ({"X": np.where(np.arange(200) % 9, np.arange(200.0), np.inf)}, "X.*row"),
        ({"covariates": np.eye(200, 60)}, "60 covariate terms needs at least 248"),
        ({"clusters": np.arange(200) % 4}, "clusters has 4 groups"),
        ({"clusters": np.arange(200), "cov": "HC3"}, "would ignore clusters"),
        ({"cov": "CR1"}, "needs clusters"),
        ({"splits": 0}, "splits must be"),
        ({"splits": 10**9}, "at most 10,000"),
        ({"keep": 0.5}, "keep must be"),
        ({"keep": "fdr", "method": "kolmogorov"}, "needs p-values"),
        ({"prune": 2}, "prune must lie"),
    ],
)
def test_refusals(change, message):
    X, y = genotypes()
    with pytest.raises(ValueError, match=message):
        sf.screen_and_fit(**{"X": X, "y": y} | change)


def test_terms_that_describe_whole_clusters_are_limited_by_their_number():
    rng = np.random.default_rng(16)
    clusters = np.arange(480) // 16
    X = rng.normal(size=(30, 10))[clusters]
    y = X @ 0.3 ** np.arange(10) + 1e-7 * rng.normal(size=480)
    result = sf.screen_and_fit(X, y, clusters=clusters)
    assert len(result.selected) == 5 and "could bear no more terms" in repr(result)


def test_a_feature_of_whole_clusters_has_the_degrees_of_freedom_of_its_clusters():
    rng = np.random.default_rng(17)
    clusters = np.arange(800) // 20
    x = rng.lognormal(size=40)[clusters]
    y = x + 0.1 * rng.normal(size=800)
    result = sf.screen_and_fit(x, y, clusters=clusters)
    values = x[result.fitting_rows][::20]
    leverage = (values - values.mean()) ** 2 / (20 * values.var())
    statistic = (result.coef[0] / result.stderr[0]) ** 2
    # A few far clusters set the slope, and 20 copies of each row must not hide that.
    assert result.pvalue[0] > scipy.stats.f.sf(10 * statistic, 1, 1 / np.sum(leverage**2)) > 1e-25
