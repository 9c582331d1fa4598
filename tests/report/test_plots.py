import io
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import screenfit as sf
from screenfit._data import Legend
from screenfit._report import plots

figure = pytest.importorskip("matplotlib.figure")

AWKWARD = ["$x^$", "<script>", r"a\$b$"]


def new_axes():
    return figure.Figure().subplots()


def dots(ax):
    """All the points drawn, from left to right."""
    points = np.concatenate([line.get_xydata() for line in ax.lines if line.get_marker() == "."])
    return points[np.lexsort(points.T[::-1])]


def shown(ax, texts):
    """Draw the figure, and give the texts as a reader sees them."""
    ax.figure.savefig(io.BytesIO())
    assert all(one.get_parse_math() for one in texts)  # or the backslash would be drawn
    return [one.get_text().replace(r"\$", "$") for one in texts]


def named_study():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(0, 2, (400, 20)), columns=[*AWKWARD, *range(17)])
    return X, X.iloc[:, :3] @ [4.0, 2.5, 1.5] + rng.normal(size=400)


def test_ranked_scores_mark_the_selection(backend):
    X, y, _ = sf.simulate(p=300)
    result = sf.screen(backend(X), backend(y), keep=12)
    ax = result.plot(ax=new_axes())
    ranked = backend.host(result.score)[backend.host(result.ranking)]
    np.testing.assert_allclose(dots(ax)[:, 1], ranked)
    lines = {line.get_label(): line for line in ax.lines}
    assert len(lines["selected (12)"].get_xdata()) == 12
    assert lines["cut-off"].get_xdata()[0] == 12.5


@pytest.mark.parametrize("function", ["scan", "screen"])
def test_manhattan_and_qq_show_every_test(backend, function):
    X, y, _ = sf.simulate(p=300)
    X[:, 50] = 1
    result = getattr(sf, function)(backend(X), backend(y))
    heights = -np.log10(np.delete(backend.host(result.pvalue), 50))
    ax = result.plot("manhattan", alpha=0.01, ax=new_axes())
    np.testing.assert_allclose(dots(ax), np.c_[np.delete(np.arange(300), 50), heights], atol=1e-12)
    assert ax.lines[-1].get_ydata()[0] == pytest.approx(-np.log10(0.01 / 299))
    ax = result.plot("qq", ax=new_axes())
    np.testing.assert_allclose(dots(ax)[:, 1], np.sort(heights), atol=1e-12)


def test_inflation_factor():
    statistic = 1.5 * stats.chi2.ppf(np.arange(1, 1000) / 1000, 1)
    ax = plots.pvalue_qq(stats.chi2.logsf(statistic, 1), ax=new_axes())
    assert ax.texts[0].get_text().endswith("= 1.50")


def test_groups_lie_side_by_side():
    groups, positions = pd.Series(["X", "2", "X", "2"]), [900, 5, 100, 55]
    ax = plots.manhattan(
        np.log([0.1] * 4), Legend(4), groups=groups, positions=positions, ax=new_axes()
    )
    np.testing.assert_allclose(np.diff(dots(ax)[:, 0]), [800, 8.5, 50])
    assert shown(ax, ax.get_xticklabels()) == ["X", "2"]
    with pytest.raises(ValueError, match="groups must hold one value for each of the 4"):
        plots.manhattan(np.zeros(4), Legend(4), groups=[1, 2], ax=new_axes())


def test_groups_are_never_paired_with_the_wrong_features():
    result = sf.scan(*named_study())
    groups = pd.Series(np.arange(20) // 5, index=result.names)
    assert len(dots(result.plot(groups=groups, ax=new_axes()))) == 20
    with pytest.raises(ValueError, match=r"groups.reindex\(result.names\)"):
        result.plot(groups=groups.iloc[::-1])
    with pytest.raises(ValueError, match="positions must be numbers"):
        result.plot(positions=["1:500"] * 20)


def test_group_names_never_overlap():
    groups = np.repeat([f"chromosome {at}" for at in range(200)], 3)
    ax = plots.manhattan(np.full(600, -1.0), Legend(600), groups=groups, ax=new_axes())
    assert len(shown(ax, ax.get_xticklabels())) > 2
    boxes = [text.get_window_extent() for text in ax.get_xticklabels()]
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_a_plot_of_nothing_says_why():
    X, y = named_study()
    with pytest.raises(ValueError, match="needs permutations"):
        sf.screen(X, y > 4, method="kolmogorov").plot("qq")
    with pytest.raises(ValueError, match="no feature was tested"):
        sf.scan(np.ones(400), y).plot()
    with pytest.raises(ValueError, match="too few rows"):
        sf.ols([1, 2, 3], [1, 3, 2]).plot("qq")


def test_the_order_of_the_rows_draws_no_pattern_in_the_residuals():
    x, y = np.arange(400) % 2, np.arange(400.0)
    ax = sf.ols(x, y).plot("residuals", ax=new_axes())
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[199, 0], [200, 0]], atol=1e-9)


def test_one_response_or_the_best_of_all():
    X, y = named_study()
    result = sf.scan(X, pd.DataFrame({"a": y, "b": y[::-1].to_numpy()}))
    for response, pvalue in [("b", result.pvalue[:, 1]), (None, result.pvalue.min(axis=1))]:
        ax = result.plot(response=response, ax=new_axes())
        np.testing.assert_allclose(dots(ax)[:, 1], -np.log10(pvalue))
    with pytest.raises(ValueError, match="one of 'a', 'b'; got 'c'"):
        result.plot(response="c")


@pytest.mark.parametrize("parse_math", [True, False])
def test_names_are_shown_as_text(parse_math, monkeypatch):
    monkeypatch.setitem(figure.mpl.rcParams, "text.parse_math", parse_math)
    X, y = named_study()
    for result in (sf.scan(X, y), sf.screen(X, y, method="correlation")):
        ax = result.plot(label=3, ax=new_axes())
        assert shown(ax, ax.texts) == AWKWARD
    ax = sf.ols(X.iloc[:, :3], y).plot(ax=new_axes())
    assert shown(ax, ax.get_yticklabels()) == AWKWARD


def test_a_million_points_are_thinned_but_no_outlier_is_lost():
    log_pvalue = np.log(np.random.default_rng(1).random(1_000_000))
    log_pvalue[[3, 500_000]] = -2_000, -np.inf
    ordered = -np.sort(log_pvalue[np.isfinite(log_pvalue)])
    for ax in (
        plots.manhattan(log_pvalue, Legend(len(log_pvalue)), ax=new_axes()),
        plots.pvalue_qq(log_pvalue, ax=new_axes()),
    ):
        assert len(dots(ax)) < 100_000
        assert ax.get_yscale() == "symlog"
        assert np.sum(dots(ax)[:, 1] > 800) == 2
    ax = plots.ranked_scores(
        ordered,
        np.arange(len(ordered)),
        np.arange(100),
        Legend(len(ordered)),
        "score",
        ax=new_axes(),
    )
    assert len(dots(ax)) < 20_000
    np.testing.assert_allclose(dots(ax)[:20, 1], ordered[:20])


def test_coefficients_with_their_intervals(backend):
    X, y = named_study()
    fit = sf.ols(backend(X.iloc[:, :5]), backend(y))
    ax = fit.plot(level=0.8, intercept=True, ax=new_axes())
    bars, points = ax.collections
    np.testing.assert_allclose(points.get_offsets()[:, 0], backend.host(fit.coef))
    ends = np.array(bars.get_segments())[:, :, 0]
    np.testing.assert_allclose(ends, backend.host(fit.conf_int(0.8)))


def test_of_many_terms_the_strongest_are_shown():
    coef = np.r_[np.nan, np.arange(100.0)]
    ax = plots.coefficients(coef, coef[:, None] + [-1, 1], range(101), ax=new_axes())
    assert shown(ax, ax.get_yticklabels()) == [str(at) for at in range(61, 101)]
    assert "40 strongest of 101" in ax.get_xlabel()


def test_diagnostics_name_the_influential_row():
    x = np.r_[np.arange(40.0), 90]
    y = np.r_[x[:40] + np.sin(x[:40]), 0]
    y[3] = np.nan
    fit, kept = sf.ols(x, y), ~np.isnan(y)
    ax = fit.plot("residuals", ax=new_axes())
    np.testing.assert_allclose(dots(ax), np.c_[fit.fitted, fit.residuals][kept])
    ax = fit.plot("qq", ax=new_axes())
    np.testing.assert_allclose(dots(ax)[:, 1], np.sort(fit.studentized_residuals[kept]))
    assert fit.plot("leverage", ax=new_axes()).texts[0].get_text() == "40"
    weighted = sf.ols(x, y, weights=100 - x)
    ax = weighted.plot("residuals", ax=new_axes())
    assert sorted(dots(ax)[:, 1]) == sorted(weighted.standardized_residuals[kept])


@pytest.mark.parametrize("kind", ["coefficients", "residuals", "qq", "leverage"])
def test_one_fit_of_many_looks_as_it_does_alone(kind):
    rng = np.random.default_rng(2)
    X, Y = rng.normal(size=(3, 30, 2)), rng.normal(size=(3, 30, 4))

    def drawn(result, **which):
        ax = result.plot(kind, ax=new_axes(), **which)
        return ax.collections[1].get_offsets() if kind == "coefficients" else dots(ax)

    alone, stacked = drawn(sf.ols(X[1], Y[1, :, 2])), sf.ols(X, Y)
    grouped = sf.ols(X.reshape(90, 2), Y.reshape(90, 4), by=np.repeat(["a", "b", "c"], 30))
    np.testing.assert_allclose(drawn(stacked, fit=1, response=2), alone)
    np.testing.assert_allclose(drawn(grouped, fit="b", response=2), alone)
    ax = grouped.plot(kind, fit=2, response=3, ax=new_axes())
    assert ax.get_title("left") == "group c, response 3"
    with pytest.raises(ValueError, match="fit must say which of 3"):
        stacked.plot(kind)


def test_a_new_figure_is_made_when_no_axes_are_given():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    result = sf.scan(*named_study())
    assert result.plot().figure is not result.plot().figure
    pyplot.close("all")
