"""`screen_pairs` on the CPU."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import screenfit as sf

from .genotypes import simulate_genotypes, write_plink
from .harness import Comparison, run_program, timed


def plink_boost(X, y):
    """The time of PLINK's BOOST test, and its pairs with p under 1e-5."""
    with tempfile.TemporaryDirectory() as folder:
        prefix = Path(folder, "data")
        write_plink(prefix, X, y + 1)
        command = ["plink1.9", "--bfile", prefix, "--allow-no-sex", "--out", prefix]
        # PLINK counts the machine's cores, which may be more than this process is allowed.
        command += ["--threads", len(os.sched_getaffinity(0)), "--epi1", 1e-5]
        seconds, _ = timed(lambda: run_program(*command, "--fast-epistasis", "boost"))
        pairs = pd.read_csv(f"{prefix}.epi.cc", sep=r"\s+")
    index = [pairs[name].str.removeprefix("sid").astype(int) - 1 for name in ("SNP1", "SNP2")]
    return seconds, pairs.set_index(index)


def pairs():
    X, rng = simulate_genotypes(5_000, 5_000), np.random.default_rng(1)
    y = (rng.random(5_000) < 0.35 + 0.3 * ((X[:, 7] > 0) != (X[:, 42] > 0))).astype(int)
    with_missing = np.where(rng.random(X.shape, np.float32) < 0.01, np.int8(-127), X)
    for work, cells in [("", X), (", 1% missing", with_missing)]:
        plink, theirs = plink_boost(cells, y)
        ours, hits = timed(lambda cells=cells: sf.screen_pairs(cells, y, missing_value=-127))
        assert (hits.first[0], hits.second[0]) == (7, 42) == theirs.STAT.idxmax()
        found = pd.Series(hits.statistic, [hits.first, hits.second])[hits.df == 4][:30]
        assert_allclose(found, theirs.STAT[found.index], 1e-3)
        work = f"pairs: 5,000 x 5,000 int8{work}"
        yield Comparison(work, "PLINK 1.9 `--fast-epistasis boost`", ours, plink, 4)


CASES = {"pairs": pairs}
