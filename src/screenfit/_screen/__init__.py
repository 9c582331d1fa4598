"""`screen` and `count_tables`: scores, tests and ranks features one at a time."""

from .api import screen
from .job import ScreenJob, make_reading, make_scheduler
from .markers import classes_or_labels
from .methods import METHODS
from .methods.correlation import correlation_scores
from .methods.method import ClassMethod, Method
from .prune import NO_PROXY
from .result import ScreenResult
from .scores import KEY_TIE, AllScores, Findings, rank_key
from .select import candidates, check_keep, default_size, rank
from .slices import binned_residuals
from .target import Target, measurements
