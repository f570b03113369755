"""Rounding, division, powers and logarithms."""

import math
from functools import reduce

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.frontends.graph import Operand, Value

_MAX_MULTIPLIED_POWER = 4
_FRACTION_DEPTH = 24


def is_nan(x: Value) -> Value:
    return x.apply("not_equal", x)


def is_infinite(x: Value) -> Value:
    return abs(x).equals(math.inf) if x.dtype.is_float else is_nan(x)


def sign_bit(x: Value) -> Value:
    """Whether it is negative. The reciprocal tells -0.0 from 0.0."""
    return (x < 0) | (x.wide.like(1) / x < 0) if x.dtype.is_float else x < 0


def copy_sign(x: Value, other: Value) -> Value:
    return (-abs(x)).where(sign_bit(other), abs(x))


def flat_in(x: Value, result: Value) -> Value:
    """`result`, which gives `x` a gradient of zeros. With none, a parameter would not decay."""
    return result.with_gradient_of(lambda: result + floor(x))


def sign(x: Value) -> Value:
    return x if x.dtype is DType.BOOL else flat_in(x, x.like(x > 0) - (x < 0))


def clamp(x: Value, least: Operand | None, greatest: Operand | None) -> Value:
    """A bound of zero leaves -0.0 as it is, where a maximum may give either zero."""

    def is_zero(bound: Operand) -> bool:
        return x.dtype.is_float and isinstance(bound, int | float) and repr(float(bound)) == "0.0"

    def selected() -> Value:
        """At a bound, the whole gradient goes to `x`."""
        raised = x if least is None else x.where(x >= least, least)
        return raised if greatest is None else raised.where(raised <= greatest, greatest)

    y = x
    if least is not None:
        y = y.apply("relu") if is_zero(least) else y.apply("maximum", least)
    if greatest is not None:
        y = y.like(0).where(y > 0, y) if is_zero(greatest) else y.apply("minimum", greatest)
    return y.with_gradient_of(selected)


def floor(x: Value) -> Value:
    return x.apply("floor") if x.dtype.is_float else x


def ceil(x: Value) -> Value:
    return x.apply("ceil") if x.dtype.is_float else x


def truncate(x: Value) -> Value:
    return ceil(x).where(x < 0, floor(x))


def round_to_even(x: Value) -> Value:
    if not x.dtype.is_float:
        return x
    x = x.wide
    below = x.apply("floor")
    rest, is_odd = x - below, below > (below * 0.5).apply("floor") * 2
    return ceil(x).where((rest > 0.5) | (rest.equals(0.5) & is_odd), below)


def truncated_divide(a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        return truncate(a / b)
    quotient = a.apply("floor_divide", b)
    return quotient.where((quotient >= 0) | (quotient * b).equals(a), quotient + 1)


def truncated_remainder(a: Value, b: Value) -> Value:
    """C's `fmod`: it has the sign of `a`."""
    return a.apply("fmod", b) if a.dtype.is_float else a - truncated_divide(a, b) * b


def _has_other_sign(rest: Value, b: Value) -> Value:
    return ~rest.equals(0) & (rest < 0).apply("xor", b < 0)


def remainder(a: Value, b: Value) -> Value:
    """Python's `%`: it has the sign of `b`."""
    if not a.dtype.is_float:
        return a - a.apply("floor_divide", b) * b
    rest = a.wide.apply("fmod", b)
    return (rest + b).where(_has_other_sign(rest, b), rest)


def floor_divide(a: Value, b: Value) -> Value:
    """Python's `//`. The floor of a rounded quotient can be one too high, as in `1 // 0.1`."""
    if not a.dtype.is_float:
        return a.apply("floor_divide", b)
    a, b = a.wide, b.wide
    rest = a.apply("fmod", b)
    quotient = (a - rest) / b - _has_other_sign(rest, b)
    below = floor(quotient)
    whole = below + (quotient - below > 0.5)
    return (a / b).where(b.equals(0), copy_sign(whole, a / b).where(whole.equals(0), whole))


def power(x: Value, exponent: Operand) -> Value:
    if isinstance(exponent, int | float):
        if operator := {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}.get(exponent):
            return x.apply(operator)
        if exponent == 0:
            return flat_in(x, x.like(1).broadcast(x.shape))
        if exponent in range(1, _MAX_MULTIPLIED_POWER + 1):
            return reduce(Value.__mul__, [x.wide] * int(exponent))
    if x.dtype is DType.BOOL:
        raise ModelError("booleans have no powers")
    if not x.dtype.is_float:
        return _integer_power(x, exponent)
    is_alike = isinstance(exponent, Value) and exponent.dtype is x.dtype
    return (x if is_alike else x.wide).apply("power", exponent)


def _integer_power(x: Value, exponent: Operand) -> Value:
    """By squaring. A negative power is 0, except of 1 and -1."""
    bits, result = 8 * x.dtype.itemsize, x.like(1)
    if isinstance(exponent, int) and exponent > 0:
        bits = exponent.bit_length()
    rest, square = (exponent := x.like(exponent)), x
    for _ in range(bits):
        result = (result * square).where((rest & 1).equals(1), result)
        rest, square = rest.apply("floor_divide", 2), square * square
    return result.where((exponent >= 0) | abs(x).equals(1), 0)


def _power_of_two(count: Value) -> Value:
    """Exact for a count from 0 to 63, where it wraps around."""
    result = count.like(1)
    for bit in range(6):
        result = (result * (1 << (1 << bit))).where((count & (1 << bit)) > 0, result)
    return result


def shift_left(x: Value, count: Value) -> Value:
    """A count that is negative, or the width or more, leaves nothing."""
    count = count.cast(DType.I64)
    shifted = x.cast(DType.I64) * _power_of_two(count)
    return x.like(shifted.where((count >= 0) & (count < 64), 0))


def shift_right(x: Value, count: Value) -> Value:
    """A count that is negative, or the width or more, leaves the sign."""
    count, long = count.cast(DType.I64), x.cast(DType.I64)
    shifted = long.apply("floor_divide", _power_of_two(count))
    return x.like(shifted.where((count >= 0) & (count < 63), -long.like(long < 0)))


def logarithm(x: Value, base: int) -> Value:
    """In f64, so that after rounding it is exact at powers of the base, where users take floors."""
    return x.like(x.cast(DType.F64).apply("log") / math.log(base))


def log1p(x: Value) -> Value:
    """The last factor undoes the rounding of `1 + x`, which would otherwise swamp a small `x`."""
    x = x.wide
    shifted = x + 1
    rounded = shifted - 1
    corrected = shifted.apply("log") * x.like(1).where(rounded.equals(x), x / rounded)
    return x.where(rounded.equals(0), corrected).with_gradient_of(lambda: shifted.apply("log"))


def expm1(x: Value) -> Value:
    """Near zero, `exp(x) - 1` cancels, so it is scaled to undo the rounding of `exp(x)`."""
    x = x.wide
    grown = x.apply("exp")
    plain = grown - 1
    small = x.where(plain.equals(0), plain * (x / grown.apply("log")))
    return small.where(abs(x) < 0.5, plain).with_gradient_of(lambda: grown)


def hypot(a: Value, b: Value) -> Value:
    """Scaled by the longer side, so that no square overflows."""
    a, b = a.wide, b.wide
    long, short = abs(a).apply("maximum", abs(b)), abs(a).apply("minimum", abs(b))
    length = long.where(long.equals(0), long * ((short / long).apply("square") + 1).apply("sqrt"))
    length = a.like(math.inf).where(is_infinite(a) | is_infinite(b), length)
    return length.with_gradient_of(lambda: (a / length).detach() * a + (b / length).detach() * b)


def erfc(x: Value) -> Value:
    """`1 - erf(x)` cancels for a large `x`, where Laplace's continued fraction takes over."""
    wide = fraction = x.cast(DType.F64)
    for depth in range(_FRACTION_DEPTH, 0, -1):
        fraction = wide + wide.like(depth / 2) / fraction
    tail = (-wide * wide).apply("exp") / (fraction * math.sqrt(math.pi))
    result = x.like(tail.where(wide > 3, -wide.apply("erf") + 1))
    return result.with_gradient_of(lambda: -x.apply("erf"))
