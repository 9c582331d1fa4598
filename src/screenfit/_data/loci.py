"""Where each SNP of a .bed file lies, and which of its alleles is counted."""

from typing import Any, NamedTuple

import numpy as np


class Loci(NamedTuple):
    """An entry for each column of X. A field is None if `open_bed` was told to skip it."""

    chromosome: np.ndarray | None = None
    bp_position: np.ndarray | None = None
    counted_allele: np.ndarray | None = None
    other_allele: np.ndarray | None = None

    @classmethod
    def of_bed(cls, bed: Any) -> "Loci":
        alleles = bed.allele_1, bed.allele_2
        return cls(bed.chromosome, bed.bp_position, *(alleles if bed.count_A1 else alleles[::-1]))

    def take(self, features: np.ndarray) -> "Loci":
        return Loci(*(None if field is None else field[features] for field in self))

    def columns(self) -> dict[str, np.ndarray]:
        """The fields that are known, as the columns of a frame."""
        return {name: field for name, field in self._asdict().items() if field is not None}


NO_LOCI = Loci()
