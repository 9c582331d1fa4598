"""PLINK's .bed files, as bed-reader's `open_bed` gives them."""

from pathlib import Path
from typing import Any

import numpy as np

from .legend import Legend
from .stores import Key, Store

MISSING_CALL = -127  # bed-reader's mark in int8
BED_BY_SNPS = b"\x6c\x1b\x01"  # how a .bed file starts if it holds one SNP after another


class BedStore(Store):
    """bed-reader's `open_bed`. A local file that holds one SNP after another is also mapped.

    A pass over the columns then takes its blocks from `packed`, and needs no sections.
    """

    picks_columns = True

    def __init__(self, source: Any) -> None:
        super().__init__(source, np.int8, (max(source.shape[0], 1), 1))
        first = 2 if source.count_A1 else 0
        self.values = np.array([first, MISSING_CALL, 1, 2 - first], np.int8)  # of each 2-bit code
        if isinstance(source.location, Path) and all(self.shape):
            (rows, snps), file = self.shape, np.asarray(np.memmap(source.location, np.uint8, "r"))
            if file[:3].tobytes() == BED_BY_SNPS:
                if len(file) != (needed := 3 + snps * -(-rows // 4)):
                    raise ValueError(
                        f"{source.location} has {len(file):,} bytes, but {rows:,} samples and "
                        f"{snps:,} SNPs take {needed:,}. Check that the file is complete, and "
                        "that its .fam and .bim files belong to it."
                    )
                self.packed = file[3:].reshape(snps, -1)

    def _slice(self, rows: slice, columns: Key) -> Any:
        # bed-reader would start a thread for each core, whatever `n_jobs` is.
        return self.source.read((rows, columns), dtype="int8", num_threads=1)


def bed_legend(bed: Any) -> Legend:
    """The .bim file's columns, less those that `open_bed` was told to skip.

    They are read at once, since the file may be gone by the time a result is shown.
    """
    alleles = (bed.allele_1, bed.allele_2) if bed.count_A1 else (bed.allele_2, bed.allele_1)
    loci = {"chromosome": bed.chromosome, "bp_position": bed.bp_position}
    loci |= {"counted_allele": alleles[0], "other_allele": alleles[1]}
    names = None if bed.sid is None else bed.sid.astype(object)
    return Legend(bed.shape[1], names, {key: one for key, one in loci.items() if one is not None})
