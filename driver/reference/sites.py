"""The values of a model that are worth comparing, and what they are called."""

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp, NameLoc
from xdsl.ir import Operation, SSAValue

from meshloom.dialects.locations import module_paths
from meshloom.dialects.relax.function import entry_function, return_op, role_of, updated_by
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import KernelCallOp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import describe_location, kernel_name
from meshloom.passes.probes import ProbePoint, graph_ops


def label_of(op: Operation) -> str:
    """Its module's path. In IR that names no modules, its result's name, if it has one."""
    if paths := module_paths(op):
        return paths[0]
    if isinstance(op.location, NameLoc) or op.parent is None:
        return "(model)"
    hint = op.results[0].name_hint if op.results else None
    return f"%{hint}" if hint else ""


def module_of(op: Operation) -> str:
    """Its label, or else its position."""
    return label_of(op) or f"op {op.parent and op.parent.get_operation_index(op)}"


def name_of(op: Operation) -> str:
    if isinstance(op, KernelCallOp):
        return f"@{op.kernel_name}"
    return kernel_name(op) if isinstance(op, TensorOp) else op.name


def source_of(op: Operation) -> str:
    path = next(iter(module_paths(op)), "")
    return describe_location(op).removeprefix(path).removeprefix(", ")


class Sites:
    """`values` are those that lead to the first `count` results or to state, in their order.

    Work on weights alone is left out: it is done as they load, and shows where they are used.
    """

    def __init__(self, module: ModuleOp, count: int | None = None) -> None:
        function, self.ops = entry_function(module), graph_ops(module)
        self.results = list(return_op(function).operands)[:count]
        self._positions = {op: position for position, op in enumerate(self.ops)}
        stored: set[SSAValue] = {v for v in function.body.block.args if role_of(v) == "weight"}
        for op in self.ops:
            if op.operands and stored.issuperset(op.operands):
                stored.update(op.results)
        needed = self.leading_to(self.results)
        self.values: dict[ProbePoint, SSAValue] = {
            ProbePoint(position, value.index): value
            for position, op in enumerate(self.ops)
            if position in needed and op.operands
            for value in op.results
            if value not in stored and self._is_computed(op)
        }

    @staticmethod
    def _is_computed(op: Operation) -> bool:
        """An annotation leaves no op, and a reshard is seen with the value that it moves."""
        return op.dialect_name() != "dist"

    def leading_to(self, results: Iterable[SSAValue]) -> set[int]:
        """The positions of the ops that these depend on, in this call or through state."""
        values, found = set(results), set()
        for op in reversed(self.ops):
            if updated_by(op) or not values.isdisjoint(op.results):
                values.update(op.operands)
                found.add(self._positions[op])
        return found

    def crossing(self, position: int) -> set[ProbePoint]:
        """The values that are made before this position, and still needed at it."""

        def is_needed(value: SSAValue) -> bool:
            return any(
                self._positions.get(use.operation, position) >= position
                or (
                    not self._is_computed(use.operation)
                    and any(map(is_needed, use.operation.results))
                )
                for use in value.uses
            )

        return {s for s, value in self.values.items() if s.position < position and is_needed(value)}

    def counterparts(self, other: "Sites") -> dict[SSAValue, ProbePoint]:
        """For the last value of each of another model's modules, the same module's here."""
        if other is self:
            return {value: site for site, value in self.values.items()}
        own, theirs = self._last_of_modules(), other._last_of_modules()
        pairs = ((other.values[theirs[name]], own[name]) for name in own.keys() & theirs.keys())
        return {v: s for v, s in pairs if spec_of(v).shape == spec_of(self.values[s]).shape}

    def _last_of_modules(self) -> dict[str, ProbePoint]:
        return {module_of(self.ops[site.position]): site for site in self.values}
