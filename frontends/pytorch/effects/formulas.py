"""A `torch.library.custom_op` that has `register_autograd`, as a `torch.autograd.Function`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.utils import fill_defaults, has_kwarg_only_args
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd import Function
from torch.utils import _pytree as pytree

from meshloom.frontends.pytorch.effects.functions import as_tuple


def with_formula(op: object) -> Callable[..., Any] | None:
    """What to call in place of the op, if it has a backward formula."""
    if isinstance(op, OpOverloadPacket):
        op = getattr(op, "default", None)
    definition = OPDEFS.get(op._name) if isinstance(op, OpOverload) else None
    return partial(_call, definition) if definition and definition._backward_fn else None


def _call(definition: CustomOpDef, /, *given: Any, **named: Any) -> Any:
    """A function sees only tensors that are arguments or results, so lists are flattened."""
    op = definition._opoverload
    positional, keywords = _bound(op, given, named)
    leaves, inputs = pytree.tree_flatten(positional, lambda x: x is not positional and _is_whole(x))
    outputs: list[pytree.TreeSpec] = []

    def forward(context: Any, *flat: Any) -> tuple[Any, ...]:
        args = inputs.unflatten(flat)
        result = op(*args, **keywords)
        context.needs_input_grad = inputs.unflatten(context.needs_input_grad)
        if definition._setup_context_fn:
            others = {"keyword_only_inputs": keywords} if has_kwarg_only_args(op._schema) else {}
            definition._setup_context_fn(ctx=context, inputs=args, output=result, **others)
        results, structure = pytree.tree_flatten(result)
        outputs.append(structure)
        return tuple(results)

    def backward(context: Any, *flat: Any) -> tuple[Any, ...]:
        assert definition._backward_fn
        cotangents = outputs[0].unflatten(flat)
        found = definition._backward_fn(context, *as_tuple(cotangents))
        return tuple(pytree.tree_leaves(found))

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(op._name, (Function,), members)
    results = function.apply(*leaves)
    return outputs[0].unflatten(results)


def _bound(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Every argument, by position unless it can only be named."""
    later = (each for each in op._schema.arguments[len(args) :] if not each.kwarg_only)
    args = (*args, *(kwargs.get(each.name, each.default_value) for each in later))
    return fill_defaults(op._schema, args, kwargs)  # type: ignore[no-any-return,no-untyped-call]


def _is_whole(value: object) -> bool:
    """A list of sizes has one gradient, which is None."""
    return not (isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in value))
