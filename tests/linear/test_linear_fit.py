import numpy as np
import pytest
from numpy.testing import assert_allclose

from screenfit._linear import FixedEffect, LinearFit


def by_dummies(x, weights, values, codes, slopes=()):
    """Residuals, leverages and rank from a pseudoinverse, with a dummy for each level."""
    roots = np.sqrt(weights)[:, None]
    dummies = codes[:, None] == np.arange(codes.max() + 1)
    design = roots * np.column_stack([dummies, x, *(dummies * one[:, None] for one in slopes)])
    hat = design @ np.linalg.pinv(design, rcond=1e-10)
    return roots * values - hat @ (roots * values), np.diag(hat), round(np.trace(hat))


@pytest.mark.parametrize(("levels", "slopes"), [(1, 0), (7, 0), (7, 1), (7, 3)])
@pytest.mark.parametrize("columns", [0, 4])
def test_a_stack_of_weights_equals_fits_with_dummies(backend, levels, slopes, columns):
    rng = np.random.default_rng(0)
    x, values = rng.normal(size=(40, columns)), rng.normal(size=(40, 3))
    codes, weights = np.arange(40) % levels, rng.random((3, 40)) * (rng.random((3, 40)) < 0.8)
    weights[1, codes == 6] = 0
    x[:, 3:] = x[:, 2:3] + 2.0 * codes[:, None]
    varying = [rng.normal(size=40), np.where(codes < 3, 0.3, np.arange(40) % 2), 0.1 * codes][
        :slopes
    ]
    effect = (
        FixedEffect(backend(codes), levels, tuple(map(backend, varying))) if levels > 1 else None
    )
    with backend.device.activate():
        fit = LinearFit(backend(x), backend(weights), effect)
        found = fit.residualize(backend(values)), fit.leverage, fit.rank
    for at, own in enumerate(weights):
        for ours, expected in zip(found, by_dummies(x, own, values, codes, varying), strict=True):
            assert_allclose(backend.host(ours)[at], expected, atol=1e-10)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_what_the_design_determines_is_exactly_zero(backend, scale):
    rng = np.random.default_rng(1)
    a, b, other = rng.normal(size=(3, 50)) + np.array([[1e6], [1e6], [0]])
    values = np.c_[a - b, np.full(50, 0.1), other] * scale
    with backend.device.activate():
        fit = LinearFit(backend(np.c_[a, b, a + b, np.full(50, 0.3)] * scale))
        unit, length = map(backend.host, fit.unit_residuals(backend(values)))
    assert backend.host(fit.kept).tolist() == [True, True, True, False, False]
    assert not unit[:, :2].any() and not length[:2].any()
    expected = by_dummies(np.c_[a, b] - 1e6, np.ones(50), other[:, None], np.zeros(50, int))[0]
    assert_allclose(unit[:, 2] * (length[2] / scale), expected[:, 0], atol=1e-8)
