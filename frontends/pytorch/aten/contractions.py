"""Matmuls, convolution and attention."""

import math
from collections.abc import Sequence

from meshloom.core.errors import ModelError
from meshloom.core.sizes import Size
from meshloom.frontends.composites import contractions
from meshloom.frontends.composites.einsum import einsum
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.aten.random import dropout_key
from meshloom.frontends.pytorch.table import Call, rule


@rule("linear")
def linear(call: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    return contractions.linear(call.typed(x), call.typed(weight), bias)


@rule("bilinear")
def bilinear(call: Call, input1: Value, input2: Value, weight: Value, bias: Value | None) -> Value:
    product = einsum("...i,oij,...j->...o", [input1, weight, input2])
    return product if bias is None else product + bias


@rule("matmul", "mm", "bmm", "mv")
def matmul(call: Call, x: Value, other: Value) -> Value:
    return contractions.matmul(call.typed(x), call.typed(other))


@rule("einsum", ignores=["path"])
def summed_products(call: Call, equation: str, tensors: Sequence[Value]) -> Value:
    return einsum(equation, list(map(call.typed, tensors)))


@rule("dot")
def dot(call: Call, x: Value, tensor: Value) -> Value:
    return matmul(call, x, tensor)


@rule("addmm")
def add_product(
    call: Call, x: Value, mat1: Value, other: Value, beta: float, alpha: float
) -> Value:
    return contractions.add_product(matmul(call, mat1, other), x, alpha, beta)


@rule("baddbmm")
def add_batch_product(
    call: Call, x: Value, batch1: Value, batch2: Value, beta: float, alpha: float
) -> Value:
    return add_product(call, x, batch1, batch2, beta, alpha)


@rule("addbmm")
def add_summed_products(
    call: Call, x: Value, batch1: Value, batch2: Value, beta: float, alpha: float
) -> Value:
    return contractions.add_product(einsum("bik,bkj->ij", [batch1, batch2]), x, alpha, beta)


@rule("conv1d", "conv2d", "conv3d", "convolution", ignores=["output_padding"])
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[Size] | str,
    dilation: Sequence[int],
    groups: int,
    transposed: bool = False,
) -> Value:
    """The batch dimension is optional, and one entry of a list serves every dimension."""
    if not all(isinstance(number, int) for number in (*stride, *dilation, groups)):
        raise ModelError("its stride, dilation or groups depend on a dynamic size")
    taps, lacking = weight.shape[2:], (1,) * (weight.rank - x.rank)
    strides, gaps = (tuple(each) * (len(taps) // len(each)) for each in (stride, dilation))
    if isinstance(padding, str):
        padding = [
            (n - 1) * gap // 2 * (padding == "same") for n, gap in zip(taps, gaps, strict=True)
        ]
    result = contractions.convolution(
        call.typed(x).reshape(lacking + x.shape),
        call.typed(weight),
        bias,
        call.shape[-len(taps) :],
        strides=strides,
        padding=tuple(padding) * (len(taps) // len(padding)),
        dilation=gaps,
        groups=groups,
        transposed=transposed,
    )
    return result.reshape(call.shape)


@rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", ignores=["output_padding"])
def transposed_convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[Size],
    dilation: Sequence[int],
    groups: int,
) -> Value:
    return convolution(call, x, weight, bias, stride, padding, dilation, groups, transposed=True)


@rule("scaled_dot_product_attention", ignores=["enable_gqa"])
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Value:
    width = query.shape[-1]
    if scale is None and isinstance(width, int):
        scale = 1 / math.sqrt(width or 1)
    if not isinstance(scale, int | float):
        raise ModelError("its scale depends on a dynamic size")
    seed = dropout_key(call, dropout_p) if dropout_p else None
    return contractions.attention(query, key, value, attn_mask, scale, is_causal, seed, dropout_p)
