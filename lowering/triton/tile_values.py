"""Building tile ops on values whose dimensions are named by the axes of a block."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl import ir

from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import Expr, Size, in_order, leaves, substitute, symbol
from meshloom.dialects import tile
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.terms import COMPARISONS

Names = tuple[Expr, ...]


class Tile(NamedTuple):
    """A value with one dimension for each of `axes`."""

    value: ir.SSAValue
    axes: Names = ()

    @property
    def dtype(self) -> DType:
        return tile.tile_spec(self.value).dtype


@dataclass
class TileBuilder:
    """Appends to `block`. An op that equals an earlier one in scope is not built again."""

    block: ir.Block
    known: dict[object, ir.SSAValue] = field(default_factory=dict)
    widths: dict[Expr, int] = field(default_factory=dict)
    order: Names = ()
    """The order of the dimensions of every value that is built."""
    wide: bool = False
    """Whether every index has 64 bits."""

    def inside(self, block: ir.Block) -> TileBuilder:
        """For the body of the op that is built next."""
        return TileBuilder(block, dict(self.known), wide=self.wide)

    def op(
        self,
        op: type[tile.TileOp],
        args: Sequence[ir.SSAValue],
        spec: Spec,
        kind: str | None = None,
        hint: str | None = None,
        reuse: bool = True,
        **options: Any,
    ) -> ir.SSAValue:
        key = (op, tuple(args), spec, kind, repr(options), hint)
        if key not in self.known or not reuse:
            made = op(args, tile.TileType(spec), kind, **options)
            self.block.add_op(made)
            made.outputs[0].name_hint = hint and Namer()(hint)
            self.known[key] = made.outputs[0]
        return self.known[key]

    def spec(self, axes: Names, dtype: DType) -> Spec:
        return Spec(tuple(self.widths[axis] for axis in axes), dtype)

    def union(self, *values: Tile) -> Names:
        return tuple(axis for axis in self.order if any(axis in value.axes for value in values))

    def aligned(self, value: Tile, axes: Names) -> ir.SSAValue:
        """With a dimension for each of `axes`, of size 1 where it does not vary."""
        if value.axes in ((), axes):
            return value.value
        dims = tuple(value.axes.index(axis) if axis in value.axes else -1 for axis in axes)
        shape = tuple(self.widths[axis] if axis in value.axes else 1 for axis in axes)
        return self.op(tile.ArrangeOp, [value.value], Spec(shape, value.dtype), dims=dims)

    def broadcast(self, value: Tile, axes: Names) -> Tile:
        result, spec = self.aligned(value, axes), self.spec(axes, value.dtype)
        if tile.tile_spec(result) != spec:
            result = self.op(tile.BroadcastOp, [result], spec)
        return Tile(result, axes)

    def constant(self, value: float, dtype: DType) -> Tile:
        return self.cast(
            Tile(self.op(tile.ConstantOp, [], Spec((), dtype.wide), value=value)), dtype
        )

    def cast(self, value: Tile, dtype: DType) -> Tile:
        if value.dtype is dtype:
            return value
        if dtype is DType.BOOL:
            return self.map("ne", value, self.constant(0, value.dtype))
        if DType.F32 not in (value.dtype, dtype) and (value.dtype.is_narrow or dtype.is_narrow):
            value = self.cast(value, DType.F32)
        if value.dtype.is_float and not dtype.is_float and dtype.itemsize < 4:
            # A direct conversion would saturate at 16 bits, where PyTorch's wraps.
            value = self.cast(value, DType.I32)
        return Tile(
            self.op(tile.MapOp, [value.value], self.spec(value.axes, dtype), "cast"), value.axes
        )

    def bitcast(self, value: Tile, dtype: DType) -> Tile:
        spec = self.spec(value.axes, dtype)
        return Tile(self.op(tile.MapOp, [value.value], spec, "bitcast"), value.axes)

    def map(self, kind: str, *args: Tile) -> Tile:
        """16-bit floats are computed in f32, and rounded."""
        dtype, axes = args[-1].dtype, self.union(*args)
        if kind != "select" and dtype.is_narrow:
            wide = self.map(kind, *(self.cast(arg, DType.F32) for arg in args))
            return wide if kind in COMPARISONS else self.cast(wide, dtype)
        spec = self.spec(axes, DType.BOOL if kind in COMPARISONS else dtype)
        return Tile(self.op(tile.MapOp, [self.aligned(a, axes) for a in args], spec, kind), axes)

    def index(
        self,
        size: Size,
        variables: Mapping[Expr, Tile],
        hint: str | None = None,
        wide: bool = False,
    ) -> Tile:
        """The value of a size, given the values of its variables. It has 32 bits, unless `wide`."""
        if isinstance(size, int):
            return self.constant(size, DType.I32 if abs(size) < 1 << 31 else DType.I64)
        if size in variables and not wide:
            return variables[size]
        used = in_order(name for name in leaves(size) if name in variables)
        namer = Namer(name.leaf.name for name in leaves(size) if name not in variables)
        names = {name: symbol(namer(name.leaf.name)) for name in used}
        args = [variables[name] for name in used]
        axes = self.union(*args)
        wide = wide or self.wide or any(arg.dtype is DType.I64 for arg in args)
        result = self.op(
            tile.IndexOp,
            [self.aligned(arg, axes) for arg in args],
            self.spec(axes, DType.I64 if wide else DType.I32),
            hint=hint,
            names=tuple(names.values()),
            value=substitute(size, names),
        )
        return Tile(result, axes)

    def reduce(self, combiner: str, value: Tile, axis: Expr) -> Tile:
        dtype = value.dtype
        if dtype.itemsize < 4:
            wide = self.cast(value, DType.F32 if dtype.is_float else DType.I32)
            return self.cast(self.reduce(combiner, wide, axis), dtype)
        rest = tuple(other for other in value.axes if other != axis)
        spec, position = self.spec(rest, dtype), value.axes.index(axis)
        return Tile(self.op(tile.ReduceOp, [value.value], spec, combiner, axis=position), rest)
