"""Long tables: a row for each fit, response and term."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._backend.devices import Array, device_of, to_host
from .._backend.ops import pick
from .._report.tables import as_objects
from .problem import Model


def long_table(
    model: Model,
    terms: Sequence[Any] | None,
    arrays: Mapping[str, Array],
    most: int | None = None,
    every_key: bool = False,
    item: str = "term",
) -> dict[str, Any]:
    """Host columns for arrays shaped (batch..., [terms], [responses]), or their first rows.

    A key that has only one value is left out, unless `every_key` is set.
    """
    count, responses = 1 if terms is None else len(terms), model.responses.width
    total = model.fits * responses * count
    shape = (model.fits, responses, count)
    fit, response, term = np.unravel_index(np.arange(min(total, most or total)), shape)
    columns: dict[str, Any] = {}
    if model.batch or every_key:
        columns["fit"] = fit if model.groups is None else model.groups[fit]
        if most is not None and model.groups is not None:  # labels are shown in full
            columns["fit"] = as_objects(columns["fit"])
    if model.many or every_key:
        names = model.responses.labels
        columns["response"] = response if names is None else _labelled(names, response, most)
    if terms is not None:
        columns[item] = _labelled(terms, term, most)
    for name, array in arrays.items():
        home = device_of(array)
        array = home.xp.asarray(array)
        own = count if math.prod(array.shape) == total else 1  # a value for the whole fit repeats
        with home.activate():
            array = home.xp.reshape(array, (model.fits, own, responses))
            if most is not None:
                columns[name] = to_host(pick(array, fit, term % own, response))
                continue
        columns[name] = np.broadcast_to(to_host(array).mT, shape).flatten()
    return columns


def _labelled(names: Sequence[Any], codes: np.ndarray, most: int | None) -> Any:
    labels = np.fromiter(names, object, len(names))
    if most is not None:
        return labels[codes]
    import pandas as pd

    return pd.Index(labels.tolist()).array.take(codes)  # far quicker than converting each row
