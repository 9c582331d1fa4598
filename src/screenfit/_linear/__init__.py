"""Least squares for stacks of problems, the standard errors of their coefficients, and tests."""

from .covariance import CLASSICAL, COVARIANCES, MIN_MINOR_COUNT, Covariance, read_covariance
from .estimates import Estimates, FitStatus, StackFit, frozen
from .fit import NEARLY_DEPENDENT, fit_problem
from .fixed_effect import FixedEffect
from .linear_fit import LinearFit
from .logistic import LogitFit, fit_logistic, fit_logit, own_information, probabilities
from .minor_count import minor_count
from .null import (
    Covariates,
    Noise,
    NullModel,
    check_finite,
    factor_of_dummies,
    fit_classes,
    fit_numbers,
    infinite_cell,
    null_device,
    null_models,
    read_covariates,
    too_few_rows,
)
from .problem import FitOptions, Model, Problem, plain_problem
from .rows import Rows, run_stacks
from .solve import origins, residual_sums
from .stacks import RowBlock, Stack, plan_stacks
from .wald import WaldTest, wald, wald_constraints
