"""statsmodels as the reference for one fit, and loaders for the regression data sets."""

import re

import numpy as np
import pandas as pd
import statsmodels.api as sm
from numpy.testing import assert_allclose

BY_TERM = {"coef": "params", "stderr": "bse", "tvalue": "tvalues", "pvalue": "pvalues"}
BY_FIT = {
    "n_obs": "nobs",
    "df_resid": "df_resid",
    "rss": "ssr",
    "r2": "rsquared",
    "adj_r2": "rsquared_adj",
    "aic": "aic",
    "bic": "bic",
    "log_likelihood": "llf",
    "fvalue": "fvalue",
    "f_pvalue": "f_pvalue",
}


# The correct digits that each NIST problem's coefficients must have.
LEAST_DIGITS = {
    "Norris": 12.5,
    "Pontius": 12,
    "NoInt1": 14,
    "NoInt2": 14,
    "Filip": 6.5,  # some orders of the rows round less luckily, and give under 7
    "Longley": 12.5,
    "Wampler1": 9,
    "Wampler2": 12.5,
    "Wampler3": 9,
    "Wampler4": 7.5,
    "Wampler5": 5.5,
}


def reference(X, y, weights=None, cov=None, clusters=None, intercept=True):
    """The statsmodels fit of the complete rows, with `used` saying which they are."""
    weights = np.ones(len(y)) if weights is None else weights
    used = ~np.isnan(X).any(axis=1) & ~np.isnan(y) & (weights > 0)
    design = np.column_stack([np.ones(len(y))] * intercept + [X])
    model = sm.WLS(y[used], design[used], weights[used], hasconst=intercept)
    if clusters is None:
        fit = model.fit(cov_type=cov or "nonrobust", use_t=True)
    else:
        groups = np.unique(clusters[used], return_inverse=True)[1]
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True)
    fit.used = used
    return fit


def statistics(fit, host):
    """Every statistic of a fit that has a value for each term or fit, on the host."""
    found = {name: host(getattr(fit, name)) for name in (*BY_TERM, *BY_FIT, "sigma", "vcov")}
    return found | {"interval": host(fit.conf_int(0.9)), "log_pvalue": host(fit.log_pvalue)}


def assert_same(found, expected, fit=(), response=(), rtol=1e-8):
    """Compare one fit among `statistics` with a `reference`."""
    each_term = (*fit, slice(None), *response)
    for ours, theirs in BY_TERM.items():
        assert_allclose(found[ours][each_term], getattr(expected, theirs), rtol, err_msg=ours)
    for ours, theirs in BY_FIT.items():
        assert_allclose(found[ours][*fit, *response], getattr(expected, theirs), rtol, err_msg=ours)
    assert_allclose(found["sigma"][*fit, *response], np.sqrt(expected.scale), rtol)
    assert_allclose(found["vcov"][*fit, *response], expected.cov_params(), rtol, atol=1e-13)
    assert_allclose(found["interval"][each_term], expected.conf_int(0.1), rtol)
    assert_allclose(np.exp(found["log_pvalue"][each_term]), expected.pvalues, rtol)


def prostate(folder):
    """The standardised predictors and lpsa, for the training rows and for the test rows."""
    table = pd.read_csv(folder / "prostate/prostate.data", sep=r"\s+")
    train, predictors = table.pop("train") == "T", table.columns[:8]
    table[predictors] = (table[predictors] - table[predictors].mean()) / table[predictors].std()
    return table[train], table[~train]


def nist(folder, name):
    """X, y, whether there is an intercept, and the certified coef, stderr and sigma."""
    lines = (folder / "nist" / f"{name}.dat").read_text().splitlines()
    certified = np.array([line.split()[1:] for line in lines if re.match(r"\s+B\d+ ", line)], float)
    sigma = next(
        match for line in lines if (match := re.match(r"\s+Standard Deviation +(\S+)", line))
    )
    table = np.loadtxt(lines[60:])
    X, intercept = table[:, 1:], not name.startswith("NoInt")
    if X.shape[1] == 1:
        X = X ** np.arange(1, len(certified) + 1 - intercept)
    return X, table[:, 0], intercept, (*certified.T, float(sigma[1]))


def digits(found, certified):
    """The fewest correct digits, from 0 to 15. Where 0 is certified, the error is absolute."""
    error = np.abs(found - certified) / np.where(certified == 0, 1, np.abs(certified))
    return float(np.clip(-np.log10(np.maximum(np.nan_to_num(error, nan=1), 1e-15)), 0, 15).min())
