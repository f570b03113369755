"""Writing the function of one stage."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xdsl.dialects import func
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from meshloom.dialects.relax.function import update_signature


@dataclass
class StageFunction:
    """`values` maps those of the function that it is made from to its own."""

    block: Block = field(default_factory=Block)
    values: dict[SSAValue, SSAValue] = field(default_factory=dict)
    _arguments: list[Mapping[str, Attribute]] = field(default_factory=list)
    _results: list[tuple[SSAValue, Mapping[str, Attribute]]] = field(default_factory=list)

    def take(self, value: SSAValue, attributes: Mapping[str, Attribute]) -> None:
        self.values[value] = self.block.insert_arg(value.type, len(self.block.args))
        self.values[value].name_hint = value.name_hint
        self._arguments.append(attributes)

    def copy(self, op: Operation) -> None:
        self.block.add_op(op.clone(self.values))

    def give(self, value: SSAValue, attributes: Mapping[str, Attribute]) -> None:
        self._results.append((self.values[value], attributes))

    def finish(self, name: str, attributes: Mapping[str, Attribute]) -> func.FuncOp:
        self.block.add_op(func.ReturnOp(*(value for value, _ in self._results)))
        function = func.FuncOp(name, ((), ()), Region(self.block))
        function.attributes |= attributes
        update_signature(function, self._arguments, [given for _, given in self._results])
        return function
