"""The only layer that knows about CuPy, Numba, sparse modules and special functions."""

from .devices import (
    CPU,
    Array,
    Device,
    Namespace,
    available_cores,
    choose_device,
    device_of,
    host_scalar,
    memory_bytes,
    namespace,
    to_host,
)
from .dispatch import LARGE_CELLS, elementwise, fusable, is_large, within_job
from .gram import (
    FULL_LEVERAGE,
    HIGH_LEVERAGE,
    cluster_products,
    cluster_sums,
    cluster_weights,
    column_squares,
    cross_products,
    design_and_residuals,
    design_rows,
    error_variances,
    residual_products,
    rows_of_each_fit,
    sandwich_products,
    shifted,
    work_cells,
)
from .hypergeometric import expected_gains
from .linalg import (
    count_true,
    diagonal,
    dots,
    inverse_cholesky,
    matmul,
    orthonormalize,
    precise_dots,
    row_dots,
    triangularize,
)
from .ops import (
    all_true,
    any_true,
    argsort_rows,
    as_slice,
    cast_into,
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
from .sparse_rows import (
    SparseRows,
    add_gram,
    mirror,
    quadratic_forms,
    sums_in_groups,
    worth_skipping,
)
from .tails import chi2_log_tail, f_tail, t_quantile, t_tail
