"""The memory plan's attributes, views, and the lifetimes that a plan must respect."""

from xdsl.dialects import func
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure

from meshloom.core.bounds import is_nonnegative
from meshloom.core.executable import ALIGNMENT
from meshloom.core.sizes import Size
from meshloom.dialects.identity import ByInheritance
from meshloom.dialects.relax.function import is_overwritten
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import SizesAttr, TensorType, spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.syntax import require
from meshloom.dialects.tir.ops import SubscriptAttr

ARENA = "relax.arena"
"""On a function: the bytes of its arena."""

OFFSETS = "relax.offsets"
"""On an op: where in the arena each result starts, or `?` for one that lives elsewhere."""


def offsets_of(op: Operation) -> tuple[Size | None, ...]:
    given = op.attributes.get(OFFSETS)
    return given.data if isinstance(given, SubscriptAttr) else (None,) * len(op.results)


def view_fault(source: SSAValue, start: Size, result: Attribute) -> str | None:
    """Why the bytes of `source` from `start` on cannot serve as this result."""
    whole, part = spec_of(source), spec_of(result)
    if whole.dtype != part.dtype:
        return "a view has its operand's element type"
    if not (is_nonnegative(start) and is_nonnegative(whole.nbytes - start - part.nbytes)):
        return "a view must lie within its operand"
    if start % ALIGNMENT != 0:
        return f"a view starts at a multiple of {ALIGNMENT} bytes"
    if is_overwritten(source):
        return "a view would change when its operand is updated in place"
    return None


@irdl_op_definition
class ViewOp(IRDLOperation, metaclass=ByInheritance):
    """`%y = relax.view %x at <[0]> : type -> type`: the operand's own memory, from that byte."""

    name = "relax.view"
    source = operand_def(TensorType)
    at = prop_def(SizesAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    assembly_format = "$source `at` $at attr-dict `:` type($source) `->` type($result)"

    def __init__(self, source: SSAValue, start: Size, result: Attribute) -> None:
        properties = {"at": SizesAttr((start,))}
        super().__init__(operands=[source], result_types=[result], properties=properties)

    @property
    def start(self) -> Size:
        return self.at.data[0]

    def verify_(self) -> None:
        require(len(self.at.data) == 1, "a view has one start")
        fault = view_fault(self.source, self.start, self.result.type)
        require(fault is None, fault or "")


class Lifetimes:
    """`storage` maps each value to the one that owns its memory, which differs for a view and
    after an update in place. `views` has the byte in that memory at which each view starts.
    `last_use` has, for each owner, the last op that needs the memory.
    """

    def __init__(self, function: func.FuncOp, kernels: Kernels) -> None:
        block = function.body.block
        self.storage: dict[SSAValue, SSAValue] = {value: value for value in block.args}
        self.views: dict[SSAValue, Size] = {}
        self.last_use: dict[SSAValue, Operation] = {}
        for op in block.ops:
            self.storage.update({result: result for result in op.results})
            if isinstance(op, ViewOp):
                self.storage[op.result] = self.storage[op.source]
                self.views[op.result] = self.views.get(op.source, 0) + op.start
            if isinstance(op, CallTIROp):
                positions = kernels.written[op.kernel_name].positions
                for result, position in zip(op.outputs, positions, strict=True):
                    if position in op.updated:
                        self.storage[result] = self.storage[op.inputs[position]]
            self.last_use.update({self.storage[value]: op for value in (*op.operands, *op.results)})

    def ending_at(self, op: Operation) -> list[SSAValue]:
        owners = dict.fromkeys(self.storage[value] for value in (*op.operands, *op.results))
        return [owner for owner in owners if self.last_use[owner] is op]
