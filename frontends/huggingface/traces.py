"""Watching a model run, to see which weights it reads and which of its layers do the same."""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from inspect import currentframe
from itertools import chain
from numbers import Number
from traceback import walk_stack
from types import CodeType
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from meshloom.frontends.huggingface.shapes import Shapes

_ITS_NUMBER = re.compile(r"layer_(idx|id|number)")


@dataclass
class Trace:
    """All that one call of a layer does, in terms that do not say which layer it is.

    It `is_closed` if the only thing that it changes or gives out is its result, beside
    the parts of the cache that it has `owned`. `operands` are the identities of what it reads.
    """

    path: str
    names: dict[int, Hashable]
    steps: list[Hashable] = field(default_factory=list)
    owned: list[str] = field(default_factory=list)
    operands: set[int] = field(default_factory=set)
    keys: int | None = None
    is_closed: bool = True


class Tracer(TorchFunctionMode):
    """`tensors` has every operand by its identity, and `current` the layer that is running."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.traces: list[Trace] = []
        self.current: Trace | None = None
        self._makers: dict[int, Trace] = {}
        self._versions: dict[int, int] = {}
        self._objects: dict[int, object] = {}
        self._shapes = Shapes()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as undo:
            for path, layer in model.named_modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    # A stand-in may later put a tensor that it has computed in a weight's place.
                    held = chain(layer.named_parameters(), layer.named_buffers())
                    names = {id(x): (name, x.shape, x.dtype) for name, x in held}
                    traced = partial(self._call, path, layer, names, layer.forward)
                    undo.enter_context(patch.object(layer, "forward", traced))
            with self:
                yield

    def repeats(self) -> Iterator[tuple[Trace, Trace]]:
        """Each layer that does what an earlier one does, with the first such."""
        paths, first = [trace.path for trace in self.traces], dict[Hashable, Trace]()
        for trace in self.traces:
            if trace.is_closed and paths.count(trace.path) == 1:
                earlier = first.setdefault(tuple(trace.steps), trace)
                yield from [(trace, earlier)] * (earlier is not trace)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = self._described((args, kwargs))
        result = self._shapes.call(func, args, kwargs or {})
        if (trace := self.current) is not None:
            trace.steps.append((func, operands))
            for made in result if isinstance(result, tuple | list) else [result]:
                if isinstance(made, Tensor) and id(made) not in self.tensors:
                    self.tensors[id(made)], self._makers[id(made)] = made, trace
                    trace.names[id(made)] = len(trace.names)
        return result

    def _call(
        self, path: str, layer: nn.Module, names: Any, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.current is not None or not (args and isinstance(hidden := args[0], Tensor)):
            return forward(*args, **kwargs)
        self._described(hidden)
        given = self._described((args[1:], kwargs))
        trace = Trace(path, names | {id(hidden): ("input", hidden.shape, hidden.dtype)})
        # A setting may matter only for other sizes than these.
        trace.steps += [given, *map(_settings, layer.modules())]
        self.traces.append(trace)
        self.current, self._versions = trace, {}
        try:
            result = forward(*args, **kwargs)
            trace.steps.append(self._described(result))
        finally:
            self.current, versions, self._versions = None, self._versions, {}
        self._makers.pop(id(result), None)
        is_alike = isinstance(result, Tensor) and result.shape == hidden.shape
        trace.is_closed &= is_alike and result.dtype == hidden.dtype and result is not hidden
        trace.is_closed &= all(self.tensors[key]._version == n for key, n in versions.items())
        return result

    def _described(self, given: Any) -> Hashable:
        trace = self.current
        match given:
            case Tensor():
                self.tensors[key := id(given)] = given
                if (maker := self._makers.get(key)) is not trace:
                    if maker is not None:
                        maker.is_closed = False
                    self._versions.setdefault(key, given._version)
                if trace is None:
                    return "shared", key
                trace.operands.add(key)
                return trace.names.get(key, ("shared", key))
            case tuple() | list():
                return tuple(map(self._described, given))
            case dict():
                return tuple((key, self._described(value)) for key, value in given.items())
            case slice():
                return "slice", self._described((given.start, given.stop, given.step))
            case int() if trace is not None and given == trace.keys:
                return "keys"
        if _is_value(given):
            return repr(given)
        # An object that is freed leaves its identity to the next.
        self._objects[id(given)] = given
        return id(given)


class Route(TorchFunctionMode):
    """The `places` in a model's code from which it calls PyTorch."""

    def __init__(self, model: nn.Module) -> None:
        self.places: set[tuple[CodeType, int]] = set()
        self._files = {type(each).__module__ for each in model.modules()}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        frames = (each for each, _ in walk_stack(currentframe()))
        own = (each for each in frames if each.f_globals.get("__name__") in self._files)
        self.places.update((each.f_code, each.f_lasti) for each in own)
        return func(*args, **kwargs or {})


def _is_value(given: object) -> bool:
    """Whether its text says all about it, as that of a number or a dtype does."""
    is_plain = type(given).__module__ in ("builtins", "torch") and not callable(given)
    return is_plain or isinstance(given, Number)


def _settings(module: nn.Module) -> Hashable:
    own = (
        (name, repr(vars(value) if isinstance(value, PreTrainedConfig) else value))
        for name, value in vars(module).items()
        if _is_setting(value) and not _ITS_NUMBER.fullmatch(name)
    )
    return type(module), *own


def _is_setting(given: object) -> bool:
    if isinstance(given, tuple | list):
        return all(map(_is_setting, given))
    return isinstance(given, Number | str | PreTrainedConfig | None)
