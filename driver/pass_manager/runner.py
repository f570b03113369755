"""Running passes as the current context says."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from meshloom.core.errors import CompileError
from meshloom.dialects.text.module import load_dialects
from meshloom.dialects.verifier import verify
from meshloom.driver.options import Progress
from meshloom.driver.pass_manager.context import PassContext
from meshloom.driver.pass_manager.levels import LEVELS
from meshloom.driver.pass_manager.registry import PASSES
from meshloom.driver.pass_manager.reproducer import History
from meshloom.driver.pass_manager.typed_options import with_options
from meshloom.lowering.triton.convert_tir_to_tile import ConvertTIRToTile
from meshloom.passes.buffers.compact_buffers import CompactBuffers
from meshloom.passes.precision.to_mixed_precision import ConvertMarked


class Chosen(NamedTuple):
    """A pass with its options. An instrument may skip it only if it `is_optional`."""

    step: ModulePass
    is_optional: bool


def chosen(passes: Sequence[ModulePass]) -> list[Chosen]:
    """Those that the context lets run: disabled wins, then required, then the level."""
    context, needed = PassContext.current(), PASSES.keys() - LEVELS.keys()
    # Only compacted scratch buffers can become tiles.
    if {ConvertTIRToTile, CompactBuffers} <= set(map(type, passes)):
        needed.add(CompactBuffers.name)
        if CompactBuffers.name in context.disabled:
            raise CompileError("compact-buffers cannot be disabled: Triton kernels need it")
    found = []
    for step in passes:
        is_optional = step.name not in needed and step.name not in context.required
        level = LEVELS.get(step.name, getattr(step, "opt_level", 0))
        if step.name in context.disabled or (is_optional and level > context.opt_level):
            continue
        # A compilation's `Options` have taken in those of the conversion.
        if step.name in context.config and not isinstance(step, ConvertMarked):
            step = with_options(step, context.config[step.name])
        found.append(Chosen(step, is_optional))
    return found


def check_named(passes: Sequence[ModulePass], whole: str) -> None:
    """Refuses a context that requires or configures a pass which is not among these."""
    context, names = PassContext.current(), {step.name for step in passes}
    for name in (*context.required, *context.config):
        if name not in names and name not in context.disabled:
            use = "require" if name in context.required else "configure"
            raise CompileError(f'{whole} has no pass "{name}" to {use}')


def run_passes(
    passes: Sequence[ModulePass],
    module: ModuleOp,
    progress: Progress | None = None,
    *,
    text: str | None = None,
    verified: bool = False,
) -> None:
    """Transforms the module in place, and checks the result if it is to be `verified`.

    `text` is the module, if it has been printed already, which saves a copy of it.
    """
    instruments, steps = PassContext.current().instruments, chosen(passes)
    history, dialects = History(module.clone() if text is None else text), load_dialects(Context())
    for done, (step, is_optional) in enumerate(steps):
        if progress:
            progress("compiling", done, len(steps))
        # Every instrument is asked, so that each can count the passes.
        if is_optional and False in [each.should_run(step, module) for each in instruments]:
            continue
        for each in instruments:
            each.before_pass(step, module)
        with history.checking():
            with history.running(step):
                step.apply(dialects, module)
            for each in reversed(instruments):
                each.after_pass(step, module)
            if step.name not in PASSES:
                verify(module)
    if verified:
        with history.checking():
            verify(module)
    if progress:
        progress("compiling", len(steps), len(steps))
