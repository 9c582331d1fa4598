"""Results as short tables, in text and in HTML. Users' text stays text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any
from unicodedata import combining, east_asian_width

import numpy as np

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
    return _printable(text)


def _printable(text: str) -> str:
    """Control characters would break the layout, or drive the terminal."""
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
        return "\n".join(map(_printable, [self.title, *self.header, "", *rows, *self.footer]))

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
