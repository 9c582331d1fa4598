"""`scan` and `scan_hits`: one regression for each column of X."""

from .api import covariate_values
from .blocks import as_indicators
from .run import ScanJob, Tests, all_tests, infinite_cell, run_all
from .span import span_of
from .sums import Fits
