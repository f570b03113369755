"""Keeping out of the microbatches what one step needs only once."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.dialects.accumulation import ACCUMULATOR, MICROBATCH, Accumulation, accumulating
from meshloom.dialects.ccl import AllReduceOp
from meshloom.dialects.dist import GLOBAL, expect_local_view
from meshloom.dialects.relax.function import (
    CHECK,
    FAULTS,
    graph_functions,
    parameters,
    result_attributes,
    return_op,
    update_signature,
)
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels


def _reduce_afterwards(update: Operation, kernels: Kernels) -> None:
    """A sum of all-reduces is the all-reduce of the sum."""
    while isinstance(update, CallTIROp) and isinstance(op := update.inputs[-1].owner, AllReduceOp):
        kernel = accumulating(spec_of(op.result), op.combiner or "sum")
        if not op.result.has_one_use() or kernels.of(update).anonymous is not kernel.anonymous:
            return
        update.operands[1] = op.source
        update.outputs[0].replace_all_uses_with(op.result)
        op.operands = update.outputs
        after = InsertPoint.after(update)
        Rewriter.insert_op(after.block.detach_op(op), after)


def _check_each(function: func.FuncOp, kernels: Kernels, found: Accumulation) -> None:
    """What is checked after the call becomes its extremes over the microbatches."""
    block, returned, varying = function.body.block, return_op(function), set[SSAValue]()
    for op in (op for op in block.ops if op not in found.updates.values()):
        counts = isinstance(op, CallTIROp) and MICROBATCH in kernels.of(op).leaves
        varying.update(op.results if counts or not varying.isdisjoint(op.operands) else ())
    arguments, results = [p.attributes for p in parameters(function)], []
    for value, given in zip(returned.operands, result_attributes(function), strict=True):
        if not (CHECK in given and value in varying and isinstance(value.owner, Operation)):
            results.append((value, given))
            continue
        for combiner in ("max",) if FAULTS in given else ("max", "min"):
            arguments.append({"relax.state": StringAttr(f"check.{len(arguments)}")})
            arguments[-1] |= {ACCUMULATOR: IntegerAttr(found.microbatches, 64)}
            arguments[-1] |= {GLOBAL: given[GLOBAL]} if GLOBAL in given else {}
            operands = block.insert_arg(value.type, len(block.args)), value
            update = kernels.call("accumulate", accumulating(spec_of(value), combiner), operands)
            update.location = value.owner.location
            Rewriter.insert_op(update, InsertPoint.after(value.owner))
            results.append((update.outputs[0], given))
    returned.operands = [value for value, _ in results]
    update_signature(function, arguments, [given for _, given in results])


def _repeated_first(function: func.FuncOp) -> None:
    *ops, end = function.body.block.ops
    needed: set[object] = set(Accumulation.of(function).updates.values())
    for op in reversed(ops):
        needed.update(value.owner for value in op.operands if op in needed)
    for op in (op for op in ops if op not in needed):
        Rewriter.insert_op(function.body.block.detach_op(op), InsertPoint.before(end))


@dataclass(frozen=True)
class AccumulateLocally(ModulePass):
    """In a function with `relax.accumulator` states, has each worker accumulate its own partial
    sums, so that they are all-reduced once and not for each microbatch.

    What no accumulator needs moves behind the last of their updates, and so runs once. The checks
    of indices and of arithmetic get accumulators, so that they cover every microbatch.
    """

    name = "accumulate-locally"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in graph_functions(op):
            if not (found := Accumulation.of(function)).updates:
                continue
            expect_local_view(op, self.name)
            with editing_kernels(op) as kernels:
                for update in found.updates.values():
                    _reduce_afterwards(update, kernels)
                _check_each(function, kernels, found)
            _repeated_first(function)
