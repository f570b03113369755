"""Ops that make a tensor from numbers, or copy one."""

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.sizes import Expr
from meshloom.frontends.graph import Operand, Value
from meshloom.frontends.pytorch.state import copied
from meshloom.frontends.pytorch.table import Call, rule

_TYPE_AND_SHAPE = ["x", "size", "dtype"]


def _filled(value: int, *stems: str) -> None:
    ops = [form.format(stem) for stem in stems for form in ("{}", "{}_like", "new_{}")]

    @rule(*ops, ignores=_TYPE_AND_SHAPE)
    def convert(call: Call) -> Value:
        return full(call, value)


_filled(0, "zeros", "empty")
_filled(1, "ones")


@rule("empty_strided", "new_empty_strided", ignores=[*_TYPE_AND_SHAPE, "stride"])
def empty(call: Call) -> Value:
    return full(call, 0)


@rule("full", "full_like", "new_full", ignores=_TYPE_AND_SHAPE)
def full(call: Call, fill_value: Operand) -> Value:
    return call.typed(fill_value).broadcast(call.shape)


@rule("fill", ignores=["x"])
def fill(call: Call, value: Operand) -> Value:
    return full(call, value)


@rule("zero", ignores=["x"])
def zero(call: Call) -> Value:
    return full(call, 0)


@rule("copy", ignores=["x"])
def copy(call: Call, src: Value) -> Value:
    return full(call, src)


@rule("scalar_tensor", ignores=["dtype"])
def scalar(call: Call, s: Operand) -> Value:
    return call.typed(s)


@rule("arange", ignores=["end", "dtype"])
def arange(call: Call, start: Operand = 0, step: Operand = 1) -> Value:
    if isinstance(start, int | Expr) and isinstance(step, int):
        return call.graph.emit("arange", shape=call.shape, dtype=call.dtype, start=start, step=step)
    counts = call.graph.positions(call.shape, 0)
    return call.typed((counts.cast(DType.F64) if call.dtype.is_float else counts) * step + start)


@rule("eye", ignores=["n", "m", "dtype"])
def eye(call: Call) -> Value:
    rows, columns = (call.graph.positions(call.shape, axis) for axis in (0, 1))
    return call.typed(rows.equals(columns))


@rule("item", "_local_scalar_dense", ignores=["x"])
def item(call: Call) -> Value:
    raise ModelError("a Python number depends on the values in a tensor; keep it a tensor")


@rule("to", "_to_copy", "type_as", ignores=["dtype", "other"])
def convert_type(call: Call, x: Value) -> Value:
    return call.typed(x)


@rule("clone")
def clone(call: Call, x: Value) -> Value:
    return copied(x)


@rule("alias", "contiguous", "lift_fresh", "lift_fresh_copy", "positive")
def identity(call: Call, x: Value) -> Value:
    return x


@rule("detach", "detach_", "detach_copy")
def detach(call: Call, x: Value) -> Value:
    return x.detach()
