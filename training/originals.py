"""Noticing changes to the PyTorch model and optimiser, which the workers would never see."""

import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from meshloom.core.errors import ModelError
from meshloom.runtime.arrays import to_numpy
from meshloom.training.optimizers import COMPILE_AGAIN, Group, kind_of


def _checksum(tensor: Any) -> int:
    return zlib.crc32(to_numpy(tensor.detach()).tobytes())


class Originals:
    """The model and the optimiser as they were when the step was loaded. Either may be None."""

    def __init__(self, model: Any, optimizer: Any, groups: Sequence[Group]) -> None:
        modules = () if model is None else model.named_modules()
        self._modes = [(path, weakref.ref(each), each.training) for path, each in modules]
        self._optimizer = optimizer
        self._members, self._moments = self._trained(), self._state()
        self._names = [name for group in groups for name in group.parameters]
        self._versions = {name: each._version for name, each in self._named().items()}
        self._checksums: dict[str, int] = {}

    def allow_only(self, values: Mapping[str, Any]) -> None:
        """The model may be loaded with these, which are what the workers hold."""
        self._checksums = {n: _checksum(x) for n, x in values.items() if n in self._versions}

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
        for name, each in self._named().items():
            if each._version != self._versions[name] and not self._is_current(name, each):
                raise ModelError(
                    f'the model\'s parameters, such as "{name}", have been written to since the '
                    "step was compiled, which the workers would not see; load or initialise them "
                    "before compiling, or undo it by loading trainer.state_dict() into the model"
                )
            self._versions[name] = each._version

    def _is_current(self, name: str, parameter: Any) -> bool:
        known = self._checksums.get(name)
        return known is not None and (parameter.is_meta or known == _checksum(parameter))

    def _groups(self) -> list[list[Any]]:
        groups = getattr(self._optimizer, "param_groups", ())
        return [[each for each in group["params"] if each.requires_grad] for group in groups]

    def _trained(self) -> list[list[int]]:
        return [list(map(id, group)) for group in self._groups()]

    def _named(self) -> dict[str, Any]:
        parameters = (each for group in self._groups() for each in group)
        return dict(zip(self._names, parameters, strict=False))

    def _state(self) -> set[tuple[int, int]]:
        states = getattr(self._optimizer, "state", {}).values()
        held = (each for state in states for each in state.values())
        return {(id(each), getattr(each, "_version", 0)) for each in held}
