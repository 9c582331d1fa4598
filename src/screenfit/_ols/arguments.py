"""Reads the arguments of `ols` and `logit` into a `Problem`."""

import math
import re
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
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
    MatrixRecipe,
    Numbers,
    Part,
    StoredStack,
    Vector,
    any_stack,
    as_numbers,
    check_flag,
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
    read_vector,
    settle,
    some,
    stacked_clusters,
    warn,
)
from .._linear import FitOptions, Model, Problem


class Side(NamedTuple):
    """X, y or the weights, once read."""

    matrix: Matrix
    layout: Layout
    home: Device = CPU
    labels: Any = None  # of its rows, in pandas


@dataclass(frozen=True)
class Arguments:
    """The arguments of `ols` or `logit`, as they were given."""

    X: Any
    y: Any
    data: Any
    intercept: bool
    names: Sequence[str] | None
    options: FitOptions
    clusters: Any
    weights: Any = None
    absorb: Any = None
    by: Any = None
    missing_value: float | str | None = None
    is_logistic: bool = False  # then y is read as two classes

    def problem(self, used: np.ndarray | None = None) -> Problem:
        """The problem that they state. Only the `used` rows give factors their levels."""
        check_flag("intercept", self.intercept)
        return self._of_formula(used) if isinstance(self.X, str) else self._of_arrays(used)

    def _taken(self, table: DataTable) -> set[str]:
        """The columns that the other arguments name, which then leave the design."""
        given = self.weights, self.clusters, self.by, self.absorb
        items = (one if lists_vectors(one, table.rows) else [one] for one in given)
        return {name for one in chain(*items) for name in key_names(one, table)}

    def _of_formula(self, used: np.ndarray | None) -> Problem:
        from .._data import formula

        if self.missing_value is not None:
            raise ValueError("missing_value is not for a formula. Replace it by NaN in the data.")
        if (self.y is None) == (self.data is None):
            raise TypeError("A formula needs data=, a data frame, and no y: it names its response.")
        if not self.intercept:
            raise ValueError("A formula decides its own intercept: write 'y ~ 0 + ...' for none.")
        table = DataTable(self.y if self.data is None else self.data, "data")
        scope, taken = formula.caller_names(), self._taken(table)
        left, right = formula.parse_formula(
            self.X, [one for one in table.names if one not in taken]
        )
        if right.absorbed and self.absorb is not None:
            raise ValueError(
                "Give fixed effects either after the formula's '|' or in absorb=, not both."
            )
        if (right.absorbed or self.absorb is not None) and not right.intercept:
            # The effects make a dummy redundant too, as an intercept does.
            right = replace(right, terms=((), *right.terms))
        if self.is_logistic:
            y = two_classes(Side(*formula.formula_design(left, table, scope, is_response=True)))
        else:
            y = Side(*formula.formula_response(left, table, scope))
        x = Side(*formula.formula_design(right, table, scope, used), CPU, table.index)
        effects = formula.formula_effects(right, table, scope)
        problem = self._assemble(x, y, y.layout.width > 1, right.intercept, table, effects)
        is_panel = problem.levels or problem.clusters or problem.groups
        if is_panel and used is None and re.search(r"(?<![\w.])lag\(", self.X):
            warn(
                "lag() takes the row above, even if that is of another group, cluster or level of "
                "a fixed effect. For a panel, make the column first, as in "
                "frame.groupby('firm')['x'].shift()."
            )
        return replace(problem, scope={name: scope[name] for name in right.others})

    def _of_arrays(self, used: np.ndarray | None) -> Problem:
        X, y, table, function = self.X, self.y, None, "logit" if self.is_logistic else "ols"
        if y is None or self.data is not None:
            raise TypeError(
                f"Call {function}(X, y) with arrays or frames, or {function}('y ~ a + b', "
                f"data=frame) with a formula; got X of type {type(X).__name__} and "
                f"{'no y' if y is None else 'data='}."
            )
        X, given = settle(X, "X"), (y, self.weights, self.clusters, self.by, self.absorb)
        by_name = any(isinstance(one, str | int | np.integer | list | tuple) for one in given)
        if by_name and count_axes(X) == 2 and is_frame(X):
            table = DataTable(X, "X")
            if taken := {*self._taken(table), *key_names(y, table)}:
                X = table.select([name for name in table.names if name not in taken])
            if isinstance(y, list) and (responses := key_names(y, table)):
                y = table.select(list(responses))
        has_reference = self.intercept or self.absorb is not None
        x = read_design(X, "X", has_reference, None, used, self.missing_value)
        if self.is_logistic:
            labels = read_outcomes(look_up("y", y, table)).source
            y, many = two_classes(Side(*matrix_design(labels, False), CPU, labels.index)), False
        else:
            y, many = _read_response(look_up("y", y, table), max(count_axes(X), 2))
        return self._assemble(x, y, many, self.intercept, table, {})

    def _assemble(
        self,
        x: Side,
        y: Side,
        many: bool,
        intercept: bool,
        table: DataTable | None,
        effects: Mapping[str, list[Vector]],
    ) -> Problem:
        rows = x.matrix.shape[-2]
        effects = effects or read_effects(self.absorb, table, rows)
        if not (x.layout.width or intercept or effects):
            raise ValueError("The model has no terms. Give it a column or an intercept.")
        sides = {"X": x, "y": y, **read_weights(self.weights, table, rows)}
        stacked, cluster_keys = _read_clusters(self.clusters, table, rows, common_batch(sides))
        if stacked is not None:
            sides["clusters"] = Side(stacked.codes, Layout(1))
        by = list(read_keys("by", self.by, table, rows).values())
        absorb = [*chain(*effects.values())]
        batch = common_batch(sides, clusters=cluster_keys, absorb=absorb, by=by)
        groups = read_groups(by) if by else None
        clusters = read_clusters(cluster_keys, groups.codes if groups else None)
        if stacked is not None:
            clusters = (replace(stacked, codes=stacked.codes.over(batch)),)
        levels = {name: group_codes(vectors) for name, vectors in effects.items()}
        model = Model(
            layout=x.layout if self.names is None else _renamed(x.layout, self.names),
            intercept=intercept and not effects,
            batch=batch if groups is None else groups.labels.shape,
            rows=rows,
            responses=y.layout,
            many=many,
            options=self.options,
            weighted="weights" in sides,
            clustered=bool(clusters),
            groups=groups.labels if groups else None,
            by=key_names(self.by, table),
            effects={name: labels for name, (_, labels) in levels.items()},
        )
        X, Y, weights = (over(sides.get(name), batch) for name in ("X", "y", "weights"))
        device = choose_device(self.options.device, x.home)
        codes = number_levels([*levels.values()])
        return Problem(model, X, Y, x.home, device, weights, clusters, groups, codes)


def _renamed(layout: Layout, names: Sequence[str]) -> Layout:
    if layout.labels is not None:
        raise ValueError("names is for arrays. A frame or a formula names its own columns.")
    if isinstance(names, str) or len(names) != layout.width:
        raise ValueError(
            f"names needs one name for each of the {layout.width:,} columns of X, and none for "
            f"the intercept; got {1 if isinstance(names, str) else len(names):,}."
        )
    return replace(layout, labels=tuple(map(str, names)))


def over(side: Side | None, batch: tuple[int, ...]) -> Any:
    """A side's matrix, with its batch axes broadcast to `batch` if it has any."""
    matrix = side and side.matrix
    return matrix.over(batch) if isinstance(matrix, Numbers | StoredStack) else matrix


def read_design(
    X: Any,
    argument: str,
    intercept: bool,
    known: MatrixRecipe | None,
    used: np.ndarray | None = None,
    missing_value: float | str | None = None,
) -> Side:
    """An X that is no formula. `known` repeats the design of a fit."""
    if count_axes(X) > 2:
        stack, home = any_stack(X, argument)
        return Side(stack, Layout(stack.shape[-1]), home)
    features = read_features(X, argument, missing_value)
    features = parse_terms(features, argument, known.notations if known else None)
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


def read_weights(weights: Any, table: DataTable | None, rows: int) -> dict[str, Side]:
    """The weights under that name, if there are any."""
    if weights is None:
        return {}
    if _is_stack(weights := settle(look_up("weights", weights, table), "weights"), rows):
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
    return {"weights": Side(numbers, Layout(1), home, index)}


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


def read_effects(absorb: Any, table: DataTable | None, rows: int) -> dict[str, list[Vector]]:
    """The factors in `absorb`, in the form that those of a formula have."""
    return {name: [key] for name, key in read_keys("absorb", absorb, table, rows).items()}


def common_batch(sides: Mapping[str, Side], **keys: list[Vector]) -> tuple[int, ...]:
    """The batch axes of some matrices and vectors of labels, which must describe the same rows."""
    every = {name: (side.matrix.shape, side.labels) for name, side in sides.items()}
    for name, vectors in keys.items():
        for at, one in enumerate(vectors):
            every[f"{name}[{at}]" if len(vectors) > 1 else name] = one.part.data.shape, one.index
    first, (design, _) = next(iter(every.items()))
    for name, (shape, _) in every.items():
        if shape[-2] != design[-2]:
            is_transposed = design[-1] == shape[-2] or shape[-1] == design[-2]
            raise ValueError(
                f"{first} has {design[-2]:,} rows but {name} has {shape[-2]:,}. X is (..., rows, "
                "columns), y is (..., rows) or (..., rows, responses), and the rest have one value "
                "for each row. "
                + (
                    "Transpose what is the other way round."
                    if is_transposed
                    else "Match their rows first, as with reindex or merge."
                )
            )
    check_indexes(**{name: index for name, (_, index) in every.items()})
    batches = {name: tuple(shape[:-2]) for name, (shape, _) in every.items() if len(shape) > 2}
    listed = ", ".join(f"{name} has {batch}" for name, batch in batches.items())
    if batches and keys.get("by"):
        raise ValueError(f"by needs one design without batch axes, but {listed}.")
    try:
        return np.broadcast_shapes(*batches.values()) if batches else ()
    except ValueError:
        raise ValueError(
            f"The batch axes do not broadcast: {listed}. Each must be equal to the others or 1."
        ) from None


def look_up(argument: str, value: Any, table: DataTable | None) -> Any:
    """The values, or the column that they name."""
    if table is None:
        if not isinstance(value, str):
            return value
        raise TypeError(
            f"{argument}={value!r} names a column, but there is no data frame to take it from. "
            "Pass the values themselves."
        )
    if isinstance(value, str) or table.name_of(value) is not None:
        return table.column(str(value))
    is_list = isinstance(value, list | tuple) and len(value) != table.rows
    if not (
        is_list
        and all(isinstance(one, str) for one in value)
        and any(one in table for one in value)
    ):
        return value
    first, *others = map(table.column, value)  # which raises if there is none
    if len(set(value)) < len(value):
        raise ValueError(f"{argument} lists a column twice in {some(value)}. Name each once.")
    if others:
        raise ValueError(f"{argument} takes one column, but lists {some(value)}. Choose one.")
    return first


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


def lists_vectors(value: Any, rows: int) -> bool:
    """Whether this is a list such as [firm, year], whose items each label all the rows."""
    if not isinstance(value, list | tuple) or len(value) == rows:
        return False
    return any(isinstance(one, Sized) and not isinstance(one, str | bytes) for one in value)


def read_keys(argument: str, value: Any, table: DataTable | None, rows: int) -> dict[str, Vector]:
    """One or more vectors of labels, each under its column's name or else its place in `value`."""
    if value is None:
        return {}
    if table is not None and (names := key_names(value, table)):
        return {name: table.vector(name) for name in names}
    if not lists_vectors(value, rows):
        value = settle(look_up(argument, value, table), argument)
        if count_axes(value) == 2 and is_frame(value):
            table = DataTable(value, argument)
            return {name: table.vector(name) for name in table.names}
        is_matrix = count_axes(value) == 2 and value.shape[0] == rows
        value = [value[:, at] for at in range(value.shape[1])] if is_matrix else [value]
    keys: dict[str, Vector] = {}
    for at, one in enumerate(value):
        place = argument if len(value) == 1 else f"{argument}[{at}]"
        name = one if isinstance(one, str) else getattr(one, "name", None)
        name = name if isinstance(name, str) and name and name not in keys else place
        keys[name] = read_vector(look_up(argument, one, table), place)
    return keys
