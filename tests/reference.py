"""Plain, slow statistics of one feature, to check against."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from screenfit._backend.devices import to_host


def crosstab(x, y):
    present = ~(pd.isna(x) | pd.isna(y))
    return stats.contingency.crosstab(np.asarray(x)[present], np.asarray(y)[present]).count


def g_and_df(x, y, statistic="log-likelihood"):
    table = crosstab(x, y)
    if min(table.shape) < 2:
        return 0.0, 0
    test = stats.chi2_contingency(table, correction=False, lambda_=statistic)
    return test.statistic, test.dof


def from_table(table):
    """An x and a y with the given levels x classes counts."""
    table = np.asarray(table)
    level, klass = np.indices(table.shape)
    return np.repeat(level.ravel(), table.ravel()), np.repeat(klass.ravel(), table.ravel())


def assert_same_screen(found, expected, same_order=True):
    """Labels in no order have no mean, so `enriched` can differ from that of their codes."""
    for name in ("df", "n_obs", "n_levels", "binned", "ranking", "selected"):
        assert_array_equal(to_host(getattr(found, name)), to_host(getattr(expected, name)), name)
    for name in ("score", "statistic", "log_pvalue"):
        ours, theirs = (to_host(getattr(one, name)) for one in (found, expected))
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12, err_msg=name)
    if same_order:
        assert_array_equal(found.enriched, expected.enriched)


def mixed_columns(seed=0, rows=300):
    """Floats of every kind that the reading rule tells apart, and three classes."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, rows)
    rare = rng.random((rows, 6)) < 0.12
    X = np.column_stack(
        [
            rng.integers(0, 3, (rows, 30)),
            (rng.random(rows) < 0.2 + 0.2 * y),
            rng.choice([-4, 0, 7, 90], rows),
            rng.normal(y[:, None] / 3, 1, (rows, 2)),
            rng.integers(18, 91, rows),
            rare * rng.normal(1, 2, (rows, 6)),
            np.zeros(rows),
            np.full(rows, 2.5),
            np.full(rows, np.nan),
        ]
    )
    X[:, ::4][rng.random(X[:, ::4].shape) < 0.05] = np.nan
    return X, y


def firth(design, y):
    """Firth's logistic estimates, by direct maximisation of the penalised likelihood."""
    from scipy.optimize import minimize

    def loss(coef):
        log_odds = design @ coef
        weights = np.exp(-np.logaddexp(0, log_odds) - np.logaddexp(0, -log_odds))
        penalty = np.linalg.slogdet(design.T * weights @ design)[1] / 2
        return np.sum(np.logaddexp(0, log_odds) - y * log_odds) - penalty

    return minimize(loss, np.zeros(design.shape[1]), jac="3-point", options={"gtol": 1e-8}).x
