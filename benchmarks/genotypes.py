"""Simulated genotypes, in memory and as PLINK files."""

import numpy as np


def simulate_genotypes(rows=5_000, snps=100_000, seed=0):
    """int8 allele counts in C order, with frequencies from 0.05 to 0.5."""
    rng = np.random.default_rng(seed)
    threshold = (rng.uniform(0.05, 0.5, snps) * 256).astype(np.uint8)
    X = np.empty((rows, snps), np.int8)
    for row in X:
        draws = np.frombuffer(rng.bytes(2 * snps), np.uint8).reshape(2, snps) < threshold
        np.add(draws[0], draws[1], out=row, dtype=np.int8)
    return X


def write_plink(prefix, X, phenotype):
    """Write prefix.bed, .bim and .fam. In X, -127 is a missing call."""
    from bed_reader import to_bed

    rows, snps = X.shape
    ids = [f"s{row}" for row in range(rows)]
    properties = {
        "fid": ids,
        "iid": ids,
        "pheno": [str(value) for value in phenotype],
        "chromosome": ["1"] * snps,
        "bp_position": np.arange(1, snps + 1),
        "allele_1": ["A"] * snps,
        "allele_2": ["C"] * snps,
    }
    to_bed(f"{prefix}.bed", np.asfortranarray(X), properties=properties)


def write_long_plink(prefix, X, repeats):
    """Write the SNPs of X `repeats` times over, on 22 chromosomes, without holding them all."""
    write_plink(prefix, X, np.zeros(len(X), int))
    with open(f"{prefix}.bed", "r+b") as file:
        calls = file.read()[3:]
        for _ in range(repeats - 1):
            file.write(calls)
    snps = X.shape[1] * repeats
    with open(f"{prefix}.bim", "w") as file:
        for at in range(snps):
            file.write(f"{1 + 22 * at // snps}\trs{at}\t0\t{1 + 300 * at}\tA\tC\n")
