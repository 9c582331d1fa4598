"""What `screen_and_fit` finds where features are correlated, and what it predicts."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import expit

import screenfit as sf
from benchmarks.error_rates import linked
from screenfit._backend import to_host


def named(result):
    """The features that are findings, or rivals of one."""
    return {*result.significant, *np.flatnonzero(np.isin(result.proxy, result.significant))}


@pytest.mark.parametrize("method", ["lr", "chi2", "ig", "kolmogorov", "correlation"])
def test_a_cause_with_no_marginal_correlation_is_found(backend, method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 1)) + rng.normal(size=(500, 300))
    y = X[:, :4] @ [2, 2, 2, -3] + rng.normal(size=500)
    assert 3 not in sf.screen(X, y, method=method).selected
    result = sf.screen_and_fit(backend(X), y, method=method)
    assert sorted(backend.host(result.significant)) == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(3))
def test_loci_under_linkage_are_found_once_each(seed):
    rng = np.random.default_rng(seed)
    X, loci = linked(rng, 3_000, 1_200), np.arange(100, 1_200, 200)
    y = X[:, loci] @ (0.2 / X[:, loci].std(axis=0)) + rng.normal(size=3_000)
    result = sf.screen_and_fit(X, y, seed=seed)
    assert len(named(result) & set(loci)) >= 5 and len(result.significant) <= 6


def test_a_neighbour_that_is_chosen_names_the_cause_as_its_rival():
    rng, stood_in = np.random.default_rng(1), 0
    for _ in range(15):
        X = rng.normal(size=(200, 40))
        X[:, 1] = X[:, 0] + 0.4 * X[:, 1]
        result = sf.screen_and_fit(X, 0.7 * X[:, 0] + rng.normal(size=200), prune=None)
        assert 0 in named(result) or 1 not in result.significant
        if 1 in result.significant and 0 not in result.significant:
            stood_in += 1
            assert "stands_for" in repr(result)
    assert stood_in


def test_a_factor_behind_all_features_makes_none_of_them_a_cause():
    rng, hits = np.random.default_rng(2), 0
    for _ in range(12):
        factor = rng.normal(size=(400, 1))
        X = factor + rng.normal(size=(400, 200))
        result = sf.screen_and_fit(X, factor[:, 0] + rng.normal(size=400))
        hits += len(result.significant) > 0
    assert hits <= 2 and "1 principal component of X" in repr(result)


def test_the_correlate_of_a_cause_with_missing_values_is_no_finding():
    rng, hits = np.random.default_rng(3), 0
    for _ in range(12):
        X = rng.normal(size=(1_000, 20))
        X[:, 1] += X[:, 0]
        y = X[:, 0] + rng.normal(size=1_000)
        X[rng.random(1_000) < 0.3, 0] = np.nan
        result = sf.screen_and_fit(X, y)
        assert 0 in result.significant
        hits += 1 in result.significant
    assert hits <= 2


def test_features_that_follow_a_confounder_of_two_classes_are_no_findings():
    rng, hits = np.random.default_rng(4), 0
    for _ in range(12):
        z = rng.normal(size=(1_000, 1))
        X = rng.binomial(2, expit(-2 + z * rng.normal(size=100)))
        y = rng.random(1_000) < expit(-2 + 2 * z[:, 0])
        hits += len(sf.screen_and_fit(X, y, covariates=z).significant) > 0
    assert hits <= 2


def houses(rows=600):
    rng = np.random.default_rng(5)
    frame = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["noise", "area", "age"])
    frame["district"] = rng.choice(["east", "north", "west"], rows)
    frame["garages"] = rng.integers(0, 3, rows)
    price = 2 * frame.area + 3 * (frame.district == "north") + frame.garages
    return frame, price + rng.normal(size=rows), rng.normal(size=rows)


@pytest.mark.parametrize("two_classes", [False, True])
def test_predictions_for_the_fitting_rows_are_their_fitted_values(two_classes):
    frame, price, z = houses()
    frame.loc[::9, "area"], frame.loc[::11, "district"] = np.nan, None
    result = sf.screen_and_fit(frame, price > 2 if two_classes else price, covariates=z)
    assert {"area", "district[T.north]"} <= set(result.fit.names)
    rows = result.fitting_rows
    new = frame.iloc[rows, ::-1]
    assert_allclose(result.predict(new, z[rows]), result.fit.fitted, rtol=1e-9)
    assert_allclose(result.predict(new[:1], z[rows[:1]]), result.fit.fitted[:1], rtol=1e-9)


def test_predict_takes_any_container_and_fills_what_it_never_saw(backend):
    rng = np.random.default_rng(6)
    X = rng.binomial(2, 0.3, (300, 50))
    result = sf.screen_and_fit(backend(X), X[:, 7] + rng.normal(size=300))
    coef = dict(zip(result.fit.names, backend.host(result.fit.coef), strict=True))
    expected = coef.pop("Intercept") + sum(b * X[:, int(name[1:])] for name, b in coef.items())
    assert_allclose(backend.host(result.predict(backend(X))), expected)
    assert_allclose(to_host(result.predict(scipy.sparse.csr_array(X))), expected)
    frame, price, _ = houses()
    result = sf.screen_and_fit(frame, price)
    unseen, unknown = (frame[:4].assign(district=label) for label in ("south", None))
    assert_allclose(result.predict(unseen), result.predict(unknown))


def test_predict_says_what_it_lacks():
    frame, price, z = houses()
    result = sf.screen_and_fit(frame, price, covariates=z)
    with pytest.raises(ValueError, match="needs covariates="):
        result.predict(frame)
    with pytest.raises(ValueError, match="area"):
        result.predict(frame.drop(columns="area"), z)
    with pytest.raises(ValueError, match=r"'district'.*held labels"):
        result.predict(frame.assign(district=1), z)
