"""Each response is read as numbers, two classes or several classes, whatever stands beside it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from screenfit._data import read_outcomes

ROWS = 240
THREE = np.arange(ROWS) % 3
LATE = np.arange(ROWS) == ROWS - 1  # a row that the first look at a response does not reach
ORDER = pd.CategoricalDtype(["low", "unused", "mid", "high"], ordered=True)

# Each is a response, its number of classes, and its values.
RESPONSES = {
    "numbers": (THREE / 2, 0, THREE / 2),
    "two numbers": (
        np.where(LATE, np.nan, THREE % 2 + 1),
        2,
        np.where(LATE, np.nan, THREE % 2 + 1),
    ),
    "a late third": (THREE % 2 + 5 * LATE, 0, THREE % 2 + 5 * LATE),
    "a late second": (LATE, 2, LATE),
    "constant": (np.ones(ROWS), 0, np.ones(ROWS)),
    "two words": (np.array(["yes", "no"])[THREE % 2], 2, 1 - THREE % 2),
    "three words": (np.array(["a", "z", "p"])[THREE], 3, np.array([0, 2, 1])[THREE]),
    "digits": (np.array(["5", "10", "20"])[THREE], 0, np.array([5, 10, 20])[THREE]),
    "scale": (pd.Categorical.from_codes(THREE + (THREE > 0), dtype=ORDER), 0, THREE + (THREE > 0)),
    "two of a scale": (pd.Categorical.from_codes(THREE % 2 * 3, dtype=ORDER), 2, THREE % 2),
    "dates": (THREE.astype("M8[D]"), 0, THREE),
}


def test_a_response_is_read_alike_alone_and_among_others():
    together = read_outcomes({name: one[0] for name, one in RESPONSES.items()}, numeric=True)
    for at, (column, n_classes, values) in enumerate(RESPONSES.values()):
        alone = read_outcomes(column, numeric=True)
        assert alone.is_vector and alone.n_classes[0] == together.n_classes[at] == n_classes
        assert_array_equal(alone.values[:, 0], values)
        assert_array_equal(together.values[:, at], values)
    with pytest.raises(ValueError, match="'three words' of y has the classes 'a', 'p', 'z'"):
        together.refuse_several_classes()


def test_two_numbers_are_two_classes(backend):
    y = np.column_stack([THREE, RESPONSES["two numbers"][0]])
    outcomes = read_outcomes(backend(y))
    assert outcomes.n_classes.tolist() == [0, 2]
    assert outcomes.groups(1)[1].tolist() == [1, 2]
    assert read_outcomes(backend(y), categorical_y=True).n_classes.tolist() == [3, 2]
    assert read_outcomes(backend(y), categorical_y=False).n_classes.tolist() == [0, 0]
