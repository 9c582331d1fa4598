"""Shows plain arrays as tables and plots."""

from .plots import AS_TEXT, as_text
from .results import FeatureResult, Result
from .tables import (
    SHOWN_ROWS,
    Formatted,
    Table,
    as_objects,
    format_cell,
    format_label,
    format_pvalues,
    plural,
)
