"""Show what each worker would hold and send, and why. It needs no weights and no GPU: of a language
model that is not quantised, only config.json is read.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from meshloom.core.errors import CompileError
from meshloom.tools.flags import add_size_flag, at_least, sizes_in
from meshloom.tools.model_flags import (
    ModelFlags,
    add_checkpoint_flags,
    add_model_flags,
    checkpoint_in,
    model_in,
)
from meshloom.tools.terminal import progress_bars

if TYPE_CHECKING:
    from meshloom.driver.options import Progress
    from meshloom.inspection.explain.recorder import PassRecorder
    from meshloom.runtime.saved.compiled import Description

_FIXED = (
    "mesh precision weights_dtype group_size calibrate target arch shard stages "
    "memory_limit context revision"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Hugging Face name or folder, an .onnx, .mlir or .pt2 file, or a saved program",
    )
    language, _ = add_model_flags(parser)
    language.add_argument(
        "--tokens",
        type=at_least(1),
        metavar="N",
        help="new tokens in the step (default: 1, which is decoding)",
    )
    add_checkpoint_flags(language, reads_weights=False)
    add_size_flag(parser, "a size for the figures (default: the example's, or else 1)", "sizes")
    add("--json", action="store_true", help="print one object, in which nothing is folded")
    add("--html", type=Path, metavar="FILE", help="write one page, with pictures and the kernels")


def run(flags: argparse.Namespace) -> None:
    model, sizes = model_in(flags), sizes_in(flags.sizes)
    if (page := flags.html and flags.html.expanduser()) is not None:
        _check_page(page, model.path)
    from meshloom.inspection.explain.explanation import explain
    from meshloom.inspection.report import resized

    with progress_bars() as progress:
        description, record, has_plan = _compiled(flags, model, progress)
    executable, examples = description.executable, description.examples
    if flags.tokens:
        if not has_plan:
            raise CompileError("--tokens is only for a language model")
        sizes["seq"] = flags.tokens
    if sizes:
        description = replace(description, examples=resized(executable, examples, sizes))
    explanation = explain(description, record, has_plan)
    if page:
        explanation.save_html(
            page, model.path.resolve().name if model.path.exists() else flags.model
        )
    if flags.json:
        print(json.dumps(explanation.as_dict()), flush=True)
    elif not page:
        print(explanation, flush=True)


def _check_page(page: Path, model: Path) -> None:
    """Before any time goes into compiling."""
    if page.is_dir():
        raise CompileError(f"cannot write {page}: it is a folder")
    if not page.parent.is_dir():
        raise CompileError(f"cannot write {page}: there is no folder {page.parent}")
    if page.resolve() == model.resolve():
        raise CompileError(f"cannot write {page}: it is the model")


def _compiled(
    flags: argparse.Namespace, model: ModelFlags, progress: Progress
) -> tuple[Description, PassRecorder | None, bool]:
    """With whether it is a language model."""
    from meshloom.inspection.explain.explanation import replay, watch
    from meshloom.runtime.saved.compiled import read_program
    from meshloom.runtime.saved.folder import is_saved
    from meshloom.runtime.session.program import folder_at

    if flags.model and is_saved(folder := folder_at(flags.model)):
        for flag in (name for name in _FIXED.split() if getattr(flags, name)):
            raise CompileError(
                f"{folder} is compiled already; leave out --{flag.replace('_', '-')}"
            )
        saved, _ = read_program(folder)
        return saved.description, replay(saved, progress), saved.description.decoder is not None
    if model.is_file:
        compilation = model.of_file(progress)
        return *watch(compilation.imported, compilation.code, progress), False
    from meshloom.llm.config_only import import_config

    step = import_config(
        flags.model, flags.context, model.options, progress, **checkpoint_in(flags)
    )
    return *watch(*step, progress), True
