"""Statistics of count tables, their p-values, and corrections for many tests."""

from .calibration import Calibration, TableTest
from .multiplicity import CORRECTIONS, adjust, adjust_rising
from .tables import Tables, lookup_sum, most_enriched, pearson
