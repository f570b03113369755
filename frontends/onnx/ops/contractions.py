"""Matmuls and attention."""

import math
import re
from typing import Any

from meshloom.core.dtypes import DType
from meshloom.frontends.composites import contractions
from meshloom.frontends.composites.einsum import einsum
from meshloom.frontends.composites.shapes import concat, moved
from meshloom.frontends.graph import Value
from meshloom.frontends.onnx.reading import element_type
from meshloom.frontends.onnx.table import Call, expect, rule

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"


@rule("MatMul")
def matmul(call: Call, a: Value, b: Value) -> Value:
    expect(a.rank and b.rank, "it takes no scalars")
    return contractions.matmul(a, b)


@rule("Gemm")
def gemm(
    call: Call,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Value:
    expect(b.rank == 2 and (a.rank == 2 or (a.rank and call.version >= 29)), "it takes matrices")
    a = moved(a, a.rank - 1, a.rank - 2) if transA and a.rank > 1 else a
    product = contractions.linear(a, b) if transB else contractions.matmul(a, b)
    if not a.dtype.is_float and (alpha % 1 or beta % 1):
        product = product.cast(DType.F64)
    expect(c is None or c.rank <= product.rank, "its third input has too many dimensions")
    if c is None:
        return product if alpha == 1 else product.wide * alpha
    return contractions.add_product(product, c.aligned(product.shape), alpha, beta)


@rule("Einsum")
def einsum_(call: Call, *operands: Value, equation: str) -> Value:
    terms, _, output = equation.replace(" ", "").partition("->")
    problem = f'the equation "{equation}" does not fit its inputs'
    expect(re.fullmatch(rf"{_TERM}(,{_TERM})*>{_TERM}", f"{terms}>{output}"), problem)
    labels = output.replace("...", "")
    expect(set(labels) <= set(terms) and len(set(labels)) == len(labels), problem)
    expect(terms.count(",") == len(operands) - 1, problem)
    for term, x in zip(terms.split(","), operands, strict=True):
        expect(len(term) - len("...") <= x.rank if "..." in term else len(term) == x.rank, problem)
    return einsum(equation, operands)


def _by_head(x: Value, heads: int) -> Value:
    batch, tokens, width = x.shape
    return x.reshape((batch, tokens, heads, width // heads)).transpose((0, 2, 1, 3))


@rule("Attention")
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softmax_precision: int = 1,
) -> Any:
    """What `relax.attention` computes. The function body has the rest, such as soft caps."""
    is_flat, past = query.rank == 3, 0 if past_key is None else past_key.shape[2]
    is_exact = element_type(softmax_precision).itemsize <= query.dtype.wide.itemsize
    if call.wants(3) or lengths is not None or value.dtype is not query.dtype or not is_exact:
        return NotImplemented
    expect((past_key is None) == (past_value is None), "it needs both past keys and past values")
    if is_flat:
        expect(q_num_heads > 0 and kv_num_heads > 0, "it needs the numbers of heads")
        query = _by_head(query, q_num_heads)
        key, value = _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    if past_key is not None and past_value is not None:
        key, value = concat([past_key, key], 2), concat([past_value, value], 2)
    scores, example = (*query.shape[:-1], key.shape[2]), call.graph.assumptions.example
    if mask is not None:
        is_whole = mask.rank and example(mask.shape[-1]) == example(scores[-1])
        if not is_whole or not (mask.dtype.is_float or mask.dtype is DType.BOOL):
            return NotImplemented
        mask = mask.fit((*mask.shape[:-1], scores[-1]))
    if is_causal and past != 0:
        seen = call.graph.positions(scores, 3) <= call.graph.positions(scores, 2) + past
        hidden = -math.inf if mask is not None and mask.dtype.is_float else 0
        mask = seen if mask is None else mask.where(seen, hidden)
    scale = call.folder.static(query.shape[-1]) ** -0.5 if scale is None else scale
    result = contractions.attention(query, key, value, mask, scale, bool(is_causal) and past == 0)
    if is_flat:
        batch, heads, tokens, width = result.shape
        result = result.transpose((0, 2, 1, 3)).reshape((batch, tokens, heads * width))
    return result, key, value
