"""The F test between two nested fits."""

from dataclasses import replace

import numpy as np

from .._backend import to_host
from .._data import INTERCEPT, Layout, Matrix, Numbers, Part, some
from .._linear import Problem, fit_problem
from . import row_values
from .hypotheses import FTest, classical_test, collect_tests
from .result import OLSResult

NESTED = 1e-16  # the share of a column's sum of squares that may lie outside the larger model


def compare(small: OLSResult, large: OLSResult) -> FTest:
    """Test whether the `large` model fits better than the `small` one, which it must contain.

    Both are classical fits of the same y, rows and weights. The columns themselves are checked, so
    their names and order do not matter, and `x + I(x**2)` is nested in `poly(x, 3)`.

    Parameters
    ----------
    small, large
        Results of `ols`, whose inputs are unchanged and still at hand: a pickle leaves them out.

    Returns
    -------
    FTest
        For each fit and response, F = ((rss of small - rss of large) / df_num) / sigma^2 of large,
        where `df_num` is the number of further terms that are not aliased.

    Raises
    ------
    ValueError
        If the models are not nested, span the same columns, use robust errors, or differ in their
        y, rows or weights.

    Examples
    --------
    >>> import screenfit as sf
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 3.9, 9.1, 15.8, 25.3, 35.9]}
    >>> line, curve = sf.ols("y ~ x", data=data), sf.ols("y ~ x + I(x**2)", data=data)
    >>> test = sf.compare(line, curve)
    >>> int(test.df_num), int(test.df_denom), bool(test.pvalue < 0.001)
    (1, 3, True)
    """
    for name, one in (("small", small), ("large", large)):
        if not isinstance(one, OLSResult):
            raise TypeError(f"{name} must be a result of ols; got {type(one).__name__}.")
        if one.cov != "classical":
            raise ValueError(
                f"compare needs classical fits, but {name} has cov={one.cov!r}. For a robust test "
                "use large.f_test(terms)."
            )
    _check_same_rows(small, large)
    _check_nested(small._inputs(), large._inputs())
    inner, outer = small._estimates, large._estimates
    home, xp = outer.home, outer.home.xp
    with home.activate():
        df_num = outer.by_response(outer.design.rank) - home.put(
            inner.by_response(inner.design.rank)
        )
        if not xp.any(df_num > 0):
            raise ValueError("The two models span the same columns, so there is nothing to test.")
        gain = xp.maximum(home.put(inner.response.rss) - outer.response.rss, 0.0)
        return collect_tests(outer, classical_test(outer, gain, df_num), "F test of nested models")


def _check_same_rows(small: OLSResult, large: OLSResult) -> None:
    def in_both(function: row_values.RowFunction) -> list[np.ndarray]:
        fits = (small, large)
        return [
            to_host(row_values.for_each_row(one._inputs(), one._estimates, function))
            for one in fits
        ]

    first, second = in_both(row_values.weight_used)
    groups = [one._inputs().groups for one in (small, large)]
    codes = [np.zeros(0) if one is None else one.codes for one in groups]
    if first.shape != second.shape or not np.array_equal(codes[0], codes[1]):
        raise ValueError(
            "The fits have different rows, responses or groups: their y have the shapes "
            f"{first.shape} and {second.shape}. Fit both to the same data."
        )
    if not np.array_equal(first > 0, second > 0):
        raise ValueError(
            "The fits used different rows, since their columns have different missing values or "
            "weights, or rows are alone in a fixed effect. Drop those rows, and fit both again."
        )
    for name, (one, other) in (
        ("weights", (first, second)),
        ("y", in_both(row_values.response_used)),
    ):
        rounding = 1e-14 * np.abs(np.nan_to_num(one)).max()  # of fixed effects
        if not np.allclose(one, other, rtol=1e-12, atol=rounding, equal_nan=True):
            raise ValueError(f"The fits have different {name}. Fit both to the same data.")


def _outside(large: Problem, y: Matrix, layout: Layout) -> np.ndarray:
    """Whether more than rounding is left of each column of y, regressed on the large model."""
    model = replace(large.model, responses=layout, many=True)
    found = fit_problem(replace(large, model=model, y=y))
    with found.home.activate():
        response, weight = found.response, found.by_response(found.design.squares[:, :, 0])
        rounding = 1e-26 * weight * response.y_origin**2
        total = response.ess if response.total is None else response.total
        return np.max(to_host(response.rss > NESTED * total + rounding), axis=0)


def _check_nested(small: Problem, large: Problem) -> None:
    """Regress the small model's columns on the large model: nothing may be left of them."""
    targets = [(small.x, small.model.layout)] if small.model.layout.width else []
    columns = {INTERCEPT: np.ones(small.model.rows)} if small.model.intercept else {}
    # A random value for each level stands for all the dummies of an absorbed factor.
    values = np.random.default_rng(0).standard_normal(small.model.levels + 1)
    columns.update(zip(small.model.effects, (values[one] for one in small.levels), strict=True))
    if columns and (small.levels or not large.model.intercept):
        others = Numbers(Part(np.column_stack(list(columns.values()))))
        targets.append((others, Layout(len(columns), tuple(columns))))
    for matrix, layout in targets:
        if (outside := _outside(large, matrix, layout)).any():
            raise ValueError(
                f"The models are not nested: {some(np.array(layout.names, object)[outside])} of "
                "small cannot be made from the columns of large. Pass the smaller model first; to "
                "choose between models that are not nested, use their aic."
            )
