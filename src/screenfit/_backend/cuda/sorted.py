"""Searches in sorted columns."""

from ..devices import Array
from ..dispatch import EVERY_AXIS, LOOKUP, fused
from .traced import sorted as traced


@fused(EVERY_AXIS, values=LOOKUP)
def count_up_to(values: Array, start: Array, size: Array, targets: Array, inclusive: bool) -> Array:
    return traced.count_up_to(values, start, size, targets, inclusive)
