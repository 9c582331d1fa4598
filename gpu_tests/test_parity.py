"""Every public function gives the CPU's answer, wherever its input lives, and leaves it there."""

import inspect
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import screenfit as sf
from screenfit._backend.devices import CPU, device_of, to_host
from screenfit._report import Result
from tests.reference import from_table, mixed_columns

pytestmark = pytest.mark.filterwarnings("ignore::screenfit.ScreenfitWarning")

# Levels, measurements, rare and constant columns, and missing values.
MIXED, CLASSES = mixed_columns()
RANDOM = np.random.default_rng(1)
COVARIATES, NOISE = RANDOM.normal(size=(2, len(MIXED), 3))
Y = NOISE + np.nan_to_num(MIXED[:, [1, 30, 33]]) + COVARIATES[:, :1]
GROUPS, WEIGHTS = np.arange(len(MIXED)) // 10, RANDOM.random(len(MIXED))
DESIGN = MIXED[:, [0, 1, 2, 1, 33, 34]]  # with gaps, and an aliased column


def screen(**options):
    return MIXED, lambda X, **where: sf.screen(X, CLASSES, **options, **where)


def ols(y=Y[:, 0], **options):
    return DESIGN, lambda X, **where: sf.ols(X, y, **options, **where)


def with_y(function, y, **options):
    return MIXED, lambda X, **where: function(X, y, **options, **where)


def after_a_fit(X, **where):
    fit, small = sf.ols(X, Y, **where), sf.ols(X[:, :1], Y, **where)
    tests = [sf.compare(small, fit), fit.anova(), fit.f_test([1, 2])]
    return [*tests, fit.conf_int(), fit.predict(X, "prediction")]


def after_a_logit(X, **where):
    fit = sf.logit(X, NOISE[:, 0] > 0, clusters=GROUPS, **where)
    return [fit, fit.conf_int(), fit.predict(X)]


def selection(X, **where):
    selector = sf.Screener(3, **where).fit(X, CLASSES)
    metrics = sf.selection_metrics(selector.result_, [30, 32])
    return [selector.transform(X), selector.result_.transform(X), *metrics.values()]


CALLS = {
    **{f"screen {name}": screen(method=name) for name in ("lr", "chi2", "ig", "kolmogorov")},
    "screen correlation": with_y(sf.screen, Y[:, 0], method="correlation", covariates=COVARIATES),
    "screen options": screen(strata=GROUPS % 3, missing="level", prune=0.5, keep="fdr"),
    "screen permutations": screen(permutations=70, keep="fwer"),
    "screen top": screen(top=9),
    "screen covariates": with_y(sf.screen, Y[:, 0], covariates=COVARIATES),
    "count_tables": with_y(lambda *data, **where: list(sf.count_tables(*data, **where)), CLASSES),
    "screen_pairs": with_y(sf.screen_pairs, CLASSES, top=10, features=[0, 1, 2, 30, 33, 34]),
    "markers": with_y(sf.markers, CLASSES, top=3),
    "scan": with_y(sf.scan, Y, covariates=COVARIATES),
    "scan logistic": with_y(sf.scan, CLASSES == 0, covariates=COVARIATES),
    "scan skewed": with_y(sf.scan, np.exp(Y[:, 0] / 3), covariates=COVARIATES),
    "scan guarded": with_y(sf.scan, CLASSES == 0, covariates=COVARIATES, cov="guarded"),
    "scan_hits": with_y(sf.scan_hits, Y, top=20, cov="HC1"),
    "ols": ols(Y),
    "ols robust": ols(weights=WEIGHTS, cov="guarded", clusters=GROUPS),
    "ols absorb": ols(absorb=GROUPS),
    "ols groups": ols(by=GROUPS % 3, solver="qr"),
    "logit": (DESIGN[:, :3], after_a_logit),
    "compare": (DESIGN, after_a_fit),
    "screen_and_fit": with_y(sf.screen_and_fit, Y[:, 0], covariates=COVARIATES, clusters=GROUPS),
    "screen_and_fit splits": with_y(sf.screen_and_fit, CLASSES == 0, splits=4),
    "Screener selection_metrics": (MIXED, selection),
}


def on_second_gpu(upload, X):
    """The first GPU stays the current one."""
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("this needs two GPUs")
    with cupy.cuda.Device(1):
        return upload(X), None


INPUTS = {
    "dense": lambda backend, X: (backend(X), None),
    "csr": lambda backend, X: (backend.sparse(sparse.csr_matrix(X)), None),
    "csc": lambda backend, X: (backend.sparse(sparse.csc_matrix(X)), None),
    "second gpu": lambda backend, X: on_second_gpu(backend.device.xp.asarray, X),
    "second gpu csr": lambda backend, X: on_second_gpu(backend.sparse, sparse.csr_matrix(X)),
    "host": lambda backend, X: (np.asfortranarray(X), "cuda"),
    "host sparse": lambda backend, X: (sparse.csr_matrix(X), "cuda"),
}


def assert_same(found, expected, home, place="result"):
    """Counts exactly and the rest to 1e-9, through every public attribute."""
    if isinstance(expected, Result):
        assert getattr(found, "device", "cuda").startswith("cuda"), place
        if hasattr(expected, "adjusted") and getattr(expected, "method", "") != "kolmogorov":
            assert_same(found.adjusted(), expected.adjusted(), home, f"{place}.adjusted()")
        assert found.to_frame().shape == expected.to_frame().shape, place
        assert repr(found).splitlines()[0] == repr(expected).splitlines()[0], place
        for name in dir(expected):
            if name[0] != "_" and name != "device" and not callable(getattr(expected, name)):
                on_host = name in ("names", "enriched", "groups", "responses", "cov", "classes")
                pair = getattr(found, name), getattr(expected, name)
                assert_same(*pair, CPU if on_host else home, f"{place}.{name}")
    elif isinstance(expected, list):
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, home, f"{place}[{at}]")
    elif isinstance(expected, np.ndarray | np.generic):
        assert device_of(found) == home, place
        found = to_host(found.toarray() if hasattr(found, "toarray") else found)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), place
        if expected.dtype.kind == "f":
            assert_allclose(found, expected, rtol=1e-9, atol=1e-11, err_msg=place)
        else:
            assert_array_equal(found, expected, place)
    elif isinstance(expected, float):
        assert_allclose(found, expected, rtol=1e-9, err_msg=place)
    else:
        assert found == expected, place


@cache
def on_cpu(call):
    X, function = CALLS[call]
    return function(X, device="cpu")


@pytest.mark.parametrize("form", INPUTS)
@pytest.mark.parametrize("call", CALLS)
def test_the_answer_is_the_cpus(backend, call, form):
    X, function = CALLS[call]
    given, device = INPUTS[form](backend, X)
    assert_same(function(given, device=device), on_cpu(call), device_of(given))


@pytest.mark.parametrize("call", ["scan logistic", "scan skewed", "screen_and_fit splits"])
def test_null_models_may_be_fitted_on_the_gpu(backend, monkeypatch, call):
    """Only large ones are by default."""
    monkeypatch.setattr("screenfit._linear.null.responses.HOST_CELLS", 0)
    X, function = CALLS[call]
    assert_same(function(backend(X)), on_cpu(call), backend.device)


@pytest.mark.parametrize("kind", ["curves", "cases", "pairs", "permutations"])
def test_curved_null_models_may_be_fitted_on_the_gpu(backend, monkeypatch, kind):
    rng, rows = np.random.default_rng(0), 800
    X, Z = 1.0 * rng.binomial(2, 0.3, (rows, 6)), rng.normal(size=(rows, 2))
    mean = 1.5 * Z[:, 0] * Z[:, 1] + 2 * np.sin(3 * Z[:, 0]) + X[:, 0]
    y = mean[:, None] + rng.exponential(size=(rows, 3))
    function, options = sf.scan, {"covariates": Z}
    if kind == "cases":
        y = y[:, 0] > 2
        X[~y & (rng.random(rows) < 0.5)] = np.nan
    elif kind == "pairs":
        options = {"covariates": (np.arange(rows) // 2).astype(str).astype(object) + "th"}
    elif kind == "permutations":
        function, y = sf.screen, y[:, 0]
        options |= {"method": "correlation", "permutations": 19}
    expected = function(X, y, **options)
    assert kind == "pairs" or "the product of" in repr(expected)
    monkeypatch.setattr("screenfit._linear.null.responses.HOST_CELLS", 0)
    assert_same(function(backend(X), y, **options), expected, backend.device)


@pytest.mark.parametrize("host_cells", [0, 1 << 16])
@pytest.mark.parametrize("kind", ["numbers", "cases"])
@pytest.mark.parametrize("sites", [8, 32])
def test_steps_and_slopes_by_level_are_the_same_on_the_gpu(
    backend, monkeypatch, sites, kind, host_cells
):
    rng, rows = np.random.default_rng(0), 1_600
    X, (age, day) = 1.0 * rng.binomial(2, 0.3, (rows, 4)), rng.normal(size=(2, rows))
    site = np.arange(rows) % sites
    Z = {"age": age, "day": day, "site": np.char.add("site ", site.astype(str))}
    mean = age * (site % 2 - 0.5) * 2 + 3 * (day > 0.3) + X[:, 0] / 2
    y = mean + rng.logistic(size=rows) * (1 if kind == "cases" else np.exp(np.tanh(age * day) - 1))
    y = y > 1.5 if kind == "cases" else y
    expected = sf.scan(X, y, covariates=Z)
    assert "a step in day" in repr(expected) and "a slope of age for each" in repr(expected)
    monkeypatch.setattr("screenfit._linear.null.responses.HOST_CELLS", host_cells)
    assert_same(sf.scan(backend(X), y, covariates=Z), expected, backend.device)


@pytest.mark.parametrize("dtype", [bool, np.float32])
@pytest.mark.parametrize("kind", ["csr_array", "csc_array", "coo_array", "coo_matrix"])
def test_other_sparse_types(backend, kind, dtype):
    import cupyx.scipy.sparse

    X = (MIXED > 0).astype(dtype)
    given = getattr(cupyx.scipy.sparse, kind)(getattr(sparse, kind)(X))
    for function in (sf.scan, sf.screen):
        found = function(given, Y[:, 0])
        assert_same(found, function(X, Y[:, 0], device="cpu"), backend.device)
    assert_same(found.transform(given), found.transform(X), backend.device)


def test_every_public_function_is_called():
    functions = {name for name in sf.__all__ if inspect.isfunction(getattr(sf, name))}
    assert functions - {word for call in CALLS for word in call.split()} == {"simulate"}


def underflow():
    x, y = from_table([[50_000, 0], [0, 50_000]])
    return np.column_stack([np.roll(x, 900), x]), y, {}


def thin_levels():
    rng, rows = np.random.default_rng(2), np.arange(5000)
    columns = [rows, rng.permutation(rows) // 5, rng.random(5000) < 0.4 + 0.1 * (rows % 2)]
    return np.column_stack(columns), rows % 2, {"categorical": True}


def many_levels_and_classes():
    rng = np.random.default_rng(3)
    X = rng.integers(0, [50_000, 2, 2, 3], (100_000, 4))
    return X, np.arange(100_000) % 5000, {"categorical": True}


def rare_carriers():
    rng = np.random.default_rng(4)
    return rng.random((5000, 2000)) < rng.uniform(2e-4, 4e-3, 2000), np.arange(5000) < 100, {}


def text_and_dates():
    days = pd.date_range("2020", periods=len(MIXED))
    frame = pd.DataFrame({"text": np.where(MIXED[:, 30], "yes", None), "day": days, "y": Y[:, 0]})
    return frame, np.array(["a", "b", "c"])[CLASSES], {}


@pytest.mark.parametrize(
    "make", [underflow, thin_levels, many_levels_and_classes, rare_carriers, text_and_dates]
)
def test_hard_screens(backend, make):
    X, y, options = make()
    expected = sf.screen(X, y, device="cpu", **options)
    assert_same(sf.screen(X, y, device="cuda", **options), expected, CPU)
    if isinstance(X, np.ndarray):
        for given in (backend(X), backend.sparse(sparse.csc_matrix(X))):
            assert_same(sf.screen(given, backend(y), **options), expected, backend.device)
