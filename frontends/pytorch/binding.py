"""Importing a PyTorch op as an operator that the user has defined."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.sizes import Expr
from meshloom.dialects.relax.defined import Definition
from meshloom.dialects.relax.types import spec_of
from meshloom.frontends.builder.arithmetic import number_from, own_type
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch import aten  # noqa: F401  (fills the table)
from meshloom.frontends.pytorch.table import Call, Rule, add_rule, given_arguments, rule_for


class Bindable(Protocol):
    """What binding reads of the builder's `Op`."""

    definition: Definition
    operands: list[str]
    options: list[str]

    def number_type(self, position: int, usual: DType) -> DType: ...


def _overload(target: object) -> OpOverload:
    found = getattr(target, "_opoverload", target)
    if isinstance(found, str):
        try:
            found = reduce(getattr, found.replace("::", ".").split("."), torch.ops)
        except AttributeError:
            raise ModelError(f'PyTorch has no op "{target}"; define it before binding') from None
    if isinstance(found, OpOverloadPacket):
        overloads = found.overloads()  # type: ignore[no-untyped-call]
        if len(overloads) > 1:
            raise ModelError(f"{found} has the overloads {', '.join(overloads)}; bind one of them")
        found = getattr(found, overloads[0])
    if not isinstance(found, OpOverload):
        raise ModelError(f'cannot bind {target!r}: expected a torch.library op, or "library::name"')
    return found


def _option(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_option, value))
    if isinstance(value, Value | torch.SymBool):
        raise ModelError("an option cannot be a tensor, or a float or a truth from a dynamic size")
    return str(DType.named(str(value)) or value) if isinstance(value, torch.dtype) else value


@dataclass(frozen=True)
class _Binding:
    """An argument that is named like an option is that option. Tensors are operands, in order, and
    so are numbers that are named like operands. Any other must be left at its default.
    """

    op: Bindable
    target: OpOverload

    def arguments(self, node: Node) -> dict[str, Any]:
        operands, options = list[object](), {}
        for argument, value in given_arguments(node):
            if argument.name in self.op.options:
                options[argument.name] = value
            elif "Tensor" in str(argument.type) or argument.name in self.op.operands:
                operands += value if isinstance(value, list | tuple) else [value]
            elif value != argument.default_value:
                raise ModelError(f'{self.op.definition.name} has no option "{argument.name}"')
        while operands and operands[-1] is None:
            operands.pop()
        return {"operands": operands, "options": options}

    def function(
        self, call: Call, operands: Sequence[object], options: Mapping[str, object]
    ) -> Value | list[Value]:
        values = [self._operand(call, position, x) for position, x in enumerate(operands)]
        plain = {name: _option(value) for name, value in options.items()}
        results = call.graph.call(self.op.definition, values, plain)
        example = call.graph.assumptions.example
        ours, theirs = [spec_of(result.ssa) for result in results], list(call.results)
        at_example = [[(*map(example, s.shape), s.dtype) for s in side] for side in (ours, theirs)]
        if at_example[0] != at_example[1]:
            made, wanted = (", ".join(f"<{spec}>" for spec in side) for side in (ours, theirs))
            raise ModelError(f"{self.op.definition.name} gives {made}, but PyTorch gives {wanted}")
        returns = self.target._schema.returns
        is_single = len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)
        return results[0] if is_single else results

    def _operand(self, call: Call, position: int, given: object) -> Value:
        if given is None:
            raise ModelError("only its last tensors can be left out")
        dtype = self.op.number_type(position, own_type(given))
        if isinstance(given, Value):
            return given
        return call.graph.tensor(
            given if isinstance(given, Expr) else number_from(given, dtype), dtype
        )


def bind(op: Bindable, target: object) -> None:
    overload = _overload(target)
    if isinstance(rule_for(overload), Rule):
        raise ModelError(f"{overload} is built in, and cannot be bound")
    if overload._schema.is_mutable or any(r.alias_info for r in overload._schema.returns):
        raise ModelError(f"{overload} mutates or aliases an argument, so it cannot be bound")
    add_rule(overload, _Binding(op, overload))
