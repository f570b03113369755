"""`compile_training`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch

from meshloom.core.errors import CompileError
from meshloom.core.mesh import Mesh
from meshloom.core.precision import Precision
from meshloom.core.targets import TargetName
from meshloom.dialects.stages import MAX_MICROBATCHES
from meshloom.driver.arguments import check_arguments
from meshloom.driver.importing import Dynamic
from meshloom.driver.options import CompileOptions, Progress, Shard
from meshloom.runtime.session.options import SessionChoice, is_count
from meshloom.runtime.session.session import Session
from meshloom.training.compilation import TrainingCompilation
from meshloom.training.forward import import_forward
from meshloom.training.placements import refuse_stages
from meshloom.training.run import FIRST_SCALE, Position
from meshloom.training.trainer import Trainer


def compile_training(
    model: torch.nn.Module,
    inputs: Any = None,
    *,
    optimizer: torch.optim.Optimizer,
    max_grad_norm: float | None = None,
    microbatches: int | None = None,
    seed: int | None = None,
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
    devices: Sequence[int] | None = None,
    timeout: float | None = None,
    threads: int | None = None,
) -> Trainer:
    """Compiles forward, backward and the optimiser as one step, and loads it on the workers.

    model: its `forward` gives the loss, or a result with `.loss`. It is traced in the mode that it
        is in, so call `model.train()` for dropout and batch statistics.
    inputs: an example batch, as a tuple of arguments or a dict of them by name.
    optimizer: an `SGD`, `Adam` or `AdamW`. Its groups and any moments are read now, and its rates
        at each step, so a scheduler works. Its own `step` is not to be called.
    max_grad_norm: clips the gradients to this global norm.
    microbatches: into how many parts the batch is divided, whose gradients are accumulated.
    seed: of dropout and the other random ops. The default is the last `torch.manual_seed`.
    precision: "bf16" or "f16" for mixed precision, with parameters and moments in f32.
    memory_limit: the most bytes on a worker, activations included. To fit, some are recomputed.
    stages: refused, as a mesh axis `pp` is.

    The rest are as in `compile`.
    """
    # The options' microbatches are those of a pipeline.
    options = CompileOptions.from_keywords(locals() | {"microbatches": None})
    check_arguments(dynamic=dynamic)
    refuse_stages(options)
    is_number = isinstance(max_grad_norm, Real) and not isinstance(max_grad_norm, bool)
    if not (max_grad_norm is None or (is_number and max_grad_norm > 0)):
        raise CompileError(f"max_grad_norm: expected a positive number, not {max_grad_norm!r}")
    count = 1 if microbatches is None else microbatches
    if not (is_count(count) and 0 < count <= MAX_MICROBATCHES):
        raise CompileError(f"microbatches: expected 1 to {MAX_MICROBATCHES}, not {count!r}")
    if not (seed is None or (isinstance(seed, Integral) and not isinstance(seed, bool))):
        raise CompileError(f"seed: expected an integer, not {seed!r}")
    forward = import_forward(model, inputs, dynamic, optimizer, options.code().precision, weights)
    clipping = None if max_grad_norm in (None, math.inf) else float(max_grad_norm or 0)
    setup = replace(forward.setup, max_grad_norm=clipping, microbatches=int(count))
    position = Position(
        torch.initial_seed() if seed is None else int(seed),
        forward.steps,
        loss_scale=FIRST_SCALE if setup.scales_loss else 1.0,
    )
    compilation = TrainingCompilation(forward.imported, setup, forward.values, options, progress)
    return compilation.start(position, (), optimizer, model)
