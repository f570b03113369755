"""An encoder-decoder's cross-attention, whose keys and values are made once and then cached."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from meshloom.core.errors import ModelError
from meshloom.frontends.huggingface.cache import StepCache


class Crossed(NamedTuple):
    """Each layer's keys and values by name, as `[rows, heads, length, width]`, and the width of
    the encoder's result.
    """

    tensors: Mapping[str, Tensor]
    width: int


class _First(StepCache):
    """For a first step. It notes what it is given."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__(positions, 1, 0)
        self.given: dict[str, Tensor] = {}

    def append(self, name: str, new: Tensor) -> Tensor:
        self.given[name] = new
        return new

    def recall(self, name: str) -> NoReturn:
        raise ModelError("its decoder has a recurrent state")


class _Both(transformers.EncoderDecoderCache):
    def __init__(self, own: Any, cross: Any, filled: Mapping[int, bool]) -> None:
        self.self_attention_cache, self.cross_attention_cache = own, cross
        self.is_updated = dict(filled)

    def __bool__(self) -> bool:
        return True


def encode(model: Any, source: Tensor, cache_argument: str) -> Crossed:
    """The model's own code makes the keys in a first step, of which nothing else is used."""
    tokens = torch.zeros((source.shape[0], 1), dtype=torch.int64, device=source.device)
    own, cross = _First(tokens), _First(tokens)
    inputs = {model.main_input_name: source, cache_argument: _Both(own, cross, {})}
    results = model(**inputs, decoder_input_ids=tokens, use_cache=True, return_dict=True)
    if not cross.given:
        raise ModelError("it does not cache the keys of its cross-attention")
    return Crossed(cross.given, results.encoder_last_hidden_state.shape[-1])


def decoder_arguments(
    tokens: Tensor, cache: StepCache, crossed: Crossed, cache_argument: str
) -> dict[str, Any]:
    """Once the keys are cached, a decoder needs only the shape of the encoder's result."""
    layers: dict[int, SimpleNamespace] = {}
    for name, tensor in crossed.tensors.items():
        layer, _, kind = name.partition(".")
        setattr(layers.setdefault(int(layer), SimpleNamespace()), kind, tensor)
    some = next(iter(crossed.tensors.values()))
    # A model that reads it after all gets logits that are refused, and not wrong ones.
    hidden: Any = some.new_full((1, some.shape[2], crossed.width), torch.nan)
    return {
        "decoder_input_ids": tokens,
        "encoder_outputs": BaseModelOutput(last_hidden_state=hidden),
        cache_argument: _Both(cache, SimpleNamespace(layers=layers), dict.fromkeys(layers, True)),
    }
