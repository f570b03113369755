"""Comparisons, logic, and choices between values."""

import math

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Size
from meshloom.frontends.graph import Operand, Value
from meshloom.frontends.pytorch.aten.arithmetic import binary, unary
from meshloom.frontends.pytorch.table import Call, common_type, rule


def _comparison(operator: str, *ops: str, swapped: bool = False) -> None:
    @rule(*ops)
    def convert(call: Call, x: Operand, other: Operand) -> Value:
        dtype = common_type(x, other)
        dtype = DType.I8 if dtype is DType.BOOL else dtype
        operands = [call.graph.tensor(each, dtype) for each in (x, other)]
        return call.graph.pointwise(operator, *(reversed(operands) if swapped else operands))


_comparison("equal", "eq")
_comparison("not_equal", "ne", "not_equal")
_comparison("less", "lt", "less")
_comparison("less_equal", "le", "less_equal")
_comparison("less", "gt", "greater", swapped=True)
_comparison("less_equal", "ge", "greater_equal", swapped=True)

unary("not", "logical_not", "bitwise_not")
for _name in ("and", "or", "xor"):
    binary(_name, f"logical_{_name}", f"bitwise_{_name}", f"__{_name}__")


@rule("isnan")
def is_nan(call: Call, x: Value) -> Value:
    return x.apply("not_equal", x)


@rule("isinf")
def is_infinite(call: Call, x: Value) -> Value:
    if not x.dtype.is_float:
        return call.typed(False).broadcast(call.shape)
    return x.apply("abs").equals(math.inf)


@rule("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def where(call: Call, condition: Value, x: Operand, other: Operand) -> Value:
    return call.typed(x).where(condition, other)


@rule("masked_fill")
def masked_fill(call: Call, x: Value, mask: Value, value: Operand) -> Value:
    return call.typed(value).where(mask, x)


def _diagonal_and_column(x: Value, diagonal: Size) -> tuple[Value, Value]:
    rows, columns = (x.graph.positions(x.shape, axis) for axis in (-2, -1))
    return rows if diagonal == 0 else rows + diagonal, columns


@rule("tril")
def lower_triangle(call: Call, x: Value, diagonal: Size) -> Value:
    edge, column = _diagonal_and_column(x, diagonal)
    return x.where(column.apply("less_equal", edge), 0)


@rule("triu")
def upper_triangle(call: Call, x: Value, diagonal: Size) -> Value:
    edge, column = _diagonal_and_column(x, diagonal)
    return x.where(edge.apply("less_equal", column), 0)
