"""Stores to test with, and what it means for their answers to equal those from memory."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import screenfit as sf
from screenfit._backend.devices import to_host

from .reference import assert_same_screen, mixed_columns


class Chunked:
    """The least that a store needs. It takes only slices, and counts each chunk's reads."""

    def __init__(self, cells, chunks=None, on_read=None):
        self._cells, self._on_read = cells, on_read
        self.shape, self.dtype = cells.shape, cells.dtype
        if chunks is not None:
            self.chunks = chunks
        self._sizes = np.array(chunks or (1,) * cells.ndim)
        self.reads, self.largest = np.zeros(-(-np.array(self.shape) // self._sizes), int), 0

    def __getitem__(self, key):
        spans = [one.indices(count) for one, count in zip(key, self.shape, strict=True)]
        pairs = zip(spans, self._sizes, strict=True)
        self.reads[tuple(slice(span[0] // n, -(-span[1] // n)) for span, n in pairs)] += 1
        if self._on_read is not None:
            self._on_read(key)
        cells = self._cells[key].copy()
        self.largest = max(self.largest, cells.size)
        return cells


class Annotated:
    """What screenfit reads of an AnnData object."""

    X = var_names = None

    def __init__(self, X, names):
        self.X, self.var_names, self.shape = X, np.asarray(names), X.shape


def late_study(seed=0, rows=300):
    """Columns of every kind. A level, a class and a cut first show in the last rows."""
    X, y = mixed_columns(seed, rows)
    X[-1, 1], X[-2:, 2], y[-3:] = 7, 0.5, 3
    X[:, 3] = np.arange(rows) * 14 // rows  # few values in any chunk, but too many in all
    rng = np.random.default_rng(seed)
    return X, y, X[:, 30] + rng.normal(size=rows), rng.normal(size=(rows, 2))


def assert_close(found, expected, *names):
    for name in names:
        ours, theirs = (to_host(getattr(one, name)) for one in (found, expected))
        assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12, err_msg=name)


def check_screen(store, X, y, device=None, **options):
    found, expected = sf.screen(store, y, device=device, **options), sf.screen(X, y, **options)
    assert_same_screen(found, expected)
    if options.get("permutations"):
        assert_close(found, expected, "perm_pvalue")
        assert_allclose(to_host(found.adjusted("maxT")), expected.adjusted("maxT"))
    if options.get("prune"):
        assert_array_equal(to_host(found.proxy), expected.proxy)


def check_tables(store, X, y, device=None, **options):
    found = sf.count_tables(store, y, device=device, **options)
    expected = sf.count_tables(X, y, **options)
    assert_array_equal(found.binned, expected.binned)
    assert found.to_frame().values.tolist() == expected.to_frame().values.tolist()


def check_scans(store, X, y, device=None, **options):
    found, expected = sf.scan(store, y, device=device, **options), sf.scan(X, y, **options)
    assert_close(found, expected, "coef", "stderr", "log_pvalue", "n_obs")
    hits = sf.scan_hits(store, y, top=5, device=device, **options)
    assert_close(hits, sf.scan_hits(X, y, top=5, **options), "feature", "response", "tvalue")


def check_ols(store, X, y, device=None, **options):
    found, expected = sf.ols(store, y, device=device, **options), sf.ols(X, y, **options)
    assert_close(found, expected, "coef", "stderr", "rss", "n_obs", "residuals")


def check_screen_and_fit(store, X, y, device=None, **options):
    found = sf.screen_and_fit(store, y, device=device, **options)
    assert_close(found, sf.screen_and_fit(X, y, **options), "selected", "frequency", "log_pvalue")
