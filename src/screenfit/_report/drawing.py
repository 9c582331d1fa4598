"""What the plots share: their axes, the thinning of points, and names that stay text."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._input.checks import check_count, import_extra
from .tables import format_label

Axes: TypeAlias = Any

BLUE, LIGHT_BLUE, RED, GREY = "#1f5fa8", "#7fb0dd", "#c8402f", "#8c8c8c"
GRID = (1200, 500)  # of the points in one cell of this grid, only one is drawn
ALL_DRAWN = 20_000
RUN = 1 << 16  # points at a time, which stay in the cache
MAX_TICKS = 120
AS_TEXT = {"usetex": False, "parse_math": True}  # whatever the rcParams, so that `as_text` holds


def axes(ax: Axes, x_label: str, y_label: str, size: tuple[float, float] = (6, 3.8)) -> Axes:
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
    owner = np.full(GRID[0] * GRID[1], -1)
    for start in range(0, len(x), RUN):
        across, up = (
            ((scale(values[start : start + RUN]) - low) * ((size - 1) / (high - low or 1)))
            for values, scale, (low, high), size in zip((x, y), scales, ends, GRID, strict=True)
        )
        owner[across.astype(int) * GRID[1] + up.astype(int)] = np.arange(start, start + len(up))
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
