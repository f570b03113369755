"""From an annotated module to a compiled program, through the passes and the cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.executable import Executable
from meshloom.core.precision import Precision
from meshloom.core.targets import Target, TargetName
from meshloom.dialects.dist import (
    AUTO,
    LARGEST_SIZES,
    arenas_of,
    memory_limit_of,
    mesh_of,
    set_arenas,
    usual_sizes_of,
)
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.text.module import print_module
from meshloom.driver.cache import cached
from meshloom.driver.marking import classified
from meshloom.driver.options import CodeOptions, Progress
from meshloom.driver.pass_manager.pipeline import pipeline
from meshloom.driver.pass_manager.runner import check_named, run_passes
from meshloom.driver.placement_checks import check_memory, fullest_worker, warn_if_redundant
from meshloom.driver.tuned import Picks
from meshloom.frontends.imported import Imported
from meshloom.lowering.assemble import assemble
from meshloom.runtime.collector import collector_paused
from meshloom.runtime.saved.compiled import Compiled, Description
from meshloom.runtime.session.capacity import Footprint
from meshloom.runtime.targets import devices

_ATTEMPTS = 4
"""The most times that a module is compiled to bring it within its memory limit."""


@collector_paused()
def build_executable(
    module: ModuleOp,
    target: Target | TargetName,
    precision: Precision | DType | None = None,
    progress: Progress | None = None,
    tuned: Picks = (),
    text: str | None = None,
) -> Executable:
    """Lowers the module in place, for this machine's hardware if the target is only named."""
    target = target if isinstance(target, Target) else devices.target_here(target)
    precision = Precision.of(precision)
    if precision.calibrate:
        raise ModelError(
            "calibrate: it runs the model, so it needs `meshloom.compile` and the weights' values"
        )
    passes = pipeline(target, precision, dict(tuned))
    check_named(passes, f'a compilation for the target "{target.name}"')

    def build(text: str | None) -> Executable:
        run_passes(passes, module, progress, text=text, verified=True)
        return replace(assemble(module, target), kept_wide=precision.kept_wide)

    limit = memory_limit_of(module)
    return build(text) if limit is None else _within(limit, module, build, text)


def _within(
    limit: int, module: ModuleOp, build: Callable[[str | None], Executable], text: str | None
) -> Executable:
    """Only compiling shows a plan's arena. If it is too large, the passes run again."""
    source, arenas, attempts = module.clone(), arenas_of(module), list[Footprint]()
    sizes = usual_sizes_of(module) | usual_sizes_of(module, LARGEST_SIZES)
    marked = (AUTO in p.attributes for p in parameters(entry_function(module)))
    is_planned = any(marked) and mesh_of(module).size > 1
    while sum(held := fullest_worker(executable := build(text), sizes)) > limit:
        is_stuck = held in attempts or len(attempts) + 1 == _ATTEMPTS
        attempts.append(held)
        if is_stuck or (len(attempts) > 1 and not is_planned):
            check_memory(min(attempts, key=sum), limit, is_planned)
        fresh, text = source.clone(), None
        module.body.erase_block(module.body.block, safe_erase=False)
        fresh.body.move_blocks(module.body)
        module.attributes = fresh.attributes
        set_arenas(module, [*arenas, *(each.arena for each in attempts)])
    return executable


def lower(
    imported: Imported, code: CodeOptions, progress: Progress | None, text: str | None = None
) -> Compiled:
    """Lowers the module in place. `text` is the module, if it has been printed already."""
    module, text = imported.module, text or print_module(imported.module)
    executable = build_executable(module, code.target, code.precision, progress, code.tuned, text)
    description = Description(executable, imported.convention, precision=code.precision.conversion)
    return _with_interface(Compiled(description, text), imported)


def _with_interface(compiled: Compiled, imported: Imported) -> Compiled:
    """With what two models that share a module, and so an entry of the cache, may differ in."""
    return replace(compiled, defaults=imported.defaults).changed(
        convention=imported.convention,
        examples=tuple(tuple(map(int, np.shape(each))) for each in imported.examples),
        aliases=imported.aliases,
    )


def compile_imported(imported: Imported, code: CodeOptions, progress: Progress | None) -> Compiled:
    """Takes the executable from the cache, or else lowers the module in place."""
    code = classified(imported, code)
    text = print_module(imported.module)
    # Printing makes names distinct, and an argument without a role is known by its name.
    names = [parameter.name for parameter in parameters(entry_function(imported.module))]
    # The values of a model's defaults are its own, and stay out of the cache.
    make = partial(lower, replace(imported, defaults={}), code, progress, text)
    found = cached(("module", text, names, code), make, Compiled.parts, Compiled.read)
    warn_if_redundant(found.description.executable)
    return _with_interface(found, imported)


def build_copy(
    imported: Imported, code: CodeOptions, progress: Progress | None = None
) -> Executable:
    """Leaves the module as it is."""
    copy = replace(imported, module=imported.module.clone())
    return compile_imported(copy, code, progress).description.executable
