"""What docs/migrating.md says of PLINK, checked by running it."""

import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import screenfit as sf

ROWS, SNPS, PRINTED = 600, 60, 6e-4
COVARIATE = "--pheno-name y --covar traits.txt --covar-name age"


@pytest.fixture(scope="module")
def plink_study(tmp_path_factory):
    """The first SNP has ten carriers."""
    bed_reader = pytest.importorskip("bed_reader")
    if not (shutil.which("plink1.9") and shutil.which("plink2")):
        pytest.skip("needs plink1.9 and plink2")
    folder, rng = tmp_path_factory.mktemp("plink"), np.random.default_rng(0)
    X = rng.binomial(2, rng.uniform(0.2, 0.8, SNPS), (ROWS, SNPS)).astype(float)
    age = rng.normal(50, 10, ROWS)
    y = 0.4 * X[:, 7] + 0.02 * age + rng.normal(size=ROWS)
    case = (y > np.median(y)).astype(int)
    X[rng.random(X.shape) < 0.01] = np.nan
    X[:, 0] = 0
    X[np.argsort(y)[[0, 1, 2, *range(-7, 0)]], 0] = 1
    ids = [f"id{row}" for row in range(ROWS)]
    snps = {"chromosome": ["1"] * SNPS, "allele_1": ["A"] * SNPS, "allele_2": ["C"] * SNPS}
    people = {"fid": ids, "iid": ids, "sex": [2] * ROWS}
    bed_reader.to_bed(folder / "study.bed", X, properties=snps | people)
    traits = pd.DataFrame({"FID": ids, "IID": ids, "y": y, "case": case + 1, "age": age})
    traits.to_csv(folder / "traits.txt", sep=" ", index=False)

    def run(command, output):
        common = "--bfile study --pheno traits.txt --threads 1 --memory 700 --seed 1 --out out"
        subprocess.run(f"{command} {common}".split(), cwd=folder, check=True, capture_output=True)
        return pd.read_csv(folder / f"out.{output}", sep=r"\s+")

    bed = bed_reader.open_bed(folder / "study.bed")
    return SimpleNamespace(run=run, bed=bed, y=y, case=case, age=age)


def test_linear_models(plink_study):
    run, bed = plink_study.run, plink_study.bed
    ours = sf.scan(bed, plink_study.y, covariates=plink_study.age)
    theirs = run(f"plink2 {COVARIATE} --glm hide-covar omit-ref", "y.glm.linear")
    assert_allclose([ours.coef, ours.stderr, ours.pvalue], theirs[["BETA", "SE", "P"]].T, 1e-5)
    theirs = run(f"plink1.9 {COVARIATE} --linear hide-covar", "assoc.linear")
    assert_allclose(ours.pvalue, theirs["P"], PRINTED)
    assert set(theirs["A1"]) == {"A", "C"}
    assert_allclose(ours.coef * np.where(theirs["A1"] == "A", 1, -1), theirs["BETA"], PRINTED)


def test_adjustments(plink_study):
    ours = sf.scan(plink_study.bed, plink_study.y)
    theirs = plink_study.run("plink1.9 --pheno-name y --assoc --adjust", "qassoc.adjusted")
    theirs = theirs.set_index("SNP").loc[ours.names]
    found = [ours.pvalue, *map(ours.adjusted, ["bonferroni", "holm", "bh"])]
    assert_allclose(found, theirs[["UNADJ", "BONF", "HOLM", "FDR_BH"]].T, PRINTED)


def test_genotype_and_trend_tests(plink_study):
    run, bed, case = plink_study.run, plink_study.bed, plink_study.case
    theirs = run("plink1.9 --pheno-name case --model --cell 0", "model").set_index("TEST")
    ours = sf.screen(bed, case, method="chi2", calibrate=False)
    assert_allclose([ours.statistic, ours.pvalue], theirs.loc["GENO", ["CHISQ", "P"]].T, PRINTED)
    ours = sf.scan(bed, case, cov="classical")
    assert_allclose(ours.n_obs * ours.correlation**2, theirs.loc["TREND", "CHISQ"], PRINTED, 1e-12)
    by_default = run("plink1.9 --pheno-name case --model", "model").set_index("TEST")
    assert np.isnan(by_default.loc["GENO", "P"].iloc[0])


def test_permutations(plink_study):
    command = "plink1.9 --pheno-name case --model gen mperm=5000 --cell 0"
    theirs = plink_study.run(command, "model.gen.mperm")
    ours = sf.screen(plink_study.bed, plink_study.case, method="chi2", permutations=5000)
    assert_allclose(ours.perm_pvalue[1:], theirs["EMP1"][1:], atol=0.04)
    assert_allclose(ours.adjusted("maxT"), theirs["EMP2"], atol=0.04)
    # Ten carriers divide 7 to 3 with probability 0.23, and more unevenly with probability 0.11.
    assert_allclose([ours.perm_pvalue[0], theirs["EMP1"][0]], [0.34, 0.11 + 0.23 / 2], atol=0.025)
