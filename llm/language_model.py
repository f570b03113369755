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
from meshloom.frontends.huggingface.form import PAGE_SIZE
from meshloom.inspection.program import compile_and_start
from meshloom.llm.cache_size import tokens_at_hand
from meshloom.llm.generator import Generator
from meshloom.llm.placements import place_step, placement_key
from meshloom.llm.pretrained import Pretrained
from meshloom.llm.prompts import check_prompt
from meshloom.llm.step_inputs import Row, step_inputs, usual_steps
from meshloom.llm.step_options import StepOptions
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.saved.compiled import Compiled, Decoder
from meshloom.runtime.weights.checkpoint import ArrayWeights, Weights, combine
from meshloom.runtime.weights.safetensors_file import array_chunks, read_arrays

if TYPE_CHECKING:
    from meshloom.frontends.imported import Imported

SAVED_CONTEXT = 4096
_WITHOUT_LIMIT = 1 << 17


class LanguageModel:
    """A model from a local folder or the Hub, with its tokenizer. Its weights stay on disk."""

    def __init__(
        self,
        name: str,
        progress: Progress = silent,
        revision: str | None = None,
        adapter: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.files = huggingface.locate(name, progress, revision, adapter, trust_remote_code)
        self.pretrained, self._progress = Pretrained(self.files), progress
        self.tokenizer, self._outline = self.pretrained.tokenizer, self.pretrained.outline
        self._decoder = lru_cache(1)(self._import)

    @property
    def usual_context(self) -> int:
        """For when the prompts are not known yet."""
        return min(SAVED_CONTEXT, self._outline.max_tokens or SAVED_CONTEXT)

    def longest_context(self, options: CompileOptions, slots: int | None = None) -> int:
        """The model's limit, or the power of two for which the memory at hand has the pages."""
        context, usual = self._outline.max_tokens or _WITHOUT_LIMIT, self.usual_context
        while context > usual and not options.memory_limit:
            if context <= tokens_at_hand(self.pretrained, options, context, slots or 1):
                return context
            context = 1 << (context - 1).bit_length() >> 1
        return usual

    def context_for(self, prompt: Sequence[int], new_tokens: int, wanted: int | None = None) -> int:
        """`wanted`, or else a power of two with room for all the tokens, up to the model's limit.

        Refuses a prompt that would not fit, so that no time goes into compiling for it.
        """
        enough = 1 << (max(len(prompt) + new_tokens, 2) - 1).bit_length()
        context = wanted or min(enough, self._outline.max_tokens or enough)
        check_prompt(prompt, context, self._outline.vocabulary)
        return context

    def as_usual(self, step: StepOptions) -> StepOptions:
        """With defaults that ignore the memory: the usual context, and room for it in each slot."""
        context = step.context or min(self.usual_context, step.cache_tokens or SAVED_CONTEXT)
        whole = (step.slots or 1) * -(-context // PAGE_SIZE) * PAGE_SIZE
        return replace(step, context=context, cache_tokens=step.cache_tokens or whole)

    def compilation(self, step: StepOptions, options: CompileOptions) -> StepCompilation:
        """It may be for any machine, so the defaults are those of `as_usual`."""
        return StepCompilation(self, self.as_usual(step), options)

    def compile(self, step: StepOptions, options: CompileOptions) -> Generator:
        """For this machine, so the defaults follow its memory."""
        context, slots = step.context or self.longest_context(options, step.slots), step.slots or 1
        step = replace(step, context=min(context, step.cache_tokens or context))
        if step.cache_tokens is None and slots > 1:
            room = tokens_at_hand(self.pretrained, options, context, slots)
            step = replace(
                step, cache_tokens=max(room, context) if room < slots * context else None
            )
        compilation = self.compilation(step, options)
        program = compile_and_start(compilation)
        return Generator(program, compilation.decoder, self.tokenizer, self.features)

    @cached_property
    def features(self) -> huggingface.Features | None:
        """Those of a model that takes recordings."""
        return huggingface.Features(self.files.folder) if self._outline.form.source else None

    @property
    def vocabulary(self) -> int:
        return self._outline.vocabulary

    def _form(self, step: StepOptions, precision: Precision) -> Decoder:
        """The step to compile, provided that the model can have this context."""
        outline, form, slots = self._outline, self._outline.form, step.slots or 1
        assert step.context and step.cache_tokens and precision.dtype
        check_context(context := step.context, outline.max_tokens)
        pages = self._pages(context, slots, step.cache_tokens)
        return Decoder(
            context,
            outline.vocabulary,
            _stop_tokens(outline.generation.get("eos_token_id")),
            precision.dtype,
            bool(step.sampling),
            precision.weights,
            precision.group_size,
            slots=slots,
            truncating=bool(step.sampling),
            scoring=bool(step.scoring),
            generation=json.dumps(outline.generation, default=str, sort_keys=True),
            chunk=form.chunk(context),
            growing=form.growing,
            rescaled_after=form.rescaled_after if form.rescales(context) else None,
            restarts=form.restarts and form.rescales(context),
            source=form.source,
            recurrent=self._outline.state_elements > 0,
            pages=pages,
            page_size=PAGE_SIZE,
            samples_by_row=slots > 1 or pages > 0,
            least_pages=form.least_pages(context) if pages else 0,
        )

    def _pages(self, context: int, slots: int, cache_tokens: int) -> int:
        """Zero if all layers have rings or states, or if the cache is one sequence's alone. That
        needs no page table, unless it is to be read in part.
        """
        form, windows = self._outline.form, (window for *_, window in self._outline.sequences)
        pages = -(-cache_tokens // PAGE_SIZE)
        is_alone = slots == 1 and (pages - 1) * PAGE_SIZE < context
        has_none = all(form.capacity(window, context) < context for window in windows)
        return 0 if has_none or (is_alone and not form.least_pages(context)) else pages

    def _import(
        self, context: int, dtype: DType, sampling: bool, slots: int, scoring: bool, pages: int
    ) -> Imported:
        from meshloom.passes.precision.convert import watch_casts

        model = self.pretrained.model
        step = huggingface.import_decoder(model, context, dtype, sampling, slots, scoring, pages)
        if self.pretrained.dtype is not DType.F16:
            watch_casts(step.module, "a value for the cache")
        return step


class StepCompilation(Compilation):
    """A language model's step. The cache finds it by the model's files, with no export."""

    judged_results = 1

    def __init__(self, model: LanguageModel, step: StepOptions, options: CompileOptions) -> None:
        super().__init__(options, model._progress)
        asked = self.code.precision
        precision = asked.changed(dtype=asked.dtype or model.pretrained.dtype)
        self._model, self._pretrained = model, model.pretrained
        self.decoder = model._form(step, precision)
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

        sizes = self.decoder.context, self.decoder.slots
        placed = place_step(self._pretrained.model, self._step, options, *sizes)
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
        executable = compiled.description.executable
        states = tuple(replace(port, sparse=True) for port in executable.states)
        compiled = compiled.changed(executable=replace(executable, states=states))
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
        options = form.sampling, form.slots, form.scoring, form.pages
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
