"""Operators that compute each element from the same element of their operands."""

import math
from collections.abc import Callable
from functools import partial

from meshloom.core.dtypes import DType
from meshloom.core.precision import PrecisionClass
from meshloom.core.sizes import Shape, Size, product
from meshloom.dialects.relax.function import role_of
from meshloom.dialects.relax.operator import (
    FOLLOW,
    NEVER,
    TensorOp,
    expect,
    operator,
    producer,
)
from meshloom.dialects.relax.rules import broadcast_index, broadcast_shapes, common_dtype
from meshloom.dialects.relax.structural import flat_index
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.tir import terms
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.terms import (
    Buffer,
    Term,
    apply,
    const,
    index_value,
    is_less,
    select,
    widen,
)

MAX_INLINE_ELEMENTS = 16

FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
ANY = frozenset(DType)
NUMBERS = ANY - {DType.BOOL}
BITS = ANY - FLOATS
INTEGERS = NUMBERS - FLOATS
_KINDS = {
    FLOATS: "floats",
    ANY: "any type",
    NUMBERS: "numbers",
    BITS: "integers and `i1`, bit by bit",
    INTEGERS: "integers",
}


def _map(
    k: KernelBuilder, scalar: Callable[..., Term], allowed: frozenset[DType], *operands: Buffer
) -> Buffer:
    """Broadcasts the operands, and computes 16-bit floats in f32."""
    dtype = common_dtype(*operands)
    expect(dtype in allowed, f"it is not defined on {dtype}")

    def element(i: Shape) -> Term:
        value = scalar(*(widen(x[broadcast_index(x.shape, i)]) for x in operands))
        return terms.cast(value, dtype) if value.dtype.is_float else value

    return k.compute(broadcast_shapes(*(x.shape for x in operands)), element)


def _unary(
    name: str,
    precision: PrecisionClass,
    allowed: frozenset[DType],
    scalar: Callable[[Term], Term] | None = None,
) -> None:
    @operator(precision, name)
    def define(k: KernelBuilder, x: Buffer) -> Buffer:
        return _map(k, scalar or partial(apply, name), allowed, x)

    define.__doc__ = f"The function of each element, for {_KINDS[allowed]}."


def _binary(
    name: str,
    precision: PrecisionClass | Callable[[TensorOp], PrecisionClass],
    allowed: frozenset[DType],
    scalar: str | Callable[[Term, Term], Term],
    gives: str = "The function of each pair of elements",
) -> None:
    @operator(precision, name)
    def define(k: KernelBuilder, a: Buffer, b: Buffer) -> Buffer:
        return _map(k, partial(apply, scalar) if isinstance(scalar, str) else scalar, allowed, a, b)

    define.__doc__ = f"{gives}, for {_KINDS[allowed]}."


def _sigmoid(x: Term) -> Term:
    return apply("div", 1, apply("exp", -x) + 1)


def _atan(x: Term) -> Term:
    """The angle is folded below 45 degrees and halved twice, where its series converges quickly."""
    size = apply("abs", x)
    is_steep = apply("lt", 1, size)
    slope = select(is_steep, apply("div", 1, size), size)
    for _ in range(2):
        slope = slope / (apply("sqrt", slope * slope + 1) + 1)
    series: Term = const(0, x.dtype)
    for n in reversed(range(12 if x.dtype is DType.F64 else 5)):
        series = apply("sub", 1 / (2 * n + 1), series * slope * slope)
    angle = series * slope * 4
    angle = select(is_steep, apply("sub", math.pi / 2, angle), angle)
    return select(apply("lt", x, 0), -angle, select(apply("eq", x, 0), x, angle))


def _sum_class(op: TensorOp) -> PrecisionClass:
    """A sum of two whole activations is a residual, whose rounding errors would add up."""
    residual = all(
        spec_of(value) == spec_of(op.result)
        and role_of(value) != "weight"
        and not producer(value, "constant")
        for value in op.inputs
    )
    return NEVER if residual else FOLLOW


for _name in ("exp", "log", "sqrt", "rsqrt", "sin", "cos"):
    _unary(_name, NEVER, FLOATS)
for _name in ("tanh", "erf", "floor", "ceil"):
    _unary(_name, FOLLOW, FLOATS)
_unary("atan", NEVER, FLOATS, _atan)
_unary("abs", FOLLOW, NUMBERS)
_unary("negative", FOLLOW, NUMBERS, lambda x: -x)
_unary("relu", FOLLOW, NUMBERS, lambda x: select(apply("lt", x, 0), const(0, x.dtype), x))
_unary("sigmoid", FOLLOW, FLOATS, _sigmoid)
_unary("silu", FOLLOW, FLOATS, lambda x: x * _sigmoid(x))
_unary("gelu", FOLLOW, FLOATS, lambda x: x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1))
_unary(
    "gelu_tanh",
    FOLLOW,
    FLOATS,
    lambda x: x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1),
)
_unary("square", NEVER, NUMBERS, lambda x: x * x)
_unary("not", FOLLOW, BITS, lambda x: apply("xor", x, -1))

_binary("add", _sum_class, ANY, "add")
_binary("subtract", FOLLOW, NUMBERS, "sub")
_binary("multiply", FOLLOW, ANY, "mul")
_binary("divide", FOLLOW, FLOATS, "div")
_binary("floor_divide", FOLLOW, INTEGERS, "floordiv", "The quotient, rounded down")
_binary("fmod", NEVER, FLOATS, "fmod", "The exact remainder, with the sign of `a`")
_binary("power", NEVER, FLOATS, "pow")
_binary("maximum", FOLLOW, ANY, "max")
_binary("minimum", FOLLOW, ANY, "min")
_binary("and", FOLLOW, BITS, "and")
_binary("or", FOLLOW, BITS, "or")
_binary("xor", FOLLOW, BITS, "xor")
_binary("equal", NEVER, ANY, "eq", "The comparison as `i1`")
_binary("not_equal", NEVER, ANY, "ne", "The comparison as `i1`")
_binary("less", NEVER, NUMBERS, "lt", "The comparison as `i1`")
_binary("less_equal", NEVER, NUMBERS, "le", "The comparison as `i1`")


@operator(FOLLOW)
def where(k: KernelBuilder, condition: Buffer, a: Buffer, b: Buffer) -> Buffer:
    """`a` where the condition holds, and else `b`."""
    expect(condition.dtype is DType.BOOL, f"the condition must be i1, not {condition.dtype}")
    common_dtype(a, b)
    return k.compute(
        broadcast_shapes(condition.shape, a.shape, b.shape),
        lambda i: select(*(x[broadcast_index(x.shape, i)] for x in (condition, a, b))),
    )


@operator(NEVER)
def cast(k: KernelBuilder, x: Buffer, *, dtype: DType) -> Buffer:
    """`x` in another element type."""
    return k.compute(x.shape, lambda i: terms.cast(x[i], dtype))


@operator(FOLLOW)
def detach(k: KernelBuilder, x: Buffer, stand_in: Buffer | None = None) -> Buffer:
    """`x`, with no gradient. A `stand_in` gets the gradient in its place, whatever its values."""
    expect(stand_in is None or stand_in.spec == x.spec, f"the stand-in must be <{x.spec}>")
    return k.compute(x.shape, lambda i: x[i])


@operator(NEVER)
def cotangent(k: KernelBuilder, y: Buffer, *, number: int) -> Buffer:
    """Stands for a gradient that is like `y`: the one that reaches the `own_backward` of this op.

    `differentiate` puts that gradient in its place. The `number` keeps two of them apart.
    """
    return k.compute(y.shape, lambda _: const(0, y.dtype))


@operator(NEVER)
def own_backward(k: KernelBuilder, seed: Buffer, *pairs: Buffer) -> Buffer:
    """A stand-in for `detach`, whose gradient becomes the `seed`, a result of `cotangent`.

    Each of the `pairs` is a value and then its gradient, which is computed from such seeds.
    """
    sources, gradients = ([each.spec for each in pairs[start::2]] for start in (0, 1))
    expect(sources == gradients, "each value must be followed by a gradient of its type")
    return k.compute(seed.shape, lambda _: const(0, seed.dtype))


@operator(NEVER)
def constant(k: KernelBuilder, *, shape: Shape, dtype: DType, values: tuple[float, ...]) -> Buffer:
    """One value for every element, or up to 16 in row-major order. `inf` and `nan` are values."""
    expect(len(values) <= MAX_INLINE_ELEMENTS, f"over {MAX_INLINE_ELEMENTS} values need a weight")
    expect(values and len(values) in (1, product(shape)), "it needs one value, or one an element")
    low, high = dtype.limits
    fits = dtype.is_float or all(low <= value <= high and value == int(value) for value in values)
    expect(fits, f"{list(values)} are not all {dtype} values")

    def element(i: Shape) -> Term:
        result: Term = const(values[-1], dtype)
        for position in reversed(range(len(values) - 1)):
            here = is_less(flat_index(shape, i), position + 1)
            result = select(here, const(values[position], dtype), result)
        return result

    return k.compute(shape, element)


@operator(NEVER)
def arange(
    k: KernelBuilder, *, shape: Shape, dtype: DType, start: Size = 0, step: int = 1
) -> Buffer:
    """`start + step * i`. With rank 0 it gives the size `start` as a value."""
    expect(len(shape) <= 1, "its result has rank 0 or 1")
    return k.compute(shape, lambda i: terms.cast(index_value(start + step * sum(i)), dtype))
