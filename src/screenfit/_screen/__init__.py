"""`screen` and `count_tables`: scores, tests and ranks features one at a time."""

from .api import screen
from .covariates import binned_residuals, measurements
from .job import RESULT_BYTES, ScreenJob, Target, check_feature_room, make_reading, make_scheduler
from .markers import classes_or_labels
from .methods import METHODS
from .methods.correlation import correlation_scores
from .methods.method import ClassMethod, Method
from .prune import NO_PROXY
from .result import ScreenResult, Setting
from .scores import AllScores, Findings
from .select import KEY_TIE, candidates, check_keep, default_size, rank, rank_key
