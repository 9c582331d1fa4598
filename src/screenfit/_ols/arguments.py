"""Reads the arguments of `ols` into a `Problem`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._backend import CPU, Device, any_true, choose_device, device_of, to_host
from .._data import (
    ALL,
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
    is_frame,
    is_plain,
    matrix_design,
    number_clusters,
    one_column,
    parse_terms,
    read_features,
    read_groups,
    read_numbers,
    read_stack,
    read_vector,
    settle,
    some,
    stacked_clusters,
)
from .._linear import FitOptions, Model, Problem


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

    def names(self, table: DataTable) -> tuple[str, ...]:
        return tuple(name for one in self for name in key_names(one, table))


def formula_problem(
    text: str, data: Any, extras: Extras, options: FitOptions, used: np.ndarray | None = None
) -> Problem:
    from .._data.formula import caller_names, formula_design, formula_response, parse_formula

    table, scope = DataTable(data, "data"), caller_names()
    taken = extras.names(table)
    left, right = parse_formula(text, [name for name in table.names if name not in taken])
    if right.absorbed:
        raise ValueError(f"The formula {text!r} must read 'response ~ terms', with no '|'.")
    y = Side(*formula_response(left, table, scope))
    x = Side(*formula_design(right, table, scope, used), CPU, table.index)
    problem = _assemble(x, y, y.layout.width > 1, right.intercept, extras, table, options)
    return replace(problem, scope={name: scope[name] for name in right.others})


def array_problem(
    X: Any,
    y: Any,
    intercept: bool,
    extras: Extras,
    options: FitOptions,
    used: np.ndarray | None = None,
) -> Problem:
    X, table = settle(X, "X"), None
    by_name = any(isinstance(one, str | int | np.integer | list | tuple) for one in (y, *extras))
    if by_name and count_axes(X) == 2 and is_frame(X):
        table = DataTable(X, "X")
        if taken := {*extras.names(table), *key_names(y, table)}:
            X = table.select([name for name in table.names if name not in taken])
        if isinstance(y, list) and (responses := key_names(y, table)):
            y = table.select(list(responses))
    x = read_design(X, intercept, used=used)
    response, many = _read_response(look_up("y", y, table), max(count_axes(X), 2))
    return _assemble(x, response, many, intercept, extras, table, options)


def _assemble(
    x: Side,
    y: Side,
    many: bool,
    intercept: bool,
    extras: Extras,
    table: DataTable | None,
    options: FitOptions,
) -> Problem:
    if not (x.layout.width or intercept):
        raise ValueError("The model has no terms. Give it a column or an intercept.")
    rows, weights, clusters, vector, groups = x.matrix.shape[-2], None, None, None, None
    inputs = {"X": (x.matrix, x.labels), "y": (y.matrix, y.labels)}
    if extras.weights is not None:
        weights, _ = inputs["weights"] = read_weights(
            look_up("weights", extras.weights, table), rows
        )
    if extras.clusters is not None:
        given = settle(look_up("clusters", extras.clusters, table), "clusters")
        if _is_stack(given, rows):
            clusters = stacked_clusters(given)
            inputs["clusters"] = clusters.codes, None
        else:
            vector = read_vector(given, "clusters")
            inputs["clusters"] = vector.part.data, vector.index
    keys = read_keys(extras.by, table)
    batch = common_batch(inputs, keys)
    if keys:
        groups = read_groups(keys)
    if vector is not None:
        clusters = number_clusters(vector, None if groups is None else groups.codes, (rows,))

    model = Model(
        layout=x.layout,
        intercept=intercept,
        batch=batch if groups is None else groups.labels.shape,
        rows=rows,
        responses=y.layout,
        many=many,
        options=options,
        weighted=weights is not None,
        clustered=clusters is not None,
        groups=None if groups is None else groups.labels,
        by=key_names(extras.by, table),
    )
    return Problem(
        model,
        over(x.matrix, batch),
        over(y.matrix, batch),
        x.home,
        choose_device(options.device, x.home),
        weights=over(weights, batch),
        clusters=clusters and replace(clusters, codes=clusters.codes.over(batch)),
        groups=groups,
        index=y.labels if x.labels is None else x.labels,
    )


def over(matrix: Any, batch: tuple[int, ...]) -> Any:
    return matrix.over(batch) if isinstance(matrix, Numbers | StoredStack) else matrix


def read_design(
    X: Any, intercept: bool, known: Any = None, argument: str = "X", used: np.ndarray | None = None
) -> Side:
    if count_axes(X) > 2:
        stack, home = any_stack(X, argument)
        return Side(stack, Layout(stack.shape[-1]), home)
    features = read_features(X, argument)
    numbers = known and ~np.isin(np.arange(features.shape[1]), list(known.levels))
    features = parse_terms(features, argument, numbers)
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


def look_up(argument: str, value: Any, table: DataTable | None) -> Any:
    """The values, or the column that they name."""
    if table is not None and (name := table.name_of(value)) is not None:
        return table.column(name)
    is_list = isinstance(value, list | tuple) and all(isinstance(one, str) for one in value)
    if (
        table is not None
        and is_list
        and len(value) != table.rows
        and any(map(table.name_of, value))
    ):
        for name in value:
            table.column(name)  # which raises if there is none
        if len(value) == 1:
            return table.column(value[0])
        raise ValueError(f"{argument} can name one column, but lists {some(value)}. Combine them.")
    if not isinstance(value, str):
        return value
    if table is None:
        raise TypeError(
            f"{argument}={value!r} names a column, but there is no data frame to take it from. "
            "Pass the values themselves."
        )
    return table.column(value)


def key_names(value: Any, table: DataTable | None) -> tuple[str, ...]:
    """The columns that an argument names. A list that is not all names holds the values."""
    if table is None or value is None:
        return ()
    if (name := table.name_of(value)) is not None:
        return (name,)
    if not isinstance(value, list | tuple) or len(value) > len(table.names):
        return ()
    # Numbers are names only where they cannot be one for each row.
    if len(value) == table.rows and not all(isinstance(one, str) for one in value):
        return ()
    names = {name: None for one in value if (name := table.name_of(one)) is not None}
    return tuple(names) if len(names) == len(value) else ()


def read_keys(by: Any, table: DataTable | None) -> list[Vector]:
    if by is None:
        return []
    if table is not None and (names := key_names(by, table)):
        return [table.vector(name) for name in names]
    by = settle(look_up("by", by, table), "by")
    if count_axes(by) == 2 and is_frame(by):
        table = DataTable(by, "by")
        return [table.vector(name) for name in table.names]
    return [read_vector(by, "by")]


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


def common_batch(inputs: Mapping[str, tuple[Any, Any]], keys: list[Vector]) -> tuple[int, ...]:
    """The batch axes of inputs (each a matrix and its pandas index) that describe the same rows."""
    every = [*inputs.items(), *(("by", (key.part.data, key.index)) for key in keys)]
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
    if keys:
        raise ValueError(f"by needs one design without batch axes, but {listed}.")
    try:
        return np.broadcast_shapes(*batches.values())
    except ValueError:
        raise ValueError(
            f"The batch axes do not broadcast: {listed}. Each must be equal to the others or 1."
        ) from None
