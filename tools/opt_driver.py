"""What `meshloom-opt` does once its flags are read."""

import argparse
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import MISSING, fields
from io import StringIO
from pathlib import Path
from typing import TypeAlias

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.targets.mlir import MLIRTarget
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError, ParseError

from meshloom.core.errors import CompileError, Error, InternalError
from meshloom.core.targets import TargetName
from meshloom.dialects.comparison import first_difference
from meshloom.dialects.relax.function import graph_functions
from meshloom.dialects.text.diagnostics import blaming
from meshloom.dialects.text.generic import standardised
from meshloom.dialects.text.module import IRSyntaxError, load_dialects, parse, read, read_text
from meshloom.driver.pass_manager.context import Instrument, PassContext
from meshloom.driver.pass_manager.levels import LEVELS
from meshloom.driver.pass_manager.named_pipelines import PIPELINES, NamedPipeline
from meshloom.driver.pass_manager.names import find_pass, pass_names
from meshloom.driver.pass_manager.registry import PASSES
from meshloom.driver.pass_manager.runner import check_named, chosen, run_passes
from meshloom.driver.pass_manager.typed_options import from_spec, option_types
from meshloom.inspection.intermediate_ir import kernel_source, run_module
from meshloom.runtime.arrays import Array, dtype_of
from meshloom.tools.expectations import check_errors, is_for_filecheck
from meshloom.tools.pass_flags import pass_context_in

_Item: TypeAlias = ModulePass | NamedPipeline
_SPLIT = "// -----"

_RUNS_ON: dict[str, TargetName] = {"triton": "interpret", "llvm": "cpu"}


def run(flags: argparse.Namespace) -> int:
    if flags.list_passes:
        print(*_listing(), sep="\n", flush=True)
        return 0
    flags.verify_each = flags.verify_each or not flags.disable_verify
    between = [_PrintBetween()] if flags.print_between_passes else []
    to_file = flags.output_file not in (None, "-")
    try:
        with pass_context_in(flags, between, sys.stdout):
            outputs = _outputs(flags)
            # A failure leaves a file as it was, but standard output has what came before it.
            text = "".join(outputs) if to_file else ""
            sys.stdout.writelines(outputs)
    except InternalError:
        if not flags.shrink:
            raise
        print("Success, can shrink")
        return 0
    if to_file:
        try:
            Path(flags.output_file).write_text(text, encoding="utf-8")
        except OSError as error:
            raise CompileError(f"{flags.output_file}: {error.strerror}") from None
    if flags.shrink:
        print("Failure, can't shrink")
    sys.stdout.flush()
    return int(flags.shrink)


def _listing() -> Iterator[str]:
    for kind in (*map(find_pass, pass_names()), *PIPELINES.values()):
        defaults = {f.name: f.default for f in fields(kind) if f.default is not MISSING}
        options = (f"{name}={defaults.get(name, '...')}" for name in option_types(kind))
        need = f"from level {LEVELS[kind.name]}" if kind.name in LEVELS else "needed"
        yield " ".join([kind.name, *options, *[f"({need})"] * (kind.name in PASSES)])
        yield "    " + " ".join(inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0].split())


class _PrintBetween(Instrument):
    def __init__(self) -> None:
        self._last: tuple[str, ModuleOp] | None = None

    def before_pass(self, step: ModulePass, module: ModuleOp) -> None:
        if self._last and self._last[1] is module:
            print(f"IR after {self._last[0]}:\n{module!s}\n\n\n")
        self._last = step.name, module


def _items(text: str) -> list[_Item]:
    try:
        # Quoted values keep their spaces.
        tight = re.sub(r'("(?:\\.|[^"\\])*")|\s*([,={}])\s*', lambda m: m[1] or m[2], text.strip())
        specs = list(parse_pipeline(tight))
    except (ArgSpecParseError, ParseError, ValueError) as error:
        raise CompileError(str(error).strip()) from None
    config = PassContext.current().config
    return [
        from_spec(PIPELINES[spec.name], spec, {})
        if spec.name in PIPELINES
        else from_spec(find_pass(spec.name, list(PIPELINES)), spec, config.get(spec.name, {}))
        for spec in specs
    ]


def _outputs(flags: argparse.Namespace) -> Iterator[str]:
    items = _items(flags.passes)
    passes = [p for i in items for p in (i.passes() if isinstance(i, NamedPipeline) else [i])]
    check_named(passes, "-p")
    running = ",".join(str(each.step) for each in chosen(passes))
    if flags.print_pipeline:
        yield f"{running}\n"
        return
    wanted = None if flags.compare is None else parse(read_text(Path(flags.compare)), flags.compare)
    name = "stdin" if flags.input_file == "-" else flags.input_file
    text = read_text(sys.stdin.buffer if flags.input_file == "-" else Path(name), name)
    checks = flags.verify_diagnostics and not is_for_filecheck(text)
    mismatches, line = [], 1
    for number, part in enumerate(text.split(_SPLIT) if flags.split_input_file else [text]):
        yield f"{_SPLIT}\n" * (number > 0)
        failure = None
        try:
            yield _output(flags, _transformed(flags, items, part, name, line), wanted)
        except InternalError:
            raise
        except Error as error:
            is_syntax = isinstance(error, IRSyntaxError)
            if not (flags.verify_diagnostics or (is_syntax and flags.parsing_diagnostics)):
                raise
            if not checks:
                print(error)
            failure = error
        mismatches += check_errors(part, name, line, failure) if checks else []
        line += part.count("\n")
    if mismatches:
        raise CompileError("\nerror: ".join(mismatches))


def _transformed(
    flags: argparse.Namespace, items: list[_Item], text: str, name: str, line: int
) -> ModuleOp:
    context = load_dialects(Context(allow_unregistered=flags.allow_unregistered_dialect))
    implicit, verified = not flags.no_implicit_module, not flags.disable_verify
    module = read(context, text, name, line, implicit_module=implicit, verified=verified)
    # What a pass says of no op in particular, it says of the last function.
    with blaming(next(reversed(graph_functions(module)), module)):
        waiting: list[ModulePass] = []
        for item in items:
            if isinstance(item, NamedPipeline):
                run_passes(waiting, module)
                module, waiting = item.lowered(module), []
            else:
                waiting.append(item)
        run_passes(waiting, module)
    return module


def _output(flags: argparse.Namespace, module: ModuleOp, wanted: ModuleOp | None) -> str:
    if wanted is not None and (difference := first_difference(module, wanted)):
        raise CompileError(f"the result differs from {flags.compare} at {difference}")
    if flags.run:
        results = run_module(
            module, _RUNS_ON.get(flags.target, "numpy"), flags.seed, dict(flags.size)
        )
        return "".join(_format(position, result) for position, result in enumerate(results))
    if flags.target != "mlir":
        return kernel_source(module, flags.target)
    printer = MLIRTarget(
        flags.print_op_generic,
        flags.print_no_properties,
        flags.print_debuginfo,
        flags.syntax_highlight,
    )
    printed = standardised(module) if flags.print_op_generic else module
    printer.emit(Context(), printed, stream := StringIO())
    return stream.getvalue()


def _format(position: int, result: Array) -> str:
    dtype = dtype_of(result.dtype)
    values = np.array2string(
        result.astype(np.float64) + 0.0 if dtype.is_float else result,
        threshold=sys.maxsize,
        max_line_width=sys.maxsize,
        separator=", ",
        formatter={"float_kind": lambda value: f"{value:.6g}"},
    )
    return f"output.{position}: {list(result.shape)}, {dtype}\n{values}\n"
