"""The operations on terms as LLVM instructions, for any number of lanes.

In a register, a 16-bit float is the f32 of the same value. No instruction that is written here can
trap or give poison, so any of them may run for a lane or an iteration that is then dropped.
"""

import math

from meshloom.core.dtypes import DType
from meshloom.lowering.llvm.builder import Builder, Value, constant
from meshloom.lowering.llvm.math import FUNCTIONS

_FLOAT_BINARY = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_INTRINSICS = {"abs": "fabs", "ceil": "ceil", "floor": "floor", "sqrt": "sqrt"}
_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}
_INTEGER_PREDICATES = {"eq": "eq", "ne": "ne", "lt": "slt", "le": "sle"}


def register_type(dtype: DType) -> str:
    if dtype.is_float:
        return "double" if dtype is DType.F64 else "float"
    return "i1" if dtype is DType.BOOL else f"i{8 * dtype.itemsize}"


def memory_type(dtype: DType) -> str:
    is_bits = dtype.is_narrow or dtype is DType.BOOL
    return f"i{8 * dtype.itemsize}" if is_bits else register_type(dtype)


def from_memory(b: Builder, value: Value, dtype: DType) -> Value:
    if dtype is DType.BF16:
        return b.convert("bitcast", b.binary("shl", b.convert("zext", value, "i32"), 16), "float")
    if dtype is DType.F16:
        return b.convert("fpext", b.convert("bitcast", value, "half"), "float")
    return b.compare("ne", value, 0) if dtype is DType.BOOL else value


def to_memory(b: Builder, value: Value, dtype: DType) -> Value:
    if dtype is DType.BF16:
        return b.convert("trunc", b.binary("lshr", b.convert("bitcast", value, "i32"), 16), "i16")
    if dtype is DType.F16:
        return b.convert("bitcast", b.convert("fptrunc", value, "half"), "i16")
    return b.convert("zext", value, "i8") if dtype is DType.BOOL else value


def rounded(b: Builder, value: Value, dtype: DType) -> Value:
    """To the nearest value of a 16-bit type, with ties to even. Other types need nothing."""
    if dtype is DType.F16:
        return b.convert("fpext", b.convert("fptrunc", value, "half"), "float")
    if dtype is not DType.BF16:
        return value
    bits = b.convert("bitcast", value, "i32")
    half = b.binary("add", b.binary("and", b.binary("lshr", bits, 16), 1), 0x7FFF)
    nearest = b.convert("bitcast", b.binary("and", b.binary("add", bits, half), -65536), "float")
    return b.select(b.compare("uno", value, value), math.nan, nearest)


def convert(b: Builder, value: Value, source: DType, target: DType) -> Value:
    element, is_unsigned = register_type(target), source in (DType.BOOL, DType.U8)
    if target.is_float:
        if not source.is_float:
            value = b.convert("uitofp" if is_unsigned else "sitofp", value, element)
        elif value.element != element:
            value = b.convert("fpext" if target is DType.F64 else "fptrunc", value, element)
        return value if source.itemsize == 1 else rounded(b, value, target)
    if source.is_float:
        whole = b.convert("fptosi", value, "i64" if target is DType.I64 else "i32")
        value = b.pure(f"freeze {whole}", whole.element, whole.lanes, whole)
    if value.element == element:
        return value
    if int(value.element[1:]) > int(element[1:]):
        return b.convert("trunc", value, element)
    return b.convert("zext" if is_unsigned else "sext", value, element)


def floor_divide(b: Builder, left: Value, right: Value) -> Value:
    """Division by zero gives zero, and the least integer over -1 wraps around."""
    if right.number is not None and right.number > 0:
        if int(right.number).bit_count() == 1:
            return b.binary("ashr", left, int(right.number).bit_length() - 1)
        sign = b.binary("ashr", left, int(left.element[1:]) - 1)
        return b.binary("xor", b.binary("udiv", b.binary("xor", left, sign), right), sign)
    traps = b.compare("ult", b.binary("add", right, 1), 2)
    divisor = b.select(traps, 1, right)
    quotient = b.binary("sdiv", left, divisor)
    rest = b.binary("sub", left, b.binary("mul", quotient, divisor))
    differ = b.compare("slt", b.binary("xor", rest, divisor), 0)
    rounds_up = b.binary("and", differ, b.compare("ne", rest, 0))
    floored = b.binary("add", quotient, b.convert("sext", rounds_up, left.element))
    return b.select(traps, b.binary("mul", left, right), floored)


def dot_of_halves(b: Builder, left: Value, right: Value) -> Value:
    """In the form that LLVM selects as one instruction, such as `pmaddwd`."""
    left, right = b.alike(left, right)
    count = 2 * left.lanes
    halves = (b.pure(f"bitcast {v} to <{count} x i16>", "i16", count, v) for v in (left, right))
    products = b.binary("mul", *(b.convert("sext", each, "i32") for each in halves))
    if count == 2:
        return b.binary("add", b.extract(products, 0), b.extract(products, 1))
    return b.binary("add", *(b.shuffle(products, None, range(n, count, 2)) for n in (0, 1)))


def _extreme(b: Builder, op: str, left: Value, right: Value) -> Value:
    """NaN wins. LLVM's own `maximum` takes twice the instructions on x86, to order the zeros."""
    if left.number is None and right.number is not None:
        left, right = right, left
    picked = b.select(b.compare("ogt" if op == "max" else "olt", left, right), left, right)
    if left.number is not None and not math.isnan(left.number):
        return picked
    return b.select(b.compare("uno", left, left), left, picked)


def operate(b: Builder, op: str, *args: Value) -> Value:
    """Any operation but a conversion or a select, without the rounding to a 16-bit type."""
    first = args[0]
    if op in _FLOAT_PREDICATES:
        return b.compare((_FLOAT_PREDICATES if first.is_float else _INTEGER_PREDICATES)[op], *args)
    if not first.is_float:
        return _on_integers(b, op, *args)
    if op in _FLOAT_BINARY:
        return b.binary(_FLOAT_BINARY[op], *args)
    if op in _FLOAT_INTRINSICS:
        return b.intrinsic(_FLOAT_INTRINSICS[op], first)
    if op in ("min", "max"):
        return _extreme(b, op, *args)
    return b.negate(first) if op == "neg" else FUNCTIONS[op](b, *args)


def _on_integers(b: Builder, op: str, *args: Value) -> Value:
    first = args[0]
    if op == "floordiv":
        return floor_divide(b, *args)
    if op in ("min", "max"):
        return b.intrinsic(f"s{op}", *args)
    if op == "abs":
        return b.intrinsic("smax", first, b.binary("sub", 0, first))
    if op in ("shl", "shr"):
        most, amount = int(first.element[1:]) - 1, args[1].number
        within = b.binary("and", args[1], most) if amount is None else int(amount) & most
        return b.binary("shl" if op == "shl" else "ashr", first, within)
    return b.binary(op, *args)


def number(value: float, dtype: DType) -> Value:
    return constant(value, register_type(dtype))
