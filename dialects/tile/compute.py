"""The ops that compute a tile from other tiles."""

from __future__ import annotations

from typing import ClassVar

from xdsl.irdl import (
    irdl_op_definition,
)

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Expr, leaves
from meshloom.dialects.syntax import (
    Spec,
)
from meshloom.dialects.tile.base import TileOp
from meshloom.dialects.tile.types import (
    broadcasts,
    is_index,
    span,
    tile_spec,
)
from meshloom.dialects.tir.scalars import FLOAT_OPS, INTEGER_OPS
from meshloom.dialects.tir.terms import BITCASTS, COMBINERS, COMPARISONS

MIN_DOT_DEPTH = 16


@irdl_op_definition
class ArangeOp(TileOp):
    """0, 1, 2 and so on."""

    name = "tile.arange"
    RULE: ClassVar = "gives an i32 tile of rank 1"

    def fits(self) -> bool:
        return len(self.spec.shape) == 1 and self.spec.dtype is DType.I32


@irdl_op_definition
class ConstantOp(TileOp):
    """`tile.constant {value = 0.0}`: one value for every element."""

    name = "tile.constant"
    RULE: ClassVar = "takes a number of its result's type, which is not f16 or bf16"
    OPTIONS: ClassVar = ("value",)

    def fits(self) -> bool:
        value, dtype = self.option("value"), self.spec.dtype
        if dtype.is_float:
            return isinstance(value, int | float) and not dtype.is_narrow
        return isinstance(value, int) and dtype.limits[0] <= value <= dtype.limits[1]


@irdl_op_definition
class IndexOp(TileOp):
    """`tile.index %a {names = [i], value = n - i}`: a size, in which `names` stand for the
    operands, and other names for the kernel's symbols.
    """

    name = "tile.index"
    RULE: ClassVar = "is i32 or i64, like its operands, whose shapes it spans and names it uses"
    OPTIONS: ClassVar = ("names", "value")
    OPERANDS: ClassVar = None

    def fits(self) -> bool:
        names = self.option("names")
        return (
            isinstance(self.option("value"), int | Expr)
            and isinstance(names, tuple)
            and len(set(names)) == len(names) == len(self.args)
            and all(is_index(value) for value in (*self.args, *self.outputs))
            and set(names) <= leaves(self.option("value"))
            and span(self.args, self.spec.shape)
        )


@irdl_op_definition
class MapOp(TileOp):
    """`tile.map "add" %a, %b`: an operation on each element, including `"fma"`, `"select"` and
    `"cast"`. Only the last two take f16 or bf16.
    """

    name = "tile.map"
    RULE: ClassVar = "needs the operands and types of its kind, in shapes that broadcast"
    KINDS: ClassVar = (*FLOAT_OPS, *INTEGER_OPS, *COMPARISONS, "select", "cast", "bitcast", "fma")
    OPERANDS: ClassVar = (1, 2, 3)

    def fits(self) -> bool:
        kind = self.kind.data if self.kind else ""
        binary = (*COMPARISONS, *INTEGER_OPS.keys() - {"abs"}, "div", "fmod", "pow")
        arity = 3 if kind in ("select", "fma") else 2 if kind in binary else 1
        return len(self.args) == arity and span(self.args, self.spec.shape) and self._is_typed(kind)

    def _is_typed(self, kind: str) -> bool:
        # Triton widens i32 where it meets i64.
        *given, result = (
            DType.I64 if is_index(v) else tile_spec(v).dtype for v in (*self.args, *self.outputs)
        )
        if kind == "select":
            return given == [DType.BOOL, result, result]
        if kind == "cast":
            return True
        if kind == "bitcast":
            return (tile_spec(self.args[0]).dtype, self.spec.dtype) in BITCASTS
        if given[0].is_narrow:
            return False
        if kind in COMPARISONS:
            return given[0] is given[1] and result is DType.BOOL
        defined = kind in ((*FLOAT_OPS, "fma") if result.is_float else INTEGER_OPS)
        return defined and set(given) == {result}


@irdl_op_definition
class BroadcastOp(TileOp):
    """The operand in the result's shape."""

    name = "tile.broadcast"
    RULE: ClassVar = "keeps the element type, and grows only dimensions of size 1"
    OPERANDS: ClassVar = (1,)

    def fits(self) -> bool:
        (source,), (shape, dtype) = self.args, self.spec
        return broadcasts(source, shape) and tile_spec(source).dtype is dtype


@irdl_op_definition
class ArrangeOp(TileOp):
    """`tile.arrange %a {dims = [0, -1]}`: dimension `d` of the result is the operand's `dims[d]`,
    or a new one of size 1 for -1.
    """

    name = "tile.arrange"
    RULE: ClassVar = "names each of its operand's dimensions once, and gives that shape"
    OPTIONS: ClassVar = ("dims",)
    OPERANDS: ClassVar = (1,)

    def fits(self) -> bool:
        (shape, dtype), dims = tile_spec(self.args[0]), self.option("dims")
        return (
            isinstance(dims, tuple)
            and all(isinstance(dim, int) for dim in dims)
            and [dim for dim in range(len(shape)) if dims.count(dim) == 1]
            == list(range(len(shape)))
            and set(dims) <= {-1, *range(len(shape))}
            and self.spec == (tuple(1 if dim < 0 else shape[dim] for dim in dims), dtype)
        )


@irdl_op_definition
class DotOp(TileOp):
    """`tile.dot %left, %right, %sum`: adds a matmul to the sum, never rounding to TF32."""

    name = "tile.dot"
    RULE: ClassVar = "adds [m, k] by [k, n] of one float type to [m, n] of its wide type"
    OPERANDS: ClassVar = (3,)

    def fits(self) -> bool:
        left, right, start = map(tile_spec, self.args)
        return (
            len(left.shape) == len(right.shape) == 2
            and left.dtype.is_float
            and (left.shape[1], left.dtype) == (right.shape[0], right.dtype)
            and start == self.spec == Spec((left.shape[0], right.shape[1]), left.dtype.wide)
        )


@irdl_op_definition
class ReduceOp(TileOp):
    """`tile.reduce "sum" %a {axis = 0}`: also `"prod"`, `"min"` and `"max"`."""

    name = "tile.reduce"
    RULE: ClassVar = "drops one axis of its operand, and keeps the element type"
    KINDS: ClassVar = tuple(COMBINERS)
    OPTIONS: ClassVar = ("axis",)
    OPERANDS: ClassVar = (1,)

    def fits(self) -> bool:
        (shape, dtype), axis = tile_spec(self.args[0]), self.option("axis")
        known = isinstance(axis, int) and 0 <= axis < len(shape)
        return known and self.spec == (shape[:axis] + shape[axis + 1 :], dtype)
