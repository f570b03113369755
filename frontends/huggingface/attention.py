"""The attention function that Meshloom registers with transformers.

Transformers' own branches on whether there is a single new token, which would make one graph for
prefill and another for decode. It also copies each KV head for the query heads that share it.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from meshloom.core.errors import ModelError

IMPLEMENTATION = "meshloom"

# The mask already says what these would.
_REDUNDANT = frozenset({"position_ids", "use_cache", "is_causal", "sliding_window"})


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, option in options.items():
        if name not in _REDUNDANT and option is not None and option is not False:
            raise ModelError(f'attention with "{name}" is not supported')
    if attention_mask is None or not getattr(layer, "is_causal", True):
        raise ModelError(f"{type(layer).__name__} is not causal attention")
    mixed = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attention_mask, dropout, scale=scaling, enable_gqa=True
    )
    return mixed.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
