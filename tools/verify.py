"""Compare the compiled program with the model in its own framework. It prints the error of each
module, names the first place where the two part, and fails if a result is past the tolerance.
"""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from meshloom.core.errors import ExecutionError
from meshloom.tools.flags import (
    add_input_flag,
    add_session_flag,
    add_size_flag,
    add_weights_flags,
    at_least,
    distinct,
    sizes_in,
    weights_in,
)
from meshloom.tools.model_flags import (
    add_checkpoint_flags,
    add_model_flags,
    checkpoint_in,
    model_in,
)
from meshloom.tools.terminal import progress_bars

if TYPE_CHECKING:
    from meshloom.core.executable import Executable
    from meshloom.driver.graph_compilation import GraphCompilation
    from meshloom.inspection.verify.verdict import Verdict
    from meshloom.inspection.verify.verification import Verification
    from meshloom.runtime.arrays import Array


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Hugging Face name or folder, or an .onnx, .mlir or .pt2 file",
    )
    language, file = add_model_flags(parser, for_any_hardware=False)
    add_session_flag(parser)
    add(
        "--tolerance",
        type=float,
        metavar="ERROR",
        help="the relative error that a result may have (default: 1e-4, 1e-2 for f16, "
        "5e-2 for bf16, 1e-1 for int8, 2e-1 for fp8, 5e-1 for int4)",
    )
    add(
        "--max-kl",
        type=float,
        metavar="NATS",
        help="the mean KL divergence that logits may have (default: by the precision)",
    )
    add("--seed", type=at_least(0), default=0, metavar="N", help="for whatever is not given")
    add("--json", action="store_true", help="print the verdict as one object")
    prompt = language.add_mutually_exclusive_group().add_argument
    prompt("--prompt", metavar="TEXT", help="the text to run on")
    prompt("--tokens", type=at_least(1), metavar="N", help="or this many seeded ones (default: 16)")
    add_checkpoint_flags(language)
    add = file.add_argument
    add_weights_flags(file, "its own, or seeded")
    add_input_flag(file, "in place of the file's example, or of a seeded one")
    add_size_flag(file, "a size of the seeded inputs (default: 5)")
    add("--logits", action="store_true", help="judge the first result's predictions too")
    add("--reference", metavar="FILE", help="another .onnx, .mlir or .pt2 model to compare with")


def run(flags: argparse.Namespace) -> None:
    model = model_in(flags)
    from meshloom.inspection.verify.verification import Verification
    from meshloom.llm.verification import verify_language_model

    verification = Verification(flags.tolerance, flags.seed, flags.max_kl, flags.logits)
    with progress_bars() as progress:
        if model.is_file:
            verdict = _of_file(flags, model.of_file(progress, weights_in(flags)), verification)
        else:
            prompt, checkpoint = flags.tokens or flags.prompt, checkpoint_in(flags)
            verdict = verify_language_model(
                verification,
                flags.model,
                prompt,
                model.options,
                progress,
                flags.context,
                **checkpoint,
            )
    if flags.json:
        print(json.dumps(verdict.as_json()), flush=True)
    else:
        print(verdict if verdict else verdict.tables() + "\n", flush=True)
    if not verdict:
        raise ExecutionError(verdict.summary)


def _of_file(
    flags: argparse.Namespace, compilation: GraphCompilation, verification: Verification
) -> Verdict:
    from meshloom.driver.importing import import_model
    from meshloom.tools.array_files import read_inputs

    files = distinct("--input", flags.input)
    sizes = sizes_in(flags.size)
    imported = compilation.imported
    reference = flags.reference and import_model(flags.reference)

    def calls(real: Executable) -> list[list[Array]]:
        return [read_inputs(real, files, verification.examples(imported, real, sizes))]

    return verification.of_graph(compilation, calls, reference or None, resizes=not sizes)
