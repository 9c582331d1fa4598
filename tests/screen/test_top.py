"""`screen(top=...)` equals the head of the whole screen, and what cannot fit is refused."""

import pickle
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from statsmodels.stats.multitest import multipletests

import screenfit as sf
from screenfit._stats import multiplicity
from tests.reference import mixed_columns
from tests.stores import Chunked

FIELDS = ("score", "statistic", "df", "pvalue", "log_pvalue", "n_obs", "n_levels", "binned")


@pytest.mark.parametrize("top", [1, 7, 1000])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "ig", "keep": "fdr", "alpha": 0.5},
        {"method": "correlation", "keep": "fwer"},
        {"method": "correlation", "min_count": 40},
        {"method": "kolmogorov", "permutations": 19, "keep": "fdr", "alpha": 0.5},
        {"permutations": 19, "keep": "fwer"},
    ],
    ids=["lr", "ig", "correlation", "min_count", "kolmogorov", "permutations"],
)
def test_the_best_are_those_of_the_whole_screen(backend, limit_work_space, options, top):
    X, y = mixed_columns()
    X = np.hstack([X, X[:, 30:32]])  # ties
    whole = sf.screen(X, y, **options)
    limit_work_space(100_000 if options.get("method") != "correlation" else 10_000)
    with warnings.catch_warnings(action="ignore", category=sf.ScreenfitWarning):
        hits = sf.screen(backend(X), backend(y), top=top, **options)
    best = whole.ranking[:top]
    assert_array_equal(backend.host(hits.feature), best)
    assert_array_equal(backend.host(hits.selected), whole.selected[np.isin(whole.selected, best)])
    for name in FIELDS + ("perm_pvalue",) * ("permutations" in options):
        assert_allclose(backend.host(getattr(hits, name)), getattr(whole, name)[best], 1e-9, 1e-12)
    for method in ["bh", "holm", "bonferroni"] + ["maxT"] * ("permutations" in options):
        assert_allclose(backend.host(hits.adjusted(method)), whole.adjusted(method)[best], 1e-9)
    assert_array_equal(hits.enriched, whole.enriched[best])
    assert (len(hits), hits.n_features) == (len(best), X.shape[1])
    assert hits.n_tests == np.isfinite(whole.adjusted()).sum()


@given(st.lists(st.floats(0, 1) | st.sampled_from([1e-3, 0.02]), min_size=1, max_size=40))
def test_corrections_in_runs_equal_those_of_statsmodels(pvalues):
    rising = np.sort(pvalues)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiplicity, "AT_ONCE", 3)
        for method, theirs in [("bh", "fdr_bh"), ("bonferroni", "bonferroni")]:
            runs = sorted(multiplicity.adjust_rising(rising, method), key=lambda run: run[0])
            found = np.concatenate([run for _, run in runs])
            assert_allclose(found, multipletests(rising, method=theirs)[1], 1e-12, 1e-300)
        found = np.concatenate([run for _, run in multiplicity.adjust_rising(rising, "holm")])
    tests = len(rising) - np.arange(len(rising))
    assert_allclose(found, [min(1, max((rising * tests)[: at + 1])) for at in range(len(rising))])


def test_hits_print_pickle_prune_and_transform():
    X, y = mixed_columns()
    frame = pd.DataFrame(X).add_prefix("c").assign(copy=X[:, 30], text=np.array(list("abc"))[y])
    whole = sf.screen(frame, y, keep=4, prune=0.9)
    hits = pickle.loads(pickle.dumps(sf.screen(frame, y, keep=4, prune=0.9, top=9)))
    assert_array_equal(hits.selected, whole.selected)
    assert_array_equal(hits.proxy, whole.proxy[hits.feature])
    assert (hits.proxy == 30).any()
    pd.testing.assert_frame_equal(hits.to_frame(), whole.to_frame().loc[hits.feature])
    pd.testing.assert_frame_equal(hits.transform(frame.iloc[:, ::-1]), whole.transform(frame))
    assert "4 of 46 features selected" in repr(hits)
    assert "text" in hits._repr_html_()
    assert sf.screen(X, y, top=1).names[0] == f"x{sf.screen(X, y).ranking[0]}"
    assert hits.plot().get_xlabel() == "rank by strength of evidence"
    with pytest.raises(AttributeError):
        hits.score = 0


def test_a_rule_that_reaches_past_the_best_is_reported():
    X, y = mixed_columns()
    X = np.hstack([X, y[:, None] + X[:, 1:4]])
    count = len(sf.screen(X, y, keep="fdr").selected)
    with pytest.warns(sf.ScreenfitWarning, match="Raise top"):
        sf.screen(X, y, keep="fdr", top=count - 1)
    with pytest.warns(sf.ScreenfitWarning, match="Raise top"):
        sf.screen(np.tile(X[:, 30:31], 5), y, keep=2, top=3, prune=0.9)
    with warnings.catch_warnings(action="error"):
        sf.screen(X, y, keep="fdr", top=count)
        sf.screen(X, y, top=2)
    for options in ({"keep": 4}, {"keep": "ratio"}):
        with pytest.raises(ValueError, match="needs more than the best top=3"):
            sf.screen(X, y, top=3, **options)
    with pytest.raises(ValueError, match="top must be a whole number"):
        sf.screen(X, y, top=0)


@pytest.mark.parametrize("method", ["lr", "correlation"])
def test_only_a_pvalue_is_held_for_each_feature(limit_work_space, monkeypatch, method):
    limit_work_space(3 << 20)
    monkeypatch.setattr(multiplicity, "AT_ONCE", 1 << 14)
    rng, width = np.random.default_rng(0), 300_000
    store, y = Chunked(rng.integers(0, 2, (12, width), np.int8), (12, 5000)), np.arange(12) % 3
    sf.screen(store, y, method=method, top=10)  # loads the modules and kernels
    tracemalloc.start()
    sf.screen(store, y, method=method, top=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * width


@pytest.mark.parametrize(
    ("function", "options", "remedy"),
    [
        (sf.screen, {}, "Pass top="),
        (sf.screen, {"top": 5, "permutations": 9}, "only without permutations"),
        (sf.screen, {"top": 5}, "in portions"),
        (sf.count_tables, {}, "top="),
        (sf.scan, {}, "scan_hits"),
        (sf.screen_and_fit, {}, "top="),
    ],
)
def test_a_result_too_large_is_refused_before_any_read(function, options, remedy):
    store = Chunked(np.broadcast_to(np.int8(1), (40, 10**13)), (40, 10**10))
    for X in (store, sparse.csr_array((40, 10**13))):
        with pytest.raises(MemoryError, match=f"would take .* GB, and cpu has .*{remedy}"):
            function(X, np.arange(40) % 2, **options)
    assert not store.reads.any()
