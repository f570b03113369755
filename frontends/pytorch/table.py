"""The table from ATen ops to the rules that import them.

A rule takes a `Call`, then the op's arguments by their names in its schema, with `x` for `self`
or `input`. An argument that the rule does not take must be left at its default, so none is ever
dropped unseen.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch._ops import OpOverload
from torch.fx import Node

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.sizes import Shape
from meshloom.dialects.syntax import Spec
from meshloom.frontends.graph import Graph, Operand, Value
from meshloom.frontends.pytorch.symbols import Symbols

Function = TypeVar("Function", bound=Callable[..., Value | Sequence[Value]])

_SYNONYMS = {
    **{"self": "x", "input": "x", "mat2": "other", "vec": "other"},
    **{"dims": "dim", "from": "low"},
}
# These say where and how elements are stored, and nothing about their values.
_STORAGE = frozenset({"device", "pin_memory", "memory_format", "non_blocking", "copy", "layout"})


@dataclass(frozen=True)
class Call:
    """One use of an op, with the types that PyTorch gave its results.

    A rule may leave a 16-bit result in f32: the importer rounds it. It may leave out the last
    results, where they serve only gradients. In training, `keys` gives one for each random draw.
    """

    graph: Graph
    results: Sequence[Spec]
    node: Node
    symbols: Symbols
    keys: Iterator[Value] | None = None

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    def typed(self, operand: Operand) -> Value:
        return self.graph.tensor(operand, self.dtype)

    def wide(self, operand: Operand) -> Value:
        """The operand in the type in which PyTorch computes the result."""
        return self.graph.tensor(operand, self.dtype.wide)

    def promoted(self, *operands: Operand) -> list[Value]:
        """The operands of a single operator, in one type that rounds no scalar to 16 bits."""
        has_scalar = any(
            not isinstance(x, Value) or (x.rank == 0 and x.dtype is not self.dtype)
            for x in operands
        )
        return list(map(self.wide if has_scalar else self.typed, operands))


def given_arguments(node: Node) -> list[tuple[torch.Argument, Any]]:
    """Each argument of the op's schema, with its value in this use."""
    assert isinstance(node.target, OpOverload)
    schema = node.target._schema.arguments
    given = dict(zip((a.name for a in schema), node.args, strict=False)) | node.kwargs
    return [(argument, given.get(argument.name, argument.default_value)) for argument in schema]


class Import(Protocol):
    """A rule of the table, or a user's binding."""

    @property
    def function(self) -> Callable[..., Value | Sequence[Value]]: ...

    def arguments(self, node: Node) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Value | Sequence[Value]]
    parameters: Mapping[str, inspect.Parameter]
    ignored: frozenset[str]

    def arguments(self, node: Node) -> dict[str, Any]:
        """The node's arguments that the function takes. Refuses those that it would not honour."""
        found = {}
        for argument, value in given_arguments(node):
            name = _SYNONYMS.get(argument.name, argument.name)
            if name in self.parameters:
                found[name] = value
            elif name not in self.ignored and value != argument.default_value:
                raise ModelError(f'its argument "{argument.name}" is not supported')
        return found


_RULES: dict[str, Import] = {}


def rule(*ops: str, ignores: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Registers a function for ops such as `add` (every overload) or `max.dim` (that one).

    `ignores` names arguments that the result's type reflects, or that do not affect inference.
    """

    def register(function: Function) -> Function:
        entry = Rule(function, inspect.signature(function).parameters, _STORAGE.union(ignores))
        _RULES.update({f"aten.{op}": entry for op in ops})
        return function

    return register


def add_rule(op: OpOverload, entry: Import) -> None:
    _RULES[str(op)] = entry


def rule_for(op: object) -> Import | None:
    if not isinstance(op, OpOverload):
        return None
    return _RULES.get(str(op)) or _RULES.get(str(op.overloadpacket))


def common_type(left: Operand, right: Operand) -> DType:
    """The type to which PyTorch promotes two operands, for ops whose result does not show it."""

    def stand_in(x: Operand) -> Any:
        if isinstance(x, Value):
            dtype = getattr(torch, x.dtype.library_name)
            return torch.empty((0,) * x.rank, dtype=dtype, device="meta")
        return x if isinstance(x, int | float) else 1

    dtype = DType.named(str(torch.result_type(stand_in(left), stand_in(right))))
    assert dtype is not None
    return dtype


def axis_of(x: Value, dim: int) -> int:
    """Counts a negative dimension from the end. PyTorch lets a scalar have the dimension 0."""
    return dim % max(x.rank, 1)
