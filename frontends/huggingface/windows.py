"""The sliding windows of a model in the growing form, whose attention Meshloom does not replace."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor

from meshloom.frontends.huggingface.cache import is_index
from meshloom.frontends.huggingface.traces import Trace


def windows_of(
    model: Any, traces: Iterable[Trace], masks: Mapping[Tensor, int], computed: Mapping[str, Tensor]
) -> Iterator[tuple[str, int]]:
    """Each sequence of the cache whose layer hides all but its last tokens, with their number.

    `masks` are those that transformers has made for a window. A layer must read one, since a
    config may have a window that its model ignores, and transformers' own cache must drop the
    earlier keys too. Older models have the mask as one of their `computed` buffers.
    """
    dropping = _dropping_layers(model)
    made = {id(mask): window for mask, window in masks.items()}
    bands = {id(model.get_buffer(name)): _band(value) for name, value in computed.items()}
    for trace in traces:
        names = [name for name in trace.owned if not is_index(name)]
        layers = {name: int(name.partition(".")[0]) for name in names}
        given = {made[key] for key in trace.operands & made.keys()}
        own = {bands[key] for key in trace.operands & bands.keys()} - {0}
        for name, layer in layers.items():
            if dropping.get(layer) in given:
                yield name, dropping[layer]
            elif own and len({*layers.values()}) == 1:
                yield name, max(own)


def _dropping_layers(model: Any) -> dict[int, int]:
    # Code that comes with a checkpoint may have types of layer that transformers has no cache for.
    with suppress(KeyError, AttributeError):
        layers: Any = transformers.DynamicCache(config=model.config).layers
        return {n: x.sliding_window for n, x in enumerate(layers) if getattr(x, "is_sliding", 0)}
    return {}


def _band(buffer: Tensor) -> int:
    """The keys that each query sees, if this is the mask of a sliding window, and else 0."""
    if buffer.dtype != torch.bool or (mask := buffer.squeeze()).dim() != 2:
        return 0
    window, causal = int(mask[-1].sum()), torch.ones_like(mask).tril()
    return window if window < len(mask) and mask.equal(causal.triu(1 - window)) else 0
