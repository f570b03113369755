"""`compile` and `trace`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from meshloom.core.errors import ModelError
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.core.targets import TargetName
from meshloom.dialects.dist import mesh_of
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.driver import tuning
from meshloom.driver.annotate import Shard
from meshloom.driver.arguments import check_arguments
from meshloom.driver.building import Dynamic, compile_imported, decide_precision, import_model
from meshloom.driver.fitting import check_fit, explaining_limit
from meshloom.driver.options import Options, Progress
from meshloom.driver.session_choice import choose_session, options_of
from meshloom.driver.staging import Staging
from meshloom.driver.weights import find_weights, meta_weights
from meshloom.frontends.imported import Imported
from meshloom.inspection.program import Program, start, without_weights
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.saved.compiled import Compiled
from meshloom.runtime.session.options import SessionChoice
from meshloom.runtime.session.session import Session
from meshloom.runtime.targets import devices as machine


def trace(
    model: Any,
    inputs: Any = None,
    *,
    mesh: Mesh | None = None,
    shard: Shard | None = None,
    dynamic: Dynamic | None = None,
    memory_limit: int | str | None = None,
    stages: Mapping[str, int] | None = None,
    microbatches: int | None = None,
) -> ModuleOp:
    """The model as an annotated relax module, before any pass. The arguments are `compile`'s."""
    staging = Staging(stages, microbatches)
    return import_model(model, inputs, mesh, shard, dynamic, memory_limit, staging).module


def _examples(imported: Imported) -> list[Array]:
    takes_inputs = any(p.role == "input" for p in parameters(entry_function(imported.module)))
    if takes_inputs and not imported.examples:
        raise ModelError("tune: the search runs the program, so it needs example inputs")
    return list(map(to_numpy, imported.examples))


def compile(
    model: Any,
    inputs: Any = None,
    *,
    mesh: Mesh | None = None,
    shard: Shard | None = None,
    precision: Precision | str | None = None,
    dynamic: Dynamic | None = None,
    target: TargetName | None = None,
    session: SessionChoice | Session = None,
    weights: Any = None,
    progress: Progress | None = None,
    tune: bool = False,
    memory_limit: int | str | None = None,
    stages: Mapping[str, int] | None = None,
    microbatches: int | None = None,
    devices: Sequence[int] | None = None,
    timeout: float | None = None,
) -> Program:
    """Compiles a model for a mesh, and loads it on the workers. The model is not changed.

    model: an `nn.Module`, an `ExportedProgram`, an ONNX `ModelProto`, a relax `ModuleOp`, or the
        path of a `.onnx`, `.mlir` or `.pt2` file.
    inputs: example inputs; optional where the model declares its own.
    mesh: the workers. The default is one. An axis `pp` holds the stages of a pipeline.
    shard: placements by parameter name, input name, glob, or "output". "auto", in place of
        them all or of one, has the compiler choose.
    precision: "f32", "f16", "bf16", or a `Precision`. The default is the model's own.
    dynamic: input name -> dimension -> symbol.
    target: "cpu", "numpy", "cuda" or "interpret". The default is "cuda" if there is a GPU.
    session: "thread", "process", "torchrun", or an open `meshloom.runtime.Session`. The default
        is "process" for several GPUs.
    weights: the path of a checkpoint or of a JSON file of chains, or names to arrays. Without
        them, a model on the meta device gives only a report, and needs no devices.
    progress: called with a stage's name, the steps done, and the steps in all.
    tune: first time other tilings on the example inputs. The fastest are remembered.
    memory_limit: the most bytes of weights and state on a worker, or text such as "24GiB".
        Without `shard`, it implies "auto".
    stages: module paths or globs, to their stages. The rest is split evenly by weight.
    microbatches: into how many parts the batch is divided, so that stages work at the same time.
    devices: the GPUs, which workers take in turn. The default is all, from the current one.
    timeout: the seconds after which a worker that has not answered counts as stuck.
    """
    check_arguments(progress, target=target, session=session, tune=tune)
    home = choose_session(session, devices, timeout)
    if isinstance(home, Session):
        mesh, target = mesh or home.mesh, target or home.target
    # Calibration and tuning run on workers of their own, of the same kind.
    session = options_of(home)
    options = Options.to_save(target, precision, None, session)
    staging = Staging(stages, microbatches)
    imported = import_model(model, inputs, mesh, shard, dynamic, memory_limit, staging)
    asked, placed = options, "auto" if shard is None and memory_limit is not None else shard

    def recompile(mesh: Mesh, *, automatic: bool = False, limited: bool = True) -> Compiled:
        how, limit = "auto" if automatic else placed, memory_limit if limited else None
        again = import_model(model, inputs, mesh, how, dynamic, limit, staging)
        return compile_imported(again, asked, None)

    with explaining_limit(recompile, mesh or mesh_of(imported.module)):
        if weights is None and (missing := meta_weights(imported)):
            if tune:
                raise ModelError(
                    f'tune: the search runs the program, but "{missing[0]}" has no values'
                )
            return without_weights(compile_imported(imported, options, progress), missing)
        machine.require(options.target.name)
        source = find_weights(imported, weights)
        options = decide_precision(imported, source, options, session, progress)
        if tune:
            untuned = replace(imported, module=imported.module.clone())
            check_fit(compile_imported(untuned, options, None).description, recompile, session)
            trial = tuning.Trial(source, [_examples(imported)], session)
            options = tuning.tune(imported.module, options, trial, progress)
        compiled = compile_imported(imported, options, progress)
    containers = imported.flatten, imported.unflatten
    return start(compiled, source, home, progress, *containers, recompile)
