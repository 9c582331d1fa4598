"""What the covariates leave of y."""

import numpy as np

from .._backend import Array, to_host
from .._data import Vector
from .._scan import infinite_cell, span_of


def finite_numbers(y: Vector) -> np.ndarray:
    values = to_host(y.floats())
    if np.isinf(values).any():
        raise infinite_cell("y", int(np.isinf(values).argmax()), 0)
    return values


def regress_out(y: np.ndarray, design: Array) -> np.ndarray:
    """What an intercept and the covariates leave of y; NaN where any of them is missing."""
    design = to_host(design)
    present = ~(np.isnan(y) | np.isnan(design).any(axis=1))
    unit, scale = span_of(design.T, present[None, :]).project_out(y[None, None, :])
    if np.isnan(scale).all():
        raise ValueError(
            f"The covariates determine y on the {present.sum():,} rows where all are present, so "
            "nothing is left to screen for. Check that y is not among them."
        )
    # Rounding keeps rows that agree in y and the covariates tied.
    return np.where(present, unit[0, 0].round(13) * scale[0, 0], np.nan)
