"""The null model: what the covariates say of y, before any feature is considered."""

from .classes import fit_classes
from .covariates import (
    Covariates,
    check_finite,
    factor_of_dummies,
    infinite_cell,
    read_covariates,
    too_few_rows,
)
from .model import NullModel
from .noise import Noise
from .numbers import fit_numbers
from .responses import null_device, null_models
