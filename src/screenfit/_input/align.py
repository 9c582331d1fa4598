"""Checks that inputs describe the same rows."""

from typing import Any

import numpy as np

from .checks import some


def check_rows(**inputs: Any) -> None:
    """Refuse inputs (each with `shape` and `index`, or None) whose lengths or indexes differ."""
    given = {name: one for name, one in inputs.items() if one is not None}
    first, rows = next((name, one.shape[0]) for name, one in given.items())
    for name, one in given.items():
        if one.shape[0] != rows:
            raise ValueError(
                f"{first} has {rows:,} rows but {name} has {one.shape[0]:,}. Both need one row "
                f"for each observation; if {first} has features as rows, transpose it."
            )
    check_indexes(**{name: one.index for name, one in given.items()})


def check_indexes(**indexes: Any) -> None:
    """Refuse pandas indexes that differ, since rows are paired by position. None is skipped."""
    labelled = [(name, index) for name, index in indexes.items() if index is not None]
    for name, index in labelled[1:]:
        first, reference = labelled[0]
        if reference.equals(index):
            continue
        strays = np.asarray(index.difference(reference, sort=False), dtype=object)
        how = f"{name} has the labels {some(strays)}" if len(strays) else "the order differs"
        raise ValueError(
            f"The pandas indexes of {first} and {name} differ ({how}), so their rows may not "
            f"match. Align them with {name}.loc[{first}.index], or pass {name}.to_numpy() to pair "
            "rows by position."
        )
