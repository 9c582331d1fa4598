"""The null model: what the covariates say of y, before any feature is considered."""

from .covariates import (
    Covariates,
    check_finite,
    factor_of_dummies,
    infinite_cell,
    read_covariates,
    too_few_rows,
)
from .model import NullModel, fit_classes, fit_numbers, null_device, null_models
from .noise import Noise
