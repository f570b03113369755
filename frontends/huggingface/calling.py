"""Calling a model for one step, in the same way whether it is being surveyed or exported."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn

from meshloom.frontends.huggingface.attention import IMPLEMENTATION
from meshloom.frontends.huggingface.cache import StepCache
from meshloom.frontends.huggingface.crossing import Crossed, decoder_arguments, encode
from meshloom.frontends.huggingface.stand_ins import rotary
from meshloom.frontends.huggingface.stand_ins.functions import substituted
from meshloom.frontends.huggingface.stand_ins.recurrent import scanning


def logits_of(
    model: nn.Module,
    tokens: Tensor,
    cache: StepCache,
    length: Tensor | None = None,
    keep: int | None = None,
    gives_positions: bool = True,
    crossed: Crossed | None = None,
    scans: bool = False,
    call: Callable[[nn.Module, dict[str, Any], StepCache], Any] | None = None,
) -> Tensor:
    """`[rows, tokens, vocabulary]`, for at least the last token, or for the last `keep`.

    With `scans`, recurrent layers take any number of tokens. `call` makes the call of a model that
    keeps state by itself.
    """
    takes, name = inspect.signature(model.forward).parameters, _cache_argument(model)
    arguments: dict[str, Any] = {"input_ids": tokens, name: cache}
    config: Any = model.config
    cache.list_layers(getattr(config.get_text_config(decoder=True), "num_hidden_layers", 0))
    if crossed is not None:
        arguments = decoder_arguments(tokens, cache, crossed, name)
    if "logits_to_keep" in takes:
        arguments["logits_to_keep"] = int(keep is None)
    with ExitStack() as undo:
        last = undo.enter_context(_keeping(model, keep))
        undo.enter_context(substituted(model))
        undo.enter_context(rotary.for_length(model, length))
        if scans:
            undo.enter_context(scanning(model, cache))
        if cache.past is None:
            undo.enter_context(_attending_by_position(model))
            if gives_positions and "position_ids" in takes:
                positions = cache.positions
                arguments["position_ids"] = positions[None] if positions.dim() == 1 else positions
        arguments |= {"use_cache": True, "return_dict": True}
        outputs = call(model, arguments, cache) if call else model(**arguments)
    return last(outputs.logits)


@contextmanager
def _keeping(model: Any, count: int | None) -> Iterator[Callable[[Tensor], Tensor]]:
    """Drops all but the last tokens before the output layer, or else through what it gives."""
    is_done = count is None

    def last(x: Tensor) -> Tensor:
        nonlocal is_done
        if is_done or count is None or x.dim() != 3:
            return x
        is_done = True
        # A slice would be traced for the examples' lengths, which are equal.
        return x.index_select(1, torch.arange(count, device=x.device) + (x.shape[1] - count))

    with ExitStack() as undo:
        if not is_done and (head := model.get_output_embeddings()) is not None:
            undo.enter_context(head.register_forward_pre_hook(lambda _, x: (last(x[0]), *x[1:])))
        yield last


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
