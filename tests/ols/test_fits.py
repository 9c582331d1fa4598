"""Single, many-response, stacked and grouped fits, each against statsmodels."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.stats.outliers_influence import OLSInfluence

import screenfit as sf
from tests.regression import assert_same, reference, statistics

SETTINGS = {
    "classical": {},
    "no intercept": {"intercept": False},
    "weights": {"weights": True},
    "HC0": {"cov": "HC0"},
    "HC1": {"cov": "HC1", "weights": True},
    "HC2": {"cov": "HC2", "intercept": False},
    "HC3": {"cov": "HC3", "weights": True},
    "clusters": {"clusters": True},
    "weighted clusters": {"clusters": True, "weights": True},
}


def sample(batch=(), rows=60, columns=3, responses=(), gaps=0.0, seed=0, **settings):
    """X, y and the options, with weights and clusters drawn for each fit."""
    random = np.random.default_rng(seed)
    X = random.normal(2, 3, (*batch, rows, columns))
    signal = 0.1 * X.sum(axis=-1).reshape(*batch, rows, *(1,) * len(responses))
    y = signal + random.standard_t(5, (*batch, rows, *responses))
    X[random.random(X.shape) < gaps / columns] = np.nan
    y[random.random(y.shape) < gaps] = np.nan
    if settings.get("weights"):
        settings["weights"] = random.gamma(2, size=(*batch, rows)) * (random.random(rows) > 0.1)
    if settings.get("clusters"):
        settings["clusters"] = 7 * random.integers(0, 14, (*batch, rows))
    return X, y, settings


def on(backend, settings):
    return {name: backend(one) if np.ndim(one) else one for name, one in settings.items()}


def cut(settings, index):
    return {name: one[index] if np.ndim(one) else one for name, one in settings.items()}


def check_all(backend, fit, X, y, settings):
    """Compare every fit of a stack, and every response, with its own reference."""
    found = statistics(fit, backend.host)
    residuals, fitted = backend.host(fit.residuals), backend.host(fit.fitted)
    for at in np.ndindex(X.shape[:-2]):
        for response in np.ndindex(y.shape[X.ndim - 1 :]):
            rows = (*at, slice(None), *response)
            expected = reference(X[at], y[rows], **cut(settings, at))
            assert_same(found, expected, at, response)
            assert_allclose(residuals[rows][expected.used], expected.resid, atol=1e-11)
            assert_allclose(fitted[rows][expected.used], expected.fittedvalues, atol=1e-11)
            missing = np.isnan(X[at]).any(axis=1) | np.isnan(y[rows])
            assert (np.isnan(residuals[rows]) == missing).all()


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    "shape",
    [{}, {"responses": (5,), "gaps": 0.02}, {"batch": (2, 2), "gaps": 0.05}],
    ids=["single", "responses", "stack"],
)
def test_fits_equal_statsmodels(backend, kernels, shape, setting):
    X, y, settings = sample(**shape, **SETTINGS[setting])
    check_all(backend, sf.ols(backend(X), backend(y), **on(backend, settings)), X, y, settings)


@pytest.mark.parametrize("setting", ["classical", "HC3", "weighted clusters"])
@pytest.mark.parametrize("responses", [(), (2,)], ids=["one", "two"])
def test_groups_equal_statsmodels(backend, kernels, setting, responses):
    sizes = [90, 31, 33, 34, 200]
    X, y, settings = sample(rows=sum(sizes), responses=responses, gaps=0.02, **SETTINGS[setting])
    by = np.random.default_rng(1).permutation(np.repeat([40, 10, 30, 20, 50], sizes))
    fit = sf.ols(backend(X), backend(y), by=backend(by), **on(backend, settings))
    assert fit.groups.tolist() == [10, 20, 30, 40, 50]
    found, residuals = statistics(fit, backend.host), backend.host(fit.residuals)
    for at, label in enumerate(fit.groups):
        for response in np.ndindex(responses):
            rows = (by == label, *response)
            expected = reference(X[rows[0]], y[rows], **cut(settings, rows[0]))
            assert_same(found, expected, (at,), response)
            assert_allclose(residuals[rows][expected.used], expected.resid, atol=1e-11)


@pytest.mark.parametrize("setting", ["classical", "HC3", "weighted clusters"])
@pytest.mark.parametrize(
    "shape",
    [
        {"rows": 400, "gaps": 0.02},
        {"rows": 30, "responses": (40,)},
        {"rows": 300, "batch": (2,), "responses": (3,), "gaps": 0.01},
        {"batch": (9,), "rows": 40},
    ],
    ids=["tall", "responses", "tall stack", "stack"],
)
def test_blocks_change_nothing(backend, limit_work_space, shape, setting):
    limit_work_space(30_000)
    X, y, settings = sample(**shape, **SETTINGS[setting])
    check_all(backend, sf.ols(backend(X), backend(y), **on(backend, settings)), X, y, settings)


@pytest.mark.parametrize("grouped", [False, True])
def test_more_clusters_than_a_table_holds(backend, limit_work_space, grouped):
    limit_work_space(20_000)
    X, y, _ = sample(rows=2000, gaps=0.01)
    clusters, by = np.random.default_rng(2).integers(0, 900, 2000), np.arange(2000) % 2
    fit = sf.ols(backend(X), backend(y), clusters=clusters, by=by if grouped else None)
    rows = by == 1 if grouped else slice(None)
    expected = reference(X[rows], y[rows], clusters=clusters[rows])
    assert_allclose(backend.host(fit.pvalue).reshape(-1, 4)[-1], expected.pvalues, 1e-8)


@pytest.mark.parametrize("setting", ["HC1", "HC3", "clusters"])
def test_robust_covariances_of_many_responses_come_on_demand(
    backend, kernels, monkeypatch, setting
):
    monkeypatch.setattr("screenfit._linear.fit.CHEAP_MEATS", 0)
    X, y, settings = sample(responses=(7,), **SETTINGS[setting])
    fit = sf.ols(backend(X), backend(y), **on(backend, settings))
    assert fit._estimates.response.meats is None
    check_all(backend, fit, X, y, settings)


@pytest.mark.parametrize("work_space", [1 << 28, 12_000])
def test_responses_with_the_same_gaps_share_a_factor(backend, limit_work_space, work_space):
    limit_work_space(work_space, divides=work_space < 10**8)
    X, y, _ = sample(responses=(24,))
    y[3, 12:] = np.nan
    y[5:9, [1, 3]] = y[20, 7] = np.nan
    fit = sf.ols(backend(X), backend(y))
    assert fit._estimates.design.factor.shape == (1, 4, 4, 4)
    check_all(backend, fit, X, y, {})
    assert_allclose(np.nansum(backend.host(fit.leverage), axis=0), 4)


@pytest.mark.parametrize("setting", ["HC3", "weighted clusters"])
@pytest.mark.parametrize(("columns", "responses"), [(7, 1), (8, 9), (23, 2), (3, 37)])
def test_wide_designs_and_many_responses(
    backend, kernels, monkeypatch, setting, columns, responses
):
    monkeypatch.setattr("screenfit._linear.fit.CHEAP_MEATS", 0)
    X, y, settings = sample((), 301, columns, (responses,), **SETTINGS[setting])
    expected = reference(X, y[:, -1], **settings)
    for order in "CF":
        inputs = (backend(np.asarray(one, order=order)) for one in (X, y))
        fit = sf.ols(*inputs, **on(backend, settings))
        assert_allclose(backend.host(fit.tvalue)[:, -1], expected.tvalues)


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
@pytest.mark.parametrize(
    "shape", [{"rows": 700}, {"batch": (3,), "responses": (6,)}], ids=["tall", "stack"]
)
def test_forced_solvers(backend, limit_work_space, solver, shape):
    limit_work_space(60_000)
    X, y, settings = sample(**shape, weights=True)
    fit = sf.ols(backend(X), backend(y), solver=solver, **on(backend, settings))
    check_all(backend, fit, X, y, settings)


def test_batch_axes_broadcast(backend):
    X, y, _ = sample(batch=(2, 3))
    weights = np.random.default_rng(0).random((3, 60))
    fit = sf.ols(backend(X[:, :1]), backend(y[0]), weights=backend(weights))
    spread = [np.broadcast_to(*one) for one in ((X[:, :1], X.shape), (y[0], y.shape))]
    check_all(backend, fit, *spread, {"weights": np.broadcast_to(weights, y.shape)})
    assert sf.ols(backend(X), backend(y[0, 0])).coef.shape == (2, 3, 4)
    assert sf.ols(backend(X[0, 0]), backend(y[..., None])).coef.shape == (2, 3, 4, 1)
    assert sf.ols(backend(X[0, 0]), backend(y[0, 0]), weights=backend(weights)).coef.shape == (3, 4)
    assert sf.ols(backend(X[0, 0, :, 0]), backend(y[0, 0, :, None])).coef.shape == (2, 1)


def test_influence_equals_statsmodels(backend):
    import statsmodels.api as sm

    X, y, settings = sample(batch=(2,), responses=(2,), weights=True)
    weights = settings["weights"] + 0.1
    fit = sf.ols(backend(X), backend(y), weights=backend(weights))
    root = np.sqrt(weights[1])
    expected = OLSInfluence(sm.OLS(root * y[1, :, 1], root[:, None] * sm.add_constant(X[1])).fit())
    assert_allclose(backend.host(fit.leverage)[1], expected.hat_matrix_diag)
    for ours, theirs in (
        (fit.standardized_residuals, expected.resid_studentized_internal),
        (fit.studentized_residuals, expected.resid_studentized_external),
        (fit.cooks_distance, expected.cooks_distance[0]),
    ):
        assert_allclose(backend.host(ours)[1, :, 1], theirs)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_sparse_equals_dense(backend, limit_work_space, layout):
    limit_work_space(100_000)
    X = scipy.sparse.random(600, 6, 0.1, layout, rng=0)
    y = np.random.default_rng(0).normal(size=600)
    fit = sf.ols(backend.sparse(X), y, cov="HC1", device=backend.device)
    host = backend.host if backend.device.kernels == "cuda" else np.asarray
    assert_same(statistics(fit, host), reference(X.toarray(), y, cov="HC1"))
    grouped = sf.ols(backend.sparse(X), y, by=np.arange(600) % 2, device=backend.device)
    assert_allclose(host(grouped.coef)[1], reference(X.toarray()[1::2], y[1::2]).params)


def test_many_thin_columns(backend, kernels):
    X = scipy.sparse.random(1500, 130, 0.02, "csr", rng=0)
    _, y, settings = sample(rows=1500, responses=(2,), weights=True)
    y[5] = np.nan
    fit = sf.ols(X, y, device=backend.device, **settings)
    assert_allclose(fit.tvalue[:, 1], reference(X.toarray(), y[:, 1], **settings).tvalues)


def test_host_data_run_on_another_device_and_come_back(backend):
    X, y, settings = sample(batch=(3,), gaps=0.02, clusters=True)
    fit = sf.ols(X, y, device=backend.device, **settings)
    assert fit.device == backend.device.name
    assert isinstance(fit.coef, np.ndarray)
    expected = reference(X[2], y[2], **cut(settings, 2))
    assert_same(statistics(fit, np.asarray), expected, (2,))
    assert_allclose(fit.residuals[2][expected.used], expected.resid, atol=1e-11)


@given(
    seed=st.integers(0, 1000),
    columns=st.integers(1, 14),
    scales=st.lists(st.integers(-60, 60), min_size=15, max_size=15),
)
def test_units_and_row_order_change_no_t_value(backend, seed, columns, scales):
    X, y, _ = sample(columns=columns, seed=seed)
    order, scales = np.random.default_rng(seed).permutation(60), 10.0 ** np.array(scales)
    fit = sf.ols(backend(X[order] * scales[:columns]), backend(y[order] * scales[-1]))
    assert_allclose(backend.host(fit.tvalue), reference(X, y).tvalues, 1e-8, 1e-11)


def test_guarded_takes_the_larger_error_and_p_value(backend, kernels):
    X, y, _ = sample(batch=(6,))
    fit = sf.ols(backend(X), backend(y), cov="guarded")
    errors = [[reference(X[at], y[at], cov=cov).bse for at in range(6)] for cov in (None, "HC3")]
    assert_allclose(backend.host(fit.stderr), np.maximum(*errors))
    assert_allclose(backend.host(fit.vcov).diagonal(0, 1, 2), backend.host(fit.stderr) ** 2)
    joint = [
        max(reference(X[at], y[at], cov=cov).f_test(np.eye(4)[1:3]).pvalue for cov in (None, "HC3"))
        for at in range(6)
    ]
    assert_allclose(backend.host(fit.f_test([1, 2]).pvalue), joint)


@pytest.mark.parametrize("work_space", [1 << 28, 8_000])
def test_guarded_gives_no_p_value_to_a_rare_term(backend, limit_work_space, work_space):
    limit_work_space(work_space, divides=work_space < 10**8)
    X, y, _ = sample(batch=(3,), rows=120, columns=4)
    X[1:, :, :3] = 2.0
    X[1:, 7, 0] = X[1:, :4, 1] = X[1:, 50:55, 2] = 3.0
    y[2, 50] = np.nan
    fit = sf.ols(backend(X), backend(y), cov="guarded")
    assert np.isnan(backend.host(fit.pvalue)).tolist() == [
        [False] * 5,
        [False, True, True, False, False],
        [False, True, True, True, False],
    ]
    assert np.isnan(backend.host(fit.f_test([3, 4]).pvalue)).tolist() == [False, False, True]
    # Row 7 has leverage 1, so s^2 stands in for its residual.
    plain = reference(X[1], y[1])
    influence = np.linalg.pinv(plain.model.exog)
    leverage = np.einsum("ij,ji->i", plain.model.exog, influence)
    spread = np.where(np.arange(120) == 7, plain.scale, (plain.resid / (1 - leverage + 1e-99)) ** 2)
    assert_allclose(
        backend.host(fit.stderr)[1], np.maximum(plain.bse, np.sqrt(influence**2 @ spread))
    )
