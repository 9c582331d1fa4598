"""Shows plain arrays as tables and plots."""

from .plots import AS_TEXT, as_text
from .tables import (
    SHOWN_ROWS,
    Formatted,
    Result,
    Table,
    all_names,
    as_objects,
    format_cell,
    format_label,
    format_pvalues,
    names_at,
    plural,
)
