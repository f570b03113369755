"""`compile` and `trace`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.core.targets import TargetName
from meshloom.driver.graph_compilation import GraphCompilation
from meshloom.driver.importing import Dynamic, distribute, import_model
from meshloom.driver.options import CompileOptions, Progress, Shard
from meshloom.inspection.program import Program, compile_and_start
from meshloom.runtime.session.options import SessionChoice
from meshloom.runtime.session.session import Session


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
    options = CompileOptions(
        mesh=mesh, shard=shard, memory_limit=memory_limit, stages=stages, microbatches=microbatches
    )
    return distribute(import_model(model, inputs, dynamic), options).module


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
    threads: int | None = None,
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
    progress: called with a phase's name, the steps done, and the steps in all.
    tune: first time other tilings on the example inputs. The fastest are remembered.
    memory_limit: the most bytes of weights, state and arena on a worker, or text such as "24GiB".
        Without `shard`, it implies "auto".
    stages: module paths or globs, to their stages. The rest is split evenly by weight.
    microbatches: into how many parts the batch is divided, so that stages work at the same time.
    devices: the GPUs, which workers take in turn. The default is all, from the current one.
    timeout: the seconds after which a worker that has not answered counts as stuck.
    threads: how many run the native code of all workers on this host. The default is
        OMP_NUM_THREADS, or else the cores that the process may use.
    """
    options = CompileOptions.from_keywords(locals())
    compilation = GraphCompilation(
        model, options, progress, inputs=inputs, dynamic=dynamic, weights=weights
    )
    return compile_and_start(compilation, compilation.imported)
