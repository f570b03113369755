"""Each fused kernel's TIR, with the source that it became."""

from collections import defaultdict

from xdsl.dialects.builtin import ModuleOp

from meshloom.core.executable import Executable, Launch
from meshloom.core.targets import TRITON_TARGETS, Target
from meshloom.dialects.locations import module_paths
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels
from meshloom.driver.pass_manager.context import PassContext
from meshloom.driver.pass_manager.pipeline import kernel_passes
from meshloom.driver.pass_manager.runner import run_passes
from meshloom.inspection.explain.facts import Listing, Name
from meshloom.lowering.assemble import assemble, entry_ops, step_origins


def _function(source: str) -> str:
    """Without the imports and helpers that stand before it."""
    return source.rpartition("\n\n\n")[2].rstrip()


def _calls(module: ModuleOp) -> list[CallTIROp]:
    return [op for op in entry_ops(module) if isinstance(op, CallTIROp)]


def _sources(
    fused: ModuleOp, lowered: ModuleOp, executable: Executable
) -> dict[str, tuple[str, ...]]:
    """By the kernel's name in `fused`. Tiling renames kernels, but keeps each call in its place."""
    names = dict(zip(_calls(lowered), (op.kernel_name for op in _calls(fused)), strict=True))
    ops, found = entry_ops(lowered), defaultdict[str, dict[str, None]](dict)
    for step, position in zip(
        executable.steps, step_origins(lowered, executable.target), strict=True
    ):
        if isinstance(step, Launch) and isinstance(op := ops[position], CallTIROp):
            found[names[op]][step.kernel.source] = None
    return {name: tuple(map(_function, each)) for name, each in found.items()}


def listings(fused: ModuleOp, lowered: ModuleOp, executable: Executable) -> list[Listing]:
    """Where the target is not a Triton one, the same kernels are also tiled for the default GPU."""
    if len(_calls(fused)) != len(_calls(lowered)):
        return saved_listings(executable)  # A user's pass has changed the calls since.
    triton, host = _sources(fused, lowered, executable), dict[str, tuple[str, ...]]()
    if executable.target not in TRITON_TARGETS:
        tiled, cuda = fused.clone(), Target.named("cuda")
        with PassContext():
            run_passes(kernel_passes(cuda), tiled)
        triton, host = _sources(fused, tiled, assemble(tiled, cuda)), triton
    calls, written = defaultdict[str, list[CallTIROp]](list), Kernels(fused).written
    for op in _calls(fused):
        calls[op.kernel_name].append(op)
    return [
        Listing(
            name,
            len(ops),
            tuple(dict.fromkeys(Name(path) for op in ops for path in module_paths(op))),
            str(written[name]),
            triton.get(name, ()),
            host.get(name, ()),
        )
        for name, ops in calls.items()
    ]


def saved_listings(executable: Executable) -> list[Listing]:
    """From the executable alone, which has no TIR."""
    launches = defaultdict[str, list[Launch]](list)
    for step in executable.steps:
        if isinstance(step, Launch):
            launches[step.kernel.name].append(step)
    found = []
    for name, steps in launches.items():
        modules = tuple(dict.fromkeys(Name(path) for step in steps for path in step.modules))
        source = (_function(steps[0].kernel.source),)
        triton, host = (source, ()) if executable.target in TRITON_TARGETS else ((), source)
        found.append(Listing(name, len(steps), modules, "", triton, host))
    return found
