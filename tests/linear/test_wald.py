"""The minor count, and tests of sets of coefficients in a stack of fits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import screenfit as sf
from screenfit._linear import minor_count, wald
from tests.ols.test_fits import sample
from tests.regression import reference


@pytest.mark.parametrize("enough", [2, 5])
def test_minor_count_equals_a_plain_loop(backend, enough):
    random = np.random.default_rng(0)
    x = (random.random((60, 80)) < np.linspace(0, 0.2, 80)) * random.integers(1, 3, (60, 80)) + 7.0
    x[random.random(x.shape) < 0.1] = np.nan
    x[:, 3], x[:3, 4] = np.nan, 1.0
    present = (one[one == one] for one in x.T)
    expected = [min(((one != value).sum() for value in one), default=0) for one in present]
    found = minor_count(backend(x), enough)
    assert backend.host(found).tolist() == np.minimum(expected, enough).tolist()


@pytest.mark.parametrize("cov", ["classical", "HC3", "CR1"])
def test_sets_of_columns_are_tested_in_each_fit(backend, cov):
    X, y, _ = sample(batch=(2,), rows=120, columns=4)
    X[1, :, 3], y[1, 100:] = 0, np.nan
    weights, clusters = np.linspace(1, 2, 120), np.arange(120) // 4 * 9 if cov == "CR1" else None
    with pytest.warns(sf.ScreenfitWarning, match="Aliased"):
        fits = sf.ols(backend(X), backend(y), weights=weights, cov=cov, clusters=clusters)
    columns = np.array([[2, -1], [3, 4]])
    with backend.device.activate():
        pvalue = backend.host(wald(fits._estimates, columns).tails()[0])
    for at, width, tests in ((0, 4, ([2], [3, 4])), (1, 3, ([2], [3]))):
        fit = reference(X[at, :, :width], y[at], weights, "HC3" * (cov == "HC3"), clusters)
        assert_allclose(pvalue[at, 0], [fit.f_test(np.eye(width + 1)[one]).pvalue for one in tests])
