"""Tracing a `torch.autograd.Function`.

Its `backward` is traced right after its `forward`, on tensors that stand for the cotangents.
`differentiate` later moves those ops to the backward pass, and puts the cotangents in. PyTorch
would run it after the whole model, so it runs once more then, and must make the same calls.
"""

import copy
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx, _SingleLevelFunction
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.aten.gradients import cotangent, own_backward
from meshloom.frontends.pytorch.effects.watching import written_by
from meshloom.frontends.pytorch.failures import tracing
from meshloom.frontends.pytorch.source import place_here


def with_functions(model: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
    """`Function.apply` ends in its base class, also where a model has bound it to a name."""
    calls, thread = _Calls(), threading.get_ident()

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            # The compiler decides by itself what to recompute.
            if function is CheckpointFunction:
                return args[0](*args[2:])
            if torch.is_grad_enabled() and any(map(_needs_gradient, args)) and _is_own(function):
                return calls.trace(function, args, kwargs)
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)

    with patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True):
        result = model(*inputs, **named)
        calls.check()
    return result


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _is_own(function: Any) -> bool:
    """`torch.library` makes a function for each op of its own, which runs where no trace sees it.
    `with_formula` has taken the place of those whose backward can be found.
    """
    if function.backward.__module__ != torch._library.autograd.__name__:
        return bool(function.__module__ != CheckpointFunction.__module__)
    # That of an op with lists of tensors is wrapped once more.
    backward = inspect.getclosurevars(function.backward).nonlocals.get("orig_backward")
    op = inspect.getclosurevars(backward or function.backward).nonlocals.get("info")
    if op is None or op._backward_fn is not None:
        raise ModelError(
            f"the model calls {function.__name__}, whose own backward would never run"
            f"{place_here()}\n  define the op with torch.library.custom_op, or call it in a "
            "torch.autograd.Function that has this backward"
        )
    return False


def as_tuple(given: Any) -> tuple[Any, ...]:
    return given if isinstance(given, tuple) else (given,)


def _is_among(tensor: object, tensors: Sequence[Tensor]) -> bool:
    return any(tensor is each for each in tensors)


class _Context(FunctionCtx):
    to_save: Sequence[Tensor] = ()  # type: ignore[assignment]
    dirty_tensors: Sequence[Tensor] = ()  # type: ignore[assignment]
    non_differentiable: Sequence[Tensor] = ()  # type: ignore[assignment]
    materialize_grads = True

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_needs_gradient, args))

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        return tuple(self.to_save)


class _Outside(TorchFunctionMode):
    """Notes the tensors that a `backward` reads and has not made, and refuses a write to one."""

    def __init__(self, cotangents: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.read: dict[torch.UntypedStorage, Tensor] = {}
        self._made = {each.untyped_storage() for each in cotangents if each is not None}
        self._values: list[Any] = list(cotangents)
        self.calls: list[Any] = []

    def transcript(self) -> list[object]:
        """Equal for two runs that have made the same calls, on the same tensors from outside."""
        numbers = {id(x): n for n, x in enumerate(self._values)}
        return [
            (id(x) in numbers, numbers.get(id(x), id(x))) if isinstance(x, Tensor) else repr(x)
            for x in self.calls
        ]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(x.untyped_storage() not in self._made for x in written_by(function, args, kwargs)):
            raise ModelError(f"it writes to a tensor that it has not made{place_here()}")
        result = function(*args, **kwargs)
        self.calls += pytree.tree_leaves((function, args, kwargs))
        self._values += pytree.tree_leaves(result)
        made = _by_storage(result)
        given = _by_storage((args, kwargs)) if made else {}
        self.read |= {storage: x for storage, x in given.items() if storage not in self._made}
        self._made |= made.keys() - self.read.keys()
        return result


def _by_storage(tree: Any) -> dict[torch.UntypedStorage, Tensor]:
    return {x.untyped_storage(): x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)}


class _Calls:
    """Those of functions, in one call of a model."""

    def __init__(self) -> None:
        self._numbers = count()
        self._reads: list[tuple[str, Tensor, int]] = []
        self._traced: list[tuple[str, _Outside, Callable[[], tuple[_Outside, Any]]]] = []

    def check(self) -> None:
        """Runs each `backward` again, in PyTorch's order and outside the trace."""
        for name, tensor, version in self._reads:
            if tensor._version != version:
                raise ModelError(
                    f"{name}.backward reads a tensor that the model overwrites before it runs; "
                    "keep a clone for it"
                )
        for name, first, run in reversed(self._traced):
            with disable_proxy_modes_tracing():
                second, _ = run()
            if first.transcript() != second.transcript():
                raise ModelError(
                    f"{name}.backward reads Python state that changes after {name}.forward; "
                    "pass what it needs to forward, and keep that in ctx"
                )

    def trace(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        context = _Context(args)
        # As a leaf, an activation can be overwritten under no_grad.
        given = [
            x.detach().clone().requires_grad_() if _needs_gradient(x) and not x.is_leaf else x
            for x in args
        ]
        with torch.no_grad():
            if function.setup_context is Function.setup_context:
                result = function.forward(context, *given, **kwargs)
            else:
                result = function.forward(*given, **kwargs)
                function.setup_context(context, tuple(given), result)
        outputs = as_tuple(result)
        seeds = {
            position: cotangent(y.detach(), next(self._numbers))
            for position, y in enumerate(outputs)
            if isinstance(y, Tensor) and y.is_floating_point()
            if not _is_among(y, context.non_differentiable)
        }
        pairs: list[tuple[Tensor, Tensor]] = []
        if seeds:
            run = partial(_backward, function, context, args, outputs, seeds)
            (outside, pairs), name = run(), function.__name__
            self._reads += [(name, x, x._version) for x in outside.read.values()]
            # PyTorch's control flow has captured its functions, and makes new graphs in each run.
            if not function.__module__.startswith(torch._higher_order_ops.__name__):
                self._traced.append((name, outside, run))
        sources, gradients = [x for x, _ in pairs], [gradient for _, gradient in pairs]
        results = [y.detach() if _needs_gradient(y) else y for y in outputs]
        for position, seed in seeds.items() if pairs else ():
            results[position] = own_backward(results[position], seed, sources, gradients)
        for x, own in zip(args, given, strict=True):
            if isinstance(own, Tensor) and _is_among(own, context.dirty_tensors):
                position = next(n for n, y in enumerate(outputs) if y is own)
                results[position] = x.copy_(results[position])
            elif own is not x and own._version:
                raise ModelError(
                    f"{function.__name__}.forward overwrites an argument without ctx.mark_dirty"
                    f"{place_here()}"
                )
        return tuple(results) if isinstance(result, tuple) else results[0]


def _backward(
    function: Any,
    context: _Context,
    args: Sequence[Any],
    outputs: Sequence[Any],
    seeds: Mapping[int, Tensor],
) -> tuple[_Outside, list[tuple[Tensor, Tensor]]]:
    """What it has done, and each argument that gets one, with its gradient."""

    def given(position: int, y: object) -> Any:
        if position in seeds:
            return seeds[position].clone()
        is_zero = isinstance(y, Tensor) and context.materialize_grads
        return torch.zeros_like(y) if isinstance(y, Tensor) and is_zero else None

    backward = function.backward if function.vjp is Function.vjp else function.vjp
    # It may delete from its context what it has used.
    own = copy.copy(context)
    try:
        with tracing(), torch.no_grad():
            cotangents = [given(position, y) for position, y in enumerate(outputs)]
            with _Outside(cotangents) as outside:
                is_boxed = getattr(function, "boxed_grads_call", False)
                found = backward(own, *([cotangents] if is_boxed else cotangents))
            found = tuple(found) if isinstance(found, list) else as_tuple(found)
            if len(found) < len(args) or any(g is not None for g in found[len(args) :]):
                raise ModelError(f"it gives {len(found)} gradients for {len(args)} arguments")
            outside.calls += found
            return outside, [
                (x, gradient.detach().sum_to_size(x.shape).to(x.dtype))
                for x, gradient in zip(args, found, strict=False)
                if _needs_gradient(x) and gradient is not None
            ]
    except ModelError as error:
        cause = str(error).removeprefix("cannot export the model: ")
        raise ModelError(f"cannot trace {function.__name__}.backward: {cause}") from error
