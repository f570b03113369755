"""Proving that a kernel computes a batch's rows independently, and running it on some of them.

A dimension *follows* a batch of `n` rows if it has `n * u` elements, and row `r` is `u` of them
from `r * u`. The proof: a point in row `r` of its block touches only row `r` of such buffers.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count

from meshloom.core.bounds import Axis, Ranges, is_within, simplify
from meshloom.core.naming import Namer
from meshloom.core.sizes import Expr, Size, has_variables, leaves, substitute, var
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.tir.kernel import Block, Kernel, map_blocks, statements
from meshloom.dialects.tir.terms import Buffer, Load, Term, substitute_term


@dataclass(frozen=True)
class RowRange:
    """`count` of the `batch` rows, from `first`."""

    batch: Size
    first: Size
    count: Size

    def span(self, length: Size) -> tuple[Size, Size]:
        """Where they start in a dimension of this length, and how much of it they take."""
        unit = length // self.batch
        return self.first * unit, self.count * unit


@dataclass(frozen=True, eq=False)
class BatchDims:
    """What follows the batch: an axis of some blocks, by number, and a dimension of buffers."""

    kernel: Kernel
    axes: dict[int, Axis]
    dims: dict[Buffer, int]


def _follows(access: Load, dim: int, axis: Axis, ranges: Ranges, batch: Size) -> bool:
    entry, length = access.index[dim], access.buffer.shape[dim]
    if isinstance(entry, Term) or axis.var not in leaves(entry):
        return False
    step, unit = axis.extent // batch, length // batch
    if (step * batch, unit * batch) != (axis.extent, length) or has_variables(axis.extent):
        return False
    if axis.var in leaves(*(other.extent for other in ranges)):
        return False
    row = var(Namer(other.var.leaf.name for other in ranges)("row"))
    inner = (Axis(row, batch), *(Axis(a.var, step) if a == axis else a for a in ranges))
    within = row * step + (0 if step == 1 else axis.var)
    offset = simplify(substitute(entry, {axis.var: within}) - row * unit, inner)
    return is_within(offset, unit, inner)


@lru_cache(maxsize=1 << 12)
def divide(kernel: Kernel, given: tuple[tuple[int, int], ...], batch: Size) -> BatchDims | None:
    """The division in which these dimensions of these inputs, and all outputs, follow the batch."""
    blocks = [(s, r + s.axes) for s, r in statements(kernel.body) if isinstance(s, Block)]
    axes, dims = dict[int, Axis](), {kernel.inputs[position]: dim for position, dim in given}

    def tied(block: Block) -> list[Load]:
        return [access for access in (*block.reads, block.target) if access.buffer in dims]

    def fits(block: Block, axis: Axis, ranges: Ranges) -> bool:
        return all(_follows(a, dims[a.buffer], axis, ranges, batch) for a in tied(block))

    while pending := [n for n, (block, _) in enumerate(blocks) if n not in axes and tied(block)]:
        block, ranges = blocks[pending[0]]
        found = (
            (axis, dim)
            for axis in block.spatial
            for dim in range(len(block.buffer.shape))
            if fits(block, axis, ranges) and _follows(block.target, dim, axis, ranges, batch)
        )
        if (choice := next(found, None)) is None:
            return None
        axes[pending[0]] = choice[0]
        dims.setdefault(block.buffer, choice[1])
    holds = all(fits(blocks[n][0], axis, blocks[n][1]) for n, axis in axes.items())
    return BatchDims(kernel, axes, dims) if holds and dims.keys() >= {*kernel.outputs} else None


@lru_cache(maxsize=1 << 12)
def for_rows(division: BatchDims, rows: RowRange, whole: Set[Buffer]) -> Kernel:
    """The kernel for these rows. Buffers shrink to them, except those that stay `whole`."""
    kernel, numbers = division.kernel, count()
    dims = {buffer: dim for buffer, dim in division.dims.items() if buffer not in whole}

    def to_local(term: Term) -> Term:
        if not (isinstance(term, Load) and term.buffer in dims):
            return term
        index, dim = list(term.index), dims[term.buffer]
        entry = index[dim]
        assert isinstance(entry, int | Expr)
        index[dim] = entry - rows.span(term.buffer.shape[dim])[0]
        return term.buffer[tuple(index)]

    def shrink(block: Block) -> Block:
        if (axis := division.axes.get(next(numbers))) is None:
            return block
        first, extent = rows.span(axis.extent)
        moved = {axis.var: axis.var + first}
        target, value = (substitute_term(term, moved) for term in (block.target, block.value))
        assert isinstance(target, Load)
        spatial = tuple(Axis(a.var, extent) if a == axis else a for a in block.spatial)
        return replace(block, spatial=spatial, target=target, value=value).map_terms(to_local)

    shrunk = replace(kernel, body=map_blocks(kernel.body, lambda b: shrink(b).simplified()))
    shapes = {b: resized(b.shape, dim, rows.span(b.shape[dim])[1]) for b, dim in dims.items()}
    return shrunk.with_buffers({b: replace(b, shape=shape) for b, shape in shapes.items()})
