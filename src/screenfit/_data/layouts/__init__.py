"""The layouts that cells can have in memory. `Block` is dense, and the others subclass it."""

from ..._backend import Device
from ..source import Part
from .block import Block
from .dense import DenseCodes, DenseSortable
from .packed import PackedBlock
from .sparse import SparseBlock, SparseCodes, SparseSortable

Codes = DenseCodes | SparseCodes
Sortable = DenseSortable | SparseSortable


def block_of(part: Part, device: Device, first_row: int = 0) -> Block:
    """All of a part that is in memory, as one block that will be worked on by `device`."""
    layout = PackedBlock if part.is_packed else SparseBlock if part.is_sparse else Block
    return layout(part, slice(0, part.width), device, first_row)
