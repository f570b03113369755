"""From a `Kernel` to a `tir.func`."""

from collections.abc import Sequence

from xdsl import ir
from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr

from meshloom.core.bounds import Axis
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import in_order, symbol
from meshloom.dialects.syntax import SCALAR_TYPES
from meshloom.dialects.tir import ops, scalars
from meshloom.dialects.tir.kernel import Bind, Block, Kernel, Statement
from meshloom.dialects.tir.terms import (
    COMPARISONS,
    Apply,
    Buffer,
    Const,
    Index,
    Load,
    Subscript,
    Term,
    walk,
)

Values = dict[Buffer | Term, ir.SSAValue]


def buffer_type(buffer: Buffer) -> ops.BufferType:
    return ops.BufferType(buffer.spec)


def declare_parameters(kernel: Kernel) -> tuple[ir.Block, list[int]]:
    """An empty body for a kernel op, and the positions of its outputs."""
    body = ir.Block(arg_types=map(buffer_type, kernel.parameters))
    for buffer, argument in zip(kernel.parameters, body.args, strict=True):
        argument.name_hint = buffer.name
    return body, [kernel.parameters.index(buffer) for buffer in kernel.outputs]


def write_kernel(name: str, kernel: Kernel) -> ops.FuncOp:
    # In text, variables and symbols share one name space.
    namer = Namer(leaf.leaf.name for leaf in kernel.leaves if leaf.leaf.kind == "symbol")
    variables = (leaf for leaf in in_order(kernel.leaves) if leaf.leaf.kind == "var")
    kernel = kernel.substituted({leaf: symbol(namer(leaf.leaf.name)) for leaf in variables})
    body, outputs = declare_parameters(kernel)
    values: Values = dict(zip(kernel.parameters, body.args, strict=True))
    region = _write_region(body, kernel.body, kernel.scratch, values)
    return ops.FuncOp(name, len(kernel.inputs), outputs, region)


def _write_region(
    into: ir.Block, body: Sequence[Statement], scratch: Sequence[Buffer], values: Values
) -> ir.Region:
    for buffer in scratch:
        alloc = ops.AllocOp.create(result_types=[buffer_type(buffer)])
        alloc.result.name_hint = buffer.name
        values[buffer] = alloc.result
        into.add_op(alloc)
    for s in body:
        if isinstance(s, Block):
            into.add_op(_write_block(s, dict(values)))
        elif isinstance(s, Bind):
            into.add_op(ops.BindOp(Axis(s.var, s.limit), values[s.source]))
        else:
            inner = _write_region(ir.Block(), s.body, s.scratch, values)
            into.add_op((ops.GridOp if s.grid else ops.ForOp)(s.axes, inner, s.grid))
    return ir.Region(into)


def _write_block(block: Block, values: Values) -> ops.BlockOp:
    body = ir.Block()
    for term in walk(block.value, *block.target.operands):
        written = _scalar_ops(term, values)
        body.add_ops(written)
        values[term] = written[-1].results[0]
    entries = _entries(block.target.index, values)
    value, buffer = values[block.value], values[block.buffer]
    body.add_op(ops.StoreOp(value, buffer, entries, block.combiner, block.accumulate))
    counts = (tuple(Axis(*pair) for pair in each) for each in (block.vectorize, block.unroll))
    return ops.BlockOp((block.spatial, block.reduce, *counts), ir.Region(body))


def _entries(index: Subscript, values: Values) -> ops.Entries:
    return [values[entry] if isinstance(entry, Term) else entry for entry in index]


def constant_attribute(constant: Const) -> FloatAttr | IntegerAttr:
    scalar = SCALAR_TYPES[constant.dtype]
    if constant.dtype.is_float:
        return FloatAttr(constant.value, scalar)
    return IntegerAttr(int(constant.value), scalar)


def _scalar_ops(term: Term, values: Values) -> list[ir.Operation]:
    args = [values[operand] for operand in term.operands]
    match term:
        case Const(DType.U8, value):
            # `arith.constant` takes no unsigned type.
            wide_constant = arith.ConstantOp(constant_attribute(Const(DType.I32, value)))
            return [wide_constant, arith.TruncIOp(wide_constant.result, SCALAR_TYPES[DType.U8])]
        case Const():
            return [arith.ConstantOp(constant_attribute(term))]
        case Index(_, size):
            return [ops.IndexOp(size)]
        case Load(_, buffer, index):
            return [ops.LoadOp(values[buffer], _entries(index, values))]
        case Apply(_, "select"):
            return [arith.SelectOp(*args)]
        case Apply(_, "detach"):
            return [scalars.DetachOp(args[0], args[1])]
        case Apply(dtype, "bitcast"):
            return [arith.BitcastOp(args[0], SCALAR_TYPES[dtype])]
        case Apply(dtype, "cast", (operand,)):
            if not (wide := scalars.between(operand.dtype, dtype)):
                return [scalars.cast_op(operand.dtype, dtype)(args[0], SCALAR_TYPES[dtype])]
            first = scalars.cast_op(operand.dtype, wide)(args[0], SCALAR_TYPES[wide])
            return [first, scalars.cast_op(wide, dtype)(first, SCALAR_TYPES[dtype])]
        case Apply(_, op, (left, _)) if op in COMPARISONS:
            if left.dtype.is_float:
                return [arith.CmpfOp(args[0], args[1], scalars.FLOAT_PREDICATES[op])]
            return [arith.CmpiOp(args[0], args[1], scalars.INTEGER_PREDICATES[op])]
    assert isinstance(term, Apply)
    return [(scalars.FLOAT_OPS if term.dtype.is_float else scalars.INTEGER_OPS)[term.op](*args)]
