"""Running small independent collectives as one, which pays their fixed cost once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from itertools import accumulate, groupby
from typing import NamedTuple

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, FusedLoc, ModuleOp, NoneAttr
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.bounds import typical
from meshloom.core.executable import ALIGNMENT
from meshloom.core.sizes import Shape, Size, maximum, product
from meshloom.dialects.ccl import AllReduceOp, CollectiveOp, HaloExchangeOp
from meshloom.dialects.dist import TRAINING, expect_local_view
from meshloom.dialects.relax.function import graph_functions, updated_by
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.structural import flat_index
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels
from meshloom.dialects.stages import MICROBATCHES, number
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.builder import KernelBuilder, axes_over
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import Buffer, Term, is_less, select

MAX_MERGED = 64
"""Each is an argument of the kernel that packs them, and a choice at each of its elements."""

Needs = Mapping[Operation, Sequence[Operation]]
"""For each op, in order, the ops that must run before it."""

Group = Sequence[CollectiveOp]


def _needs(ops: Sequence[Operation]) -> Needs:
    """An op needs its producers, and an update in place needs the readers of the old value."""
    position = {op: n for n, op in enumerate(ops)}

    def before(op: Operation) -> list[Operation]:
        found = {value.owner for value in op.operands}
        found |= {use.operation for n in updated_by(op) for use in op.operands[n].uses} - {op}
        inside = (other for other in found if isinstance(other, Operation) and other in position)
        return sorted(inside, key=position.__getitem__)

    return {op: before(op) for op in ops}


class _Limits(NamedTuple):
    """The bytes of a collective that is small, and of a bucket of all-reduces, if there are any."""

    small: int
    bucket: int


def _bytes(op: CollectiveOp) -> int:
    return typical(spec_of(op.source).nbytes)


def _kind(op: CollectiveOp, max_bytes: int) -> Hashable:
    """Equal for those that may merge."""
    spec = spec_of(op.source)
    is_small = typical(spec.nbytes) <= max_bytes and not isinstance(op, HaloExchangeOp)
    return (op.name, op.axis, op.reduction, op.root, spec.dtype) if is_small else op


def _kinds_in_training(
    needs: Needs, limits: _Limits, kernels: Kernels
) -> dict[Operation, Hashable]:
    """What no matmul waits for, such as a gradient, can wait for a bucket. Any other reduction
    merges only with its neighbours, or a microbatch would have to wait for the next.
    """
    awaited, kinds = set[Operation](), dict[Operation, Hashable]()
    for position, op in reversed(list(enumerate(needs))):
        blocks = () if isinstance(op, CollectiveOp) else kernels.of(op).blocks  # type: ignore[arg-type]
        if op in awaited or any(block.reduce and block.reads[1:] for block in blocks):
            awaited.update(needs[op])
        if isinstance(op, CollectiveOp):
            is_bucketed = isinstance(op, AllReduceOp) and op not in awaited
            kind = _kind(op, limits.bucket if is_bucketed else limits.small)
            is_near = op.REDUCES and op in awaited and kind is not op
            kinds[op] = (kind, position // MAX_MERGED) if is_near else kind
    return kinds


def _groups(needs: Needs, kinds: Mapping[Operation, Hashable]) -> Iterator[Group]:
    """Schedules the collectives in as many rounds as their longest chain has.

    Each waits until its last possible round, and takes along all of its kind that are ready. None
    of those needs another, and whatever needs one is in a later round, so merging makes no cycle.
    """
    users, rounds_left = defaultdict[Operation, list[Operation]](list), dict[Operation, int]()
    for op in reversed(list(needs)):
        after = max((rounds_left[user] for user in users[op]), default=0)
        rounds_left[op] = after + isinstance(op, CollectiveOp)
        for needed in needs[op]:
            users[needed].append(op)
    missing = {op: len(needed) for op, needed in needs.items()}
    ready = [op for op in needs if not missing[op]]
    waiting = defaultdict[Hashable, list[CollectiveOp]](list)
    due, done = defaultdict[int, list[CollectiveOp]](list), set[Operation]()

    def finish(op: Operation) -> None:
        done.add(op)
        for user in users[op]:
            missing[user] -= 1
            if not missing[user]:
                ready.append(user)

    for left in range(max(rounds_left.values(), default=0), 0, -1):
        while ready:
            if isinstance(op := ready.pop(), CollectiveOp):
                waiting[kind := kinds[op]].append(op)
                # A large one has nothing to wait for, and what follows it may have.
                due[left if kind is op else rounds_left[op]].append(op)
            else:
                finish(op)
        for urgent in (op for op in due.pop(left, ()) if op not in done):
            group = waiting.pop(kinds[urgent])
            for member in group:
                finish(member)
            yield group


def _reordered(needs: Needs, groups: Sequence[Group]) -> Iterator[Operation]:
    """The same order, but a group runs where it is first needed, after all that it needs itself."""
    group_of: dict[Operation, Group] = {member: group for group in groups for member in group}
    seen: set[Operation] = set()
    stack: list[tuple[Operation, bool]] = [(op, False) for op in reversed(group_of)]
    stack += [(op, False) for op in reversed(list(needs)) if op not in group_of]
    while stack:
        op, is_ready = stack.pop()
        together: Sequence[Operation] = group_of.get(op, [op])
        if is_ready:
            yield from together
        elif op not in seen:
            seen.update(together)
            first = [(needed, False) for member in together for needed in needs[member]]
            stack += [(op, True), *reversed(first)]


def _delayed(needs: Needs, groups: Sequence[Group]) -> Iterator[Operation]:
    """The same order, but what needs a group of reductions waits for it. Computing their operands
    sooner would keep more of a backward pass alive.
    """
    needs = {op: needs[op] for op in _reordered(needs, [g for g in groups if not g[0].REDUCES])}
    ops, position = list(needs), {op: n for n, op in enumerate(needs)}
    group_at: dict[int, Sequence[Operation]] = {position[group[0]]: group for group in groups}
    position |= {member: first for first, group in group_at.items() for member in group}
    sorter, ready = TopologicalSorter[int](), list[int]()
    for op, needed in needs.items():
        sorter.add(position[op], *map(position.__getitem__, needed))
    sorter.prepare()
    while sorter.is_active():
        for each in sorter.get_ready():
            heappush(ready, each)
        sorter.done(first := heappop(ready))
        yield from group_at.get(first, [ops[first]])


def _unflattened(shape: Shape, flat: Size) -> Shape:
    """A symbolic size can be zero in a call that still has other operands to pack."""
    sizes = [maximum(size, 1) for size in shape]
    whole = (flat // product(sizes[dim + 1 :]) for dim in range(len(sizes)))
    return tuple(entry % sizes[dim] if dim else entry for dim, entry in enumerate(whole))


def _pack(parts: Sequence[Spec], starts: Sequence[Size], stacked: int) -> Kernel:
    """One after the other, each flattened behind its first `stacked` dimensions."""
    k = KernelBuilder([Buffer(f"x{n}", *spec) for n, spec in enumerate(parts)])

    def element(i: Shape) -> Term:
        *stack, at = i
        found = [
            x[(*stack, *_unflattened(x.shape[stacked:], at - start))]
            for x, start in zip(k.inputs, starts, strict=False)
        ]
        result: Term = found[-1]
        for n in reversed(range(len(found) - 1)):
            result = select(is_less(at, starts[n + 1]), found[n], result)
        return result

    return k.finish(k.compute((*parts[0].shape[:stacked], starts[-1]), element))


def _pack_apart(parts: Sequence[Spec], starts: Sequence[Size]) -> Kernel:
    """The same for a bucket, in one plain copy for each part."""
    k = KernelBuilder([Buffer(f"x{n}", *spec) for n, spec in enumerate(parts)])
    packed = k.buffer((starts[-1],), parts[0].dtype, "out")
    for x, start in zip(k.inputs, starts, strict=False):
        axes, i = axes_over(x.shape)
        k.add(Block(axes, packed[(start + flat_index(x.shape, i),)], x[i]))
    return k.finish(packed)


def _unpack(packed: Spec, shape: Shape, start: Size, stacked: int) -> Kernel:
    k = KernelBuilder([x := Buffer("x", *packed)])
    return k.finish(
        k.compute(
            shape, lambda i: x[(*i[:stacked], start + flat_index(shape[stacked:], i[stacked:]))]
        )
    )


def _merge(group: Group, limits: _Limits, kernels: Kernels) -> None:
    """The members stand next to each other."""
    first, builder = group[0], Builder(InsertPoint.before(group[0]))
    if limits.bucket:
        # Those at aligned offsets can be views of the bucket.
        group = sorted(group, key=lambda op: spec_of(op.source).nbytes % ALIGNMENT != 0)
    parts = [spec_of(op.source) for op in group]
    starts: list[Size] = [0, *accumulate(product(p.shape[first.TAKES_STACK :]) for p in parts)]
    is_bucket = limits.bucket and not first.TAKES_STACK and sum(map(_bytes, group)) > limits.small
    kernel = _pack_apart(parts, starts) if is_bucket else _pack(parts, starts, first.TAKES_STACK)
    pack = kernels.call("pack", kernel, [op.source for op in group])
    spec = Spec((*spec_of(first.result).shape[: first.GIVES_STACK], starts[-1]), parts[0].dtype)
    root = first.root.data if first.root else None
    merged = type(first)(pack.outputs[0], first.axis.data, TensorType(spec), first.combiner, root)
    for new in (pack, merged):
        builder.insert(new).location = FusedLoc(ArrayAttr(op.location for op in group), NoneAttr())
    for op, start in zip(group, starts, strict=False):
        kernel = _unpack(spec, spec_of(op.result).shape, start, first.GIVES_STACK)
        unpack = kernels.call("unpack", kernel, [merged.result])
        unpack.location = op.location
        Rewriter.replace_op(op, unpack)


def _runs(group: Group, limits: _Limits) -> Iterator[Group]:
    """Its members in order, as many at a time as one collective takes."""
    run: list[CollectiveOp] = []
    for op in group:
        is_full = limits.bucket and sum(map(_bytes, (*run, op))) > limits.bucket
        if is_full or len(run) == MAX_MERGED:
            yield run
            run = []
        run.append(op)
    yield run


def _merge_among(ops: Sequence[Operation], limits: _Limits, kernels: Kernels) -> None:
    needs, position = _needs(ops), {op: n for n, op in enumerate(ops)}
    if limits.bucket:
        kinds, arranged = _kinds_in_training(needs, limits, kernels), _delayed
    else:
        kinds = {op: _kind(op, limits.small) for op in ops if isinstance(op, CollectiveOp)}
        arranged = _reordered
    found = (sorted(group, key=position.__getitem__) for group in _groups(needs, kinds))
    groups = [run for group in found for run in _runs(group, limits) if run[1:]]
    if not groups:
        return
    end = InsertPoint.after(ops[-1])
    for op in arranged(needs, groups):
        Rewriter.insert_op(end.block.detach_op(op), end)
    for group in groups:
        _merge(group, limits, kernels)


def _is_movable(op: Operation) -> bool:
    """Nothing moves across any other op, such as a send or a receive."""
    return isinstance(op, TensorOp | CallTIROp | CollectiveOp)


@dataclass(frozen=True)
class MergeCollectives(ModulePass):
    """Packs small independent collectives into one, if they agree in kind, axis, reduction and
    element type. No chain of collectives gets longer.

    One is small if a worker puts in at most `max_bytes`, counting each symbol as 128.
    Packing hides the rows of a batch, so it leaves a module that `connect-stages` has yet to
    divide into microbatches.

    In a module with `dist.training`, gradients are all-reduced in buckets of `bucket_bytes`.
    """

    name = "merge-collectives"
    max_bytes: int = 1 << 16
    bucket_bytes: int = 1 << 26

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        if (number(op.attributes, MICROBATCHES) or 1) > 1:
            return
        limits = _Limits(self.max_bytes, self.bucket_bytes * (TRAINING in op.attributes))
        with editing_kernels(op) as kernels:
            for function in graph_functions(op):
                for movable, ops in groupby(list(function.body.block.ops), _is_movable):
                    if movable:
                        _merge_among(list(ops), limits, kernels)
