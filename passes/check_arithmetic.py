"""Making a division by zero, or an overflow of f16, an error where kernels would carry on."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.dtypes import DType
from meshloom.core.layout import place
from meshloom.core.placement import Partial
from meshloom.core.sizes import Shape, leaves
from meshloom.dialects.dist import GLOBAL, LOCAL_VIEW, DistTensorType, expect_local_view, mesh_of
from meshloom.dialects.relax.function import (
    CHECK,
    FAULTS,
    result_attributes,
    return_op,
    update_signature,
)
from meshloom.dialects.relax.marks import NARROWED
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, describe_location, editing_kernels, kernel_name
from meshloom.dialects.stages import PORT, entry_functions, integer, stage_of
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Const,
    Load,
    Term,
    apply,
    cast,
    const,
    loads,
    select,
    substitute_term,
    widen,
)
from meshloom.passes.precision.retyping import unrounded

_ROUNDS_TO_INFINITY = 65520.0
"""The least magnitude that does, in f16."""

_OVERFLOW = (
    "{} overflows f16{}, whose greatest value is 65504\n"
    '  use bf16, give the op the rule "never" in the precision\'s overrides, or calibrate'
)


def _bare(term: Term) -> Term:
    return _bare(term.args[0]) if isinstance(term, Apply) and term.op == "cast" else term


def _pointwise(kernel: Kernel) -> Block | None:
    block, *others = kernel.body or [None]
    is_plain = isinstance(block, Block) and not others and not block.reduce
    return block if isinstance(block, Block) and is_plain and block.defines_buffer else None


def _divisor(kernel: Kernel) -> Load | None:
    """If all that it does is to divide integers by an operand."""
    match (block := _pointwise(kernel)) and _bare(block.value):
        case Apply(_, "floordiv", (_, divisor)) if isinstance(read := _bare(divisor), Load):
            return read
    return None


@lru_cache(maxsize=1 << 12)
def _check_kernel(block: Block, is_fault: Term, is_chained: bool) -> Kernel:
    """For each row of the block's result, how many checks ago the first fault was, counting this
    one. It is 0 or less if there was none. So one kernel serves every layer.
    """
    shape, (source,) = block.buffer.shape, {access.buffer for access in loads(is_fault)}
    earlier = Buffer("earlier", shape[:-1], DType.I32)
    k = KernelBuilder([source, earlier] if is_chained else [source])

    def element(row: Shape, column: Shape) -> Term:
        return cast(substitute_term(is_fault, block.position((*row, *column))), DType.I32)

    found = k.reduce("max", shape[:-1], shape[-1:], element, "found")
    if not is_chained:
        return k.finish(found)

    def age(row: Shape) -> Term:
        return select(apply("lt", 0, earlier[row]), earlier[row] + 1, found[row])

    return k.finish(k.compute(shape[:-1], age, "age"))


@dataclass
class _Chain:
    """The checks of tensors that have the same rows."""

    last: SSAValue | None = None
    faults: list[str] = field(default_factory=list)


class _Checks:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.chains: dict[Shape, _Chain] = defaultdict(_Chain)

    def visit(self, op: CallTIROp) -> None:
        where = f" ({found})" if (found := describe_location(op)) else ""
        narrowed, kernel = op.attributes.pop(NARROWED, None), self._kernels.of(op)
        if isinstance(narrowed, StringAttr):
            for rounding in self._roundings(op):
                (block,) = self._kernels.of(rounding).blocks
                size = apply("abs", widen(_bare(block.value)))
                is_finite = apply("lt", size, float("inf"))
                is_fault = apply("and", apply("le", _ROUNDS_TO_INFINITY, size), is_finite)
                self._add(rounding, is_fault, _OVERFLOW.format(narrowed.data, where))
        elif (divisor := _divisor(kernel)) is not None and not self._is_nonzero(
            op.inputs[kernel.inputs.index(divisor.buffer)]
        ):
            is_fault = apply("eq", divisor, const(0, divisor.dtype))
            self._add(op, is_fault, f"an integer is divided by zero{where}")

    def _is_nonzero(self, value: SSAValue) -> bool:
        block = isinstance(value.owner, CallTIROp) and _pointwise(self._kernels.of(value.owner))
        return bool(block and isinstance(block.value, Const) and block.value.value)

    def _roundings(self, op: CallTIROp) -> list[CallTIROp]:
        """The casts that give its results in f16. Any other op is split in two for that."""
        kernel = self._kernels.of(op)
        if all(buffer.dtype is not DType.F16 for buffer in kernel.outputs):
            return []
        block = _pointwise(kernel)
        if block and isinstance(read := _bare(block.value), Load) and not read.operands:
            return [op] if read.dtype is not DType.F16 else []
        wide = self._kernels.call(kernel_name(op), unrounded(kernel), op.inputs)
        casts = {
            new: self._kernels.call_operator("cast", new, dtype=spec_of(old).dtype)
            for old, new in zip(op.results, wide.results, strict=True)
            if old.type != new.type
        }
        for each in wide, *casts.values():
            each.location = op.location
        results = [casts[new].results[0] if new in casts else new for new in wide.results]
        Rewriter.replace_op(op, [wide, *casts.values()], results)
        return [each for each in casts.values() if spec_of(each.results[0]).dtype is DType.F16]

    def _add(self, op: CallTIROp, is_fault: Term, message: str) -> None:
        kernel = self._kernels.of(op)
        (block,), (access, *_) = kernel.blocks, loads(is_fault)
        chain = self.chains[block.buffer.shape[:-1]]
        earlier = [] if chain.last is None else [chain.last]
        check = _check_kernel(block, is_fault, bool(earlier))
        source = op.inputs[kernel.inputs.index(access.buffer)]
        call = self._kernels.call("check", check, [source, *earlier])
        chain.last = _inserted(call, InsertPoint.after(op), op)
        chain.faults.append(message)


def _inserted(call: CallTIROp, where: InsertPoint, origin: Operation) -> SSAValue:
    """Its mark keeps fusion from moving it down, which would keep what it reads alive."""
    call.location, call.attributes[CHECK] = origin.location, UnitAttr()
    Rewriter.insert_op(call, where)
    return call.results[0]


@dataclass(frozen=True)
class CheckArithmetic(ModulePass):
    """Finds the calls that divide integers by a tensor, and those that `to-mixed-precision` marked
    as rounding to f16, and adds a call that looks for a zero, or for a finite value beyond f16.

    Each worker looks at its own shard and sends nothing. The findings become extra results, marked
    `relax.faults`, which the runtime reads after the call. Other programs are left as they are.
    """

    name = "check-arithmetic"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        with editing_kernels(op) as kernels:
            for function in entry_functions(op):
                if any(FAULTS in attributes for attributes in result_attributes(function)):
                    continue
                checks = _Checks(kernels)
                for call in list(function.body.block.ops):
                    if isinstance(call, CallTIROp) and not call.updated:
                        checks.visit(call)
                for chain in checks.chains.values():
                    _give(op, function, chain, kernels)


def _give(module: ModuleOp, function: func.FuncOp, chain: _Chain, kernels: Kernels) -> None:
    returned, results, value = return_op(function), result_attributes(function), chain.last
    assert value is not None
    # The runtime takes the greatest element of all the workers', if their shapes agree.
    rows = spec_of(value).shape
    if any(name.leaf.kind == "rank" for name in leaves(*rows)):
        oldest = kernels.call_operator("max", value, axes=tuple(range(len(rows))))
        value = _inserted(oldest, InsertPoint.before(returned), returned)
    attributes: dict[str, Attribute] = {CHECK: UnitAttr()}
    attributes[FAULTS] = ArrayAttr(map(StringAttr, chain.faults))
    if LOCAL_VIEW in module.attributes:
        mesh = mesh_of(module)
        layout = place(spec_of(value).shape, mesh, (Partial("max"),) * len(mesh.axes))
        attributes[GLOBAL] = DistTensorType((layout, DType.I32))
    if stage_of(function) is not None:
        ports = (each for f in entry_functions(module) for each in result_attributes(f))
        attributes[PORT] = integer(sum(PORT in each for each in ports))
    returned.operands = [*returned.operands, value]
    update_signature(function, results=[*results, attributes])
