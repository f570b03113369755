"""A LoRA adapter in PEFT's format, which is merged into the weights as they load."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.frontends.huggingface.checkpoint.hub import ADAPTER_CONFIG, read_json
from meshloom.runtime.arrays import Array
from meshloom.runtime.shard_map import Ranges
from meshloom.runtime.weights import steps
from meshloom.runtime.weights.checkpoint import Checkpoint, Table, Weights, combine
from meshloom.runtime.weights.stored import Block, Stored

_APPLIED = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    "target_parameters",
}
# These say which tensors the adapter has, which its file shows too, or only matter in training.
_SHOWN = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "fan_in_fan_out", "lora_dropout", "inference_mode", "task_type"),
    *("auto_mapping", "peft_version", "base_model_name_or_path", "revision", "megatron_core"),
    *("qalora_group_size", "runtime_config", "eva_config", "peft_type", "init_lora_weights"),
}
# Any other way to start also changes the base's weights, in a way that the adapter does not hold.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")

_FACTOR = re.compile(
    r"(.+?)((?:\.base_layer)*)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?"
)


class Adapter:
    """`targets` are the names of the weights that it changes or replaces."""

    def __init__(self, file: Path, names: Collection[str]) -> None:
        """`names` are those of the model's weights, in its order."""
        self._config = _read_config(file.with_name(ADAPTER_CONFIG))
        given = self._config.get("target_parameters") or []
        if not isinstance(given, list):
            raise ModelError("the adapter's target_parameters is no list of names")
        endings = tuple(f".{each}" for each in given)
        self._parameters = [name for name in names if f".{name}".endswith(endings)]
        self._factors: dict[str, dict[str, Stored]] = defaultdict(dict)
        self._replacements: dict[str, Stored] = {}
        tensors = Checkpoint(file)
        for key in tensors.names:
            name = key.removeprefix("base_model.model.")
            if found := _FACTOR.fullmatch(name):
                self._factors[self._target(found[1], found[2])][found[3]] = tensors[key]
            else:
                self._replacements[name.replace(".base_layer.", ".")] = tensors[key]
        self.targets = {*self._factors, *self._replacements}
        if not self.targets:
            raise ModelError(f"the adapter {file} holds no tensors")

    def merged(
        self, weights: Weights, names: Mapping[str, str], transposed: Collection[str]
    ) -> Weights:
        """Changes the targets among `names`, which has the name in `weights` for each."""
        changed: dict[str, Stored | str] = {}
        for target in sorted(self.targets & names.keys()):
            base = self._replacements.get(target) or weights[names[target]]
            if target in self._factors:
                base = self._updated(target, base, target in transposed)
            changed[names[target]] = base
        return combine(Table(changed), weights)

    def _target(self, module: str, wrappers: str) -> str:
        """PEFT wraps a module once for each parameter of it that it targets, the last outermost."""
        own = [name for name in self._parameters if name.rpartition(".")[0] == module]
        depth = wrappers.count(".")
        return own[-1 - depth] if depth < len(own) else f"{module}{wrappers}.weight"

    def _updated(self, target: str, base: Stored, is_transposed: bool) -> Stored:
        factors, path = self._factors[target], target.removesuffix(".weight")
        if target in self._parameters:
            path, is_transposed = target, is_transposed and len(base.shape) == 3
        wanted = {"A", "B", *["magnitude_vector"] * bool(self._config.get("use_dora"))}
        if factors.keys() != wanted:
            raise ModelError(
                f'the adapter has {sorted(factors)} for "{path}", not {sorted(wanted)}'
            )
        rank, alpha = self._setting("r", "rank", path), self._setting("lora_alpha", "alpha", path)
        experts, shape = base.shape[:-2], base.shape[-2:][:: -1 if is_transposed else 1]
        down, up, total = factors["A"], factors["B"], rank * math.prod(experts)
        if len(base.shape) not in (2, 3) or (up.shape, down.shape) != (
            (shape[0], total),
            (total, shape[1]),
        ):
            raise ModelError(
                f'the adapter does not fit "{target}", which is {steps.describe(base)}: for a '
                f"rank of {rank}, it has {steps.describe(up)} by {steps.describe(down)}"
            )
        scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        if experts:
            # The columns of B count the experts fastest, and the rows of A the rank.
            up = steps.transpose([steps.reshape([up], [shape[0], -1, *experts])], [2, 0, 1])
            down = steps.reshape([down], [*experts, -1, shape[1]])
        if is_transposed:
            swapped = [0, 2, 1] if experts else [1, 0]
            up, down = steps.transpose([down], swapped), steps.transpose([up], swapped)
        updated = _Updated(base, up, down, scale)
        if (magnitude := factors.get("magnitude_vector")) is None:
            return updated
        if experts or magnitude.shape != shape[:1]:
            raise ModelError(f'the adapter\'s magnitudes do not fit "{target}"')

        def rescaled() -> Array:
            whole, axis = updated.read(), int(not is_transposed)
            lengths = np.expand_dims(_wide(magnitude), axis)
            return np.asarray(whole * (lengths / np.linalg.norm(whole, axis=axis, keepdims=True)))

        return steps.Computed(rescaled, base.shape, DType.F32)

    def _setting(self, key: str, kind: str, path: str) -> float:
        """The first of the config's patterns that ends the layer's path decides."""
        try:
            own = (self._config.get(f"{kind}_pattern") or {}).items()
            found = (n for pattern, n in own if re.fullmatch(rf"(.*\.)?({pattern})", path))
            value = next(found, self._config.get(key, 8))
        except (re.error, AttributeError):
            raise ModelError(f"the adapter's {kind}_pattern is no table of patterns") from None
        if not isinstance(value, int | float) or (key == "r" and value <= 0):
            raise ModelError(f'the adapter\'s {key} for "{path}" cannot be {value!r}')
        return value


def _read_config(file: Path) -> dict[str, Any]:
    config = read_json(file)
    if (kind := config.get("peft_type")) != "LORA":
        raise ModelError(f"the adapter is of the type {kind}; only LORA is supported")
    for key in ("use_rslora", "use_dora"):
        if not isinstance(config.get(key), bool | None):
            raise ModelError(f"the adapter's {key} is true or false, not {config[key]!r:.60}")
    refused = [key for key, value in config.items() if value and key not in _APPLIED | _SHOWN]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    for key in refused:
        raise ModelError(
            f"the adapter has {key} = {config[key]!r:.60}, which is not supported; "
            "merge it with PEFT's merge_and_unload, and save that model"
        )
    return config


def _wide(tensor: Stored) -> Array:
    return tensor.read().astype(np.float32)


class _Updated(Stored):
    """`base + scale * up @ down`, in f32. A shard needs only its own rows and columns of them."""

    def __init__(self, base: Stored, up: Stored, down: Stored, scale: float) -> None:
        super().__init__(base.shape, DType.F32)
        self._base, self._up, self._down, self._scale = base, up, down, scale

    def piece(self, ranges: Ranges) -> Stored:
        (*experts, rows, columns), rank = ranges, [range(self._up.shape[-1])]
        factors = (
            self._up.piece([*experts, rows, rank]),
            self._down.piece([*experts, rank, columns]),
        )
        return _Updated(self._base.piece(ranges), *factors, self._scale)

    def blocks(self) -> Iterator[Block]:
        up, down = _wide(self._up) * np.float32(self._scale), _wide(self._down)
        for corner, block in self._base.blocks():
            ends = zip(corner, block.shape, strict=True)
            *experts, rows, columns = (slice(start, start + size) for start, size in ends)
            yield corner, up[*experts, rows] @ down[*experts, :, columns] + block.astype(np.float32)
