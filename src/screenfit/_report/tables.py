"""Results as short tables, in text and in HTML. Users' text stays text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any
from unicodedata import combining, east_asian_width

import numpy as np

from .._backend import read_only

MAX_CELL_WIDTH = 48
KEPT_END = 18

SHOWN_ROWS = 10


class Formatted(str):
    """A number already written out, which is aligned as a number."""


def format_pvalues(log_pvalues: Iterable[float]) -> list[Formatted]:
    """P-values from their logs, so that one too small for a float still shows its size."""
    return [Formatted(_format_pvalue(float(one))) for one in log_pvalues]


def _format_pvalue(log_pvalue: float) -> str:
    if not -math.inf < log_pvalue < -700:
        return format_cell(math.exp(log_pvalue), digits=3)
    exponent = math.floor(log_pvalue / math.log(10))
    mantissa, carry = f"{10 ** (log_pvalue / math.log(10) - exponent):.2e}".split("e")
    return f"{mantissa}e{exponent + int(carry)}"


def format_cell(value: Any, digits: int = 5) -> str:
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else f"{value:.{digits}g}"
    return format_label(value)


def format_label(label: Any) -> str:
    """A name, level or class. A long one loses its middle, since many differ only at one end."""
    if isinstance(label, float) and abs(label) < 1e7 and float(np.float32(label)) == label:
        label = float(str(np.float32(label)))  # 0.1, which float32 data hold as 0.10000000149
    text = "" if label is None else str(label)
    if len(text) > MAX_CELL_WIDTH:
        text = f"{text[: MAX_CELL_WIDTH - 3 - KEPT_END]}...{text[-KEPT_END:]}"
    # Control characters would break the layout, or drive the terminal.
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def as_objects(labels: np.ndarray) -> np.ndarray:
    """Labels as Python objects, which a table never rounds."""
    if labels.dtype.kind not in "mM" or np.datetime_data(labels.dtype)[0] != "ns":
        return labels.astype(object)
    import pandas as pd  # NumPy would turn these into whole numbers

    return pd.Index(labels.ravel()).to_numpy(object).reshape(labels.shape)


def _width(text: str) -> int:
    """The columns that a terminal gives the text."""
    return sum(0 if combining(one) else 1 + (east_asian_width(one) in "WF") for one in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


@dataclass(frozen=True)
class Table:
    """A title, lines that describe the whole, host columns of equal length, and footnotes.

    Floats are rounded, except in an array of objects, which holds labels.
    """

    title: str
    header: Sequence[str]
    columns: Mapping[str, Any]
    footer: Sequence[str] = ()

    def _cells(self) -> tuple[list[list[str]], list[bool]]:
        """Each column as text under its heading, and whether it is aligned to the right."""
        columns, right = [], []
        for name, values in self.columns.items():
            are_labels = isinstance(values, np.ndarray) and values.dtype == object
            cells = as_objects(values) if isinstance(values, np.ndarray) else list(values)
            write: Any = format_label if are_labels else format_cell
            columns.append([format_label(name), *map(write, cells)])
            right.append(all(isinstance(one, int | float | Formatted) for one in cells))
        return columns, right

    def text(self) -> str:
        padded = []
        for column, right in zip(*self._cells(), strict=True):
            width = max(map(_width, column))
            fills = [(" " * (width - _width(cell)), cell) for cell in column]
            padded.append([fill + cell if right else cell + fill for fill, cell in fills])
        rows = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        return "\n".join([self.title, *self.header, "", *rows, *self.footer])

    def html(self) -> str:
        columns, right = self._cells()

        def row(cells: Sequence[str], tag: str) -> str:
            return "".join(
                f'<{tag} style="text-align:{"right" if at_right else "left"};padding:.2em .7em">'
                f"{escape(cell)}</{tag}>"
                for cell, at_right in zip(cells, right, strict=True)
            )

        heading, *body = list(zip(*columns, strict=True)) or [()]
        header = "".join(f"<br>{escape(line)}" for line in self.header)
        footer = "<br>".join(map(escape, self.footer))
        # The classes stop MathJax (versions 2 and 3) from typesetting a name such as $x^$.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{escape(self.title)}</strong>{header}</p>"
            '<table style="border-collapse:collapse;white-space:pre">'
            f'<thead><tr style="border-bottom:1px solid">{row(heading, "th")}</tr></thead><tbody>'
            + "".join(f"<tr>{row(cells, 'td')}</tr>" for cells in body)
            + f"</tbody></table><p><small>{footer}</small></p></div>"
        )


class Result:
    """Base of the results, which are `@dataclass(frozen=True, eq=False, repr=False)`."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                vars(self)[name] = read_only(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Result.__post_init__(self)  # a pickle forgets that an array was read-only

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def names_at(names: np.ndarray | None, positions: np.ndarray) -> np.ndarray:
    """The names of some columns, which are "x0", "x1" and so on if X has none."""
    if names is not None:
        return names[positions]
    return np.fromiter((f"x{at}" for at in positions.tolist()), object, len(positions))


def all_names(names: np.ndarray | None, count: int) -> np.ndarray:
    """`names_at` for every column, read-only."""
    if names is not None:
        return read_only(names)
    # Joining two strings is several times faster than writing out a number.
    first, thousands = (names_at(None, np.arange(n)) for n in (min(count, 1000), count // 1000 + 1))
    units = np.array([f"{at:03}" for at in range(len(first))], object)
    return read_only(np.append(first, np.add.outer(thousands[1:], units))[:count])
