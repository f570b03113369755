"""Kernels that compute each column of their result from the same column of some operands."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from meshloom.core.bounds import Axis
from meshloom.core.sizes import Expr, Size, leaves, symbol
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import Buffer, Index, Load, Term, walk

_COUNT = symbol("column_count_")


@dataclass(frozen=True)
class Columnwise:
    """A `kernel` for any number of columns, which are the last dimension of its result.

    `dims` has, for each input, the dimension that held its columns, if any did. In the kernel
    that dimension comes first, except in the first input.
    """

    kernel: Kernel
    dims: tuple[int | None, ...]

    @property
    def form(self) -> Kernel:
        """It is the same for kernels that differ only in their columns and their layouts."""
        return self.kernel.anonymous

    def of_width(self, columns: Size) -> Kernel:
        return self.kernel.substituted({_COUNT: columns})


def to_front(rank: int, dim: int) -> tuple[int, ...]:
    return (dim, *(other for other in range(rank) if other != dim))


def _column_dim(access: Load, column: Axis) -> int | None:
    """Raises `LookupError` unless the column is unused, or alone spans one dimension."""
    dims = [
        dim
        for dim, at in enumerate(access.index)
        if column.var in (at.leaves if isinstance(at, Term) else leaves(at))
    ]
    if not dims:
        return None
    if dims[1:] or (access.index[dims[0]], access.buffer.shape[dims[0]]) != column:
        raise LookupError
    return dims[0]


def _column_dims(kernel: Kernel) -> dict[Buffer, int | None]:
    dims: dict[Buffer, int | None] = {}
    for block in kernel.blocks:
        if not (block.defines_buffer and block.buffer.shape):
            raise LookupError
        if not isinstance(at := block.target.index[-1], Expr):
            raise LookupError
        column = Axis(at, block.buffer.shape[-1])
        is_counted = any(isinstance(t, Index) and at in t.leaves for t in walk(block.value))
        if is_counted or column.extent != kernel.outputs[0].shape[-1]:
            raise LookupError
        for access in (*block.reads, block.target):
            if dims.setdefault(access.buffer, dim := _column_dim(access, column)) != dim:
                raise LookupError
    return dims


@lru_cache(maxsize=1 << 12)
def columnwise(kernel: Kernel) -> Columnwise | None:
    if not kernel.is_flat or len(kernel.outputs) != 1 or kernel.is_in_place:
        return None
    try:
        dims = _column_dims(kernel)
    except LookupError:
        return None
    new, orders = {buffer: buffer for buffer in kernel.buffers}, {}
    for buffer, dim in dims.items():
        if dim is not None:
            rank, shape = len(buffer.shape), [*buffer.shape[:dim], _COUNT, *buffer.shape[dim + 1 :]]
            orders[buffer] = to_front(rank, dim if buffer in kernel.inputs[1:] else 0)
            new[buffer] = replace(buffer, shape=tuple(shape[n] for n in orders[buffer]))

    def access(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer in orders:
            return new[term.buffer][tuple(term.index[n] for n in orders[term.buffer])]
        return term

    def widened(block: Block) -> Block:
        column = block.target.index[-1]
        spatial = tuple(Axis(a.var, _COUNT) if a.var == column else a for a in block.spatial)
        return replace(block.map_terms(access), spatial=spatial)

    inputs, outputs, scratch = (
        tuple(new[b] for b in group) for group in (kernel.inputs, kernel.outputs, kernel.scratch)
    )
    general = Kernel(inputs, outputs, tuple(map(widened, kernel.blocks)), scratch)
    return Columnwise(general, tuple(map(dims.get, kernel.inputs)))
