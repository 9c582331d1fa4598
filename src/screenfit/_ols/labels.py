"""Arguments that give a value for each row, either as they are or as the names of columns."""

from collections.abc import Sized
from typing import Any

from .._data import DataTable, Vector, count_axes, is_frame, read_vector, settle, some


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
        if len(set(value)) < len(value):
            raise ValueError(f"{argument} lists a column twice in {some(value)}. Name each once.")
        raise ValueError(f"{argument} takes one column, but lists {some(value)}. Choose one.")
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
