"""Packing intermediates into one arena."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from meshloom.core.bounds import TYPICAL_SIZE
from meshloom.core.sizes import Expr, Size, in_order, leaves
from meshloom.dialects.accumulation import Accumulation
from meshloom.dialects.arena import ARENA, OFFSETS, Lifetimes
from meshloom.dialects.ccl import AllReduceOp, RecvOp, SendOp, crosses_stages
from meshloom.dialects.dist import expect_local_view, usual_sizes_of
from meshloom.dialects.relax.function import graph_functions, return_op
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import SizesAttr, spec_of
from meshloom.dialects.rewriting import Kernels, rewrite_graphs
from meshloom.dialects.tir.ops import FuncOp, SubscriptAttr
from meshloom.passes.buffers.overwriting import overwritable
from meshloom.passes.buffers.packing import Extent, pack

_OTHER_SIZES = (4096, TYPICAL_SIZE, 16, 1)
"""Values of the symbols for which the plan should be tight, beside the examples'."""


def _replaceable(op: Operation, result: SSAValue, kernels: Kernels) -> list[SSAValue]:
    """The operands whose memory this result may take, if they are not needed afterwards."""
    if isinstance(op, AllReduceOp):
        return [op.source]
    if isinstance(op, CallTIROp) and isinstance(kernels.written[op.kernel_name], FuncOp):
        return [op.inputs[i] for i, o in overwritable(kernels.of(op)) if op.outputs[o] is result]
    return []


def _births(function: func.FuncOp) -> Iterator[tuple[Operation, int]]:
    """Each op, and the step that writes its results: for a receive, that is the send."""
    sent: dict[str, deque[int]] = defaultdict(deque)
    for step, op in enumerate(function.body.block.ops):
        if isinstance(op, SendOp) and not crosses_stages(op):
            sent[op.axis.data].append(step)
        sends = sent[op.axis.data] if isinstance(op, RecvOp) else None
        yield op, sends.popleft() if sends else step


def extents_of(function: func.FuncOp, kernels: Kernels) -> tuple[list[Extent], dict[SSAValue, int]]:
    """What the arena must hold, and which of these each intermediate lives in."""
    lifetimes, returned = Lifetimes(function, kernels), return_op(function)
    steps = {op: step for step, op in enumerate(function.body.block.ops)}
    extents, home = list[Extent](), dict[SSAValue, int]()
    # An accumulator is in use from the first microbatch's first op to the last one's last.
    accumulation = Accumulation.of(function)
    for state in (
        each for each in accumulation.updates if lifetimes.last_use[each] is not returned
    ):
        last = max(steps[lifetimes.last_use[state]], accumulation.length)
        home[state] = len(extents)
        extents.append(Extent(0, last, spec_of(state).nbytes))
    for op, first in _births(function):
        read = [lifetimes.storage[value] for value in op.operands]
        dying = {
            value: home[owner]
            for value, owner in zip(op.operands, read, strict=True)
            if owner in home and lifetimes.last_use[owner] is op and read.count(owner) == 1
            if spec_of(value).nbytes == spec_of(owner).nbytes
            if owner not in accumulation.updates or steps[op] >= accumulation.length
        }
        for result in op.results:
            if lifetimes.storage[result] is not result or lifetimes.last_use[result] is returned:
                continue
            last = steps[lifetimes.last_use[result]]
            if spare := [value for value in _replaceable(op, result, kernels) if value in dying]:
                at = home[result] = dying.pop(spare[0])
                extents[at] = extents[at]._replace(last=last)
            else:
                home[result] = len(extents)
                extents.append(Extent(first, last, spec_of(result).nbytes))
    return extents, home


def _samples(extents: list[Extent], usual: Mapping[Expr, int]) -> list[dict[Expr, int]]:
    """The first worker's sizes, since it holds most of an uneven split."""
    names = in_order(leaves(*(extent.nbytes for extent in extents)))
    samples = [{name: usual.get(name, TYPICAL_SIZE) for name in names}]
    samples += [dict.fromkeys(names, value) for value in _OTHER_SIZES]
    return [each | {name: 0 for name in names if name.leaf.kind == "rank"} for each in samples]


def arena_size(module: ModuleOp, function: func.FuncOp, kernels: Kernels) -> Size:
    """What `plan-memory` would make it."""
    extents, _ = extents_of(function, kernels)
    return pack(extents, _samples(extents, usual_sizes_of(module)))[-1]


@dataclass
class WriteOffsets(RewritePattern):
    offsets: dict[SSAValue, Size]

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        op.attributes.pop(OFFSETS, None)
        if any(result in self.offsets for result in op.results):
            op.attributes[OFFSETS] = SubscriptAttr(tuple(map(self.offsets.get, op.results)))


@dataclass(frozen=True)
class PlanMemory(ModulePass):
    """Gives each intermediate, workspace and collective's buffer an offset in one arena, by
    liveness.

    An all-reduce overwrites an operand that is dead after it, and so does a kernel that reads each
    element only to write the same one. Results are never in the arena, and of the arguments only
    accumulators are. With symbolic sizes, the offsets are formulas.
    """

    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        kernels, offsets = Kernels(op), dict[SSAValue, Size]()
        for function in graph_functions(op):
            extents, home = extents_of(function, kernels)
            *starts, size = pack(extents, _samples(extents, usual_sizes_of(op)))
            offsets |= {value: starts[at] for value, at in home.items()}
            for state, update in Accumulation.of(function).updates.items():
                offsets |= {update.results[0]: offsets[state]} if state in offsets else {}
            function.attributes[ARENA] = SizesAttr((size,))
        rewrite_graphs(op, WriteOffsets(offsets))
