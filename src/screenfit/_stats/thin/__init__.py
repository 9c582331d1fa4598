"""The null distribution of G for thin tables, which are those with small expected counts."""

from .margins import MarginMemo, Margins
from .nulls import SMOOTH_FLOOR, build_nulls, thin_log_tail
from .strata import MAX_DF, SummedNulls
