"""`screen` on the CPU."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.feature_selection import chi2, mutual_info_classif, r_regression

import screenfit as sf

from .genotypes import simulate_genotypes, write_plink
from .harness import Comparison, run_program, timed, timed_once


def check_g(result, columns, y):
    """SciPy's G for the first few columns."""
    tables = (stats.contingency.crosstab(x, y).count for x in columns.T)
    tests = (stats.chi2_contingency(one, False, "log-likelihood") for one in tables)
    assert_allclose(result.statistic[: columns.shape[1]], [one.statistic for one in tests], 1e-7)


def check_sums(peer, columns, y):
    """scikit-learn's chi2 tests each class's sum of a column."""
    sums = np.array([columns[y == k].sum(axis=0, dtype=float) for k in np.unique(y)])
    expected = np.outer(np.bincount(y) / len(y), sums.sum(axis=0))
    assert_allclose(peer[0][: columns.shape[1]], stats.chisquare(sums, expected)[0], 1e-4, 1e-6)


def beside_chi2(work, X, y, target):
    ours, result = timed(lambda: sf.screen(X, y))
    theirs, peer = timed(lambda: chi2(X, y))
    first = X[:, :20].toarray() if sparse.issparse(X) else X[:, :20]
    check_g(result, first, y)
    check_sums(peer, first, y)
    return Comparison(work, "scikit-learn `chi2`", ours, theirs, target)


def plink_model(X, y, timer, *options):
    """The time of PLINK's genotype test, and the folder's output tables."""
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "data")
        write_plink(prefix, X, y + 1)
        command = ["plink1.9", "--bfile", prefix, "--allow-no-sex", "--cell", 0, "--out", prefix]
        seconds, _ = timer(lambda: run_program(*command, "--model", *options))
        outputs = Path(folder).glob("data.model*")
        return seconds, {one.suffix: pd.read_csv(one, sep=r"\s+") for one in outputs}


def dense():
    X, y = simulate_genotypes(), np.random.default_rng(1).integers(0, 2, 5000)
    plink, tables = plink_model(X, y, timed)
    theirs = tables[".model"].query("TEST == 'GENO'").CHISQ
    assert_allclose(sf.screen(X, y, method="chi2").statistic, theirs, 1e-3)
    for order in "CF":
        work = f"dense: 5,000 x 100,000 int8, {order} order"
        comparison = beside_chi2(work, np.asarray(X, order=order), y, 12)
        yield Comparison(work, "PLINK 1.9 `--model`", comparison.our_seconds, plink, 3)
        yield comparison


def sparse_ones():
    rng = np.random.default_rng(0)
    columns = rng.integers(0, 1_000_000, 20_000_000, dtype=np.int32)
    edges = np.arange(0, len(columns) + 1, 100, dtype=np.int32)
    X = sparse.csr_array((np.ones(len(columns)), columns, edges), shape=(200_000, 1_000_000))
    X.sum_duplicates()
    X.data[:] = 1
    work = "sparse: 200,000 x 1,000,000 CSR, 20 classes"
    yield beside_chi2(work, X, rng.integers(0, 20, 200_000), 3)


def zipf_counts(rows, width, length):
    """Documents whose word frequencies follow Zipf's law, so that nearly every table is thin."""
    rng = np.random.default_rng(0)
    ranks = (width ** rng.random(rows * length)).astype(np.int32) - 1
    columns = rng.permutation(width).astype(np.int32)[ranks]
    edges = np.arange(0, len(ranks) + 1, length, dtype=np.int32)
    counts = sparse.csr_array((np.ones(len(ranks)), columns, edges), shape=(rows, width))
    counts.sum_duplicates()
    return counts


def words():
    counts = zipf_counts(50_000, 200_000, 100)
    y, presence = np.random.default_rng(1).integers(0, 20, 50_000), counts.sign()
    reference = sf.screen(presence, y)
    check_g(reference, presence[:, :20].toarray(), y)
    rare = presence.sum(axis=0) < 20  # these have two levels however they are weighted
    forms = {
        "presence": presence,
        "counts": counts,
        "TF-IDF": TfidfTransformer().fit_transform(counts),
    }
    for form, X in forms.items():
        ours, result = timed(lambda X=X: sf.screen(X, y))
        theirs, _ = timed(lambda X=X: chi2(X, y))
        same = rare & (result.n_levels == 2)
        assert same.sum() > 100_000
        assert_allclose(result.statistic[same], reference.statistic[same])
        work = f"words: 50,000 x 200,000, 20 classes, {form}"
        yield Comparison(work, "scikit-learn `chi2`", ours, theirs, 2)


def small():
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 2, (320, 2000)), rng.integers(0, 2, 320)
    for dtype in ("int8", "int64", "float64"):
        yield beside_chi2(f"small: 320 x 2,000 binary, {dtype}", X.astype(dtype), y, 2)


def floats():
    rng = np.random.default_rng(0)
    return rng.standard_normal((2000, 50_000), np.float32), rng.integers(0, 2, 2000)


def binned():
    X, y = floats()
    X[:, 3] += y
    ours, result = timed(lambda: sf.screen(X, y))
    theirs, peer = timed_once(lambda: mutual_info_classif(X[:, :500], y, random_state=0))
    check_g(result, np.column_stack([pd.qcut(x, 4, labels=False) for x in X.T[:20]]), y)
    assert result.ranking[0] == peer.argmax() == 3
    peer_name = "`mutual_info_classif`, scaled from 500 columns"
    yield Comparison("binned: 2,000 x 50,000 float32", peer_name, ours, theirs * 100, 200)


def kolmogorov():
    X, y = floats()
    ours, result = timed(lambda: sf.screen(X, y, method="kolmogorov"))
    groups = X[y == 0, :5000], X[y == 1, :5000]
    theirs, peer = timed_once(lambda: stats.ks_2samp(*groups, method="asymp"))
    assert_allclose(result.score[:5000], peer.statistic, atol=1e-6)
    peer_name = "SciPy `ks_2samp`, scaled from 5,000 columns"
    yield Comparison("kolmogorov: the same", peer_name, ours, theirs * 10, 8)


def correlation():
    X, y = floats()[0], np.random.default_rng(1).normal(size=2000)
    ours, result = timed(lambda: sf.screen(X, y, method="correlation"))
    theirs, peer = timed(lambda: r_regression(X, y))
    assert_allclose(result.score, abs(peer), atol=1e-5)
    yield Comparison("correlation: the same", "scikit-learn `r_regression`", ours, theirs, 2)


def permutations():
    X, y = simulate_genotypes(), np.random.default_rng(1).integers(0, 2, 5000)
    ours, result = timed(lambda: sf.screen(X, y, permutations=1000))
    theirs, tables = plink_model(X, y, timed_once, "gen", "mperm=1000")
    assert np.mean(abs(result.perm_pvalue - tables[".mperm"].EMP1)) < 0.02  # Monte Carlo error
    peer_name = "PLINK 1.9 `--model gen mperm=1000`"
    yield Comparison("permutations: dense, 1,000 of them", peer_name, ours, theirs, 5)


CASES = {
    "dense": dense,
    "sparse": sparse_ones,
    "words": words,
    "small": small,
    "binned": binned,
    "kolmogorov": kolmogorov,
    "correlation": correlation,
    "permutations": permutations,
}
