"""Attention over a cache of fixed shapes: the functions that Meshloom registers with transformers.

Transformers' own branches on whether there is a single new token, which would make one graph for
prefill and another for decode. It also copies each KV head for the query heads that share it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import causal_mask_function

from meshloom.core.errors import ModelError
from meshloom.frontends.graph import Value
from meshloom.frontends.huggingface.cache import Queries, Unknown
from meshloom.frontends.pytorch.table import Call, Rule, add_rule

IMPLEMENTATION = "meshloom"

# The mask already says what these would, or they are not meant for attention.
_REDUNDANT = frozenset(
    {"position_ids", "use_cache", "is_causal", "sliding_window", "return_dict", "logits_to_keep"}
)


@dataclass(eq=False)
class _Mask(Unknown):
    """The model's own rule for which keys a query sees, as a function of their positions.

    It is no tensor, so a model that would do more with it than attend cannot take this form.
    """

    rule: Callable[..., Tensor]
    queries: Queries
    window: int | None
    made: dict[str, Tensor] = field(default_factory=dict)

    def over(self, keys: Tensor, values: Tensor) -> Tensor:
        """For a layer that holds these. A fixed number below the context are a ring."""
        self.queries.note_keys(keys, values, self.window)
        # A symbolic size has no hash.
        if (name := str(count := keys.shape[2])) not in self.made:
            self.made[name] = self._evaluate(count)
        return self.made[name]

    def _evaluate(self, count: int) -> Tensor:
        positions, context = self.queries.positions, self.queries.context
        queries, places = positions[..., None], torch.arange(count, device=positions.device)
        # Kernels find the end of their loop over the keys in this comparison.
        visible = places <= queries
        if self.window is not None and self.window < context:
            last = queries[..., -1:, :]
            is_ring = isinstance(count, int) and count < context
            keys = last - (last - places) % count if is_ring else places
            # No row is padded, so the rule is the same for all of them.
            visible = visible & self.rule(0, 0, queries, keys)
        return visible[None, None] if positions.dim() == 1 else visible[:, None]


def _mask(
    mask_function: Callable[..., Any],
    q_offset: object,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    **options: Any,
) -> _Mask | None:
    """Attention refuses to go without a mask, so one of another kind fails only if it is used."""
    is_plain = local_size is not None or mask_function is causal_mask_function
    if not (is_causal(options) and is_plain and attention_mask is None and not use_vmap):
        return None
    return _Mask(mask_function, q_offset, local_size) if isinstance(q_offset, Queries) else None


def is_causal(options: dict[str, Any]) -> bool:
    """Whether transformers is making a causal mask, by what it gives the function that does."""
    return "allow_is_bidirectional_skip" not in options


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, option in options.items():
        if name not in _REDUNDANT and option is not None and option is not False:
            raise ModelError(f'attention with "{name}" has no form with fixed shapes')
    if not isinstance(attention_mask, _Mask):
        raise ModelError(f"{type(layer).__name__} has no causal mask")
    mask = attention_mask.over(key, value)
    if softcap is None and s_aux is None:
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, scale=scaling, enable_gqa=True
        )
    else:
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        mixed = _extended(query, key, value, mask, s_aux, scale, softcap or 0.0)
    return mixed.transpose(1, 2).contiguous(), None


@torch.library.custom_op("meshloom::attention", mutates_args=())
def _extended(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    """`relax.attention`, with the soft cap and the sinks that PyTorch's attention lacks."""
    raise NotImplementedError("it is only traced")


@_extended.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


def _import_extended(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value,
    sinks: Value | None,
    scale: float,
    softcap: float,
) -> Value:
    given = [] if sinks is None else [sinks.reshape(query.shape[1:2])]
    options = {"scale": float(scale), "softcap": float(softcap)}
    return call.graph.emit("attention", query, key, value, mask, *given, **options)


add_rule(
    _extended._opoverload,
    Rule(_import_extended, signature(_import_extended).parameters, frozenset()),
)
transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
