"""A mixture of experts in shapes that do not depend on the routing."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.table import Call, Rule, add_rule


def is_experts(module: nn.Module) -> bool:
    """Whether it holds stacked experts, in the form that transformers' kernels for them share."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def mix_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Stands in for `experts.forward`. Each token has a row of experts, and one of their shares."""

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        product: Tensor = routed(x, weight if experts.is_transposed else weight.mT, top_k_index)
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
def routed(x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    """`[tokens, k or 1, in]`, by the matrices of `[experts, in, out]` that `[tokens, k]` names."""
    return (x[:, :, None] @ weight[chosen]).squeeze(2)


@routed.register_fake
def _(x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    return x.new_empty((*chosen.shape, weight.shape[2]))


def _import_routed(call: Call, x: Value, weight: Value, chosen: Value) -> Value:
    return call.graph.emit("routed_matmul", x, weight, chosen)


add_rule(
    routed._opoverload, Rule(_import_routed, signature(_import_routed).parameters, frozenset())
)
