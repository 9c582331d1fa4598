"""Reads any supported container as a `Source` of features or as one vector."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from .._backend import CPU, Array, device_of, host_scalar, is_kind, item_bytes, sparse, to_host
from .cells import array_parts, check_real
from .checks import check_room
from .frames import as_frame, frame_features, frame_of_fields, has_fields, is_frame, is_pandas
from .loci import Loci
from .source import MISSING_CODE, Part, Source, computable
from .stores import MISSING_CALL, BedStore, DaskStore, Store, dense
from .text import Role, parse_text

DECLARE = "make the column a categorical"  # the way to keep every string as a level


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
        names = None if data.sid is None else data.sid.astype(object)
        return Source((_near(part),), store.shape, CPU, names, loci=Loci.of_bed(data))
    if not (is_sliced(data) and len(data.shape) == 2 and np.dtype(data.dtype).kind in "biuf"):
        return None
    if data.shape[1] == 1:
        return None
    if is_dask(data):
        check_shape_known(data, argument)
        store = DaskStore(data)
        return Source((Part(store),), store.shape, store.home)
    # A CSR matrix on disk, as in a backed AnnData object, can only be read in whole rows.
    whole_rows = (1, data.shape[1]) if getattr(data, "format", None) == "csr" else None
    store = Store(data, data.dtype, getattr(data, "chunks", whole_rows))
    return Source((_near(Part(store)),), store.shape, CPU)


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
    return replace(features, parts=tuple(_mark(part, missing_value) for part in features.parts))


def as_array(data: Any, argument: str) -> Array:
    """A dense array on the device where `data` lives, with any number of axes."""
    if is_sliced(data) or is_bed(data):
        data = read_whole(data, argument)
    if device_of(data) is not CPU or isinstance(data, np.ma.MaskedArray):
        return data
    if isinstance(data, list | tuple) and data and (home := device_of(data[0])) is not CPU:
        with home.activate():
            return home.xp.stack([home.put(one) for one in data])
    # NumPy would walk through any other object that has a length, which can take hours.
    protocols = "__array__", "__array_interface__", "__float__"
    if not (isinstance(data, Sequence) or any(hasattr(data, name) for name in protocols)):
        raise TypeError(
            f"{argument} has the type {type(data).__name__}, which is not understood. Pass an "
            "array, sparse matrix, data frame or list."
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


def _read(data: Any, argument: str, lazily: bool) -> Source:
    if is_pandas(data) and data.ndim == 1 and isinstance(data.dtype, np.dtype):
        names = np.fromiter([0 if data.name is None else data.name], object)
        return replace(_read(data.to_numpy(), argument, lazily), names=names, index=data.index)
    if is_annotated(data):
        return with_names(_read(data.X, f"{argument}.X", lazily), data.var_names.tolist())
    if is_pydata_sparse(data) and data.ndim == 2 and data.fill_value == 0:
        data = data.asformat("coo").to_scipy_sparse()
    home = device_of(data)
    if sparse.is_sparse(data):
        matrix = sparse.canonical(data.reshape(-1, 1) if data.ndim == 1 else data)
        check_real(matrix.data, argument)
        return Source((Part(matrix),), matrix.shape, home)
    if has_fields(data):
        frame = frame_of_fields(data, argument)
        indexed = isinstance(data, Mapping) and any(map(is_pandas, data.values()))
        return frame_features(frame, argument, frame.index if indexed else None, lazily)
    # To look for a frame takes a slow import.
    if home is CPU and not is_bed(data) and (frame := as_frame(data)) is not None:
        return frame_features(frame, argument, data.index if is_pandas(data) else None, lazily)
    if (stored := stored_features(data, argument)) is not None:
        return stored

    array = as_array(data, argument)
    home = device_of(array)
    if array.ndim not in (1, 2):
        arrived = f"shape {array.shape}" if array.ndim else f"a {type(data).__name__}"
        raise ValueError(
            f"{argument} must have one row for each observation and at most two axes; got "
            f"{arrived}. Pass an array, sparse matrix, data frame or list."
        )
    if array.ndim == 1:
        array = array[:, None]
    if home is not CPU:
        check_real(array, argument)
    if home is not CPU or not array.size:
        return Source((Part(array),), array.shape, home)

    def describe(position: int) -> str:
        whole = array.shape[1] == 1 or array.dtype != object
        return argument if whole else f"Column {position} of {argument}"

    return Source(tuple(array_parts(array, None, describe)), array.shape, CPU)


def _mark(part: Part, missing_value: Any) -> Part:
    """Make `missing_value` missing, in the parts that can hold it."""
    if part.labels is not None:
        forms = {missing_value, str(missing_value).strip()}
        if not isinstance(missing_value, str):  # text may spell the number
            forms |= {f"{float(missing_value)}", f"{float(missing_value)}".removesuffix(".0")}
        marked = np.array([*map(forms.__contains__, part.labels.tolist()), True])
        if not marked[:-1].any():
            return part
        return replace(part, data=np.where(marked[part.data], MISSING_CODE, part.data))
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


@dataclass(frozen=True)
class Vector:
    """One value for each row, such as y, weights or groups."""

    part: Part
    index: Any = None  # a pandas series' row labels

    @property
    def shape(self) -> tuple[int]:
        return (self.part.data.shape[0],)

    def floats(self) -> Array:
        """Float64 values (codes, for text) where the input lives, with NaN for missing."""
        return self.part.read_floats(slice(None), device_of(self.part.data))[:, 0]

    def groups(self) -> tuple[np.ndarray, np.ndarray]:
        """On the host: each row's group (-1 if missing), and the sorted labels that occur."""
        part = self.part
        if isinstance(part.data, np.ma.MaskedArray):  # floats would merge large whole numbers
            values = computable(part.data.data[:, 0])
            present = ~np.ma.getmaskarray(part.data[:, 0]) & (values == values)
        else:
            values = to_host(part.read(slice(None), CPU))[:, 0]
            present = values == values
            if part.missing_value is not None:
                present &= values != part.missing_value
        if present.all():
            distinct, codes = _distinct(values)
        else:
            codes = np.full(len(values), MISSING_CODE)
            distinct, codes[present] = _distinct(values[present])
        return codes, label_values(part, distinct)


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse. Whole numbers that lie close together need no sort."""
    if values.dtype.kind not in "iu" or not len(values):
        return np.unique(values, return_inverse=True)
    least, most = int(values.min()), int(values.max())
    if most > min(least + max(1 << 12, 4 * len(values)), 1 << 62):
        return np.unique(values, return_inverse=True)
    steps = np.subtract(values, least, dtype=np.int64, casting="unsafe")
    occurs = np.zeros(most - least + 1, bool)
    occurs[steps] = True
    distinct = (np.flatnonzero(occurs) + least).astype(values.dtype)
    return distinct, steps if occurs.all() else (np.cumsum(occurs) - 1)[steps]


def label_values(part: Part, values: np.ndarray) -> np.ndarray:
    """The user's own labels for values read from a part."""
    if part.labels is not None:
        labels = part.labels if len(part.labels) else np.array([None])  # all is missing
        return labels[values.astype(np.int64)]
    if part.dates is not None:
        return values.astype(np.int64).astype(part.dates)
    return values.astype(bool) if part.is_boolean else values


def read_vector(data: Any, argument: str) -> Vector:
    """Read a list, array, series or single column. Text stays labels, as for strata."""
    return as_labels(read_features(data, argument), argument)


def as_labels(features: Source, argument: str) -> Vector:
    one_column(features, argument)
    return one_column(parse_text(features, argument, Role.LABELS, DECLARE), argument)


def one_column(features: Source, argument: str) -> Vector:
    if features.shape[1] != 1:
        raise ValueError(
            f"{argument} must hold one value for each row; got shape {features.shape}. "
            "Pass a single column."
        )
    return Vector(features.parts[0], features.index)


def with_names(features: Source, names: Any) -> Source:
    if names is None:
        return features
    count = len(names) if hasattr(names, "__len__") and not isinstance(names, str) else None
    if count != features.shape[1]:
        arrived = repr(names) if count is None else f"{count:,} names"
        raise ValueError(
            f"names must list one name for each of the {features.shape[1]:,} columns of X; got "
            f"{arrived}."
        )
    listed = names.tolist() if isinstance(names, np.ndarray) else names
    return replace(features, names=np.fromiter(listed, object, count))
