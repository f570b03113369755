"""A model's files: its weights under the model's names, its tokenizer, and its outline.

What is cached needs neither PyTorch nor the model's code, so those are imported late.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.quantization import DIVISOR
from meshloom.driver.cache import cached
from meshloom.frontends import huggingface
from meshloom.frontends.failures import reported
from meshloom.frontends.huggingface import text
from meshloom.frontends.huggingface.checkpoint.hub import Files, read_json
from meshloom.frontends.huggingface.form import Form
from meshloom.llm.adapter import Adapter
from meshloom.llm.conversions import converted
from meshloom.runtime.collector import collector_paused
from meshloom.runtime.saved.folder import Chunks, Part
from meshloom.runtime.weights.checkpoint import Checkpoint, Table, Weights, combine
from meshloom.runtime.weights.encoded import Encoded
from meshloom.runtime.weights.loader import check_tensors
from meshloom.runtime.weights.schemes.decoding import decoded, untransposed, with_groups

if TYPE_CHECKING:
    from meshloom.frontends.huggingface import CausalModel

_CONFIGS = ("config*.json", "generation_config.json", "preprocessor_config.json")
_NAMED = 6
# Without these, the weight beside them would be another.
_MODIFIERS = re.compile(r"(.+?)\.(\w*(scale|zero)\w*|lora_\w+(\.\w+)*)")


@dataclass(frozen=True)
class Outline:
    """What is needed of a `CausalModel` whether or not it has to be compiled."""

    vocabulary: int
    max_tokens: int | None
    generation: dict[str, Any]
    form: Form
    sequences: Sequence[tuple[int, int, int | None]]
    """The heads, the width and the window of each tensor that grows with the tokens."""
    state_elements: int
    crossed: Sequence[tuple[int, int, int]]
    """The heads, the length and the width of each tensor that cross-attention reads."""
    names: dict[str, str]
    aliases: dict[str, str]
    conversions: dict[str, Any]
    unused: list[str]
    shapes: dict[str, tuple[int, ...]]
    transposed: list[str]

    @staticmethod
    def of(model: CausalModel) -> Outline:
        found, (names, aliases, conversions, unused) = model.survey, model.stored
        weights = names, aliases, conversions, unused, model.stored_shapes, model.transposed
        held = list(found.sequences.values()), sum(each.numel() for each in found.states.values())
        facts = found.vocabulary, model.max_tokens, model.generation, found.form
        crossed = found.crossed.tensors.values() if found.crossed else ()
        fields = *facts, *held, [(x.shape[1], x.shape[2], x.shape[3]) for x in crossed], *weights
        return Outline(*fields)

    def parts(self) -> dict[Part, Chunks]:
        return {"model.json": [json.dumps(asdict(self), default=str).encode()]}

    @staticmethod
    def read(files: Mapping[str, Path]) -> Outline:
        data = json.loads(files["model.json"].read_bytes())
        form: Any = {key: tuple(x) if isinstance(x, list) else x for key, x in data["form"].items()}
        return Outline(**data | {"form": Form(**form)})


class Pretrained:
    """The weights stay on disk. `identity` has all that the compiled model depends on."""

    def __init__(self, files: Files) -> None:
        self._folder, stored = files.folder, Checkpoint(files.checkpoint)
        self._contents = stored.contents
        self._checkpoint = decoded(stored, config := read_json(files.folder / "config.json"))
        self._trusts_code = files.trusts_code
        self._configs, self._untied = self._configs_now(), list[str]()
        self.outline = self._outlined()
        adapter = None if files.adapter is None else Adapter(files.adapter, self.outline.names)
        if untied := self._parted(adapter):
            self._untied = untied
            vars(self).pop("model", None)
            self.outline = self._outlined()
        self._check_unused()
        self._checkpoint = untransposed(self._checkpoint, config, self._transposed)
        self._plain = converted(self._checkpoint, self.outline.conversions)
        check_tensors(self.outline.shapes, self._plain)
        self.weights = with_groups(self._plain if adapter is None else self._adapted(adapter))
        self.tokenizer = _tokenizer(files.tokenizer, files.trusts_code)

    @property
    def identity(self) -> tuple[object, ...]:
        return self._configs, self._contents, self._untied

    @cached_property
    @collector_paused()
    def model(self) -> CausalModel:
        stored = self._checkpoint.names
        divisors = {n: self._checkpoint[n].shape for n in stored if n.endswith(f".{DIVISOR}")}
        options = self._untied, self._trusts_code, divisors
        model = huggingface.CausalModel.read(self._folder, stored, *options)
        # Otherwise the cache would keep this model under another's key.
        if self._configs_now() != self._configs:
            raise ModelError(f"the config in {self._folder} has changed since it was first read")
        return model

    @property
    def dtype(self) -> DType:
        """The 16-bit type in which most of the float weights are stored, or else f32."""
        counts = Counter[DType]()
        for name, shape in self.outline.shapes.items():
            stored = self._plain[name]
            counts[stored.dtype] += 0 if isinstance(stored, Encoded) else math.prod(shape)
        ((dtype, _),) = counts.most_common(1)
        return dtype if dtype.is_narrow else DType.F32

    def nbytes(self, itemsize: int) -> int:
        """About those of the weights, if the ones that are not stored quantised have this size."""
        return sum(
            math.prod(shape) * (1 if isinstance(self._plain[name], Encoded) else itemsize)
            for name, shape in self.outline.shapes.items()
        )

    @property
    def _transposed(self) -> list[str]:
        """By the checkpoint's names."""
        return [self.outline.names.get(name, name) for name in self.outline.transposed]

    def _configs_now(self) -> dict[str, str]:
        return _checksums(self._folder, _CONFIGS, self._trusts_code)

    def _outlined(self) -> Outline:
        subject = "outline", self.identity
        return cached(subject, lambda: Outline.of(self.model), Outline.parts, Outline.read)

    def _parted(self, adapter: Adapter | None) -> list[str]:
        """The tied weights that differ in the checkpoint, which transformers too leaves apart, and
        those that the adapter changes for one of their layers.
        """
        stored, names = self._checkpoint, self.outline.names
        parted = {
            other
            for other, name in self.outline.aliases.items()
            if other in stored.names and name in stored.names
            if not np.array_equal(stored[other].read(), stored[name].read())
        }
        counts, targets = Counter(names.values()), adapter.targets if adapter else ()
        return sorted(parted.union(n for n in targets if counts[names.get(n, n)] > 1))

    def _check_unused(self) -> None:
        outline = self.outline
        for name in outline.unused:
            if (found := _MODIFIERS.fullmatch(name)) and f"{found[1]}.weight" in outline.shapes:
                raise ModelError(
                    f'the checkpoint has "{name}", but its config does not say how that changes '
                    f'"{found[1]}.weight"'
                )
        if outline.unused:
            message = f"the model does not use these of its checkpoint: {_listed(outline.unused)}"
            warnings.warn(message, stacklevel=2)

    def _adapted(self, adapter: Adapter) -> Weights:
        """An adapter has the model's names, or those that it had when its checkpoint was made."""
        outline = self.outline
        older = {name: name for name in self._checkpoint.names if name not in outline.names}
        if unknown := sorted(adapter.targets - {*older, *outline.names} - {*outline.unused}):
            raise ModelError(f"the adapter is for another model: this has no {_listed(unknown)}")
        stored = adapter.merged(self._checkpoint, older, self._transposed)
        # An untied weight is a copy of another, from before the adapter changed that.
        own = {*outline.names.values()}
        copies = {
            name: self._plain[name]
            for name, source in outline.conversions.items()
            if isinstance(source, str) and source in own
        }
        weights = combine(Table(copies), converted(stored, outline.conversions))
        weights = adapter.merged(weights, outline.names, outline.transposed)
        check_tensors(outline.shapes, weights)
        return weights


def _listed(names: Sequence[str]) -> str:
    """The tensors of a numbered layer are named together."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(\.\d+\.).*", r"\1*", name), []).append(name)
    shown = [f'"{group if own[1:] else own[0]}"' for group, own in groups.items()]
    return ", ".join(shown[:_NAMED]) + f" and {len(shown) - _NAMED} more" * (len(shown) > _NAMED)


def _checksums(folder: Path, globs: Sequence[str], trusts_code: bool) -> dict[str, str]:
    """Code that may run counts too, so what it has made is found only by those who trust it."""
    globs = [*globs, *["**/*.py"] * trusts_code]
    files = sorted({file for glob in globs for file in folder.glob(glob) if file.is_file()})
    with reported(f"cannot read the files in {folder}"):
        return {
            str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest()
            for file in files
        }


def _tokenizer(folder: Path, trusts_code: bool) -> text.Tokenizer:
    """Reading it from the folder imports most of transformers and of PyTorch."""
    return cached(
        ("tokenizer", str(folder), _checksums(folder, text.FILES, trusts_code)),
        partial(text.Tokenizer, folder, trusts_code),
        lambda made: {} if made.data is None else {"tokenizer.json": [made.data]},
        lambda files: text.Tokenizer(files["tokenizer.json"].read_bytes()),
    )
