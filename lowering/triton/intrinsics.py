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
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """For a positive `b`. Triton miscompiles `//` and `%` of a run of negative numbers, which it
    takes to be constant in the same groups as a run of positive ones. So none is ever divided.
    """
    sign = tl.where(a < 0, -1, 0)
    return ((a ^ sign) // b) ^ sign


@triton.jit
def floor_mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - floor_div(a, b) * b


@triton.jit
def floor_div_any(a: tl.tensor, b: tl.tensor, unsigned: tl.constexpr) -> tl.tensor:
    """For any operands. A zero divisor gives zero, and the least integer over -1 wraps.
    LLVM would assume that neither happens, even in lanes that are masked off.
    """
    a, b = tl.broadcast(a, b)
    dividend, divisor = tl.abs(a).to(unsigned), tl.abs(tl.where(b == 0, 1, b)).to(unsigned)
    quotient = dividend // divisor
    ceiling = tl.where(quotient * divisor == dividend, quotient, quotient + 1)
    return tl.where(b == 0, 0, tl.where((a ^ b) < 0, -ceiling.to(a.dtype), quotient.to(a.dtype)))


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = tl.where(a != a, a, tl.where(a > b, a, b))
    else:
        result = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    return result


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = tl.where(a != a, a, tl.where(a < b, a, b))
    else:
        result = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    return result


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
    if INTERPRETED:
        result = tl.min(x, axis) + tl.sum(tl.where(x != x, x, 0.0), axis)
    else:
        result = tl.reduce(x, axis, minimum)
    return result


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """In f32, `tl.exp` rounds `x * log2(e)` first, and so loses up to six bits."""
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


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
    """On a GPU, `%` subtracts a rounded product."""
    x, y = tl.broadcast(x, y)
    return x % y if INTERPRETED else libdevice.fmod(x, y)
