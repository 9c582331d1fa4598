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
from .containers import (
    Vector,
    is_bed,
    is_sliced,
    label_values,
    one_column,
    read_features,
    read_vector,
)
from .datatable import DataTable, any_vector, warn_of_spelled
from .design import (
    INTERCEPT,
    Dummies,
    Layout,
    MatrixRecipe,
    as_numbers,
    in_days,
    matrix_design,
    plain_term,
    side_by_side,
)
from .frames import frame_of_fields, has_fields, is_frame, is_pandas
from .groups import Clusters, Groups, number_clusters, read_groups, stacked_clusters
from .levels import (
    FEW_LEVELS,
    MAX_WHOLE_LEVELS,
    Cuts,
    Levels,
    OrderedColumns,
    Reading,
    dense_codes,
    entry_codes,
    few_values,
    find_cuts,
    guess_values,
    is_missing,
)
from .response import Classes, Response, interval_labels, read_response
from .source import MISSING_CODE, Part, Source, as_floats
from .stacks import (
    ALL,
    Matrix,
    Numbers,
    StoredStack,
    any_stack,
    count_axes,
    is_plain,
    positions,
    read_stack,
    row_entries,
    settle,
)
from .stores import Additive, Key, Store, size
from .subset import match_columns, take_columns
from .variables import as_measurements, parse_terms, read_predictors, read_y
