"""Statistics of count tables, their p-values, and corrections for many tests."""

from .calibration import Calibration, TableTest
from .multiplicity import CORRECTIONS, adjust, adjust_rising, inflation_factor
from .pooled import PooledTest, pooled_cells
from .score_tails import (
    Bins,
    NoiseTables,
    bernoulli_sums,
    bin_rows,
    normal_log_tail,
    resampled_sums,
    solve_saddlepoint,
    two_sided_log_tail,
)
from .tables import Tables, lookup_sum, most_enriched, pearson
