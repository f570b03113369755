"""From a checkpoint to a trainer, on the mesh that it was saved from or on another."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.core.errors import ModelError
from meshloom.core.mesh import Mesh
from meshloom.driver.options import CompileOptions, Progress
from meshloom.inspection.program import start
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.training.checkpoint import Run, read_run
from meshloom.training.optimizers import check_methods, kind_of, plain
from meshloom.training.trainer import Trainer, flat_inputs

_SAME_ORDER = "give the same parameters and groups, in the order in which they were saved"


def resume(
    folder: Path, options: CompileOptions, optimizer: Any, progress: Progress | None
) -> Trainer:
    """What the options leave open is as it was. If all is, nothing is compiled."""
    run, values = read_run(folder)
    if optimizer is not None:
        _check_optimizer(optimizer, run, values)
    executable = run.compiled.description.executable
    options = replace(
        options, mesh=options.mesh or executable.mesh, target=options.target or executable.target
    )
    is_same = (options.mesh, options.target) == (executable.mesh, executable.target)
    if is_same and options.shard is None and options.memory_limit is None:
        program = start(run.compiled, values, options.session, progress, flat_inputs, list)
        return Trainer(program, run, values, optimizer)
    return _compiled_again(run, values, options, optimizer, progress)


def _check_optimizer(optimizer: Any, run: Run, values: Weights) -> None:
    """Refuses one that cannot take the place of the run's own. It need not name its parameters, so
    a group is known by their shapes, and among groups of the same shapes by its options.
    """
    setup = run.source.setup
    if (kind := kind_of(optimizer)) != setup.kind:
        raise ModelError(f"optimizer: the run was saved with {setup.kind}, not {kind}")
    check_methods(kind, setup.groups, groups := optimizer.param_groups)
    shapes = [[tuple(values[name].shape) for name in each.parameters] for each in setup.groups]
    for number, (saved, group) in enumerate(zip(shapes, groups, strict=True)):
        if saved != [tuple(each.shape) for each in group["params"] if each.requires_grad]:
            raise ModelError(
                f"optimizer: group {number} trains parameters of other shapes than in the run; "
                f"{_SAME_ORDER}"
            )
    rates = [plain(kind, group) for group in groups]
    moved = [n for n, options in enumerate(rates) if options != run.rates[n]]
    saved_groups = [(shapes[n], run.rates[n]) for n in moved]
    if moved and all((shapes[n], rates[n]) in saved_groups for n in moved):
        raise ModelError(f"optimizer: the groups {moved} have each other's options; {_SAME_ORDER}")


def _compiled_again(
    run: Run, values: Weights, options: CompileOptions, optimizer: Any, progress: Progress | None
) -> Trainer:
    from meshloom.dialects.text.module import parse
    from meshloom.frontends.imported import Imported
    from meshloom.training.compilation import TrainingCompilation
    from meshloom.training.placements import on_other_mesh

    description, source, defaults = run.compiled.description, run.source, run.compiled.defaults
    if options.shard is None and isinstance(options.mesh, Mesh):
        shard = on_other_mesh(source.shard, description.executable.mesh, options.mesh)
        options = replace(options, shard=shard)
    if options.memory_limit is None:
        options = replace(options, memory_limit=source.memory_limit)
    convention = description.convention
    shapes = description.examples[: len(convention.inputs)]
    forward = Imported(
        parse(source.forward),
        weights={},
        aliases=description.aliases,
        examples=[np.broadcast_to(0, shape) for shape in shapes],
        convention=convention,
        flatten=partial(convention.flatten, defaults=defaults),
        unflatten=list,
        defaults=defaults,
    )
    compilation = TrainingCompilation(forward, source.setup, values, options, progress)
    return compilation.start(run.position, run.rates, optimizer)
