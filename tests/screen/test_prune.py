"""Pruning against a plain walk over a whole matrix of associations."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse, stats

import screenfit as sf
from screenfit._screen import prune


def assert_walks(found, squared, most, limit):
    kept, proxy = [], np.full(len(squared), -1)
    for j in found.ranking:
        if kept and squared[j, kept].max() > limit:
            proxy[j] = kept[squared[j, kept].round(10).argmax()]
        elif len(kept) == most:
            break
        else:
            kept.append(j)
    assert_array_equal(found.selected, kept)
    assert_array_equal(found.proxy, proxy)
    assert np.sum(proxy >= 0) >= min(most - 1, 5)


@pytest.mark.parametrize("most", [3, 20, 100])
@pytest.mark.parametrize(
    ("container", "limits"),
    [(np.asarray, {}), (np.asarray, {"ROWS_AT_ONCE": 70}), (sparse.csr_array, {})],
    ids=["dense", "tall", "sparse"],
)
def test_pruning_matches_a_loop(backend, monkeypatch, container, limits, most):
    monkeypatch.setattr(prune, "BATCH", 16)
    for name, value in limits.items():
        monkeypatch.setattr(prune, name, value)
    rng = np.random.default_rng(0)
    X = np.repeat(rng.integers(0, 3, (300, 25)), 6, axis=1).astype(float)
    X = np.where(rng.random(X.shape) < 0.04, rng.choice([0, 1, 2, np.nan], X.shape), X)
    y = np.append(rng.integers(0, 2, 295), [np.nan] * 5)
    found = sf.screen(container(X), y, keep=most, prune=0.85, device=backend.device)
    X = X[:295]
    assert_walks(found, np.corrcoef(np.where(X == X, X, np.nanmean(X, axis=0)).T) ** 2, most, 0.85)


@pytest.mark.parametrize("levels", [4, 40])
def test_pruning_text_matches_a_loop(backend, monkeypatch, levels):
    monkeypatch.setattr(prune, "BATCH", 7)
    rng = np.random.default_rng(0)
    codes = np.repeat(rng.integers(0, levels, (400, 6)), 4, axis=1)
    codes = np.where(rng.random(codes.shape) < 0.05, rng.integers(-1, levels, codes.shape), codes)
    frame = pd.DataFrame(np.where(codes < 0, None, codes.astype(str)), columns=range(24)).radd("x")
    squared = np.zeros((24, 24))
    for i, j in np.ndindex(24, 24):
        both = (codes[:, [i, j]] >= 0).all(axis=1)
        table = stats.contingency.crosstab(codes[both, i], codes[both, j]).count
        squared[i, j] = (
            stats.chi2_contingency(table).statistic / both.sum() / (max(table.shape) - 1)
        )
    found = sf.screen(frame, rng.integers(0, 2, 400), keep=12, prune=0.8, device=backend.device)
    assert_walks(found, squared, 12, 0.8)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_units_and_infinities_do_not_hide_a_copy(backend, container):
    x = np.random.default_rng(0).exponential(size=200)
    X = np.column_stack([x, x * 1e200, x * 1e-200, x + 1e9, np.where(x == x.min(), -np.inf, x)])
    found = sf.screen(container(X), x > 1, prune=0.9, device=backend.device)
    assert_array_equal(found.proxy, [-1, 0, 0, 0, 0])


def test_pruning_sees_through_relabelled_text():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 4, 200)
    frame = pd.DataFrame(
        {
            "a": np.array(list("wxyz"))[codes],
            "copy": np.array(list("qapb"))[codes],
            "coarse": np.array(list("aabc"))[codes],
            "yes": np.where(codes > 1, "yes", "no"),
            "number": 7.0 * (codes <= 1),
        }
    )
    result = sf.screen(frame, codes % 3, prune=0.9).to_frame().set_index("feature")
    assert result.proxy.dropna().to_dict() == {"copy": "a", "number": "yes"}
