"""Mixtures of experts that do not use transformers' shared form, on the same grouped matmul."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from torch import Tensor, nn

from meshloom.frontends.huggingface.stand_ins.experts import routed


def stand_in_for(module: nn.Module) -> Callable[..., Any] | None:
    """Its `forward`, if it has one of these forms. Other code may mean another by those names."""
    if not type(module).__module__.startswith("transformers."):
        return None
    children = dict(module.named_children())
    if children.keys() == {"router", "experts", "shared_expert"}:
        return _mix_scaled_inputs if takes_copies(children["experts"]) else None
    is_flat = children.keys() == {"mlp"} and _weights(children["mlp"]) == {"w1", "v1", "w2"}
    return _mix_flat if is_flat else None


def takes_copies(experts: nn.Module) -> bool:
    """Whether stacked experts are told of no routing: each takes every token, times its share."""
    is_stacked = _weights(experts) == {"gate_up_proj", "down_proj"}
    return is_stacked and len(signature(type(experts).forward).parameters) == 2


def _weights(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_parameters(recurse=False)}


def _mix_scaled_inputs(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of all but the chosen experts are zero, and so are those experts' results."""
    experts, tokens = layer.experts, hidden_states.flatten(0, -2)
    scores, logits = layer.router(tokens)
    shares, chosen = scores.topk(layer.top_k, -1)
    gate, up = routed(tokens[:, None] * shares[..., None], experts.gate_up_proj, chosen).chunk(
        2, -1
    )
    down = routed(up * experts.act_fn(gate), experts.down_proj, chosen)
    return layer.shared_expert(tokens) + down.sum(1), logits


def _mix_flat(experts: Any, hidden_states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Each weight is one matrix, with the rows of all experts end to end."""
    mlp, tokens = experts.mlp, hidden_states.flatten(0, -2)[:, None]
    gate, up, down = (w.unflatten(0, (experts.num_experts, -1)) for w in (mlp.w1, mlp.v1, mlp.w2))
    inner = mlp.activation_fn(routed(tokens, gate.mT, chosen)) * routed(tokens, up.mT, chosen)
    mixed: Tensor = (routed(inner, down, chosen) * shares[..., None]).sum(1)
    return mixed.reshape(hidden_states.shape)
