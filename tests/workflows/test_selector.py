import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import screenfit as sf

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


@pytest.mark.parametrize("options", [{}, {"keep": 1, "prune": 0.9, "method": "chi2"}])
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
