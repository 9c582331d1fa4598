"""Whole processes on a .bed file of 20,000 x 500,000, from the file to a file of results.

The file is written to the temporary folder, which needs 3 GB free, and stays in the page cache.
PLINK writes its results as text, and we write one array.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from .genotypes import simulate_genotypes, write_long_plink
from .harness import Comparison, run_program, timed, timed_once

ROWS, DISTINCT, REPEATS, COVARIATES = 20_000, 5_000, 100, 10

SCRIPT = """
import sys, numpy as np, bed_reader, screenfit as sf
prefix = sys.argv[1]
bed = bed_reader.open_bed(prefix + ".bed", properties=dict.fromkeys(sys.argv[2:]))
case, normal, skewed, *Z = np.loadtxt(prefix + ".txt", skiprows=1, usecols=range(2, 15)).T
np.save(prefix + ".npy", sf.{call})
"""
BIM = ("chromosome", "sid", "cm_position", "bp_position", "allele_1", "allele_2")


def write_traits(prefix):
    rng, ids = np.random.default_rng(0), [f"s{row}" for row in range(ROWS)]
    traits = {"FID": ids, "IID": ids, "case": rng.integers(1, 3, ROWS)}
    traits |= {"normal": rng.normal(size=ROWS), "skewed": rng.gamma(4, size=ROWS)}
    traits |= {f"z{at}": rng.normal(size=ROWS) for at in range(COVARIATES)}
    pd.DataFrame(traits).to_csv(f"{prefix}.txt", sep="\t", index=False)


def bed():
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "study")
        write_long_plink(prefix, simulate_genotypes(ROWS, DISTINCT), REPEATS)
        write_traits(prefix)
        files = ["--bfile", prefix, "--out", prefix, "--pheno", f"{prefix}.txt", "--pheno-name"]

        def ours(call, skipped=()):
            command = [sys.executable, "-c", SCRIPT.format(call=call), prefix, *skipped]
            return timed(lambda: run_program(*command), 6)[0], np.load(f"{prefix}.npy")

        model = ["plink1.9", *files, "case", "--model", "--cell", 0, "--allow-no-sex"]
        plink, _ = timed(lambda: run_program(*model), 6)
        theirs = pd.read_csv(f"{prefix}.model", sep=r"\s+").query("TEST == 'GENO'").CHISQ
        for label, skipped in {"screen": (), "screen, without the .bim's columns": BIM}.items():
            seconds, found = ours("screen(bed, case, method='chi2').statistic", skipped)
            assert_allclose(found, theirs, 1e-3)
            yield Comparison(f".bed process: {label}", "PLINK 1.9 `--model`", seconds, plink, 2)

        covariates = ["--covar", f"{prefix}.txt", "--covar-name", f"z0-z{COVARIATES - 1}"]
        for y in ("normal", "skewed"):
            glm = ["plink2", *files, y, *covariates, "--glm", "hide-covar"]
            plink, _ = timed_once(lambda glm=glm: run_program(*glm))
            theirs = pd.read_csv(f"{prefix}.{y}.glm.linear", sep="\t").T_STAT
            seconds, found = ours(f"scan(bed, {y}, covariates=np.transpose(Z)).tvalue")
            assert_allclose(abs(found), abs(theirs), 1e-4, 1e-5)
            yield Comparison(f".bed process: scan, {y} y", "PLINK 2 `--glm`", seconds, plink, 2)


CASES = {"bed": bed}
