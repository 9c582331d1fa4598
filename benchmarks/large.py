"""Data that are read in sections: 10 GB stores and a Dask cluster.

The stores are written to the temporary folder, which needs 10 GB free. They are dropped from the
page cache before each timing, as data larger than memory would be. That needs Linux.
"""

import os
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import screenfit as sf

from .genotypes import simulate_genotypes
from .harness import Comparison, timed, timed_once

ROWS, SNPS, CHUNKS = 5_000, 2_000_000, (2_500, 4_000)
DISTINCT = 12_000  # the store repeats this many SNPs, so that every answer can be checked
MOST_PRIVATE_BYTES = 1e9


def open_store(path, mode="r"):
    shape = (ROWS, SNPS)
    if path.suffix == ".npy":
        return np.lib.format.open_memmap(path, "w+" if mode == "w" else mode, "i1", shape, True)
    if path.suffix == ".zarr":
        import zarr

        return zarr.open_array(path, mode=mode, shape=shape, chunks=CHUNKS, dtype="i1")
    import h5py

    file = h5py.File(path, mode)
    return file["X"] if mode == "r" else file.create_dataset("X", shape, "i1", chunks=CHUNKS)


def write_store(path):
    store, X = open_store(path, "w"), simulate_genotypes(ROWS, DISTINCT)
    X = np.asfortranarray(X) if path.suffix == ".npy" else X
    for start in range(0, SNPS, DISTINCT):
        store[:, start : start + DISTINCT] = X[:, : SNPS - start]


def forget(path):
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb") as opened:
            os.fsync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_all(store):
    for start in range(0, SNPS, DISTINCT):
        cells = store[:, start : start + DISTINCT]
        if isinstance(cells, np.memmap):
            np.array(cells)  # a slice alone reads nothing


def measure(path, work):
    """The seconds and the peak private memory of "read", "screen" or "scan", in this process."""
    import psutil

    rng, X = np.random.default_rng(1), simulate_genotypes(ROWS, DISTINCT)
    call, field = {
        "read": (read_all, None),
        "screen": (partial(sf.screen, y=rng.integers(0, 2, ROWS)), "statistic"),
        "scan": (partial(sf.scan, y=rng.normal(size=ROWS)), "tvalue"),
    }[work]
    expected = field and getattr(call(X), field)
    del X
    forget(path)
    store, peak, done = open_store(path), [0], threading.Event()

    def watch():
        while not done.wait(0.02):
            memory = psutil.Process().memory_info()
            peak[0] = max(peak[0], memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    seconds, result = timed_once(lambda: call(store))
    done.set()
    if field:
        assert_allclose(getattr(result, field), np.resize(expected, SNPS), 1e-10, 1e-12)
    return seconds, peak[0]


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def store_case(suffix, name):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"genotypes{suffix}")
        in_new_process(write_store, path)
        runs = {"read": [], "screen": [], "scan": []}
        for work in [*runs] * 2:  # reads from a disk vary, so each takes the better of two
            runs[work].append(in_new_process(measure, path, work))
        reading = min(runs.pop("read"))[0]
        for work, both in runs.items():
            seconds, peak = min(both)[0], max(peak for _, peak in both)
            assert peak < MOST_PRIVATE_BYTES, peak
            label = f"{work}: 10 GB {name}, {peak / 1e6:.0f} MB of private memory"
            yield Comparison(label, "reading it", seconds, reading, 1 / 1.3)


def cluster():
    import dask.array as da
    from distributed import Client, wait

    y, runs = np.random.default_rng(1).integers(0, 2, ROWS), {1000: [], 3000: []}
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    for workers in (2, 1):
        with Client(n_workers=workers, **options):
            rng = da.random.default_rng(0)
            X = rng.integers(0, 3, (ROWS, 100_000), dtype="i1", chunks=(ROWS, 6_250)).persist()
            wait(X)
            for count, found in runs.items():
                found.append(timed(partial(sf.screen, X, y, permutations=count), seconds=3))
    for count, ((two, ours), (one, theirs)) in runs.items():
        assert_allclose(ours.adjusted("maxT"), theirs.adjusted("maxT"))
        work = f"{count:,} permutations: 5,000 x 100,000 on 2 Dask workers"
        yield Comparison(work, "1 worker", two, one, 1.6)


CASES = {
    "zarr": partial(store_case, ".zarr", "Zarr (Zstandard)"),
    "h5py": partial(store_case, ".h5", "h5py (uncompressed)"),
    "memmap": partial(store_case, ".npy", "memmap"),
    "cluster": cluster,
}
