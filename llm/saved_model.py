"""A saved language model, which stands in for a `LanguageModel`, and opening either kind."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path

from meshloom.core.errors import ModelError
from meshloom.core.memory import parse_limit
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.core.targets import TargetName
from meshloom.driver.options import Progress
from meshloom.driver.placement_checks import check_memory
from meshloom.frontends.huggingface import Tokenizer
from meshloom.inspection.program import start
from meshloom.llm.generator import Generator
from meshloom.llm.language_model import LanguageModel, silent
from meshloom.llm.prompts import check_prompt
from meshloom.runtime.saved.compiled import read_program
from meshloom.runtime.saved.folder import is_saved
from meshloom.runtime.session.options import SessionChoice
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
        self.tokenizer = Tokenizer(tokenizer)

    def context_for(self, prompt: Sequence[int], new_tokens: int, wanted: int | None = None) -> int:
        self._expect("--context", wanted, self._decoder.context)
        check_prompt(prompt, self._decoder.context, self._decoder.vocabulary)
        return self._decoder.context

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
        """Only loads it."""
        executable = self._compiled.description.executable
        self._expect("--context", context, self._decoder.context)
        self._expect("--slots", slots, self._decoder.slots)
        self._expect("--mesh", mesh and _flag(mesh), _flag(executable.mesh))
        wanted = Precision.of(precision)
        self._expect("--precision", wanted.dtype, self._decoder.precision)
        self._expect("--weights-dtype", wanted.weights, self._decoder.weights or "none")
        self._expect("--group-size", wanted.group_size, self._decoder.group_size or "none")
        if wanted.changed(weights=None, group_size=None) != Precision(wanted.dtype):
            raise ModelError(f"{self._folder} has its precision already; give at most its types")
        self._expect("--target", target, executable.target)
        if shard is not None:
            raise ModelError(f"{self._folder} is sharded already; leave out --shard")
        if stages:
            raise ModelError(f"{self._folder} has its stages already; leave out --stages")
        if memory_limit is not None:
            check_memory(executable, parse_limit(memory_limit))
        if tune:
            raise ModelError(
                f"{self._folder} is compiled already; tune the model, then compile it again"
            )
        if sampling and not self._decoder.sampling:
            raise ModelError(
                f"{self._folder} takes no temperature; compile the model again with --sampling"
            )
        step = start(self._compiled, self._weights, session, self._progress)
        return Generator(step, self._decoder, self.tokenizer)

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


def open_model(name: str, progress: Progress) -> LanguageModel | SavedModel:
    """`name` is a saved program, a Hugging Face folder, or a name on the Hub."""
    if name and is_saved(folder := folder_at(name)):
        return SavedModel(folder, progress)
    return LanguageModel(name, progress)


def compile_generator(
    model: str | PathLike[str],
    *,
    context: int | None = None,
    slots: int | None = None,
    sampling: bool | None = None,
    mesh: Mesh | None = None,
    shard: str | None = None,
    precision: Precision | str | None = None,
    target: TargetName | None = None,
    session: SessionChoice = None,
    memory_limit: int | str | None = None,
    stages: Mapping[str, int] | None = None,
    tune: bool = False,
    progress: Progress | None = None,
) -> Generator:
    """Compiles a causal language model with a KV cache, and loads it on the workers.

    model: a name on the Hugging Face Hub, a local folder, or a saved program.
    context: the tokens that a slot holds. The default is 4096, up to the model's limit.
    slots: how many sequences the cache holds at a time. The default is 1.
    sampling: with False, a step draws no noise, and `stream` is only greedy.
    shard: "auto" has the compiler choose. The default is transformers' plan, if it has one.

    The rest are as in `compile`. A saved program has its own settings, and refuses others.
    """
    if not isinstance(model, str | PathLike):
        raise ModelError(
            f"expected a model's name or folder, not a {type(model).__name__}; "
            "write a model and its tokenizer to a folder with save_pretrained"
        )
    opened = open_model(fspath(model), progress or silent)
    return opened.compile(
        opened.usual_context if context is None else context,
        slots=slots,
        sampling=isinstance(opened, LanguageModel) if sampling is None else sampling,
        mesh=mesh,
        shard=shard,
        precision=precision,
        target=target,
        session=session,
        memory_limit=memory_limit,
        stages=stages,
        tune=tune,
    )
