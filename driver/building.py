"""From a model to a compiled program: import, precision, the passes and the cache."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.executable import Executable
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.core.targets import Target, TargetName
from meshloom.dialects import plugins
from meshloom.dialects.dist import memory_limit_of
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.text.module import print_module
from meshloom.driver.annotate import Shard, annotate, note_examples
from meshloom.driver.arguments import check_arguments
from meshloom.driver.cache import cached
from meshloom.driver.calibration import calibrated
from meshloom.driver.marking import classified, note_magnitudes
from meshloom.driver.options import Options, Progress
from meshloom.driver.pass_manager.pipeline import pipeline
from meshloom.driver.pass_manager.runner import check_named, run_passes
from meshloom.driver.placement_checks import check_memory, warn_if_redundant
from meshloom.driver.staging import Staging
from meshloom.driver.tuned import Picks
from meshloom.driver.weights import find_weights
from meshloom.frontends.formats import is_onnx
from meshloom.frontends.imported import Imported
from meshloom.frontends.ir import import_ir
from meshloom.lowering.assemble import assemble
from meshloom.passes.simplify.flatten import flatten
from meshloom.runtime.saved.compiled import Compiled, Description, save_program
from meshloom.runtime.saved.weights import resident_from
from meshloom.runtime.session.options import SessionChoice
from meshloom.runtime.targets import devices as machine
from meshloom.runtime.weights.checkpoint import Weights

Dynamic: TypeAlias = Mapping[str, Mapping[int, str]]


def _import_onnx(model: Any, inputs: Any, dynamic: Dynamic | None) -> Imported:
    if find_spec("onnx") is None:
        raise ModelError('an ONNX model needs the onnx package: pip install "meshloom[onnx]"')
    from meshloom.frontends.onnx import import_onnx

    return import_onnx(model, inputs, dynamic)


def import_model(
    model: Any,
    inputs: Any,
    mesh: Mesh | None,
    shard: Shard | None,
    dynamic: Dynamic | None,
    memory_limit: int | str | None = None,
    staging: Staging | None = None,
) -> Imported:
    plugins.import_ops()
    check_arguments(shard=shard, dynamic=dynamic, **vars(staging or Staging()))
    if isinstance(model, str | PathLike) and Path(model).suffix.lower() == ".pt2":
        from meshloom.frontends.pytorch import read_exported

        model = read_exported(Path(model))
    if is_onnx(model):
        imported = _import_onnx(model, inputs, dynamic)
    elif isinstance(model, Imported):
        imported = replace(model, module=model.module.clone())
    elif isinstance(model, ModuleOp | str | PathLike):
        if dynamic:
            raise ModelError("dynamic: IR declares its own symbolic sizes")
        imported = import_ir(model, inputs)
        flatten(imported.module)
    else:
        from meshloom.frontends.pytorch import import_torch

        imported = import_torch(model, inputs, dynamic)
    mesh = (staging or Staging()).declare(imported, mesh, shard)
    annotate(imported.module, mesh, shard, imported.aliases, memory_limit)
    note_examples(imported.module, [np.shape(each) for each in imported.examples])
    return imported


@contextmanager
def without_collection() -> Iterator[None]:
    """Each collection of cycles looks at the whole graph, and at all of torch, to free little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_collection()
def build_executable(
    module: ModuleOp,
    target: Target | TargetName,
    precision: Precision | DType | None = None,
    progress: Progress | None = None,
    tuned: Picks = (),
    text: str | None = None,
) -> Executable:
    """Lowers the module in place, for this machine's hardware if the target is only named."""
    target = target if isinstance(target, Target) else machine.target_here(target)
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
    imported: Imported, options: Options, progress: Progress | None, text: str | None = None
) -> Compiled:
    """Lowers the module in place. `text` is the module, if it has been printed already."""
    module, text = imported.module, text or print_module(imported.module)
    executable = build_executable(
        module, options.target, options.precision, progress, options.tuned, text
    )
    conversion = options.precision.conversion
    return Compiled(Description(executable, imported.convention, precision=conversion), text)


def compile_imported(imported: Imported, options: Options, progress: Progress | None) -> Compiled:
    """Takes the executable from the cache, or else lowers the module in place."""
    options = classified(imported, options)
    text = print_module(imported.module)
    # Printing makes names distinct, and an argument without a role is known by its name.
    names = [parameter.name for parameter in parameters(entry_function(imported.module))]
    make = partial(lower, imported, options, progress, text)
    found = cached(("module", text, names, options), make, Compiled.parts, Compiled.read)
    warn_if_redundant(found.description.executable)
    return replace(found, defaults=imported.defaults).changed(
        convention=imported.convention,
        examples=tuple(tuple(map(int, np.shape(each))) for each in imported.examples),
        aliases=imported.aliases,
    )


def build_copy(
    imported: Imported, options: Options, progress: Progress | None = None
) -> Executable:
    """Leaves the module as it is."""
    copy = replace(imported, module=imported.module.clone())
    return compile_imported(copy, options, progress).description.executable


def decide_precision(
    imported: Imported,
    weights: Weights,
    options: Options,
    session: SessionChoice,
    progress: Progress | None,
) -> Options:
    """Marks the module with what weights, rules and batches say, and gives the options left."""
    note_magnitudes(imported.module, weights, options.precision)
    options = classified(imported, options)
    return calibrated(imported, weights, options, session, progress, build_copy)


def compile_to_folder(
    imported: Imported,
    folder: Path,
    weights: str | None,
    options: Options,
    progress: Progress,
    sharded: bool = False,
) -> None:
    """What `compile` and then `save` would write, without starting workers."""
    source = find_weights(imported, weights)
    note_magnitudes(imported.module, source, options.precision)
    compiled = compile_imported(imported, options, progress)
    save_program(compiled, resident_from(compiled.description.executable, source), folder, sharded)
