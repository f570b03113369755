"""A mixture of experts in shapes that do not depend on the routing."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Size, minimum
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.table import Call, Rule, add_rule

_TILE_ROWS = 64


def is_experts(module: nn.Module) -> bool:
    """Whether it holds stacked experts, in the form that transformers' kernels for them share."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def mix_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Stands in for `experts.forward`. Each token has a row of experts, and one of their shares."""

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        product: Tensor = _routed(x, weight if experts.is_transposed else weight.mT, top_k_index)
        if not experts.has_bias:
            return product
        return product + nn.functional.embedding(top_k_index, getattr(experts, f"{name}_bias"))

    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    up = project(hidden_states[:, None], "gate_up_proj" if experts.has_gate else "up_proj")
    down = project(activate(up), "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        rows = down.flatten(0, 1), top_k_index.flatten()
        down = experts._apply_post_expert_norm(*rows).reshape(down.shape)
    return (down * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


@torch.library.custom_op("meshloom::routed_product", mutates_args=())
def _routed(x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    """`[tokens, k or 1, in]`, by the matrices of `[experts, in, out]` that `[tokens, k]` names."""
    return (x[:, :, None] @ weight[chosen]).squeeze(2)


@_routed.register_fake
def _(x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    return x.new_empty((*chosen.shape, weight.shape[2]))


def _import_routed(call: Call, x: Value, weight: Value, chosen: Value) -> Value:
    """The first few tokens, which are all there are in decoding, each read their own experts.
    The rest are grouped by expert, so that a tile of them shares each weight that is read.
    """
    (count, k), experts = chosen.shape, weight.shape[0]
    few: Size = experts // k
    if isinstance(count, int) and isinstance(few, int):
        return (_by_own if count <= few else _grouped)(x, weight, chosen)
    few = minimum(count, few)
    first = _by_own(x.slice(0, 0, few), weight, chosen.slice(0, 0, few))
    rest = _grouped(x.slice(0, few, count - few), weight, chosen.slice(0, few, count - few))
    return call.graph.emit("concat", first, rest, axis=0)


def _by_own(x: Value, weight: Value, chosen: Value) -> Value:
    emit, rows = x.graph.emit, x.reshape((*x.shape[:2], 1, x.shape[2]))
    product = emit("matmul", rows, emit("take", weight, chosen))
    return product.reshape((*chosen.shape, weight.shape[2]))


def _grouped(x: Value, weight: Value, chosen: Value) -> Value:
    """One grouped matmul. Each expert's tokens fill whole tiles of rows, in their order.

    There are tiles enough for any routing. A mask hides the rows that stay empty, and the
    schedules skip those.
    """
    graph, (count, k), (experts, width, columns) = x.graph, chosen.shape, weight.shape
    emit, pairs, height = graph.emit, count * k, _TILE_ROWS
    tiles = minimum(pairs, pairs // height + experts)

    def numbers(length: Size) -> Value:
        return emit("arange", shape=(length,), dtype=DType.I64)

    routes = chosen.cast(DType.I64).reshape((pairs, 1))
    hits = routes.equals(numbers(experts)).cast(DType.I64)
    loads = emit("sum", hits, axes=(0,))
    needed = (loads + (height - 1)).apply("floor_divide", height)
    firsts = emit("cumsum", needed, axis=0) - needed
    places = emit("cumsum", hits, axis=0) + (firsts * height - 1)
    slots = emit("take_along", places, routes, axis=1).reshape((pairs,))

    within = numbers(tiles).reshape((tiles, 1)) - firsts
    is_own = ((within >= 0) & (within < needed)).cast(DType.I64)
    owners = emit("sum", is_own * numbers(experts), axes=(1,))
    filled = emit("sum", is_own * (loads - within * height), axes=(1,), keepdims=True)

    sources = numbers(pairs).apply("floor_divide", k) if x.shape[1] == 1 else numbers(pairs)
    sources = emit("scatter", numbers(tiles * height) * 0, slots, sources, axis=0)
    rows = emit("take", x.reshape((count * x.shape[1], width)), sources.reshape((tiles, height)))
    products = emit("matmul", rows, emit("take", weight, owners))
    products = products.where((numbers(height) < filled).reshape((tiles, height, 1)), 0)
    return emit("take", products.reshape((tiles * height, columns)), slots.reshape((count, k)))


add_rule(
    _routed._opoverload, Rule(_import_routed, signature(_import_routed).parameters, frozenset())
)
