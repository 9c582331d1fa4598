"""X in a store gives the answers that it gives in memory."""

import _thread
import pickle
import threading
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import screenfit as sf
from screenfit._blocks import Scheduler
from screenfit._blocks.run import Cost, map_blocks
from screenfit._data import read_features
from tests.stores import (
    Chunked,
    assert_close,
    check_ols,
    check_scans,
    check_screen,
    check_screen_and_fit,
    check_tables,
    late_study,
)

chunkings = st.none() | st.tuples(st.integers(1, 320), st.integers(1, 50))
few_examples = settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])


@few_examples
@given(chunks=chunkings, seed=st.integers(0, 99))
def test_any_chunking_gives_the_same_screens_and_scans(backend, limit_work_space, chunks, seed):
    limit_work_space(60_000)
    X, y, numbers, covariates = late_study(seed)
    store = Chunked(X, chunks)
    check_screen(store, X, y, backend.device)
    check_tables(store, X, y, backend.device, missing="level")
    check_scans(store, X, numbers, backend.device, covariates=covariates)


@few_examples
@given(chunks=chunkings, cov=st.sampled_from([None, "HC3", "guarded"]), qr=st.booleans())
def test_any_chunking_gives_the_same_fit(backend, limit_work_space, chunks, cov, qr):
    limit_work_space(30_000)
    X, _, y, _ = late_study(rows=900)
    X = X[:, 26:35]
    check_ols(Chunked(X, chunks), X, y, backend.device, cov=cov, solver="qr" if qr else "auto")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "kolmogorov"},
        {"method": "chi2", "permutations": 9, "strata": np.arange(300) % 2},
        {"method": "correlation", "permutations": 9},
        {"prune": 0.02, "keep": 8, "missing_value": 1},
    ],
    ids=["kolmogorov", "strata", "correlation", "prune"],
)
def test_options_of_screen_work_on_a_store(backend, limit_work_space, options):
    limit_work_space(60_000)
    X, y, _, _ = late_study()
    check_screen(Chunked(X, (70, 40)), X, y, backend.device, **options)


@pytest.mark.parametrize("option", ["weights", "clusters", "by", "responses"])
def test_options_of_ols_work_on_a_store(backend, limit_work_space, option):
    limit_work_space(30_000)
    X, _, y, more = late_study(rows=900)
    X, labels = X[:, 26:35], np.arange(900) % (3 if option == "by" else 400) + 1
    store = Chunked(X, (100, 4))
    if option == "responses":
        more[5, 0] = np.nan
        check_ols(store, X, more, backend.device)
    else:
        check_ols(store, X, y, backend.device, **{option: labels})
    assert option != "by" or store.reads.max() == 1


@pytest.mark.parametrize("splits", [1, 4])
def test_screen_and_fit_reads_a_store_a_few_times_however_many_splits(
    backend, limit_work_space, splits
):
    limit_work_space(200_000)
    X, _, y, covariates = late_study()
    store = Chunked(X, (70, 8))
    check_screen_and_fit(store, X, y, backend.device, splits=splits, covariates=covariates, keep=4)
    assert store.reads.max() <= 12  # twice for each round, and for the components and rivals


@pytest.mark.parametrize("chunks", [(2000, 3), (64, 16), (7, 200), (300, 150)])
def test_a_pass_decodes_each_chunk_once_and_holds_little(backend, limit_work_space, chunks):
    limit_work_space(100_000)
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 3, (2000, 200), np.int8), rng.normal(size=2000)
    X[:, ::50] = rng.integers(0, 99, (2000, 4))
    for function in (sf.screen, sf.count_tables, sf.scan):
        store = Chunked(X, chunks)
        function(store, y, device=backend.device)
        assert (store.reads == 1).all()
        assert store.largest <= X.size / 3


def test_ols_reads_a_store_once_when_one_pass_will_do(limit_work_space):
    limit_work_space(100_000)
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(6000, 5)), rng.normal(size=6000)
    X[-1, 0] = np.nan
    store = Chunked(X, (500, 2))
    fit = sf.ols(store, y)
    assert (store.reads[1:] == 1).all()
    assert_allclose(fit.predict(store), fit.predict(X), rtol=1e-12)
    assert_close(pickle.loads(pickle.dumps(fit)), fit, "coef")


def test_the_next_section_is_read_during_the_work_on_this_one(backend, limit_work_space):
    limit_work_space(3 * 80)
    begun = [threading.Event() for _ in range(6)]
    stored = Chunked(np.zeros((10, 6)), on_read=lambda key: begun[key[1].start].set())
    seen = []

    def work(block):
        (at,) = block.positions
        yield begun[min(at + 1, 5)].wait(5), sum(one.is_set() for one in begun) <= at + 2

    source, scheduler = read_features(stored), Scheduler(backend.device)
    map_blocks(work, source, lambda _: Cost(1), lambda *found: seen.append(found), scheduler)
    assert seen == [(True, True)] * 6


@pytest.mark.parametrize("function", [sf.screen, sf.scan, sf.ols, sf.screen_and_fit])
@pytest.mark.parametrize("chunks", [(10, 1), (10, 60)])
@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_read_or_interrupt_stops_at_once(limit_work_space, function, chunks, failure):
    limit_work_space(120_000)
    rng, reads = np.random.default_rng(0), []

    def on_read(key):
        reads.append(key)
        if len(reads) == 4 and failure is OSError:
            raise OSError("disk gone")
        if len(reads) == 4:
            _thread.interrupt_main()
            time.sleep(0.01)

    store = Chunked(rng.normal(size=(4000, 60)), chunks, on_read)
    before = threading.active_count()
    with pytest.raises(failure):
        function(store, rng.normal(size=4000))
    assert threading.active_count() == before
    assert len(reads) <= 6


@pytest.mark.parametrize("kind", ["memmap", "h5py", "h5py contiguous", "zarr", "zarr sharded"])
def test_files(backend, limit_work_space, tmp_path, kind):
    limit_work_space(150_000)
    X, y, numbers, _ = late_study()

    def save(name, cells):
        if kind == "memmap":
            np.save(tmp_path / name, cells)
            return np.load(tmp_path / f"{name}.npy", mmap_mode="r")
        chunks = (64, 4)[: cells.ndim]
        if kind.startswith("zarr"):
            shards = (128, 8)[: cells.ndim] if kind.endswith("sharded") else None
            zarr = pytest.importorskip("zarr")
            return zarr.create_array(tmp_path / name, data=cells, chunks=chunks, shards=shards)
        file = pytest.importorskip("h5py").File(tmp_path / name, "w")
        chunks = None if kind.endswith("contiguous") else chunks
        return file.create_dataset("X", data=cells.astype(">f8"), chunks=chunks)

    store = save("X", X)
    check_screen(store, X, save("y", y), backend.device)
    check_scans(store, X, numbers, backend.device)
    tall = np.tile(X[:, 26:35], (9, 1))
    check_ols(save("tall", tall), tall, save("z", np.tile(numbers, 9)), backend.device)
    screened = sf.screen(X, y, keep=5)
    assert_array_equal(screened.transform(store), screened.transform(X))


@pytest.mark.parametrize("work_bytes", [9000, 10**8])
def test_a_bed_file_brings_its_names_and_missing_calls(limit_work_space, tmp_path, work_bytes):
    bed_reader = pytest.importorskip("bed_reader")
    limit_work_space(work_bytes, divides=work_bytes < 10**8)
    rng = np.random.default_rng(0)
    X = rng.choice([0, 1, 2, np.nan], (401, 24), p=[0.5, 0.3, 0.19, 0.01])
    y, names = np.nan_to_num(X[:, 7]) + rng.normal(size=401), [f"rs{at}" for at in range(24)]
    bed_reader.to_bed(tmp_path / "a.bed", X, properties={"sid": names})
    bed = bed_reader.open_bed(tmp_path / "a.bed")
    for check in (check_screen, check_scans, check_ols, check_screen_and_fit):
        check(bed, X, y)
    screened = sf.screen(bed, y, keep=3, missing_value=-127)
    assert screened.names[screened.selected[0]] == "rs7"
    assert sf.scan(bed, y).to_frame()["feature"].tolist() == names
    assert_array_equal(screened.transform(bed), X[:, screened.selected])
    bed_reader.to_bed(tmp_path / "b.bed", X[:, ::-1].copy(), properties={"sid": names[::-1]})
    reordered = bed_reader.open_bed(tmp_path / "b.bed")
    assert_array_equal(screened.transform(reordered), X[:, screened.selected])
    with pytest.raises(ValueError, match="marks its own missing calls"):
        sf.screen(bed, y, missing_value=2)


@pytest.mark.parametrize("kind", ["sparse", "masked", "boolean", "float16"])
@pytest.mark.parametrize("chunks", [None, (50, 44)])
def test_slices_of_other_kinds(limit_work_space, kind, chunks):
    limit_work_space(15_000)
    X, y, numbers, _ = late_study()
    X = {
        "sparse": sparse.csr_array(X),
        "masked": np.ma.masked_equal(np.nan_to_num(X, nan=-9).astype(np.int16), -9),
        "boolean": X > 0.7,
        "float16": X.astype(np.float16),
    }[kind]
    check_screen(Chunked(X, chunks), X, y, prune=0.5, keep=5)
    check_scans(Chunked(X, chunks), X, numbers)


@pytest.mark.parametrize("dtype", [">f4", "f2"])
def test_a_missing_value_is_matched_in_the_precision_of_the_store(limit_work_space, dtype):
    limit_work_space(3000)
    X, y = np.arange(2000.0).reshape(100, 20) % 7, np.arange(100) % 2
    X[:9] = -9.9
    assert (sf.screen(Chunked(X.astype(dtype)), y, missing_value=-9.9).n_obs == 91).all()


def test_text_and_stacks_are_read_whole():
    rng = np.random.default_rng(0)
    text, y = rng.choice(["a", "c", "g"], (50, 4)), rng.normal(size=50)
    check_screen(Chunked(text), text, y)
    stack = rng.normal(size=(3, 50, 2))
    check_ols(Chunked(stack), stack, y)
    with pytest.raises(MemoryError, match="store text as integer codes"):
        sf.screen(Chunked(np.broadcast_to("a", (50, 10**12)), (50, 10**12)), y)


def test_bad_stores_are_named(limit_work_space):
    limit_work_space(3000)
    X, y = np.arange(2000.0).reshape(100, 20) % 7, np.arange(100) % 2
    shrunk = Chunked(X)
    shrunk.shape = (100, 30)
    with pytest.raises(ValueError, match=r"Chunked of shape \(100, 30\) gave shape \(100, 0\)"):
        sf.screen(shrunk, y)
    with pytest.raises(ValueError, match="0 rows"):
        sf.screen(Chunked(X[:0]), y)
    with pytest.raises(TypeError, match="dtype complex"):
        sf.screen(Chunked(X + 0j), y)
    X[93, 17] = np.inf
    with pytest.raises(ValueError, match="row 93, column 17"):
        sf.scan(Chunked(X), y)
    with pytest.raises(ValueError, match="row 93, column 'x17'"):
        sf.ols(Chunked(X), y)
