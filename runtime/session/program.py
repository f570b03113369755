"""A program that is loaded on workers, called as its model was."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeAlias, TypeVar

from meshloom.core.errors import ExecutionError, ModelError
from meshloom.runtime.arrays import to_numpy, to_torch
from meshloom.runtime.saved.compiled import Compiled
from meshloom.runtime.session.program_calls import ProgramCalls

S = TypeVar("S", bound=ProgramCalls)

Flatten: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any]], list[Any]]
Unflatten: TypeAlias = Callable[[Sequence[Any]], Any]


class LoadedProgram(Generic[S]):
    """Call it as you would the model, with whole tensors.

    Torch tensors in give torch tensors out, on the same device; arrays give arrays. `close`, or
    leaving a `with` block, frees what it holds, and stops the workers if they are its own.
    """

    def __init__(
        self,
        session: S | str,
        compiled: Compiled,
        flatten: Flatten | None = None,
        unflatten: Unflatten | None = None,
    ) -> None:
        """In place of a session, a program that cannot run has the reason. `flatten` and
        `unflatten` know the model's own containers, where the model is at hand.
        """
        convention = compiled.description.convention
        self._compiled = compiled
        self._from_torch = convention.from_torch
        self._session = session
        self._flatten = flatten or partial(convention.flatten, defaults=compiled.defaults)
        self._unflatten = unflatten or convention.unflatten

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        session, inputs = self.session, self._flatten(args, kwargs)
        if _has_gradient(inputs):
            # It needs torch, which a program does without.
            from meshloom.runtime.session.gradients import refusing_gradients

            return self._unflatten(refusing_gradients(partial(self._run, session), inputs))
        return self._unflatten(self._run(session, inputs, bool(args or kwargs)))

    def _run(self, session: S, inputs: Sequence[Any], has_arguments: bool = True) -> list[Any]:
        # Without arguments, the inputs are defaults, which do not say what the results should be.
        if has_arguments and (direct := session.call_directly(inputs)) is not None:
            return direct
        results: list[Any] = session.call(list(map(to_numpy, inputs)))
        first = _first_tensor(inputs)
        if first is not None or (self._from_torch and not (inputs and has_arguments)):
            results = list(map(to_torch, results))
        if first is not None and not first.is_cpu:
            results = [result.to(first.device) for result in results]
        return results

    @property
    def session(self) -> S:
        if isinstance(self._session, str):
            raise ExecutionError(self._session)
        return self._session

    def close(self) -> None:
        if not isinstance(self._session, str):
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _has_gradient(inputs: Sequence[Any]) -> bool:
    """Or, in forward mode, a tangent."""
    if forward_mode := sys.modules.get("torch.autograd.forward_ad"):
        for each in inputs:
            if getattr(each, "requires_grad", False):
                return True
        return forward_mode._current_level >= 0 and _first_tensor(inputs) is not None
    return False


def _first_tensor(inputs: Sequence[Any]) -> Any:
    if torch := sys.modules.get("torch"):
        for each in inputs:
            if isinstance(each, torch.Tensor):
                return each
    return None


def folder_at(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "" or "\0" in str(path):
        raise ModelError(f"expected the path of a folder, not {path!r}")
    return Path(os.path.expanduser(path))
