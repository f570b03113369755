"""The elementary functions, as inline vector code.

LLVM turns its own `exp` or `sin` of a vector into a call of the C library for each lane. These use
only IEEE arithmetic, FMAs, selects and integer operations, so a lane gets the same bits at every
vector width and on every processor. f64, `fmod`, and the sine and cosine of huge numbers do call
the C library. docs/cpu.md states the errors.

The polynomials are minimax fits of the function's relative error, by Lawson's reweighted least
squares on Chebyshev points. The f32 coefficients were rounded one at a time from the constant term,
which each table starts with, and the others fitted again after each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, log, nan

from meshloom.lowering.llvm.builder import Builder, Operand, Value, constant

# (exp(r) - 1 - r) / r², for |r| <= ln(2) / 2
_EXP = (0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870696)
# -log(1 - erf(z)) / z - 1, for 0 <= z <= 3.93
_ERF = (
    *(0.12837917, 0.63661957, 0.102776304, -0.019147823, -0.00016950349),
    *(0.001675674, -0.0006373608, 0.000118860116, -9.387763e-06),
)
# (log(1 + f) - f) / f², for sqrt(1/2) <= 1 + f <= sqrt(2)
_LOG = (
    *(-0.49999988, 0.33333325, -0.2500161, 0.20002013, -0.1660843),
    *(0.14180596, -0.132475, 0.12914729, -0.0762317),
)
# (sin(r) - r) / r³ and (cos(r) - 1) / r², as polynomials in r², for |r| <= pi / 4
_SIN = (-0.16666654, 0.008332093, -0.00019505146)
_COS = (-0.5, 0.04166664, -0.001388713, 2.441208e-05)
# log2((1 + s) / (1 - s)) / s in f64, as a polynomial in s², for |s| <= 0.1716
_LOG2 = (2.88539008179, 0.9617966733316, 0.5770835876766, 0.4116725299128, 0.3407339585166)
# 2^r in f64, for |r| <= 1/2
_EXP2 = (
    *(1.0, 0.6931471807045, 0.2402265106656, 0.05550410365988),
    *(0.009618038131967, 0.001333393505791, 0.0001546675634089, 1.519615598869e-05),
)

# Constants as sums of f32 values
_LN2 = (0.6931472, -1.9046542e-09)
_HALF_PI = (1.5707964, -4.371139e-08, -1.7151245e-15)

_ROUNDER = 1.5 * 2**23
"""Adding it rounds an f32 to an integer, which the low bits of the sum then hold."""
_SIGN = 1 << 31
_LARGEST_ANGLE = 2.0**16
"""Beyond it, three terms of pi / 2 are too few."""


def _bits(b: Builder, x: Value) -> Value:
    return b.convert("bitcast", x, "i32")


def _float(b: Builder, bits: Value) -> Value:
    return b.convert("bitcast", bits, "float")


def _fma(b: Builder, x: Operand, y: Operand, z: Operand) -> Value:
    return b.intrinsic("fma", x, y, z)


def _at_most(b: Builder, x: Value, limit: float) -> Value:
    """Keeps NaN, and is one instruction on x86."""
    return b.select(b.compare("ogt", x, limit), limit, x)


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.element)
    for coefficient in coefficients[-2::-1]:
        total = _fma(b, total, x, coefficient)
    return total


def _reduce(b: Builder, x: Value, period: Sequence[float], bias: int = 0) -> tuple[Value, Value]:
    """With `x = n * sum(period) + r`, gives an i32 whose low bits are `n + bias`, and `r`."""
    rounded = _fma(b, x, 1 / sum(period), _ROUNDER + bias)
    n = b.binary("fsub", rounded, _ROUNDER + bias)
    for term in period:
        x = _fma(b, n, -term, x)
    return _bits(b, rounded), x


def _power_of_two(b: Builder, biased_exponent: Value) -> Value:
    return _float(b, b.binary("shl", biased_exponent, 23))


def _exp(b: Builder, x: Value) -> Value:
    # 2^n is applied as two factors, which reach both subnormals and infinity. Where the result is
    # zero, n is made -254: both factors are then zero, and nothing underflows, which is slow.
    x = b.select(b.compare("olt", x, -104), -254 * log(2), _at_most(b, x, 89))
    n, r = _reduce(b, x, _LN2, bias=2 * 127)
    half = b.binary("lshr", n, 1)
    result = b.binary("fmul", _polynomial(b, r, (1, 1, *_EXP)), _power_of_two(b, half))
    return b.binary("fmul", result, _power_of_two(b, b.binary("sub", n, half)))


def _expm1(b: Builder, x: Value) -> Value:
    """exp(x) - 1, for |x| < 20, where one term of ln(2) is enough."""
    n, r = _reduce(b, x, _LN2[:1], bias=127)
    scale = _power_of_two(b, n)
    reduced = _fma(b, b.binary("fmul", r, r), _polynomial(b, r, _EXP), r)
    return _fma(b, reduced, scale, b.binary("fsub", scale, 1))


def _tanh(b: Builder, x: Value) -> Value:
    z = _at_most(b, b.intrinsic("fabs", x), 9.5)
    e = _expm1(b, b.binary("fadd", z, z))
    return b.intrinsic("copysign", b.binary("fdiv", e, b.binary("fadd", e, 2)), x)


def _erf(b: Builder, x: Value) -> Value:
    """1 - exp(-u), where u is close to a polynomial in |x| all the way from zero."""
    z = _at_most(b, b.intrinsic("fabs", x), 3.93)
    u = _fma(b, z, _polynomial(b, z, _ERF), z)
    return b.intrinsic("copysign", _expm1(b, b.negate(u)), x)


def _decompose(b: Builder, x: Value) -> tuple[Value, Value]:
    """Writes `x` as `2^e * (1 + f)`, with `1 + f` between sqrt(1/2) and sqrt(2). Gives `e` and `f`.

    Where the logarithm of `x` is infinite or NaN, `e` is that, and `f` is finite.
    """
    root_half = 0x3F3504F3
    subnormal = b.compare("olt", x, 2.0**-126)
    scaled = b.select(subnormal, b.binary("fmul", x, 2.0**23), x)
    offset = b.binary("sub", _bits(b, scaled), root_half)
    mantissa = _float(b, b.binary("add", b.binary("and", offset, 2**23 - 1), root_half))
    e = b.convert("sitofp", b.binary("ashr", offset, 23), "float")
    e = b.select(subnormal, b.binary("fsub", e, 23), e)
    e = b.select(b.compare("olt", x, inf), e, x)
    e = b.select(b.compare("oeq", x, 0), -inf, e)
    return b.select(b.compare("olt", x, 0), nan, e), b.binary("fsub", mantissa, 1)


def _log(b: Builder, x: Value) -> Value:
    e, f = _decompose(b, x)
    return _fma(b, e, log(2), _fma(b, b.binary("fmul", f, f), _polynomial(b, f, _LOG), f))


def _sine(b: Builder, x: Value, quarter_turns: int) -> Value:
    """sin(|x| + quarter_turns * pi / 2)"""
    n, r = _reduce(b, b.intrinsic("fabs", x), _HALF_PI, bias=quarter_turns)
    square = b.binary("fmul", r, r)
    sin = _fma(b, b.binary("fmul", square, r), _polynomial(b, square, _SIN), r)
    cos = _polynomial(b, square, (1, *_COS))
    even = b.compare("eq", b.binary("and", n, 1), 0)
    return _flip_sign(b, b.select(even, sin, cos), b.binary("shl", n, 30))


def _flip_sign(b: Builder, x: Value, bits: Value) -> Value:
    """Negates the lanes in which `bits` is negative."""
    return _float(b, b.binary("xor", _bits(b, x), b.binary("and", bits, _SIGN)))


def _for_any_angle(b: Builder, name: str, x: Value, result: Value) -> Value:
    """`result`, with the C library's function in the lanes where `x` is too large to reduce."""
    huge = b.compare("ogt", b.intrinsic("fabs", x), _LARGEST_ANGLE)
    helper = f"{name}.{x.suffix}"
    b.helper(helper, [x], lambda inner, angle: inner.each_lane(name, angle))

    def mended() -> Value:
        return b.select(huge, b.call(helper, x.element, x.lanes, b.pinned(x)), result)

    return b.when(b.any_lane(huge), mended, result)


def _sin(b: Builder, x: Value) -> Value:
    return _for_any_angle(b, "sinf", x, _flip_sign(b, _sine(b, x, 0), _bits(b, x)))


def _cos(b: Builder, x: Value) -> Value:
    return _for_any_angle(b, "cosf", x, _sine(b, x, 1))


def _positive_power(b: Builder, x: Value, y: Value) -> Value:
    """2^(y * log2(x)), in f64 because the exponential magnifies the logarithm's error."""
    e, f, y = (b.convert("fpext", value, "double") for value in (*_decompose(b, x), y))
    s = b.binary("fdiv", f, b.binary("fadd", f, 2))
    w = b.binary("fmul", y, _fma(b, s, _polynomial(b, b.binary("fmul", s, s), _LOG2), e))
    w = b.select(b.compare("olt", w, -200), -200, _at_most(b, w, 200))
    rounder = 1.5 * 2**52 + 1023
    rounded = b.binary("fadd", w, rounder)
    r = b.binary("fsub", w, b.binary("fsub", rounded, rounder))
    scale = b.convert(
        "bitcast", b.binary("shl", b.convert("bitcast", rounded, "i64"), 52), "double"
    )
    return b.convert("fptrunc", b.binary("fmul", _polynomial(b, r, _EXP2), scale), "float")


def _general_power(b: Builder, x: Value, y: Value) -> Value:
    """With C's special cases. What depends on a scalar operand alone is computed once."""
    size = b.intrinsic("fabs", x)
    result = _positive_power(b, size, y)
    one = b.binary("and", b.compare("oeq", size, 1), b.compare("ord", y, y))
    one = b.binary("or", one, b.binary("or", b.compare("oeq", x, 1), b.compare("oeq", y, 0)))
    result = b.select(one, 1, result)
    half = b.binary("fmul", b.intrinsic("fabs", y), 0.5)
    odd = b.compare("oeq", b.binary("fsub", half, b.intrinsic("floor", half)), 0.5)
    result = _flip_sign(b, result, b.binary("and", _bits(b, x), b.convert("sext", odd, "i32")))
    negative = b.binary("and", b.compare("olt", x, 0), b.compare("ogt", x, -inf))
    no_root = b.binary("and", negative, b.compare("une", b.intrinsic("floor", y), y))
    return b.select(no_root, nan, result)


def _rsqrt(b: Builder, x: Value) -> Value:
    return b.binary("fdiv", 1, b.intrinsic("sqrt", x))


# PyTorch's forms for a constant exponent. Its roots differ from C's `pow` at -0 and -inf.
_CONSTANT_POWERS: dict[float | None, Callable[[Builder, Value], Value]] = {
    0: lambda b, x: constant(1, x.element, x.lanes),
    1: lambda b, x: x,
    2: lambda b, x: b.binary("fmul", x, x),
    3: lambda b, x: b.binary("fmul", b.binary("fmul", x, x), x),
    -1: lambda b, x: b.binary("fdiv", 1, x),
    -2: lambda b, x: b.binary("fdiv", 1, b.binary("fmul", x, x)),
    0.5: lambda b, x: b.intrinsic("sqrt", x),
    -0.5: _rsqrt,
}


def _pow(b: Builder, x: Value, y: Value) -> Value:
    if y.number in _CONSTANT_POWERS:
        return b.splat(_CONSTANT_POWERS[y.number](b, x), max(x.lanes, y.lanes))
    return _general_power(b, x, y) if x.element == "float" else b.each_lane("pow", x, y)


def _fmod(b: Builder, x: Value, y: Value) -> Value:
    return b.each_lane("fmodf" if x.element == "float" else "fmod", x, y)


def _unary(name: str, inline: Callable[[Builder, Value], Value], b: Builder, x: Value) -> Value:
    return inline(b, x) if x.element == "float" else b.each_lane(name, x)


_INLINE = {"exp": _exp, "log": _log, "tanh": _tanh, "erf": _erf, "sin": _sin, "cos": _cos}

FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: partial(_unary, name, inline) for name, inline in _INLINE.items()},
    "pow": _pow,
    "fmod": _fmod,
    "rsqrt": _rsqrt,
}
"""By the name of the TIR op. Each takes the builder, then `float` or `double` operands."""
