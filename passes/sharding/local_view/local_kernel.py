"""Shrinking a kernel to one worker's shard.

An index that follows a sharded axis into a sharded dimension keeps its form, with local sizes.
Every other use of the axis is made global, and then local to the buffer that it indexes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from meshloom.core.bounds import Axis, Ranges
from meshloom.core.naming import Namer
from meshloom.core.placement import Cut
from meshloom.core.sizes import Expr, Size, has_variables, substitute
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.tir.kernel import Bind, Block, Kernel, Loop, Statement, blocks
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Const,
    Index,
    Load,
    Term,
    apply,
    cast,
    const,
    index_value,
    is_less,
    map_sizes,
    select,
    walk,
    with_operands,
)
from meshloom.passes.sharding.bands import narrowed
from meshloom.passes.sharding.division import Division
from meshloom.passes.sharding.edges import edge
from meshloom.passes.sharding.halos import Interval
from meshloom.passes.sharding.index_maps import IndexMap, at_least_one
from meshloom.passes.sharding.spans import is_same, window


class _Part:
    """The worker's part of one sharded axis. A reduction counts each shared unit once."""

    def __init__(self, division: Division, axis: Axis, reduces: bool) -> None:
        self.division, self.axis = division, axis
        self.cut = division.cut_of(axis.extent)
        own = self._index_map(self.cut.owned if reduces else self.cut)
        self.extent = own.size
        self.in_shard = own.into(self._index_map(self.cut), axis.var)
        self.in_whole = own.into(IndexMap.of(self.cut), axis.var)

    def _index_map(self, cut: Cut) -> IndexMap:
        return IndexMap.of(cut, self.division.worker, self.division.workers)

    def held_before(self, cut: Cut, offset: Size) -> Size | None:
        """How many of the worker's elements lie before a boundary."""
        before = window(cut, 0, offset)
        return None if before is None else self._index_map(before).size

    def index(self, entry: Size, cut: Cut, ranges: Ranges, whole: dict[Expr, Size]) -> Size:
        """The local form of an index into a dimension that follows the axis."""
        found, workers = edge(entry, cut.length, self.axis, ranges), self.division.workers
        assert found
        in_axis, in_dim, outer, inner = found
        ours, theirs = in_axis.shortened(self.cut, workers), in_dim.shortened(cut, workers)
        skipped = self.held_before(self.cut, in_axis.offset)
        start = self.held_before(cut, in_dim.offset)
        if not (ours and theirs and is_same(ours, theirs, workers)):
            return IndexMap.of(cut).into(self._index_map(cut), substitute(entry, whole))
        assert skipped is not None and start is not None
        length, digit = self._index_map(ours).size, (self.in_shard - skipped) // in_axis.scale
        if in_axis.repeat != 1:
            digit %= at_least_one(length)
        run = substitute(outer, whole) * length + digit
        return start + run * in_dim.scale + substitute(inner, whole)


def _searched(at: Term, cut: Cut, division: Division, owned: bool) -> Term:
    """A computed index made local. It falls outside the shard unless the worker has the element."""
    index_map = IndexMap.of(cut, division.worker, division.workers)
    wanted = IndexMap.of(cut.owned if owned else cut, division.worker, division.workers)

    def value(size: Size) -> Term:
        return cast(index_value(size), at.dtype)

    if cut.single and index_map == wanted:
        return at - value(index_map.firsts[0])
    before: Term = const(0, at.dtype)
    if cut.repeat != 1:
        run = apply("floordiv", at, value(at_least_one(cut.period)))
        at, before = at - run * value(cut.period), run * value(index_map.period)
    found: Term = const(-1, at.dtype)
    for number, origin in enumerate(IndexMap.of(cut).starts):
        low = origin + wanted.firsts[number]
        high, shift = (
            low + wanted.lengths[number],
            index_map.starts[number] - index_map.firsts[number],
        )
        inside = apply("and", apply("le", value(low), at), apply("lt", at, value(high)))
        found = select(inside, before + at + value(shift - origin), found)
    return found


class _Shrinker:
    def __init__(self, kernel: Kernel, divisions: Sequence[Division]) -> None:
        self.kernel, self.divisions = kernel, divisions
        self.number = 0

    def body(
        self, body: tuple[Statement, ...], ranges: Ranges, local: Ranges, parts: list[_Part]
    ) -> tuple[Statement, ...]:
        """`ranges` are the global ranges around it, and `local` the worker's."""
        shrunk: list[Statement] = []
        for statement in body:
            if isinstance(statement, Bind):
                bind = replace(statement, limit=substitute(statement.limit, _in_whole(parts)))
                ranges, local = (*ranges, statement.axis), (*local, bind.axis)
                shrunk.append(bind)
                continue
            inner = parts + self._parts(statement)
            extents, whole = {p.axis.var: p.extent for p in inner}, _in_whole(inner)
            axes = tuple(
                Axis(var, extents.get(var, substitute(extent, whole)))
                for var, extent in statement.axes
            )
            if isinstance(statement, Loop):
                nested = self.body(statement.body, ranges + statement.axes, local + axes, inner)
                shrunk.append(replace(statement, axes=axes, body=nested))
            else:
                count = len(statement.spatial)
                block = self._block(statement, ranges + statement.axes, inner)
                block = replace(block, spatial=axes[:count], reduce=axes[count:])
                shrunk.append(block.simplified(local))
                self.number += 1
        return tuple(shrunk)

    def _parts(self, statement: Block | Loop) -> list[_Part]:
        reduced = statement.reduce if isinstance(statement, Block) else ()
        return [
            _Part(division, axis, axis in reduced)
            for division in self.divisions
            for axis in statement.axes
            if (self.number, axis.var) in division.strategy.axes and blocks((statement,))
        ]

    def _block(self, block: Block, ranges: Ranges, parts: list[_Part]) -> Block:
        done: dict[Term, Term] = {}
        whole = _in_whole(parts)
        for term in walk(block.target, block.value):
            new = with_operands(term, done.__getitem__)
            if isinstance(term, Index | Load):
                new = map_sizes(new, lambda size: substitute(size, whole))
            if isinstance(term, Load) and isinstance(new, Load):
                new = self._access(term, new, ranges, parts)
            done[term] = _comparison(term, parts) or new
        target = done[block.target]
        assert isinstance(target, Load)
        return replace(block, target=target, value=self._signed(block.value, done[block.value]))

    def _signed(self, old: Term, new: Term) -> Term:
        """What a worker copies from another's shard must be -0.0, to leave every sum as it is."""
        if not (isinstance(old, Load) and isinstance(new, Load) and new.dtype.is_float):
            return new
        value: Term = new
        for division in self.divisions:
            if division.strategy.searched is not None and old.buffer in division.cuts:
                dim, cut = division.cuts[old.buffer]
                at = new.index[dim]
                assert isinstance(at, Term)
                value = select(_is_held(at, cut, division), value, const(-0.0, new.dtype))
        return value

    def _access(self, old: Load, new: Load, ranges: Ranges, parts: list[_Part]) -> Load:
        index = list(new.index)
        for division in self.divisions:
            for halo in division.windows:
                if self.kernel.inputs[halo.position] is old.buffer:
                    read = halo.read(division.part, division.worker, division.workers)
                    at = index[halo.dim]
                    assert not isinstance(at, Term)
                    index[halo.dim] = at - read.start
            if old.buffer not in division.cuts:
                continue
            dim, cut = division.cuts[old.buffer]
            entry, at = old.index[dim], index[dim]
            if division.strategy.searched is not None:
                at = at if isinstance(at, Term) else index_value(at)
                index[dim] = _searched(at, cut, division, old.buffer not in self.kernel.outputs)
                continue
            assert not isinstance(entry, Term)
            part = next((part for part in parts if part.division is division), None)
            shard = IndexMap.of(cut, division.worker, division.workers)
            index[dim] = (
                part.index(entry, cut, ranges, _in_whole(parts))
                if part
                else IndexMap.of(cut).into(shard, entry)
            )
        return new.buffer[tuple(index)]


def _in_whole(parts: list[_Part]) -> dict[Expr, Size]:
    return {part.axis.var: part.in_whole for part in parts}


def _comparison(term: Term, parts: list[_Part]) -> Term | None:
    """Whether an axis is before a boundary can be told from its local value."""
    match term:
        case Apply(_, "lt", (Index(_, left), Index(_, right) | Const(_, int(right)))):
            for part in parts:
                if left == part.axis.var and not part.cut.single and not has_variables(right):
                    count = part.held_before(part.cut, right)
                    return None if count is None else is_less(part.in_shard, count)
    return None


def is_owned(choice: Term, division: Division) -> Term:
    """Whether this worker owns the expert that a global index names."""
    (_, cut), *_ = division.cuts.values()
    return _is_held(_searched(choice, cut, division, owned=True), cut, division)


def _is_held(at: Term, cut: Cut, division: Division) -> Term:
    held = cast(index_value(cut.held(division.worker, division.workers)), at.dtype)
    return apply("and", apply("le", 0, at), apply("lt", at, held))


def _only_own_rows(local: Kernel, table: Buffer, division: Division) -> Kernel:
    """A routed kernel that gives -0.0 for the rows of other workers' experts."""
    dim, cut = next(iter(division.cuts.values()))
    at = next(a.index[dim] for block in local.blocks for a in block.reads if a.buffer is table)
    assert isinstance(at, Term)
    (result,), (block, *_) = local.outputs, local.blocks
    own = replace(result, name=Namer(buffer.name for buffer in local.buffers)("own"))
    index = block.target.index
    value = select(_is_held(at, cut, division), result[index], const(-0.0, result.dtype))
    body = (*local.body, Block(block.spatial, own[index], value))
    return Kernel(local.inputs, (own,), body, (*local.scratch, result))


def localize(kernel: Kernel, divisions: Sequence[Division]) -> Kernel:
    """An operand with a halo becomes the window that the worker reads."""
    shapes = {buffer: buffer.shape for buffer in kernel.buffers}
    for division in divisions:
        for buffer, (dim, cut) in division.cuts.items():
            held = cut.held(division.worker, division.workers)
            shapes[buffer] = resized(shapes[buffer], dim, held)
        for halo in division.windows:
            buffer = kernel.inputs[halo.position]
            read = halo.read(division.part, division.worker, division.workers)
            shapes[buffer] = resized(shapes[buffer], halo.dim, read.length)
    shrunk = replace(kernel, body=_Shrinker(kernel, divisions).body(kernel.body, (), (), []))
    local = shrunk.with_buffers({b: replace(b, shape=shape) for b, shape in shapes.items()})
    for division in divisions:
        if (band := division.strategy.band) and not band.is_ring:
            worker, renamed = division.worker, dict(zip(kernel.buffers, local.buffers, strict=True))
            keys = band.window.read_by(division.part, division.workers, worker, worker)
            scratch = {renamed[buffer]: dim for buffer, dim in band.scratch}
            local = narrowed(local, band, scratch, keys & Interval(0, band.length))
    return local


def with_own_rows(kernel: Kernel, local: Kernel, divisions: Sequence[Division]) -> Kernel:
    """`local` is what `localize` made of the kernel."""
    for division in (division for division in divisions if division.strategy.is_routed):
        table = local.inputs[kernel.inputs.index(next(iter(division.cuts)))]
        local = _only_own_rows(local, table, division)
    return local
