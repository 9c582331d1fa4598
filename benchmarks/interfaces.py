"""Frames and text, each against `to_numpy()` and the same call on that array."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import screenfit as sf

from .harness import Comparison, timed

AT_MOST_TWICE = 0.5
GENOTYPES = np.array(["AA", "AG", "GG"], object)


def study(rows, width):
    """Each column of genotypes as a row, and two classes."""
    rng = np.random.default_rng(0)
    return rng.integers(0, 3, (width, rows), dtype=np.int8), rng.integers(0, 2, rows)


def against_array(kind, frame, y):
    ours, found = timed(lambda: sf.screen(frame, y), 0.3)
    theirs, expected = timed(lambda: sf.screen(frame.to_numpy(), y), 0.3)
    assert_allclose(found.statistic, expected.statistic, atol=1e-9)
    work = f"`screen`, {kind}, {frame.shape[0]:,} x {frame.shape[1]:,}"
    return Comparison(work, "`to_numpy()` and the array", ours, theirs, AT_MOST_TWICE)


def of_columns(columns):
    return pd.DataFrame({f"c{at}": column for at, column in enumerate(columns)}, copy=False)


def mixed(columns):
    return [column.astype(float) if at % 2 else column for at, column in enumerate(columns)]


def pandas_numbers():
    columns, y = study(200, 100_000)
    yield against_array("pandas, one block", pd.DataFrame(columns.T), y)
    yield against_array("pandas, a block for each column", of_columns(columns), y)
    yield against_array("pandas, int8 and float64", of_columns(mixed(columns)), y)


def pandas_extensions():
    from scipy import sparse

    columns, y = study(50, 100_000)
    nullable = (pd.arrays.IntegerArray(column, column == 2) for column in columns)
    yield against_array("pandas, Int8 with gaps", of_columns(nullable), y)
    frame = pd.DataFrame.sparse.from_spmatrix(sparse.csc_array(columns.T == 2))
    yield against_array("pandas, sparse", frame, y)


def pandas_text():
    columns, y = study(200, 20_000)
    yield against_array("pandas, text", pd.DataFrame(GENOTYPES[columns.T]), y)
    dtype = pd.CategoricalDtype(GENOTYPES)
    coded = (pd.Categorical.from_codes(column, dtype=dtype) for column in columns)
    yield against_array("pandas, categorical", of_columns(coded), y)


def polars_frames():
    import polars as pl

    columns, y = study(200, 100_000)
    yield against_array("Polars, int8", pl.from_numpy(columns.T), y)
    named = {f"c{at}": column for at, column in enumerate(mixed(columns))}
    yield against_array("Polars, int8 and float64", pl.DataFrame(named), y)
    named = {f"c{at}": GENOTYPES[column].tolist() for at, column in enumerate(columns[:20_000])}
    yield against_array("Polars, text", pl.DataFrame(named), y)


def tall_and_tiny_frames():
    import polars as pl

    for shape in [(2_000_000, 20), (320, 2000), (100, 10)]:
        columns, y = study(*shape)
        named = {f"c{at}": column for at, column in enumerate(columns)}
        yield against_array("pandas", pd.DataFrame(named), y)
        yield against_array("Polars", pl.DataFrame(named), y)


def text_arrays():
    """The peer codes the text with pandas, and screens the codes."""

    def coded(text):
        return pd.factorize(text.ravel())[0].reshape(text.shape)

    (wide, y), (tall, classes) = study(500, 10_000), study(5_000_000, 2)
    for dtype in ("U2", object):
        X, labels = GENOTYPES.astype(dtype)[wide].T.copy(), GENOTYPES.astype(dtype)[classes]
        calls = {
            "X, 500 x 10,000": lambda read, X=X: sf.screen(read(X), y),
            "y, 5,000,000 x 2": lambda read, labels=labels: sf.screen(tall.T, read(labels)),
        }
        for work, call in calls.items():
            ours, found = timed(lambda call=call: call(np.asarray), 0.3)
            theirs, expected = timed(lambda call=call: call(coded), 0.3)
            assert_allclose(found.statistic, expected.statistic, atol=1e-9)
            work = f"`screen`, {X.dtype.name if dtype is object else dtype} text as {work}"
            yield Comparison(work, "`pandas.factorize` and the codes", ours, theirs, AT_MOST_TWICE)


CASES = {
    "pandas": pandas_numbers,
    "pandas-extensions": pandas_extensions,
    "pandas-text": pandas_text,
    "polars": polars_frames,
    "frame-shapes": tall_and_tiny_frames,
    "text": text_arrays,
}
