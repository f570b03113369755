"""Making an index outside its table an error, where a kernel would quietly read zero."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import BlockArgument, SSAValue
from xdsl.passes import ModulePass

from meshloom.core.bounds import is_nonnegative
from meshloom.core.sizes import Size, minimum
from meshloom.dialects.relax.function import (
    BOUND,
    CHECK,
    entry_function,
    parameters,
    result_attributes,
    return_op,
    role_of,
    unannotated,
    update_signature,
)
from meshloom.dialects.relax.operator import TensorOp, producer
from meshloom.dialects.relax.types import SizesAttr, spec_of
from meshloom.dialects.tir.terms import Load


def _origin(value: SSAValue) -> SSAValue:
    """The earliest tensor that has the same elements."""
    view = producer(value := unannotated(value), "reshape") or producer(value, "transpose")
    if copies := producer(value, "broadcast"):
        given = spec_of(copies.inputs[0]).shape
        keeps_all = all(n in given or is_nonnegative(n - 1) for n in spec_of(value).shape)
        view = copies if keeps_all else None
    return _origin(view.inputs[0]) if view else value


def _are_positions(value: SSAValue, length: Size) -> bool:
    """Whether they come from sorting rows of this length, and so are all inside."""
    if part := producer(value, "slice") or producer(value, "broadcast"):
        return _are_positions(_origin(part.inputs[0]), length)
    order = producer(value, "topk") or producer(value, "argsort")
    return bool(order and spec_of(order.inputs[0]).shape[order.options["axis"]] == length)


def index_bounds(function: func.FuncOp) -> dict[SSAValue, Size]:
    bounds: dict[SSAValue, Size] = {}
    for op in function.body.block.ops:
        if not isinstance(op, TensorOp):
            continue
        kernel = op.kernel
        for access in (a for block in kernel.blocks for a in (*block.reads, block.target)):
            for entry, length in zip(access.index, access.buffer.shape, strict=True):
                if isinstance(entry, Load) and entry.buffer in kernel.inputs:
                    value = _origin(op.inputs[kernel.inputs.index(entry.buffer)])
                    if not _are_positions(value, length):
                        bounds[value] = minimum(bounds.get(value, length), length)
    return bounds


@dataclass(frozen=True)
class CheckIndices(ModulePass):
    """Gives each tensor that an operator uses as indices a `relax.bound`.

    The runtime checks an input before the call. Computed indices become extra results, marked
    `relax.check`, which it checks after the call. Hand-written kernels are left to their authors.
    """

    name = "check-indices"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function = entry_function(op)
        arguments = [parameter.attributes for parameter in parameters(function)]
        results, returned = result_attributes(function), return_op(function)
        checked = {v for v, given in zip(returned.operands, results, strict=True) if CHECK in given}
        for value, length in index_bounds(function).items():
            if isinstance(value, BlockArgument) and role_of(value) == "input":
                arguments[value.index][BOUND] = SizesAttr((length,))
            elif value not in checked:
                returned.operands = [*returned.operands, value]
                results.append({CHECK: UnitAttr(), BOUND: SizesAttr((length,))})
        update_signature(function, arguments, results)
