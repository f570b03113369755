"""Programmatic dependent launch: letting each launch start while the one before it ends."""

from collections.abc import Iterable, Set
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.dtypes import DType
from meshloom.core.sizes import evaluate
from meshloom.dialects import tile
from meshloom.dialects.syntax import Spec
from meshloom.passes.schedule.settled_buffers import settled_buffers, stored_buffers

_EARLY_BYTES_A_WARP = 8192
"""What is loaded early waits in registers, and this is a quarter of them."""

_SMALL_BYTES = 128


def _touches_memory(op: Operation) -> bool:
    return any(isinstance(inner, tile.MEMORY_OPS) for inner in op.walk())


def _computable(
    block: Block, settled: Set[SSAValue], late: Set[SSAValue] = frozenset()
) -> set[Operation]:
    """The block's ops that need no memory but the settled buffers, and none of `late`."""
    found: set[Operation] = set()
    for op in block.ops:
        sources = (value.owner for value in op.operands if value.owner.parent is block)
        reads = isinstance(op, tile.LoadOp) and op.args[0] in settled
        is_free = op.results and not op.regions and (reads or not _touches_memory(op))
        if is_free and late.isdisjoint(op.operands) and all(each in found for each in sources):
            found.add(op)
    return found


def _with_sources(block: Block, ops: Iterable[Operation]) -> list[Operation]:
    """These and the block's ops that they depend on, in order."""
    needed = set(ops)
    for op in reversed(block.ops):
        if op in needed:
            needed.update(v.owner for v in op.operands if isinstance(v.owner, Operation))
    return [op for op in block.ops if op in needed]


def _nbytes(ops: Iterable[Operation]) -> int:
    return sum(evaluate(op.spec.nbytes, {}) for op in ops if isinstance(op, tile.LoadOp))


def _joins_a_running_sum(value: SSAValue) -> bool:
    """Whether it is for a later step of a GEMV. Loading it early would cost occupancy."""
    pending, seen = [value], {value}
    while pending:
        for use in pending.pop().uses:
            if isinstance(op := use.operation, tile.MapOp) and op.kind and op.kind.data == "fma":
                if use.index < 2:
                    return True
            elif isinstance(op, tile.MapOp | tile.ArrangeOp) and op.results[0] not in seen:
                seen.add(op.results[0])
                pending.append(op.results[0])
    return False


def _early(block: Block, settled: Set[SSAValue], budget: int) -> list[Operation]:
    """Loads of settled buffers, as far as the budget goes, and the ops that give their offsets."""
    chosen: list[Operation] = []
    computable = _computable(block, settled)
    loads = [op for op in block.ops if isinstance(op, tile.LoadOp) and op in computable]
    # Beside a GEMV's weights, a vector such as a norm's gain would only take up registers.
    streams = any(op.kind for op in loads)
    for op in loads:
        is_wanted = op.kind or not streams or _nbytes([op]) <= _SMALL_BYTES
        if is_wanted and not _joins_a_running_sum(op.results[0]):
            more = _with_sources(block, (*chosen, op))
            chosen = more if _nbytes(more) <= budget else chosen
    return chosen


def _prefetch(loop: tile.ForOp, settled: Set[SSAValue], budget: int) -> None:
    """Has each iteration load the next one's matrices, so that the first's come before the loop.

    This is for attention over a KV cache. Triton pipelines a loop with a `tile.dot` by itself.
    """
    block, body = loop.parent, loop.body.block
    assert block is not None
    if loop.style or stored_buffers(loop) or any(isinstance(o, tile.DotOp) for o in loop.walk()):
        return
    index, *carried = body.args
    late = {v for op in {*block.ops} - _computable(block, settled) for v in op.results}
    computable = _computable(body, settled, late | {*carried})
    loads = [
        op
        for op in body.ops
        if isinstance(op, tile.LoadOp) and op in computable and len(op.spec.shape) == 2
    ]
    ops = _with_sources(body, loads)
    if not loads or loop.count in late or _nbytes(ops) > budget:
        return

    def load(step: int, before: Operation) -> list[SSAValue]:
        """For the first iteration, or the next. Past the last, all lanes are masked off."""

        def add(op: Operation) -> SSAValue:
            Rewriter.insert_op(op, InsertPoint.before(before))
            return op.results[0]

        at = add(tile.ConstantOp([], index.type, value=step))
        at = add(tile.MapOp([index, at], index.type, "add")) if step else at
        exists = add(tile.MapOp([at, loop.count], tile.TileType(Spec((), DType.BOOL)), "lt"))
        values: dict[SSAValue, SSAValue] = {index: at}
        for op in ops:
            if not isinstance(op, tile.LoadOp):
                add(op.clone(values))
                continue
            buffer, offsets, *masks = (values.get(value, value) for value in op.args)
            mask = add(tile.MapOp([*masks, exists], masks[0].type, "and")) if masks else exists
            loaded = add(tile.LoadOp([buffer, offsets, mask], op.results[0].type))
            loaded.name_hint, values[op.results[0]] = op.results[0].name_hint, loaded
        return [values[op.results[0]] for op in loads]

    first, end = load(0, loop), body.last_op
    assert end is not None
    end.operands = [*end.operands, *load(1, end)]
    for op in loads:
        op.results[0].replace_all_uses_with(body.insert_arg(op.results[0].type, len(body.args)))
    for moved in reversed(ops):
        if not moved.results[0].uses:
            Rewriter.erase_op(moved)
    longer = tile.ForOp(loop.count, [*loop.initial, *first], loop.detach_region(0))
    Rewriter.replace_op(loop, longer, longer.final[: len(carried)])


def _chain(block: Block, settled: Set[SSAValue], budget: int) -> None:
    touching = list(filter(_touches_memory, block.ops))
    if touching and all(isinstance(op, tile.IfOp) for op in touching):
        for branch in touching:
            _chain(branch.regions[0].block, settled, budget)
        # The next launch relies on this one to end after the last, in every program.
        block.add_op(tile.WaitOp([], None))
        return
    settled = settled - {buffer for op in block.ops for buffer in stored_buffers(op)}
    early = _early(block, settled, budget)
    loop = next((op for op in block.ops if isinstance(op, tile.ForOp)), None)
    if loop and not any(isinstance(op, tile.LoadOp) and op.spec.shape[1:] for op in early):
        # The loop holds its tiles anyway, so they do not compete with the vectors before it.
        _prefetch(loop, settled, budget)
        early = _early(block, settled, budget + _nbytes(early))
    for op in early:
        block.detach_op(op)
    Rewriter.insert_op([*early, tile.WaitOp([], None)], InsertPoint.at_start(block))


@dataclass(frozen=True)
class ChainLaunches(ModulePass):
    """Gives each `tile.launch` a `tile.wait`, for GPUs with programmatic dependent launch (PDL).

    Before it come the first loads of what the launch before does not write: weights, the KV cache,
    and older results. Every other read waits. So does every write, since the launch before may
    still be using the same part of the arena.
    """

    name = "chain-launches"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        settled = settled_buffers(op)
        for kernel in (each for each in op.ops if isinstance(each, tile.KernelOp)):
            for launch in kernel.body.ops:
                if isinstance(launch, tile.LaunchOp) and not launch.is_dependent:
                    budget = launch.grid.data.warps * _EARLY_BYTES_A_WARP
                    _chain(launch.body.block, settled.get(launch, set()), budget)
