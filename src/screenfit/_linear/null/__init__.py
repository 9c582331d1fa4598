"""The null model: what the covariates say of y, before any feature is considered."""

from .covariates import Covariates, check_finite, infinite_cell, read_covariates, too_few_rows
from .fitting import fit_classes, fit_numbers, null_device, null_models
from .model import NullModel
from .noise import Noise
