"""`scan` beside PLINK 2's --glm, scikit-learn and NumPy by hand."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.special

import screenfit as sf

from .genotypes import simulate_genotypes, write_plink
from .harness import Comparison, run_program, timed, timed_once
from .workflows import word_counts

ROWS, SNPS, COVARIATES, MISSING = 5_000, 100_000, 10, -127


def study(snps, missing_share=0.0):
    rng = np.random.default_rng(1)
    X = simulate_genotypes(ROWS, snps)
    covariates = rng.normal(size=(ROWS, COVARIATES)).round(6)
    y = (0.2 * X[:, 0] + 0.3 * covariates[:, 0] + rng.normal(size=ROWS)).round(6)
    X.ravel()[rng.integers(0, X.size, int(missing_share * X.size))] = MISSING
    return X, y, covariates


def plink_glm(X, y, covariates, timer):
    """The time of the whole process, and its slopes and errors for the allele that X counts."""
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder) / "study"
        write_plink(prefix, X, y + 1 if y.dtype == bool else y)
        ids = [f"s{row}" for row in range(len(y))]
        table = pd.DataFrame(covariates, index=[ids, ids]).add_prefix("c")
        table.to_csv(f"{prefix}.covar", sep="\t", index_label=["FID", "IID"])
        arguments = ["--bfile", prefix, "--covar", f"{prefix}.covar", "--out", prefix]
        seconds, _ = timer(lambda: run_program("plink2", *arguments, "--glm", "hide-covar"))
        found = pd.read_csv(next(Path(folder).glob("*.glm.*")), sep="\t")
    coef, stderr = (np.log(found["OR"]), "LOG(OR)_SE") if "OR" in found else (found["BETA"], "SE")
    return seconds, np.where(found["A1"] == "A", coef, -coef), found[stderr].to_numpy()


def _beside_plink(work, missing_share, plink_snps, timer, target):
    X, y, covariates = study(SNPS, missing_share)
    peer_seconds, coef, stderr = plink_glm(X[:, :plink_snps], y, covariates, timer)
    peer = "PLINK 2 `--glm`" + (f", scaled from {plink_snps:,} SNPs" if plink_snps < SNPS else "")
    for order in "CF":
        data = np.asarray(X, order=order)
        seconds, result = timed(
            lambda data=data: sf.scan(data, y, covariates=covariates, missing_value=MISSING)
        )
        np.testing.assert_allclose(result.tvalue[:plink_snps], coef / stderr, rtol=1e-4, atol=1e-5)
        scaled = peer_seconds * SNPS / plink_snps
        yield Comparison(f"{work}, {order} order", peer, seconds, scaled, target)


def scan():
    yield from _beside_plink("scan", 0, SNPS, timed, target=3)


def scan_missing():
    yield from _beside_plink("scan, 1% missing", 0.01, SNPS // 5, timed_once, target=20)


def scan_logistic():
    (X, y, covariates), some = study(SNPS), SNPS // 10
    peer_seconds, coef, stderr = plink_glm(X[:, :some], y > 1, covariates, timed_once)
    seconds, result = timed(lambda: sf.scan(X, y > 1, covariates=covariates))
    assert np.max(np.abs(result.coef[:some] - coef) / stderr) < 0.25
    peer = f"PLINK 2 `--glm`, scaled from {some:,} SNPs"
    yield Comparison("logistic scan", peer, seconds, peer_seconds * SNPS / some, 20)


def scan_skewed():
    rng = np.random.default_rng(1)
    for rows, snps, responses, allowed in [(ROWS, SNPS, 1, 2), (ROWS, 5_000, 1_000, 4)]:
        X, Z = simulate_genotypes(rows, snps), rng.normal(size=(rows, COVARIATES))
        call = partial(sf.scan, X, rng.exponential(size=(rows, responses)), covariates=Z)
        (seconds, result), (plain, expected) = timed(call), timed(partial(call, cov="classical"))
        assert np.isclose(result.coef, expected.coef).mean() > 0.9  # a few get a spline by chance
        work = f"scan of {responses:,} skewed y: {rows:,} x {snps:,}"
        yield Comparison(work, '`cov="classical"`', seconds, plain, 1 / allowed)


def by_hand(X, Y, covariates):
    """Classical p-values (p, m) from one product, with no checks and no missing values."""
    basis = np.linalg.qr(np.c_[np.ones(len(Y)), covariates])[0]
    rank, df = basis.shape[1], len(Y) - basis.shape[1] - 1
    X, Y = X.astype(float, copy=False), Y - basis @ (basis.T @ Y)
    products = X.T @ np.c_[basis, Y]
    sparse = scipy.sparse.issparse(X)
    squares = np.ravel(X.multiply(X).sum(axis=0)) if sparse else np.einsum("ij,ij->j", X, X)
    squares -= np.sum(products[:, :rank] ** 2, axis=1)
    with np.errstate(all="ignore"):
        explained = products[:, rank:] ** 2 / squares[:, None]
        tvalue = np.sqrt(df * explained / (np.sum(Y * Y, axis=0) - explained))
    return 2 * scipy.special.stdtr(df, -tvalue)


def _beside_f_regression(work, X):
    from sklearn.feature_selection import f_regression

    y = np.random.default_rng(1).normal(size=X.shape[0])
    peer_seconds, (_, expected) = timed(lambda: f_regression(X, y, force_finite=False), 0.4)
    seconds, result = timed(lambda: sf.scan(X, y), 0.4)
    assert np.isclose(result.pvalue, expected, rtol=1e-3, equal_nan=True).mean() > 0.9
    return Comparison(f"scan: {work}", "scikit-learn `f_regression`", seconds, peer_seconds, 1)


def _beside_numpy(work, X, responses, terms):
    rng = np.random.default_rng(1)
    Y, Z = rng.normal(size=(X.shape[0], responses)), rng.normal(size=(X.shape[0], terms))
    peer_seconds, expected = timed(lambda: by_hand(X, Y, Z), 0.3)
    seconds, result = timed(lambda: sf.scan(X, Y, covariates=Z), 0.3)
    # One normal response in a few dozen looks skewed or curved by chance, and gets its own null.
    assert np.isclose(result.pvalue, expected, rtol=1e-6).mean() > 0.9
    return Comparison(f"scan: {work}", "NumPy by hand", seconds, peer_seconds, 1)


def scan_shapes():
    rng = np.random.default_rng(0)
    for rows, width in [(100, 10), (320, 2_000), (50, 200_000), (2_000, 10_000), (1_000_000, 20)]:
        X = rng.normal(size=(rows, width))
        yield _beside_f_regression(f"{rows:,} x {width:,} float64", X)


def scan_covariates():
    for rows, width, responses, terms in [
        (1_000_000, 20, 1, 10),
        (2_000, 10_000, 1, 200),
        (1_000, 1_000, 1_000, 5),
        (1_000, 10, 10_000, 5),
    ]:
        work = f"{rows:,} x {width:,} int8, {terms} covariates"
        work += f", {responses:,} responses" * (responses > 1)
        yield _beside_numpy(work, simulate_genotypes(rows, width), responses, terms)


def scan_sparse():
    X, work = word_counts(200_000, 200_000), "200,000 x 200,000 word counts"
    with np.errstate(all="ignore"):
        yield _beside_f_regression(f"{work}, CSR", X)
        yield _beside_f_regression(f"{work}, CSC", X.tocsc())
    yield _beside_numpy(f"{work}, 10 covariates", X, 1, 10)
    rng = np.random.default_rng(1)
    y, Z = rng.random(X.shape[0]) < 0.1, rng.normal(size=(X.shape[0], 10))
    seconds, result = timed(lambda: sf.scan(X, y, covariates=Z), 0.5)
    some = np.arange(0, X.shape[1], 1_000)
    dense = X[:, some].astype(np.int8).toarray()
    peer_seconds, expected = timed(lambda: sf.scan(dense, y, covariates=Z), 0.5)
    np.testing.assert_allclose(result.stderr[some], expected.stderr, rtol=1e-9)
    peer = f"its own dense scan, scaled from {len(some)} words"
    yield Comparison("the same, two-valued y", peer, seconds, 1_000 * peer_seconds)


CASES = {
    "scan": scan,
    "scan_missing": scan_missing,
    "scan_logistic": scan_logistic,
    "scan_skewed": scan_skewed,
    "scan_shapes": scan_shapes,
    "scan_covariates": scan_covariates,
    "scan_sparse": scan_sparse,
}
