"""From a program's fresh tensors to what a graph from Dynamo gives in PyTorch.

The code after a graph break can tell the difference: it may write to a view and read its base. So
results get the strides and the shared memory that they have in PyTorch, and writes reach arguments.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx

from meshloom.core.errors import ExecutionError, ModelError

SET_GRAD_MODE = torch._C._set_grad_enabled

Gradients: TypeAlias = Callable[
    [Sequence[Any], Mapping[int, Tensor], Sequence[int]], Mapping[int, Tensor]
]
"""From what was kept, the cotangents of some results, and the positions of some arguments, to the
gradients of those that have one.
"""

Forward: TypeAlias = Callable[[], tuple[Sequence[Tensor], Gradients | None, Sequence[Any]]]
"""Gives the values of `Results.computed`, the backward pass, and what to keep for it: the
arguments, and then any activations.
"""

_SYMBOLIC: dict[type, Callable[[Any], Any]] = {
    torch.SymInt: int,
    torch.SymFloat: float,
    torch.SymBool: bool,
}


def example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def symbol_of(value: object) -> Any:
    """If it is one symbol, and no number or formula."""
    expr = value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat) else None
    return expr if isinstance(expr, sympy.Symbol) else None


class Results:
    """`written` are the positions of the arguments that the graph writes to. `computed` are the
    values that a program must give: those arguments, then the results that are no views of any.
    """

    def __init__(self, graph: fx.Graph) -> None:
        nodes = list(graph.find_nodes(op="placeholder"))
        self._arguments = list(map(example_of, nodes))
        tensors = {n: each for n, each in enumerate(self._arguments) if isinstance(each, Tensor)}
        self.written = [n for n, each in tensors.items() if each._version]
        self._bases = {each.untyped_storage(): n for n, each in tensors.items()}
        returned: Any = graph.output_node().args[0]
        self._returned = list(map(example_of, returned))
        fresh = [
            node
            for node, each in zip(returned, self._returned, strict=True)
            if isinstance(each, Tensor) and not self._is_view(each)
        ]
        self.computed: list[fx.Node] = [*(nodes[n] for n in self.written), *fresh]
        self.has_gradient = any(example_of(node).requires_grad for node in self.computed)
        self._enables_grad = any(
            node.target is SET_GRAD_MODE and node.args[0] for node in graph.nodes
        )
        self._sharers = Counter(example_of(node).untyped_storage() for node in fresh)
        self._symbols = {
            symbol: n
            for n, node in enumerate(nodes)
            for each in (node, *(user for user in node.users if user.target == "item"))
            if (symbol := symbol_of(example_of(each))) is not None
        }

    def check(self, args: Sequence[Any], sources: Sequence[str]) -> None:
        """A program takes its arguments for separate tensors."""
        for n in self.written:
            for m, other in enumerate(args):
                if m != n and isinstance(other, Tensor) and _overlap(args[n], other):
                    raise ExecutionError(
                        f"the model writes to {sources[n]}, which shares memory with "
                        f"{sources[m]}; clone one of them"
                    )

    def finish(self, args: Sequence[Any], run: Forward) -> tuple[Any, ...]:
        with torch.set_grad_enabled(torch.is_grad_enabled() or self._enables_grad):
            return self._finish(args, run)

    def _finish(self, args: Sequence[Any], run: Forward) -> tuple[Any, ...]:
        values = tuple(
            (symbol, float(args[n]) if isinstance(args[n], Tensor) else args[n])
            for symbol, n in self._symbols.items()
        )

        def number(value: Any) -> Any:
            kind = _SYMBOLIC.get(type(value))
            return value if kind is None else kind(_evaluate(value.node.expr, values))

        examples = list(map(example_of, self.computed))
        computed = iter(_Compiled.apply(run, examples, *args))  # type: ignore[no-untyped-call]
        for n in self.written:
            is_leaf = args[n].requires_grad and args[n].is_leaf
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_leaf):
                args[n].copy_(next(computed))
        memory: dict[torch.UntypedStorage, Tensor] = {}

        def result(example: Any) -> Any:
            if not isinstance(example, Tensor):
                return number(example)
            storage, offset = example.untyped_storage(), number(example.storage_offset())
            shape, strides = list(map(number, example.shape)), tuple(map(number, example.stride()))
            if self._is_view(example):
                base, traced = args[n := self._bases[storage]], self._arguments[n]
                if example is traced:
                    return base
                offset += base.storage_offset() - number(traced.storage_offset())
                return (base if example.requires_grad else base.detach()).as_strided(
                    shape, strides, offset
                )
            value = next(computed)
            if self._sharers[storage] == 1 and value.stride() == strides:
                return value
            if storage not in memory:
                memory[storage] = value.new_empty(number(storage.nbytes()) // value.element_size())
            whole = memory[storage] if example.requires_grad else memory[storage].detach()
            view = whole.as_strided(shape, strides, offset)
            once = tuple(slice(None if stride else 1) for stride in strides)
            view[once] = value[once]
            return view

        return tuple(map(result, self._returned))

    def _is_view(self, example: Tensor) -> bool:
        position = self._bases.get(example.untyped_storage())
        return position is not None and self._arguments[position].dtype == example.dtype


class _Compiled(torch.autograd.Function):
    """The graph as one node of autograd's."""

    @staticmethod
    def forward(
        context: Any, run: Forward, examples: Sequence[Tensor], *args: Any
    ) -> tuple[Tensor, ...]:
        values, context.gradients, kept = run()
        pairs = list(zip(values, examples, strict=True))
        for value, example in pairs:
            if value.dtype != example.dtype:
                raise ModelError(
                    f"a result is {value.dtype} where PyTorch gives {example.dtype}; "
                    'in place of autocast, use the option "precision"'
                )
        results = [value.to(example.device) for value, example in pairs]
        constant = (
            r for r, (_, example) in zip(results, pairs, strict=True) if not example.requires_grad
        )
        context.mark_non_differentiable(*constant)
        context.set_materialize_grads(False)
        context.save_for_backward(*(each if isinstance(each, Tensor) else None for each in kept))
        context.numbers = [None if isinstance(each, Tensor) else each for each in kept]
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise ExecutionError(
                'the back end "meshloom" computes no gradient of a gradient; '
                "for create_graph=True, call the model itself"
            )
        pairs = zip(context.saved_tensors, context.numbers, strict=True)
        args = [number if tensor is None else tensor for tensor, number in pairs]
        seeds = {n: each for n, each in enumerate(cotangents) if each is not None}
        wanted = [n for n, is_needed in enumerate(context.needs_input_grad[2:]) if is_needed]
        found = context.gradients(args, seeds, wanted) if seeds else {}
        on_device = {n: gradient.to(args[n].device) for n, gradient in found.items()}
        return None, None, *map(on_device.get, range(len(context.needs_input_grad) - 2))


@lru_cache(maxsize=1 << 12)
def _evaluate(expr: Any, values: tuple[tuple[Any, float], ...]) -> Any:
    result = sympy.sympify(expr.xreplace({symbol: sympy.sympify(n) for symbol, n in values}))
    if result.free_symbols:
        raise ModelError("the graph gives a number that depends on the values in a tensor")
    return result


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the ranges of one storage that they span have a byte in common."""

    def span(x: Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        first = int(x.storage_offset())
        return first * x.element_size(), (first + last + 1) * x.element_size()

    if a.untyped_storage() is not b.untyped_storage() or not (a.numel() and b.numel()):
        return False
    starts, ends = zip(span(a), span(b), strict=True)
    return bool(max(starts) < min(ends))
