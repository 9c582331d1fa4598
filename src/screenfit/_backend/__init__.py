"""The only layer that knows about CuPy, Numba, sparse modules and special functions."""

from .devices import (
    CPU,
    Array,
    Device,
    DevicePool,
    Namespace,
    available_cores,
    choose_device,
    device_of,
    host_scalar,
    memory_bytes,
    namespace,
    to_host,
)
from .dispatch import (
    EVERY_AXIS,
    FIRST_AXIS,
    LAST_AXIS,
    LOOKUP,
    fusable,
    fused,
    is_large,
    within_job,
)
from .gram import (
    FULL_LEVERAGE,
    add_cluster_products,
    cluster_products,
    cluster_sums,
    cluster_weights,
    column_squares,
    cross_products,
    design_rows,
    has_gram_kernel,
    rows_of_each_fit,
    shifted,
    weighted_grams,
)
from .hypergeometric import expected_gains
from .linalg import (
    count_true,
    diagonal,
    inverse_cholesky,
    orthonormalize,
    precise_dots,
    row_dots,
    triangularize,
    whiten,
)
from .ops import (
    GAP_CLASSES,
    GAP_UNITS,
    all_true,
    any_true,
    argsort_rows,
    as_slice,
    copy_by_rows,
    gather,
    in_c_order,
    is_kind,
    item_bytes,
    length,
    max_by,
    pick,
    put_block,
    put_cells,
    put_columns,
    read_only,
    running_max,
    slices,
    sort_rows,
    sort_rows_by,
    special,
    split_mix,
    stable_argsort,
    sum_by,
    take_rows,
    true_cells,
)
from .sparse import Columns, Entries, Sparse, is_sparse
from .sparse_rows import SparseRows, quadratic_forms, worth_skipping
from .tails import chi2_log_tail, f_tail, t_quantile, t_tail
