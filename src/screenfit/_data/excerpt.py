"""Copies some columns out of a `Source`, each in its own dtype and layout."""

from dataclasses import replace

import numpy as np

from .._backend import pick, sparse
from .source import Part, Source


def excerpt(source: Source, columns: np.ndarray) -> Source:
    """The columns at some rising positions."""
    parts: list[Part] = []
    for part in source.parts:
        held, within = part.locate(columns)
        if not len(within):
            continue
        if part.is_sparse:
            data = sparse.canonical(sparse.take_columns(part.data, within))
        else:
            data = pick(part.data, slice(None), within)
        own = None if len(within) == len(columns) else np.flatnonzero(held)
        parts.append(replace(part, data=data, columns=own))
    shape = source.shape[0], len(columns)
    names = None if source.names is None else source.names[columns]
    return Source(tuple(parts), shape, source.home, names)
