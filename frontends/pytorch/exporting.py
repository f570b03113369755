"""Running `torch.export` on a module."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch._subclasses.meta_utils import disable_inference_mode_for_fake_prop
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils import _pytree as pytree

from meshloom.core.errors import ModelError
from meshloom.frontends.dynamic import Dynamic, named_dimensions
from meshloom.frontends.pytorch.calling import by_full_names, is_tensor, named_leaves
from meshloom.frontends.pytorch.effects.repeating import Call
from meshloom.frontends.pytorch.effects.watching import Around, intercepted
from meshloom.frontends.pytorch.failures import tracing
from meshloom.frontends.pytorch.guards import any_sizes
from meshloom.frontends.pytorch.symbols import element_type

# With an example of 0 or 1, a dimension would pass for an empty or a broadcast one.
_LEAST_EXAMPLE = 2


def _naming_keywords(
    model: nn.Module, bound: inspect.BoundArguments
) -> AbstractContextManager[Any]:
    """Export cannot match dynamic sizes to `**kwargs`, so it is shown a parameter for each."""
    if bound.kwargs.keys() <= bound.signature.parameters.keys():
        return nullcontext()
    kind = inspect.Parameter.KEYWORD_ONLY
    leading = [each for each in bound.signature.parameters.values() if each.kind < kind]
    named = [inspect.Parameter(name, kind) for name in bound.kwargs]
    forward: Any = partial(model.forward)
    forward.__signature__ = inspect.Signature(
        [*(each for each in leading if each.name not in bound.kwargs), *named]
    )
    return patch.object(model, "forward", forward)


class Example:
    """A call of a module, with the sizes that may vary."""

    def __init__(
        self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic: Dynamic
    ) -> None:
        signature = inspect.signature(model.forward)
        try:
            self._bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            wanted = ", ".join(signature.parameters)
            raise ModelError(f"the example inputs do not fit forward({wanted}): {error}") from None
        self._model, self._leaves = model, named_leaves(self._bound.arguments)
        self._tensors = {name: leaf for name, leaf in self._leaves.items() if is_tensor(leaf)}
        self._dimensions = named_dimensions(by_full_names(dynamic, signature), self._tensors)
        self._device = next((t.device for t in chain(model.parameters(), model.buffers())), "cpu")

    def export(
        self, orders: Mapping[str, Sequence[int]], around: Around, training: bool = False
    ) -> ExportedProgram:
        """An input is traced as contiguous, unless `orders` gives its order in memory. In
        `training` it requires a gradient if its example does, so that `no_grad` can stop that.
        """
        shapes: Any = ShapesCollection()  # type: ignore[no-untyped-call]
        # Export reads no values, and would merge two inputs whose examples are one tensor.
        empty = {}
        for name, example in self._tensors.items():
            axes = [axis for owner, axis in self._dimensions if owner == name]
            shape = [max(n, _LEAST_EXAMPLE * (a in axes)) for a, n in enumerate(example.shape)]
            dtype = getattr(torch, element_type(example.dtype, f'the input "{name}"').library_name)
            order = tuple(orders.get(name, range(len(shape))))
            empty[name] = torch.empty_permuted(shape, order, dtype=dtype, device=self._device)
            empty[name].requires_grad_(training and getattr(example, "requires_grad", False))
            shapes[empty[name]] = dict.fromkeys(axes, Dim.AUTO)
        bound, model = self._with(empty), self._model
        dynamic = shapes if self._dimensions else None
        with (
            tracing(),
            any_sizes(),
            # A tensor that is made for inference does not count the writes to it.
            torch.inference_mode(False),
            disable_inference_mode_for_fake_prop(),
            torch.no_grad(),
            _naming_keywords(model, bound),
            intercepted(model, around),
        ):
            return torch.export.export(
                model, bound.args, bound.kwargs, dynamic_shapes=dynamic, strict=False
            )

    def resized(self) -> list[Call]:
        """The call itself, then for each symbol a larger and a smaller one, of the same values."""
        calls = []
        changes = [(symbol, by) for symbol in set(self._dimensions.values()) for by in (2, 0.5)]
        for symbol, factor in [(None, 1), *changes]:
            tensors = {n: torch.as_tensor(x).to(self._device) for n, x in self._tensors.items()}
            for name, axis in (key for key, own in self._dimensions.items() if own == symbol):
                doubled = torch.cat([tensors[name]] * 2, axis)
                tensors[name] = doubled.narrow(axis, 0, int(tensors[name].shape[axis] * factor))
            bound = self._with(tensors)
            calls.append((bound.args, bound.kwargs))
        return list(calls)

    def _with(self, tensors: Mapping[str, torch.Tensor]) -> inspect.BoundArguments:
        leaves = (self._leaves | dict(tensors)).values()
        arguments = pytree.tree_structure(self._bound.arguments).unflatten(leaves)
        return inspect.BoundArguments(self._bound.signature, arguments)
