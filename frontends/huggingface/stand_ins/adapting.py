"""What a transformers model needs in order to be exported, for only as long as that takes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import transformers
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from meshloom.core.errors import ModelError
from meshloom.frontends.huggingface.stand_ins.experts import is_experts, mix_experts
from meshloom.frontends.huggingface.stand_ins.groups import grouping
from meshloom.frontends.huggingface.stand_ins.own_experts import stand_in_for


@contextmanager
def exportable(model: nn.Module, drops_cache: bool = True) -> Iterator[None]:
    """The model gives `None` for its KV cache, its attention serves one token as well as several,
    and its experts have shapes that no data decides.

    The cache is dropped from the results, and not switched off, since the model may read it itself.
    """
    with ExitStack() as undo, grouping():
        modules = model.modules() if drops_cache else ()
        if any(isinstance(each, transformers.PreTrainedModel) for each in modules):
            undo.enter_context(model.register_forward_hook(_without_cache, with_kwargs=True))
        if ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention.sdpa_attention_forward:
            # Some models have a table of their own, which shares these entries.
            undo.enter_context(patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, sdpa=_attend))
        for module in model.modules():
            if (mix := mix_experts if is_experts(module) else stand_in_for(module)) is not None:
                undo.enter_context(patch.object(module, "forward", partial(mix, module)))
        yield


def _without_cache(model: nn.Module, args: object, kwargs: Mapping[str, Any], results: Any) -> Any:
    def dropped(cache: transformers.Cache) -> None:
        if kwargs.get("use_cache") is True:
            raise ModelError(
                "a program cannot return transformers' KV cache; leave out use_cache=True, "
                "or decode with meshloom.compile_generator, which keeps a cache on the workers"
            )

    return pytree.tree_map_only(transformers.Cache, dropped, results)


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Transformers asks if there is one token even where that changes nothing, and a program with
    a dynamic length would then refuse one.
    """
    mask, causal = attention_mask, options.get("is_causal")
    causal = mask is None and (getattr(layer, "is_causal", True) if causal is None else causal)
    if isinstance(query.shape[2], int) or causal or options.get("softcap") is not None:
        return sdpa_attention.sdpa_attention_forward(layer, query, key, value, mask, **options)
    if (bias := options.get("position_bias")) is not None:
        mask = sdpa_attention.create_position_bias_mask(bias, mask, False, query, key)
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    mixed = nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, scale=scale, enable_gqa=True
    )
    return mixed.transpose(1, 2).contiguous(), None
