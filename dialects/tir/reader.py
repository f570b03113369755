"""From a `tir.func` to a `Kernel`, checking everything that makes a kernel well formed."""

import math

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr
from xdsl.ir import Operation, Region, SSAValue
from xdsl.utils.exceptions import VerifyException

from meshloom.core.bounds import Axis, Ranges
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import Expr, Size, leaves, substitute, var
from meshloom.dialects.syntax import dtype_of, require
from meshloom.dialects.tir import ops, scalars
from meshloom.dialects.tir.kernel import Bind, Block, Counts, Grid, Kernel, Loop, Statement
from meshloom.dialects.tir.terms import (
    BITCASTS,
    COMBINERS,
    Buffer,
    Load,
    Term,
    apply,
    bitcast,
    cast,
    const,
    index_value,
    select,
    widen,
)

Scope = dict[Expr, Size]
"""The variable that each name in scope stands for."""

_OPERATIONS = {
    op: name for table in (scalars.FLOAT_OPS, scalars.INTEGER_OPS) for name, op in table.items()
}
_PREDICATES = {
    predicate: name
    for table in (scalars.FLOAT_PREDICATES, scalars.INTEGER_PREDICATES)
    for name, predicate in table.items()
}

_MOST_UNROLLED = 256


class KernelError(VerifyException):
    """`op` is the one at fault, inside the kernel."""

    def __init__(self, message: str, op: Operation) -> None:
        super().__init__(message)
        self.op = op


def read_kernel(func: ops.KernelOp) -> Kernel:
    reader = _Reader(func)
    try:
        body, scratch = reader.region(func.body, {})
    except VerifyException as error:
        raise KernelError(str(error), reader.current) from None
    inputs, outputs = (tuple(map(reader.buffer, group)) for group in (func.inputs, func.outputs))
    kernel = Kernel(inputs, outputs, body, scratch)
    written = {block.buffer for block in kernel.blocks}
    read = {access.buffer for block in kernel.blocks for access in block.reads}
    for buffer in kernel.buffers:
        if buffer in inputs and buffer not in outputs:
            if buffer in written:
                message = f"%{buffer.name} is an input, and cannot be written"
                raise KernelError(message, reader.stores[buffer])
        elif buffer in outputs or buffer in read:
            require(buffer in written, f"%{buffer.name} is never written")
    launches = any(isinstance(statement, Loop) and statement.grid for statement in body)
    require(kernel.is_scheduled or not launches, "a kernel with a tir.grid does all work in grids")
    grids = [s.grid for s in body if isinstance(s, Loop) and s.grid]
    for before, grid in zip((None, *grids), grids, strict=False):
        require(
            not grid.joined or (before and before.launch == grid.launch),
            "a joined tir.grid follows one with the same conditions, warps and stages",
        )
    return kernel


class _Reader:
    def __init__(self, func: ops.KernelOp) -> None:
        self.func = func
        self.current: Operation = func
        self.stores: dict[Buffer, Operation] = {}
        self.name = Namer()
        self.buffers: dict[SSAValue, Buffer] = {}
        self.terms: dict[SSAValue, Term] = {}
        for argument in func.body.block.args:
            buffer = self.declare(argument)
            if not isinstance(argument.type, ops.BufferType):
                self.terms[argument] = buffer[()]

    def declare(self, value: SSAValue) -> Buffer:
        self.buffers[value] = Buffer(self.name(value.name_hint or "t"), *ops.parameter_spec(value))
        return self.buffers[value]

    def buffer(self, value: SSAValue) -> Buffer:
        require(value in self.buffers, "a buffer is used before it is defined")
        return self.buffers[value]

    def term(self, value: SSAValue) -> Term:
        require(value in self.terms, "a scalar is used before it is defined")
        return self.terms[value]

    def bind(self, axes: Ranges, scope: Scope) -> Ranges:
        """Adds the axes to `scope`. Their extents see only what was there before."""
        names = {axis.var for axis in axes}
        require(len(names) == len(axes) and names.isdisjoint(scope), "a variable is named twice")
        require(names.isdisjoint(leaves(*(a.extent for a in axes))), "an extent uses its own axes")
        bound = tuple(Axis(var(a.var.leaf.name), substitute(a.extent, scope)) for a in axes)
        scope.update({old.var: new.var for old, new in zip(axes, bound, strict=True)})
        return bound

    def region(
        self, region: Region, outer: Scope
    ) -> tuple[tuple[Statement, ...], tuple[Buffer, ...]]:
        scope = dict(outer)
        body: list[Statement] = []
        scratch: list[Buffer] = []
        for op in region.block.ops:
            self.current = op
            match op:
                case ops.AllocOp():
                    scratch.append(self.declare(op.result))
                    fixed = leaves(*scratch[-1].shape).isdisjoint(scope)
                    require(fixed, "the shape of a buffer cannot depend on a loop")
                case ops.BlockOp():
                    body.append(self.block(op, dict(scope)))
                case ops.LoopOp():
                    grid = (op.grid.data if op.grid else Grid()) if type(op) is ops.GridOp else None
                    require(not grid or op.parent_op() is self.func, "tir.grid must be outermost")
                    inner = dict(scope)
                    axes = self.bind(op.axes.data, inner)
                    body.append(Loop(axes, *self.region(op.body, inner), grid))
                case ops.BindOp():
                    source, (limit,) = self.buffer(op.source), self.bind(op.axes.data, scope)
                    valid = not source.shape and source.dtype in (DType.I32, DType.I64)
                    require(valid, "tir.bind reads an i32 or i64 buffer of rank 0")
                    body.append(Bind(limit.var, limit.extent, source))
                case arith.ConstantOp():
                    self.terms[op.result] = self.scalar(op, scope)
                case _:
                    raise VerifyException(f"{op.name} must be inside a tir.block")
        return tuple(body), tuple(scratch)

    def block(self, op: ops.BlockOp, scope: Scope) -> Statement:
        axes = self.bind(op.spatial.data + op.reduce.data, scope)
        spatial, reduce = axes[: len(op.spatial.data)], axes[len(op.spatial.data) :]
        store = op.body.block.last_op
        if not isinstance(store, ops.StoreOp):
            raise VerifyException("a tir.block must end with a tir.store")
        for inner in list(op.body.block.ops)[:-1]:
            self.current = inner
            require(not isinstance(inner, ops.StoreOp), "a tir.block has only one tir.store")
            term = self.scalar(inner, scope)
            self.terms[inner.results[0]] = term
        self.current = store
        block = Block(
            spatial,
            self.element(store, scope),
            self.term(store.value),
            reduce,
            store.combiner.data if store.combiner else None,
            store.accumulate is not None,
            *(_counts(given, axes, scope) for given in op.lists[2:]),
        )
        self.stores.setdefault(block.buffer, store)
        if block.accumulate and block.combiner and block.target.operands:
            return _in_order(block, block.combiner)
        _check_block(block)
        return block

    def element(self, op: ops.LoadOp | ops.StoreOp, scope: Scope) -> Load:
        buffer = self.buffer(op.buffer)
        index = tuple(
            self.term(entry) if isinstance(entry, SSAValue) else substitute(entry, scope)
            for entry in op.entries(op.indices)
        )
        rank = len(buffer.shape)
        require(len(index) == rank, f"%{buffer.name} has rank {rank}, not {len(index)}")
        element = buffer[index]
        integral = all(e.dtype in (DType.I32, DType.I64) for e in element.operands)
        require(integral, f"an index into %{buffer.name} must be i32 or i64")
        return element

    def scalar(self, op: Operation, scope: Scope) -> Term:
        dtype = dtype_of(op.results[0].type) if len(op.results) == 1 else None
        if dtype is None:
            raise VerifyException(f"{op.name} does not give one scalar of a supported type")
        if isinstance(op, ops.LoadOp):
            return self.element(op, scope)
        args = [self.term(operand) for operand in op.operands]
        match op:
            case ops.IndexOp(size=ops.SubscriptAttr((int() | Expr() as size,))):
                return index_value(substitute(size, scope))
            case arith.ConstantOp(value=IntegerAttr() | FloatAttr() as value):
                return const(value.value.data, dtype)
            case arith.SelectOp():
                return select(*args)
            case scalars.DetachOp():
                return apply("detach", *args)
            case arith.CmpfOp() | arith.CmpiOp():
                floating = isinstance(op, arith.CmpfOp)
                table = (
                    arith.CMPF_COMPARISON_OPERATIONS
                    if floating
                    else arith.CMPI_COMPARISON_OPERATIONS
                )
                predicate = table[op.predicate.value.data]
                if predicate in scalars.MIRRORED_PREDICATES:
                    predicate, args = scalars.MIRRORED_PREDICATES[predicate], args[::-1]
                known = predicate in _PREDICATES and (
                    args[0].dtype is not DType.BOOL or predicate in ("eq", "ne")
                )
                require(known, f"{op.name} {predicate} on {args[0].dtype} is not supported")
                return apply(_PREDICATES[predicate], *args)
        if len(args) == 1 and type(op) is scalars.cast_op(args[0].dtype, dtype):
            return cast(args[0], dtype)
        if isinstance(op, arith.BitcastOp) and (args[0].dtype, dtype) in BITCASTS:
            return bitcast(args[0], dtype)
        name = _OPERATIONS.get(type(op))
        if name is None or (dtype is DType.BOOL and name not in ("and", "or", "xor")):
            raise VerifyException(f"{op.name} on {dtype} is not supported in a kernel")
        return apply(name, *args)


def _counts(given: Ranges, axes: Ranges, scope: Scope) -> Counts:
    counts = {}
    for name, count in given:
        own = scope.get(name)
        require(own in dict(axes) and own not in counts, f"{name} must name an axis of the block")
        if not (isinstance(own, Expr) and isinstance(count, int) and count > 0):
            raise VerifyException(f"the count for {name} must be a positive number")
        counts[own] = count
    return tuple(counts.items())


def _in_order(block: Block, combiner: str) -> Statement:
    """A combining store at an index that is data, as a loop over the points that may collide. So
    they combine in the order of their axes, on every target.
    """
    target, dtype = block.target, block.value.dtype
    require(dtype is target.dtype, f"%{block.buffer.name} holds {target.dtype}, not {dtype}")
    apart = tuple(axis for axis in block.spatial if axis.var in target.index)
    value = apply(COMBINERS[combiner], widen(target), widen(block.value))
    _check_block(step := Block(apart, target, cast(value, dtype)))
    steps = tuple(axis for axis in block.axes if axis not in apart)
    return Loop(steps, (step,)) if steps else step


def _check_block(block: Block) -> None:
    lanes = [count for _, count in block.vectorize]
    require(lanes in ([], [2], [4], [8], [16]), "one axis can have 2, 4, 8 or 16 lanes")
    points = math.prod(count for _, count in block.unroll)
    require(points <= _MOST_UNROLLED, f"a block can be unrolled {_MOST_UNROLLED} times in all")
    name, target = f"%{block.buffer.name}", block.target
    require(
        block.value.dtype is target.dtype, f"{name} holds {target.dtype}, not {block.value.dtype}"
    )
    if block.reduce or block.accumulate or block.combiner:
        require(
            block.combiner in COMBINERS, "the store must say how it combines: sum, prod, min or max"
        )
    for axis in block.spatial:
        require(
            axis.var in target.leaves, f"the store to {name} ignores the spatial axis {axis.var}"
        )
    for axis in block.reduce:
        require(
            axis.var not in target.leaves, f"the store to {name} uses the reduction axis {axis.var}"
        )
    variables = {axis.var for axis in block.axes}
    for read in block.reads:
        if read.buffer is block.buffer:
            # The points of a block run in any order, so none may read what another writes.
            for here, there in zip(target.index, read.index, strict=True):
                moves = here.leaves if isinstance(here, Term) else leaves(here)
                require(
                    here == there or moves.isdisjoint(variables),
                    f"a block reads {name} where another of its points writes; use tir.for",
                )
