"""Running small independent collectives as one, which pays their fixed cost once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, FusedLoc, ModuleOp, NoneAttr
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.bounds import typical
from meshloom.core.sizes import Shape, Size, maximum, product
from meshloom.dialects.ccl import CollectiveOp, HaloExchangeOp
from meshloom.dialects.dist import expect_local_view
from meshloom.dialects.relax.function import graph_functions, updated_by
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.structural import flat_index
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels
from meshloom.dialects.stages import MICROBATCHES, number
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.kernel import Kernel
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


def _kind(op: CollectiveOp, max_bytes: int) -> Hashable:
    """Equal for those that may merge."""
    spec = spec_of(op.source)
    is_small = typical(spec.nbytes) <= max_bytes and not isinstance(op, HaloExchangeOp)
    return (op.name, op.axis, op.reduction, op.root, spec.dtype) if is_small else op


def _groups(needs: Needs, max_bytes: int) -> Iterator[Group]:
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
                waiting[kind := _kind(op, max_bytes)].append(op)
                # A large one has nothing to wait for, and what follows it may have.
                due[left if kind is op else rounds_left[op]].append(op)
            else:
                finish(op)
        for urgent in (op for op in due.pop(left, ()) if op not in done):
            group = waiting.pop(_kind(urgent, max_bytes))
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


def _unpack(packed: Spec, shape: Shape, start: Size, stacked: int) -> Kernel:
    k = KernelBuilder([x := Buffer("x", *packed)])
    return k.finish(
        k.compute(
            shape, lambda i: x[(*i[:stacked], start + flat_index(shape[stacked:], i[stacked:]))]
        )
    )


def _merge(group: Group, kernels: Kernels) -> None:
    """The members stand next to each other."""
    first, builder = group[0], Builder(InsertPoint.before(group[0]))
    parts = [spec_of(op.source) for op in group]
    starts: list[Size] = [0, *accumulate(product(p.shape[first.TAKES_STACK :]) for p in parts)]
    pack = kernels.call("pack", _pack(parts, starts, first.TAKES_STACK), [o.source for o in group])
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


def _merge_among(ops: Sequence[Operation], max_bytes: int, kernels: Kernels) -> None:
    needs, position = _needs(ops), {op: n for n, op in enumerate(ops)}
    found = (sorted(group, key=position.__getitem__) for group in _groups(needs, max_bytes))
    groups = [g[n : n + MAX_MERGED] for g in found for n in range(0, len(g) - 1, MAX_MERGED)]
    if not groups:
        return
    end = InsertPoint.after(ops[-1])
    for op in _reordered(needs, groups):
        Rewriter.insert_op(end.block.detach_op(op), end)
    for group in groups:
        _merge(group, kernels)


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
    """

    name = "merge-collectives"
    max_bytes: int = 1 << 16

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        if (number(op.attributes, MICROBATCHES) or 1) > 1:
            return
        with editing_kernels(op) as kernels:
            for function in graph_functions(op):
                for movable, ops in groupby(list(function.body.block.ops), _is_movable):
                    if movable:
                        _merge_among(list(ops), self.max_bytes, kernels)
