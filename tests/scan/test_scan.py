import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import screenfit as sf
from screenfit._backend.devices import to_host
from screenfit._data.layouts.sparse import SparseBlock
from tests.datasets import arabidopsis, words

FIELDS = ["coef", "stderr", "tvalue", "pvalue", "correlation", "df_resid", "n_obs"]
COVS = ["classical", "HC0", "HC1", "HC2", "HC3", "guarded"]


def one_fit(x, y, Z, cov):
    """The textbook fit, by least squares on the complete rows."""
    design = np.column_stack([np.ones(len(x)), Z, x])
    keep = ~np.isnan(design).any(axis=1) & ~np.isnan(y)
    design, y = design[keep], y[keep]
    inverse = np.linalg.pinv(design, rcond=1e-12)
    errors = y - design @ (inverse @ y)
    df = len(y) - np.linalg.matrix_rank(design)
    s2, room = errors @ errors / df, 1 - np.sum(design * inverse.T, axis=1)
    classical = s2 * inverse[-1] @ inverse[-1]
    power = {"HC2": 1, "HC3": 2, "guarded": 2}.get(cov, 0)
    spread = errors**2 / np.maximum(room, 1e-9) ** power
    robust = inverse[-1] ** 2 @ (np.where(room < 1e-9, s2, spread) if power else spread)
    choices = {"classical": classical, "HC1": robust * len(y) / df}
    stderr = np.sqrt(max(classical, robust) if cov == "guarded" else choices.get(cov, robust))
    coef = inverse[-1] @ y
    rare = len(y) - np.unique(x[keep], return_counts=True)[1].max() < 5
    pvalue = np.nan if rare and cov == "guarded" else 2 * stats.t.sf(abs(coef / stderr), df)
    correlation = coef / np.sqrt(coef**2 + df * classical)
    return coef, stderr, coef / stderr, pvalue, correlation, df, len(y)


def assert_equals_loop(result, X, y, Z, cov, rtol=1e-9):
    Y = y.reshape(len(y), -1)
    expected = np.array([[one_fit(x, one, Z, cov) for one in Y.T] for x in X.T])
    for at, name in enumerate(FIELDS):
        actual = to_host(getattr(result, name)).reshape(expected.shape[:2])
        np.testing.assert_allclose(actual, expected[..., at], rtol, 1e-12, err_msg=name)


def assert_same(result, reference):
    for name in FIELDS:
        actual, expected = (to_host(getattr(one, name)) for one in (result, reference))
        np.testing.assert_allclose(actual, expected, 1e-9, 1e-12, err_msg=name)


def genotypes(rows=70, width=9, responses=2, covariates=3, gaps=0.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.binomial(2, 0.3, (rows, width)).astype(float)
    Z = rng.normal(size=(rows, covariates))
    Y = rng.normal(size=(rows, responses)) + 0.5 * X[:, :1] + Z.sum(axis=1, keepdims=True)
    for values, share in [(X, gaps), (Y[:, -1], gaps), (Z, gaps / 4)]:
        values[rng.random(values.shape) < share] = np.nan
    return X, Y, Z


@pytest.mark.parametrize("cov", COVS[:-1])
@pytest.mark.parametrize("gaps", [0, 0.1])
def test_equals_statsmodels(cov, gaps):
    sm = pytest.importorskip("statsmodels.api")
    X, Y, Z = genotypes(gaps=gaps)
    result = sf.scan(X, Y, covariates=Z, cov=cov, device="cpu")
    for j, r in np.ndindex(result.coef.shape):
        model = sm.OLS(Y[:, r], sm.add_constant(np.c_[Z, X[:, j]]), missing="drop")
        fit = model.fit(cov_type="nonrobust" if cov == "classical" else cov, use_t=True)
        ours = [result.coef, result.stderr, result.pvalue, result.n_obs, *result.conf_int(0.9).T.mT]
        theirs = [fit.params[-1], fit.bse[-1], fit.pvalues[-1], fit.nobs, *fit.conf_int(0.1)[-1]]
        np.testing.assert_allclose([one[j, r] for one in ours], theirs, rtol=1e-9)


@pytest.mark.parametrize("cov", COVS)
@pytest.mark.parametrize(("gaps", "covariates"), [(0, 0), (0, 3), (0.1, 0), (0.1, 3)])
@pytest.mark.parametrize("layout", ["C", "F", "sparse"])
def test_equals_a_loop(backend, kernels, cov, gaps, covariates, layout):
    X, Y, Z = genotypes(width=6, gaps=gaps, covariates=covariates)
    X[:, 1:3] = 0
    X[np.flatnonzero(~np.isnan(np.c_[Y, Z]).any(axis=1))[5], 1] = 1  # leverage 1
    X[:4, 2] = 1
    data = backend.sparse(sp.csr_array(X)) if layout == "sparse" else backend(X.copy(layout))
    options = {"covariates": backend(Z), "device": backend.device}
    assert_equals_loop(sf.scan(data, backend(Y), cov=cov, **options), X, Y, Z, cov)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("dtype", "responses"), [("int8", 1), ("int8", 130), ("float32", 20)])
def test_kernels_across_their_tiles(backend, monkeypatch, order, dtype, responses):
    X, Y, Z = genotypes(601, 547, responses, gaps=0.01)
    X = backend(np.nan_to_num(X, nan=-127).astype(dtype, order))[:, 3:]
    Y[:, 0] = Y[:, 0] > 0
    results = []
    for forced in (False, True):
        monkeypatch.setattr("screenfit._backend.dispatch.FORCED", forced)
        results.append(sf.scan(X, backend(Y), covariates=backend(Z), missing_value=-127))
    assert_same(*results)


@given(st.integers(0, 10**6), st.integers(3_000, 200_000), st.sampled_from([None, "HC2"]))
def test_blocks_never_change_a_result(seed, work_bytes, cov):
    X, Y, Z = genotypes(40, 12, 3, 2, gaps=0.05, seed=seed)
    Y[:, 1] = Y[:, 1] > 0
    data = sp.csc_array(X) if seed % 2 else X
    whole = sf.scan(X, Y, covariates=Z, cov=cov)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("screenfit._backend.devices.WORK_BYTES", work_bytes)
        assert_same(sf.scan(data, Y, covariates=Z, cov=cov), whole)


@pytest.mark.parametrize("cov", ["HC1", "HC2", "guarded"])
def test_sparse_robust_errors_without_covariates_visit_only_the_stored_cells(
    backend, kernels, monkeypatch, cov
):
    rng = np.random.default_rng(5)
    X = (rng.random((3_000, 60)) < np.geomspace(2e-4, 0.02, 60)) * rng.integers(1, 4, (3_000, 1))
    X = X.astype(float)
    Y = rng.normal(size=(3_000, 2)) * (1 + X[:, 50:52])
    X[17, 3], X[:, 4], Y[:9] = np.nan, 50 + rng.normal(size=3_000), np.nan
    expected, visited, read = sf.scan(X, Y, cov=cov), [], SparseBlock.floats

    def counted(block, columns, *rows):
        visited.extend(() if rows else columns)
        return read(block, columns, *rows)

    monkeypatch.setattr(SparseBlock, "floats", counted)
    data = backend.sparse(sp.csr_array(X))
    assert_same(sf.scan(data, Y, cov=cov, device=backend.device), expected)
    assert 4 in visited and len(set(visited)) < 10


def test_sparse_robust_errors_that_vanish_are_not_left_to_rounding():
    rows = np.arange(6_000)
    X, group = rows[:, None] % 100 == np.arange(50, 100), rows % 100 < 2
    result = sf.scan(sp.csr_array(X), group * np.sin(rows), covariates=group, cov="HC0")
    assert np.isnan(result.stderr).all()


@pytest.mark.parametrize("layout", ["C", "F", "sparse"])
def test_nearly_dependent_columns_in_small_blocks(backend, kernels, limit_work_space, layout):
    X, Y, Z = genotypes(width=8, gaps=0.05)
    Y[:30, 0], Z[:, 2] = np.nan, Z[:, 1] + 1e-3 * Z[:, 2]
    X[:, 3] = Z[:, 0] + 1e-4 * X[:, 3]
    limit_work_space(3_000)
    data = backend.sparse(sp.csr_array(X)) if layout == "sparse" else backend(X.copy(layout))
    result = sf.scan(data, backend(Y), covariates=backend(Z), cov="HC3", device=backend.device)
    assert_equals_loop(result, X, Y, Z, "HC3", rtol=1e-7)


@pytest.mark.parametrize("cov", ["classical", "HC1", "guarded"])
@pytest.mark.parametrize("layout", ["C", "sparse"])
def test_a_factor_of_many_levels_equals_its_dummies(backend, cov, layout):
    X, Y, Z = genotypes(120, 7, covariates=2)
    site = np.arange(120) % 35
    X[::7, 2], X[:, 3], X[:, 4], X[site == 3, 5] = np.nan, site % 4, X[:, 4] + 9, np.nan
    frame = pd.DataFrame({"a": Z[:, 0], "site": pd.Categorical(site), "b": Z[:, 1]})
    data = backend.sparse(sp.csr_array(X)) if layout == "sparse" else backend(X)
    result = sf.scan(data, backend(Y), covariates=frame, cov=cov, device=backend.device)
    dummies = np.c_[Z, site[:, None] == np.arange(1, 35)]
    for name, expected in vars(sf.scan(X, Y, covariates=dummies, cov=cov)).items():
        if name in FIELDS:
            np.testing.assert_allclose(to_host(getattr(result, name)), expected, 1e-8, err_msg=name)
    assert "36 covariate terms" in repr(result) and np.isnan(to_host(result.coef)[3]).all()


def test_responses_that_miss_different_rows_share_a_pass(backend):
    X, Y, Z = genotypes(width=5, responses=8, gaps=0.03)
    Y[np.random.default_rng(6).random(Y.shape) < 0.1] = np.nan
    Y[0, 0], Y[:, 2], X[:, 1] = np.nan, Y[:, 2] > 0, np.arange(70) % 9 == 1
    result = sf.scan(backend(X), backend(Y), covariates=backend(Z), cov="guarded")
    assert_equals_loop(result, X, Y, Z, "guarded")


def test_a_factor_of_many_levels_gets_no_dummies(monkeypatch):
    rng = np.random.default_rng(7)
    site, y = rng.integers(0, 4_000, 300_000), rng.normal(size=300_000)
    X, covariates = np.c_[rng.integers(0, 3, (300_000, 2)), site], pd.Categorical(site)
    monkeypatch.setattr("screenfit._backend.dispatch.FORCED", False)
    sf.scan(X[:9_000], y[:9_000], covariates=covariates[:9_000])
    tracemalloc.start()
    result = sf.scan(X, y, covariates=covariates, n_jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 300_000 * 40
    cells = pd.DataFrame(np.c_[X[:, :2], y])
    *x, left = (cells - cells.groupby(site).transform("mean")).to_numpy().T
    np.testing.assert_allclose(result.coef, [*(left @ v / (v @ v) for v in x), np.nan], rtol=1e-9)


def test_guarded_errors_are_those_of_ols():
    X, Y, Z = genotypes(gaps=0.05)
    X[:, :3] = np.arange(70)[:, None] < [1, 4, 9]
    result = sf.scan(X, Y[:, 0] > 0, covariates=Z, cov="guarded")
    fits = [sf.ols(np.c_[Z, x], Y[:, 0] > 0, cov="guarded") for x in X.T]
    np.testing.assert_allclose(result.stderr, [fit.stderr[-1] for fit in fits], rtol=1e-9)
    np.testing.assert_allclose(result.pvalue, [fit.pvalue[-1] for fit in fits], rtol=1e-9)


def test_host_data_stream_in_blocks(backend, limit_work_space):
    X, Y, Z = genotypes(gaps=0.05)
    limit_work_space(5_000)
    result = sf.scan(X, Y, covariates=Z, device=backend.device)
    assert isinstance(result.coef, np.ndarray)
    assert result.device == backend.device.name
    assert_equals_loop(result, X, Y, Z, "classical")


def test_shapes_follow_y(backend):
    X, Y, _ = genotypes()
    for y, shape in [(Y[:, 0], (9,)), (Y[:, :1], (9, 1)), (Y, (9, 2))]:
        result = sf.scan(backend(X), backend(y))
        for name in [*FIELDS, "log_pvalue"]:
            assert backend.host(getattr(result, name)).shape == shape
        assert backend.host(result.conf_int()).shape == (*shape, 2)
        assert backend.host(result.adjusted()).shape == shape


def test_containers_agree(kernels):
    X, Y, Z = genotypes(responses=1)
    X = np.minimum(X, 1)
    reference = sf.scan(X, Y, covariates=Z)
    locked = np.repeat(X, 2, axis=1)[:, ::2]
    locked.flags.writeable = False
    doubled = sp.coo_array(X / 2)
    doubled = sp.coo_array((np.tile(doubled.data, 2), np.tile(doubled.coords, 2)), X.shape)
    mixed = pd.DataFrame(X).astype({0: "int8", 3: bool, 4: "category", 5: "Float64"})
    mixed[7] = np.where(X[:, 7], "yes", "no")
    others = [X.astype(bool), X[::-1].copy()[::-1], locked, doubled, sp.csc_matrix(X), mixed]
    for data in [*others, X.tolist()]:
        assert_same(sf.scan(data, Y, covariates=Z), reference)
    assert doubled.nnz == 2 * X.sum()


def test_polars_frames():
    pl = pytest.importorskip("polars")
    X, Y, Z = genotypes(gaps=0.1)
    frames = [pl.DataFrame(one).fill_nan(None) for one in (X, Y, Z)]
    result = sf.scan(frames[0], frames[1], covariates=frames[2])
    assert_equals_loop(result, X, Y, Z, "classical")
    assert result.to_frame().iloc[3, :2].tolist() == ["column_1", "column_1"]


def test_dates_count_in_days():
    X, Y, _ = genotypes()
    dates = np.datetime64("2020-01-01", "ns") + X.astype("timedelta64[D]")
    assert_same(sf.scan(dates, Y), sf.scan(X, Y))


def test_each_response_gets_its_own_model(backend):
    X, Y, Z = genotypes(200, responses=4)
    Y[:, 1], Y[:, 2], Y[:, 3] = (
        np.where(Y[:, 1] > 1, 7, -2),
        np.exp(Y[:, 2]),
        Y[:, 3] + Z[:, 0] ** 2,
    )
    result = sf.scan(backend(X), backend(Y), covariates=backend(Z))
    assert result.model.tolist() == ["linear", "logistic", "linear", "linear"]
    for at in range(4):
        alone = sf.scan(X, Y[:, at], covariates=Z)
        for name in FIELDS:
            found = backend.host(getattr(result, name))[:, at]
            np.testing.assert_allclose(found, getattr(alone, name), 1e-7, err_msg=name)
    assert result.to_frame().odds_ratio.notna().tolist() == [False, True, False, False] * 9


def test_two_classes_of_text_count_the_later_as_one():
    X, Y, _ = genotypes()
    case = Y[:, 0] > 0
    labels = np.where(case, "sick", "healthy").astype(object)
    labels[4] = None
    result = sf.scan(X, labels)
    assert_same(result, sf.scan(X, np.where(np.arange(70) == 4, np.nan, case)))
    assert "is 1 for 'sick'" in repr(result)
    assert "1 row left out" in repr(result)


@pytest.mark.parametrize("off", range(1, 7))
@pytest.mark.parametrize("start", [0, 3, 40])
def test_guard_needs_five_rows_off_the_commonest_value(backend, off, start):
    X = np.full((60, 4), [0.0, 2.0, 0.5, 0.5])
    X[start : start + off] += np.arange(1, off + 1)[:, None]
    X[10:35, 3] = np.nan
    y = np.arange(60) % 3 == 0
    for data in (backend(X), backend.sparse(sp.csr_array(X))):
        result = sf.scan(data, y, cov="guarded", device=backend.device)
        assert np.isnan(to_host(result.pvalue)).tolist() == [off < 5] * 4
        assert np.isfinite(to_host(result.coef)).all()


@pytest.mark.parametrize(
    ("scale", "offset"), [(1e15, 0), (1e-15, 0), (1, 1e9), (1e200, 0), (1e-200, 0)]
)
def test_units_never_change_t(backend, kernels, scale, offset):
    x, y = scale * np.array([np.nan, 1, 2, 3, 4]) + offset, np.array([0.0, 1, 3, 2, 4])
    for pair in [(x, y), (x[1:], y[1:]), (y, x)]:
        result = sf.scan(*map(backend, pair))
        np.testing.assert_allclose(backend.host(result.tvalue), 0.8 / np.sqrt(0.18), rtol=1e-12)


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_near_perfect_fits_keep_their_errors(backend, kernels, cov):
    X, Y, Z = genotypes(width=3, gaps=0.05)
    Y[:, 0] = 3 * np.nan_to_num(X[:, 1]) + Z[:, 0] + 1e-9 * Y[:, 0]
    result = sf.scan(backend(X), backend(Y), covariates=backend(Z), cov=cov)
    expected = one_fit(X[:, 1], Y[:, 0], Z, cov)[1]
    np.testing.assert_allclose(backend.host(result.stderr)[1, 0], expected, rtol=1e-5)
    assert backend.host(result.pvalue)[1, 0] == 0
    assert -np.inf < backend.host(result.log_pvalue)[1, 0] < -800


def test_exact_fits_have_no_negative_variance(backend):
    x = np.arange(10.0)
    result = sf.scan(backend(np.c_[x, np.where(x < 2, x, np.nan)]), backend(2 * x + 1))
    np.testing.assert_allclose(backend.host(result.coef), 2)
    assert 0 <= backend.host(result.stderr)[0] < 1e-14
    assert np.isnan(backend.host(result.pvalue)[1])  # two rows leave no degrees of freedom


def test_untestable_features_are_nan_and_spoil_nothing(backend, kernels):
    X, Y, Z = genotypes(responses=1, covariates=2)
    Z += 1e6
    bad = [np.full(70, 0.1), np.full(70, np.nan), Z[:, 0] + Z[:, 1], Z[:, 0] - Z[:, 1]]
    bad.append(np.where(np.arange(70) < 9, np.nan, 0.1))
    clean = sf.scan(X, Y, covariates=Z)
    result = sf.scan(backend(np.column_stack([*bad, X])), backend(Y), covariates=backend(Z))
    for name in ("coef", "stderr", "pvalue", "correlation"):
        assert np.isnan(backend.host(getattr(result, name))[:5]).all()
    np.testing.assert_allclose(backend.host(result.adjusted("holm"))[5:], clean.adjusted("holm"))
    assert backend.host(result.n_obs)[:5, 0].tolist() == [70, 0, 70, 70, 61]
    assert "5 could not be tested" in repr(result)


@pytest.mark.parametrize("cov", ["classical", "guarded"])
def test_gaps_that_take_a_covariate_with_them(backend, kernels, cov):
    X, Y, Z = genotypes(400, 5)
    Z[:, 1] = np.arange(400) < 30
    Z[40, 2] = 1e8
    X[:30, 0] = np.nan  # the dummy is constant on what is left
    X[30:, 1] = np.nan
    X[40, 2] = np.nan  # nearly all of a covariate's length goes, but it still counts
    X[np.arange(400) % 50 > 0, 3] = np.nan
    result = sf.scan(backend(X), backend(Y), covariates=backend(Z), cov=cov)
    assert_equals_loop(result, X, Y, Z, cov, rtol=1e-6)


def test_a_shared_cause_is_adjusted_away(backend):
    rng = np.random.default_rng(1)
    z = rng.normal(size=300)
    X, y = z[:, None] + rng.normal(size=(300, 500)), z + rng.normal(size=300)
    assert backend.host(sf.scan(backend(X), backend(y)).pvalue).max() < 1e-6
    adjusted = sf.scan(backend(X), backend(y), covariates=backend(z))
    assert stats.kstest(backend.host(adjusted.pvalue), "uniform").pvalue > 0.01


def test_many_float32_rows_equal_their_float64_values(backend):
    rng = np.random.default_rng(2)
    X = (1000 + rng.normal(size=(500_000, 2))).astype(np.float32)
    y = (X[:, 0] + rng.normal(size=500_000)).astype(np.float32)
    expected = [stats.linregress(x.astype(float), y.astype(float)).stderr for x in X.T]
    np.testing.assert_allclose(backend.host(sf.scan(backend(X), backend(y)).stderr), expected, 1e-9)


def test_text_covariates_become_dummies():
    X, Y, Z = genotypes(covariates=1)
    site = np.array(["b", "a", "c", None] * 18, object)[:70]
    result = sf.scan(X, Y, covariates=pd.DataFrame({"site": site, "a b": Z[:, 0]}))
    dummies = np.where(pd.isna(site)[:, None], np.nan, np.c_[site == "b", site == "c"])
    assert_equals_loop(result, X, Y, np.c_[dummies, Z], "classical")


def test_aliased_covariates_are_named_and_left_out():
    X, Y, Z = genotypes(covariates=2)
    frame = pd.DataFrame({"one": 1.0, "a": Z[:, 0], "b": Z[:, 1], "sum": Z.sum(axis=1)})
    with pytest.warns(sf.ScreenfitWarning, match="'one', 'sum'"):
        assert_equals_loop(sf.scan(X, Y, covariates=frame), X, Y, Z, "classical")


def test_an_unusable_response_spoils_no_other(backend):
    X, Y, Z = genotypes()
    Y = np.c_[np.full(70, 3.3), np.full(70, np.nan), Z[:, 0] * 3, Y]
    with pytest.warns(sf.ScreenfitWarning, match="0, 1, 2"):
        result = sf.scan(backend(X), backend(Y), covariates=backend(Z))
    assert np.isnan(backend.host(result.pvalue)[:, :3]).all()
    assert (backend.host(result.n_obs)[:, 1] == 0).all()
    np.testing.assert_allclose(
        backend.host(result.pvalue)[:, 3:], sf.scan(X, Y[:, 3:], covariates=Z).pvalue
    )


def test_infinity_is_located(backend, kernels):
    for at, argument in enumerate(["X", "y", "covariates"]):
        inputs = genotypes()
        inputs[at][6, 1] = -np.inf
        X, Y, Z = map(backend, inputs)
        with pytest.raises(ValueError, match=f"{argument}.*infinit.*row 6"):
            sf.scan(X, Y, covariates=Z)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.arange(69)}, "X has 70 rows but y has 69"),
        ({"y": np.ones(70)}, "y is constant"),
        ({"y": np.full(70, np.nan)}, "0 rows"),
        ({"y": np.array(["a", "b", "c", "d", "e"] * 14)}, "two classes.*screen"),
        ({"y": pd.Series(np.arange(70.0))[::-1]}, "indexes of X and y differ"),
        ({"X": pd.DataFrame({"g": list("abcde") * 14})}, "'g' of X .* more than two levels"),
        ({"covariates": np.eye(70)[:, :68]}, "70 rows.*68 covariate terms"),
        ({"cov": "HC4"}, "cov must be one of"),
    ],
)
def test_bad_input(change, message):
    X, Y, _ = genotypes()
    with pytest.raises(ValueError, match=message):
        sf.scan(**{"X": pd.DataFrame(X), "y": Y[:, 0], **change})


def test_a_result_too_large_is_refused_at_once():
    X, Y = (np.broadcast_to(np.arange(9, dtype=np.int8)[:, None], (9, k)) for k in (10**6, 10**5))
    with pytest.raises(MemoryError, match="scan_hits"):
        sf.scan(X, Y)


def test_result_is_frozen_and_pickles_without_the_input():
    X, Y, _ = genotypes(5_000, 12)
    result = sf.scan(X, Y[:, 0], names=["<script>", *"abcdefghijk"])
    stored = pickle.dumps(result)
    assert len(stored) < 5_000
    assert repr(pickle.loads(stored)) == repr(result)
    assert repr(result).splitlines()[6].startswith("<script>")
    assert "<script>" not in result._repr_html_()
    with pytest.raises(ValueError, match="read-only"):
        result.coef[0] = 0


def test_rare_noise_gives_no_bonferroni_hit():
    rng = np.random.default_rng(3)
    columns = np.repeat(np.arange(100_000), rng.integers(1, 21, 100_000))
    X = sp.csc_array((np.ones(len(columns)), (rng.integers(0, 5_000, len(columns)), columns))) > 0
    y = np.arange(5_000) < 100
    assert np.nanmin(sf.scan(X, y).adjusted("bonferroni")) > 0.05
    assert np.nanmin(sf.scan(X, y, cov="classical").adjusted("bonferroni")) < 1e-3


def test_noise_on_word_counts_seldom_gives_a_hit(data_folder):
    X = words(data_folder, binary=False)[0]
    noise = np.random.default_rng(4).random((1_000, 50)) < 0.1

    def share_with_a_hit(**options):
        pvalue = sf.scan(X, noise, **options).pvalue
        return np.mean(np.nanmin(pvalue, axis=0) * np.sum(~np.isnan(pvalue), axis=0) <= 0.05)

    assert share_with_a_hit() <= 0.1
    assert share_with_a_hit(cov="classical") > 0.5


def test_flowering_time(backend, data_folder):
    X, y = arabidopsis(data_folder)
    components = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)[0][:, :5]
    X = X[:, ::9]
    result = sf.scan(backend(X), backend(y), covariates=backend(components), cov="classical")
    assert_equals_loop(result, X.astype(float), y, components, "classical")


@pytest.mark.parametrize(
    "wanted", [{"top": 7}, {"top": 10**6}, {"max_pvalue": 0.1}, {"top": 4, "max_pvalue": 0.5}]
)
def test_hits_are_the_best_of_the_scan(backend, limit_work_space, wanted):
    X, Y, Z = genotypes(width=14, responses=3, gaps=0.05)
    X[:, 5] = 1
    Y[:, 1] = Y[:, 1] > 0
    full = sf.scan(X, Y, covariates=Z)
    table = full.to_frame().assign(bonferroni=full.adjusted("bonferroni").ravel())
    table["bh"] = full.adjusted("bh").ravel()
    table = table[table.pvalue <= wanted.get("max_pvalue", 1)].sort_values("log_pvalue")
    table = table[: wanted.get("top")].reset_index(drop=True)
    limit_work_space(8_000)
    hits = sf.scan_hits(backend(X), backend(Y), covariates=backend(Z), **wanted)
    pd.testing.assert_frame_equal(hits.to_frame(), table.iloc[:, :-1], rtol=1e-9)
    np.testing.assert_allclose(backend.host(hits.adjusted("bonferroni")), table.bonferroni)
    assert (backend.host(hits.adjusted("bh")) >= table.bh * (1 - 1e-9)).all()
    assert f"{len(table)} hits from 39 tests" in repr(hits)


def test_no_hits_and_no_rule(backend):
    X, Y, _ = genotypes()
    hits = sf.scan_hits(backend(X), backend(Y), max_pvalue=1e-30)
    assert len(hits) == len(hits.to_frame()) == hits.adjusted().shape[0] == 0
    assert "0 hits from 18 tests" in repr(hits)
    with pytest.raises(ValueError, match="top or max_pvalue"):
        sf.scan_hits(X, Y)


def test_hits_whose_names_repeat_have_their_positions():
    X, Y, _ = genotypes()
    hits = sf.scan_hits(X, Y[:, 0], top=3, names=["."] * 9)
    assert hits.to_frame().position.tolist() == hits.feature.tolist() and "position" in repr(hits)


@given(st.integers(0, 10**6), st.integers(2, 12), st.integers(4, 70))
def test_min_count_counts_rows_off_the_commonest_value(seed, least, rows):
    rng = np.random.default_rng(seed)
    X = np.where(rng.random((rows, 30)) < rng.random(30) ** 2, rng.integers(0, 3, (rows, 30)), 1.0)
    X[rng.random(X.shape) < 0.2] = np.nan
    y = np.r_[np.nan, rng.normal(size=rows - 1)]
    off = np.sum(~np.isnan(X[1:]), axis=0) - np.max([(X[1:] == k).sum(0) for k in range(3)], axis=0)
    untested = np.isnan(sf.scan(X, y).pvalue)
    for data in (X, sp.csc_array(X)):
        tests = sf.screen(data, y, method="correlation", min_count=least)
        np.testing.assert_array_equal(np.isnan(tests.pvalue), untested | (off < least))
