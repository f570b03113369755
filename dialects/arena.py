"""The memory plan's attributes, and the lifetimes that a plan must respect."""

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from meshloom.core.sizes import Size
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.ops import SubscriptAttr

ARENA = "relax.arena"
"""On a function: the bytes of its arena."""

OFFSETS = "relax.offsets"
"""On an op: where in the arena each result starts, or `?` for one that lives elsewhere."""


def offsets_of(op: Operation) -> tuple[Size | None, ...]:
    given = op.attributes.get(OFFSETS)
    return given.data if isinstance(given, SubscriptAttr) else (None,) * len(op.results)


class Lifetimes:
    """`storage` maps each value to the one that owns its memory, which differs after an update in
    place. `last_use` has, for each owner, the last op that needs that memory.
    """

    def __init__(self, function: func.FuncOp, kernels: Kernels) -> None:
        block = function.body.block
        self.storage: dict[SSAValue, SSAValue] = {value: value for value in block.args}
        self.last_use: dict[SSAValue, Operation] = {}
        for op in block.ops:
            self.storage.update({result: result for result in op.results})
            if isinstance(op, CallTIROp):
                positions = kernels.written[op.kernel_name].positions
                for result, position in zip(op.outputs, positions, strict=True):
                    if position in op.updated:
                        self.storage[result] = self.storage[op.inputs[position]]
            self.last_use.update({self.storage[value]: op for value in (*op.operands, *op.results)})

    def ending_at(self, op: Operation) -> list[SSAValue]:
        owners = dict.fromkeys(self.storage[value] for value in (*op.operands, *op.results))
        return [owner for owner in owners if self.last_use[owner] is op]
