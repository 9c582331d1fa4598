"""Absorbed fixed effects, against pyfixest and against fits with a dummy for each level."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import screenfit as sf
from tests.ols.test_fits import sample
from tests.regression import reference


def panel(kind="unbalanced", firms=60, seed=0):
    random = np.random.default_rng(seed)
    firm, year = np.divmod(np.arange(firms * 8), 8)
    frame = pd.DataFrame({"firm": firm, "year": year + 2000, "state": firm // 4})
    frame["job"], frame["w"] = random.integers(0, 25, len(frame)), random.gamma(3, size=len(frame))
    shock = random.normal(size=firms)[firm] + random.normal(size=8)[year]
    frame["x"], frame["z"] = random.normal(size=(2, len(frame))) + shock
    frame["y"] = frame.x - frame.z / 4 + 3 * shock + random.standard_t(5, len(frame))
    if kind != "balanced":
        frame = frame[(random.random(len(frame)) < 0.7) | (year < 2)].reset_index(drop=True)
    if kind == "singletons":  # to leave out one of these rows makes the next a singleton
        frame.loc[[0, 1, 2, 40], "firm"], frame.loc[[1, 2], "job"] = [900, 901, 901, 902], [90, 91]
        frame.loc[[2, 30], "job"], frame.loc[[50, 51], "x"] = 91, np.nan
    return frame


def dummies(*labels):
    return np.column_stack([pd.get_dummies(one, drop_first=True, dtype=float) for one in labels])


@pytest.mark.filterwarnings("ignore:.*singleton", "ignore:::pyfixest")
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("kind", ["balanced", "unbalanced", "singletons"])
@pytest.mark.parametrize("effects", ["firm", "firm + year", "job + firm + state^year"])
def test_fits_equal_pyfixest(effects, kind, weights):
    import pyfixest

    frame, formula = panel(kind), f"y ~ x + z | {effects}"
    theirs = pyfixest.feols(formula, frame, weights=weights)
    for options, vcov in (
        ({}, "iid"),
        ({"cov": "HC1"}, "hetero"),
        *(({"clusters": one}, {"CRV1": one}) for one in ("firm", "state", "job")),
        ({"clusters": ["firm", "job"]}, {"CRV1": "firm + job"}),
    ):
        fit = sf.ols(formula, frame, weights=weights, **options)
        theirs.vcov(vcov)
        assert_allclose(fit.coef, theirs.coef(), 1e-6)
        assert_allclose(fit.vcov, theirs._vcov, 1e-5, 1e-7)  # pyfixest stops its sweep at 1e-6
        assert (fit.n_obs, fit.f_test("x").df_denom) == (theirs._N, theirs._df_t)
        assert_allclose(fit["z"].pvalue, theirs.pvalue()["z"], 1e-4, 1e-14)
    found = fit.within_r2, fit.r2, fit.adj_r2
    assert_allclose(found, [theirs._r2_within, theirs._r2, theirs._adj_r2], 1e-6)
    assert_allclose(fit.residuals[~np.isnan(fit.residuals)], theirs.resid(), atol=1e-4)


@pytest.mark.parametrize("work_space", [1 << 28, 150_000])
@pytest.mark.parametrize("cov", [None, "HC1"])
def test_two_factors_equal_their_dummies(backend, limit_work_space, monkeypatch, cov, work_space):
    limit_work_space(work_space, divides=work_space < 10**8)
    monkeypatch.setattr("screenfit._linear.fit.CHEAP_MEATS", 0)
    X, y, settings = sample(rows=500, responses=(6,), weights=True)
    X[3, 1] = y[5:9, 5] = y[20, :2] = np.nan
    labels = np.random.default_rng(0).integers(0, [[25], [6]], (2, 500))
    weights, absorb = settings["weights"], list(labels)
    fit = sf.ols(backend(X), backend(y), weights=backend(weights), cov=cov, absorb=absorb)
    expected = reference(np.c_[X, dummies(*labels)], y[:, 5], weights, cov)
    for ours, theirs in (("coef", "params"), ("stderr", "bse"), ("pvalue", "pvalues")):
        assert_allclose(
            backend.host(getattr(fit, ours))[:, 5], getattr(expected, theirs)[1:4], 1e-7
        )
    for ours, theirs in (("df_resid",) * 2, ("aic",) * 2, ("adj_r2", "rsquared_adj")):
        assert_allclose(backend.host(getattr(fit, ours))[5], getattr(expected, theirs))
    slopes = np.eye(len(expected.params))[1:4]
    assert_allclose(backend.host(fit.fvalue)[5], expected.f_test(slopes).fvalue)
    same = expected.f_test(slopes[0] - slopes[1])
    assert_allclose(backend.host(fit.f_test("x0 = x1").pvalue)[5], same.pvalue)
    assert_allclose(backend.host(fit.residuals)[expected.used, 5], expected.resid, atol=1e-8)
    for means in (fit.fitted, fit.predict(backend(X), absorb=absorb)):
        assert_allclose(backend.host(means)[expected.used, 5], expected.fittedvalues, atol=1e-8)


@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"cov": "HAC", "lags": 2}])
def test_one_factor_equals_its_dummies_in_a_stack(backend, kernels, options):
    X, y, settings = sample(batch=(2,), rows=120, gaps=0.01, weights=True)
    labels, weights = np.arange(120) % 9, backend(settings["weights"])
    fit = sf.ols(backend(X), backend(y), weights=weights, absorb=labels, **options)
    X_all = backend(np.concatenate([X, [dummies(labels)] * 2], axis=2))
    expected = sf.ols(X_all, backend(y), weights=weights, **options)
    assert_allclose(backend.host(fit.stderr), backend.host(expected.stderr)[:, 1:4])
    for name in ("leverage", "studentized_residuals", "cooks_distance"):
        assert_allclose(*(backend.host(getattr(one, name)) for one in (fit, expected)))
    if not options:
        ours = fit.predict(backend(X), "prediction", absorb=labels)
        assert_allclose(
            *map(backend.host, (ours.upper, expected.predict(X_all, "prediction").upper))
        )


def test_groups_have_their_own_effects(backend):
    frame = panel().assign(half=lambda frame: frame.state % 2)
    options = {"clusters": "firm", "device": backend.device}
    fit = sf.ols("y ~ x + z | firm + year", frame, by="half", **options)
    alone = sf.ols("y ~ x + z | firm + year", frame[frame.half == 1], **options)
    assert_allclose(fit.pvalue[1], alone.pvalue)
    assert_allclose(fit.predict(frame)[frame.half == 1], alone.fitted, atol=1e-8)


def test_every_way_to_give_the_effects():
    import dask.array
    import polars

    frame = panel().assign(firm=lambda frame: frame.firm.map("f{}".format))
    frame.loc[7, "firm"] = None
    X, labels = frame[["x", "z"]].to_numpy(), frame[["firm", "year"]]
    expected = sf.ols("y ~ x + z + C(firm) + C(year)", frame)
    for fit, new, absorb in (
        (sf.ols("y ~ 0 + x + z | C(year) + firm", frame), frame, None),
        (sf.ols("y ~ x + z", frame, absorb=["firm", "year"]), frame, None),
        (sf.ols(frame[["y", "x", "firm", "z", "year"]], "y", absorb=["firm", "year"]), frame, None),
        (sf.ols("y ~ x + z | firm + year", polars.from_pandas(frame)), frame, None),
        (sf.ols(X, frame.y, absorb=labels), X, labels[["year", "firm"]]),
        (sf.ols(scipy.sparse.csr_array(X), frame.y, absorb=labels.to_numpy()), X, labels),
        (sf.ols(dask.array.from_array(X, 100), frame.y, absorb=labels), X, labels),
    ):
        assert_allclose(fit.tvalue, expected.tvalue[1:3])
        assert_allclose(fit.residuals, expected.residuals, atol=1e-8)
        again = pickle.loads(pickle.dumps(fit))
        assert_allclose(again.predict(new, absorb=absorb), expected.fitted, atol=1e-8)
    assert "fixed effects: firm (60 levels), year (8 levels)" in repr(fit) and "within" in repr(fit)
    nothing = sf.ols("y ~ 1 | firm + year", frame)
    assert_allclose(nothing.r2, sf.ols("y ~ firm + C(year)", frame).r2)
    assert nothing.names == [] and "0 terms" in repr(nothing) and nothing.to_frame().empty


@pytest.mark.parametrize("scale", [1, 1e-9, 1e9])
def test_terms_that_the_effects_determine_are_aliased(backend, scale):
    frame = panel()
    frame["educ"], frame["tenth"] = scale * np.sin(frame.firm), 0.1
    frame["age"] = scale * (frame.year - 1950.3 - frame.firm / 7)
    frame["x2"] = scale * (frame.x + 30 * np.cos(frame.firm) + np.sqrt(frame.year))
    frame["region"] = (frame.state % 3).map("r{}".format)
    formula = "y ~ educ + age + region + x + tenth + x2 + z | firm + year"
    with pytest.warns(sf.ScreenfitWarning, match="fixed effects: 'educ', 'age', 'region"):
        fit = sf.ols(formula, frame, clusters="firm", device=backend.device)
    expected = sf.ols("y ~ x + z | firm + year", frame, clusters="firm")
    assert np.array(fit.names)[~fit.aliased].tolist() == ["x", "z"]
    assert_allclose(fit.pvalue[~fit.aliased], expected.pvalue, 1e-6)
    assert_allclose(fit.predict(frame), expected.fitted, atol=1e-7)
    assert_allclose(fit.residuals, expected.residuals, atol=1e-7)


def test_large_effects_and_offsets_cost_no_digits(backend):
    frame = panel().assign(x=lambda frame: np.round(frame.x * 64), y=lambda frame: frame.y.round())
    shifted = frame.assign(x=frame.x + 2.0**36, y=frame.y + 1e8 * (frame.firm + frame.year % 3))
    fits = (sf.ols("y ~ x | firm + year", one, device=backend.device) for one in (frame, shifted))
    assert_allclose(*(fit.tvalue for fit in fits), 1e-6)


def chain(levels):
    """Each worker has two jobs, and is all that links those two firms."""
    worker = np.arange(4 * levels) // 4
    x, y = np.random.default_rng(0).normal(size=(2, len(worker)))
    return x, y + x, [worker, worker + np.arange(len(worker)) % 2]


def test_weakly_linked_effects_converge_or_raise(monkeypatch):
    x, y, labels = chain(150)
    expected = reference(np.c_[x, dummies(*labels)], y)
    fit = sf.ols(x, y, absorb=labels)
    assert_allclose(fit.residuals, expected.resid, atol=1e-8)
    assert_allclose(
        fit.predict(x[:1], absorb=np.array([[0, 150]])),
        expected.predict(np.r_[1, x[0], np.zeros(298), 1]),
    )
    monkeypatch.setattr("screenfit._linear.sweep.MAX_ITERATIONS", 50)
    with pytest.raises(RuntimeError, match="did not converge"):
        sf.ols(x, y, absorb=labels)


def test_what_the_fit_cannot_predict():
    frame = panel().assign(year=lambda frame: frame.year + 100 * (frame.firm >= 30))
    frame.loc[0, "firm"] = 99  # a singleton
    fit = sf.ols("y ~ x | firm + year", frame)
    new = pd.DataFrame({"x": 0.0, "firm": [1, 1, 99, None], "year": [2001, 2101, 2001, 2001]})
    with pytest.warns(sf.ScreenfitWarning, match="2 predictions are NaN"):
        assert np.isnan(fit.predict(new)).tolist() == [False, True, True, True]
    with pytest.raises(ValueError, match="'firm' holds 77, for which there is no fixed effect"):
        fit.predict(new.assign(firm=77))
    with pytest.raises(ValueError, match="no column 'year'"):
        fit.predict(new[["x", "firm"]])
    with pytest.raises(ValueError, match="or pass absorb="):
        sf.ols(frame.x, frame.y, absorb=frame.firm.to_numpy()).predict([1.0])


def test_compare_tests_the_effects():
    frame = panel()
    pooled, one, two = (sf.ols(f"y ~ x {rest}", frame) for rest in ("", "| firm", "| firm + year"))
    whole = sf.ols("y ~ x + C(firm) + C(year)", frame)
    for small, terms in ((pooled, ["firm", "year"]), (one, "year")):
        for large in (two, whole):
            assert_allclose(sf.compare(small, large).statistic, whole.f_test(terms).statistic)
    with pytest.raises(ValueError, match="not nested: 'job'"):
        sf.compare(sf.ols("y ~ x | job", frame), two)


def test_one_treated_cluster_gets_no_p_value(backend):
    frame = panel()
    for count, cov, rare in (
        (1, "CR1", True),
        (2, "CR1", False),
        (4, "guarded", True),
        (5, "guarded", False),
    ):
        frame["on"] = (frame.firm < count) & (frame.year > 2001)
        options = {"cov": cov, "clusters": "firm", "device": backend.device}
        fit = sf.ols("y ~ on + x + C(year) | firm", frame, **options)
        assert np.isnan(fit[["on", "x"]].pvalue).tolist() == [rare, False]


def test_changed_input_is_refused():
    X, y, _ = sample()
    fit = sf.ols(X, y, absorb=np.arange(60) % 5)
    X[::5, 1] += 1e-3  # which the fit would not notice, but its effects would
    with pytest.raises(RuntimeError, match="changed after the fit"):
        _ = fit.fitted


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: sf.ols("y ~ x | firm + year", frame, cov="HC3"), r"C\(year\) \| firm"),
        (lambda frame: sf.ols("y ~ x | firm + year", frame).leverage, "Leverages are not known"),
        (lambda frame: sf.ols("y ~ x | firm", frame, absorb="year"), "not both"),
        (lambda frame: sf.ols("y ~ x | z", frame), "Only 0 of the"),
        (lambda frame: sf.ols("y ~ x", frame, absorb=[1, 2]), "absorb has 2"),
        (lambda frame: sf.ols("y ~ x | firm", frame).f_test("firm"), "absorbed"),
        (lambda frame: sf.ols("y ~ I(x * 1e200) | firm", frame), "too large"),
        (lambda frame: sf.ols("y ~ I(1 / (x > 0)) | firm", frame), "holds inf"),
        (
            lambda frame: sf.ols("y ~ x | firm", frame, cov="HC1").predict(frame, "confidence"),
            "no interval",
        ),
    ],
)
def test_what_cannot_be_done_gets_a_clear_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(panel())


def test_memory_is_linear_in_the_rows(monkeypatch):
    monkeypatch.setattr("screenfit._backend.dispatch.FORCED", False)
    random = np.random.default_rng(0)
    labels, (x, y) = random.integers(0, 20_000, (2, 100_000)), random.normal(size=(2, 100_000))
    sf.ols(x[:50], y[:50], absorb=list(labels[:, :50] % 3))
    tracemalloc.start()
    sf.ols(x, y, absorb=list(labels), clusters=labels[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * len(y)


@pytest.mark.parametrize(
    ("formula", "cov", "few"),
    [
        ("y ~ on + x | firm + year", "CR1", 1),
        ("y ~ on + x + C(firm) + C(year)", "CR1", 1),
        ("y ~ on + x + C(year) | firm", "guarded", 4),
    ],
)
def test_few_control_clusters_get_no_p_value(backend, formula, cov, few):
    def untested(on):
        options = {"cov": cov, "clusters": "firm", "device": backend.device}
        return np.isnan(
            sf.ols(formula, frame.assign(on=on), **options)[["on", "x"]].pvalue
        ).tolist()

    frame = panel()
    assert untested((frame.firm >= few) & (frame.year > 2003)) == [True, False]
    assert untested((frame.firm >= few) & (frame.year <= 2003)) == [True, False]
    assert untested((frame.firm > few) & (frame.year > 2003)) == [False, False]
    # Firms that are treated later are controls too.
    assert untested((frame.firm >= few) & (frame.year > 2000 + frame.firm % 7)) == [False, False]


def test_a_term_without_a_p_value_has_no_interval(backend):
    frame, options = panel(), {"clusters": "firm", "device": backend.device}
    fit = sf.ols("y ~ x + C(firm)", frame, **options)
    assert (np.isnan(fit.conf_int()[:, 0]) == np.isnan(fit.pvalue)).all()
    assert np.isnan(fit.pvalue).sum() == 60
    assert np.isnan(fit.predict(frame, "confidence").lower).all()
    for on in (frame.firm == 7, frame.firm != 7):
        fit = sf.ols("y ~ x + on", frame.assign(on=on), **options)
        band = fit.predict(frame.assign(on=on), "prediction")
        assert (np.isnan(band.upper) == (frame.firm == 7)).all() and np.isfinite(band.mean).all()


@pytest.mark.parametrize("options", [{"absorb": "firm"}, {"clusters": "firm"}, {"by": "state"}])
def test_a_lag_across_the_units_of_a_panel_gets_a_warning(options):
    with pytest.warns(sf.ScreenfitWarning, match=r"groupby\('firm'\)"):
        sf.ols("y ~ lag(x)", panel(), **options)
