"""ols beside statsmodels, pyfixest, scikit-learn, polars-ds, nilearn, pandas and NumPy by hand."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import scipy.linalg
import scipy.sparse
import scipy.special
import statsmodels.api as sm
from numpy.testing import assert_allclose

import screenfit as sf

from .harness import Comparison, timed, timed_once

SHAPES = {
    "tall": ("1,000,000 x 50", (1_000_000, 50), ()),
    "responses": ("1,000 x 10, 100,000 responses", (1_000, 10), (100_000,)),
    "batch": ("100,000 fits of 100 x 5", (100_000, 100, 5), ()),
    "single": ("100 x 5", (100, 5), ()),
}


def sample(name):
    label, shape, responses = SHAPES[name]
    random = np.random.default_rng(0)
    X = random.standard_normal(shape)
    y = random.standard_normal((*shape[:-1], *responses))
    y += (X @ random.normal(0, 0.3, shape[-1])).reshape(*shape[:-1], *(1,) * len(responses))
    return f"{name} ols: {label}", X, y


def ours(*arguments, **options):
    fit = sf.ols(*arguments, **options)
    return fit.coef, fit.stderr, fit.pvalue


def from_statsmodels(model, **settings):
    fit = model.fit(**settings)
    return fit.params, fit.bse, fit.pvalues


def with_ones(X):
    return np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)


def check(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_allclose(one, other, rtol=1e-6, atol=1e-12)


def tall():
    import polars as pl
    import polars_ds as pds

    work, X, y = sample("tall")
    seconds, found = timed(lambda: ours(X, y))
    frame = pl.DataFrame(X).with_columns(y=y)
    report = pds.lin_reg_report(*frame.columns[:-1], target="y", add_bias=True)
    peer, table = timed(lambda: frame.select(report.alias("report")).unnest("report"))
    check(found[:2], [np.roll(table[name].to_numpy(), 1) for name in ("beta", "std_err")])
    yield Comparison(work, "polars-ds `lin_reg_report`", seconds, peer, 5)
    peer, expected = timed_once(lambda: from_statsmodels(sm.OLS(y, with_ones(X))))
    check(found, expected)
    yield Comparison(work, "statsmodels", seconds, peer, 20)


def responses():
    from nilearn.glm import OLSModel

    def by_nilearn():
        fit = OLSModel(with_ones(X)).fit(y)
        stderr = np.sqrt(np.diag(fit.cov)[:, None] * fit.dispersion)
        return (
            fit.theta,
            stderr,
            2 * scipy.special.stdtr(fit.df_residuals, -abs(fit.theta / stderr)),
        )

    work, X, y = sample("responses")
    (seconds, found), (peer, expected) = timed(lambda: ours(X, y)), timed(by_nilearn)
    check(found, expected)
    yield Comparison(work, "nilearn `OLSModel`", seconds, peer, 4.5)


def batch():
    def by_hand():
        design = with_ones(X)
        inverse = np.linalg.inv(design.mT @ design)
        coef = inverse @ (design.mT @ y[:, :, None])
        residuals, df = y - (design @ coef)[:, :, 0], X.shape[1] - design.shape[2]
        stderr = np.sqrt(inverse.diagonal(0, 1, 2) * np.vecdot(residuals, residuals)[:, None] / df)
        return coef[:, :, 0], stderr, 2 * scipy.special.stdtr(df, -abs(coef[:, :, 0] / stderr))

    def in_a_loop():
        return [from_statsmodels(sm.OLS(y[at], with_ones(X[at]))) for at in range(2_000)]

    work, X, y = sample("batch")
    (seconds, found), (peer, expected) = timed(lambda: ours(X, y)), timed(by_hand)
    check(found, expected)
    yield Comparison(work, "stacked NumPy by hand", seconds, peer, 3)
    peer, expected = timed(in_a_loop, 0.5)
    check([one[:2_000] for one in found], np.swapaxes(expected, 0, 1))
    yield Comparison(work, "statsmodels loop (2,000 fits, scaled up)", seconds, 50 * peer, 100)


def single():
    work, X, y = sample("single")
    weights, labels = np.linspace(1, 2, len(y)), np.arange(len(y)) % 10
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": labels}}
    for name, options, model, settings in (
        ("", {}, sm.OLS, {}),
        (", weights", {"weights": weights}, partial(sm.WLS, weights=weights), {}),
        (", HC3", {"cov": "HC3"}, sm.OLS, {"cov_type": "HC3"}),
        (", CR1", {"clusters": labels}, sm.OLS, clustered),
    ):

        def by_statsmodels(model=model, settings=settings):
            return from_statsmodels(model(y, sm.add_constant(X)), use_t=True, **settings)

        seconds, found = timed(partial(ours, X, y, **options), 0.5)
        peer, expected = timed(by_statsmodels, 0.5)
        check(found, expected)
        yield Comparison(work + name, "statsmodels", seconds, peer)


def sparse():
    from sklearn.linear_model import LinearRegression

    def by_hand(robust):
        design = scipy.sparse.hstack(
            [scipy.sparse.csr_array(np.ones((len(y), 1))), X], format="csr"
        )
        inverse = scipy.linalg.inv((design.T @ design).toarray(), assume_a="pos")
        coef = inverse @ (design.T @ y)
        squares, df = (y - design @ coef) ** 2, len(y) - len(coef)
        if not robust:
            return coef, np.sqrt(inverse.diagonal() * squares.sum() / df)
        meat = (design.T @ (scipy.sparse.diags_array(squares) @ design)).toarray()
        return coef, np.sqrt(np.vecdot(inverse @ meat, inverse) * len(y) / df)

    X = scipy.sparse.random_array((300_000, 1_000), density=0.01, format="csr", rng=0)
    y = np.random.default_rng(0).standard_normal(X.shape[0])
    work = "sparse ols: 300,000 x 1,000, 3M entries"
    for cov in ("HC1", "classical"):
        seconds, found = timed(partial(ours, X, y, cov=cov), 0.5)
        peer, expected = timed(partial(by_hand, cov == "HC1"), 0.1)
        check(found[:2], expected)
        yield Comparison(f"{work}, {cov}", "SciPy by hand", seconds, peer, 1)
    peer, model = timed(lambda: LinearRegression().fit(X, y), 0.5)
    assert_allclose(found[0][1:], model.coef_, atol=1e-5)
    yield Comparison(work, "sklearn `LinearRegression` (no errors)", seconds, peer, 1)


def effects():
    import pyfixest

    random, rows = np.random.default_rng(0), 1_000_000
    frame = pd.DataFrame(random.integers(0, [50_000, 20], (rows, 2)), columns=["firm", "year"])
    shock = random.standard_normal(50_000)[frame.firm] + random.standard_normal(20)[frame.year]
    names = [f"x{at}" for at in range(10)]
    frame[["y", *names]] = random.standard_normal((rows, 11)) + shock[:, None]
    for slopes, order in ((2, "shuffled"), (10, "shuffled"), (2, "sorted")):
        frame = frame.sort_values("firm", ignore_index=True) if order == "sorted" else frame
        formula = f"y ~ {' + '.join(names[:slopes])} | firm + year"
        seconds, found = timed(partial(ours, formula, frame, clusters="firm"))
        with warnings.catch_warnings(action="ignore"):
            peer, fit = timed(partial(pyfixest.feols, formula, frame, vcov={"CRV1": "firm"}))
        assert_allclose(found[0], fit.coef(), atol=1e-8)
        check(found[1:2], [fit.se()])
        work = f"fixed effects: 1,000,000 {order} rows, 50,000 and 20 levels, {slopes} slopes, CR1"
        yield Comparison(work, "pyfixest", seconds, peer, 2)


def collinear():
    from sklearn.linear_model import LinearRegression

    random = np.random.default_rng(0)
    for rows, columns in ((300_000, 50), (20_000, 600)):
        X, y = random.standard_normal((rows, columns)), random.standard_normal(rows)
        for kind, design in (
            ("collinear", X + 100 * X[:, :1]),
            ("aliased", np.c_[X, X[:, 0] + X[:, 1]]),
        ):
            with warnings.catch_warnings(action="ignore", category=sf.ScreenfitWarning):
                seconds, fit = timed(partial(sf.ols, design, y), 0.5)
            peer, model = timed(partial(LinearRegression().fit, design, y), 0.1)
            assert_allclose(fit.fitted, model.predict(design), atol=1e-8)
            work = f"{kind} ols: {rows:,} x {columns}"
            yield Comparison(work, "sklearn `LinearRegression` (no errors)", seconds, peer, 1)


def by_row():
    def anew(name):
        vars(fit).pop(name, None)
        return getattr(fit, name)

    def leverage():
        basis = with_ones(X) @ root
        return np.vecdot(basis, basis)

    work, X, y = sample("tall")
    fit = sf.ols(X, y)
    root, (level, *slopes) = np.linalg.cholesky(fit.vcov) / fit.sigma, fit.coef
    for name, call, by_hand in (
        ("predict", lambda: fit.predict(X), lambda: X @ slopes + level),
        ("residuals", lambda: anew("residuals"), lambda: y - X @ slopes - level),
        ("leverage", lambda: anew("leverage"), leverage),
    ):
        (seconds, found), (peer, expected) = timed(call, 0.5), timed(by_hand, 0.5)
        check([found], [expected])
        yield Comparison(f"{work}, {name}", "NumPy by hand", seconds, peer, 1)


def mixed_frame(rows):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({name: random.standard_normal(rows) for name in ("y", "b", "c")})
    return frame.assign(a=random.gamma(2, size=rows), g=random.choice(list("ABCDEFGHIJ"), rows))


def formulas():
    import statsmodels.formula.api as smf

    formula = "y ~ np.log(a) + c + C(g) * b"
    for rows in (200, 20_000, 1_000_000):
        frame = mixed_frame(rows)
        seconds, found = timed(partial(ours, formula, data=frame), 0.5)
        peer, expected = timed(lambda frame=frame: from_statsmodels(smf.ols(formula, frame)), 0.5)
        check(found, [one[sf.ols(formula, data=frame).names] for one in expected])
        yield Comparison(f"formula: {rows:,} rows, 22 terms", "statsmodels", seconds, peer, 3)


def groups():
    def least_squares(group):
        values = group.to_numpy()
        return np.linalg.lstsq(with_ones(values[:, 1:]), values[:, 0])[0]

    random = np.random.default_rng(0)
    labels = random.permutation(np.repeat(np.arange(20_000), random.integers(20, 180, 20_000)))
    frame = pd.DataFrame(random.standard_normal((len(labels), 6)), columns=list("yabcde"))
    frame["g"] = labels
    seconds, found = timed(lambda: ours("y ~ a + b + c + d + e", data=frame, by="g"))
    peer, expected = timed(lambda: frame.groupby("g").apply(least_squares, include_groups=False))
    check(found[:1], [np.stack(expected)])
    work = "ols by: 20,000 groups of 20 to 180 rows x 5"
    yield Comparison(work, "pandas `groupby` of `lstsq` (no errors)", seconds, peer, 7)


def robust():
    for name in SHAPES:
        work, X, y = sample(name)
        classical, (coef, *_) = timed(partial(ours, X, y), 0.4)
        clusters = np.random.default_rng(0).integers(0, X.shape[-2] ** 0.5, X.shape[-2])
        for cov in ("HC1", "HC3", "guarded", "CR1"):
            options = {"cov": cov, "clusters": clusters if cov == "CR1" else None}
            seconds, found = timed(partial(ours, X, y, **options), 0.25)
            check(found[:1], [coef])
            yield Comparison(f"{work}, {cov}", "our classical errors", seconds, classical, 1 / 2.5)


def frames():
    import polars as pl

    for name in ("tall", "single"):
        work, X, y = sample(name)
        on_array, expected = timed(partial(ours, X, y), 0.4)
        for library, frame in (("pandas", pd.DataFrame(X)), ("Polars", pl.DataFrame(X))):
            seconds, found = timed(partial(ours, frame, y), 0.4)
            check(found, expected)
            peer = timed(frame.to_numpy, 0.2)[0] + on_array
            yield Comparison(f"{work}, {library}", "`to_numpy()` and the array", seconds, peer, 0.5)


CASES = {
    "tall": tall,
    "responses": responses,
    "batch": batch,
    "single": single,
    "formulas": formulas,
    "groups": groups,
    "robust": robust,
    "ols-sparse": sparse,
    "effects": effects,
    "collinear": collinear,
    "ols-rows": by_row,
    "ols-frames": frames,
}
