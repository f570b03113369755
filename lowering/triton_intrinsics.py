"""What generated Triton code may call. A definition may use only those above it."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def to_bf16(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        # The interpreter truncates, so round to the nearest even by hand.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), bits | 0x400000)
        result = (rounded >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(tl.bfloat16)
    return result


@triton.jit
def from_bf16(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        bits = x.to(tl.uint16, bitcast=True).to(tl.uint32)
        result = (bits << 16).to(tl.float32, bitcast=True)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def dot_bf16(left: tl.tensor, right: tl.tensor, start: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        # The interpreter would multiply the bit patterns.
        result = tl.dot(from_bf16(left), from_bf16(right), start)
    else:
        result = tl.dot(left, right, start)
    return result


@triton.jit
def truth(comparison: tl.tensor) -> tl.tensor:
    """The interpreter would broadcast a scalar comparison in the type of its operands."""
    return tl.where(comparison, True, False)


@triton.jit
def floor_mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a - floor_mod(a, b)) // b


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = tl.where((a > b) | (a != a), a, b)
    else:
        result = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    return result


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return -maximum(-a, -b)


@triton.jit
def reduce_max(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Unlike `tl.max`, it keeps NaN."""
    if INTERPRETED:
        result = tl.max(x, axis) + tl.sum(tl.where(x != x, x, 0.0), axis)
    else:
        result = tl.reduce(x, axis, maximum)
    return result


@triton.jit
def reduce_min(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return -reduce_max(-x, axis)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the quotient cancels, so a series takes over."""
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = x * (
        1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * 62 / 2835)))
    )
    quotient = (1 - decay) / (1 + decay)
    return tl.where(square < 0.005, series, tl.where(x < 0, -quotient, quotient))


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    size = tl.exp(y * tl.log(tl.abs(x)))
    signed = tl.where(tl.floor(y / 2) * 2 == y, size, -size)
    negative = tl.where(tl.floor(y) == y, signed, float("nan"))
    return tl.where((y == 0) | (x == 1), 1.0, tl.where(x < 0, negative, size))
