"""Plots of plain arrays. Each draws on `ax`, or on a new figure, and returns the Axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import Array, special, to_host
from .._data import Legend, check_count, check_fraction, import_extra, some
from .._stats import inflation_factor
from .tables import format_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, LIGHT_BLUE, RED, GREY = "#1f5fa8", "#7fb0dd", "#c8402f", "#8c8c8c"
GRID = (1200, 500)  # of the points in one cell of this grid, only one is drawn
ALL_DRAWN = 20_000
MAX_TICKS = 120
# Whatever the rcParams, so that `as_text` holds.
AS_TEXT: dict[str, Any] = {"usetex": False, "parse_math": True}

# A peak reaches over this share of the axis, and in a genome over at least this distance.
PEAK_SHARE, PEAK_BASE_PAIRS = 0.01, 500_000
MAX_PEAK_HITS = 10_000  # peaks are sought among this many of the best hits

MAX_TERMS = 40
MAX_LINEAR_RANKS = 30
MAX_LINEAR_HEIGHT = 100  # a taller plot would flatten all but its best few points
DASHES: dict[str, Any] = {"color": RED, "linestyle": "--", "linewidth": 1}


def axes(ax: Axes | None, x_label: str, y_label: str, size: tuple[float, float] = (6, 3.8)) -> Axes:
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "plot", "Plotting")
        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    ax.set(xlabel=x_label, ylabel=y_label)
    return ax


def dots(ax: Axes, x: np.ndarray, y: np.ndarray, colour: str, **options: Any) -> None:
    many = len(x) > 5000  # a picture inside a PDF or SVG keeps the file small
    ax.plot(x, y, ".", color=colour, markersize=3 if many else 6, rasterized=many, **options)


def whole_ticks(axis: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def visible(ax: Axes, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The positions of the finite points, less those that would hide behind another on `ax`."""
    finite = np.isfinite(x) & np.isfinite(y)
    if not finite.all():
        kept = np.flatnonzero(finite)
        return kept[visible(ax, x[kept], y[kept])]
    if len(x) <= ALL_DRAWN:
        return np.arange(len(x))
    scales = (ax.xaxis.get_transform().transform, ax.yaxis.get_transform().transform)
    extremes = np.array([np.argmin(y), np.argmax(y)])
    ends = scales[0](np.array([x.min(), x.max()])), scales[1](y[extremes])
    across, up = (
        ((scale(values) - low) * ((size - 1) / (high - low or 1))).astype(int)
        for values, scale, (low, high), size in zip((x, y), scales, ends, GRID, strict=True)
    )
    owner = np.full(GRID, -1)
    owner[across, up] = np.arange(len(x))
    return np.union1d(owner[owner >= 0], extremes)


def name_points(
    ax: Axes, x: np.ndarray, y: np.ndarray, name_of: Callable, best: np.ndarray, label: int
) -> None:
    """Name up to `label` of the `best` points, leaving out a name that would cover another."""
    label = check_count("label", label, 0)
    ax.autoscale_view()
    legend, named = ax.get_legend(), 0
    taken = [] if legend is None else [legend.get_window_extent()]
    for at in best[: 10 * label].tolist():
        if named == label:
            break
        name, point = as_text(name_of(at)), (x[at], y[at])
        text = ax.annotate(name, point, (4, 2), textcoords="offset points", size="small", **AS_TEXT)
        text.set_in_layout(False)
        if text.get_window_extent().x1 > ax.bbox.x1:
            text.set(position=(-4, 2), horizontalalignment="right")
        box = text.get_window_extent()
        if box.count_overlaps(taken):
            text.remove()
        else:
            taken.append(box)
            named += 1


def name_ticks(ax: Axes, places: np.ndarray, names: Any) -> None:
    """Name places along the x axis, passing over a name that would run into the one before."""
    some = slice(None, None, -(-len(places) // MAX_TICKS))
    places, texts = places[some], [as_text(name) for name in names[some]]
    ax.autoscale_view()
    ax.set_xticks(places, texts, **AS_TEXT)
    kept, taken = [], -np.inf
    for at, text in enumerate(ax.get_xticklabels()):
        box = text.get_window_extent()
        if box.x0 > taken:
            kept.append(at)
            taken = box.x1 + box.height / 4
    ax.set_xticks(places[kept], [texts[at] for at in kept], **AS_TEXT)


def as_text(name: Any) -> str:
    return format_label(name).replace("$", r"\$")  # a pair of dollar signs would start mathematics


def ranked_scores(
    scores: Array,
    ranking: Array,
    chosen: Array,
    legend: Legend,
    rank_by: str,
    *,
    label: int = 5,
    ax: Axes | None = None,
) -> Axes:
    """Scores against rank. `ranking` and `chosen` hold positions among the scores."""
    ranking, selected = to_host(ranking), np.zeros(scores.shape, bool)
    selected[to_host(chosen)] = True
    scores, kept = to_host(scores)[ranking], np.flatnonzero(selected[ranking])
    ax = axes(ax, f"rank by {rank_by}", "score")
    rank = np.arange(1.0, len(scores) + 1)
    if len(rank) > MAX_LINEAR_RANKS:
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:,.0f}")
    else:
        whole_ticks(ax.xaxis)
    passed = np.setdiff1d(visible(ax, rank, scores), kept)
    dots(ax, rank[passed], scores[passed], GREY)
    shown = kept[visible(ax, rank[kept], scores[kept])]
    dots(ax, rank[shown], scores[shown], BLUE, label=f"selected ({len(kept):,})")
    if len(kept) and kept[-1] + 1 < len(rank):
        ax.axvline(kept[-1] + 1.5, label="cut-off", **DASHES)
    ax.margins(y=0.08)
    ax.legend(loc="upper right", edgecolor="none", framealpha=0.9)
    best = np.flatnonzero(scores[: len(kept) or None] > 0)
    name_points(ax, rank, scores, lambda at: legend.name_at(ranking[at]), best, label)
    return ax


def manhattan(
    log_pvalue: Array,
    legend: Legend,
    *,
    groups: Any = None,
    positions: Any = None,
    alpha: float = 0.05,
    n_tests: int | None = None,
    label: int = 5,
    ax: Axes | None = None,
) -> Axes:
    """-log10 p along the features, with the Bonferroni line at `alpha`.

    `groups` (chromosomes, say) are laid side by side in the order in which they first appear, and
    `positions` place the features within them. Without either, both come from the loci. Where
    features have positions, only the best of each peak is named.
    """
    names, loci, reach = legend.names, legend.loci, 0
    if groups is None and positions is None:
        if "chromosome" in loci and (loci["chromosome"] != loci["chromosome"][0]).any():
            groups = loci["chromosome"]
        if "bp_position" in loci and loci["bp_position"].any():  # 0 is an unknown position
            positions, reach = loci["bp_position"], PEAK_BASE_PAIRS
    height = _heights(log_pvalue)
    alpha = check_fraction("alpha", alpha, 0.05)
    for argument, given in {"groups": groups, "positions": positions}.items():
        _check_for_each_feature(argument, given, len(height), names)
    x, group, ticks = _lay_out(len(height), groups, positions)
    along = "" if ticks else "feature" if positions is None else "position"
    ax = axes(ax, along, "-log10 p", (8, 3.2))
    _fit_heights(ax, np.nanmax(height))
    tested = n_tests or np.count_nonzero(~np.isnan(height))
    threshold = math.log10(max(tested, 1) / alpha)
    shown = visible(ax, x, height)
    for parity, colour in enumerate([BLUE, LIGHT_BLUE]):
        members = shown[group[shown] % 2 == parity]
        dots(ax, x[members], height[members], colour)
    ax.axhline(threshold, label=f"Bonferroni, {alpha:g}", **DASHES)
    ax.margins(x=0.01, y=0.08)
    ax.set_ylim(bottom=0)
    if ticks:
        name_ticks(ax, *ticks)
    elif positions is None:
        whole_ticks(ax.xaxis)
    _legend_above(ax)
    hits = np.flatnonzero((height >= threshold) & np.isfinite(x))
    hits = hits[np.argsort(-height[hits], kind="stable")]
    if positions is not None:
        hits = _peaks(
            hits[:MAX_PEAK_HITS], x, group, max(reach, PEAK_SHARE * np.ptp(ax.get_xlim()))
        )
    name_points(ax, x, height, legend.name_at, hits, label)
    return ax


def _peaks(hits: np.ndarray, x: np.ndarray, group: np.ndarray, reach: float) -> np.ndarray:
    """Of hits that come best first, those with no better one within `reach` in their group."""
    x, group = x[hits], group[hits]
    covered, peaks = np.zeros(len(hits), bool), np.zeros(len(hits), bool)
    for at in range(len(hits)):
        peaks[at] = not covered[at]
        covered[at:] |= (np.abs(x[at:] - x[at]) <= reach) & (group[at:] == group[at])
    return hits[peaks]


def pvalue_qq(log_pvalue: Array, *, ax: Axes | None = None) -> Axes:
    """Observed against expected -log10 p, with a pointwise 95% band and the inflation factor."""
    height = _heights(log_pvalue).ravel()
    height.sort()
    count = np.count_nonzero(~np.isnan(height))
    observed = height[:count][::-1]
    ax = axes(ax, "expected -log10 p", "observed -log10 p", (4.2, 4))
    _fit_heights(ax, observed[0])
    expected = math.log10(count) - np.log10(np.arange(0.5, count))
    # The k-th smallest of n uniform values follows Beta(k, n + 1 - k).
    rank = np.unique(np.geomspace(1, count, 200).round())
    band = (-np.log10(special("betaincinv", rank, count + 1 - rank, q)) for q in (0.025, 0.975))
    ax.fill_between(-np.log10((rank - 0.5) / count), *band, color=GREY, alpha=0.2, linewidth=0)
    ax.plot([0, expected[0]], [0, expected[0]], color=GREY, linewidth=1)
    shown = visible(ax, expected, observed)
    dots(ax, expected[shown], observed[shown], BLUE)
    inflation = inflation_factor(observed[(count - 1) // 2 : count // 2 + 1] * -math.log(10))
    ax.text(0.04, 0.96, f"inflation \u03bb = {inflation:.2f}", transform=ax.transAxes, va="top")
    return ax


def coefficients(
    coef: Array, bounds: Array, names: Any, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Each coefficient with its interval, `bounds` being (terms, 2).

    Of more terms than can be read, those furthest from zero for their uncertainty are shown.
    """
    coef, (lower, upper) = to_host(coef), to_host(bounds).T
    with np.errstate(all="ignore"):
        shown = np.sort(np.argsort(-np.abs(coef) / (upper - lower), kind="stable")[:MAX_TERMS])
    share = f" ({len(shown)} strongest of {len(coef):,} terms)" if len(shown) < len(coef) else ""
    title = f"coefficient and {100 * level:g}% interval{share}"
    labels = [as_text(names[at]) for at in shown]
    ax = axes(ax, title, "", (5 + 0.08 * max(map(len, labels)), 1 + 0.26 * max(len(shown), 3)))
    coef, lower, upper, rows = coef[shown], lower[shown], upper[shown], np.arange(len(shown))
    colours = np.where((lower > 0) | (upper < 0), BLUE, GREY).tolist()
    ax.axvline(0, color="black", linewidth=0.6)
    ax.hlines(rows, lower, upper, colors=colours)
    ax.scatter(coef, rows, c=colours, s=22, zorder=3)
    for row in rows[np.isnan(lower)]:
        note = "not estimated" if np.isnan(coef[row]) else "no interval"
        ax.text(0.02, row, note, transform=ax.get_yaxis_transform(), va="center", color=GREY)
    ax.set_yticks(rows, labels, **AS_TEXT)
    ax.set_ylim(len(shown) - 0.5, -0.5)
    return ax


def residuals_by_fit(
    fitted: Array, residuals: Array, *, name: str = "residual", ax: Axes | None = None
) -> Axes:
    """Residuals against fitted values, with their means in ranges of about equal count."""
    x, y = _complete(fitted, residuals)
    ax = axes(ax, "fitted value", name)
    ax.axhline(0, color="black", linewidth=0.6)
    shown = visible(ax, x, y)
    dots(ax, x[shown], y[shown], BLUE)
    if (ranges := min(len(x) // 12, 20)) > 1:
        # Equal fitted values share a range, or the order of the rows would draw a pattern.
        edges = np.sort(x)[np.arange(1, ranges) * len(x) // ranges]
        member = np.searchsorted(edges, x, "right")
        sizes = np.bincount(member)
        means = (np.bincount(member, one)[sizes > 0] / sizes[sizes > 0] for one in (x, y))
        ax.plot(*means, color=RED, label="local mean")
        _legend_above(ax)
    return ax


def normal_qq(studentized: Array, *, ax: Axes | None = None) -> Axes:
    """Studentised residuals against the quantiles of a standard normal."""
    observed = np.sort(_complete(studentized)[0])
    expected = special("ndtri", np.arange(0.5, len(observed)) / len(observed))
    ax = axes(ax, "normal quantile", "studentised residual", (4.2, 4))
    ax.axline((0, 0), slope=1, color=GREY, linewidth=1)
    shown = visible(ax, expected, observed)
    dots(ax, expected[shown], observed[shown], BLUE)
    return ax


def influence(
    leverage: Array, studentized: Array, cooks: Array, *, label: int = 3, ax: Axes | None = None
) -> Axes:
    """Studentised residuals against leverage, naming the rows of largest Cook's distance."""
    rows, x, y, cooks = _complete(np.arange(leverage.shape[0]), leverage, studentized, cooks)
    ax = axes(ax, "leverage", "studentised residual")
    ax.axhline(0, color="black", linewidth=0.6)
    shown = np.union1d(visible(ax, x, y), np.argmax(cooks))
    dots(ax, x[shown], y[shown], BLUE)
    ax.margins(0.08)
    name_points(ax, x, y, lambda at: rows[at], shown[np.argsort(-cooks[shown])], label)
    return ax


def position_of(argument: str, chosen: Any, labels: Any, count: int) -> int:
    """The one of `count` fits or responses to plot, given by its label or else its position."""
    known = [] if labels is None else list(labels)
    at = 0 if chosen is None and count == 1 else known.index(chosen) if chosen in known else chosen
    if not isinstance(at, int | np.integer) or not 0 <= at < count:
        raise ValueError(
            f"{argument} must say which of {count:,} to plot: a position"
            f"{f', or one of {some(known)}' if known else ''}; got {chosen!r}."
        )
    return int(at)


def _legend_above(ax: Axes) -> None:
    ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)


def _heights(log_pvalue: Array) -> np.ndarray:
    """-log10 p. An exact fit, whose p is 0, is drawn just above the rest."""
    height = to_host(log_pvalue) / -math.log(10)
    if np.isnan(height).all():
        raise ValueError("There are no p-values to plot: no feature was tested.")
    if (endless := np.isinf(height)).any():
        height[endless] = 1.1 * np.max(height, where=np.isfinite(height), initial=20)
    return height


def _fit_heights(ax: Axes, tallest: float) -> None:
    if tallest > MAX_LINEAR_HEIGHT:
        ax.set_yscale("symlog", linthresh=10)
        ax.yaxis.set_major_formatter("{x:,.0f}")
        ax.set_ylabel(f"{ax.get_ylabel()} (log scale above 10)")


def _complete(*arrays: Array) -> list[np.ndarray]:
    on_host = [to_host(one) for one in arrays]
    keep = np.all([np.isfinite(one) for one in on_host], axis=0)
    if not keep.any():
        raise ValueError(
            "No row has such a residual to plot: the fit is exact, or has too few rows. "
            "plot('coefficients') needs none."
        )
    return on_host if keep.all() else [one[keep] for one in on_host]


def _check_for_each_feature(argument: str, given: Any, count: int, names: Any) -> None:
    if given is not None and np.shape(given) != (count,):
        raise ValueError(
            f"{argument} must hold one value for each of the {count:,} features; got shape "
            f"{np.shape(given)}."
        )
    index: Any = getattr(given, "index", None)
    named = names is not None and hasattr(index, "dtype") and index.dtype.kind == "O"
    if named and not np.array_equal(index, names) and index.isin(names).any():
        raise ValueError(
            f"{argument} is indexed by the features' names, but in another order. Pass "
            f"{argument}.reindex(result.names)."
        )


def _lay_out(count: int, groups: Any, positions: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """Each feature's place on the axis and its group's number; the groups' middles and names."""
    try:
        x = None if positions is None else to_host(positions).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"positions must be numbers, such as base pairs: {error}.") from None
    if groups is None:
        return np.arange(count, dtype=float) if x is None else x, np.broadcast_to(0, count), None
    import pandas as pd

    column = pd.Series(groups if isinstance(groups, pd.Series | list) else to_host(groups))
    group, labels = pd.factorize(column, use_na_sentinel=False)
    if x is None:  # so that groups whose features alternate leave no empty places
        x = pd.Series(group).groupby(group).cumcount().to_numpy(float)
    start, end = np.full((2, len(labels)), np.nan)
    np.fmin.at(start, group, x)
    np.fmax.at(end, group, x)
    extent = np.nan_to_num(end - start)
    space = (extent.sum() or 1) * min(0.01, 0.25 / len(labels))
    left = np.cumsum(extent + space) - extent
    return x + (left - start)[group], group, (left + extent / 2, labels)
