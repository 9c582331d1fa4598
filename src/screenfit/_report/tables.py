"""A short table, as text and as HTML. It computes nothing, and users' text stays text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

MAX_CELL_WIDTH = 40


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
    if value is None:
        return ""
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else f"{value:.{digits}g}"
    # Control characters would break the layout, or drive the terminal.
    text = "".join(one if one.isprintable() else repr(one)[1:-1] for one in str(value))
    return text if len(text) <= MAX_CELL_WIDTH else text[: MAX_CELL_WIDTH - 3] + "..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


@dataclass(frozen=True)
class Table:
    """A title, lines that describe the whole, host columns of equal length, and footnotes."""

    title: str
    header: Sequence[str]
    columns: Mapping[str, Any]
    footer: Sequence[str] = ()

    def _cells(self) -> tuple[list[list[str]], list[bool]]:
        """Each column as text under its heading, and whether it is aligned to the right."""
        columns = [
            (name, values.tolist() if hasattr(values, "tolist") else list(values))
            for name, values in self.columns.items()
        ]
        return (
            [[format_cell(one) for one in (name, *values)] for name, values in columns],
            [
                all(isinstance(one, int | float | Formatted) for one in values)
                for _, values in columns
            ],
        )

    def text(self) -> str:
        padded = [
            [(cell.rjust if right else cell.ljust)(max(map(len, column))) for cell in column]
            for column, right in zip(*self._cells(), strict=True)
        ]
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
            '<table style="border-collapse:collapse">'
            f'<thead><tr style="border-bottom:1px solid">{row(heading, "th")}</tr></thead><tbody>'
            + "".join(f"<tr>{row(cells, 'td')}</tr>" for cells in body)
            + f"</tbody></table><p><small>{footer}</small></p></div>"
        )
