"""`ols` and `compare`: linear models and their tests."""

from .result import OLSResult
