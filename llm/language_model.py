"""Compiling a Hugging Face causal language model for generation.

A model that is cached or saved is neither built nor exported, so what does that is imported late.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from meshloom.core.convention import ByInput
from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.driver.cache import cached
from meshloom.driver.compilation import Compilation
from meshloom.driver.options import CompileOptions, Progress, silent
from meshloom.frontends import huggingface
from meshloom.inspection.program import compile_and_start
from meshloom.llm.generator import Generator
from meshloom.llm.placements import place_step, placement_key
from meshloom.llm.pretrained import Pretrained
from meshloom.llm.prompts import check_prompt
from meshloom.llm.sampling import whole_number
from meshloom.llm.step_inputs import Row, step_inputs, usual_steps
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.saved.compiled import Compiled, Decoder
from meshloom.runtime.weights.checkpoint import ArrayWeights, Weights, combine
from meshloom.runtime.weights.safetensors_file import array_chunks, read_arrays

if TYPE_CHECKING:
    from meshloom.frontends.imported import Imported

SAVED_CONTEXT = 4096
MAX_SLOTS = 4096


class LanguageModel:
    """A model from a local folder or the Hub, with its tokenizer. Its weights stay on disk."""

    def __init__(
        self,
        name: str,
        progress: Progress = silent,
        revision: str | None = None,
        adapter: str | None = None,
    ) -> None:
        self.files = huggingface.locate(name, progress, revision, adapter)
        self.pretrained, self._progress = Pretrained(self.files), progress
        self.tokenizer, self._outline = self.pretrained.tokenizer, self.pretrained.outline
        self._decoder = lru_cache(1)(self._import)

    @property
    def usual_context(self) -> int:
        """For when the prompts are not known yet."""
        return min(SAVED_CONTEXT, self._outline.max_tokens or SAVED_CONTEXT)

    def context_for(
        self, prompt: Sequence[int], new_tokens: int, wanted: int | None = None, slots: int = 1
    ) -> int:
        """`wanted`, or else room for all the tokens as far as the model's limit allows. That is a
        power of two, and at least the slot's share of the usual context, so that one compilation
        serves most prompts.

        Refuses a prompt that would not fit, so that no time goes into compiling for it.
        """
        least = max(len(prompt) + new_tokens, SAVED_CONTEXT // slots, 2)
        enough = 1 << (least - 1).bit_length()
        context = wanted or min(enough, self._outline.max_tokens or enough)
        check_prompt(prompt, context, self._outline.vocabulary)
        return context

    def compilation(
        self,
        context: int,
        options: CompileOptions,
        sampling: bool = False,
        slots: int | None = None,
        scoring: bool = False,
    ) -> StepCompilation:
        """For all prompts that fit `context`, by default in the stored precision."""
        return StepCompilation(self, context, options, sampling, slots, scoring)

    def compile(
        self,
        context: int,
        options: CompileOptions,
        sampling: bool = False,
        slots: int | None = None,
        scoring: bool = False,
    ) -> Generator:
        compilation = self.compilation(context, options, sampling, slots, scoring)
        step = compile_and_start(compilation)
        return Generator(step, compilation.decoder, self.tokenizer, self.features)

    @cached_property
    def features(self) -> huggingface.Features | None:
        """Those of a model that takes recordings."""
        return huggingface.Features(self.files.folder) if self._outline.form.source else None

    @property
    def vocabulary(self) -> int:
        return self._outline.vocabulary

    def _form(
        self, context: int, precision: Precision, sampling: bool, slots: int | None, scoring: bool
    ) -> Decoder:
        """The step to compile, provided that the model can have this context."""
        outline, form = self._outline, self._outline.form
        check_context(context := whole_number("the context", context, 2), outline.max_tokens)
        assert precision.dtype is not None
        return Decoder(
            context,
            outline.vocabulary,
            _stop_tokens(outline.generation.get("eos_token_id")),
            precision.dtype,
            bool(sampling),
            precision.weights,
            precision.group_size,
            slots=1 if slots is None else whole_number("slots", slots, 1, MAX_SLOTS),
            truncating=bool(sampling),
            scoring=bool(scoring),
            generation=json.dumps(outline.generation, default=str, sort_keys=True),
            chunk=form.chunk(context),
            growing=form.growing,
            rescaled_after=form.rescaled_after if form.rescales(context) else None,
            restarts=form.restarts and form.rescales(context),
            source=form.source,
        )

    def _import(
        self, context: int, dtype: DType, sampling: bool, slots: int, scoring: bool
    ) -> Imported:
        from meshloom.passes.precision.convert import watch_casts

        model = self.pretrained.model
        step = huggingface.import_decoder(model, context, dtype, sampling, slots, scoring)
        if self.pretrained.dtype is not DType.F16:
            watch_casts(step.module, "a value for the cache")
        return step


class StepCompilation(Compilation):
    """A language model's step. The cache finds it by the model's files, with no export."""

    judged_results = 1

    def __init__(
        self,
        model: LanguageModel,
        context: int,
        options: CompileOptions,
        sampling: bool,
        slots: int | None,
        scoring: bool,
    ) -> None:
        super().__init__(options, model._progress)
        asked = self.code.precision
        precision = asked.changed(dtype=asked.dtype or model.pretrained.dtype)
        self._model, self._pretrained = model, model.pretrained
        self.decoder = model._form(context, precision, sampling, slots, scoring)
        if asked.calibrate:
            calls = (call for text in asked.calibrate for call in self._prefill(text))
            precision = precision.changed(calibrate=tuple(calls))
        self.code = replace(self.code, precision=precision)
        placement_key(options)

    def _prefill(self, text: object) -> list[ByInput]:
        """The calls that take a text, as far as the context has room for it."""
        if not isinstance(text, str):
            raise ModelError("calibrate: a language model takes texts")
        form = self.decoder
        tokens = self._model.tokenizer.encode(text)[: form.context]
        rows = Row(0, 0, check_prompt(tokens, form.context, form.vocabulary))
        return [ByInput(step_inputs(form, [row])) for row in rows.chunks(form.chunk or len(tokens))]

    def import_with(self, options: CompileOptions) -> Imported:
        from meshloom.llm.residual_stream import narrow_residual_stream

        placed = place_step(self._pretrained.model, self._step, options, self.decoder.slots)
        narrow_residual_stream(placed.module, self._pretrained.model, self.code)
        return placed

    def find_weights(self) -> Weights:
        """With the buffers that the model computes from its config, such as RoPE's frequencies."""
        computed = cached(
            ("buffers", self._pretrained.identity, self.decoder),
            lambda: {name: to_numpy(value) for name, value in self._step.weights.items()},
            lambda arrays: {"weights.safetensors": array_chunks(arrays)},
            lambda files: read_arrays(files["weights.safetensors"]),
        )
        return combine(ArrayWeights(computed), self._pretrained.weights)

    def trial_calls(self) -> Sequence[Sequence[Array]]:
        return usual_steps(self.decoder)

    def mesh(self) -> Mesh:
        return self.options.mesh or Mesh()

    def identity(self, options: CompileOptions) -> tuple[object, ...] | None:
        if self.code.precision.calibrate:
            return None
        return "decoder", self._pretrained.identity, self.decoder, placement_key(options)

    def complete(self, compiled: Compiled) -> Compiled:
        return replace(compiled.changed(decoder=self.decoder), tokenizer=self._model.tokenizer.data)

    def save(self, folder: Path, sharded: bool = False) -> None:
        if self._model.tokenizer.data is None:
            raise ModelError("the model cannot be saved: its tokenizer needs code of its own")
        if self.decoder.source:
            raise ModelError("the model cannot be saved: its features need code of their own")
        super().save(folder, sharded)

    @cached_property
    def _step(self) -> Imported:
        form = self.decoder
        self.progress("importing", 0, 1)
        options = form.sampling, form.slots, form.scoring
        step = self._model._decoder(form.context, form.precision, *options)
        self.progress("importing", 1, 1)
        return step


def check_context(context: int, most: int | None) -> None:
    if most and context > most:
        raise ModelError(f"a context of {context} exceeds the model's {most} tokens")


def _stop_tokens(given: object) -> tuple[int, ...]:
    tokens = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(token) is int for token in tokens):
        raise ModelError(f"the model's generation config cannot have eos_token_id = {given!r:.60}")
    return tuple(sorted({*tokens}))
