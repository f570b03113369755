"""A training step that is loaded on its workers."""

from __future__ import annotations

import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from meshloom.core.errors import ExecutionError
from meshloom.inspection.program import Program
from meshloom.runtime.arrays import Array, numpy_dtype, to_torch
from meshloom.runtime.saved.weights import Resident
from meshloom.runtime.session.program import Flatten, folder_at
from meshloom.runtime.session.session import ProgramSession
from meshloom.runtime.session.signature import FailedCheckError
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.runtime.weights.safetensors_file import file_chunks
from meshloom.training.checkpoint import Run, write_run
from meshloom.training.optimizers import Coefficients, check_methods, plain
from meshloom.training.originals import Originals
from meshloom.training.tensors import RunTensors

if TYPE_CHECKING:
    import torch

    from meshloom.inspection.explain.explanation import Explanation
    from meshloom.inspection.profile import Profile


class Trainer:
    """Made by `compile_training`, or by `load` from what `save` wrote.

    The parameters and moments stay on the workers, and the PyTorch model is not changed. `close`,
    or leaving a `with` block, stops the workers.

    report: as a program's. Parameters and moments count as state, and frozen ones as weights.
    grad_norm: the norm of all gradients in the last step, before clipping.
    """

    def __init__(
        self,
        program: Program,
        run: Run,
        values: Weights | None,
        optimizer: Any = None,
        flatten: Flatten | None = None,
        model: Any = None,
    ) -> None:
        """`program` takes and gives flat tensors. Without `values`, it has only a report."""
        description = run.compiled.description
        self.report = program.report
        self.grad_norm: float | None = None
        self._program, self._run, self._optimizer = program, run, optimizer
        self._setup, self._position = run.source.setup, run.position
        self._rates = [dict(options) for options in run.rates]
        self._originals = Originals(model, optimizer, self._setup.groups)
        self._flatten = flatten or partial(
            description.convention.flatten, defaults=run.compiled.defaults
        )
        self._lock = threading.RLock()
        if values is not None:
            try:
                self._tensors = RunTensors(description.executable, self._setup.tensors, values)
                self.session.load_states(values)
                self._position = self.session.from_first(run.position)
            except BaseException:
                program.close()
                raise

    @property
    def session(self) -> ProgramSession:
        return self._program.session

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The options that the next step reads: the optimiser's own, or else the saved ones."""
        groups: list[dict[str, Any]] = getattr(self._optimizer, "param_groups", self._rates)
        return groups

    @property
    def steps(self) -> int:
        """The batches that this run has taken, also before it was saved, and skipped ones too."""
        return self._position.batches

    @property
    def skipped(self) -> int:
        """The steps that changed nothing, because the loss or a gradient was not finite."""
        return self._position.skipped

    @property
    def loss_scale(self) -> float:
        """By what the next step multiplies the loss for its backward pass: 1 except in f16."""
        return self._position.loss_scale

    def step(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Trains on a whole batch, given as to the model, and returns its loss before the update.

        A batch that is refused changes nothing. Ctrl-C lets the step finish, unless it is repeated.
        """
        with self._lock, _finishing():
            self._check_whole()
            try:
                loss, norm, applies = self._program(*self._inputs(args, kwargs))
            except FailedCheckError:
                self.session.keep_states()
                raise
            is_applied, scales_loss = bool(applies), self._setup.scales_loss
            self._position = self._position.after(is_applied, scales_loss)
            self.grad_norm = float(norm)
            self._originals.allow_only({})
        if self._optimizer is not None:
            # A scheduler warns if it steps before its optimiser has.
            self._optimizer._opt_called = True
        if not is_applied and not (scales_loss and loss.isfinite()):
            cause = "a gradient" if loss.isfinite() else "the loss"
            warnings.warn(f"step {self.steps} was skipped: {cause} is not finite", stacklevel=2)
        return loss  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Copies of the model's parameters and buffers, whole, under its own names and in its own
        types. Tied ones are one tensor. Under torchrun, every rank must call it.
        """
        entries = self._setup.entries
        dtypes = {entry.name: numpy_dtype(entry.dtype) for entry in entries.values()}
        with self._lock:
            self._check_whole()
            found = {
                name: to_torch(whole.astype(dtypes[name], order="C", copy=False))
                for name, whole in self._tensors.read(self.session.read_weight, dtypes)
            }
            self._originals.allow_only(found)
        return {key: found[entry.name] for key, entry in entries.items()}

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a folder from which `load` resumes. If that fails, an earlier one stays whole."""
        folder, kind = folder_at(path), self._setup.kind

        def write(resident: Resident) -> None:
            rates = [plain(kind, options) for options in self.param_groups]
            specs = self._tensors.specs
            arrays = (whole for _, whole in self._tensors.read(resident, specs))
            run = replace(self._run, position=self._position, rates=rates)
            write_run(folder, run, file_chunks(specs, arrays))

        with self._lock:
            self._check_whole()
            self.session.with_weights(write)

    def explain(self) -> Explanation:
        """Why the step holds and sends what it does."""
        return self._program.explain()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel and collective of a step on this batch, and changes nothing."""
        with self._lock:
            self._check_whole()
            *inputs, scale, coefficients = self._inputs(args, kwargs)
            # With this scale the norm is not finite, so the step is skipped.
            return self._program.profile(*inputs, scale * 0, coefficients)

    def close(self) -> None:
        self._program.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        setup, position, groups = self._setup, self._position, self.param_groups
        check_methods(setup.kind, setup.groups, groups)
        self._originals.check()
        rows = [
            Coefficients.of(setup.kind, options, taken + 1)
            for options, taken in zip(groups, position.steps, strict=True)
        ]
        executable = self.session.executable
        own = zip((position.key, position.loss_scale, rows), executable.inputs[-3:], strict=True)
        arrays: list[Array] = [
            np.array(value, numpy_dtype(executable.tensors[port.tensor].dtype))
            for value, port in own
        ]
        given = (x.detach() if hasattr(x, "detach") else x for x in self._flatten(args, kwargs))
        return [*given, *map(to_torch, arrays)]

    def _check_whole(self) -> None:
        if self.session.is_closed:
            raise ExecutionError(
                "the trainer is closed, and its workers held the parameters; "
                "resume from the last checkpoint with meshloom.load"
            )
        if self.session.needs_reset:
            raise ExecutionError(
                "a step was stopped halfway, so some parameters may be a step ahead of others; "
                "resume from the last checkpoint with meshloom.load"
            )


def flat_inputs(args: Sequence[Any], kwargs: object) -> list[Any]:
    """How a trainer calls its program."""
    return list(args)


@contextmanager
def _finishing() -> Iterator[None]:
    """Holds back one Ctrl-C until the block ends, so that the caller can still save."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []

    def hold(number: int, frame: Any) -> None:
        held.append(frame)
        signal.signal(number, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    for frame in held:
        handler(signal.SIGINT, frame)
