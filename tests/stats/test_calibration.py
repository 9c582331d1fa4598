"""The default p-values against enumeration, sampling and each other."""

import itertools
import math
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import screenfit as sf
from benchmarks import thin_tables as study
from screenfit._stats import calibration, pooled, thin
from screenfit._stats.null_mean import null_mean_of
from screenfit._stats.thin import margins as thin_memo
from screenfit._stats.thin.nulls import build_nulls, look_up
from screenfit._stats.thin.saddlepoint import TILTS, cumulants

LEVELS = (0.05, 1e-3, 1e-5, 1e-7)


def as_rows(tables):
    """X and y for (levels, classes, features) tables with common class totals."""
    classes = tables[..., 0].sum(axis=0)
    level = np.tile(np.arange(len(tables), dtype=np.int8), len(classes))
    X = np.stack([np.repeat(level, table.ravel()) for table in tables.T], axis=1)
    return X, np.repeat(np.arange(len(classes)), classes)


def screen_tables(backend, tables, **options):
    X, y = as_rows(tables)
    result = sf.screen(backend(X), y, categorical=True, categorical_y=True, **options)
    return backend.host(result.log_pvalue)


def two_by_twos(n, cases, carriers):
    """Every table for each number of carriers: that number, its probability, and the tables."""
    total, both = np.array(
        [(m, k) for m in carriers for k in range(max(0, m + cases - n), min(m, cases) + 1)]
    ).T
    tables = np.array([[both, total - both], [cases - both, n - cases - total + both]])
    return total, stats.hypergeom.pmf(both, n, cases, total), tables


def sizes(log_pvalue, probability, margin):
    """True over nominal size, as (LEVELS, margins)."""
    rejected = [probability * (log_pvalue <= np.log(level)) / level for level in LEVELS]
    return np.array([np.bincount(margin, one) for one in rejected])


@pytest.mark.parametrize("method", ["lr", "chi2"])
@pytest.mark.parametrize(
    ("n", "cases"), [(16, 8), (40, 20), (63, 3), (100, 30), (320, 160), (420, 20), (2100, 100)]
)
def test_two_by_two_size_is_under_twice_the_nominal(backend, method, n, cases):
    carriers = sorted({*range(1, min(n // 2, 40) + 1), n // 7, n // 4, n // 3, n // 2})
    margin, probability, tables = two_by_twos(n, cases, carriers)
    found = sizes(screen_tables(backend, tables, method=method), probability, margin)
    assert found.max() < 2
    assert found[0].max() > 0.5


@pytest.mark.parametrize(("method", "cases"), [("lr", 210), ("chi2", 20)])
def test_the_textbook_tail_fails_that_test(backend, method, cases):
    margin, probability, tables = two_by_twos(420, cases, range(1, 41))
    log_pvalue = screen_tables(backend, tables, method=method, calibrate=False)
    assert sizes(log_pvalue, probability, margin).max() > 5


@pytest.mark.parametrize(
    ("levels", "classes"),
    [
        ([7, 493], [25, 475]),
        ([192, 1695], [90, 1797]),
        ([12, 18], [9, 21]),
        ([2, 30, 468], [25, 475]),
        ([8, 8, 8], [12, 12]),
    ],
)
def test_the_smallest_thin_tables_get_the_exact_pvalue(backend, levels, classes):
    null = study.enumerate_tables(levels, classes)
    exact = study.exact_test(null)(null.g)
    small = (exact < 0.05) & (exact > 1e-200)
    found = screen_tables(backend, null.tables)
    assert small.sum() > 3
    assert_allclose(found[small], np.log(exact[small]), rtol=1e-7)


@pytest.mark.parametrize("classes", [[30] * 20, list(range(5, 65, 3))])
def test_a_rare_word_gets_nearly_the_exact_pvalue(backend, classes):
    places = list(itertools.combinations_with_replacement(range(20), 4))
    word = np.array([np.bincount(place, minlength=20) for place in places]).T
    ways = [math.prod(math.comb(classes[c], k) for c, k in Counter(p).items()) for p in places]
    tables = np.stack([word, np.array(classes)[:, None] - word])
    null = study.Weighted(tables, np.array(ways) / math.comb(sum(classes), 4))
    exact, small = study.exact_test(null), study.exact_test(null)(null.g) < 0.05
    found = np.exp(screen_tables(backend, tables[..., small]))
    assert (found > 0.95 * exact(null.g[small])).all()
    assert (found < 1.05 * exact(null.g[small] - 0.6)).all()


@pytest.mark.parametrize(
    "margins",
    [
        [([8, 8], [8, 8])] * 2,
        [([6, 6], [6, 6])] * 4,
        [([12, 12], [12, 12]), ([60, 240], [150, 150])],
        [([3, 297], [15, 285]), ([0, 50], [25, 25]), ([1, 20, 279], [30, 270])],
        [([7, 7], [7, 7]), ([10, 330, 660], [500, 500])],
    ],
)
def test_size_and_sharpness_within_strata(backend, margins):
    nulls = [study.enumerate_tables(*one) for one in margins]
    likely = [np.flatnonzero(null.weight > 1e-11) for null in nulls]
    picks = list(zip(nulls, np.reshape(np.meshgrid(*likely), (len(nulls), -1)), strict=True))
    weight = np.prod([null.weight[pick] for null, pick in picks], axis=0)
    X, y = zip(*(as_rows(null.tables[..., pick]) for null, pick in picks), strict=True)
    strata = np.repeat(np.arange(len(y)), [len(one) for one in y])
    found = backend.host(sf.screen(backend(np.vstack(X)), np.concat(y), strata=strata).log_pvalue)
    assert study.worst_size(found, weight, 1e-7) < 2
    assert weight[found < np.log(1e-5)].sum() > 0.05e-5


def test_many_tiny_strata(backend):
    """With 150 equal strata, G depends on how many tables there are of each of three kinds."""
    null = study.enumerate_tables([4, 4], [4, 4])
    kinds = np.array([(a, b, 150 - a - b) for a in range(22) for b in range(40, 110, 3)])
    weight = 3 * stats.multinomial.pmf(kinds, 150, null.weight[:3] * [2, 2, 1])
    rows, y = as_rows(null.tables[..., :3])
    X = np.stack([np.repeat(rows.T, kind, axis=0) for kind in kinds], axis=2)
    X[::2] = 1 - X[::2]  # the strata lean each way in turn, so that only G can see them
    X = X.reshape(1200, -1)
    result = sf.screen(backend(X), np.tile(y, 150), strata=np.arange(1200) // 8)
    assert 0.05 < study.worst_size(backend.host(result.log_pvalue), weight, 1e-7) < 2


@pytest.mark.parametrize("controls", [1, 4, 10])
@pytest.mark.parametrize("informative", [3, 7, 20, 60])
def test_size_and_power_on_matched_sets(backend, controls, informative):
    """Some sets have one exposed row, and the number in which that is the case is binomial."""
    cases, sets = np.arange(informative + 1), np.arange(70)[:, None, None]
    row = np.arange(controls + 1)[:, None]
    X = (sets < informative) & (row == (sets >= cases))
    y, strata = np.tile(row[:, 0] == 0, 70), np.arange(70).repeat(controls + 1)
    found = sf.screen(backend(X.reshape(len(y), -1)), y, strata=strata)
    log_pvalue, share = backend.host(found.log_pvalue), 1 / (controls + 1)
    assert study.worst_size(log_pvalue, stats.binom.pmf(cases, informative, share), 1e-7) < 2
    if informative == 60:
        power = stats.binom.pmf(cases, 60, share + 0.22) @ (log_pvalue < np.log(0.05))
        assert power > 0.8
        assert backend.host(found.ranking)[0] in (0, 60)


def test_the_pooled_statistic_is_cochran_mantel_haenszel(backend, monkeypatch):
    monkeypatch.setattr(pooled, "_shrinkage", lambda *cells: 1.0 + 0 * cells[2])
    rng = np.random.default_rng(0)
    strata, y = np.arange(240) // 4, rng.integers(0, 3, 240)
    X = np.where(rng.random((240, 8)) < 0.5, y[:, None], rng.integers(0, 4, (240, 8))) * 1.0
    X[:, 0], X[rng.random(X.shape) < 0.05] = X[:, 0] > 0, np.nan
    expected = []
    for x in X.T:
        departure, covariance = 0, 0
        for rows in (np.flatnonzero((strata == s) & (x == x)) for s in range(60)):
            cells = np.array(
                [
                    np.bincount(x[rows].astype(int) * 3 + order, minlength=12)
                    for order in itertools.permutations(y[rows])
                ]
            )
            departure += cells[0] - cells.mean(axis=0)
            covariance += np.cov(cells.T, ddof=0)
        statistic = departure @ np.linalg.pinv(covariance, 1e-9) @ departure
        df = np.linalg.matrix_rank(covariance, 1e-9)
        expected.append(stats.chi2.sf(statistic, df) / pooled.POOLED_SHARE)
    assert_allclose(
        backend.host(sf.screen(backend(X), y, strata=strata).pvalue), expected, rtol=1e-4
    )


def all_tables(levels, classes):
    if len(levels) == 1:
        return [[classes]]
    places = itertools.combinations_with_replacement(range(len(classes)), levels[0])
    rows = (np.bincount(place, minlength=len(classes)) for place in places)
    fitting = (row for row in rows if (row <= classes).all())
    return [[row, *rest] for row in fitting for rest in all_tables(levels[1:], classes - row)]


@pytest.mark.parametrize("seed", range(6))
def test_the_recursion_matches_enumeration(seed):
    rng = np.random.default_rng(seed)
    classes = np.append(rng.choice([1, 1, 2, 5, 5, 9, 300], 6), 20)
    small = [[1], [3], [6], [1, 1], [1, 3], [2, 2], [1, 1, 2]]
    levels = np.array([[0] * (3 - len(one)) + [*one, classes.sum() - sum(one)] for one in small])
    margins = thin_memo.Margins(levels.T, classes[:, None])
    with np.errstate(all="ignore"):
        together = build_nulls(margins)
        alone = [build_nulls(margins.take(np.array([at])))[0] for at in range(len(small))]
    for totals, null, again in zip(levels, together, alone, strict=True):
        tables = np.moveaxis(all_tables(totals[totals > 0], classes), 0, -1)
        known = study.Weighted(tables, special.softmax(-special.gammaln(tables + 1).sum((0, 1))))
        g, exact = known.g, study.exact_test(known)
        found = np.exp(look_up([null], np.zeros(g.size, int), g, g, True).log_tail)
        assert_array_equal(null.pieces, again.pieces)
        assert_allclose(null.mean, g @ known.weight)
        assert (found > 0.9 * exact(g)).all()
        assert (found < 1.1 * exact(g - 0.6)).all()


def test_rounded_margins_give_nearly_the_tail_of_their_own():
    rng, ratios = np.random.default_rng(0), []
    while len(ratios) < 80:
        shape = rng.choice([2, 3, 4, 10]), rng.choice([4, 8, 20, 100])
        n = int(np.prod(shape) * 10 ** rng.uniform(0, 1.5))
        totals = (rng.multinomial(n, study.random_totals(side, n, rng) / n) for side in shape)
        margins = thin_memo.Margins(*(one[:, None] for one in totals))
        if min(margins.lengths()) < 2:
            continue
        with np.errstate(all="ignore"):
            mean, nulls = null_mean_of(*margins), thin_memo.MarginMemo(build_nulls)
            (own,) = nulls.get(margins)
            g = own.pieces[0, 1:] - 0.25 * own.exact + (mean - own.mean) * (not own.exact)
            g, same = g[g > mean + 2], np.zeros((g > mean + 2).sum(), int)
            if not g.size:
                continue
            found = thin.thin_log_tail(nulls, margins.take(same), g, mean[same], same - np.inf)
        assert (np.diff(found[found > -600]) < 1e-9).all()
        known = look_up([own], same, g, mean, True).log_tail
        ratios.append(np.exp(found - known)[(known < np.log(0.1)) & (known > -30)])
    ratios = np.concat(ratios)
    assert ratios.min() > 0.5
    assert np.mean(ratios != 1) > 0.1
    assert np.quantile(ratios, 0.99) < 1.5


def test_few_nulls_serve_many_margins(monkeypatch):
    built = []

    def build(margins):
        built.append(margins.width)
        return build_nulls(margins)

    monkeypatch.setattr(calibration, "build_nulls", build)
    rng = np.random.default_rng(0)
    X = rng.binomial(2, rng.uniform(0.02, 0.1, 6000), (1000, 6000)).astype(np.float32)
    X[rng.random(X.shape) < 0.01] = np.nan
    pvalue = sf.screen(X, np.arange(1000) % 20, device="cpu").pvalue
    assert 0.04 < np.mean(pvalue < 0.05) < 0.06
    assert 0 < sum(built) < 300  # of some 1,500 thin margins, all different


@pytest.mark.parametrize(
    ("levels", "classes", "n"), [(3, 20, 900), (2, 2, 9), (90, 3, 200), (40, 50, 3000)]
)
def test_the_null_mean_matches_hypergeometric_sums(backend, kernels, levels, classes, n):
    rng, count = np.random.default_rng(0), np.arange(400)[:, None, None]
    a, b = (
        np.stack([rng.multinomial(n - at, rng.dirichlet(np.ones(side))) for at in range(3)], axis=1)
        for side in (levels, classes)
    )
    expected = []
    for x, y in zip(a.T, b.T, strict=True):
        x, y, rows = x[x > 0, None], y[y > 0], x.sum()
        ways = [
            special.gammaln(cell + 1)
            for cell in (count, x - count, y - count, rows - x - y + count)
        ]
        gain = special.xlogy(count, count * rows / (x * y))
        expected.append(2 * np.sum(special.softmax(-sum(ways), axis=0) * gain))
    with backend.device.activate():
        assert_allclose(backend.host(null_mean_of(backend(a), backend(b))), expected, rtol=1e-5)


def test_three_by_two_size_on_random_margins():
    rng = np.random.default_rng(0)
    for _ in range(150):
        levels = np.cumprod([10 ** rng.uniform(0, 1.5), *10 ** rng.uniform(0, 1.4, 2)]).astype(int)
        first = max(round(levels.sum() * rng.choice([0.5, 0.3, 1 / 21])), 1)
        null = study.enumerate_tables(levels, [first, levels.sum() - first])
        assert study.worst_size(study.log_pvalues(null.tables)[0], null.weight, 1e-7) < 2, levels


@pytest.mark.parametrize("name", study.MARGINS)
def test_size_and_power(name):
    levels, classes = study.MARGINS[name]
    rng = np.random.default_rng(0)
    null = study.draw(levels, classes, rng, 25_000)
    assert study.worst_size(study.log_pvalues(null.tables)[0], null.weight, 1e-5) < 2
    ours, exact = study.powers(levels, classes, study.exact_test(null), 1e-5, rng, 2000)
    assert ours > 0.8 * exact > 0.2


@pytest.mark.parametrize(
    ("levels", "classes"),
    [
        ([1] * 5 + [2, 2, 371], [15] * 6 + [16] * 3 + [242]),
        ([2] * 5 + [232], [81, 161]),
        ([16, 96], [1] * 86 + [2] * 13),
    ],
)
def test_size_where_g_moves_in_long_steps(levels, classes):
    null = study.draw(levels, classes, np.random.default_rng(0), 25_000)
    assert 0.5 < study.worst_size(study.log_pvalues(null.tables)[0], null.weight, 1e-5) < 1.6


def test_the_study_samples_the_null():
    levels, classes = [5, 20, 35], [15, 45]
    sampled = study.sample_tables(levels, classes, np.random.default_rng(0), 100_000)
    g = np.array([5, 10, 20, 30])
    exact = study.exact_test(study.enumerate_tables(levels, classes))(g)
    assert exact[-1] < 1e-6
    assert_allclose(study.exact_test(sampled)(g), exact, rtol=0.15)


@pytest.mark.parametrize("levels", [[4, 90, 900], [30, 200, 700]])
def test_cumulants_match_enumeration(levels):
    classes = [50, sum(levels) - 50]
    null, moderate = study.enumerate_tables(levels, classes), TILTS < 0.8
    exact = special.logsumexp(TILTS[moderate, None] * null.g / 2, b=null.weight, axis=1)
    found = cumulants(np.array([classes]), np.array([levels]))[0, moderate]
    assert_allclose(found, exact, rtol=0.05, atol=1e-12)


@pytest.mark.parametrize(
    ("levels", "classes"),
    [
        ([5] * 1000, [2500, 2500]),
        ([5] * 1000, [240, 4760]),
        ([1] * 400 + [2] * 50, [250, 250]),
        ([100, 900], [2] * 500),
        ([3] * 80, [3] * 80),
    ],
    ids=["1000 levels", "1000 levels 1:20", "IDs", "500 classes", "many of both"],
)
def test_noise_in_huge_thin_tables(backend, levels, classes):
    rng = np.random.default_rng(0)
    x, y = (np.repeat(np.arange(len(one), dtype=np.int16), one) for one in (levels, classes))
    X = rng.permuted(np.tile(x[:, None], 600), axis=0)
    pvalue = backend.host(sf.screen(backend(X), y, categorical=True, categorical_y=True).pvalue)
    assert (pvalue < 0.05).mean() < 0.08
    assert pvalue.min() > 1e-5


def test_a_small_sample_with_many_classes_finds_its_genes(backend):
    rng = np.random.default_rng(0)
    y = np.arange(64) % 14
    X = rng.normal(size=(64, 3000))
    X[:, :300] += 1.5 * rng.normal(size=(14, 300))[y]
    selected = backend.host(sf.screen(backend(X), y, keep="fdr").selected)
    assert (selected < 300).sum() > 200
    assert (selected >= 300).mean() < 0.1


def mixed_features(n_classes):
    """Rare and common levels with missing values and some signal, for every kind of null."""
    rng = np.random.default_rng(n_classes)
    y = np.sort(rng.choice(n_classes, 180, p=special.softmax(np.linspace(0, 2, n_classes))))
    rate = 10 ** rng.uniform(-2.3, 0, 150) * (1 + 2 * rng.random(150) * (y[:, None] < 1))
    X = np.minimum(rng.poisson(rate), 5).astype(float)
    X[:, ::10] = rng.integers(0, 40, (180, 15)) // (1 + (y[:, None] < 1))
    X[:, ::2][rng.random((180, 75)) < 0.03] = np.nan
    return X, y


@pytest.mark.parametrize(("n_classes", "n_strata"), [(2, 1), (4, 1), (20, 1), (2, 3), (2, 30)])
def test_a_pvalue_depends_on_its_table_alone(
    backend, limit_work_space, monkeypatch, n_classes, n_strata
):
    X, y = mixed_features(n_classes)
    shared = {"categorical": True, "categorical_y": True, "strata": np.arange(len(y)) % n_strata}

    def log_pvalue(X, y, **options):
        return backend.host(sf.screen(backend(X), y, **shared, **options).log_pvalue)

    whole = log_pvalue(X, y)
    assert_array_equal(log_pvalue(40 - X[:, ::-1], n_classes - 1 - y)[::-1], whole)
    for column in np.argsort(whole)[:45:3]:
        assert log_pvalue(X[:, [column]], y) == whole[column]
    assert_allclose(
        sf.screen(X, y, **shared, device="cpu").log_pvalue, whole, rtol=1e-9, atol=1e-12
    )
    limit_work_space(200_000)
    monkeypatch.setattr(thin_memo, "MEMO_BYTES", 10_000)
    monkeypatch.setattr(thin.nulls, "BATCH_MARGINS", 3)
    assert_array_equal(log_pvalue(X, y, n_jobs=2), whole)


@pytest.mark.parametrize(
    ("levels", "classes"),
    [
        ([400, 19_600], [400, 19_600]),
        ([12, 988, 19_000], [1000, 19_000]),
        ([100, 3900], [100] * 40),
        ([10] * 100, [500, 500]),
    ],
)
def test_log_pvalue_keeps_falling_to_the_most_extreme_table(backend, levels, classes):
    x, y = (np.repeat(np.arange(len(one)), one) for one in (levels, classes))
    rng, columns = np.random.default_rng(0), []
    for share in (0.6, 0.4, 0.2, 0.1, 0.0):
        moved, column = rng.random(len(x)) < share, x.copy()
        column[moved] = rng.permutation(x[moved])
        columns.append(column)
    result = sf.screen(backend(np.stack(columns, 1)), y, categorical=True, categorical_y=True)
    found = backend.host(result.log_pvalue)
    assert (np.diff(found) < 0).all()
    table = stats.contingency.crosstab(x, y).count
    own = stats.random_table(levels, classes).logpmf(table)
    assert own - 1e-6 < found[-1] < 0.75 * own


def test_distinct_margins_never_share_a_fingerprint():
    small = np.array(np.triu_indices(3000))
    totals = np.vstack([small, 10_000 - small.sum(axis=0)])
    assert np.diff(np.sort(thin_memo.Margins(totals, totals[:, :1]).fingerprints())).all()


def test_a_small_thin_screen_loads_no_compiler():
    code = (
        "import sys, numpy as np, screenfit as sf\n"
        "X = np.random.default_rng(0).poisson(np.geomspace(0.01, 1, 200), (64, 200))\n"
        "sf.screen(X, np.arange(64) % 14, device='cpu')\n"
        "sys.exit('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
