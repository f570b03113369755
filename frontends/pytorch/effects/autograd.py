"""Tracing a model for training: what only autograd would see becomes ops of the graph.

An op under `no_grad` gets detached operands, and a norm's update of its running statistics is
written out. What would change a gradient in any other way is refused.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.effects.formulas import with_formula
from meshloom.frontends.pytorch.effects.functions import with_functions
from meshloom.frontends.pytorch.effects.watching import Around, written_by
from meshloom.frontends.pytorch.source import place_here

_HOOKS = Tensor.register_hook, Tensor.register_post_accumulate_grad_hook
_DETACHING = Tensor.detach, torch.detach, torch.ops.aten.detach, torch.ops.aten.detach.default
_DIFFERENTIATING = torch.autograd.grad, torch.autograd.backward, Tensor.backward
_VIEWS = [getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real")]
"""The attributes that are ops."""
_REQUIRES_GRAD: Any = Tensor.requires_grad
_GRAD: Any = Tensor.grad
_GRAD_FN: Any = Tensor.grad_fn
_BELOW = Tensor.lt, Tensor.__lt__, torch.lt


def with_autograd(around: Around) -> Around:
    def run(call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with _Autograd(), torch.enable_grad():
            return around(partial(with_functions, call), args, kwargs)

    return run


def refuse_hooks(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise ModelError(f'"{name}" has a hook on its gradient, which would never run')
    for path, module in model.named_modules():
        if any(module._get_backward_hooks()) or module._get_backward_pre_hooks():
            subject = f'"{path}"' if path else "the model"
            raise ModelError(f"{subject} has a backward hook, which would never run")


def _refuse_hook(*args: Any, **kwargs: Any) -> NoReturn:
    raise ModelError(f"a hook on a gradient would never run{place_here()}")


class _GradFn:
    """A node of autograd's graph, as the model sees it: neither it nor its inputs take a hook."""

    register_hook = register_prehook = _refuse_hook

    def __init__(self, node: Any) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._node, name)
        if name == "next_functions":
            return tuple((node and _GradFn(node), position) for node, position in found)
        return found


def _refuse_unseen(function: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
    """These calls change gradients, and leave no op in a trace that says so."""
    if function in _HOOKS:
        _refuse_hook()
    if function in _DIFFERENTIATING:
        raise ModelError(
            f"the model takes a gradient itself, which cannot be trained through{place_here()}\n"
            "  write the gradient out in tensor ops"
        )
    if function == _GRAD.__set__ and args[1] is not None:
        raise ModelError(
            f"the model assigns to a tensor's grad, which no optimiser would see{place_here()}\n"
            "  return the gradient from the backward of a torch.autograd.Function"
        )
    if function in (Tensor.detach_, torch.detach_):
        is_wanted = False
    elif function in (Tensor.requires_grad_, _REQUIRES_GRAD.__set__):
        is_wanted = (*args[1:], *kwargs.values(), True)[0]
    else:
        return
    if args[0].requires_grad != is_wanted and (not is_wanted or isinstance(args[0], nn.Parameter)):
        raise ModelError(
            f"the model changes whether a tensor requires a gradient{place_here()}\n"
            "  use the result of detach() where no gradient should flow"
        )


def _needs_gradient(*values: Any) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in pytree.tree_leaves(values))


class _Autograd(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._detached: dict[int, torch.UntypedStorage] = {}
        self._uniform: dict[int, Tensor] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch._C._set_grad_enabled:
            # Export would wrap the region in a call, which it later inlines without a trace.
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)
        _refuse_unseen(function, args, kwargs)
        if function == _GRAD_FN.__get__:
            return (node := function(*args)) and _GradFn(node)
        if function in _DETACHING:
            return self._detach(args[0])
        if (
            torch.is_grad_enabled()
            and (own := with_formula(function))
            and _needs_gradient(args, kwargs)
        ):
            with self:
                return own(*args, **kwargs)
        # LayerDrop branches on this, even where its probability is zero.
        is_drawn = function in _BELOW and id(args[0]) in self._uniform and not args[0].ndim
        if is_drawn and [type(x) in (int, float) and x <= 0 for x in args[1:]] == [True]:
            return False
        for target in written_by(function, args, kwargs):
            self._check_write(target)
        function = _WRITTEN_OUT.get(function, function)
        is_attribute = getattr(function, "__name__", "") in ("__get__", "__set__")
        is_op = not is_attribute or function in _VIEWS
        if torch.is_grad_enabled() or not is_op or not _needs_gradient(args, kwargs):
            result = function(*args, **kwargs)
        else:
            result = self._without_gradient(function, args, kwargs)
        if function is torch.rand:
            self._uniform[id(result)] = result
        return result

    def _detach(self, x: Tensor) -> Tensor:
        if x.requires_grad and not x.is_leaf:
            self._detached[id(x.untyped_storage())] = x.untyped_storage()
        return x.detach()

    def _without_gradient(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        originals: dict[int, Tensor] = {}

        def detached(x: Tensor) -> Tensor:
            if not x.requires_grad:
                return x
            originals[id(new := self._detach(x))] = x
            return new

        args, kwargs = pytree.tree_map_only(Tensor, detached, (args, dict(kwargs)))
        result = function(*args, **kwargs)
        # An op that gives back its operand, such as `float()`, leaves it its gradient.
        return originals.get(id(result), result)

    def _check_write(self, target: Tensor) -> None:
        """Autograd would pass the gradient straight through such a write."""
        if target.requires_grad:
            is_hidden = not torch.is_grad_enabled() and not target.is_leaf
        else:
            is_hidden = id(target.untyped_storage()) in self._detached
        if is_hidden:
            raise ModelError(
                "the model writes to a tensor that has a gradient, hidden from autograd"
                f"{place_here()}\n  write to a clone, or compute a new tensor"
            )


def _track(running: Tensor | None, new: Tensor, momentum: float) -> None:
    if running is not None:
        running.copy_(running * (1 - momentum) + new * momentum)


def _wide(x: Tensor) -> Tensor:
    return x.detach().to(torch.promote_types(x.dtype, torch.float32))


def _batch_norm(*args: Any, **kwargs: Any) -> Tensor:
    call = inspect.signature(functional.batch_norm).bind(*args, **kwargs)
    call.apply_defaults()
    x, mean, variance, weight, bias, training, momentum, eps = call.args
    if not training or (mean is None and variance is None):
        return functional.batch_norm(*call.args)
    biased, average = torch.var_mean(_wide(x), [0, *range(2, x.ndim)], correction=0)
    count = x.numel() // x.shape[1]
    _track(mean, average, momentum)
    _track(variance, biased * count / (count - 1), momentum)
    return functional.batch_norm(x, None, None, weight, bias, True, momentum, eps)


def _instance_norm(*args: Any, **kwargs: Any) -> Tensor:
    call = inspect.signature(functional.instance_norm).bind(*args, **kwargs)
    call.apply_defaults()
    x, mean, variance, weight, bias, uses_input, momentum, eps = call.args
    if not uses_input or (mean is None and variance is None):
        return functional.instance_norm(*call.args)
    variances, averages = torch.var_mean(_wide(x), list(range(2, x.ndim)))
    _track(mean, averages.mean(0), momentum)
    _track(variance, variances.mean(0), momentum)
    return functional.instance_norm(x, None, None, weight, bias, True, momentum, eps)


_WRITTEN_OUT: dict[Any, Any] = {
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
}
"""Their ops update running statistics without saying so."""
