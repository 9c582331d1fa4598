"""The policies for standard errors, with one class for each.

A policy says which estimates of a variance are made, how they are combined, how many degrees of
freedom a test has, and which terms are too rare to test. The sums over rows that the estimates need
are made elsewhere: in `sandwich.py` for `ols`, and in the one pass over X for `scan`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from .._backend import FULL_LEVERAGE, Array, any_true, namespace
from .._data import check_choice, check_count

MIN_MINOR_COUNT = 5  # below this a guarded test gives no p-value
VANISHED = 1e-12  # the share of the classical variance below which a robust one is only rounding


@dataclass(frozen=True)
class Covariance:
    """Classical errors, which assume independent rows of one variance. The base of all policies."""

    name: str = "classical"
    power: int | None = None  # of 1 - leverage in `row_weight`; None if rows have no such weight
    lags: int | None = None  # how many rows apart errors may still be correlated

    uses_classical: ClassVar[bool] = True  # whether the classical variance is a candidate
    least_minor_count: ClassVar[int] = 0

    @property
    def is_robust(self) -> bool:
        return self.name != "classical"

    def row_weight(self, residuals: Array, leverage: Array, noise: Array) -> Array:
        """Each row's estimated error variance, residual^2 / (1 - leverage)^power.

        A row of leverage 1 has no residual to go by, so under a power it gets `noise`, the fit's
        residual variance. The arguments broadcast.
        """
        squares = residuals * residuals
        if self.power:
            squares = squares / (1 - leverage) ** self.power
            if any_true(is_full := leverage > FULL_LEVERAGE):
                squares = namespace(squares).where(is_full, noise, squares)
        return squares

    def row_correction(self, n_obs: Array, df_resid: Array) -> Array | float:
        """The small-sample factor of a sandwich that is made from `row_weight`."""
        return n_obs / df_resid if self.name == "HC1" else 1.0

    def combine(self, classical: Array, sandwiches: Sequence[Array]) -> Array:
        """The variance to report, given the classical estimate of it and the robust ones."""
        return classical

    def df(self, df_resid: Array, clusters: Array | None = None) -> Array:
        """The degrees of freedom of a test, given the number of clusters. NaN if there are none."""
        xp = namespace(df_resid)
        df = df_resid if clusters is None else clusters - 1
        return xp.where((df_resid > 0) & (df > 0), df, xp.nan)

    def testable(self, minor_count: Array) -> Array:
        """Whether a column with this minor count gets a p-value. A constant one is an intercept."""
        return (minor_count == 0) | (minor_count >= self.least_minor_count)


class Sandwich(Covariance):
    """One robust estimate alone: HC0 to HC3, or Newey and West's."""

    uses_classical = False

    def combine(self, classical: Array, sandwiches: Sequence[Array]) -> Array:
        # Residuals that the fit itself forces to 0, as in a row with its own dummy, say nothing.
        xp, (variance,) = namespace(classical), sandwiches
        return xp.where(variance < VANISHED * classical, xp.nan, variance)


class Clustered(Sandwich):
    """CR1. A term that is confined to one cluster fits that cluster's error, and so hides it."""

    least_minor_count = 2


class Guarded(Covariance):
    """The largest of the classical and the robust variances, for terms that are not rare.

    The robust ones are HC3 and, with clusters, CR1 and the variance under random cluster effects.
    """

    least_minor_count = MIN_MINOR_COUNT

    def combine(self, classical: Array, sandwiches: Sequence[Array]) -> Array:
        return reduce(namespace(classical).maximum, sandwiches, classical)


CLASSICAL = Covariance()
COVARIANCES = {
    one.name: one
    for one in (
        CLASSICAL,
        Sandwich("HC0", power=0),
        Sandwich("HC1", power=0),
        Sandwich("HC2", power=1),
        Sandwich("HC3", power=2),
        Clustered("CR1"),
        Guarded("guarded", power=2),
    )
}


def read_covariance(cov: str | None, clustered: bool, lags: int | None = None) -> Covariance:
    """The policy that the arguments `cov`, `clusters` and `lags` ask for."""
    check_choice("cov", cov, (None, *COVARIANCES, "HAC"))
    cov = cov or ("CR1" if clustered else "classical")
    if cov != "guarded" and (cov == "CR1") != clustered:
        raise ValueError(
            f"cov={cov!r} would ignore clusters. Leave cov out, or pass 'CR1' or 'guarded'."
            if clustered
            else "cov='CR1' needs clusters=, a label for each row."
        )
    if (cov == "HAC") != (lags is not None):
        raise ValueError(
            "cov='HAC' needs lags=, the most rows by which correlated errors can lie apart."
            if lags is None
            else f"lags={lags!r} is for cov='HAC', but cov is {cov!r}. Pass both or neither."
        )
    return COVARIANCES[cov] if lags is None else Sandwich(cov, lags=check_count("lags", lags, 0))
