"""Shrinking a kernel to one worker's piece.

Every use of a divided axis is made global first, and every access is then made local to the
buffer that it touches. Where the two offsets are equal they cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from meshloom.core.bounds import Axis, is_nonnegative
from meshloom.core.errors import ShardingError
from meshloom.core.layout import Layout
from meshloom.core.placement import R, Segment, Shard
from meshloom.core.sizes import Size, ceildiv, common_factor
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.tir.kernel import Block, Kernel, map_blocks
from meshloom.dialects.tir.terms import Buffer, Load, Term, cast, index_value, substitute_term
from meshloom.passes.sharding.axis_graph import Way, ways
from meshloom.passes.sharding.choose_ways import without_cut


class Piece(NamedTuple):
    """The part of a dimension of `length` elements that the worker holds."""

    first: Size
    held: Size
    length: Size

    @staticmethod
    def of(segment: Segment, worker: Size, workers: int) -> Piece:
        return Piece(segment.first(worker, workers), segment.held(worker, workers), segment.length)

    def scaled(self, length: Size) -> Piece:
        """The least part of a dimension of another length that covers the same fraction."""
        if length == self.length:
            return self
        common = common_factor(length, self.length)
        up, down = length // common, self.length // common
        first = self.first * up // down
        return Piece(first, ceildiv((self.first + self.held) * up, down) - first, length)

    def covers(self, other: Piece) -> bool:
        spare = self.first + self.held - other.first - other.held
        return is_nonnegative(other.first - self.first) and is_nonnegative(spare)


def segment_of(layout: Layout, dim: int) -> Segment:
    division = layout.division(dim)
    assert division and division.cut.single
    return division.cut.single


def _way_taken(kernel: Kernel, layouts: Sequence[Layout], axis: int) -> Way:
    """A whole operand will do wherever a part of it is needed."""
    entries = [without_cut(layout.placement[axis]) for layout in layouts]
    operands, results = entries[: len(kernel.inputs)], tuple(entries[len(kernel.inputs) :])
    for way in ways(kernel):
        pairs = list(zip(operands, way.operands, strict=True))
        fits = all(have == want or (have == R and isinstance(want, Shard)) for have, want in pairs)
        divides = any(isinstance(entry, Shard) for entry in entries)
        if fits and results == way.results and (divides or tuple(operands) == way.operands):
            return way
    raise _misfit(kernel, layouts)


def _misfit(kernel: Kernel, layouts: Sequence[Layout]) -> ShardingError:
    operands, results = (
        "; ".join(map(str, side))
        for side in (layouts[: len(kernel.inputs)], layouts[len(kernel.inputs) :])
    )
    return ShardingError(f'operands placed as "{operands}" cannot give "{results}"')


class _Division:
    """What one mesh axis does to the kernel's buffers and block axes."""

    def __init__(self, kernel: Kernel, layouts: Sequence[Layout], axis: int) -> None:
        self.way = way = _way_taken(kernel, layouts, axis)
        mesh = layouts[0].mesh
        worker, workers = mesh.ranks[axis], mesh.shape[axis]
        self.pieces: dict[Buffer, tuple[int, Piece]] = {}
        tied: list[Segment] = []
        for position, buffer in enumerate(kernel.inputs + kernel.outputs):
            if isinstance(entry := layouts[position].placement[axis], Shard):
                segment = segment_of(layouts[position], entry.dim)
                self.pieces[buffer] = entry.dim, Piece.of(segment, worker, workers)
                tied += [segment] * (position not in way.grouped)
        if not self.pieces:
            return
        if not tied or (not way.axes and tied[-1].shared):
            raise _misfit(kernel, layouts)
        # A reduction counts each shared unit once.
        self.work = work = Piece.of(tied[-1].owned if way.is_partial else tied[-1], worker, workers)
        self.pieces |= {b: (dim, work.scaled(b.shape[dim])) for b, dim in way.scratch}
        axes = (a for n, var in way.axes for a in kernel.blocks[n].axes if a.var == var)
        written = (
            p for b, (_, p) in self.pieces.items() if b not in kernel.inputs or b in kernel.outputs
        )
        exact = [*written, *(work.scaled(a.extent) for a in axes)]
        if not all(work.covers(piece.scaled(work.length)) for piece in exact) or not all(
            piece.covers(work.scaled(piece.length)) for _, piece in self.pieces.values()
        ):
            raise _misfit(kernel, layouts)

    def shrink(self, number: int, block: Block) -> Block:
        """Limits the block's divided axis to the worker's part. Its indices stay global."""
        var = dict(self.way.axes).get(number)
        if var is None:
            return block
        piece = self.work.scaled(dict(block.axes)[var])
        target, value = (
            substitute_term(t, {var: var + piece.first}) for t in (block.target, block.value)
        )
        assert isinstance(target, Load)
        spatial, reduce = (
            tuple(Axis(var, piece.held) if axis.var == var else axis for axis in axes)
            for axes in (block.spatial, block.reduce)
        )
        return replace(block, spatial=spatial, reduce=reduce, target=target, value=value)


@lru_cache(maxsize=1 << 12)
def localize(kernel: Kernel, layouts: tuple[Layout, ...]) -> Kernel:
    """`layouts` are those of the operands, then the results."""
    divisions = [_Division(kernel, layouts, axis) for axis in range(len(layouts[0].mesh.axes))]
    divided = [axis for division in divisions for axis in division.way.axes]
    if len(set(divided)) < len(divided):
        raise _misfit(kernel, layouts)
    pieces = [item for division in divisions for item in division.pieces.items()]
    shapes = {buffer: buffer.shape for buffer in kernel.buffers}
    for buffer, (dim, piece) in pieces:
        shapes[buffer] = resized(shapes[buffer], dim, piece.held)

    def to_local(term: Term) -> Term:
        if not isinstance(term, Load):
            return term
        index = list(term.index)
        for dim, piece in (found for buffer, found in pieces if buffer is term.buffer):
            entry = index[dim]
            index[dim] = (
                entry - cast(index_value(piece.first), entry.dtype)
                if isinstance(entry, Term)
                else entry - piece.first
            )
        return term.buffer[tuple(index)]

    numbers = count()

    def shrink(block: Block) -> Block:
        number = next(numbers)
        for division in divisions:
            block = division.shrink(number, block)
        return block.map_terms(to_local).simplified()

    shrunk = replace(kernel, body=map_blocks(kernel.body, shrink))
    return shrunk.with_buffers({b: replace(b, shape=shape) for b, shape in shapes.items()})
