"""Plots of plain arrays. Each draws on `ax`, or on a new figure, and returns the Axes."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._backend.devices import Array, to_host
from .._backend.ops import special
from .._input.checks import check_count, check_fraction, import_extra, some
from .tables import format_cell

Axes: TypeAlias = Any

BLUE, LIGHT_BLUE, RED, GREY = "#1f5fa8", "#7fb0dd", "#c8402f", "#8c8c8c"
GRID = (1200, 500)  # of the points in one cell of this grid, only one is drawn
MAX_TERMS = 40
MAX_GROUP_TICKS = 30
CHI2_MEDIAN = 0.454936423119572  # with 1 degree of freedom


def ranked_scores(
    scores: Array,
    ranking: Array,
    chosen: Array,
    names: Any = None,
    *,
    label: int = 5,
    ax: Axes = None,
) -> Axes:
    """Scores against rank. `ranking` and `chosen` hold positions among the scores and names."""
    ranking, selected = to_host(ranking), np.zeros(scores.shape, bool)
    selected[to_host(chosen)] = True
    scores, selected = to_host(scores)[ranking], selected[ranking]
    ax = _axes(ax, "rank", "score")
    rank = np.arange(1, len(scores) + 1)
    kept = np.flatnonzero(selected)
    shown = _visible(np.log(rank), scores, selected)
    for members, colour, name in [
        (shown[~selected[shown]], GREY, "not selected"),
        (shown[selected[shown]], BLUE, f"selected ({len(kept):,})"),
    ]:
        _dots(ax, rank[members], scores[members], colour, label=name)
    if len(kept):
        ax.axvline(kept[-1] + 1.5, color=RED, linestyle="--", linewidth=1, label="cut-off")
    ax.set_xscale("log")
    ax.margins(y=0.08)
    ax.legend(frameon=False, loc="upper right")
    _name_points(ax, rank, scores, lambda at: _name(names, ranking[at]), rank - 1, label)
    return ax


def manhattan(
    log_pvalue: Array,
    names: Any = None,
    *,
    groups: Any = None,
    positions: Any = None,
    alpha: float = 0.05,
    n_tests: int | None = None,
    label: int = 5,
    ax: Axes = None,
) -> Axes:
    """-log10 p along the features, with the Bonferroni line at `alpha`.

    `groups` (chromosomes, say) are laid side by side in the order in which they first appear, and
    `positions` place the features within them.
    """
    height = _heights(log_pvalue)
    alpha = check_fraction("alpha", alpha, 0.05)
    x, group, ticks = _lay_out(len(height), groups, positions)
    ax = _axes(ax, "feature" if positions is None else "position", "-log10 p", (8, 3.2))
    tested = n_tests or np.count_nonzero(~np.isnan(height))
    threshold = math.log10(max(tested, 1) / alpha)
    shown = _visible(x, height)
    for parity, colour in enumerate([BLUE, LIGHT_BLUE]):
        members = shown[group[shown] % 2 == parity]
        _dots(ax, x[members], height[members], colour)
    ax.axhline(threshold, color=RED, linestyle="--", linewidth=1, label=f"Bonferroni, {alpha:g}")
    if ticks:
        middles, labels = zip(*ticks[:: -(-len(ticks) // MAX_GROUP_TICKS)], strict=True)
        ax.set_xticks(middles, [_as_text(one) for one in labels])
        ax.set_xlabel("")
    ax.margins(x=0.01, y=0.08)
    ax.set_ylim(bottom=0)
    ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)
    hits = shown[height[shown] >= threshold]
    _name_points(ax, x, height, lambda at: _name(names, at), hits[np.argsort(-height[hits])], label)
    return ax


def pvalue_qq(log_pvalue: Array, *, ax: Axes = None) -> Axes:
    """Observed against expected -log10 p, with a pointwise 95% band and the inflation factor."""
    height = _heights(log_pvalue).ravel()
    observed = np.sort(height[~np.isnan(height)])[::-1]
    count = len(observed)
    ax = _axes(ax, "expected -log10 p", "observed -log10 p", (4.2, 4))
    expected = -np.log10((np.arange(count) + 0.5) / count)
    # The k-th smallest of n uniform values follows Beta(k, n + 1 - k).
    rank = np.unique(np.geomspace(1, count, 200).round())
    band = (-np.log10(special("betaincinv", rank, count + 1 - rank, q)) for q in (0.025, 0.975))
    ax.fill_between(-np.log10((rank - 0.5) / count), *band, color=GREY, alpha=0.2, linewidth=0)
    ax.plot([0, expected[0]], [0, expected[0]], color=GREY, linewidth=1)
    shown = _visible(expected, observed)
    _dots(ax, expected[shown], observed[shown], BLUE)
    median = observed[(count - 1) // 2 : count // 2 + 1].mean() * -math.log(10)
    inflation = special("ndtri_exp", np.array(median - math.log(2))) ** 2 / CHI2_MEDIAN
    ax.text(0.04, 0.96, f"inflation \u03bb = {inflation:.2f}", transform=ax.transAxes, va="top")
    return ax


def coefficients(
    coef: Array, bounds: Array, names: Any, *, level: float = 0.95, ax: Axes = None
) -> Axes:
    """Each coefficient with its interval, `bounds` being (terms, 2).

    Of more terms than can be read, those furthest from zero for their uncertainty are shown.
    """
    coef, (lower, upper) = to_host(coef), to_host(bounds).T
    with np.errstate(all="ignore"):
        shown = np.sort(np.argsort(-np.abs(coef) / (upper - lower), kind="stable")[:MAX_TERMS])
    share = f" ({len(shown)} strongest of {len(coef):,} terms)" if len(shown) < len(coef) else ""
    title = f"coefficient and {100 * level:g}% interval{share}"
    ax = _axes(ax, title, "", (5.5, 1 + 0.26 * max(len(shown), 3)))
    coef, lower, upper, rows = coef[shown], lower[shown], upper[shown], np.arange(len(shown))
    colours = np.where((lower > 0) | (upper < 0), BLUE, GREY).tolist()
    ax.axvline(0, color="black", linewidth=0.6)
    ax.hlines(rows, lower, upper, colors=colours)
    ax.scatter(coef, rows, c=colours, s=22, zorder=3)
    ax.set_yticks(rows, [_as_text(names[at]) for at in shown])
    ax.set_ylim(len(shown) - 0.5, -0.5)
    return ax


def residuals_by_fit(
    fitted: Array, residuals: Array, *, name: str = "residual", ax: Axes = None
) -> Axes:
    """Residuals against fitted values, with their means in ranges of equal count."""
    x, y = _complete(fitted, residuals)
    ax = _axes(ax, "fitted value", name)
    ax.axhline(0, color="black", linewidth=0.6)
    shown = _visible(x, y)
    _dots(ax, x[shown], y[shown], BLUE)
    if (ranges := min(len(x) // 12, 20)) > 1:
        pieces = np.array_split(np.argsort(x), ranges)
        ax.plot([x[at].mean() for at in pieces], [y[at].mean() for at in pieces], color=RED)
    return ax


def normal_qq(studentized: Array, *, ax: Axes = None) -> Axes:
    """Studentised residuals against the quantiles of a standard normal."""
    observed = np.sort(_complete(studentized)[0])
    expected = special("ndtri", (np.arange(len(observed)) + 0.5) / max(len(observed), 1))
    ax = _axes(ax, "normal quantile", "studentised residual", (4.2, 4))
    ax.axline((0, 0), slope=1, color=GREY, linewidth=1)
    shown = _visible(expected, observed)
    _dots(ax, expected[shown], observed[shown], BLUE)
    return ax


def influence(
    leverage: Array, studentized: Array, cooks: Array, *, label: int = 3, ax: Axes = None
) -> Axes:
    """Studentised residuals against leverage, naming the rows of largest Cook's distance."""
    x, y, cooks = to_host(leverage), to_host(studentized), to_host(cooks)
    ax = _axes(ax, "leverage", "studentised residual")
    ax.axhline(0, color="black", linewidth=0.6)
    shown = _visible(x, y)
    _dots(ax, x[shown], y[shown], BLUE)
    ax.margins(0.08)
    _name_points(ax, x, y, str, shown[np.argsort(-cooks[shown])], label)
    return ax


def position_of(argument: str, wanted: Any, labels: Any, count: int) -> int:
    """The one of `count` fits or responses to plot, given by its label or else its position."""
    known = [] if labels is None else list(labels)
    at = 0 if wanted is None and count == 1 else known.index(wanted) if wanted in known else wanted
    if not isinstance(at, int | np.integer) or not 0 <= at < count:
        raise ValueError(
            f"{argument} must say which of {count:,} to plot: a position"
            f"{f', or one of {some(known)}' if known else ''}; got {wanted!r}."
        )
    return int(at)


def _axes(ax: Axes, x_label: str, y_label: str, size: tuple[float, float] = (6, 3.8)) -> Axes:
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "plot", "Plotting")
        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    ax.set(xlabel=x_label, ylabel=y_label)
    return ax


def _dots(ax: Axes, x: np.ndarray, y: np.ndarray, colour: str, **options: Any) -> None:
    many = len(x) > 5000  # a picture inside a PDF or SVG keeps the file small
    ax.plot(x, y, ".", color=colour, markersize=3 if many else 6, rasterized=many, **options)


def _heights(log_pvalue: Array) -> np.ndarray:
    """-log10 p. An exact fit, whose p is 0, is drawn just above the rest."""
    height = to_host(log_pvalue) / -math.log(10)
    if np.isnan(height).all():
        raise ValueError("There are no p-values to plot: no feature was tested.")
    if (endless := np.isinf(height)).any():
        height[endless] = 1.1 * np.max(height, where=np.isfinite(height), initial=20)
    return height


def _complete(*arrays: Array) -> list[np.ndarray]:
    on_host = [to_host(one) for one in arrays]
    keep = np.all([np.isfinite(one) for one in on_host], axis=0)
    return [one[keep] for one in on_host]


def _visible(x: np.ndarray, y: np.ndarray, kind: np.ndarray | None = None) -> np.ndarray:
    """The positions of the finite points, less those that would hide behind one of their kind."""
    finite = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if len(finite) <= 20_000:
        return finite
    cell = np.zeros(len(finite), np.int64) if kind is None else kind[finite].astype(np.int64)
    for values, size in zip((x[finite], y[finite]), GRID, strict=True):
        scaled = (values - values.min()) / (np.ptp(values) or 1)
        cell = cell * size + (scaled * (size - 1)).astype(np.int64)
    owner = np.full(cell.max() + 1, -1)
    owner[cell] = finite
    extremes = finite[[np.argmax(y[finite]), np.argmin(y[finite])]]
    return np.union1d(owner[owner >= 0], extremes)


def _lay_out(
    count: int, groups: Any, positions: Any
) -> tuple[np.ndarray, np.ndarray, list[tuple[float, Any]]]:
    """Each feature's place on the axis and its group's number, and each group's middle and name."""
    for name, given in {"groups": groups, "positions": positions}.items():
        if given is not None and np.shape(given) != (count,):
            raise ValueError(
                f"{name} must hold one value for each of the {count:,} features; got shape "
                f"{np.shape(given)}."
            )
    x = np.arange(count, dtype=float) if positions is None else to_host(positions).astype(float)
    if groups is None:
        return x, np.zeros(count, int), []
    import pandas as pd

    group, labels = pd.factorize(pd.Series(to_host(groups)), use_na_sentinel=False)
    start, end = pd.Series(x).groupby(group).agg(["min", "max"]).fillna(0).to_numpy().T
    extent = end - start
    left = np.cumsum(extent + 0.01 * (extent.sum() or 1)) - extent
    return x + (left - start)[group], group, list(zip(left + extent / 2, labels, strict=True))


def _name_points(
    ax: Axes, x: np.ndarray, y: np.ndarray, name_of: Callable, best: np.ndarray, label: int
) -> None:
    """Name up to `label` of the `best` points, leaving out a name that would cover another."""
    label = check_count("label", label, 0)
    ax.autoscale_view()
    to_axes = ax.transScale + ax.transLimits
    taken: list[Any] = []
    for at in best[: 10 * label].tolist():
        if len(taken) == label:
            break
        leftward = to_axes.transform((x[at], y[at]))[0] > 0.8
        text = ax.annotate(
            _as_text(name_of(at)),
            (x[at], y[at]),
            (-4 if leftward else 4, 2),
            textcoords="offset points",
            ha="right" if leftward else "left",
            fontsize="small",
        )
        text.set_in_layout(False)
        box = text.get_window_extent()
        if box.count_overlaps(taken):
            text.remove()
        else:
            taken.append(box)


def _name(names: Any, feature: int) -> Any:
    return f"x{feature}" if names is None else names[feature]


def _as_text(name: Any) -> str:
    return format_cell(name).replace("$", r"\$")  # a pair of dollar signs would start mathematics
