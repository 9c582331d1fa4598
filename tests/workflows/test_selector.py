import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import screenfit as sf

from ..stores import Annotated

WITHOUT_SKLEARN = """
import pydoc, sys
sys.modules["sklearn"] = None
import screenfit as sf
from screenfit import *
assert "Screener" in dir(sf) and pydoc.render_doc(sf)
Screener()
"""


@pytest.fixture
def screener():
    pytest.importorskip("sklearn")
    return sf.Screener


def test_without_scikit_learn_only_making_one_fails():
    done = subprocess.run([sys.executable, "-c", WITHOUT_SKLEARN], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError: Screener needs sklearn.")
    assert "'sklearn' extra" in done.stderr


@pytest.mark.parametrize(
    "options", [{}, {"keep": 1, "prune": 0.9, "method": "chi2"}, {"per_class": True}]
)
def test_passes_scikit_learns_checks(screener, options):
    from sklearn.utils import estimator_checks as checks

    assert len(checks.check_estimator(screener(**options), on_skip=None)) > 40
    for check in (
        checks.check_dataframe_column_names_consistency,
        checks.check_transformer_get_feature_names_out,
        checks.check_transformer_get_feature_names_out_pandas,
        checks.check_set_output_transform,
    ):
        check("Screener", screener(**options))


def test_agrees_with_screen_and_keeps_the_device(screener, backend):
    X, y, _ = sf.simulate(200, 50)
    expected = sf.screen(X, y, keep=7)
    fitted = pickle.loads(pickle.dumps(screener(7).fit(X, y)))
    np.testing.assert_array_equal(fitted.pvalues_, expected.pvalue)
    fitted.fit(backend(X), backend(y))
    np.testing.assert_allclose(fitted.scores_, expected.score, atol=1e-14)
    kept = np.sort(expected.selected)
    np.testing.assert_array_equal(fitted.get_support(indices=True), kept)
    np.testing.assert_array_equal(backend.host(fitted.transform(backend(X))), X[:, kept])


def test_sparse_stays_sparse(screener):
    X, y, _ = sf.simulate(200, 50)
    kept = screener(7).fit_transform(scipy.sparse.coo_matrix(X), y)
    np.testing.assert_array_equal(kept.toarray(), screener(7).fit_transform(X, y))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_keep_their_names_text_and_gaps(screener, library):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 100)
    columns = {
        "noise": rng.normal(size=100),
        "dose": np.where(rng.random(100) < 0.1, np.nan, y + rng.normal(0, 0.5, 100)),
        "word": np.where(y, "good", "bad"),
    }
    frame = pytest.importorskip(library).DataFrame(columns)
    fitted = screener(2).set_output(transform=library).fit(frame, y)
    assert fitted.get_feature_names_out().tolist() == ["dose", "word"]
    assert fitted.transform(frame).equals(frame[["dose", "word"]])
    with pytest.raises(ValueError, match="feature names should match"):
        fitted.transform(frame[["word", "dose", "noise"]])


def test_a_dict_of_columns_stays_one(screener):
    X, y, _ = sf.simulate(200, 12)
    kept = screener(1).fit_transform({"noise": X[:, 11], "true": X[:, 0]}, y)
    assert list(kept) == ["true"]


def test_set_output_names_the_columns_of_an_array(screener):
    X, y, _ = sf.simulate(200, 50)
    kept = screener(3).set_output(transform="pandas").fit_transform(X, y)
    assert isinstance(kept, pd.DataFrame)
    assert list(kept) == [f"x{at}" for at in np.sort(sf.screen(X, y, keep=3).selected)]


def test_a_pipeline_screens_within_each_fold(screener):
    from sklearn.model_selection import GridSearchCV, cross_val_score
    from sklearn.naive_bayes import BernoulliNB
    from sklearn.pipeline import make_pipeline

    X, y, _ = sf.simulate(200, 2000)
    pipeline = make_pipeline(screener(20), BernoulliNB())
    search = GridSearchCV(pipeline, {"screener__keep": [1, 10]}).fit(X, y)
    assert search.best_params_ == {"screener__keep": 10} and search.best_score_ > 0.9
    noise = np.random.default_rng(1).permutation(y)
    assert cross_val_score(pipeline, X, noise).mean() < 0.6


def test_strata_reach_the_screen(screener):
    X, y, _ = sf.simulate(200, 50)
    strata = np.arange(200) % 2
    fitted = screener().fit(X, y, strata=strata)
    np.testing.assert_array_equal(fitted.pvalues_, sf.screen(X, y, strata=strata).pvalue)


def unequal_classes():
    """Class k has the features 30k to 30k + 29, and those of the large classes score far higher."""
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(4), [300, 300, 30, 20])
    return rng.poisson(0.5 + 2 * (np.arange(200) // 30 == y[:, None])), y


def test_per_class_gives_every_class_its_turn(screener, backend):
    X, y = unequal_classes()
    assert set(screener(20).fit(X, y).get_support(indices=True) // 30) == {0, 1}
    fitted = screener(22, per_class=True).fit(backend(X), backend(y))
    assert np.bincount(fitted.get_support(indices=True) // 30).tolist() == [6, 6, 5, 5]
    own = np.array([sf.screen(X, y == label).pvalue for label in range(4)])
    np.testing.assert_allclose(backend.host(fitted.result_[3].pvalue), own[3])
    np.testing.assert_allclose(fitted.pvalues_, np.minimum(4 * own.min(axis=0), 1))


def test_per_class_keeps_the_default_number_and_shares_alpha(screener):
    X, y = unequal_classes()
    assert screener(per_class=True).fit(X, y).get_support().sum() == int(650 / np.log(650))
    assert screener("fwer", per_class=True).fit(X, y).get_support(indices=True).tolist() == [
        *range(120)
    ]
    rng = np.random.default_rng(1)
    fits = (
        screener("fdr", per_class=True).fit(X[:, 120:], rng.integers(0, 10, 650)) for _ in range(40)
    )
    assert sum(one.get_support().any() for one in fits) <= 5  # 16 would, at alpha for each class


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, pd.DataFrame])
def test_per_class_takes_from_each_label(screener, form):
    X = np.random.default_rng(0).integers(0, 2, (200, 50))
    labels = np.column_stack([X[:, 3] & X[:, 4], 1 - X[:, 20], 0 * X[:, 0], X[:, 30] | X[:, 31]])
    fitted = screener("fwer", per_class=True).fit(X, form(labels))
    assert fitted.get_support(indices=True).tolist() == [3, 4, 20, 30, 31]
    assert list(fitted.result_) == [0, 1, 3]


def test_per_class_refuses_indexes_that_differ(screener):
    X, y = unequal_classes()
    with pytest.raises(ValueError, match="indexes of X and y differ"):
        screener(per_class=True).fit(pd.DataFrame(X), pd.Series(y)[::-1])


def test_results_in_a_pipeline_show_the_names_that_came_in(screener):
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline

    X, y = unequal_classes()
    frame = pd.DataFrame(X).add_prefix("gene")
    pipeline = make_pipeline(SimpleImputer(), screener(4, per_class=True))
    kept = list(pipeline.set_output(transform="pandas").fit_transform(frame, y))
    assert kept == pipeline.get_feature_names_out().tolist()
    assert all(name in repr(pipeline[-1].result_[label]) for label, name in enumerate(kept))

    fitted = screener(4, per_class=True).fit(Annotated(X, frame.columns), y)
    assert fitted.get_feature_names_out().tolist() == kept


def test_keeping_nothing_gets_a_warning():
    X, y = np.random.default_rng(0).integers(0, 2, (2, 200, 30))
    with pytest.warns(sf.ScreenfitWarning, match="kept no feature with keep='fdr'"):
        assert not sf.Screener("fdr").fit(X, y[:, 0]).get_support().any()
