"""`screen` as a scikit-learn selector."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from .._backend import CPU, device_of, is_sparse, to_host
from .._data import (
    MISSING_CODE,
    check_count,
    check_flag,
    check_fraction,
    check_indexes,
    frame_of_fields,
    has_fields,
    import_extra,
    is_annotated,
    is_bed,
    is_frame,
    is_pandas,
    is_pydata_sparse,
    is_sliced,
    read_outcomes,
    take_columns,
    warn,
)
from .._screen import ScreenResult, classes_or_labels, default_size, screen

try:
    from sklearn.base import BaseEstimator
    from sklearn.feature_selection import SelectorMixin
    from sklearn.utils._set_output import _get_output_config
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError:  # `import *` and `help` fetch the class, so only making one needs the extra
    SelectorMixin, BaseEstimator = type("SelectorMixin", (), {}), object


@dataclass(eq=False, repr=False)
class Screener(SelectorMixin, BaseEstimator):
    """A scikit-learn transformer that keeps the features that `screen` selects.

    X may be anything that `screen` takes, with text and missing values. `transform` gives the
    selected columns in their input order and in X's own container.

    Parameters
    ----------
    keep : int, "fdr", "fwer" or "ratio", optional
        The most features to keep, by default floor(n / ln n), or a rule that decides their number.
    per_class : bool
        Screen each class against the rest, or each column of a multi-label y, and take features
        from them in turn. Those that are higher in a class come first, and `alpha` is shared out.
    method, rank_by, calibrate, bins, categorical, categorical_y, missing, missing_value
        How columns and y are read, scored and ranked, as in `screen`.
    min_count, prune, permutations, alpha, seed
        Which features may be kept, as in `screen`.
    device, n_jobs, progress
        Where to compute, the most threads to use, and whether to show a progress bar.

    Attributes
    ----------
    scores_, pvalues_ : (p,) on the host
        0 and NaN for a feature that cannot be tested. With `per_class`, the best over the classes,
        and the p-value is multiplied by their number.
    result_ : ScreenResult
        The whole result, with its ranking, table and plots. With `per_class`, a dict with one for
        each class, in which True stands for that class and False for the rest.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> import screenfit as sf
    >>> X, y, _ = sf.simulate(n=200, p=500)
    >>> sf.Screener(keep=5).fit_transform(X, y).shape
    (200, 5)
    """

    keep: int | str | None = None
    _: KW_ONLY
    per_class: bool = False
    method: str = "lr"
    rank_by: str | None = None
    calibrate: bool = True
    bins: int = 4
    categorical: Any = None
    categorical_y: bool | None = None
    missing: str = "omit"
    missing_value: Any = None
    min_count: int = 1
    prune: float | None = None
    permutations: int = 0
    alpha: float = 0.05
    seed: int = 0
    device: str | None = None
    n_jobs: int | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        import_extra("sklearn.feature_selection", "sklearn", "Screener")

    def fit(self, X: Any, y: Any, strata: Any = None, covariates: Any = None) -> "Screener":
        """Screen X against y, within `strata` and after `covariates` if they are given.

        Both have a value or a row for each row of X. Returns the selector itself.
        """
        if y is None:
            raise ValueError("Screener requires y to be passed, but the target y is None.")
        X = self._validated(X, reset=True)
        options = self.get_params() | {"strata": strata, "covariates": covariates}
        self.result_: Any
        if check_flag("per_class", options.pop("per_class")):
            self.result_, self._selected = _screen_classes(X, y, options)
            results = list(self.result_.values())
        else:
            self.result_ = screen(X, y, **options)
            results, self._selected = [self.result_], to_host(self.result_.selected)
        if isinstance(self.keep, str) and not len(self._selected):
            warn(
                f"Screener kept no feature with keep={self.keep!r}, so later steps get no columns. "
                "Pass a number for keep, to take the best features even if none is significant."
            )
        self.scores_ = np.max([to_host(one.score) for one in results], axis=0)
        lowest = np.fmin.reduce([to_host(one.pvalue) for one in results])
        self.pvalues_ = np.minimum(lowest * len(results), 1)
        return self

    def transform(self, X: Any) -> Any:
        """The selected columns of X, in input order."""
        check_is_fitted(self)
        chosen = take_columns(self._validated(X, reset=False), self.get_support(indices=True))
        # scikit-learn makes the frames that `set_output` asks for, and those are on the host.
        wants_frame = _get_output_config("transform", self)["dense"] != "default"
        if wants_frame and device_of(chosen) is not CPU and not is_sparse(chosen):
            return to_host(chosen)
        return chosen

    def _validated(self, X: Any, reset: bool) -> Any:
        """scikit-learn's checks of names and shape. Frames, stores and GPU arrays are not read."""
        check, named = partial(validate_data, self, reset=reset), None
        if is_annotated(X) or is_bed(X):  # whose names scikit-learn sees only on a frame
            names = pd.Index(X.sid if is_bed(X) else X.var_names, object)
            named = pd.DataFrame(np.empty((0, len(names))), columns=names) if names.is_unique else X
        elif has_fields(X) and not is_sparse(X):
            named = frame_of_fields(X, "X")
        is_special = is_frame(X) or is_sliced(X) or np.ma.isMaskedArray(X) or is_pydata_sparse(X)
        if named is not None or is_special or device_of(X) is not CPU:
            check(X if named is None else named, skip_check_array=True)
            return X
        if isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "US":
            X = np.array(X, dtype=object)  # NumPy would turn NaN and numbers into text
        options = {"dtype": None, "ensure_all_finite": False, "ensure_min_samples": 1 + reset}
        return check(X, accept_sparse=["csr", "csc", "coo"], **options)

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        mask = np.zeros(self.n_features_in_, bool)
        mask[self._selected] = True
        return mask

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _screen_classes(
    X: Any, y: Any, options: dict[str, Any]
) -> tuple[dict[Any, ScreenResult], np.ndarray]:
    """Each class's screen against the rest, and the features that the classes take in turn."""
    outcomes = read_outcomes(y, options.pop("categorical_y"))
    check_indexes(X=X.index if is_pandas(X) else None, y=outcomes.index)
    labels, responses = classes_or_labels(outcomes, check_count("bins", options["bins"], 2))
    options["alpha"] = check_fraction("alpha", options["alpha"], 0.05) / len(labels)
    results: list[Any] = []
    queues, rows = [], 2
    for response in responses:
        unknown = response.codes == MISSING_CODE
        rows = max(rows, int(np.count_nonzero(~unknown)))
        for number in range(len(labels)) if outcomes.shape[1] == 1 else [1]:
            is_member = np.ma.MaskedArray(response.codes == number, unknown)
            results.append(result := screen(X, is_member, **options))
            selected = to_host(result.selected)
            queues.append(
                selected[np.argsort(~result.enriched[selected].astype(bool), stable=True)]
            )
    keep = default_size(rows) if options["keep"] is None else options["keep"]
    chosen = _in_turn(queues, sum(map(len, queues)) if isinstance(keep, str) else keep)
    return dict(zip(labels.tolist(), results, strict=True)), chosen


def _in_turn(queues: list[np.ndarray], most: int) -> np.ndarray:
    """Each queue in turn gives its first feature not yet taken, until there are enough."""
    taken: dict[int, None] = {}
    untaken = [(one for one in queue.tolist() if one not in taken) for queue in queues]
    while untaken and len(taken) < most:
        queue = untaken.pop(0)
        if (feature := next(queue, None)) is not None:
            taken[feature] = None
            untaken.append(queue)
    return np.fromiter(taken, np.int64)
