"""A saved language model, which stands in for a `LanguageModel`, and opening either kind."""

from collections.abc import Sequence
from pathlib import Path

from meshloom.core.errors import ModelError
from meshloom.core.memory import parse_limit
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.driver.fitting import expected_sizes
from meshloom.driver.options import CompileOptions, Progress
from meshloom.driver.placement_checks import check_memory, fullest_worker
from meshloom.frontends.huggingface import Tokenizer
from meshloom.inspection.program import start
from meshloom.llm.generator import Generator
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.prompts import check_prompt
from meshloom.llm.step_options import StepOptions
from meshloom.runtime.saved.compiled import read_program
from meshloom.runtime.saved.folder import is_saved
from meshloom.runtime.session.program import folder_at


class SavedModel:
    """Its options were fixed when it was compiled, so it refuses any that differ."""

    def __init__(self, folder: Path, progress: Progress) -> None:
        self._folder, self._progress = folder, progress
        self._compiled, self._weights = read_program(folder)
        decoder, tokenizer = self._compiled.description.decoder, self._compiled.tokenizer
        if decoder is None or tokenizer is None:
            raise ModelError(f"{folder} is no language model; call it with `meshloom run`")
        self._decoder, self.usual_context = decoder, decoder.context
        self.tokenizer, self.features = Tokenizer(tokenizer), None

    def longest_context(self, options: CompileOptions, slots: int | None = None) -> int:
        return self._decoder.context

    def as_usual(self, step: StepOptions) -> StepOptions:
        return step

    def context_for(self, prompt: Sequence[int], new_tokens: int, wanted: int | None = None) -> int:
        self._expect("--context", wanted, self._decoder.context)
        check_prompt(prompt, self._decoder.context, self._decoder.vocabulary)
        return self._decoder.context

    def compile(self, step: StepOptions, options: CompileOptions) -> Generator:
        """Only loads it. It scores a text with or without `scoring`."""
        executable = self._compiled.description.executable
        self._expect("--context", step.context, self._decoder.context)
        self._expect("--slots", step.slots, self._decoder.slots)
        if (tokens := step.cache_tokens) is not None and self._decoder.pages:
            size = self._decoder.page_size
            given, saved = self._decoder.pages_for(tokens) * size, self._decoder.pages * size
            self._expect("--cache-tokens", given, saved)
        else:
            self._expect("--cache-tokens", tokens, self._decoder.slots * self._decoder.context)
        self._expect("--mesh", options.mesh and _flag(options.mesh), _flag(executable.mesh))
        wanted = Precision.of(options.precision)
        self._expect("--precision", wanted.dtype, self._decoder.precision)
        self._expect("--weights-dtype", wanted.weights, self._decoder.weights or "none")
        self._expect("--group-size", wanted.group_size, self._decoder.group_size or "none")
        if wanted.changed(weights=None, group_size=None) != Precision(wanted.dtype):
            raise ModelError(f"{self._folder} has its precision already; give at most its types")
        self._expect("--target", options.target, executable.target)
        if options.shard is not None:
            raise ModelError(f"{self._folder} is sharded already; leave out --shard")
        if options.stages:
            raise ModelError(f"{self._folder} has its stages already; leave out --stages")
        if options.memory_limit is not None:
            held = fullest_worker(executable, expected_sizes(self._compiled.description))
            check_memory(held, parse_limit(options.memory_limit))
        if options.tune:
            raise ModelError(
                f"{self._folder} is compiled already; tune the model, then compile it again"
            )
        if step.sampling and not self._decoder.sampling:
            raise ModelError(
                f"{self._folder} takes no temperature; compile the model again with --sampling"
            )
        program = start(self._compiled, self._weights, options.session, self._progress)
        return Generator(program, self._decoder, self.tokenizer)

    def _expect(self, flag: str, given: object, saved: object) -> None:
        if given not in (None, saved):
            raise ModelError(
                f"{self._folder} was compiled with {flag} {saved}, not {given}; "
                "leave that out, or compile the model again"
            )


def _flag(mesh: Mesh) -> str:
    """One text for all the meshes that give a language model the same workers."""
    stages, width = mesh.stage_count, mesh.of_stage.size
    return ",".join([f"pp={stages}"] * (stages > 1) + [f"tp={width}"] * (width > 1 or stages == 1))


def open_model(
    name: str,
    progress: Progress,
    revision: str | None = None,
    adapter: str | None = None,
    trust_remote_code: bool = False,
) -> LanguageModel | SavedModel:
    """`name` is a saved program, a Hugging Face folder, or a name on the Hub."""
    if not (name and is_saved(folder := folder_at(name))):
        return LanguageModel(name, progress, revision, adapter, trust_remote_code)
    if revision is not None or adapter is not None:
        raise ModelError(f"{name} is compiled already, so it takes no revision and no adapter")
    return SavedModel(folder, progress)
