"""What all results share: they are frozen, and they print as a table."""

import numpy as np

from .tables import Table

SHOWN_ROWS = 10


class Result:
    """Base of the results, which are `@dataclass(frozen=True, eq=False, repr=False)`."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                vars(self)[name] = read_only(value)

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
