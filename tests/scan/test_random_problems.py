"""`scan` and `scan_hits` against statsmodels, on random mixes of options, containers and paths."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import screenfit as sf

COVS = ["classical", "HC0", "HC1", "HC2", "HC3", "guarded"]
COLUMNS = [
    lambda rng, n: rng.binomial(2, 0.3, n),
    lambda rng, n: rng.random(n) < 0.1,
    lambda rng, n: rng.poisson(0.2, n),
    lambda rng, n: rng.integers(90, 100, n),
    lambda rng, n: np.arange(n) == rng.integers(n),
    lambda rng, n: np.full(n, rng.integers(2)),
]


def draw(rng):
    rows, width, terms = rng.integers(25, 90), rng.integers(1, 6), rng.choice([0, 0, 1, 4])
    X = np.column_stack([rng.choice(COLUMNS)(rng, rows) for _ in range(width)]).astype(float)
    Z = rng.normal(size=(rows, terms)) * 10.0 ** rng.integers(-2, 3, terms) + rng.choice([0, 50])
    if terms > 1:
        Z[:, 1] = [Z[:, 1], rng.random(rows) < 0.3, 2 * Z[:, 0], Z[:, 0] + 0.01 * Z[:, 2]][rows % 4]
    Y = rng.normal(size=(rows, rng.choice([1, 2, 7]))) + 0.3 * X[:, :1]
    Y = np.where(rng.random(Y.shape[1]) < 0.3, np.median(Y, axis=0) < Y, Y)
    for values, share in ((X, 0.1), (Y, 0.1), (Z, 0.02)):
        values[rng.random(values.shape) < share * rng.integers(2)] = np.nan
    return X, Y, Z


def contain(rng, X):
    """X in some container, and the value that marks its gaps."""
    marked = np.nan_to_num(X, nan=-9)
    return [
        lambda: (X, None),
        lambda: (np.asfortranarray(X, np.float32), None),
        lambda: (X.astype(np.float16), None),
        lambda: (marked.astype(np.int8), -9),
        lambda: (np.repeat(marked.astype(np.int64), 2, axis=1)[:, ::2], -9),
        lambda: (np.ma.masked_equal(marked.astype(np.int16), -9), None),
        lambda: (sp.csr_array(X), None),
        lambda: (sp.csc_matrix(marked.astype(np.int8)), -9),
        lambda: (sp.coo_array(X.astype(np.float32)), None),
        lambda: (pd.DataFrame(X).astype({0: "Int64"}), None),
    ][rng.integers(10)]()


def by_statsmodels(x, y, Z, cov):
    """The slope, its error, the p-value and the rows."""
    from statsmodels.api import OLS

    keep = ~np.isnan(np.c_[Z, x, y]).any(axis=1)
    x, y, base = x[keep], y[keep], np.ones((keep.sum(), 1))
    for column in (*(Z[keep] - Z[keep].mean(axis=0)).T, x - x.mean()):
        left = OLS(column, base).fit().resid
        new = left @ left > 1e-18 * max(column @ column, 1)
        base = np.c_[base, left] if new else base
    if not new:
        return np.nan, np.nan, np.nan, len(y)
    model = OLS(y, base)
    fit = model.fit()
    stderr, room = fit.bse[-1], 1 - np.sum(base * model.pinv_wexog.T, axis=1)
    if cov != "classical":
        kind = cov.replace("guarded", "HC3")
        robust = getattr(fit, f"{kind}_se")[-1]
        if kind in ("HC2", "HC3") and room.min() < 1e-9:  # where statsmodels divides 0 by 0
            spread = np.where(room < 1e-9, fit.scale, fit.het_scale)
            robust = np.sqrt(model.pinv_wexog[-1] ** 2 @ spread)
        stderr = max(robust, stderr) if cov == "guarded" else robust
    if cov == "guarded" and len(x) - np.unique(x, return_counts=True)[1].max() < 5:
        return fit.params[-1], stderr, np.nan, len(y)
    test = fit.t_test(np.eye(base.shape[1])[-1], cov_p=np.eye(base.shape[1]) * stderr**2)
    return fit.params[-1], stderr, float(test.pvalue), len(y)


@pytest.mark.parametrize("seed", range(40))
def test_random_scans_equal_statsmodels(monkeypatch, seed):
    pytest.importorskip("statsmodels")
    rng = np.random.default_rng(seed)
    (X, Y, Z), cov = draw(rng), COVS[rng.integers(len(COVS))]
    data, missing_value = contain(rng, X)
    # Kernels are compiled for each dtype, so they get only those that other tests give them.
    if sp.issparse(data) or getattr(data, "dtype", None) in (np.int8, np.float32, np.float64):
        monkeypatch.setattr("screenfit._backend.dispatch.FORCED", bool(rng.integers(2)))
    monkeypatch.setattr("screenfit._backend.devices.WORK_BYTES", rng.choice([4_000, 50_000, 10**8]))
    options = {"covariates": Z, "cov": cov, "missing_value": missing_value}
    with warnings.catch_warnings(action="ignore"):
        result, hits = sf.scan(data, Y, **options), sf.scan_hits(data, Y, top=3, **options)
        expected = [[by_statsmodels(x, y, Z, cov) for y in Y.T] for x in X.T]
    found = np.stack([result.coef, result.stderr, result.pvalue, result.n_obs], axis=-1)
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-12)
    best = np.sort(result.pvalue[~np.isnan(result.pvalue)])[:3]
    np.testing.assert_allclose(hits.pvalue, best, rtol=1e-9)


@pytest.mark.parametrize("seed", range(25))
def test_default_scans_depend_on_no_container_block_or_other_column(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    X, Y, Z = draw(rng)
    Y = np.where(rng.random(Y.shape[1]) < 0.5, np.exp(2 * Y), Y)
    data, missing_value = contain(rng, X)
    with warnings.catch_warnings(action="ignore"):
        alone = [sf.scan(x, Y, covariates=Z) for x in X.T]
        monkeypatch.setattr("screenfit._backend.devices.WORK_BYTES", rng.choice([4_000, 10**8]))
        options = {"covariates": Z, "missing_value": missing_value}
        result, hits = sf.scan(data, Y, **options), sf.scan_hits(data, Y, top=3, **options)
    for name in ("coef", "stderr", "log_pvalue", "n_obs"):
        expected = np.concatenate([getattr(one, name) for one in alone])
        np.testing.assert_allclose(getattr(result, name), expected, 1e-6, 1e-9, err_msg=name)
    np.testing.assert_allclose(hits.pvalue, np.sort(result.pvalue[result.pvalue >= 0])[:3], 1e-6)
    np.testing.assert_allclose(hits.coef, result.coef[hits.feature, hits.response], 1e-6)
