"""From an annotated module to a compiled program, through the passes and the cache."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.executable import Executable
from meshloom.core.precision import Precision
from meshloom.core.targets import Target, TargetName
from meshloom.dialects.dist import memory_limit_of
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.text.module import print_module
from meshloom.driver.cache import cached
from meshloom.driver.marking import classified
from meshloom.driver.options import CodeOptions, Progress
from meshloom.driver.pass_manager.pipeline import pipeline
from meshloom.driver.pass_manager.runner import check_named, run_passes
from meshloom.driver.placement_checks import check_memory, warn_if_redundant
from meshloom.driver.tuned import Picks
from meshloom.frontends.imported import Imported
from meshloom.lowering.assemble import assemble
from meshloom.runtime.collector import collector_paused
from meshloom.runtime.saved.compiled import Compiled, Description
from meshloom.runtime.targets import devices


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
    run_passes(passes, module, progress, text=text, verified=True)
    executable = replace(assemble(module, target), kept_wide=precision.kept_wide)
    if (limit := memory_limit_of(module)) is not None:
        check_memory(executable, limit)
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
