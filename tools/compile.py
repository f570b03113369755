"""Compile a model to a saved program. It starts no workers, and needs no GPU."""

import argparse
import sys
from pathlib import Path

from meshloom.core.errors import CompileError
from meshloom.llm.step_options import StepOptions
from meshloom.tools.flags import add_weights_flags, at_least, weights_in
from meshloom.tools.model_flags import (
    add_checkpoint_flags,
    add_model_flags,
    checkpoint_in,
    model_in,
)
from meshloom.tools.terminal import progress_bars

_MODELS = "a Hugging Face name or folder, or an .onnx, .mlir or .pt2 file"


def add_flags(parser: argparse.ArgumentParser, models: str = _MODELS) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=models)
    add("-o", "--output", required=True, metavar="DIR", help="the folder to write")
    language, file = add_model_flags(parser)
    language.add_argument(
        "--sampling", action="store_true", help="let `generate` take a temperature, top-k and top-p"
    )
    language.add_argument(
        "--slots", type=at_least(1), metavar="N", help="prompts that can run at once (default: 1)"
    )
    language.add_argument(
        "--cache-tokens",
        type=at_least(2),
        metavar="N",
        help="tokens in the KV cache, which the slots share (default: a context for each)",
    )
    add_checkpoint_flags(language)
    add_weights_flags(file, "the model's own")


def run(flags: argparse.Namespace, sharded: bool = False) -> None:
    model = model_in(flags)
    from meshloom.driver.compilation import Compilation
    from meshloom.runtime.saved.folder import check_destination, is_saved
    from meshloom.runtime.session.program import folder_at

    check_destination(folder := folder_at(flags.output))
    if is_saved(path := Path(flags.model)):
        raise CompileError(
            f"{path} is a saved program already; compile the model that it came from"
        )
    with progress_bars() as progress:
        compilation: Compilation
        if model.is_file:
            compilation = model.of_file(progress, weights_in(flags))
        else:
            from meshloom.llm.language_model import LanguageModel

            language_model = LanguageModel(flags.model, progress, **checkpoint_in(flags))
            step = StepOptions(
                flags.context, flags.slots, flags.sampling, cache_tokens=flags.cache_tokens
            )
            compilation = language_model.compilation(step, model.options)
        compilation.save(folder, sharded)
    print(f"saved {folder}, for the target {compilation.code.target}", file=sys.stderr)
