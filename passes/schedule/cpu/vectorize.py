"""Choosing each block's vector axis, its register tile and the order of its loops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from meshloom.core.bounds import TYPICAL_SIZE, Axis, Ranges, upper_bound
from meshloom.core.cpus import DEFAULT_CPU, Cpu
from meshloom.core.sizes import Call, Expr, atoms, of, power_of_two
from meshloom.dialects.tir.kernel import Block, Kernel, map_blocks
from meshloom.dialects.tir.lanes import (
    LANE,
    MOST_SHUFFLED_STRIDE,
    is_transposed,
    known_factor,
    repeats,
    stride_along,
)
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.dialects.tir.terms import Index, Load, sizes_in, walk
from meshloom.dialects.tir.writer import write_kernel
from meshloom.passes.analysis.cost import arithmetic
from meshloom.passes.schedule.cpu.accesses import strides

_LONG = 64
"""From this length on, a contiguous reduction is vectorised along itself in any case."""

_CHAINS = 8
"""The independent sums that hide the latency of a fused multiply-add."""

_DEPTH_STEPS, _MOST_STEPS, _MOST_TAPS = 4, 8, 7
_MOST_BROADCASTS = 24
_SMALL_BODY = 48
"""A body of more instructions than these is not unrolled."""

_TILE_OVERHEAD = 0.5
"""What a register tile costs besides its rows, in rows."""

_WAY, _EVICTIONS = 1024, 8
"""Lanes that store so far apart share one set of the first cache, which costs that much more."""

_TINY = 256
"""Work on fewer points than these would not repay the time to compile it unrolled."""


def _length(axis: Axis) -> int:
    bound = upper_bound(axis.extent)
    return TYPICAL_SIZE if bound is None else max(bound, 1)


def reduction_lanes(
    reads: Sequence[Load], spatial: Ranges, depth: Ranges, lanes: int
) -> Axis | None:
    """The reduction axis that vectors run along, unless they run across the results.

    The choice changes the order of a sum, so it ignores how many results there are.
    """
    for axis in sorted(depth, key=lambda a: strides(reads, a, lanes) == {1})[::-1]:
        if _length(axis) < lanes:
            continue
        moving = [read for read in reads if axis.var in read.leaves]
        is_across = any(1 in strides(moving, other, lanes) for other in spatial)
        is_along = _length(axis) >= _LONG and all(
            stride_along(read, axis.var, lanes) == 1 for read in moving
        )
        return axis if is_along or not is_across else None
    return None


@dataclass(frozen=True)
class _Vectoriser:
    block: Block
    cpu: Cpu

    def lanes(self, axis: Axis) -> int:
        """Accumulators of 64 bits take one register each, as others do."""
        is_double = bool(self.block.reduce) and self.block.value.dtype.itemsize == 8
        return min(self.cpu.lanes // (1 + is_double), max(power_of_two(_length(axis)), 2))

    def square_side(self, along: Axis) -> Axis | None:
        """The axis that makes a square with this one, in which loads are transposed."""
        block, lanes = self.block, self.lanes(along)
        if block.reduce or block.target.operands:
            return None
        others = (a for a in block.spatial if a != along and 2 * _length(a) > lanes)
        turns = ((a, r) for a in others for r in block.reads)
        return next((a for a, r in turns if is_transposed(r, along.var, a.var, lanes, ())), None)

    def cost(self, along: Axis | None) -> float:
        """About the instructions for one point, with vectors along this axis or without any."""
        block = self.block
        share = 1.0
        for axis in block.reduce:
            share /= _length(axis)
        if along is None:
            return arithmetic(block.value) + len(block.reads) + share
        lanes, side = self.lanes(along), self.square_side(along)

        def access(each: Load) -> float:
            stride = stride_along(each, along.var, lanes)
            if stride in (0, 1):
                return 1
            if each is not block.target:
                if side and is_transposed(each, along.var, side.var, lanes, ()):
                    return 4
                if isinstance(stride, int) and -1 <= stride <= MOST_SHUFFLED_STRIDE:
                    return 2 * abs(stride)
                if repeats(each, {along.var: lanes * along.var + LANE}, lanes):
                    return 2
            elif isinstance(stride, int) and stride % _WAY == 0:
                return 3 * lanes + _EVICTIONS
            return 3 * lanes

        vector = arithmetic(block.value) + sum(map(access, block.reads))
        return (
            (vector + share * access(block.target)) * -(_length(along) // -lanes) / _length(along)
        )

    def chosen(self) -> Block:
        block = replace(self.block, spatial=self.block.in_memory_order)
        if along := reduction_lanes(block.reads, block.spatial, block.reduce, self.cpu.lanes):
            depth = (*(axis for axis in block.reduce if axis != along), along)
            is_short = _length(along) <= 2 * _LONG or arithmetic(block.value) > _SMALL_BODY
            unroll = () if is_short else ((along.var, _DEPTH_STEPS),)
            vector = ((along.var, self.cpu.lanes),)
            return replace(block, reduce=depth, vectorize=vector, unroll=unroll)
        along = min((None, *reversed(block.spatial)), key=self.cost)
        if along is None:
            last = block.spatial[-1:]
            is_short = all(isinstance(a.extent, int) and 0 < a.extent <= _DEPTH_STEPS for a in last)
            is_small = is_short and arithmetic(block.value) <= _SMALL_BODY
            return replace(block, unroll=tuple((a.var, _length(a)) for a in last if is_small))
        others = tuple(axis for axis in block.spatial if axis != along)
        block = replace(
            block, spatial=(*others, along), vectorize=((along.var, self.lanes(along)),)
        )
        if block.reduce:
            return self._with_accumulators(block, along)
        if side := self.square_side(along):
            return replace(block, unroll=((side.var, self.lanes(along)),))
        return self._unrolled(block, along)

    def _points(self) -> int:
        count = 1
        for axis in self.block.axes:
            count *= _length(axis)
        return count

    def _vectors(self, along: Axis, most: int) -> int:
        """How many vectors an iteration takes. A count that leaves no tail is preferred."""
        lanes = self.lanes(along)
        whole = (
            known_factor(along.extent) // lanes if known_factor(along.extent) % lanes == 0 else 0
        )
        most = max(min(most, _length(along) // lanes), 1)
        counts = range(most, 0, -1)
        return next((n for n in counts if whole and whole % n == 0 and 2 * n >= most), most)

    def _unrolled(self, block: Block, along: Axis) -> Block:
        """Pointwise work takes whole words of a packed operand, or else two vectors at a time."""
        if self._points() < _TINY:
            return block
        words = [
            (axis.var, n) for axis in block.spatial[:-1] if (n := _period(block, axis.var)) > 1
        ]
        is_plain = strides((block.target, *block.reads), along, self.lanes(along)) <= {1}
        if words or not is_plain or arithmetic(block.value) > _SMALL_BODY:
            return replace(block, unroll=tuple(words[-1:]))
        fits = known_factor(along.extent) % (2 * self.lanes(along)) == 0
        return replace(block, unroll=((along.var, 2),) * fits)

    def _with_accumulators(self, block: Block, along: Axis) -> Block:
        """The register tile of a matmul: several rows share each vector that is loaded."""
        cpu, depth = self.cpu, block.reduce[-1]
        vectors = [read for read in block.reads if along.var in read.leaves]
        is_near = all(isinstance(n, int) and 0 < n <= 2 for n in strides(vectors, along, cpu.lanes))
        if self._points() < _TINY or arithmetic(block.value) > _SMALL_BODY:
            return block
        if not is_near:
            is_short = isinstance(depth.extent, int) and 1 < depth.extent <= _DEPTH_STEPS
            return replace(block, unroll=((depth.var, _length(depth)),) * is_short)
        sharing = [a for a in block.spatial[:-1] if all(a.var not in v.leaves for v in vectors)]
        row = max(sharing, key=_length, default=None)
        # Integers need registers for their products too, and their sums have no latency to hide.
        is_float = block.value.dtype.is_float
        most, chains = (cpu.rows, _CHAINS) if is_float else (2 * cpu.rows // 3, _CHAINS // 2)
        sums = 2 * most
        if (
            is_float
            and row
            and _length(row) > sums
            and known_factor(along.extent) % cpu.columns == 0
        ):
            most = sums * cpu.lanes // cpu.columns
        rows = _even_rows(row, most) if row else 1
        count = self._vectors(along, min(sums // rows, chains))
        steps = _period(block, depth.var)
        if steps == 1 and isinstance(depth.extent, int) and depth.extent <= _MOST_TAPS:
            steps = max(depth.extent, 1)
        elif steps == 1 and known_factor(depth.extent) % _DEPTH_STEPS == 0:
            # LLVM loads the rows of all the steps first, and with more of them NEON spills.
            steps = _DEPTH_STEPS if rows * _DEPTH_STEPS <= _MOST_BROADCASTS else _DEPTH_STEPS // 2
        if row is None and block.spatial[:-1]:
            # Rows that share nothing still add side by side, which hides the latency.
            row = block.spatial[-2]
            rows = _even_rows(row, max(chains // count, 1))
        counts = [*([(row.var, rows)] if row else []), (along.var, count), (depth.var, steps)]
        # The rows are the inner loop, so that one panel serves them all while it is in the cache.
        order = tuple(sorted(block.spatial, key=lambda axis: bool(sharing) and axis == row))
        return replace(block, spatial=order, unroll=tuple((v, n) for v, n in counts if n > 1))


def _even_rows(axis: Axis, most: int) -> int:
    """A last tile repeats a row for each that it lacks, so a few less may waste less."""
    if (length := upper_bound(axis.extent)) is None or length < 1:
        return most
    even = -(length // (length // -most))
    counts = range(even, 3 * even // 4, -1)
    return min(counts, key=lambda count: -(length // -count) * (count + _TILE_OVERHEAD))


def _period(block: Block, name: Expr) -> int:
    """How many values of an axis share one word of a packed operand."""
    sizes = [term.size for term in walk(block.value) if isinstance(term, Index)]
    sizes += (entry for read in block.reads for entry in sizes_in(read.index))
    calls = (
        a for size in sizes for a in atoms(size) if isinstance(a, Call) and name in of(a).leaves
    )
    divisors = (call.right for call in calls if call.function == "mod")
    return max((n for n in divisors if isinstance(n, int) and n <= _MOST_STEPS), default=1)


@lru_cache(maxsize=1 << 12)
def vectorized(kernel: Kernel, cpu: Cpu) -> Kernel:
    def rewritten(block: Block) -> Block:
        return block if block.vectorize or block.unroll else _Vectoriser(block, cpu).chosen()

    return replace(kernel, body=map_blocks(kernel.body, rewritten))


@dataclass(frozen=True)
class VectorizeBlocks(ModulePass):
    """Gives each block the `vectorize` and `unroll` that suit the CPU `arch`, from the strides of
    its accesses, and orders its axes as loops. A block that has either keeps it.

    A matmul gets a register tile of rows by vectors, and a transposition a square. A block that
    would only gather stays scalar.
    """

    name = "vectorize-blocks"
    arch: str = DEFAULT_CPU.arch

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        cpu = Cpu.named(self.arch)
        for func in [each for each in op.ops if isinstance(each, FuncOp)]:
            if (new := vectorized(kernel := read_kernel(func), cpu)) is not kernel:
                Rewriter.replace_op(func, write_kernel(func.sym_name.data, new))
