"""Least squares for stacks of problems, and the standard errors of their coefficients."""

from .absorb import FixedEffect
from .covariance import COVARIANCES, LEVERAGE_POWER, MIN_ROWS_OFF_MODE, VANISHED, outer_factor
from .fit import (
    NEARLY_DEPENDENT,
    ByDesign,
    ByResponse,
    Estimates,
    FitStatus,
    each,
    fit_problem,
    frozen,
)
from .linear_fit import LinearFit
from .moments import fingerprint
from .plan import Tile, is_small, plan_tiles, whole_tile
from .problem import ONE_RESPONSE, FitOptions, Model, Problem
from .rows import FitJob, RowBlock, Rows, read_block
from .solve import LENGTH_NOISE, SPARSE_QR_LIMIT, SPREAD_NOISE
