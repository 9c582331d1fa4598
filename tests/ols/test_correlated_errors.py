"""Two-way clusters, Newey-West errors, and what is guarded when rows are clustered."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import screenfit as sf
from tests.ols.test_fits import sample
from tests.regression import assert_same, reference, statistics

FIRM, YEAR = np.random.default_rng(0).integers(0, [[40], [15]], (2, 400))


def two_way_covariance(X, y, weights, first, second):
    """Cameron, Gelbach and Miller's sum, with the factor of the way that has fewer clusters."""
    fit = reference(X, y, weights)
    scores = pd.DataFrame(fit.model.wexog * fit.wresid[:, None])
    first, second = first[fit.used], second[fit.used]
    sums = [scores.groupby(by).sum().to_numpy() for by in (first, second, [first, second])]
    meat = sums[0].T @ sums[0] + sums[1].T @ sums[1] - sums[2].T @ sums[2]
    count, bread = min(map(len, sums)), fit.normalized_cov_params
    return bread @ meat @ bread * count / (count - 1) * (fit.nobs - 1) / fit.df_resid, count - 1


@pytest.mark.parametrize("work_space", [1 << 28, 20_000])
def test_two_way_clusters(backend, limit_work_space, monkeypatch, work_space):
    limit_work_space(work_space, divides=work_space < 10**8)
    monkeypatch.setattr("screenfit._linear.fit.CHEAP_MEATS", 0)
    X, y, settings = sample(rows=400, responses=(5,), gaps=0.01, weights=True)
    fit = sf.ols(backend(X), backend(y), clusters=[FIRM, YEAR], **settings)
    expected, df = two_way_covariance(X, y[:, 4], settings["weights"], FIRM, YEAR)
    assert_allclose(backend.host(fit.stderr)[:, 4] ** 2, expected.diagonal())
    assert_allclose(backend.host(fit.vcov)[4], expected)
    test, slopes = fit.f_test([1, 2]), backend.host(fit.coef)[1:3, 4]
    statistic = slopes @ np.linalg.solve(expected[1:3, 1:3], slopes) / 2
    assert_allclose(backend.host(test.statistic)[4], statistic)
    assert backend.host(test.df_denom)[4] == df == 14


def test_every_way_to_give_two_clusterings():
    X, y, _ = sample(rows=400, columns=1)
    frame = pd.DataFrame({"x": X[:, 0], "y": y, "firm": [f"f{one}" for one in FIRM], "year": YEAR})
    expected = two_way_covariance(X, y, None, FIRM, YEAR)[0]
    for clusters in (
        ["firm", "year"],
        ("year", "firm"),
        ["firm", YEAR],
        frame[["firm", "year"]],
        [frame.firm, frame.year],
        (list(FIRM), list(YEAR)),
        np.c_[FIRM, YEAR],
        {"a": FIRM, "b": YEAR},
    ):
        fit = sf.ols("y ~ x", frame, clusters=clusters)
        assert_allclose(fit.vcov, expected)
    assert "400 rows in 40 and 15 clusters" in repr(fit)
    assert sf.ols(frame, "y", clusters=["firm", "year"]).names == ["Intercept", "x"]
    half = np.arange(400) % 2 == 1
    fit = sf.ols(X, y, clusters=[FIRM, YEAR], by=half)
    assert_allclose(
        fit.vcov[1], two_way_covariance(X[half], y[half], None, FIRM[half], YEAR[half])[0]
    )
    with pytest.warns(sf.ScreenfitWarning, match="gives two fits"):
        sf.ols(X, y, clusters=np.stack([FIRM, YEAR]))
    for inputs, clusters, message in (
        ((X, y), [FIRM, YEAR, half], "one or two sets of labels"),
        ((X, y), [FIRM, YEAR[1:]], r"clusters\[1\] has 399"),
        ((np.stack([X, X]), y), [FIRM, YEAR], "there are two fits"),
        ((frame, "y"), ["firm", "firm"], "twice"),
        ((frame.x, frame.y), [frame.firm[::-1], frame.year], "indexes"),
    ):
        with pytest.raises(ValueError, match=message):
            sf.ols(*inputs, clusters=clusters)


def newey_west(X, y, weights, lags):
    plain = reference(X, y, weights)
    return plain.model.fit(cov_type="HAC", cov_kwds={"maxlags": lags}, use_t=True)


@pytest.mark.parametrize("lags", [0, 1, 7, 500])
@pytest.mark.parametrize("work_space", [1 << 28, 20_000])
def test_newey_west_equals_statsmodels(backend, limit_work_space, work_space, lags):
    limit_work_space(work_space, divides=work_space < 10**8)
    X, y, settings = sample((2,), 300, responses=(2,), gaps=0.02, weights=True)
    weights = settings["weights"]
    fit = sf.ols(backend(X), backend(y), weights=backend(weights), cov="HAC", lags=lags)
    expected = newey_west(X[1], y[1, :, 1], weights[1], lags)
    assert_same(statistics(fit, backend.host), expected, (1,), (1,), 1e-7)


def test_newey_west_keeps_the_order_within_groups(monkeypatch):
    monkeypatch.setattr("screenfit._linear.fit.CHEAP_MEATS", 0)
    X, y, _ = sample(rows=400, responses=(6,))
    fit, rows = sf.ols(X, y, by=YEAR % 3, cov="HAC", lags=3), YEAR % 3 == 2
    assert_allclose(fit.stderr[2, :, 5], newey_west(X[rows], y[rows, 5], None, 3).bse)
    assert "HAC errors with 3 lags" in repr(fit)


def test_guarded_allows_for_random_cluster_effects(backend):
    """The variances within and between clusters match two sums of squares to their means."""
    X, y, settings = sample(rows=400, weights=True)
    X[:, 0], weights = FIRM % 5 == 0, settings["weights"] + 0.1
    y = y + np.random.default_rng(4).normal(0, 2, 40)[FIRM]
    fit = sf.ols(backend(X), backend(y), weights=backend(weights), clusters=FIRM, cov="guarded")
    plain = reference(X, y, weights)
    pull, members = np.linalg.pinv(plain.model.wexog), np.eye(40)[FIRM] * weights[:, None] ** 0.5
    left = members.T @ (members - plain.model.wexog @ pull @ members)
    trace, squares = np.trace(left), np.sum(left**2)
    sums = [plain.ssr, np.sum((members.T @ plain.wresid) ** 2)]
    within, between = np.linalg.solve([[plain.df_resid, trace], [trace, squares]], sums)
    moulton = np.sqrt(within * np.sum(pull**2, 1) + between * np.sum((pull @ members) ** 2, 1))
    others = [reference(X, y, weights, *one).bse for one in ((), ("HC3",), (None, FIRM))]
    assert (moulton > np.max(others, axis=0)).any()
    assert_allclose(backend.host(fit.stderr), np.max([moulton, *others], axis=0))
    assert backend.host(fit.f_test([1]).df_denom) == round(trace**2 / squares)


@pytest.mark.parametrize(("cov", "least"), [("CR1", 2), ("guarded", 5)])
@pytest.mark.parametrize("work_space", [1 << 28, 20_000])
def test_a_term_needs_enough_clusters(backend, limit_work_space, work_space, cov, least):
    limit_work_space(work_space, divides=work_space < 10**8)
    X, y, _ = sample(rows=400, columns=6)
    X[:, :5] = np.c_[FIRM == 9, FIRM < 2, FIRM < 36, FIRM % 8 == 1, (FIRM == 20) * X[:, 4]]
    fit = sf.ols(backend(X), backend(y), clusters=FIRM, cov=cov)
    rare = [count < least for count in (40, 1, 2, 4, 5, 1, 40)]
    assert np.isnan(backend.host(fit.pvalue)).tolist() == rare
    assert np.isnan(backend.host(fit.anova().pvalue)).tolist() == rare[1:]
    assert f"fewer than {least} clusters differ" in repr(fit)


@pytest.mark.parametrize("cov", ["CR1", "guarded"])
def test_dummies_of_the_clusters_get_no_p_value(monkeypatch, cov):
    X, y, _ = sample(rows=400, columns=1)
    X = np.c_[X, FIRM[:, None] == np.arange(1, 40)]
    dense = sf.ols(X, y, clusters=FIRM, cov=cov)
    monkeypatch.setattr("screenfit._backend.devices.WORK_BYTES", 200_000)
    sparse = sf.ols(scipy.sparse.csr_array(X), y, clusters=FIRM, cov=cov)
    assert sparse._inputs().sparse_entries and np.isnan(sparse.pvalue[2:]).all()
    assert_allclose(sparse.pvalue[1:], dense.pvalue[1:], 1e-5)
    assert np.isnan(dense.stderr[2:]).all() == (cov == "guarded")
    errors = [reference(X, y, None, *one).bse[1] for one in ((None, FIRM), (), ("HC3",))]
    assert_allclose(dense.stderr[1], errors[0] if cov == "CR1" else max(errors), 1e-5)


@pytest.mark.parametrize("level", "abc")
def test_a_level_in_one_cluster_is_rare_even_as_the_reference(level):
    others = np.array([one for one in "abc" if one != level])
    frame = {"y": sample(rows=400)[1], "g": np.where(FIRM == 3, level, others[FIRM % 2])}
    fit = sf.ols("y ~ g", frame, clusters=FIRM)
    assert np.isnan(fit.pvalue[1:]).tolist() == [level in "ab", level in "ac"]
    assert np.isnan(fit.f_test("g").pvalue)


@pytest.mark.parametrize(("cov", "few"), [("CR1", 1), ("guarded", 4)])
def test_few_control_clusters_are_as_rare_as_few_treated_ones(backend, cov, few):
    options = {"cov": cov, "clusters": FIRM, "device": backend.device}
    for count in (few, few + 1):
        for treated in (count > FIRM, count <= FIRM):
            frame = {"y": sample(rows=400)[1], "treated": treated, "post": YEAR > 6}
            fit = sf.ols("y ~ treated * post", frame, **options)
            assert np.isnan(fit["treated:post"].pvalue) == (count == few)


def test_guarded_holds_its_size_and_keeps_its_power_with_few_treated_clusters():
    random, clusters = np.random.default_rng(0), np.arange(200) // 5
    noise = random.normal(size=(200, 4000)) + random.normal(size=(40, 4000))[clusters]
    x = 1.0 * (clusters < 5)

    def share(y, **options):
        return np.mean(sf.ols(x, y, clusters=clusters, **options).pvalue[1] < 0.05)

    assert share(noise, cov="guarded") < 0.055 < 0.09 < share(noise)
    y = noise + 1.8 * x[:, None]
    exact = sf.ols(x[::5], y.reshape(40, 5, -1).mean(axis=1))  # the t test of the clusters' means
    assert share(y, cov="guarded") > 0.9 * np.mean(exact.pvalue[1] < 0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "HAC"}, "needs lags"),
        ({"lags": 2}, "is for cov='HAC'"),
        ({"cov": "HAC", "lags": -1}, "whole number"),
        ({"cov": "HAC", "lags": 2, "clusters": FIRM}, "would ignore clusters"),
    ],
)
def test_bad_options_get_a_clear_error(options, message):
    with pytest.raises(ValueError, match=message):
        sf.ols(*sample(rows=400)[:2], **options)


@pytest.mark.parametrize(("treated", "size"), [(5, 0.12), (10, 0.08), (20, 0.05)])
def test_the_stated_size_of_guarded_tests_when_treated_clusters_vary_more(treated, size):
    random, clusters = np.random.default_rng(0), np.arange(200) // 5
    noise = random.normal(size=(200, 8000)) + random.normal(size=(40, 8000))[clusters]
    x = 1.0 * (clusters < treated)
    fit = sf.ols(x, noise * (1 + x[:, None]), clusters=clusters, cov="guarded")
    assert abs(np.mean(fit.pvalue[1] < 0.05) - size) < 0.01


def test_guarded_errors_of_many_responses_equal_those_of_each(backend, monkeypatch):
    monkeypatch.setattr("screenfit._linear.fit.CHEAP_MEATS", 0)
    X, y, _ = sample(rows=400, responses=(5,))
    y = y + np.random.default_rng(1).normal(size=(40, 5))[FIRM]
    X[:, 0] = FIRM % 5 == 0
    many, one = (sf.ols(backend(X), backend(v), clusters=FIRM, cov="guarded") for v in (y, y[:, 4]))
    assert_allclose(backend.host(many.stderr)[:, 4], backend.host(one.stderr))


def test_rare_terms_are_found_where_the_first_rows_share_a_cluster(backend, limit_work_space):
    limit_work_space(100_000)
    (X, y, _), clusters = sample(rows=3600), np.arange(3600) // 300
    X[:, 0], X[:, 1] = clusters < 4, clusters < 5
    fit = sf.ols(backend(X), backend(y), clusters=clusters, cov="guarded")
    assert np.isnan(backend.host(fit.pvalue)).tolist() == [False, True, False, False]
