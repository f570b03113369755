"""Watching one traced call of a model, and leaving the model as it was."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.effects.buffers import buffers_of, own_assignments, write_back
from meshloom.frontends.pytorch.effects.holders import is_library
from meshloom.frontends.pytorch.effects.outside import watching_outside
from meshloom.frontends.pytorch.effects.reachable import Reachable, Settings
from meshloom.frontends.pytorch.mutation import not_a_buffer
from meshloom.frontends.pytorch.source import place_here

Around: TypeAlias = Callable[[Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]
"""Takes the model's call and its arguments, and runs in its place."""

_DATA: Any = Tensor.data
_LAYOUT_QUESTIONS = Tensor.stride, Tensor.is_contiguous, Tensor.storage_offset
_IN_PLACE = re.compile(r"(?!requires_grad_)\w*[^_]_|__setitem__|__i(?!n[dtv]|ter)\w+__")


@contextmanager
def intercepted(model: nn.Module, around: Around) -> Iterator[None]:
    """Export runs `around` in place of the model, with the model's own hooks inside it."""
    attributes = [(vars(each), dict(vars(each))) for each in model.modules()]
    owner: Any
    if isinstance(model, fx.GraphModule):
        owner, name = fx.Interpreter, "run"
    elif type(model).__call__ is not nn.Module.__call__:
        owner, name = type(model), "__call__"
    else:
        owner, name = model, "_compiled_call_impl"
    call, is_inside = model._call_impl if owner is model else getattr(owner, name), False

    def instead(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        own = () if owner is model else args[:1]
        if is_inside or any((x.module if name == "run" else x) is not model for x in own):
            return call(*args, **kwargs)
        is_inside = True
        with own_assignments():
            # A context variable cannot be unset again, so the call gets a copy of them all.
            return copy_context().run(around, partial(call, *own), args[len(own) :], kwargs)

    try:
        with patch.object(owner, name, instead):
            yield
    finally:
        # Export leaves a copy in place of each list and dict, which others may refer to.
        for current, saved in attributes:
            current.update(saved)


@dataclass
class Effects:
    """What a call did that its trace does not show."""

    changes: dict[str, object] = field(default_factory=dict)
    """The new values of the model's Python state, as `Reachable.changes` gives them."""

    changes_state: bool = False
    """Whether `changes` holds more than what was read from outside, such as the time."""

    settings: Settings = field(default_factory=dict)
    """The changes that are plain values, in a form that can be made again."""

    written: set[str] = field(default_factory=set)
    """The buffers that were updated."""

    inspected: list[Tensor] = field(default_factory=list)
    """The tensors whose strides the model asked for."""

    def record(
        self,
        model: nn.Module,
        call: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Makes the call, and undoes its changes. Refuses what no program could repeat."""
        named = _named_arguments(model, args, kwargs)
        state, given, buffers = Reachable({"": model}), Reachable(named), buffers_of(model)
        try:
            state.refuse_iterators()
            with watching_outside(state) as readings, _Unseen(self, [state, given]):
                results = call(*args, **kwargs)
            if source := readings.randomness or next(iter(state.drawn_from()), None):
                raise ModelError(
                    f'the model draws random numbers from "{source}", and a program would repeat '
                    "the same ones; draw from meshloom.random, or pass them in as a tensor"
                )
            for name in given.changes():
                raise ModelError(
                    f'the model changes its argument "{name}", which the caller of a program would '
                    "not see; return the new value instead"
                )
            results = write_back(buffers, results)
            self.written = {each.path for each in buffers if each.is_written}
            self.changes_state = bool(changes := state.changes())
            self.settings = state.settings() if changes else {}
            self.changes = changes | dict.fromkeys(readings.changing, "read")
            # A container among the results may be one of those that are about to be restored.
            return pytree.tree_map(lambda leaf: leaf, results) if self.changes else results
        finally:
            state.restore()


def _named_arguments(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names = list(inspect.signature(model.forward).parameters)
    names += [f"args.{position}" for position in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def written_by(function: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call of a torch function overwrites."""
    name = getattr(function, "__name__", "").partition(".")[0]
    is_in_place = _IN_PLACE.fullmatch(name) or kwargs.get("inplace")
    targets = pytree.tree_leaves(args[:1] if is_in_place else kwargs.get("out"))
    return [each for each in targets if isinstance(each, Tensor)]


class _Unseen(TorchFunctionMode):
    """Handles the uses of a tensor that leave no op in a trace."""

    def __init__(self, effects: Effects, known: Sequence[Reachable]) -> None:
        super().__init__()
        self._effects, self._known = effects, known

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Dynamo captures the body of a scan, and refuses side effects there by itself.
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        if function == _DATA.__get__:
            return args[0].detach()
        if function == _DATA.__set__:
            return self._assign_data(*args)
        self._refuse_real_write(function, args, kwargs)
        asker = sys._getframe(1).f_globals.get("__name__")
        if function in _LAYOUT_QUESTIONS and not is_library(asker):
            self._effects.inspected.append(args[0])
        # These give the tensor itself or a copy, by its strides. The graph must tell the two apart.
        if function is Tensor.contiguous:
            return torch.ops.aten.contiguous(torch.ops.aten.alias(args[0]), **kwargs)
        if function is Tensor.to and "memory_format" in kwargs:
            return function(torch.ops.aten.alias(args[0]), *args[1:], **kwargs)
        return function(*args, **kwargs)

    def _name_of(self, tensor: Tensor) -> str | None:
        return next(filter(None, (each.name_of(tensor) for each in self._known)), None)

    def _refuse_real_write(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        """Only weights, buffers and inputs are fake. A write to another tensor would be made."""
        for target in written_by(function, args, kwargs):
            if not is_fake(target):
                base = target if target._base is None else target._base
                if path := self._name_of(target) or self._name_of(base):
                    raise not_a_buffer(path, place_here())

    def _assign_data(self, tensor: Tensor, new: Tensor) -> None:
        """`tensor.data += 1` assigns what is there already."""

        def view(x: Tensor) -> object:
            return x.untyped_storage(), x.dtype, str((x.shape, x.stride(), x.storage_offset()))

        if view(tensor) != view(new):
            name = self._name_of(tensor)
            subject = f'"{name}.data"' if name else "a tensor's data"
            raise ModelError(
                f"the model assigns to {subject}, which tracing cannot follow{place_here()}\n"
                "  assign to the buffer or variable itself, or write into it with copy_()"
            )
