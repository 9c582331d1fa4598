"""What all results share: they are frozen, and they print as a table."""

from typing import Any

import numpy as np

from .tables import Table

SHOWN_ROWS = 10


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


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
