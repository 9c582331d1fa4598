import numpy as np
import pandas as pd
import pytest

import screenfit as sf
from benchmarks import paper
from screenfit._workflows.simulation import PROBABILITIES


def test_frequencies_follow_the_design():
    X, y, active = sf.simulate(40_000, 30)
    assert (X.shape, X.dtype, active.tolist()) == ((40_000, 30), np.int8, list(range(10)))
    assert y.mean() == pytest.approx(0.5, abs=0.01)
    for label, rates in enumerate(PROBABILITIES):
        np.testing.assert_allclose(X[y == label].mean(axis=0), [*rates, *[0.5] * 20], atol=0.015)


def test_other_designs():
    rates, background = [[0], [1], [0.3]], [0, 0.01, 1]
    X, y, _ = sf.simulate(
        300_000, 4, probabilities=rates, background=background, class_shares=[1, 2, 7]
    )
    np.testing.assert_allclose(np.bincount(y) / len(y), [0.1, 0.2, 0.7], atol=0.005)
    np.testing.assert_allclose(X.mean(axis=0), [0.41, *background], rtol=0.05)


def test_the_seed_decides():
    assert np.array_equal(sf.simulate(seed=3).X, sf.simulate(seed=3).X)
    assert not np.array_equal(sf.simulate(seed=3).X, sf.simulate(seed=4).X)


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"p": 9},
        {"probabilities": [0.1, 0.2]},
        {"probabilities": [[0.1], [np.nan]]},
        {"background": [0.1, 0.2]},
        {"class_shares": [1, 0]},
    ],
)
def test_bad_designs(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        sf.simulate(**options)


def graded():
    """12 features, of which each agrees with y on fewer rows than the one before."""
    y = np.arange(30) % 2
    return np.column_stack([np.where(np.arange(30) < flips, 1 - y, y) for flips in range(12)]), y


def test_metrics_by_hand(backend):
    result = sf.screen(*map(backend, graded()), keep=3)
    assert sf.selection_metrics(result, [0, 2, 4, 9]) == pytest.approx(
        {"MMS": 10, "P": 0, "MS": 3, "dc": 2, "di": 1, "CZ": 7 / 8, "IZ": 0.5, "CP1": 0, "CP2": 0.5}
    )
    assert sf.selection_metrics(result, [1, 0]) == pytest.approx(
        {"MMS": 2, "P": 1, "MS": 3, "dc": 2, "di": 1, "CZ": 0.9, "IZ": 0, "CP1": 1, "CP2": 1}
    )
    # floor(30 / ln 30) is 8
    assert [sf.selection_metrics(result, [last])["P"] for last in (7, 8)] == [1, 0]


def test_active_features_by_name_or_mask():
    X, y = graded()
    result = sf.screen(pd.DataFrame(X, columns=list("abcdefghijkl")), y)
    expected = sf.selection_metrics(result, [1, 10])
    assert sf.selection_metrics(result, ["b", "k"]) == expected
    assert sf.selection_metrics(result, np.isin(np.arange(12), [1, 10])) == expected
    for active, message in [(["z"], "active lists 'z'"), ([], "active is empty")]:
        with pytest.raises(ValueError, match=message):
            sf.selection_metrics(result, active)


def test_every_method_finds_the_active_features(backend):
    X, y, active = sf.simulate(320, 300)
    for method in paper.METHODS.values():
        result = sf.screen(backend(X), backend(y), method=method)
        assert sf.selection_metrics(result, active)["MMS"] == 10


def test_the_studies_run():
    table = paper.experiment(repetitions=3)
    assert table.shape == (15, 13)
    assert (table.loc[320, "MMS 50%"] == 10).all()
    assert paper.thin(repetitions=5).loc["Classes 9:1, some noise rare", "difference"].item() > 0
