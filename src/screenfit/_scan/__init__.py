"""`scan` and `scan_hits`: one regression for each column of X."""

from .pvalues import TestOptions, Tests
from .run import ScanJob, all_tests, test_models
