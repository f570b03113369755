"""Compiling a Hugging Face causal language model for generation.

A model that is cached or saved is neither built nor exported, so what does that is imported late.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.driver.cache import cached
from meshloom.driver.compilation import Compilation
from meshloom.driver.options import CompileOptions, Progress, silent
from meshloom.frontends import huggingface
from meshloom.frontends.failures import reported
from meshloom.frontends.huggingface import text
from meshloom.inspection.program import compile_and_start
from meshloom.llm.generator import Generator
from meshloom.llm.placements import place_step, placement_key
from meshloom.llm.prompts import check_prompt
from meshloom.llm.sampling import whole_number
from meshloom.llm.step_inputs import usual_steps
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.saved.compiled import Compiled, Decoder
from meshloom.runtime.saved.folder import Chunks, Part
from meshloom.runtime.weights.checkpoint import ArrayWeights, Checkpoint, Table, Weights, combine
from meshloom.runtime.weights.loader import check_tensors
from meshloom.runtime.weights.safetensors_file import array_chunks, read_arrays
from meshloom.runtime.weights.steps import concatenate, stack
from meshloom.runtime.weights.stored import Stored

if TYPE_CHECKING:
    from meshloom.frontends.huggingface import CausalModel
    from meshloom.frontends.imported import Imported

# The cache grows in whole tiles of keys.
_CONTEXT_STEP = 64
SAVED_CONTEXT = 4096
MAX_SLOTS = 4096
_CONFIGS = ("config*.json", "generation_config.json")


@dataclass(frozen=True)
class _Outline:
    """What is needed of a `CausalModel` whether or not it has to be compiled."""

    vocabulary: int
    max_tokens: int | None
    stop_tokens: list[int]
    stored_names: list[str]
    aliases: dict[str, str]
    stacks: dict[str, list[list[str]]]

    def parts(self) -> dict[Part, Chunks]:
        return {"model.json": [json.dumps(asdict(self)).encode()]}

    @staticmethod
    def read(files: Mapping[str, Path]) -> _Outline:
        return _Outline(**json.loads(files["model.json"].read_bytes()))


class LanguageModel:
    """A model from a local folder or the Hub, with its tokenizer. Its weights stay on disk."""

    def __init__(self, name: str, progress: Progress = silent) -> None:
        self._folder = huggingface.locate(name, progress)
        self._progress = progress
        self._checkpoint = Checkpoint(self._folder)
        self._identity = _checksums(self._folder, _CONFIGS), self._checkpoint.contents
        self._decoder = lru_cache(1)(self._import)
        subject = "outline", self._identity
        self._outline = cached(subject, self._make_outline, _Outline.parts, _Outline.read)
        self.tokenizer = _tokenizer(self._folder)
        self._stored = _with_stacks(self._checkpoint, self._outline.stacks)
        self._check_ties()

    @property
    def usual_context(self) -> int:
        """For when the prompts are not known yet."""
        return min(SAVED_CONTEXT, self._outline.max_tokens or SAVED_CONTEXT)

    def context_for(self, prompt: Sequence[int], new_tokens: int, wanted: int | None = None) -> int:
        """`wanted`, or else room for all the tokens as far as the model's limit allows.

        Refuses a prompt that would not fit, so that no time goes into compiling for it.
        """
        enough = math.ceil((len(prompt) + new_tokens) / _CONTEXT_STEP) * _CONTEXT_STEP
        context = wanted or min(enough, self._outline.max_tokens or enough)
        check_prompt(prompt, context, self._outline.vocabulary)
        return context

    def compilation(
        self,
        context: int,
        options: CompileOptions,
        sampling: bool = False,
        slots: int | None = None,
    ) -> StepCompilation:
        """For all prompts that fit `context`, by default in the stored precision."""
        return StepCompilation(self, context, options, sampling, slots)

    def compile(
        self,
        context: int,
        options: CompileOptions,
        sampling: bool = False,
        slots: int | None = None,
    ) -> Generator:
        compilation = self.compilation(context, options, sampling, slots)
        return Generator(compile_and_start(compilation), compilation.decoder, self.tokenizer)

    @property
    def vocabulary(self) -> int:
        return self._outline.vocabulary

    def _form(
        self, context: int, precision: Precision, sampling: bool, slots: int | None
    ) -> Decoder:
        """The step to compile, provided that the model can have this context."""
        outline = self._outline
        check_context(context := whole_number("the context", context, 2), outline.max_tokens)
        assert precision.dtype is not None
        return Decoder(
            context,
            outline.vocabulary,
            tuple(outline.stop_tokens),
            precision.dtype,
            bool(sampling),
            precision.weights,
            precision.group_size,
            slots=1 if slots is None else whole_number("slots", slots, 1, MAX_SLOTS),
            truncating=bool(sampling),
        )

    def _import(
        self, context: int, dtype: DType, sampling: bool = False, slots: int = 1
    ) -> Imported:
        return huggingface.import_decoder(self._model, context, dtype, sampling, slots)

    @cached_property
    def _model(self) -> CausalModel:
        model = huggingface.CausalModel.read(self._folder, self._checkpoint.names)
        # Otherwise the cache would keep this model under another's key.
        if _checksums(self._folder, _CONFIGS) != self._identity[0]:
            raise ModelError(f"the config in {self._folder} has changed since it was first read")
        return model

    def _make_outline(self) -> _Outline:
        model = self._model
        check_tensors(model.stored_shapes, _with_stacks(self._checkpoint, model.stacks))
        stop_tokens, names = sorted(model.stop_tokens), list(model.stored_names.values())
        return _Outline(
            model.vocabulary, model.max_tokens, stop_tokens, names, model.aliases, model.stacks
        )

    def _stored_dtype(self) -> DType:
        """The 16-bit type in which most of the weights are stored, or else f32."""
        counts = Counter[DType]()
        for name in self._outline.stored_names:
            counts[self._stored[name].dtype] += math.prod(self._stored[name].shape)
        ((dtype, _),) = counts.most_common(1)
        return dtype if dtype.is_narrow else DType.F32

    def _check_ties(self) -> None:
        stored = self._checkpoint
        for other, name in self._outline.aliases.items():
            if other in stored.names and not np.array_equal(
                stored[other].read(), stored[name].read()
            ):
                raise ModelError(
                    f'the config ties "{other}" to "{name}", but they differ in the checkpoint; '
                    "set tie_word_embeddings to false in config.json"
                )


class StepCompilation(Compilation):
    """A language model's step. The cache finds it by the model's files, with no export."""

    def __init__(
        self,
        model: LanguageModel,
        context: int,
        options: CompileOptions,
        sampling: bool,
        slots: int | None,
    ) -> None:
        super().__init__(options, model._progress)
        if (asked := self.code.precision).calibrate:
            raise ModelError("calibrate: give the model as an nn.Module, with example inputs")
        precision = asked.changed(dtype=asked.dtype or model._stored_dtype())
        self.code = replace(self.code, precision=precision)
        self._model, self.decoder = model, model._form(context, precision, sampling, slots)
        placement_key(options)

    def import_with(self, options: CompileOptions) -> Imported:
        return place_step(self._model._model, self._step, options, self.decoder.slots)

    def find_weights(self) -> Weights:
        """With the buffers that the model computes from its config, such as RoPE's frequencies."""
        computed = cached(
            ("buffers", self._model._identity, self.decoder),
            lambda: {name: to_numpy(value) for name, value in self._step.weights.items()},
            lambda arrays: {"weights.safetensors": array_chunks(arrays)},
            lambda files: read_arrays(files["weights.safetensors"]),
        )
        return combine(ArrayWeights(computed), self._model._stored)

    def trial_calls(self) -> Sequence[Sequence[Array]]:
        return usual_steps(self.decoder)

    def mesh(self) -> Mesh:
        return self.options.mesh or Mesh()

    def identity(self, options: CompileOptions) -> tuple[object, ...]:
        return "decoder", self._model._identity, self.decoder, placement_key(options)

    def complete(self, compiled: Compiled) -> Compiled:
        return replace(compiled.changed(decoder=self.decoder), tokenizer=self._model.tokenizer.data)

    def save(self, folder: Path, sharded: bool = False) -> None:
        if self._model.tokenizer.data is None:
            raise ModelError("the model cannot be saved: its tokenizer needs code of its own")
        super().save(folder, sharded)

    @cached_property
    def _step(self) -> Imported:
        form = self.decoder
        self.progress("importing", 0, 1)
        step = self._model._decoder(form.context, form.precision, form.sampling, form.slots)
        self.progress("importing", 1, 1)
        return step


def check_context(context: int, most: int | None) -> None:
    if most and context > most:
        raise ModelError(f"a context of {context} exceeds the model's {most} tokens")


def _with_stacks(checkpoint: Weights, stacks: Mapping[str, list[list[str]]]) -> Weights:
    """A worker still reads only its own piece of each expert."""
    stacked: dict[str, Stored | str] = {}
    for name, runs in stacks.items():
        try:
            parts = [stack([checkpoint[each] for each in run]) for run in runs]
            stacked[name] = concatenate(parts, 1)
        except ModelError as error:
            stacked[name] = f"cannot be made of the experts: {error}"
    return combine(Table(stacked), checkpoint)


def _checksums(folder: Path, globs: Sequence[str]) -> dict[str, str]:
    files = sorted({file for glob in globs for file in folder.glob(glob) if file.is_file()})
    with reported(f"cannot read the files in {folder}"):
        return {
            str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest()
            for file in files
        }


def _tokenizer(folder: Path) -> text.Tokenizer:
    """Reading it from the folder imports most of transformers and of PyTorch."""
    return cached(
        ("tokenizer", str(folder), _checksums(folder, text.FILES)),
        partial(text.Tokenizer, folder),
        lambda made: {} if made.data is None else {"tokenizer.json": [made.data]},
        lambda files: text.Tokenizer(files["tokenizer.json"].read_bytes()),
    )
