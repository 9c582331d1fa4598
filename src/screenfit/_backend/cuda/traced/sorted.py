"""The binary search of a sorted column, as a step of a fused formula."""

import numpy as np

from .array import INDEX, Traced, apply


def count_up_to(
    values: Traced, start: Traced, size: Traced, targets: Traced, inclusive: bool
) -> Traced:
    value = values.cells.item().code.replace(INDEX, "$0 + middle")
    search = f"""[&] {{
        long long low = 0, high = $1;
        while (low < high) {{
            const long long middle = (low + high) >> 1;
            if ({value} {"<=" if inclusive else "<"} $2) low = middle + 1; else high = middle;
        }}
        return low;
    }}()"""
    return apply(search, np.int64, start, size, targets)
