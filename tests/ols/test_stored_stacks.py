"""Stacks that stay in their store."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import screenfit as sf
from tests.ols.test_fits import sample
from tests.stores import Chunked, check_ols


@pytest.mark.parametrize("chunks", [None, (3, 1, 60, 3), (7, 2, 25, 2), (40, 1, 4, 3)])
def test_a_stored_stack_is_read_in_slabs(backend, limit_work_space, chunks):
    limit_work_space(70_000)
    X, y, _ = sample(batch=(40, 2))
    store = Chunked(X, chunks)
    fit = sf.ols(store, Chunked(y, chunks and chunks[:3]), device=backend.device, n_jobs=1)
    assert store.reads.max() == 1 and store.largest <= X.size / 2
    assert_allclose(fit.tvalue, sf.ols(X, y).tvalue)
    assert_allclose(fit.predict(store), fit.fitted)


def test_stored_stacks_broadcast_and_have_gaps(backend, limit_work_space):
    limit_work_space(70_000)
    X, y, _ = sample(batch=(40, 1), gaps=0.02)
    weights = np.random.default_rng(0).random((2, 1, 2, 60))
    check_ols(Chunked(X, (4, 1, 60, 3)), X, y, backend.device, weights=weights, cov="HC3")


@pytest.mark.parametrize("library", ["zarr", "dask.array"])
def test_real_stores(limit_work_space, library):
    limit_work_space(70_000)
    module, (X, y, _) = pytest.importorskip(library), sample(batch=(50,))
    make = module.array if library == "zarr" else module.from_array
    for chunks in ((8, 60, 3), (50, 7, 2)):
        check_ols(make(X, chunks=chunks), X, y)
