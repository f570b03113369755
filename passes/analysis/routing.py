"""Routed kernels: each row of the result looks up its own weights, as in a mixture of experts."""

from functools import lru_cache
from typing import NamedTuple

from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import Buffer, Term
from meshloom.passes.analysis.structure import used_by


class Routing(NamedTuple):
    """`block` reduces. Every read of each of the `tables` has `choice` for that dimension."""

    block: Block
    choice: Term
    tables: dict[Buffer, int]


@lru_cache(maxsize=1 << 12)
def routing_of(kernel: Kernel) -> Routing | None:
    """If the kernel is one reduction, and then pointwise work on its result."""
    if not (kernel.is_flat and kernel.blocks and len(kernel.outputs) == 1) or kernel.is_in_place:
        return None
    first, *rest = kernel.blocks
    own = first.spatial, first.target.index
    if not first.reduce or any(b.reduce or (b.spatial, b.target.index) != own for b in rest):
        return None
    reads = [access for block in kernel.blocks for access in block.reads]
    if not all(block.defines_buffer for block in kernel.blocks) or any(
        access.buffer not in kernel.inputs and access.index != first.target.index
        for access in reads
    ):
        return None
    looked_up = (entry for access in first.reads for entry in access.operands)
    choices = {entry for entry in looked_up if not used_by(entry, first.reduce)}
    if len(choices) != 1:
        return None
    choice = choices.pop()
    tables = {a.buffer: a.index.index(choice) for a in reads if choice in a.operands}
    is_steady = all(a.index[tables[a.buffer]] is choice for a in reads if a.buffer in tables)
    lengths = {table.shape[dim] for table, dim in tables.items()}
    return Routing(first, choice, tables) if is_steady and len(lengths) == 1 else None
