"""`scan` beside PLINK 2's --glm."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import screenfit as sf

from .genotypes import simulate_genotypes, write_plink
from .harness import Comparison, run_program, timed, timed_once

ROWS, SNPS, COVARIATES, MISSING = 5_000, 100_000, 10, -127


def study(snps, missing_share=0.0):
    rng = np.random.default_rng(1)
    X = simulate_genotypes(ROWS, snps)
    covariates = rng.normal(size=(ROWS, COVARIATES)).round(6)
    y = (0.2 * X[:, 0] + 0.3 * covariates[:, 0] + rng.normal(size=ROWS)).round(6)
    X.ravel()[rng.integers(0, X.size, int(missing_share * X.size))] = MISSING
    return X, y, covariates


def plink_glm(X, y, covariates, timer):
    """The time of the whole process, and its t values for the allele that X counts."""
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder) / "study"
        write_plink(prefix, X, y)
        ids = [f"s{row}" for row in range(len(y))]
        table = pd.DataFrame(covariates, index=[ids, ids]).add_prefix("c")
        table.to_csv(f"{prefix}.covar", sep="\t", index_label=["FID", "IID"])
        arguments = ["--bfile", prefix, "--covar", f"{prefix}.covar", "--out", prefix]
        seconds, _ = timer(lambda: run_program("plink2", *arguments, "--glm", "hide-covar"))
        found = pd.read_csv(f"{prefix}.PHENO1.glm.linear", sep="\t")
    return seconds, np.where(found["A1"] == "A", 1, -1) * found["T_STAT"]


def _beside_plink(work, missing_share, plink_snps, timer, target):
    X, y, covariates = study(SNPS, missing_share)
    peer_seconds, expected = plink_glm(X[:, :plink_snps], y, covariates, timer)
    peer = "PLINK 2 `--glm`" + (f", scaled from {plink_snps:,} SNPs" if plink_snps < SNPS else "")
    for order in "CF":
        data = np.asarray(X, order=order)
        seconds, result = timed(
            lambda data=data: sf.scan(data, y, covariates=covariates, missing_value=MISSING)
        )
        np.testing.assert_allclose(result.tvalue[:plink_snps], expected, rtol=1e-4, atol=1e-5)
        scaled = peer_seconds * SNPS / plink_snps
        yield Comparison(f"{work}, {order} order", peer, seconds, scaled, target)


def scan():
    yield from _beside_plink("scan", 0, SNPS, timed, target=3)


def scan_missing():
    yield from _beside_plink("scan, 1% missing", 0.01, SNPS // 5, timed_once, target=15)


CASES = {"scan": scan, "scan_missing": scan_missing}
