"""Calling a model for one step, in the same way whether it is being surveyed or exported."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import transformers
from torch import Tensor, nn

from meshloom.frontends.huggingface.attention import IMPLEMENTATION
from meshloom.frontends.huggingface.cache import StepCache
from meshloom.frontends.huggingface.crossing import Crossed, decoder_arguments, encode
from meshloom.frontends.huggingface.stand_ins import rotary
from meshloom.frontends.huggingface.stand_ins.functions import substituted


def logits_of(
    model: nn.Module,
    tokens: Tensor,
    cache: StepCache,
    length: Tensor | None = None,
    keep: int = 1,
    gives_positions: bool = True,
    crossed: Crossed | None = None,
) -> Tensor:
    """`[rows, tokens, vocabulary]`, for at least the last `keep` tokens, or with 0 for all."""
    takes, name = inspect.signature(model.forward).parameters, _cache_argument(model)
    arguments: dict[str, Any] = {"input_ids": tokens, name: cache}
    if crossed is not None:
        arguments = decoder_arguments(tokens, cache, crossed, name)
    if "logits_to_keep" in takes:
        arguments["logits_to_keep"] = keep
    with ExitStack() as undo:
        undo.enter_context(substituted(model))
        undo.enter_context(rotary.for_length(model, length))
        if cache.past is None:
            undo.enter_context(_attending_by_position(model))
            if gives_positions and "position_ids" in takes:
                positions = cache.positions
                arguments["position_ids"] = positions[None] if positions.dim() == 1 else positions
        logits: Tensor = model(**arguments, use_cache=True, return_dict=True).logits
    return logits


def crossed_with(model: nn.Module, source: Tensor) -> Crossed:
    """What an encoder-decoder's cross-attention reads of each row of its source."""
    with substituted(model), rotary.for_length(model, None):
        return encode(model, source, _cache_argument(model))


def _cache_argument(model: nn.Module) -> str:
    """The name under which a model takes its cache changed during transformers 5."""
    takes = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in takes), "past_key_values")


@contextmanager
def _attending_by_position(model: nn.Module) -> Iterator[None]:
    configs = (getattr(module, "config", None) for module in model.modules())
    with ExitStack() as undo:
        for config in {id(each): each for each in configs}.values():
            if isinstance(config, transformers.PreTrainedConfig):
                own = patch.object(config, "_attn_implementation_internal", IMPLEMENTATION)
                undo.enter_context(own)
        yield
