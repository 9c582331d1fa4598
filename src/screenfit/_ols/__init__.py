"""`ols`, `logit` and `compare`: linear and logistic models, and their tests."""

from .logit import LogitResult
from .predict import new_design
from .result import OLSResult
