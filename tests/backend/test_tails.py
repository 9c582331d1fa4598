import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.multitest import multipletests

from screenfit._backend.tails import chi2_log_tail, f_tail, t_quantile, t_tail
from screenfit._stats.multiplicity import adjust


def test_chi2_tail_matches_mpmath_far_past_underflow(backend):
    grid = np.meshgrid([0, 1e-3, 0.7, 9, 45, 700, 3000, 2e5, 1e9], [1, 2, 3, 4, 19, 40, 41, 999.0])
    statistic, df = (one.ravel() for one in grid)
    expected = [
        float(mpmath.log(mpmath.gammainc(k / 2, x / 2, regularized=True)))
        for x, k in zip(statistic, df, strict=True)
    ]
    with backend.device.activate():
        found = chi2_log_tail(backend(statistic), backend(df))
    assert_allclose(backend.host(found), expected, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("df", [1, 4, 58, 989, 1e6])
def test_t_tail_matches_scipy(backend, kernels, df):
    t = np.array([0, 1e-6, -0.3, 1, 1.96, -7, 30, np.nan, np.inf])
    with backend.device.activate():
        pvalue, log_pvalue = map(backend.host, t_tail(backend(t), float(df)))
        expected = 2 * stats.t.sf(abs(t), df)
        assert_allclose(pvalue, expected, rtol=1e-8)
        assert_allclose(log_pvalue, np.log(expected), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(("f", "top", "bottom"), [(1e4, 1, 5000), (1e200, 3, 20), (300, 50, 1e4)])
def test_f_tail_has_a_finite_log(backend, f, top, bottom):
    x = mpmath.mpf(bottom) / (bottom + top * mpmath.mpf(f))
    expected = mpmath.log(mpmath.betainc(bottom / 2, top / 2, 0, x, regularized=True))
    with backend.device.activate():
        pvalue, log_pvalue = f_tail(backend([float(f)]), float(top), float(bottom))
    assert backend.host(pvalue)[0] == 0
    assert_allclose(backend.host(log_pvalue), float(expected), rtol=1e-10)


def test_t_quantile(backend):
    df = np.array([[3.0, 58], [3, 1e4]])
    assert_allclose(backend.host(t_quantile(0.975, backend(df))), stats.t.ppf(0.975, df))


def test_adjustment_skips_nan(backend):
    assert_allclose(backend.host(adjust(backend([0.01, np.nan, 0.04]), "bh")), [0.02, np.nan, 0.04])


@pytest.mark.parametrize(("ours", "theirs"), [("bh", "fdr_bh"), ("holm",) * 2, ("bonferroni",) * 2])
def test_adjustment_matches_statsmodels(backend, ours, theirs):
    pvalue = np.round(np.random.default_rng(0).random(2000) ** 6, 5)
    expected = multipletests(pvalue, method=theirs)[1]
    assert_allclose(backend.host(adjust(backend(pvalue), ours)), expected, rtol=1e-12)


def test_t_tail_matches_mpmath_everywhere(backend, kernels):
    t = np.array([0, 1e-9, 0.02, -0.7, 1.3, 2.5, 4, -6, 11, 38, 90, 2e3, 1e7, 1e60])[:, None]
    df = np.array([1, 2, 2.5, 7, 15, 16, 17, 94, 989, 4988.0])
    with mpmath.workdps(40):
        exact = [
            mpmath.betainc(k / 2, 0.5, 0, k / (k + mpmath.mpf(one) ** 2), regularized=True)
            for one in t[:, 0]
            for k in df
        ]
        expected = np.reshape([float(mpmath.log(one)) for one in exact], (len(t), -1))
    with backend.device.activate():
        pvalue, log_pvalue = map(backend.host, t_tail(backend(t + 0 * df), backend(df)))
        assert np.isnan(backend.host(t_tail(backend([1.0, 9.0]), np.nan)[0])).all()
    assert_allclose(log_pvalue, expected, rtol=1e-11, atol=1e-12)
    assert_allclose(pvalue, np.exp(expected), rtol=1e-10, atol=1e-300)
