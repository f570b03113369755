"""One block as loops over register tiles, as its `vectorize` and `unroll` say.

A block with neither is scalar code. An axis that its tiles do not divide ends in one of three ways:
the vectorised axis with masked vectors, a reduction axis with single steps, and any other by
repeating its last point.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.sizes import Size, ceildiv, maximum, minimum, terms
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.lanes import LANE, flat_offset, known_factor, strided
from meshloom.dialects.tir.terms import (
    COMBINERS,
    Apply,
    Buffer,
    Load,
    for_dtype,
    identity,
)
from meshloom.lowering.llvm import scalars
from meshloom.lowering.llvm.builder import Value, constant
from meshloom.lowering.llvm.indices import Indices
from meshloom.lowering.llvm.memory import Memory, Point
from meshloom.lowering.llvm.register_tile import RegisterTile, TileValues

_CACHE_LINE = 64


_Step: TypeAlias = Callable[[RegisterTile, list[Value]], list[Value]]
"""Writes the code of one tile, and gives the next values of the accumulators."""


class BlockWriter:
    """`ahead` says how many bytes early a reduction prefetches the vectors of a buffer. `upcoming`
    are loads that a later block will make, whose vectors are prefetched too.
    """

    def __init__(
        self,
        block: Block,
        indices: Indices,
        pointers: Mapping[Buffer, Value],
        spare: Value,
        outer: Ranges,
        ahead: Mapping[Buffer, int],
        upcoming: Sequence[Load] = (),
        epilogue: Sequence[Load] = (),
    ) -> None:
        self.block, self.b, self.indices, self._outer = block, indices.b, indices, outer
        self._memory = Memory(indices, pointers, spare, outer + block.axes)
        self._ahead, self._upcoming, self._epilogue = ahead, upcoming, epilogue
        self._vector = next((name for name, _ in block.vectorize), None)
        self._lanes = next((lanes for _, lanes in block.vectorize), 1)
        self._unroll = dict(block.unroll)
        self._reduces_lanes = any(axis.var == self._vector for axis in block.reduce)

    def write(self) -> None:
        def body(carried: list[Value]) -> list[Value]:
            return self._loops(
                self.block.spatial, RegisterTile((Point({}),)), self._compute, carried
            )

        self._unless_empty(self.block.spatial, body, [])
        self.b.forget_loads()

    def _unless_empty(
        self, axes: Ranges, body: Callable[[list[Value]], list[Value]], carried: list[Value]
    ) -> list[Value]:
        """Inside, every axis has a point, so a load may leave the loops that it does not need."""
        b, floor = self.b, self._memory.floor
        doubtful = [a.extent for a in axes if not is_nonnegative(a.extent - 1, self._outer)]

        def guarded(_: Value, values: list[Value]) -> list[Value]:
            self._memory.floor = b.depth if doubtful else floor
            return body(values)

        tests = [b.compare("sgt", self.indices.scalar(extent), 0) for extent in doubtful]
        trips = constant(1, "i64")
        if tests:
            trips = b.convert("zext", reduce(partial(b.binary, "and"), tests), "i64")
        carried = b.loop("nonempty", constant(0, "i64"), trips, 1, guarded, carried)
        self._memory.floor = floor
        return carried

    def _loops(
        self, axes: Ranges, tile: RegisterTile, step: _Step, carried: list[Value]
    ) -> list[Value]:
        if not axes:
            return step(tile, carried)
        axis, scalar = axes[0], self.indices.scalar
        for first, last, grow in self._runs(axis):

            def body(
                counter: Value,
                values: list[Value],
                grow: Callable[[RegisterTile, Size], RegisterTile] = grow,
            ) -> list[Value]:
                return self._loops(axes[1:], grow(tile, self.indices.named(counter)), step, values)

            carried = self.b.loop(axis.var.leaf.name, scalar(first), scalar(last), 1, body, carried)
        return carried

    def _runs(
        self, axis: Axis
    ) -> list[tuple[Size, Size, Callable[[RegisterTile, Size], RegisterTile]]]:
        """The loops along an axis: the counter's range, and what it adds to a tile."""
        (name, extent), count = axis, self._unroll.get(axis.var, 1)
        lanes = self._lanes if name == self._vector else 1

        def grow(count: int, is_full: bool, tile: RegisterTile, number: Size) -> RegisterTile:
            start = number * count * lanes
            left = None if is_full else extent - start
            if lanes > 1:
                tile = replace(tile, points=tuple(Point(p.at, lanes, left) for p in tile.points))
            places = [start + n * lanes + LANE * (lanes > 1) for n in range(count)]
            places[1:] = (at if is_full else minimum(at, extent - 1) for at in places[1:])
            points = (replace(p, at={**p.at, name: at}) for at in places for p in tile.points)
            return RegisterTile(tuple(points), {**tile.spans, name: (start, left)})

        width, factor, bound = count * lanes, known_factor(extent), upper_bound(extent)
        if factor % width == 0:
            return [(0, extent // width, partial(grow, count, True))]
        if lanes == 1 and axis in self.block.spatial:
            steps = 1 if bound is not None and bound <= count else ceildiv(extent, count)
            return [(0, steps, partial(grow, count, False))]
        whole = 0 if bound is not None and bound < width else maximum(extent, 0) // width
        main, rest = partial(grow, count, True), partial(grow, 1, factor % lanes == 0)
        return [(0, whole, main), (whole * count, ceildiv(extent, lanes), rest)]

    def _values(self, tile: RegisterTile) -> TileValues:
        return TileValues(self.block, tile, self._memory)

    def _compute(self, tile: RegisterTile, _: list[Value]) -> list[Value]:
        block, known = self.block, self._values(tile)
        if block.reduce:
            self._prefetch(tile, known, dict.fromkeys(self._epilogue, 0))
            values = self._reduced(tile)
        else:
            self._prefetch(tile, known, self._streamed())
            values = [known.value(block.value, point) for point in tile.points]
        if block.accumulate:
            before = (known.value(block.target, point) for point in tile.points)
            values = list(map(self._combined, before, values))
        if block.combiner:
            values = [scalars.rounded(self.b, value, block.value.dtype) for value in values]
        data = [known.data(block.target, point) for point in tile.points]
        # All loads are done. A repeated point is stored first, so that the real one is what stays.
        stores = list(zip(tile.points, data, values, strict=True))
        is_ragged = any(left is not None for _, left in tile.spans.values())
        for store in reversed(stores) if is_ragged else stores:
            self._memory.store(block.target, *store)
        return []

    def _combined(self, left: Value, right: Value) -> Value:
        assert self.block.combiner
        dtype = self.block.value.dtype
        op = for_dtype(COMBINERS[self.block.combiner], dtype)
        if dtype is DType.U8 and op in ("min", "max"):
            return self.b.intrinsic(f"u{op}", left, right)
        return scalars.operate(self.b, op, left, right)

    def _reduced(self, tile: RegisterTile) -> list[Value]:
        """Each point has an accumulator, or one for each unrolled vector of a reduction axis."""
        block, b, count = self.block, self.b, len(tile.points)
        assert block.combiner
        dtype = block.value.dtype
        nothing = scalars.number(identity(block.combiner, dtype).value, dtype)
        sets = self._unroll.get(self._vector, 1) if self._vector and self._reduces_lanes else 1
        lanes = self._lanes if self._reduces_lanes else tile.points[0].lanes

        def step(inner: RegisterTile, sums: list[Value]) -> list[Value]:
            known = self._values(inner)
            self._prefetch(inner, known, self._streamed())
            for n, point in enumerate(inner.points):
                old = sums[slot := n % len(sums)]
                sums[slot] = b.splat(self._taken_in(old, known, point), lanes)
                if self._reduces_lanes and point.active is not None:
                    is_active = self.indices.is_below(LANE, point.active, lanes)
                    sums[slot] = b.select(is_active, sums[slot], old)
            return sums

        loops = partial(self._loops, block.reduce, tile, step)
        sums = self._unless_empty(block.reduce, loops, [b.splat(nothing, lanes)] * (count * sets))
        totals = [reduce(self._combined, sums[n::count]) for n in range(count)]
        return list(map(self._across_lanes, totals)) if self._reduces_lanes else totals

    def _taken_in(self, total: Value, known: TileValues, point: Point) -> Value:
        match self.block.value:
            case Apply(DType.F32 | DType.F64, "mul", factors) if self.block.combiner == "sum":
                return self.b.intrinsic("fma", *(known.value(f, point) for f in factors), total)
        return self._combined(total, known.value(self.block.value, point))

    def _across_lanes(self, value: Value) -> Value:
        while (half := value.lanes // 2) > 1:
            halves = (self.b.shuffle(value, None, range(n, n + half)) for n in (0, half))
            value = self._combined(*halves)
        return self._combined(self.b.extract(value, 0), self.b.extract(value, 1))

    def _streamed(self) -> dict[Load, int]:
        """What the innermost loop prefetches, and how many bytes ahead."""
        streamed = (read for read in self.block.reads if self.block.reduce and not read.operands)
        wanted = {read: ahead for read in streamed if (ahead := self._ahead.get(read.buffer))}
        return wanted | dict.fromkeys(self._upcoming, 0)

    def _prefetch(self, tile: RegisterTile, known: TileValues, wanted: Mapping[Load, int]) -> None:
        """Once for each cache line that the tile would read."""
        for read, ahead in wanted.items():
            offset, size, lines = flat_offset(read, self._memory.ranges), read.dtype.itemsize, {}
            for point in tile.points:
                found, data = strided(point[offset], point.lanes), known.data(read, point)
                if not found or found.stride == 0 or any(each.lanes > 1 for each in data):
                    continue
                for lane in range(1 if found.stride == 1 else 0 if ahead else point.lanes):
                    start = found.start + lane * found.stride
                    near = dict(terms(start)).get((), 0)
                    lines[start - near, near * size // _CACHE_LINE] = start + ahead // size, data
            for place in lines.values():
                self._memory.prefetch(read, *place)
