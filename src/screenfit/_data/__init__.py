"""Turns what users bring into arrays, labels and clear errors."""

from .checks import (
    check_choice,
    check_count,
    check_flag,
    check_fraction,
    check_indexes,
    check_room,
    check_rows,
    import_extra,
    some,
    warn,
)
from .columns import match_columns, take_columns
from .containers import (
    count_axes,
    is_annotated,
    is_bed,
    is_pydata_sparse,
    is_sliced,
    read_features,
    settle,
)
from .design import (
    INTERCEPT,
    Dummies,
    Layout,
    MatrixRecipe,
    as_numbers,
    matrix_design,
    plain_term,
)
from .frames import frame_of_fields, has_fields, is_frame, is_pandas
from .groups import (
    Classes,
    Clusters,
    Groups,
    Labelings,
    group_codes,
    number_clusters,
    number_levels,
    pair_codes,
    read_clusters,
    read_groups,
    stacked_clusters,
)
from .layouts import Block, Codes, DenseCodes, Sortable, SparseCodes, block_of
from .layouts.dense import SortedRows, count_values
from .layouts.products import VOTED_ROWS, Products, Weighting, tiles
from .legend import Legend
from .levels import (
    FEW_LEVELS,
    MAX_WHOLE_LEVELS,
    Levels,
    Reading,
    few_values,
    find_cuts,
    is_missing,
    read_levels,
)
from .matrices import (
    Matrix,
    Numbers,
    StoredStack,
    any_stack,
    is_plain,
    positions,
    read_stack,
    row_entries,
)
from .response import (
    Outcomes,
    Response,
    are_many_labels,
    interval_labels,
    read_outcomes,
    read_response,
)
from .source import MISSING_CODE, Part, Source, Vector, as_floats, in_days, one_column
from .stores import ALL, Key
from .variables import (
    DataTable,
    levels_as_numbers,
    parse_terms,
    read_numbers,
    read_predictors,
    read_vector,
)
