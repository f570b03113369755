"""A checkpoint as the model that was quantised would name it."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from meshloom.core.errors import ModelError
from meshloom.runtime.weights import steps
from meshloom.runtime.weights.checkpoint import Table, Weights, combine
from meshloom.runtime.weights.encoded import Encoded
from meshloom.runtime.weights.schemes.readers import READERS
from meshloom.runtime.weights.schemes.tensors import Tensors, refuse
from meshloom.runtime.weights.stored import InMemory
from meshloom.runtime.weights.traits import traits

# These round activations and the KV cache, which stay floats here.
_OF_ACTIVATIONS = re.compile(
    r"(\.(input|output|k|v|q|kv)_(scale(_ub)?|zero_point)|[._]activation_scale|\.qscale_act)$"
)


def decoded(checkpoint: Table, config: Mapping[str, Any]) -> Table:
    """`config` is the model's. Each quantised layer's tensors become one `Encoded` weight."""
    if not (scheme := scheme_of(config)):
        return checkpoint
    entries = checkpoint.entries
    tensors = Tensors({n: each for n, each in entries.items() if not _OF_ACTIVATIONS.search(n)})
    try:
        if (method := str(scheme.get("quant_method")).lower()) not in READERS:
            refuse(method if "quant_method" in scheme else "a method that it does not name")
        READERS[method](tensors, scheme)
    except (AttributeError, TypeError, ValueError) as error:
        raise ModelError(f"the model's quantization_config is damaged: {error}") from None
    return Table(tensors.entries)


def untransposed(checkpoint: Table, config: Mapping[str, Any], names: Collection[str]) -> Table:
    """GPTQ stores a layer as if it were linear, also where the model has these as `[in, out]`."""
    if not (scheme := scheme_of(config)) or str(scheme["quant_method"]).lower() != "gptq":
        return checkpoint
    found = {name: checkpoint.entries.get(name) for name in names}
    turned = {name: steps.transpose([x]) for name, x in found.items() if isinstance(x, Encoded)}
    return Table({**checkpoint.entries, **turned})


def scheme_of(config: Mapping[str, Any]) -> Any:
    """The part of a model's config that says how it is quantised, if it is."""
    text = config.get("text_config")
    places = (config, text) if isinstance(text, Mapping) else (config,)
    keys = ("quantization_config", "compression_config")
    return next((place[key] for place in places for key in keys if place.get(key)), None)


def with_groups(weights: Weights) -> Weights:
    """With `NAME.groups` for each reordered weight, which its kernels read beside it."""
    stored = {name: weights[name] for name in traits(weights, outliers=False)}
    groups = {
        f"{name}.groups": InMemory(each.groups)
        for name, each in stored.items()
        if isinstance(each, Encoded) and each.groups is not None
    }
    return combine(Table(groups), weights)
