"""Dask arrays give the answers of arrays in memory, on threads and on a cluster."""

import os
import threading
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse

import screenfit as sf
from tests.reference import assert_same_screen
from tests.stores import (
    Chunked,
    check_ols,
    check_scans,
    check_screen,
    check_screen_and_fit,
    check_tables,
    late_study,
)


@pytest.fixture
def da():
    return pytest.importorskip("dask.array")


@pytest.fixture(scope="module")
def two_workers():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 100}
    # With these, Dask moves a chunk only if a task needs it elsewhere, never to balance the load.
    frugal = {"work-stealing": False, "bandwidth": 1, "unknown-task-duration": "1us"}
    frugal = {f"distributed.scheduler.{key}": value for key, value in frugal.items()}
    with pytest.importorskip("dask").config.set(frugal):
        cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options)
    with cluster:
        yield cluster


@pytest.fixture
def dask_client(two_workers):
    with two_workers.get_client() as client:
        yield client


def uneven_chunks(count):
    """The sizes of up to five chunks, of which some may be empty."""
    cuts = st.lists(st.integers(0, count), max_size=4)
    return cuts.map(lambda some: tuple(np.diff([0, *sorted(some), count]).tolist()))


def check_everything(wrap, seed=0):
    X, y, numbers, covariates = late_study(seed)
    store = wrap(X)
    check_screen(store, X, y)
    check_tables(store, X, y, missing="level")
    check_scans(store, X, numbers, covariates=covariates)
    check_ols(store[:, 26:35], X[:, 26:35], numbers, cov="HC3")
    check_screen_and_fit(store, X, numbers, keep=4)


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rows=uneven_chunks(300), columns=uneven_chunks(44), seed=st.integers(0, 99))
def test_any_chunking_gives_the_same_answers(da, rows, columns, seed):
    check_everything(lambda X: da.from_array(X, (rows, columns)), seed)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_sparse_chunks(da, kind):
    X, y, numbers, _ = late_study()

    def wrap(cells):
        return da.from_array(cells, (110, 20)).map_blocks(kind, meta=kind((0, 0)))

    check_screen(wrap(X), X, y, prune=0.5, keep=5, permutations=9)
    check_scans(wrap(X), X, numbers)
    with pytest.raises(ValueError, match="implicit zeros"):
        sf.scan(wrap(X), numbers, missing_value=0)
    check_ols(wrap(X[:, 26:35]), X[:, 26:35], numbers)
    check_screen_and_fit(wrap(X), X, numbers, keep=4)


def test_work_runs_on_the_device_asked_for_or_that_of_the_chunks(backend, da):
    X, y, numbers, _ = late_study()
    store, device = da.from_array(X, (110, 20)), backend.device
    if device.kernels == "cuda":
        store, device = store.map_blocks(backend, meta=backend(X[:0, :0])), None
    assert sf.screen(store, y, device=device).device == backend.device.name
    check_screen(store, X, y, device, permutations=9)
    check_scans(store, X, numbers, device)
    check_ols(store[:, 26:35], X[:, 26:35], numbers, device)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "kolmogorov"},
        {"method": "chi2", "strata": np.arange(300) % 2, "missing_value": 2},
        {"categorical": True},
        {"categorical": [3]},
        {"categorical": False},
    ],
    ids=["kolmogorov", "strata", "all levels", "some levels", "none"],
)
def test_options_of_screen_work_on_chunks_of_rows(da, options):
    X, y, _, _ = late_study()
    y = np.where(np.arange(300) < 30, np.nan, y)  # which empties the first chunk
    check_screen(da.from_array(X, (25, 30)), X, y, **options)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_sums_over_chunks_of_rows_keep_their_digits(da, kind):
    rng = np.random.default_rng(0)
    X, Y, covariates = rng.normal(size=(600, 8)), rng.normal(size=(600, 3)), rng.normal(size=600)
    X[:, 0] += 1e9
    X[:, 1], X[:, 2], X[:, 3] = 0.1, np.arange(600) // 50, covariates + 1e-6 * X[:, 3]
    X[50::50, 4], X[:, 5] = 1e7, Y[:, 2] + 1e-4 * X[:, 5]
    Y[:120, 1] = np.nan
    store = da.from_array(X, (50, 5)).map_blocks(kind, meta=kind(X[:0, :0]))
    check_scans(store, kind(X), Y, covariates=covariates)
    check_screen(store, kind(X), Y[:, 1], method="correlation")
    X[310, 6] = -np.inf
    with pytest.raises(ValueError, match="row 310, column 6"):
        sf.scan(da.from_array(X, (50, 5)), Y)


def test_rounds_and_lazy_results(da, monkeypatch):
    monkeypatch.setattr("screenfit._data.dask.FIRST_ROUND_CHUNKS", 2)
    X, y, _, _ = late_study()
    whole, store = sf.screen(X, y, keep=3), da.from_array(X, (150, 5))
    hits = sf.screen(store, da.from_array(y), top=6, keep=3)
    assert_array_equal(hits.feature, whole.ranking[:6])
    assert_array_equal(hits.transform(store).compute(), whole.transform(X))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        sf.screen(store[store[:, 1] > 0], y)


def test_without_a_cluster_rows_too_many_to_hold_are_computed_once(da, limit_work_space):
    limit_work_space(30_000)
    X, y, _, _ = late_study()
    source = Chunked(X, (20, 44))
    check_screen(da.from_array(source, source.chunks, meta=X[:0, :0]), X, y)
    assert (source.reads == 1).all()


def test_a_failed_chunk_stops_the_threads(da):
    def on_read(key):
        if key[1].start == 100:
            raise OSError("disk gone")

    source = Chunked(np.arange(8000).reshape(40, 200) % 3, (40, 2), on_read)
    before = threading.active_count()
    with pytest.raises(OSError, match="disk gone"):
        sf.screen(da.from_array(source, source.chunks, meta=np.zeros((0, 0), int)), np.arange(40))
    assert threading.active_count() == before


@pytest.mark.parametrize("chunks", [(300, 15), (100, 44), (120, 25)])
def test_a_cluster_gives_the_same_answers(da, dask_client, chunks):
    check_everything(lambda X: da.from_array(X, chunks))


def test_a_cluster_divides_tall_chunks_and_permutes(da, dask_client, limit_work_space):
    limit_work_space(30_000)
    X, y, numbers, _ = late_study()
    store = da.from_array(X, (100, 44))
    check_screen(store, X, y, permutations=9, prune=0.5, keep=4)
    check_screen(store, X, numbers, permutations=9, method="correlation")
    check_screen_and_fit(store, X, numbers, splits=3, keep=3)
    X[250, 40] = np.inf
    with pytest.raises(ValueError, match="row 250, column 40"):
        sf.scan(da.from_array(X, (100, 15)), numbers)


def bytes_moved(client):
    """From workers, to each other and to the client."""
    moved = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
    return sum(moved.values())


@pytest.mark.parametrize(
    ("function", "chunks"),
    [
        (sf.screen, (16_000, 50)),
        (sf.count_tables, (16_000, 50)),
        (sf.scan, (16_000, 50)),
        (sf.ols, (2000, 400)),
    ],
)
def test_only_statistics_travel_if_chunks_are_whole_along_the_pass(
    da, dask_client, function, chunks
):
    import distributed

    shape, y = (16_000, 60 if function is sf.ols else 400), np.arange(16_000) % 3
    store = da.random.default_rng(0).integers(0, 3, shape, chunks=chunks).astype(float).persist()
    distributed.wait(store)
    before = bytes_moved(dask_client)
    assert all(dask_client.has_what().values())  # both workers hold chunks
    function(store, y)
    assert bytes_moved(dask_client) - before < store.blocks[0, 0].nbytes / 2


def test_a_worker_killed_in_mid_run_changes_nothing(da, dask_client, tmp_path):
    X, y, _, _ = late_study()
    marker, client_id = tmp_path / "killed", os.getpid()

    def die_once(chunk, block_id):
        time.sleep(0.05)
        if block_id == (0, 5) and os.getpid() != client_id and not marker.exists():
            marker.touch()
            os._exit(1)
        return chunk

    before = set(dask_client.run(os.getpid).values())
    store = da.from_array(X, (150, 4)).map_blocks(die_once, meta=X[:0, :0])
    assert_same_screen(sf.screen(store, y), sf.screen(X, y))
    dask_client.wait_for_workers(2, timeout=20)
    assert len(before - set(dask_client.run(os.getpid).values())) == 1
