"""Reads the arguments of `ols` into a `Problem`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .._backend import CPU, Device, any_true, choose_device, device_of, to_host
from .._data import (
    ALL,
    Clusters,
    DataTable,
    Layout,
    Matrix,
    Numbers,
    Part,
    StoredStack,
    Vector,
    any_stack,
    as_numbers,
    check_indexes,
    count_axes,
    group_codes,
    is_frame,
    is_plain,
    matrix_design,
    number_levels,
    one_column,
    parse_terms,
    read_clusters,
    read_features,
    read_groups,
    read_numbers,
    read_outcomes,
    read_stack,
    settle,
    some,
    stacked_clusters,
    warn,
)
from .._linear import FitOptions, Model, Problem
from .labels import key_names, lists_vectors, look_up, read_keys


class Side(NamedTuple):
    """X or y, once read."""

    matrix: Matrix
    layout: Layout
    home: Device = CPU
    labels: Any = None  # of its rows, in pandas


class Extras(NamedTuple):
    """Further values for each row, given as they are, by a column's name, or not at all."""

    weights: Any
    clusters: Any
    by: Any
    absorb: Any

    def names(self, table: DataTable) -> tuple[str, ...]:
        """The columns that these take, which then leave the design."""
        items = (one if lists_vectors(one, table.rows) else [one] for one in self)
        return tuple(name for one in chain(*items) for name in key_names(one, table))


def formula_problem(
    text: str,
    data: Any,
    extras: Extras,
    options: FitOptions,
    classes: bool = False,
    used: np.ndarray | None = None,
) -> Problem:
    """The problem that a formula states. Only the `used` rows give its factors their levels."""
    from .._data import formula

    table, scope = DataTable(data, "data"), formula.caller_names()
    taken = extras.names(table)
    left, right = formula.parse_formula(text, [name for name in table.names if name not in taken])
    if right.absorbed and extras.absorb is not None:
        raise ValueError(
            "Give fixed effects either after the formula's '|' or in absorb=, not both."
        )
    if (right.absorbed or extras.absorb is not None) and not right.intercept:
        right = replace(right, terms=((), *right.terms))  # the effects make a dummy redundant too
    if classes:
        y = two_classes(Side(*formula.formula_design(left, table, scope, is_response=True)))
    else:
        y = Side(*formula.formula_response(left, table, scope))
    x = Side(*formula.formula_design(right, table, scope, used), CPU, table.index)
    effects = formula.formula_effects(right, table, scope)
    problem = _assemble(x, y, y.layout.width > 1, right.intercept, extras, table, options, effects)
    return replace(problem, scope={name: scope[name] for name in right.others})


def array_problem(
    X: Any,
    y: Any,
    intercept: bool,
    extras: Extras,
    options: FitOptions,
    classes: bool = False,
    missing_value: float | str | None = None,
    used: np.ndarray | None = None,
) -> Problem:
    """The problem of an X and a y. Only the `used` rows give columns of text their levels."""
    X, table = settle(X, "X"), None
    by_name = any(isinstance(one, str | int | np.integer | list | tuple) for one in (y, *extras))
    if by_name and count_axes(X) == 2 and is_frame(X):
        table = DataTable(X, "X")
        if taken := {*extras.names(table), *key_names(y, table)}:
            X = table.select([name for name in table.names if name not in taken])
        if isinstance(y, list) and (responses := key_names(y, table)):
            y = table.select(list(responses))
    x = read_design(
        X, intercept or extras.absorb is not None, used=used, missing_value=missing_value
    )
    if classes:
        labels = read_outcomes(look_up("y", y, table)).source
        response, many = two_classes(Side(*matrix_design(labels, False), CPU, labels.index)), False
    else:
        response, many = _read_response(look_up("y", y, table), max(count_axes(X), 2))
    return _assemble(x, response, many, intercept, extras, table, options, {})


def _assemble(
    x: Side,
    y: Side,
    many: bool,
    intercept: bool,
    extras: Extras,
    table: DataTable | None,
    options: FitOptions,
    effects: Mapping[str, list[Vector]],
) -> Problem:
    rows, weights = x.matrix.shape[-2], None
    effects = effects or read_effects(extras.absorb, table, rows)
    if not (x.layout.width or intercept or effects):
        raise ValueError("The model has no terms. Give it a column or an intercept.")
    inputs = {"X": (x.matrix, x.labels), "y": (y.matrix, y.labels)}
    if extras.weights is not None:
        weights, _ = inputs["weights"] = read_weights(
            look_up("weights", extras.weights, table), rows
        )
    stacked, cluster_keys = _read_clusters(extras.clusters, table, rows, common_batch(inputs, {}))
    if stacked is not None:
        inputs["clusters"] = stacked.codes, None
    by = list(read_keys("by", extras.by, table, rows).values())
    keys = {"clusters": cluster_keys, "absorb": [*chain(*effects.values())], "by": by}
    batch = common_batch(inputs, keys)
    groups = read_groups(by) if by else None
    clusters = read_clusters(cluster_keys, None if groups is None else groups.codes)
    if stacked is not None:
        clusters = (replace(stacked, codes=stacked.codes.over(batch)),)
    levels = {name: group_codes(vectors) for name, vectors in effects.items()}

    model = Model(
        layout=x.layout,
        intercept=intercept and not effects,
        batch=batch if groups is None else groups.labels.shape,
        rows=rows,
        responses=y.layout,
        many=many,
        options=options,
        weighted=weights is not None,
        clustered=bool(clusters),
        groups=None if groups is None else groups.labels,
        by=key_names(extras.by, table),
        effects={name: labels for name, (_, labels) in levels.items()},
    )
    return Problem(
        model,
        over(x.matrix, batch),
        over(y.matrix, batch),
        x.home,
        choose_device(options.device, x.home),
        weights=over(weights, batch),
        clusters=clusters,
        groups=groups,
        levels=number_levels(list(levels.values())),
    )


def read_effects(absorb: Any, table: DataTable | None, rows: int) -> dict[str, list[Vector]]:
    """The factors in `absorb`, in the form that those of a formula have."""
    return {name: [key] for name, key in read_keys("absorb", absorb, table, rows).items()}


def _read_clusters(
    clusters: Any, table: DataTable | None, rows: int, batch: tuple[int, ...]
) -> tuple[Clusters | None, list[Vector]]:
    """Either clusters for each fit of a stack, or the labels of up to two ways to cluster rows."""
    if clusters is None:
        return None, []
    is_list = lists_vectors(clusters, rows)
    if is_list and batch[-1:] == (len(clusters),) == (2,):
        raise ValueError(
            "clusters lists two vectors, and there are two fits. Pass np.stack(clusters) to give "
            "each fit its own, or np.column_stack(clusters) to cluster both fits in two ways."
        )
    if not (key_names(clusters, table) or (is_list and (len(clusters) == 2 or not batch))):
        clusters = settle(look_up("clusters", clusters, table), "clusters")
        if _is_stack(clusters, rows) and (clusters.shape[-1] == rows or len(clusters.shape) > 2):
            if clusters.shape[:-1] == (2,) and not batch:
                warn(
                    f"clusters has the shape (2, {rows}), which gives two fits, each clustered in "
                    "one way. For one fit with two-way clusters, pass its transpose."
                )
            return stacked_clusters(clusters), []
    keys = read_keys("clusters", clusters, table, rows)
    if len(keys) > 2:
        raise ValueError(
            f"clusters can be one or two sets of labels; got {some(list(keys))}. Where one lies "
            "within another, as firms do in states, give only the larger."
        )
    return None, list(keys.values())


def over(matrix: Any, batch: tuple[int, ...]) -> Any:
    """The matrix, with its batch axes broadcast to `batch` if it has any."""
    return matrix.over(batch) if isinstance(matrix, Numbers | StoredStack) else matrix


def read_design(
    X: Any,
    intercept: bool,
    known: Any = None,
    argument: str = "X",
    used: np.ndarray | None = None,
    missing_value: float | str | None = None,
) -> Side:
    if count_axes(X) > 2:
        stack, home = any_stack(X, argument)
        return Side(stack, Layout(stack.shape[-1]), home)
    features = read_features(X, argument, missing_value)
    features = parse_terms(features, argument, known and known.notations)
    return Side(*matrix_design(features, intercept, known, used), features.home, features.index)


def _read_response(y: Any, design_axes: int) -> tuple[Side, bool]:
    axes = count_axes(y := settle(y, "y"))
    many = axes >= design_axes
    if axes > 2 or (axes == 2 and not many):
        stack, _ = any_stack(y, "y", add_axis=not many)
        return Side(stack, Layout(stack.shape[-1])), many
    features = read_numbers(y, "y")
    matrix, layout = matrix_design(features, True)
    if not isinstance(matrix, Numbers) or matrix.part.is_stored:  # blocks are cut from one array
        matrix = Numbers(Part(matrix.read(ALL, ALL, ALL, CPU)[0]))
    return Side(matrix, layout, features.home, features.index), many


def two_classes(y: Side) -> Side:
    """A response of numbers or dummies as 0 and 1, with its two labels as the layout's recipe."""
    values = y.matrix.read(ALL, ALL, ALL, CPU)[0]
    factors = [levels for levels in y.layout.recipe.levels.values() if levels]
    labels = factors[0] if factors else tuple(np.unique(values[~np.isnan(values)]).tolist())
    if len(labels) != 2 or len(y.layout.terms) > 1:
        held = f"the values {some(labels)}" if len(y.layout.terms) == 1 else "several columns"
        raise ValueError(
            f"y must be one response with two classes, but it has {held}. Use ols for numbers, or "
            "model one class against the rest, as in y == 'case'."
        )
    last = values[:, -1:]
    indicator = last if factors else np.where(np.isnan(last), np.nan, last == labels[1])
    labels = tuple(
        int(one) if isinstance(one, float) and one.is_integer() else one for one in labels
    )
    return y._replace(matrix=Numbers(Part(indicator)), layout=Layout(1, recipe=labels))


def _is_stack(values: Any, rows: int) -> bool:
    return count_axes(values) > 1 and not is_frame(values) and values.shape != (rows, 1)


def read_weights(weights: Any, rows: int) -> tuple[Numbers, Any]:
    """The weights and their pandas index."""
    if _is_stack(weights := settle(weights, "weights"), rows):
        numbers, index = read_stack(weights, "weights", add_axis=True), None
        values = numbers.part.data[..., 0]
    else:
        vector = one_column(read_numbers(weights, "weights"), "weights")
        numbers, index = as_numbers(vector.part), vector.index
        values = vector.part.data[:, 0] if is_plain(vector.part.data) else vector.floats()
    home = device_of(values)
    with home.activate():
        values = home.put(values, home.xp.float64)
        wrong = (values < 0) | (values == math.inf)
        if any_true(wrong):
            at = tuple(np.argwhere(to_host(wrong))[0].tolist())
            raise ValueError(
                f"weights must be finite and not negative, but weights{list(at)} is "
                f"{float(values[at])}. A weight of 0 leaves a row out."
            )
    return numbers, index


def common_batch(
    inputs: Mapping[str, tuple[Any, Any]], keys: Mapping[str, list[Vector]]
) -> tuple[int, ...]:
    """The batch axes of inputs (each a matrix and its pandas index) that describe the same rows."""
    every = list(inputs.items())
    for name, vectors in keys.items():
        places = (name if len(vectors) == 1 else f"{name}[{at}]" for at in range(len(vectors)))
        every += zip(places, ((one.part.data, one.index) for one in vectors), strict=True)
    shapes = [(name, matrix.shape) for name, (matrix, _) in every]
    first, rows = shapes[0][0], shapes[0][1][-2]
    for name, shape in shapes:
        if shape[-2] != rows:
            raise ValueError(
                f"{first} has {rows:,} rows but {name} has {shape[-2]:,}. X is (..., rows, "
                "columns), y is (..., rows) or (..., rows, responses), and the rest have one value "
                "for each row. Transpose what is the other way round."
            )
    check_indexes(**{name: index for name, (_, index) in every})
    batches = {name: tuple(shape[:-2]) for name, shape in shapes if len(shape) > 2}
    if not batches:
        return ()
    listed = ", ".join(f"{name} has {batch}" for name, batch in batches.items())
    if keys.get("by"):
        raise ValueError(f"by needs one design without batch axes, but {listed}.")
    try:
        return np.broadcast_shapes(*batches.values())
    except ValueError:
        raise ValueError(
            f"The batch axes do not broadcast: {listed}. Each must be equal to the others or 1."
        ) from None
