"""One worker's program as the body of a loop over microbatches, which is compiled once."""

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter

from meshloom.core.mesh import Mesh
from meshloom.core.sizes import leaves
from meshloom.dialects.accumulation import ACCUMULATOR, MICROBATCH, accumulating
from meshloom.dialects.ccl import AllReduceOp
from meshloom.dialects.dist import GLOBAL
from meshloom.dialects.relax.function import result_attributes, update_signature
from meshloom.dialects.relax.operator import build
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import Buffer, Const, sizes_in
from meshloom.training.editing import Ending


def can_repeat(function: func.FuncOp, kernels: Kernels, mesh: Mesh) -> bool:
    """Whether all microbatches have the same sizes, and none needs a result of another."""
    ranks, varying, summed = set(mesh.rank_values(0)), set[SSAValue](), set[SSAValue]()
    *ops, _ = function.body.block.ops
    for op in ops:
        if not isinstance(op, CallTIROp | AllReduceOp):
            return False
        if any(not ranks.isdisjoint(leaves(*spec_of(value).shape)) for value in op.results):
            return False
        is_late = not summed.isdisjoint(op.operands)
        if isinstance(op, AllReduceOp):
            if is_late:
                return False
            summed.add(op.result)
        elif not (varying.isdisjoint(op.operands) and ranks.isdisjoint(kernels.of(op).leaves)):
            if is_late:
                return False
            varying.update(op.results)
        elif is_late:
            summed.update(op.results)
    return any(isinstance(op, AllReduceOp) for op in ops)


def repeat(graph: Ending, kernels: Kernels, mesh: Mesh) -> None:
    """The worker's rank becomes the number of the microbatch."""
    function = graph.function
    for attributes in graph.attributes:
        attributes.pop(GLOBAL, None)
    for op in list(function.body.block.ops):
        if isinstance(op, AllReduceOp):
            spec, name = spec_of(op.result), f"accumulator.{len(graph.attributes)}"
            state = graph.argument("state", name, spec).ssa
            graph.attributes[-1][ACCUMULATOR] = IntegerAttr(mesh.size, 64)
            kernel = accumulating(spec, op.combiner or "sum")
            _replace(op, kernels.call("accumulate", kernel, [state, op.source]))
        elif isinstance(op, CallTIROp):
            _renumber(op, kernels, mesh)
    results = result_attributes(function)
    for attributes in results:
        attributes.pop(GLOBAL, None)
    update_signature(function, graph.attributes, results)


def _renumber(op: CallTIROp, kernels: Kernels, mesh: Mesh) -> None:
    kernel, spec = kernels.of(op), spec_of(op.outputs[0])
    number = dict.fromkeys(mesh.rank_values(0), MICROBATCH % mesh.size)
    match kernel.body:
        case [Block(value=Const(dtype, value), reduce=(), defines_buffer=True)] if dtype.is_float:
            # Sharding lets a partial sum through a product with a constant that it can see.
            _replace(op, build("constant", **spec._asdict(), values=(value,)))
        case [Block(defines_buffer=True)] if _is_batch(op, kernel, mesh):
            rows = build("reshape", *op.inputs, shape=(mesh.size, *spec.shape))
            row = kernels.call("local_part", _row(rows.kernel.outputs[0]), rows.results)
            _replace(op, rows, row)
        case _ if not kernel.leaves.isdisjoint(number):
            kernels.replace(op, kernel.substituted(number))


def _replace(old: Operation, *new: Operation) -> None:
    for op in new:
        op.location = old.location
    Rewriter.replace_op(old, new)


def _is_batch(op: CallTIROp, kernel: Kernel, mesh: Mesh) -> bool:
    """Whether it takes a worker's run of the rows of an argument. As one row of a stack of those
    runs, each can be sharded like any other.
    """
    if [type(x) for x in op.inputs] != [BlockArgument]:
        return False
    (whole,), (part,), (block,) = kernel.inputs, kernel.outputs, kernel.blocks
    if not part.shape or whole.shape != (part.shape[0] * mesh.size, *part.shape[1:]):
        return False
    row, *others = sizes_in(block.target.index)
    return block.value is whole[(mesh.ranks[0] * part.shape[0] + row, *others)]


def _row(stack: Buffer) -> Kernel:
    k, number = KernelBuilder([stack]), MICROBATCH % stack.shape[0]
    return k.finish(k.compute(stack.shape[1:], lambda i: stack[(number, *i)]))
