"""Tensors of 8-bit integers that stand for reals. Matmuls of them accumulate in i32."""

from typing import Any

from onnx import TensorProto

from meshloom.core.dtypes import DType
from meshloom.dialects.relax.rules import resized
from meshloom.frontends.composites.arithmetic import clamp, round_to_even
from meshloom.frontends.composites.contractions import matmul
from meshloom.frontends.composites.indexing import piece
from meshloom.frontends.composites.shapes import repeat
from meshloom.frontends.graph import Value
from meshloom.frontends.onnx.ops.windows import conv
from meshloom.frontends.onnx.reading import element_type
from meshloom.frontends.onnx.table import Call, axis_of, expect, rule

_UINT8 = TensorProto.UINT8
_WINDOW = "auto_pad", "group", "kernel_shape", "pads", "strides", "dilations"


def _over(x: Value, parameter: Value, axis: int, block: int = 0) -> Value:
    """A scale or a zero point for the tensor, for each slice or for each block, to broadcast."""
    if all(size == 1 for size in parameter.shape):
        return parameter.reshape(())
    axis = axis_of(x.rank, axis)
    if block:
        return piece(repeat(parameter, axis, block), axis, 0, x.shape[axis]).fit(x.shape)
    return parameter.reshape(resized((1,) * x.rank, axis, x.shape[axis]))


def _centred(x: Value, zero: Value | None, axis: int, block: int = 0) -> Value:
    wide = x.cast(DType.I32)
    return wide if zero is None else wide - _over(x, zero, axis, block)


def _rounded(real: Value, zero: Value | None, dtype: DType) -> Value:
    expect(not dtype.is_float, f"it cannot quantise to {dtype}")
    whole = round_to_even(real.wide)
    return clamp(whole if zero is None else whole + zero, *dtype.limits).cast(dtype)


@rule("QuantizeLinear", ignores=["saturate"])
def quantize(
    call: Call,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Value:
    dtype = element_type(output_dtype or _UINT8) if zero is None else zero.dtype
    divided_in = element_type(precision) if precision else scale.dtype
    expect(divided_in.is_float, f"it cannot divide in {divided_in}")
    real = x.cast(divided_in) / _over(x, scale, axis, block_size)
    return _rounded(real, zero and _over(x, zero, axis, block_size), dtype)


@rule("DequantizeLinear")
def dequantize(
    call: Call,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    real = _over(x, scale.wide, axis, block_size) * _centred(x, zero, axis, block_size)
    return real.cast(element_type(output_dtype) if output_dtype else scale.dtype)


@rule("DynamicQuantizeLinear")
def quantize_by_range(call: Call, x: Value) -> tuple[Value, Value, Value]:
    """The function body divides by zero when all elements are zero."""
    dtype, axes = element_type(_UINT8), tuple(range(x.rank))
    least, most = (call.graph.emit(end, x, axes=axes) if axes else x for end in ("min", "max"))
    least, most = clamp(least, None, 0), clamp(most, 0, None)
    scale = x.like(1).where(most.equals(least), (most - least) / dtype.limits[1])
    zero = _rounded(-least / scale, None, dtype)
    return _rounded(x / scale, zero, dtype), scale, zero


def _by_row(a: Value, parameter: Value) -> Value:
    return parameter if parameter.rank > 1 else _over(a, parameter, -2)


def _by_column(b: Value, parameter: Value) -> Value:
    return parameter if parameter.rank > 1 else _over(b, parameter, -1)


@rule("MatMulInteger")
def integer_matmul(
    call: Call, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    left, right = a.cast(DType.I32), b.cast(DType.I32)
    return matmul(
        left if a_zero is None else left - _by_row(a, a_zero),
        right if b_zero is None else right - _by_column(b, b_zero),
    )


@rule("QLinearMatMul")
def quantized_matmul(
    call: Call,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    factor = _by_row(a, a_scale.wide) * _by_column(b, b_scale.wide) / _by_row(a, scale)
    sums = integer_matmul(call, a, b, a_zero, b_zero)
    return _rounded(factor * sums, _by_row(a, zero), zero.dtype)


@rule("ConvInteger", passes=_WINDOW)
def integer_conv(
    call: Call,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **window: Any,
) -> Value:
    return conv(call, _centred(x, x_zero, 1), _centred(w, w_zero, 0), **window)


@rule("QLinearConv", passes=_WINDOW)
def quantized_conv(
    call: Call,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    sums = conv(call, _centred(x, x_zero, 1), _centred(w, w_zero, 0), bias, **window)
    factor = x_scale.reshape(()) * _over(sums, w_scale, 1) / scale.reshape(())
    return _rounded(factor * sums, zero.reshape(()), zero.dtype)
