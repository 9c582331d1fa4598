"""Each kernel equals its portable definition, on shapes that leave its last threads short.

This is the file that the GPU report runs under compute-sanitizer.
"""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import screenfit as sf
from screenfit._backend import dispatch
from screenfit._backend.devices import to_host
from screenfit._backend.sparse import column_entries
from screenfit._data import Classes
from screenfit._data.layouts.packed import count_calls, unpack_calls
from tests.backend.test_kernel_signatures import definitions, kernels_in

RANDOM = np.random.default_rng(0)
GENOTYPES = RANDOM.integers(0, 3, (601, 1031), dtype=np.int8)
GAPPY = np.where(RANDOM.random(GENOTYPES.shape) < 0.02, np.nan, GENOTYPES)
STACK, RESPONSES = RANDOM.normal(size=(37, 301, 4)), RANDOM.normal(size=(37, 301, 2))
ROWS = np.arange(601)
BYTES, WAVES = RANDOM.integers(-128, 128, (140_001, 37), np.int8), RANDOM.normal(size=(601, 120))
BYTES[:, 0] |= 120
PACKED, CALL_VALUES = RANDOM.integers(0, 256, (37, 151), np.uint8), np.int8([2, -127, 1, 0])


def counting(X, classes=3, view=np.s_[:, :]):
    return ["count_values", "holds"], lambda on: sf.screen(on(X)[view], (ROWS % classes)[view[0]])


def scanning(X, y, **options):
    covariates = np.sin(np.arange(len(X)))
    return ["column_sums"], lambda on: sf.scan(on(X), y, covariates=covariates, **options)


def permuting(X, classes):
    return ["count_permuted"], lambda on: sf.screen(on(X), ROWS % classes, permutations=7)


def pairing(X, classes):
    return ["count_common_rows"], lambda on: sf.screen_pairs(on(X[:, :70]), ROWS % classes)


def fitting(*kernels, y=RESPONSES, **options):
    return kernels, lambda on: sf.ols(on(STACK), on(y), **options).anova()


# Each case names the kernels that its call must reach.
CASES = {
    "bytes by rows": counting(GENOTYPES),
    "aligned bytes by rows": counting(GENOTYPES[:, :1024].copy(), 20),
    "a view of bytes": counting(GENOTYPES, view=np.s_[3:, 1:-1]),
    "bytes by columns": counting(np.asfortranarray(GENOTYPES)),
    "aligned bytes by columns": counting(np.asfortranarray(GENOTYPES[:600]), view=np.s_[:600, :]),
    "floats by rows": counting(GAPPY.astype(np.float32)),
    "floats by columns": counting(np.asfortranarray(GAPPY)),
    "2-bit calls": (
        ["count_calls"],
        lambda on: (
            count_calls(on(PACKED), Classes(ROWS % 3, 3, on.device)),
            unpack_calls(on(PACKED), CALL_VALUES),
        ),
    ),
    "entries": (
        ["count_entries"],
        lambda on: sf.screen(on.sparse(sparse.csr_matrix(GAPPY / 7 * STACK[0, 0, 0])), ROWS % 3),
    ),
    "columns of a CSR matrix": (
        ["column_entries"],
        lambda on: column_entries(on.sparse(sparse.csr_matrix(GENOTYPES)), slice(500, 1000)),
    ),
    "cuts": (["count_up_to"], lambda on: sf.screen(on(STACK[0]), ROWS[:301] % 2)),
    "permuted bytes": permuting(GENOTYPES[:, :75], 2),
    "permuted floats": permuting(np.asfortranarray(GAPPY[:, :75]), 3),
    "pairs": pairing(GENOTYPES, 2),
    "pairs with missing values": pairing(GAPPY, 3),
    "a scan of bytes": scanning(GENOTYPES[:, :99], WAVES[:, 0]),
    "a scan of any bytes": scanning(BYTES[:601], WAVES[:, :3], missing_value=-128),
    "a logistic scan of bytes": scanning(BYTES[:601], ROWS % 3 == 0, missing_value=5),
    "a scan of too many bytes for an int32": scanning(BYTES[:, :2], np.cos(np.arange(len(BYTES)))),
    "a scan of many responses": scanning(np.asfortranarray(GAPPY[:, :139]), WAVES),
    "small fits": fitting("cross_products", "t_tail"),
    "close fits": fitting("cross_products", y=STACK[:, :, :2] + 1e-4 * RESPONSES),
    "robust fits": fitting("cross_products", cov="HC3", weights=RANDOM.random(301)),
    "clustered fits": fitting("cross_products", clusters=ROWS[:301] // 7),
}


def definition(name):
    modules = [one for path, one in list(sys.modules.items()) if path.startswith("screenfit.")]
    members = (vars(module).get(name) for module in modules)
    return next(one.__wrapped__ for one in members if hasattr(one, "__wrapped__"))


@pytest.mark.parametrize("case", CASES)
def test_kernels_equal_their_definitions(backend, monkeypatch, case):
    find, compared = dispatch._find, set()

    def find_checked(package, module, name):
        kernel = find(package, module, name)

        def checked(*arguments):
            found = kernel(*arguments)
            if found is not NotImplemented:
                with monkeypatch.context() as patch:
                    patch.setattr(dispatch, "FORCED", False)
                    assert_close(found, definition(name)(*arguments), name)
                compared.add(name)
            return found

        return checked if kernel and package == "cuda" else kernel if package != "cpu" else None

    def run_checked(formula, axes, arguments):
        found = run(formula, axes, arguments)
        if found is not NotImplemented and "cuda" not in formula.__module__:
            with monkeypatch.context() as patch:
                patch.setattr(dispatch, "FORCED", False)
                assert_close(found, formula(*arguments), formula.__name__, broadcast=True)
        return found

    from screenfit._backend.cuda.traced.kernel import run

    monkeypatch.setattr("screenfit._backend.cuda.traced.kernel.run", run_checked)
    monkeypatch.setattr(dispatch, "FORCED", True)
    monkeypatch.setattr(dispatch, "_find", find_checked)
    kernels, call = CASES[case]
    call(backend)
    assert compared >= set(kernels)


def assert_close(found, expected, name, broadcast=False):
    """With `broadcast`, one expected entry may stand for all."""
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, name, broadcast)
        return
    found, expected = to_host(found), to_host(expected)
    if broadcast:
        assert found.dtype == expected.dtype, name
        expected = np.broadcast_to(expected, found.shape)
    assert found.shape == expected.shape, name
    # Counts are exact. A sum of products may have cancelled, so it has an absolute error too.
    tolerance = 1e-9 * (expected.dtype.kind == "f")
    assert_allclose(found, expected, tolerance, tolerance, err_msg=name)


def test_every_kernel_has_a_case():
    kernels = {name for _, name in kernels_in("cuda").keys() & definitions().keys()}
    assert kernels == {name for names, _ in CASES.values() for name in names}
