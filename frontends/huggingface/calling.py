"""Calling a model for one step, in the same way whether it is being surveyed or exported."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn

from meshloom.frontends.huggingface import rotary
from meshloom.frontends.huggingface.attention import IMPLEMENTATION
from meshloom.frontends.huggingface.cache import StepCache


def logits_of(
    model: nn.Module,
    tokens: Tensor,
    cache: StepCache,
    length: Tensor | None = None,
    keep: int = 1,
    gives_positions: bool = True,
) -> Tensor:
    """`[rows, tokens, vocabulary]`, for at least the last `keep` tokens, or with 0 for all."""
    takes = inspect.signature(model.forward).parameters
    # The name under which a model takes its cache changed during transformers 5.
    name = next((n for n in ("cache", "cache_params") if n in takes), "past_key_values")
    arguments: dict[str, Any] = {name: cache, "use_cache": True, "return_dict": True}
    if "logits_to_keep" in takes:
        arguments["logits_to_keep"] = keep
    with ExitStack() as undo:
        undo.enter_context(_constants_with_values())
        undo.enter_context(patch.object(torch, "rms_norm", partial(_rms_norm, torch.rms_norm)))
        undo.enter_context(rotary.for_length(model, length))
        if cache.past is None:
            undo.enter_context(_attending_by_position(model))
            if gives_positions and "position_ids" in takes:
                positions = cache.positions
                arguments["position_ids"] = positions[None] if positions.dim() == 1 else positions
        logits: Tensor = model(input_ids=tokens, **arguments).logits
    return logits


def _rms_norm(norm: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
    """At a rank of 4, PyTorch looks for the channels-last layout, and so asks if there are several
    tokens. The step would then refuse one.
    """
    normed: Tensor = norm(x[None, None] if x.dim() == 4 else x, *args, **options)
    return normed[0, 0] if x.dim() == 4 else normed


@contextmanager
def _attending_by_position(model: nn.Module) -> Iterator[None]:
    configs = (getattr(module, "config", None) for module in model.modules())
    with ExitStack() as undo:
        for config in {id(each): each for each in configs}.values():
            if isinstance(config, transformers.PreTrainedConfig):
                own = patch.object(config, "_attn_implementation_internal", IMPLEMENTATION)
                undo.enter_context(own)
        yield


@contextmanager
def _constants_with_values() -> Iterator[None]:
    """A constant that the model makes beside its weights, on the meta device, would have none."""
    make = torch.tensor

    def tensor(data: Any, *, device: Any = None, **options: Any) -> Tensor:
        made = make(data, **options)
        return made if device is None else made.to(device)

    with patch.object(torch, "tensor", tensor):
        yield
