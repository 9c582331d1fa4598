"""The ways in which cells can be laid out in memory. Each layout is one subclass of `Block`."""

from ..._backend import Device
from ..source import Part
from .block import Block
from .dense import DenseBlock
from .packed import PackedBlock
from .sparse import SparseBlock


def block_of(part: Part, device: Device, first_row: int = 0) -> Block:
    """All of a part that is in memory, as one block that will be worked on by `device`."""
    layout = PackedBlock if part.is_packed else SparseBlock if part.is_sparse else DenseBlock
    return layout(part, slice(0, part.width), device, first_row)
