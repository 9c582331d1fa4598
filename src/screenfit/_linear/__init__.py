"""Least squares for stacks of problems, the standard errors of their coefficients, and tests."""

from .absorb import FixedEffect
from .covariance import (
    CLASSICAL,
    COVARIANCES,
    MIN_MINOR_COUNT,
    VANISHED,
    Covariance,
    read_covariance,
)
from .estimates import ByDesign, ByResponse, Estimates, FitStatus, each, frozen
from .fit import NEARLY_DEPENDENT, fit_problem
from .linear_fit import LinearFit
from .logistic import fit_logistic, probabilities
from .logit import LogitFit, fit_logit
from .minor_count import minor_count
from .moments import fingerprint
from .null import (
    Covariates,
    NullModel,
    check_finite,
    fit_classes,
    fit_numbers,
    infinite_cell,
    null_device,
    null_models,
    read_covariates,
    too_few_rows,
)
from .plan import Stack, plan_stacks
from .problem import ONE_RESPONSE, FitOptions, Model, Problem, plain_problem
from .read import RowBlock
from .rows import FitJob, Rows
from .solve import LENGTH_NOISE, SPARSE_QR_LIMIT, SPREAD_NOISE, outer_factor
from .sweep import FittedEffects
from .wald import WaldTest, wald, wald_constraints
