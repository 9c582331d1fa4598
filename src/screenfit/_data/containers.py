"""The containers that X can come in, and how each is read."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from .._backend import CPU, Array, device_of, host_scalar, is_kind, item_bytes, sparse
from .bed import MISSING_CALL, BedStore, bed_legend
from .cells import array_parts, check_real, join_parts, sharing_labels, without_codes
from .checks import RowIds, check_room
from .frames import as_frame, has_fields, is_frame, is_pandas, read_frame, row_labels
from .legend import Legend
from .source import Part, Source
from .stores import Store, dense

CONTAINERS = (
    "Pass an array, sparse matrix, data frame or list. A file must be opened first, as with "
    "bed_reader.open_bed(path)."
)


def is_bed(data: Any) -> bool:
    # An open_bed cannot exist before its module is loaded.
    return "bed_reader" in sys.modules and isinstance(data, sys.modules["bed_reader"].open_bed)


def is_dask(data: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(data, sys.modules["dask.array"].Array)


def is_annotated(data: Any) -> bool:
    """Whether this is an AnnData object, or holds its matrix and names as one does."""
    return hasattr(type(data), "var_names") and hasattr(type(data), "X")


def is_pydata_sparse(data: Any) -> bool:
    return hasattr(type(data), "asformat") and type(data).__module__.split(".")[0] == "sparse"


def is_sliced(data: Any) -> bool:
    """Whether this has a shape, a NumPy dtype and slicing, and is not held in a known way."""
    if isinstance(data, np.ndarray | np.generic) or not hasattr(data, "shape"):
        return False
    if sparse.is_sparse(data) or is_pydata_sparse(data):
        return False
    if device_of(data) is not CPU or is_frame(data):
        return False
    try:
        np.dtype(data.dtype)
    except (AttributeError, TypeError):
        return False
    return hasattr(data, "__getitem__")


def stored_features(data: Any, argument: str = "X") -> Source | None:
    """A matrix of numbers that stays in its store. None for anything else, which is read whole."""
    if is_bed(data):
        store: Store = BedStore(data)
        part = Part(store, missing_value=MISSING_CALL)
        return Source((_near(part),), store.shape[0], bed_legend(data), index=_row_ids(data, "iid"))
    if not (is_sliced(data) and len(data.shape) == 2 and np.dtype(data.dtype).kind in "biuf"):
        return None
    if data.shape[1] == 1:
        return None
    if is_dask(data):
        check_shape_known(data, argument)
        from .dask import DaskStore

        store = DaskStore(data)
        return Source.of(Part(store), store.home)
    # A CSR matrix on disk, as in a backed AnnData object, can only be read in whole rows.
    whole_rows = (1, data.shape[1]) if getattr(data, "format", None) == "csr" else None
    store = Store(data, data.dtype, getattr(data, "chunks", whole_rows))
    return Source.of(_near(Part(store)))


def _row_ids(data: Any, attribute: str) -> RowIds | None:
    # Without pandas there is no index to compare with, and a .fam file takes time to parse.
    ids = getattr(data, attribute, None) if "pandas" in sys.modules else None
    return None if ids is None else RowIds(np.asarray(ids), attribute)


def _near(part: Part) -> Part:
    """A store no larger than a section is read once for all passes."""
    store, (rows, width) = part.data, part.data.shape
    if rows and width and store.is_small(store.shape):
        return replace(part, data=store.read(slice(0, rows), slice(0, width)))
    return part


def check_shape_known(data: Any, argument: str) -> None:
    if any(count != count for count in data.shape):
        raise ValueError(
            f"{argument} is a Dask array of shape {data.shape}, whose chunk sizes are unknown. "
            f"Call {argument}.compute_chunk_sizes() first."
        )


def read_whole(data: Any, argument: str) -> Any:
    """All of a store, in memory."""
    dtype = np.dtype(np.float32 if is_bed(data) else data.dtype)
    check_room(
        f"{argument} ({type(data).__name__}, shape {tuple(data.shape)}, dtype {dtype})",
        math.prod(data.shape) * dtype.itemsize,
        CPU,
        "Only an X of numbers with two axes is read a little at a time: store text as integer "
        "codes, and fit a stack or many responses in portions.",
    )
    if is_bed(data):
        return data.read(num_threads=1)
    cells = data.compute() if is_dask(data) else data[(slice(None),) * len(data.shape)]
    return dense(cells) if sparse.is_sparse(cells) else cells


def read_features(
    data: Any, argument: str = "X", missing_value: Any = None, lazily: bool = False
) -> Source:
    """Read a dense, sparse or stored matrix, a table or nested lists. A vector is one column.

    Text stays text. `lazily` is for callers that go by columns: a large frame is then not copied.
    """
    features = _read(data, argument, lazily)
    if not all(features.shape):
        rows, columns = features.shape
        raise ValueError(
            f"{argument} has {rows} rows and {columns} columns, but needs at least one of each. "
            "Check the filter or join that made it."
        )
    return mark_missing(features, missing_value)


def mark_missing(features: Source, missing_value: Any) -> Source:
    if missing_value is None:
        return features
    missing_value = host_scalar(missing_value)
    if not isinstance(missing_value, Real | str):
        raise TypeError(
            f"missing_value must be one number or string, such as -127; got {missing_value!r}."
        )
    return features.with_parts(_mark(part, missing_value) for part in features.parts)


def as_array(data: Any, argument: str) -> Array:
    """A dense array on the device where `data` lives, with any number of axes."""
    if is_sliced(data) or is_bed(data):
        data = read_whole(data, argument)
    if device_of(data) is not CPU or isinstance(data, np.ma.MaskedArray):
        return data
    if isinstance(data, list | tuple) and data and (home := device_of(data[0])) is not CPU:
        with home.activate():
            return home.xp.stack([home.put(one) for one in data])
    if isinstance(data, list | tuple) and data and is_bed(data[0]):
        raise TypeError(
            f"{argument} lists {len(data)} .bed files, but a call reads one. Make a call for each, "
            "and join the results' to_frame() with pandas.concat."
        )
    # NumPy would walk through any other object that has a length, which can take hours.
    protocols = "__array__", "__array_interface__", "__float__"
    if not (isinstance(data, Sequence) or any(hasattr(data, name) for name in protocols)):
        raise TypeError(
            f"{argument} has the type {type(data).__name__}, which is not understood. {CONTAINERS}"
        )
    try:
        array = np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{argument} ({type(data).__name__}) cannot be read as an array: {error} Pass a "
            "rectangular array, sparse matrix or data frame."
        ) from error
    if array.dtype.kind in "US" and isinstance(data, list | tuple):
        return np.array(data, dtype=object)  # NumPy would turn NaN and numbers into text
    return array


def settle(data: Any, argument: str) -> Any:
    """Frames, sparse matrices, stores and arrays as they are, and anything else as one of those."""
    if hasattr(data, "shape") and not has_fields(data):
        return data
    frame = as_frame(data, argument)  # a lazy frame is collected once
    return as_array(data, argument) if frame is None else frame


def count_axes(data: Any) -> int:
    """The number of axes of what `settle` returns."""
    return len(data.shape)


def _read(data: Any, argument: str, lazily: bool) -> Source:
    if is_pandas(data) and data.ndim == 1 and isinstance(data.dtype, np.dtype):
        names = np.fromiter([0 if data.name is None else data.name], object)
        return replace(
            _read(data.to_numpy(), argument, lazily), legend=Legend(1, names), index=data.index
        )
    if is_annotated(data):
        features = with_names(_read(data.X, f"{argument}.X", lazily), data.var_names.tolist())
        return replace(features, index=_row_ids(data, "obs_names"))
    if is_pydata_sparse(data) and data.ndim == 2 and data.fill_value == 0:
        data = data.asformat("coo").to_scipy_sparse()
    if sparse.is_sparse(data):
        matrix = sparse.canonical(data.reshape(-1, 1) if data.ndim == 1 else data)
        check_real(matrix.data, argument)
        return Source.of(Part(matrix), device_of(matrix))
    # To look for a frame takes a slow import.
    if not is_bed(data) and (frame := as_frame(data, argument)) is not None:
        return read_frame(frame, argument, row_labels(data), lazily)
    if (stored := stored_features(data, argument)) is not None:
        return stored

    array = as_array(data, argument)
    home = device_of(array)
    if array.ndim not in (1, 2):
        arrived = f"shape {array.shape}" if array.ndim else f"a {type(data).__name__}"
        raise ValueError(
            f"{argument} must have one row for each observation and at most two axes; got "
            f"{arrived}. {CONTAINERS}"
        )
    if array.ndim == 1:
        array = array[:, None]
    source = Source.of(Part(array), home)
    if home is not CPU or array.dtype.kind not in "OUSTMm":
        check_real(array, argument)
    elif array.size:
        describe = partial(source.legend.describe, argument=argument)
        return source.with_parts(array_parts(array, np.arange(array.shape[1]), describe))
    return source


def _mark(part: Part, missing_value: Any) -> Part:
    """Make `missing_value` missing, in the parts that can hold it."""
    if part.labels is not None:
        forms = {missing_value, str(missing_value).strip()}
        if not isinstance(missing_value, str):  # text may spell the number
            forms |= {f"{float(missing_value)}", f"{float(missing_value)}".removesuffix(".0")}
        return join_parts(
            without_codes(one, np.array([*map(forms.__contains__, one.labels[0])], bool))
            for one in sharing_labels(part)
        )[0]
    if isinstance(missing_value, str) or part.dates or part.is_boolean or np.isnan(missing_value):
        return part
    if part.missing_value not in (None, missing_value):
        raise ValueError(
            f"missing_value={missing_value!r} does not apply to a .bed file, which marks its own "
            "missing calls. Leave it out."
        )
    cells = part.data.data if part.is_sparse else part.data
    if is_kind(cells, "real floating") and item_bytes(cells) < 8:
        # -9.9 is another number in float32.
        missing_value = np.dtype(f"f{item_bytes(cells)}").type(missing_value)
    return replace(part, missing_value=float(missing_value))


def with_names(features: Source, names: Any) -> Source:
    if names is None:
        return features
    names = np.ravel(names) if len(getattr(names, "shape", ())) == 2 else names  # one column
    count = len(names) if hasattr(names, "__len__") and not isinstance(names, str) else None
    if count != features.shape[1]:
        arrived = repr(names) if count is None else f"{count:,} names"
        raise ValueError(
            f"names must list one name for each of the {features.shape[1]:,} columns of X; got "
            f"{arrived}."
        )
    listed = names.tolist() if isinstance(names, np.ndarray) else names
    legend = replace(features.legend, names=np.fromiter(listed, object, count))
    return replace(features, legend=legend)
