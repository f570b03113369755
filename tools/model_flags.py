"""The flags that name a command's model: a language model, or for some commands also a file."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from meshloom.core.cpus import CPUS
from meshloom.core.errors import CompileError
from meshloom.core.gpus import GPUS
from meshloom.core.mesh import Mesh
from meshloom.frontends.formats import FILE_KINDS, is_model_file, is_onnx
from meshloom.frontends.tensor_parallel import parallel_axis
from meshloom.tools.flags import add_compiler_flags, at_least, distinct, mesh_in, named, options_in

if TYPE_CHECKING:
    from meshloom.driver.graph_compilation import GraphCompilation
    from meshloom.driver.options import CompileOptions, Progress
    from meshloom.llm.language_model import LanguageModel
    from meshloom.llm.saved_model import SavedModel

USUAL_SLOTS = 16

_FOR_CHECKPOINT = "revision", "adapter", "trust_remote_code"
_FOR_LANGUAGE = "context", "sampling", "slots", "cache_tokens", "tokens", "prompt", *_FOR_CHECKPOINT
_FOR_FILE = "weights", "steps", "microbatches", "input", "size", "reference", "logits"


def add_language_model(parser: argparse.ArgumentParser) -> None:
    """For a command that takes no file."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a name on the Hugging Face Hub, a local folder, or a saved program",
    )
    add_checkpoint_flags(parser)


def add_checkpoint_flags(parser: argparse._ActionsContainer, reads_weights: bool = True) -> None:
    add = parser.add_argument
    add("--revision", metavar="NAME", help="a branch, tag or commit of a model on the Hub")
    if reads_weights:
        add("--adapter", metavar="NAME", help="a LoRA adapter to merge into a language model")
    add(
        "--trust-remote-code",
        action="store_true",
        help="run the Python code that comes with the checkpoint; read it first",
    )


def checkpoint_in(flags: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_checkpoint_flags`, as keyword arguments."""
    return {name: getattr(flags, name) for name in _FOR_CHECKPOINT if name in flags}


def open_flagged(flags: argparse.Namespace, progress: Progress) -> LanguageModel | SavedModel:
    from meshloom.llm.saved_model import open_model

    return open_model(flags.model, progress, **checkpoint_in(flags))


def add_slot_flags(parser: argparse.ArgumentParser, default: str) -> None:
    """For a command that sizes the KV cache by this machine's memory."""
    parser.add_argument(
        "--context",
        type=at_least(2),
        metavar="N",
        help="the most tokens of a prompt with its answer (default: the model's limit, if it fits)",
    )
    parser.add_argument(
        "--slots",
        type=at_least(1),
        metavar="N",
        help=f"sequences that run at once (default: {default})",
    )


class ModelFlags(NamedTuple):
    """The model that a command was given: a file, or else a language model."""

    path: Path
    is_file: bool
    options: CompileOptions
    examples: dict[str, str]

    def of_file(self, progress: Progress, weights: str | None = None) -> GraphCompilation:
        from meshloom.driver.graph_compilation import GraphCompilation
        from meshloom.tools.array_files import read_examples

        inputs = read_examples(self.examples) or None
        return GraphCompilation(self.path, self.options, progress, inputs=inputs, weights=weights)


def _placement(text: str) -> tuple[str, str]:
    return ("*", text) if text == "auto" else named("fc1.weight=S[0]")(text)


def add_model_flags(
    parser: argparse.ArgumentParser, for_any_hardware: bool = True
) -> tuple[argparse._ArgumentGroup, argparse._ArgumentGroup]:
    """Gives the groups of flags for a language model, and for a file."""
    add_compiler_flags(parser)
    if for_any_hardware:
        known = f"{', '.join([*GPUS, *CPUS])} (default: this machine's, or else sm_90 for cuda)"
        parser.add_argument("--arch", help=f"the GPU or CPU to compile for: {known}")
    parser.add_argument(
        "--shard",
        type=_placement,
        action="append",
        default=[],
        metavar="auto|NAME=PLACEMENT",
        help="let the compiler choose; or, for a file, place a weight, an input, a glob of them, "
        "or an output; may be repeated",
    )
    language, file = map(parser.add_argument_group, ("for a language model", "for a file"))
    language.add_argument(
        "--context",
        type=at_least(2),
        metavar="N",
        help="the most tokens of a prompt with its answer (default: 4096, up to the model's limit)",
    )
    file.add_argument(
        "--microbatches",
        type=at_least(1),
        metavar="N",
        help="divide the batch into N parts, so that the stages work at the same time",
    )
    file.add_argument(
        "--example",
        type=named("shape=shape.npy"),
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="an example of an ONNX model's input, which fixes it if it is a shape; "
        "may be repeated",
    )
    return language, file


def model_in(flags: argparse.Namespace) -> ModelFlags:
    """Refuses flags that are for the other kind of model."""
    mesh, path = mesh_in(flags), Path(flags.model)
    is_file = is_model_file(path)
    for flag in _FOR_LANGUAGE if is_file else _FOR_FILE:
        if getattr(flags, flag, None):
            kind = "a language model" if is_file else FILE_KINDS
            raise CompileError(f"--{flag.replace('_', '-')} is only for {kind}")
    shard, examples = distinct("--shard", flags.shard), distinct("--example", flags.example)
    if examples and not is_onnx(path):
        raise CompileError("--example is only for an .onnx file")
    if not is_file:
        if shard not in ({}, {"*": "auto"}):
            raise CompileError(f"--shard is only for {FILE_KINDS}, unless it is auto")
        parallel_axis(mesh or Mesh())
    options = options_in(flags, None if not shard else shard if is_file else "auto")
    return ModelFlags(path, is_file, options, examples)
