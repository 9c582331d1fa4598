"""F tests of linear constraints R b = q, under the fit's own covariance.

The rows of R T are made orthonormal, which drops those that repeat others, and so the covariance
matrix is never inverted. The same steps whiten b, so that the statistic is a sum of squares.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backend import (
    Array,
    all_true,
    count_true,
    diagonal,
    dots,
    f_tail,
    inverse_cholesky,
    matmul,
    namespace,
    orthonormalize,
    pick,
    row_dots,
    times_upper,
    to_host,
)
from .._data import ALL, INTERCEPT, some
from .._linear import VANISHED, ByDesign, ByResponse, Estimates, Model, outer_factor
from .._report import SHOWN_ROWS, Result, Table, format_pvalues
from .summary import long_table

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("sum_sq", "statistic", "df_num", "df_denom", "pvalue", "log_pvalue")
REPEATED = 1e-12  # what is left of a constraint that follows from the others
MAX_INFLATION = 1e6  # up to which Cholesky leaves ten digits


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
    estimates: Estimates, tests: Sequence[Array], title: str, names: Any = None
) -> FTest:
    """From (statistic, df_num, df_denom, sum_sq), each (fits, responses) and then any `names`."""
    xp = estimates.home.xp
    statistic, df_num, df_denom, sum_sq = xp.broadcast_arrays(*tests)
    df_num, df_denom = (xp.astype(xp.where(df > 0, df, 0.0), xp.int64) for df in (df_num, df_denom))
    tails = f_tail(statistic, *(xp.maximum(df, 1) for df in (df_num, df_denom)))
    shaped = (
        estimates.public(one, lead=int(names is not None))
        for one in (sum_sq, statistic, df_num, df_denom, *tails)
    )
    return FTest(
        **dict(zip(COLUMNS, shaped, strict=True)), names=names, _title=title, _model=estimates.model
    )


def wald(
    estimates: Estimates, matrix: np.ndarray, target: np.ndarray | None = None, given: int = 0
) -> tuple[Array, ...]:
    """The test that `matrix` (constraints, 1 + p) times the coefficients is `target`.

    Without a target, `matrix` lists coefficients that are 0, and aliased ones are passed over. The
    first `given` of them are taken to be so, and the rest are tested after them.
    """
    home, (design, response) = estimates.home, estimates.stacked()
    xp, (height, _, size) = home.xp, response.coef.shape
    coef, outer = (
        xp.where(design.kept[:, None, :], response.coef, 0.0),
        outer_factor(design.kept_factor(), design.origin),
    )
    if target is None:
        excess, directions = pick(coef, ALL, ALL, matrix), pick(outer, ALL, matrix).mT
        involved = np.bincount(matrix[given:], minlength=size) > 0
    else:
        constraints = xp.broadcast_to(home.put(matrix.T), (height, size, len(matrix)))
        excess = matmul(coef, constraints) - home.put(target)
        directions, involved = matmul(outer.mT, constraints), (matrix != 0).any(axis=0)

    gram = matmul(directions.mT, directions)
    counted = diagonal(gram) > 0
    whiten = inverse_cholesky(gram, counted)
    if _is_easy(whiten, diagonal(gram)):
        basis = None if response.meats is None else times_upper(directions, whiten)
    else:
        noise = REPEATED * xp.sqrt(diagonal(gram)) * (1e-3 if target is None else 1)
        basis, whiten, counted = orthonormalize(directions, noise)
        whiten = xp.where(counted[:, None, :], whiten, 0.0)
    meats = None
    if basis is not None and response.meats is not None:
        meats = basis.mT[:, None, None, :, :] @ response.meats @ basis[:, None, None, :, :]

    untestable = design.rare
    if target is not None:
        untestable = ~design.kept if untestable is None else untestable | ~design.kept
    if untestable is not None:
        untestable = untestable & home.put(involved)
    whitened = matmul(excess, whiten)
    return _f_statistic(estimates, design, response, whitened, meats, counted, untestable, given)


def _is_easy(factor: Array, squares: Array) -> bool:
    return all_true(dots(row_dots(factor, factor), squares) <= MAX_INFLATION)


def _f_statistic(
    estimates: Estimates,
    design: ByDesign,
    response: ByResponse,
    whitened: Array,
    meats: Array | None,
    counted: Array,
    untestable: Array | None,
    given: int = 0,
) -> tuple[Array, ...]:
    """The test that the `counted` of some uncorrelated effects are 0, for `collect_tests`."""
    xp, tested = estimates.home.xp, whitened[:, :, given:]
    df_num, sum_sq = count_true(counted[:, given:])[:, None], row_dots(tested, tested)
    noise = response.rss / (design.n_obs - design.rank)[:, None]
    statistic = xp.full_like(sum_sq, xp.inf)
    if estimates.model.options.cov in ("classical", "guarded"):
        statistic, noise = sum_sq / noise, 0 * noise  # which then bounds the robust ones
    if meats is not None:
        for at in range(meats.shape[2]):
            robust = _robust_sum(whitened, meats[:, :, at, :, :], noise, counted, given)
            statistic = xp.minimum(statistic, robust)
    valid = (df_num > 0) & (design.df_test[:, None] > 0)
    if untestable is not None:
        valid &= ~xp.any(untestable, axis=1, keepdims=True)
    statistic = xp.where(valid, statistic / df_num, xp.nan)
    found = (statistic, df_num, design.df_test[:, None], xp.where(df_num > 0, sum_sq, xp.nan))
    return tuple(
        xp.reshape(one, estimates.response.rss.shape) for one in xp.broadcast_arrays(*found)
    )


def _robust_sum(whitened: Array, meat: Array, noise: Array, counted: Array, given: int) -> Array:
    """Squares in the metric of `meat`. NaN if that is singular, or tiny beside `noise`."""
    xp, (height, width, count) = namespace(meat), whitened.shape
    meat = xp.reshape(meat, (height * width, count, count))
    counted = xp.reshape(xp.broadcast_to(counted[:, None, :], whitened.shape), meat.shape[:2])
    factor = inverse_cholesky(meat, counted)
    scores = matmul(xp.reshape(whitened, (height * width, 1, count)), factor)[:, :, given:]
    scale = xp.maximum(diagonal(meat), xp.reshape(noise, (-1, 1)))
    is_sound = VANISHED * dots(row_dots(factor, factor), scale) < 1
    return xp.reshape(xp.where(is_sound, row_dots(scores, scores)[:, 0], xp.nan), (height, width))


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


def overall_test(estimates: Estimates) -> tuple[Array, ...]:
    """Whether every coefficient but the intercept is 0."""
    model, xp = estimates.model, estimates.home.xp
    if model.options.cov != "classical" and model.layout.width:
        design, response = estimates.stacked()
        factor = design.kept_factor()
        if not _is_easy(factor, design.squares):
            return wald(estimates, np.arange(1, model.layout.width + 1))
        # T is triangular, so the slopes are 0 just when the effects after the first are.
        effects, meats = matmul(response.cross, factor)[:, :, 1:], response.meats[..., 1:, 1:]
        counted = design.kept[:, 1:]
        return _f_statistic(estimates, design, response, effects, meats, counted, design.rare)
    design, response = estimates.design, estimates.response
    df_num, df = (
        estimates.by_response(one) for one in (design.rank - int(model.intercept), design.df_test)
    )
    statistic = xp.where(df_num > 0, response.ess / df_num / (response.rss / df), xp.nan)
    return statistic, df_num, df, response.ess


def type_two_tests(estimates: Estimates) -> FTest:
    """Each term after all the others, except those that contain it."""
    model, terms = estimates.model, estimates.model.layout.terms
    if not terms:
        raise ValueError("anova needs a model with a term besides the intercept.")
    tests = _single_tests(estimates, np.array([1 + term.columns[0] for term in terms]))
    products = [term for term in terms if len(term.factors) > 1]
    for at, term in enumerate(terms):
        above = [one for other in products if term.factors < other.factors for one in other.columns]
        if above or len(term.columns) > 1:
            joint = wald(estimates, 1 + np.array([*above, *term.columns]), given=len(above))
            for whole, one in zip(tests, joint, strict=True):
                whole[:, :, at] = one
    title = f"Analysis of variance (type II), {model.options.cov} covariance"
    return collect_tests(estimates, tests, title, tuple(term.name for term in terms))


def _single_tests(estimates: Estimates, columns: np.ndarray) -> list[Array]:
    """The F tests of single slopes, which are the squares of their t tests."""
    design, response, xp = estimates.design, estimates.response, estimates.home.xp
    factor = design.kept_factor()
    unscaled, df_num, df = (
        estimates.by_response(one)
        for one in (xp.vecdot(factor, factor), xp.astype(design.kept, xp.float64), design.df_test)
    )
    statistic = xp.where(xp.isnan(response.pvalue), xp.nan, response.tvalue**2)
    found = xp.broadcast_arrays(statistic, df_num, df[:, :, None], response.coef**2 / unscaled)
    return [pick(one, ALL, ALL, columns) for one in found]
