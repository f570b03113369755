"""Adding arguments and ops to a function that is already written."""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp, NameLoc, NoneAttr, StringAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.naming import Namer
from meshloom.dialects.relax.function import (
    Role,
    entry_function,
    parameters,
    return_op,
    update_signature,
)
from meshloom.dialects.relax.operator import build
from meshloom.dialects.relax.types import TensorType
from meshloom.dialects.syntax import Spec
from meshloom.frontends.assumptions import Assumptions
from meshloom.frontends.graph import Graph, Value


class Ending(Graph):
    """The end of a module's entry function. New ops go before its return, until `give`."""

    def __init__(self, module: ModuleOp, label: str) -> None:
        super().__init__(Assumptions({}, ()))
        self.function, self.location = (
            entry_function(module),
            NameLoc(StringAttr(label), NoneAttr()),
        )
        self.attributes = [parameter.attributes for parameter in parameters(self.function)]
        self._hint = Namer(value.name_hint or "" for value in self.function.body.block.args)

    def argument(self, role: Role, name: str, spec: Spec) -> Value:
        value = self.function.body.block.insert_arg(TensorType(spec), len(self.attributes))
        value.name_hint = self._hint(name)
        self.attributes.append({f"relax.{role}": StringAttr(name)})
        return Value(self, value)

    def add(self, op: Operation) -> Value:
        op.location = self.location
        Rewriter.insert_op(op, InsertPoint.before(return_op(self.function)))
        return Value(self, op.results[0])

    def emit(self, name: str, *operands: Value, **options: Any) -> Value:
        return self.add(build(name, *(operand.ssa for operand in operands), **options))

    def pointwise(self, name: str, *operands: Value) -> Value:
        """There is no example by which to align symbolic sizes, so they must agree as they are."""
        return self.emit(name, *operands)

    def total(self, x: Value) -> Value:
        return self.emit("sum", x, axes=tuple(range(x.rank))) if x.rank else x

    def give(
        self, results: Sequence[SSAValue], checks: Mapping[SSAValue, Mapping[str, Attribute]] = {}
    ) -> None:
        """Replaces the function's results. The `checks` come last, with their attributes."""
        return_op(self.function).operands = [*results, *checks]
        update_signature(self.function, self.attributes, [*[{}] * len(results), *checks.values()])
