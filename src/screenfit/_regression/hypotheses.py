"""F tests of linear constraints R b = q, under the fit's own covariance.

The rows of R T are made orthonormal, which drops those that repeat others, and so the covariance
matrix is never inverted. The same steps whiten b, so that the statistic is a sum of squares.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend.devices import Array, device_of, namespace, to_host
from .._backend.linalg import inverse_cholesky, matmul, orthonormalize, row_dots
from .._backend.tails import f_tail
from .._input.checks import some
from .._input.design import INTERCEPT
from .._report.display import SHOWN_ROWS, Result
from .._report.tables import Table, format_pvalues
from .covariance import outer_factor
from .estimates import Estimates
from .labels import long_table
from .problem import Model

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("sum_sq", "statistic", "df_num", "df_denom", "pvalue", "log_pvalue")
REPEATED = 1e-12  # what is left of a constraint that follows from the others


@dataclass(frozen=True, eq=False, repr=False)
class FTest(Result):
    """F tests: one for each fit and response, and in `anova` for each of `names` too.

    `statistic`, `df_num`, `df_denom`, `pvalue` and `log_pvalue` have one shape. `sum_sq` is what
    the constraints add to the residual sum of squares. A test that cannot be made is NaN.
    """

    statistic: Array
    df_num: Array
    df_denom: Array
    pvalue: Array
    log_pvalue: Array
    sum_sq: Array
    names: tuple[str, ...] | None
    _title: str = field(kw_only=True)
    _model: Model = field(kw_only=True)

    def _columns(self, most: int | None = None) -> Mapping[str, Any]:
        arrays = {name: getattr(self, name) for name in COLUMNS}
        return long_table(self._model, self.names, arrays, most)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each test."""
        import pandas as pd

        return pd.DataFrame(self._columns())

    def _table(self) -> Table:
        columns = dict(self._columns(max(SHOWN_ROWS, len(self.names or ()))))
        columns["pvalue"] = format_pvalues(columns.pop("log_pvalue"))
        hidden = int(np.prod(self.statistic.shape)) - len(columns["pvalue"])
        footer = [f"and {hidden:,} more; to_frame() has them all"] if hidden else []
        return Table(self._title, [], columns, footer)


def collect_tests(
    estimates: Estimates, tests: list[tuple[Array, ...]], title: str, names: Any = None
) -> FTest:
    """Tests as (statistic, df_num, df_denom, sum_sq), each (fits, responses)."""
    xp = estimates.home.xp
    statistic, df_num, df_denom, sum_sq = (
        xp.stack(xp.broadcast_arrays(tests[0][0], *arrays)[1:], axis=2)
        for arrays in zip(*tests, strict=True)
    )
    df_num, df_denom = (xp.astype(xp.where(df > 0, df, 0.0), xp.int64) for df in (df_num, df_denom))
    tails = f_tail(statistic, *(xp.maximum(df, 1) for df in (df_num, df_denom)))
    shaped = (
        estimates.public(one[:, :, 0]) if names is None else estimates.public(one, lead=1)
        for one in (sum_sq, statistic, df_num, df_denom, *tails)
    )
    return FTest(
        **dict(zip(COLUMNS, shaped, strict=True)), names=names, _title=title, _model=estimates.model
    )


def wald(
    estimates: Estimates, matrix: np.ndarray, target: np.ndarray | None = None, given: int = 0
) -> tuple[Array, ...]:
    """The test of `matrix` (constraints, 1 + p) times the coefficients, for `collect_tests`.

    Without a `target` the rows pick terms, and aliased ones are passed over. The first `given`
    rows are taken to hold, and the rest are tested after them.
    """
    home, cov = estimates.home, estimates.model.options.cov
    xp, (design, response) = home.xp, estimates.stacked()
    height, width, size = response.coef.shape
    constraints = xp.broadcast_to(home.put(matrix.T), (height, size, len(matrix)))
    kept_coef = xp.where(design.kept[:, None, :], response.coef, 0.0)
    excess = matmul(kept_coef, constraints)
    if target is not None:
        excess -= home.put(target)

    outer = xp.where(
        design.kept[:, :, None], outer_factor(design.kept_factor(), design.origin), 0.0
    )
    directions = matmul(outer.mT, constraints)
    noise = REPEATED * xp.sqrt(row_dots(directions.mT, directions.mT))
    basis, whiten, counted = orthonormalize(directions, noise * (1e-3 if target is None else 1))
    whitened = matmul(excess, xp.where(counted[:, None, :], whiten, 0.0))
    df_num = xp.sum(xp.astype(counted[:, given:], xp.float64), axis=1, keepdims=True)
    sum_sq = row_dots(whitened[:, :, given:], whitened[:, :, given:])

    statistic = xp.full_like(sum_sq, xp.inf)
    if cov in ("classical", "guarded"):
        statistic = sum_sq / (response.rss / (design.n_obs - design.rank)[:, None])
    for at in range(0 if response.meats is None else response.meats.shape[2]):
        meat = basis.mT[:, None, :, :] @ response.meats[:, :, at, :, :] @ basis[:, None, :, :]
        statistic = xp.minimum(statistic, _robust_sum(whitened, meat, counted, given))

    involved = home.put((matrix[given:] != 0).any(axis=0))
    untestable = xp.zeros_like(design.kept) if target is None else ~design.kept
    untestable = untestable if design.rare is None else untestable | design.rare
    valid = (df_num > 0) & ~xp.any(untestable & involved, axis=1, keepdims=True)
    statistic = xp.where(valid & (design.df_test[:, None] > 0), statistic / df_num, xp.nan)
    shape = estimates.response.rss.shape
    found = (statistic, df_num, design.df_test[:, None], xp.where(df_num > 0, sum_sq, xp.nan))
    return tuple(xp.reshape(xp.broadcast_to(one, (height, width)), shape) for one in found)


def _robust_sum(whitened: Array, meat: Array, counted: Array, given: int) -> Array:
    """The sum of squares in the metric of `meat`, which is NaN if that is singular."""
    xp, (height, width, count) = namespace(meat), whitened.shape
    meat = xp.reshape(meat, (height * width, count, count))
    counted = xp.reshape(xp.broadcast_to(counted[:, None, :], whitened.shape), meat.shape[:2])
    factor = inverse_cholesky(meat, counted)
    scores = matmul(xp.reshape(whitened, (height * width, 1, count)), factor)[:, :, given:]
    inflation = xp.sum(row_dots(factor, factor) * xp.linalg.diagonal(meat), axis=1, keepdims=True)
    return xp.reshape(xp.where(inflation < 1e12, row_dots(scores, scores), xp.nan), (height, width))


def covariance(estimates: Estimates) -> Array:
    """The coefficients' covariance (fits, responses, terms, terms), NaN where one is aliased."""
    home, model = estimates.home, estimates.model
    xp, (design, response) = home.xp, estimates.stacked()
    outer = outer_factor(design.kept_factor(), design.origin)[:, None, :, :]
    if response.meats is None:
        matrix = outer @ outer.mT * xp.reshape(estimates.noise(), (*response.rss.shape, 1, 1))
    else:
        matrix = outer @ response.meats[:, :, -1, :, :] @ outer.mT
    # Guarded errors are the largest of several, which only adds to the diagonal.
    variance = response.stderr[:, :, :, None] * response.stderr[:, :, None, :]
    matrix = xp.where((home.eye(outer.shape[2]) > 0) | xp.isnan(variance), variance, matrix)
    first = int(not model.intercept)
    shape = (*estimates.response.rss.shape, len(model.names), len(model.names))
    return xp.reshape(matrix[:, :, first:, first:], shape)


def picking(model: Model, columns: list[int]) -> np.ndarray:
    """The constraints that set some of the 1 + p coefficients to 0."""
    matrix = np.zeros((len(columns), model.layout.width + 1))
    matrix[np.arange(len(columns)), columns] = 1
    return matrix


def find_terms(model: Model, terms: Any) -> list[int]:
    """Positions among the 1 + p coefficients, for names or positions in the fit's `names`."""
    names, first = model.names, int(not model.intercept)
    by_name: dict[Any, list[int]] = {INTERCEPT: [0]} if model.intercept else {}
    for term in model.layout.terms:
        columns = [1 + at for at in term.columns]
        by_name.setdefault(term.name, []).extend(columns)
        # A factor written as C(g) or C(g, ...) also answers to g.
        if len(term.factors) == 1 and term.name.startswith("C("):
            by_name.setdefault(term.name[2:-1].partition(",")[0].strip("` "), columns)
    for at, name in enumerate(names):
        by_name.setdefault(name, [first + at])
    given = to_host(terms) if hasattr(terms, "dtype") else np.array(terms, dtype=object)
    wanted = np.atleast_1d(given).tolist()
    if len(wanted) == len(names) and all(isinstance(one, bool | np.bool_) for one in wanted):
        wanted = np.flatnonzero(wanted).tolist()
    found, unknown = [], []
    for one in wanted:
        if isinstance(one, str) and one in by_name:
            found += by_name[one]
        elif _is_position(one, len(names)):
            found.append(first + int(one) % len(names))
        else:
            unknown.append(one)
    if unknown or not found:
        raise ValueError(
            f"terms lists {some(unknown) or 'nothing'}, but must list names or positions among the "
            f"fit's terms: {some(list(by_name), 12)}. For other constraints pass R= and q=."
        )
    return sorted(set(found))


def _is_position(value: Any, count: int) -> bool:
    whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return whole and -count <= value < count


def read_constraints(model: Model, R: Any, q: Any) -> tuple[np.ndarray, np.ndarray]:
    count = len(model.names)
    if isinstance(R, str):
        raise TypeError(
            f"R must be a matrix with a column for each of {some(model.names)}; got text."
        )
    matrix = np.atleast_2d(to_host(R).astype(np.float64))
    if (
        matrix.ndim != 2
        or matrix.shape[1] != count
        or not matrix.any()
        or not np.isfinite(matrix).all()
    ):
        raise ValueError(
            f"R needs a row for each constraint and a column for each of the {count} terms "
            f"({some(model.names)}), with finite numbers that are not all 0; got shape "
            f"{matrix.shape}."
        )
    target = to_host(0.0 if q is None else q).astype(np.float64).reshape(-1)
    if len(target) not in (1, len(matrix)) or not np.isfinite(target).all():
        raise ValueError(
            f"q needs a finite number for each of R's {len(matrix)} rows; got {some(target)}."
        )
    target = np.broadcast_to(target, len(matrix)).copy()
    # Only a row that follows from the others can contradict them, and units must not decide that.
    scaled = matrix / np.maximum(np.abs(matrix).max(axis=0), 1e-300)
    unmet = scaled @ np.linalg.lstsq(scaled, target)[0] - target
    if np.abs(unmet).max() > 1e-8 * np.abs(target).max():
        raise ValueError("The constraints R b = q contradict each other. Drop the repeated rows.")
    return np.pad(matrix, ((0, 0), (int(not model.intercept), 0))), target


def overall_test(estimates: Estimates) -> tuple[Array, ...]:
    """Whether every coefficient but the intercept is 0."""
    model, design, response = estimates.model, estimates.design, estimates.response
    if model.options.cov != "classical" and model.layout.width:
        return wald(estimates, picking(model, list(range(1, model.layout.width + 1))))
    xp = device_of(response.rss).xp
    df_num, df = (
        estimates.by_response(one) for one in (design.rank - int(model.intercept), design.df_test)
    )
    statistic = xp.where(df_num > 0, response.ess / df_num / (response.rss / df), xp.nan)
    return statistic, df_num, df, response.ess


def type_two_tests(estimates: Estimates) -> FTest:
    """Each term after all the others, except those that contain it."""
    model, tests = estimates.model, []
    terms = model.layout.terms
    if not terms:
        raise ValueError("anova needs a model with a term besides the intercept.")
    for term in terms:
        above = [1 + at for other in terms if term.factors < other.factors for at in other.columns]
        own = [1 + at for at in term.columns]
        tests.append(wald(estimates, picking(model, above + own), given=len(above)))
    title = f"Analysis of variance (type II), {model.options.cov} covariance"
    return collect_tests(estimates, tests, title, tuple(term.name for term in terms))
