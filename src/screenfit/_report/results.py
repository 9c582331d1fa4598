"""What all results share: they are frozen, and print as a table."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import read_only
from .._data import Legend
from .tables import Table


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


@dataclass(frozen=True, eq=False, repr=False)
class FeatureResult(Result):
    """Base of the results that speak of the columns of X."""

    _legend: Legend = field(kw_only=True)

    @cached_property
    def names(self) -> np.ndarray:
        """The column names of X, on the host; "x0", "x1" and so on if it has none."""
        return self._legend.all_names()

    @property
    def n_features(self) -> int:
        """The number of columns of X."""
        return self._legend.width

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached labels, which are slow to pickle."""
        return {one.name: getattr(self, one.name) for one in fields(self)}
