"""Noticing changes to the PyTorch model and optimiser, which the workers would never see."""

import weakref
from typing import Any

from meshloom.core.errors import ModelError
from meshloom.training.optimizers import COMPILE_AGAIN, kind_of


class Originals:
    """The model and the optimiser as they were when the step was loaded. Either may be None."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        modules = () if model is None else model.named_modules()
        self._modes = [(path, weakref.ref(each), each.training) for path, each in modules]
        self._optimizer = optimizer
        self._members, self._moments = self._trained(), self._state()
        self._versions: list[int] | None = self._writes()

    def allow_writes(self) -> None:
        """Once the trained values have been given out, the model may be loaded with them."""
        self._versions = None

    def check(self) -> None:
        for path, reference, was_training in self._modes:
            if (module := reference()) is not None and module.training != was_training:
                subject = f'"{path}"' if path else "the model"
                mode, call = ("training", "train") if was_training else ("evaluation", "eval")
                raise ModelError(
                    f"{subject} has left {mode} mode, in which the step was compiled; "
                    f"call its {call}(), or {COMPILE_AGAIN}"
                )
        if self._optimizer is None:
            return
        kind_of(self._optimizer)
        if self._trained() != self._members:
            raise ModelError(
                "optimizer: its parameters, or which of them require a gradient, have changed "
                f"since the step was compiled; {COMPILE_AGAIN}"
            )
        if not self._state() <= self._moments:
            raise ModelError(
                "optimizer: it has stepped or loaded moments since the step was compiled, which "
                "the workers would not see; do that before compiling"
            )
        if self._versions not in (None, self._writes()):
            raise ModelError(
                "the model's parameters have been written to since the step was compiled, which "
                "the workers would not see; load or initialise them before compiling"
            )

    def _groups(self) -> list[list[Any]]:
        groups = getattr(self._optimizer, "param_groups", ())
        return [[each for each in group["params"] if each.requires_grad] for group in groups]

    def _trained(self) -> list[list[int]]:
        return [list(map(id, group)) for group in self._groups()]

    def _writes(self) -> list[int]:
        return [each._version for group in self._groups() for each in group]

    def _state(self) -> set[tuple[int, int]]:
        states = getattr(self._optimizer, "state", {}).values()
        held = (each for state in states for each in state.values())
        return {(id(each), getattr(each, "_version", 0)) for each in held}
