"""One block of a scheduled kernel as tile ops: each of its axes is a dimension of a tile."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce

from xdsl import ir

from meshloom.core.bounds import Ranges, is_nonnegative, is_within, simplify, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.sizes import Call, Expr, Size, atoms, leaves, power_of_two, var
from meshloom.dialects import tile
from meshloom.dialects.relax.structural import flat_index
from meshloom.dialects.tir.kernel import Block, Grid, Loop
from meshloom.dialects.tir.terms import (
    COMBINERS,
    COMPARISONS,
    Apply,
    Buffer,
    Const,
    Index,
    Load,
    Term,
    const,
    for_dtype,
    identity,
    unwidened,
)
from meshloom.lowering.triton.tile_values import Names, Tile, TileBuilder
from meshloom.lowering.triton.tma import Box, find_box


def tile_width(size: Size) -> int:
    bound = upper_bound(size)
    if bound is None:
        raise CompileError(
            f"a tile cannot have the size {size}; run schedule-kernels and compact-buffers first"
        )
    return power_of_two(bound)


@dataclass
class Program:
    """What one program of a launch has at some point: buffers in memory, and scratch in registers.

    `filled` has the extents of the block that first wrote each register. Lanes past them are junk.
    """

    memory: dict[Buffer, ir.SSAValue]
    ordered: set[Buffer]
    """Buffers that the program both writes and touches elsewhere, whose stores need barriers."""
    grid: Loop
    variables: dict[Expr, Tile]
    registers: dict[Buffer, ir.SSAValue] = field(default_factory=dict)
    filled: dict[Buffer, tuple[Size, ...]] = field(default_factory=dict)

    @property
    def options(self) -> Grid:
        return self.grid.grid or Grid()


class BlockLowering:
    def __init__(self, build: TileBuilder, program: Program, block: Block, around: Ranges) -> None:
        self.build, self.program, self.block = build, program, block
        self.ranges, self.extents = around + block.axes, dict(block.axes)
        build.widths = {axis.var: tile_width(axis.extent) for axis in block.axes}
        build.order = tuple(name for name, width in build.widths.items() if width > 1)
        self.variables = program.variables | {name: self._lanes(name) for name in self.extents}
        self.values: dict[tuple[Term, Names], Tile] = {}
        self.in_dot = False

    def _lanes(self, name: Expr) -> Tile:
        if name not in self.build.order:
            return self.build.constant(0, DType.I32)
        spec = self.build.spec((name,), DType.I32)
        return Tile(self.build.op(tile.ArangeOp, [], spec, hint=name.leaf.name), (name,))

    def _index(self, size: Size, hint: str | None = None) -> Tile:
        return self.build.index(size, self.variables, hint)

    def _inside(self, names: frozenset[Expr] | Names) -> list[Tile]:
        """For each of these axes that may not fill its tile, which lanes are real."""
        return [
            self.build.map("lt", self.variables[name], self._index(extent))
            for name, extent in self.extents.items()
            if name in names and extent != self.build.widths[name]
        ]

    def _all(self, conditions: list[Tile]) -> Tile:
        return reduce(lambda left, right: self.build.map("and", left, right), conditions)

    def _masked(self, value: Tile, conditions: list[Tile], otherwise: Tile) -> Tile:
        return (
            self.build.map("select", self._all(conditions), value, otherwise)
            if conditions
            else value
        )

    def _address(self, access: Load, only_if: Term | None = None) -> tuple[Tile, list[ir.SSAValue]]:
        """The offsets of an access, and its mask if it needs one."""
        build, conditions, index = self.build, self._inside(access.leaves), list[Size]()
        conditions += [self.term(only_if)] if only_if else []
        looked_up: dict[Expr, Tile] = {}
        for dim, (entry, length) in enumerate(zip(access.index, access.buffer.shape, strict=True)):
            if isinstance(entry, Term):
                at = self.term(entry)
                conditions.append(build.map("le", self._index(0), at))
                conditions.append(build.map("lt", at, self._index(length)))
                # An index beyond 32 bits is masked off, and narrow offsets take half the registers.
                narrows = at.dtype is DType.I64 and not build.wide
                index.append(name := var(f"index.{dim}"))
                looked_up[name] = build.cast(at, DType.I32) if narrows else at
                continue
            if not is_nonnegative(entry, self.ranges):
                conditions.append(build.map("le", self._index(0), self._index(entry)))
            if not is_nonnegative(length - 1 - entry, self.ranges):
                conditions.append(build.map("lt", self._index(entry), self._index(length)))
            index.append(entry)
        flat = flat_index(access.buffer.shape, tuple(index))
        flat = flat if looked_up else simplify(flat, self.ranges)
        offsets = build.index(flat, self.variables | looked_up, "at")
        axes = tuple(name for name in self.build.order if name in access.leaves)
        masks = [self.build.aligned(self._all(conditions), axes)] if conditions else []
        return self.build.broadcast(offsets, axes), masks

    def _register_axes(self, access: Load) -> Names:
        """Scratch lives in registers, so each of its dimensions must be one whole tile."""
        axes = []
        for entry, length in zip(access.index, access.buffer.shape, strict=True):
            width = (
                1
                if entry == 0
                else self.build.widths.get(entry)
                if isinstance(entry, Expr)
                else None
            )
            if width != tile_width(length) or entry in axes:
                raise CompileError(
                    f"the scratch buffer %{access.buffer.name} is not used as one whole tile; "
                    "compact-buffers makes it one if its blocks are tiled alike"
                )
            axes += [entry] if isinstance(entry, Expr) and width != 1 else []
        return tuple(axes)

    def _masked_lookup(self, term: Term) -> tuple[Load, Term] | None:
        """A choice between a lookup and zero, as the load and its mask. Loaded so, the values of a
        paged cache can go straight to shared memory.
        """
        match term:
            case Apply(dtype, "select", (condition, Load() as read, zero)) if read.operands:
                is_mask = condition.leaves <= read.leaves and zero is const(0, dtype)
                return (read, condition) if is_mask and read.buffer in self.program.memory else None
        return None

    def _load(self, access: Load, only_if: Term | None = None) -> Tile:
        buffer, build = access.buffer, self.build
        if buffer not in self.program.memory:
            axes = self._register_axes(access)
            if buffer not in self.program.registers:
                raise CompileError(f"%{buffer.name} is read where it may not have been written")
            return Tile(self.program.registers[buffer], axes)
        memory, hint = self.program.memory[buffer], f"{buffer.name}_tile"
        if (
            self.in_dot
            and not only_if
            and self.program.options.load_boxes
            and (box := self._box(access, self.block.reduce))
        ):
            start, spec = self._start(box), build.spec(box.axes, buffer.dtype)
            return Tile(build.op(tile.LoadBoxOp, [memory, *start], spec, hint=hint), box.axes)
        offsets, masks = self._address(access, only_if)
        own = {axis.var for axis in self.program.grid.axes[-1:]} & access.leaves
        kind = "once" if self.program.options.streaming and own and offsets.axes[1:] else None
        args, spec = [memory, offsets.value, *masks], build.spec(offsets.axes, buffer.dtype)
        reuse = buffer not in self.program.ordered
        return Tile(build.op(tile.LoadOp, args, spec, kind, hint, reuse), offsets.axes)

    def _box(self, access: Load, exact: Ranges) -> Box | None:
        """The access as a box that reaches nothing past the extents of the `exact` axes."""
        if access.buffer in self.program.ordered or self.build.wide:
            return None
        box = find_box(access, self.build.widths, self.ranges)
        return box if box and all(a.var in box.exact for a in exact if a.var in box.axes) else None

    def _start(self, box: Box) -> list[ir.SSAValue]:
        names = zip(box.start, ("row", "column"), strict=True)
        return [self.build.cast(self._index(size, name), DType.I32).value for size, name in names]

    def term(self, term: Term) -> Tile:
        key = term, self.build.order
        if key not in self.values:
            self.values[key] = self._lower(term)
        return self.values[key]

    def _is_small(self, size: Size) -> bool:
        """Whether 32 bits surely hold it, and each step on the way, as they hold a dimension."""
        names = leaves(size, *(axis.extent for axis in self.ranges))
        limits = [1 << 30, *(name + (1 << 10) for name in names if name.leaf.kind == "symbol")]
        calls = (atom for atom in atoms(size) if isinstance(atom, Call))
        return all(self._is_small(part) for c in calls for part in (c.left, c.right)) and any(
            is_within(size + limit, 2 * limit, self.ranges) for limit in limits
        )

    def _lower(self, term: Term) -> Tile:
        match term:
            case Const(dtype, value):
                return self.build.constant(value, dtype)
            case Index(_, size) if not self._is_small(size):
                return self.build.index(size, self.variables, wide=True)
            case Index(dtype, size):
                return self.build.cast(self._index(size), dtype)
            case Load():
                return self._load(term)
            case Apply() if lookup := self._masked_lookup(term):
                return self._load(*lookup)
            case Apply(dtype, "bitcast", (operand,)):
                return self.build.bitcast(self.term(operand), dtype)
            case Apply(dtype, "cast", (operand,)):
                return self.build.cast(self.term(operand), dtype)
            case Apply(_, op, args) if op in COMPARISONS and len(sizes := _as_sizes(args)) == 2:
                if all(map(self._is_small, sizes)):
                    return self.build.map(op, *map(self._index, sizes))
        assert isinstance(term, Apply)
        return self.build.map(term.op, *map(self.term, term.args))

    def _dot(self) -> Tile | None:
        """A sum of products whose factors share only the reduction axis is a matmul."""
        block, build, order = self.block, self.build, self.build.order
        value, depth = block.value, block.reduce[0].var if len(block.reduce) == 1 else None
        if not (isinstance(value, Apply) and value.op == "mul" and block.combiner == "sum"):
            return None
        if len(order) != 3 or order[2] != depth or build.widths[order[2]] < tile.MIN_DOT_DEPTH:
            return None
        row, column, depth = order
        left, right = value.args if row in value.args[0].leaves else value.args[::-1]
        spans = [[name for name in order if name in factor.leaves] for factor in (left, right)]
        if spans != [[row, depth], [column, depth]] or value.dtype is not DType.F32:
            return None
        if unwidened(left).dtype is unwidened(right).dtype:
            left, right = unwidened(left), unwidened(right)
        factors, self.in_dot = [], True
        for factor, build.order in ((left, (row, depth)), (right, (depth, column))):
            # A masked load is already zero past the end. Anything else could be NaN there.
            source = unwidened(factor)
            zeroed = isinstance(source, Load) and source.buffer in self.program.memory
            tail = [] if zeroed or self._masked_lookup(source) else self._inside((depth,))
            whole = self._masked(self.term(factor), tail, build.constant(0, factor.dtype))
            factors.append(build.broadcast(whole, build.order).value)
        build.order, axes, self.in_dot = order, (row, column), False
        start = self.term(block.target) if block.accumulate else build.constant(0, DType.F32)
        args = [*factors, build.broadcast(start, axes).value]
        return Tile(build.op(tile.DotOp, args, build.spec(axes, DType.F32)), axes)

    def _value(self) -> Tile:
        if dot := self._dot():
            return dot
        block, build = self.block, self.build
        if block.accumulate and block.combiner == "sum" and not block.reduce:
            match block.value:
                case Apply(DType.F32 | DType.F64, "mul", args):
                    return build.map("fma", *map(self.term, (*args, block.target)))
        value = self.term(block.value)
        if block.reduce and block.combiner:
            names = tuple(axis.var for axis in block.reduce)
            nothing = identity(block.combiner, value.dtype)
            value = self._masked(value, self._inside(names), self.term(nothing))
            value = build.broadcast(value, tuple(a for a in build.order if a in value.axes + names))
            for name in reversed(value.axes):
                value = build.reduce(block.combiner, value, name) if name in names else value
        if block.accumulate and block.combiner:
            return build.map(
                for_dtype(COMBINERS[block.combiner], value.dtype), self.term(block.target), value
            )
        return value

    def lower(self) -> None:
        block, build, program = self.block, self.build, self.program
        value, buffer = self._value(), block.buffer
        as_box = buffer in program.memory and program.options.store_boxes
        if as_box and (box := self._box(block.target, block.spatial)):
            args = [
                program.memory[buffer],
                *self._start(box),
                build.broadcast(value, box.axes).value,
            ]
            build.block.add_op(tile.StoreBoxOp(args, None))
            return
        if buffer in program.memory:
            offsets, masks = self._address(block.target)
            args = [
                program.memory[buffer],
                offsets.value,
                build.aligned(value, offsets.axes),
                *masks,
            ]
            fence = [tile.BarrierOp] * (buffer in program.ordered)
            before, after = ([op([], None) for op in fence] for _ in range(2))
            build.block.add_ops([*before, tile.StoreOp(args, None), *after])
            return
        axes = self._register_axes(block.target)
        extents = tuple(
            self.extents.get(e, 1) if isinstance(e, Expr) else 1 for e in block.target.index
        )
        first = program.filled.setdefault(buffer, extents)
        partial = tuple(
            entry
            for entry, now, then in zip(block.target.index, extents, first, strict=True)
            if now != then and isinstance(entry, Expr)
        )
        if partial:
            value = self._masked(value, self._inside(partial), self._load(block.target))
        program.registers[buffer] = result = build.broadcast(value, axes).value
        result.name_hint = result.name_hint or buffer.name


def _as_sizes(terms: tuple[Term, ...]) -> list[Size]:
    small = (
        t for t in terms if isinstance(t, Index) or (isinstance(t, Const) and t.dtype is DType.I64)
    )
    return [term.size if isinstance(term, Index) else int(term.value) for term in small]
