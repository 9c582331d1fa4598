"""Gaps between the classes' distribution functions, by walking along sorted columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ops import GAP_CLASSES, GAP_UNITS
from . import kernel

INT32 = np.iinfo(np.int32)
INFINITY_BITS = 0x7F800000
LEAST_SHUFFLES = 8  # fewer do not fill a vector


def sort_columns(cells: NDArray) -> Any:
    """A value of 32 bits and its row make one word, and words sort faster than any argsort."""
    if cells.dtype == np.float32:
        numbers = np.add(cells.T, 0, order="C")  # -0 becomes 0
        numbers[np.isnan(numbers)] = np.nan  # without a sign
        keys = numbers.view(np.int32)
        keys ^= (keys >> 31) & INT32.max
    elif cells.dtype.kind in "iu" and INT32.min <= cells.min() and cells.max() <= INT32.max:
        keys = cells.T
    else:
        return NotImplemented
    words = np.left_shift(keys, 32, dtype=np.int64, casting="unsafe", order="C")
    words |= np.arange(len(cells))
    words.sort(axis=1)
    rows, values = words.astype(np.int32), (words >> 32).astype(np.int32)
    ends = np.ones(words.shape, bool)
    np.not_equal(values[:, 1:], values[:, :-1], out=ends[:, :-1])
    if cells.dtype == np.float32 and values[:, -1].max() > INFINITY_BITS:
        ends &= values <= INFINITY_BITS
        return rows, ends, (values <= INFINITY_BITS).sum(axis=1)
    return rows, ends, np.full(len(rows), len(cells))


def packed_gaps(rows: NDArray, columns: Any, labels: NDArray, totals: NDArray) -> NDArray:
    found = np.empty((len(labels), len(columns.stops)), np.int64)
    _packed_gaps(rows, columns[1:4], np.array(labels, np.int32), totals, found)
    return found


@kernel
def _packed_gaps(
    rows: NDArray, columns: tuple, labels: NDArray, totals: NDArray, found: NDArray
) -> None:
    """The highest share only rises going up a column, and the lowest only falls going down.

    So two walks find both at every value, however many classes there are.
    """
    ends, edges, stops = columns
    sizes, zeros, below = np.empty(len(totals)), np.empty(len(totals)), np.empty(len(totals))
    highs, classes = np.empty(labels.shape[1] + 1), np.empty(labels.shape[1] + 1, np.int32)
    for j in range(len(stops)):
        order, last = rows[edges[j] : edges[j + 1]], ends[edges[j] :]
        present = stops[j] - edges[j]
        for b in range(len(labels)):
            codes = labels[b]
            for c in range(len(totals)):
                sizes[c], zeros[c], below[c] = totals[c], totals[c], 0
            marked = False
            for i in range(len(order)):
                marked |= order[i] < 0
                classes[i] = codes[np.uint32(max(order[i], 0))]
            for i in range(present, len(order)):
                sizes[classes[i]] -= 1
            for i in range(len(order) if marked else 0):
                zeros[classes[i]] -= order[i] >= 0

            high = 0.0
            for i in range(present):
                if order[i] >= 0:
                    k = np.uint32(classes[i])
                    below[k] += 1
                    high = max(high, below[k] / sizes[k])
                else:
                    for c in range(len(totals)):
                        below[c] += zeros[c]
                        high = max(high, below[c] / max(sizes[c], 1))
                highs[i] = high

            low, lagging, best, occurring = 1.0, 0, 0, 0
            for c in range(len(totals) - 1, -1, -1):
                if sizes[c] > 0:
                    lagging, occurring = c, occurring + 1
            for i in range(present - 1, -1, -1):
                units = int((highs[i] - low) * GAP_UNITS + 0.5)
                best = max(best, (units * GAP_CLASSES + GAP_CLASSES - 1 - lagging) * last[i])
                if order[i] >= 0:
                    k = np.uint32(classes[i])
                    below[k] -= 1
                    share = below[k] / sizes[k]
                    lower = (share < low) | ((share == low) & (k < lagging))
                    low, lagging = min(low, share), lagging + lower * (int(k) - lagging)
                else:
                    for c in range(len(totals)):
                        below[c] -= zeros[c]
                        share = below[c] / sizes[c]
                        if share < low or (share == low and c < lagging):
                            low, lagging = share, c
            found[b, j] = best if occurring > 1 else -1


def permuted_gaps(rows: NDArray, columns: Any, labels: Any, some: slice) -> NDArray:
    """With two classes one count fixes the gap, so many permutations can walk side by side."""
    if labels.count > 2 or some.stop - some.start < LEAST_SHUFFLES:
        return NotImplemented
    found = np.zeros((len(columns.stops), some.stop - some.start))
    _two_class_gaps(rows, columns[1:4], labels.by_row(np.uint8), some.start, labels.totals, found)
    return found.T


@kernel
def _two_class_gaps(
    rows: NDArray, columns: tuple, by_row: NDArray, start: int, totals: NDArray, found: NDArray
) -> None:
    """Counts are of the first class. The gap is |below (1 / n0 + 1 / n1) - seen / n1|."""
    (ends, edges, stops), count = columns, found.shape[1]
    below, zeros, other, both = np.empty(count), np.empty(count), np.empty(count), np.empty(count)
    for j in range(len(stops)):
        best, marked, n = found[j], False, totals[0] + totals[1]
        unstored = n - (edges[j + 1] - edges[j] - 1)
        for i in range(edges[j], stops[j]):
            marked |= rows[i] < 0
        for b in range(count):
            both[b], zeros[b], below[b] = totals[0], totals[0], 0
        for i in range(edges[j] if marked else stops[j], edges[j + 1]):
            codes, stored, missing = by_row[max(rows[i], 0), start:], rows[i] >= 0, i >= stops[j]
            n -= missing
            for b in range(count):
                zeros[b] -= codes[b] * stored
                both[b] -= codes[b] * missing
        for b in range(count):
            other[b] = 1 / (n - both[b])
            both[b] = other[b] + 1 / both[b]

        seen = 0.0
        for i in range(edges[j], stops[j]):
            if rows[i] >= 0:
                codes, seen = by_row[rows[i], start:], seen + 1
                for b in range(count):
                    below[b] += codes[b]
            else:
                seen += unstored
                for b in range(count):
                    below[b] += zeros[b]
            for b in range(count if ends[i] else 0):
                gap = abs(below[b] * both[b] - seen * other[b])  # NaN if a class is absent
                best[b] = gap if gap > best[b] else best[b]
