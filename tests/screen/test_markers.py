import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import screenfit as sf

from ..stores import Annotated, Chunked


def cells(seed=0, rows=300, width=40):
    """Counts and measurements, mostly zero, some missing. Class k is high in every fourth."""
    rng = np.random.default_rng(seed)
    y = rng.choice(4, rows, p=[0.5, 0.3, 0.15, 0.05])
    X = rng.poisson(0.4 + rng.random(width) * (np.arange(width) % 4 == y[:, None])) * 1.0
    X[:, ::3] *= rng.lognormal(0, 0.2, X[:, ::3].shape)
    X[:, ::5][rng.random(X[:, ::5].shape) < 0.1] = np.nan
    X[:, 1] = 0
    return X, y


def test_markers_are_the_best_of_each_class_against_the_rest(backend, kernels):
    X, y = cells()
    result = sf.markers(backend(X), backend(y), top=6)
    backend.host(result.pvalue)
    screens = [sf.screen(X, y == label) for label in range(4)]
    pvalues = np.array([one.pvalue for one in screens])
    adjusted = np.full(pvalues.shape, np.nan)
    adjusted[pvalues >= 0] = stats.false_discovery_control(pvalues[pvalues >= 0])
    assert result.n_tests == 4 * 39
    frame = result.to_frame()
    assert frame["class"].tolist() == np.repeat(range(4), 6).tolist()
    for label, own in frame.groupby("class"):
        at, screen = own.position.to_numpy(), screens[label]
        inside, outside = (pd.DataFrame(X[rows]) for rows in (y == label, y != label))
        higher = inside.mean() > outside.mean()
        assert at.tolist() == [one for one in np.argsort(screen.log_pvalue) if higher[one]][:6]
        assert_allclose(own.statistic, screen.statistic[at], 1e-10)
        assert_allclose(own.pvalue, screen.pvalue[at], 1e-8)
        assert_allclose(own.adjusted, adjusted[label, at], 1e-8)
        for side, rows in {"in": inside, "out": outside}.items():
            assert_allclose(own[f"mean_{side}"], rows.mean()[at])
            assert_allclose(own[f"nonzero_{side}"], ((rows > 0).sum() / rows.count())[at])


def test_an_outlier_neither_makes_a_marker_nor_contradicts_one():
    y = np.repeat([0, 1], 50)
    X = np.column_stack([y, y, y * (np.arange(100) % 2)]) * 1.0
    X[0, :2] = 1000  # class 0 now has the higher mean, and class 1 still the higher values
    assert sf.markers(X, y, top=1).to_frame()[["class", "feature"]].values.tolist() == [[1, "x2"]]


def test_sparse_and_small_blocks_change_nothing(backend, limit_work_space):
    X, y = cells(1)
    expected = sf.markers(X, y, top=3).to_frame()
    limit_work_space(60_000)
    for form in (backend(X), backend.sparse(scipy.sparse.csr_array(X))):
        assert_frame_equal(sf.markers(form, y, top=3, device=backend.device).to_frame(), expected)


def test_a_backed_matrix_is_read_once_and_dask_agrees(monkeypatch):
    import dask.array

    X, y = cells(2)
    names = [f"gene{at}" for at in range(40)]
    expected = sf.markers(X, y, names=names).to_frame()
    monkeypatch.setattr("screenfit._backend.devices.WORK_BYTES", 60_000)
    rows = []
    backed = Chunked(scipy.sparse.csr_array(X), on_read=lambda key: rows.extend(range(300)[key[0]]))
    backed.format = "csr"
    for matrix in (backed, dask.array.from_array(X, (100, 9))):
        assert_frame_equal(sf.markers(Annotated(matrix, names), y).to_frame(), expected)
    assert len(rows) < 2 * 300


def test_a_bed_file_equals_its_genotypes(tmp_path):
    from bed_reader import open_bed, to_bed

    X, y = cells(rows=301)
    to_bed(tmp_path / "a.bed", X := X.round().clip(0, 2))
    with open_bed(tmp_path / "a.bed") as bed:
        expected = sf.markers(X, y, names=bed.sid.tolist()).to_frame()
        found = sf.markers(bed, y).to_frame()
        loci = ["chromosome", "bp_position", "counted_allele", "other_allele"]
        assert_frame_equal(found.drop(columns=loci), expected)
        assert found["bp_position"].tolist() == bed.bp_position[found["position"]].tolist()


def test_each_label_of_a_multi_label_y_is_a_class():
    X, y = cells(3)
    labels = pd.DataFrame({"low": y < 2, "never": False, "odd": np.where(y == 0, np.nan, y % 2)})
    found = sf.markers(X, labels, top=4).to_frame().drop(columns="adjusted").set_index("class")
    assert found.index.unique().tolist() == ["low", "odd"]
    for name in ("low", "odd"):
        alone = sf.markers(X, labels[name], top=4).to_frame()
        assert found.loc[name].values.tolist() == alone[found.columns][4:].values.tolist()


def test_rows_without_a_class_are_left_out_and_many_bins_work():
    X, y = cells(4, rows=2000)
    X, known = X + np.random.default_rng(0).random(X.shape), np.arange(2000) % 7 > 0
    found = sf.markers(X, np.where(known, y, np.nan), bins=40, top=2).to_frame()
    assert found.df.min() == 39
    expected = sf.markers(X[known], y[known] * 1.0, bins=40, top=2).to_frame()
    assert_frame_equal(found, expected)


def test_noise_seldom_has_a_significant_marker():
    rng, (X, y) = np.random.default_rng(0), cells(5, width=100)
    runs = (sf.markers(X, rng.permutation(y), top=1).to_frame() for _ in range(40))
    assert sum(run.adjusted.min() <= 0.05 for run in runs) <= 4


def test_results_print_and_pickle_even_when_empty():
    X, y = cells()
    result = pickle.loads(pickle.dumps(sf.markers(X, np.array(["<b>", "B", "NK", "T"])[y])))
    assert "Markers of 4 classes among 40 features" in repr(result)
    assert "<b>" not in result._repr_html_()
    none = sf.markers(np.ones((300, 3)), y)
    assert len(none) == len(none.to_frame()) == none.n_tests == 0 and "NaN" in repr(none)


def test_bad_input_is_named():
    X, y = cells()
    with pytest.raises(ValueError, match="Column 1 of y has the values 0, 1, 2, 3"):
        sf.markers(X, np.column_stack([y > 1, y]))
    with pytest.raises(ValueError, match="None of the 2 columns of y varies"):
        sf.markers(X, np.zeros((300, 2)))
    with pytest.raises(ValueError, match="top must be"):
        sf.markers(X, y, top=0)


@pytest.mark.parametrize("labels", [[0, 1, 2, 4, 5, 7, 8, 10, 13, 14, 17, 21], range(-1, 12)])
def test_numbered_clusters_are_classes_whatever_their_numbers(labels):
    y = np.repeat(labels, 30)
    X = np.random.default_rng(0).poisson(1, (len(y), 40))
    X[:, : len(labels)] += 4 * (y[:, None] == np.array(labels))
    table = sf.markers(X, y, top=1).to_frame()
    assert table["class"].tolist() == list(labels)
    assert table.position.tolist() == list(range(len(labels)))


def test_without_a_top_every_higher_feature_is_kept():
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 2, (90, 50)), np.arange(90) % 3
    table = sf.markers(X, y, top=None).to_frame()
    for label, own in table.groupby("class"):
        higher = X[y == label].mean(axis=0) > X[y != label].mean(axis=0)
        assert sorted(own.position) == np.flatnonzero(higher).tolist()
