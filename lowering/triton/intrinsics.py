"""What generated Triton code may call. A definition may use only those above it."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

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
def wait_for_previous_launch() -> None:
    if not INTERPRETED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def truth(comparison: tl.tensor) -> tl.tensor:
    """The interpreter would broadcast a scalar comparison in the type of its operands."""
    return tl.where(comparison, True, False)


@triton.jit
def rounds_up(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Whether `a // b` is above the floor. Tensors round towards zero, but constants round down."""
    return truth(a % b != 0) & truth(((a % b) ^ b) < 0)


@triton.jit
def floor_mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(rounds_up(a, b), a % b + b, a % b)


@triton.jit
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(rounds_up(a, b), a // b - 1, a // b)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = tl.where(a != a, a, tl.where(a > b, a, b))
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
    if INTERPRETED:
        # The interpreter has no libdevice. Near zero the quotient cancels, so a series takes over.
        wide = x.to(tl.float64)
        decay = tl.exp(-2 * tl.abs(wide))
        quotient = tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
        result = tl.where(tl.abs(x) < 1e-4, wide - wide * wide * wide / 3, quotient).to(x.dtype)
    else:
        result = libdevice.tanh(x)
    return result


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    x, y = tl.broadcast(x, y)
    if INTERPRETED:
        size = tl.exp(y.to(tl.float64) * tl.log(tl.abs(x).to(tl.float64))).to(x.dtype)
        size = tl.where(y == 0, 1.0, tl.where(tl.abs(x) == 1, 1.0, size))
        signed = tl.where(tl.floor(y / 2) * 2 == y, size, tl.where(x + 1 / x < 0, -size, size))
        fractional = tl.where(x == -float("inf"), size, tl.where(x < 0, float("nan"), size))
        result = tl.where(tl.floor(y) == y, signed, fractional)
    else:
        result = libdevice.pow(x, y)
    return result


@triton.jit
def fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """On a card, `%` subtracts a rounded product."""
    x, y = tl.broadcast(x, y)
    return x % y if INTERPRETED else libdevice.fmod(x, y)
