"""`screen` and `count_tables`: scores, tests and ranks features one at a time."""

from .api import screen
from .categorical import TableScorer, varies_enough
from .count import DenseCodes
from .kolmogorov import GapScorer, SortedRows, table_gaps
from .methods import METHODS, ScreenOptions, finite_numbers, regress_out, score_features
from .prepare import RESULT_BYTES, Target, check_feature_room, make_reading, make_scheduler
from .prune import NO_PROXY, Pruner
from .result import ScreenResult, Setting
from .scores import AllScores, Findings, Scores
from .select import (
    KEY_TIE,
    RULE_CORRECTIONS,
    best_of,
    candidates,
    check_keep,
    default_size,
    rank,
    rank_key,
)
from .shuffles import Labels, count_permuted
from .summed import run_on_counts
from .tabulate import Block, Piece, Tabulator
