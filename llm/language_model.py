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
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.core.targets import TargetName
from meshloom.driver.cache import cached
from meshloom.driver.fitting import check_fit, explaining_limit
from meshloom.driver.options import Options, Progress
from meshloom.driver.placement_checks import warn_if_redundant
from meshloom.frontends import huggingface
from meshloom.frontends.failures import reported
from meshloom.frontends.huggingface import text
from meshloom.inspection.program import start
from meshloom.llm.generator import Generator
from meshloom.llm.prompts import check_prompt
from meshloom.llm.sampling import whole_number
from meshloom.llm.spread import Spread
from meshloom.llm.step_inputs import usual_steps
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.saved.compiled import Compiled, Decoder, save_program
from meshloom.runtime.saved.folder import Chunks, Part
from meshloom.runtime.saved.weights import resident_from
from meshloom.runtime.session.options import SessionChoice, check_kind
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

_Lowered: TypeAlias = tuple[Compiled, dict[str, Array]]
"""With the buffers that the model computes from its config, such as rotary frequencies."""


def silent(stage: str, done: int, total: int) -> None:
    pass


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

    def compile(
        self,
        context: int,
        *,
        mesh: Mesh | None = None,
        precision: Precision | str | None = None,
        target: TargetName | None = None,
        session: SessionChoice = None,
        sampling: bool = False,
        tune: bool = False,
        shard: str | None = None,
        memory_limit: int | str | None = None,
        stages: Mapping[str, int] | None = None,
        slots: int | None = None,
    ) -> Generator:
        """Compiles once for all prompts that fit `context`, by default in the stored precision."""
        options = self._settled(Options.to_run(target, precision or None, session))
        decoder = self._form(context, options, sampling, slots)
        spread = Spread.of(mesh, shard, memory_limit, stages)
        check_kind(session)

        def recompile(mesh: Mesh, *, automatic: bool = False, limited: bool = True) -> Compiled:
            limit = spread.memory_limit if limited else None
            other = Spread(mesh, automatic or spread.automatic, limit, spread.stages)
            return self._build(decoder, other, options)[0]

        with explaining_limit(recompile, spread.mesh):
            if tune:
                check_fit(recompile(spread.mesh).description, recompile, session)
                options = self._tuned(decoder, spread, options, session)
            compiled, weights = self._build(decoder, spread, options)
        step = start(compiled, weights, session, self._progress, recompile=recompile)
        return Generator(step, decoder, self.tokenizer)

    def save(
        self,
        folder: Path,
        context: int | None,
        spread: Spread,
        options: Options,
        sampling: bool,
        sharded: bool = False,
        slots: int | None = None,
    ) -> None:
        """Compiles to a saved program, without starting workers."""
        if self.tokenizer.data is None:
            raise ModelError("the model cannot be saved: its tokenizer needs code of its own")
        options = self._settled(options)
        decoder = self._form(context or self.usual_context, options, sampling, slots)
        compiled, weights = self._build(decoder, spread, options)
        resident = resident_from(compiled.description.executable, weights)
        save_program(compiled, resident, folder, sharded)

    def step(
        self, context: int, spread: Spread, options: Options
    ) -> tuple[Imported, Weights, Options]:
        """What `compile` would lower, with its weights, and the options with a precision."""
        options = self._settled(options)
        imported, computed = self._annotated(self._form(context, options), spread)
        return imported, combine(ArrayWeights(computed), self._stored), options

    @property
    def vocabulary(self) -> int:
        return self._outline.vocabulary

    def _settled(self, options: Options) -> Options:
        """The options with a precision."""
        dtype = options.precision.dtype or self._stored_dtype()
        return replace(options, precision=options.precision.changed(dtype=dtype))

    def _form(
        self, context: int, options: Options, sampling: bool = False, slots: int | None = None
    ) -> Decoder:
        """The step to compile, provided that the model can have this context."""
        outline, precision = self._outline, options.precision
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

    def _build(
        self, decoder: Decoder, spread: Spread, options: Options
    ) -> tuple[Compiled, Weights]:
        arguments = decoder, spread, options
        subject, make = ("decoder", self._identity, arguments), partial(self._lower, *arguments)
        # What a rule says shows only in the module, which then has to be made.
        is_plain = not options.precision.has_rules
        compiled, computed = cached(subject, make, _parts, _read) if is_plain else make()
        warn_if_redundant(compiled.description.executable)
        compiled = replace(compiled.changed(decoder=decoder), tokenizer=self.tokenizer.data)
        return compiled, combine(ArrayWeights(computed), self._stored)

    def _annotated(self, decoder: Decoder, spread: Spread) -> tuple[Imported, dict[str, Array]]:
        self._progress("importing", 0, 1)
        step = self._decoder(decoder.context, decoder.precision, decoder.sampling, decoder.slots)
        self._progress("importing", 1, 1)
        computed = {name: to_numpy(value) for name, value in step.weights.items()}
        imported = spread.annotated(self._model, step, decoder.slots)
        return replace(imported, modules=step.modules, aliases=step.aliases), computed

    def _lower(self, decoder: Decoder, spread: Spread, options: Options) -> _Lowered:
        from meshloom.driver.building import lower
        from meshloom.driver.marking import classified

        imported, computed = self._annotated(decoder, spread)
        return lower(imported, classified(imported, options), self._progress), computed

    def _tuned(
        self, decoder: Decoder, spread: Spread, options: Options, session: SessionChoice
    ) -> Options:
        from meshloom.driver.marking import classified
        from meshloom.driver.tuning import Trial, tune

        imported, computed = self._annotated(decoder, spread)
        trial = Trial(combine(ArrayWeights(computed), self._stored), usual_steps(decoder), session)
        tuned = tune(imported.module, classified(imported, options), trial, self._progress)
        return replace(tuned, precision=options.precision)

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


def _parts(lowered: _Lowered) -> dict[Part, Chunks]:
    compiled, computed = lowered
    return {**compiled.parts(), "weights.safetensors": array_chunks(computed)}


def _read(files: Mapping[str, Path]) -> _Lowered:
    return Compiled.read(files), read_arrays(files["weights.safetensors"])
