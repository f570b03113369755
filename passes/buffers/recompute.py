"""Computing a value again where it is next needed, in place of keeping it in the arena."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.bounds import typical
from meshloom.core.sizes import Size, product, substitute, total
from meshloom.dialects.accumulation import ACCUMULATOR
from meshloom.dialects.arena import Lifetimes, ViewOp
from meshloom.dialects.ccl import AllGatherOp, CollectiveOp
from meshloom.dialects.dist import (
    TRAINING,
    expect_local_view,
    memory_limit_of,
    mesh_of,
    usual_sizes_of,
)
from meshloom.dialects.relax.function import entry_function, parameters, return_op, updated_by
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import walk
from meshloom.passes.buffers.plan_memory import arena_size

_OPERATIONS_PER_BYTE = 8
"""About as many take as long as moving one byte, so a kernel with fewer is bound by memory."""

_LINK_SLOWNESS = 8
_ROUNDS = 256

_PATIENCE = 16
"""After so many rounds without a lower peak, the limit counts as out of reach."""

_MOST_SLOWDOWN = 4
"""It does past this slowdown too, as where each gradient would need its own backward pass."""


class _Candidate(NamedTuple):
    """`value` is dropped until the op at `until`, before which the ops of `chain` run again.
    `price` is their time for each byte that it frees. They read the values in `reads`.
    """

    price: float
    value: SSAValue
    until: int
    chain: list[Operation]
    reads: set[SSAValue]


@lru_cache(maxsize=1 << 12)
def _operations(kernel: Kernel) -> Size:
    """Of its dearest block. A scheduled kernel can have several for one result."""
    if kernel.is_scheduled:
        flops = total(each.grid.cost[1] for each in kernel.body)  # type: ignore[union-attr]
    else:
        flops = total(2 * product(a.extent for a in b.axes) for b in kernel.blocks if b.reduce)
    terms = max((len(list(walk(block.value))) for block in kernel.blocks), default=0)
    return flops + terms * product(kernel.outputs[0].shape)


class _Timeline:
    """When each value is in memory. Views and updated state count as the value that owns theirs."""

    def __init__(
        self, function: func.FuncOp, kernels: Kernels, size: Callable[[Size], int]
    ) -> None:
        self._kernels, self._size, self._time = kernels, size, cache(self._time_of)
        self.ops = list(function.body.block.ops)
        self._at = {op: position for position, op in enumerate(self.ops)}
        self._owner = Lifetimes(function, kernels).storage
        self._uses: dict[SSAValue, list[int]] = defaultdict(list)
        self._overwritten: dict[SSAValue, int] = {}
        self._resident = {p.value for p in parameters(function) if p.role != "input"}
        for position, op in enumerate(self.ops):
            for value in op.operands:
                self._uses[self._owner[value]].append(position)
            self._overwritten |= {op.operands[n]: position for n in updated_by(op)}
            if all(value in self._resident for value in op.operands):
                self._resident.update(op.results)  # type: ignore[arg-type]
        self._gathers = [n for n, op in enumerate(self.ops) if self._gathers_weights(op)]
        returned = {self._owner[value] for value in return_op(function).operands}
        self._spans: dict[SSAValue, tuple[int, int]] = {
            value: (position, max(self._uses[value], default=position))
            for position, op in enumerate(self.ops)
            for value in op.results
            if self._owner[value] is value and value not in returned
        }
        changes = [0] * len(self.ops)
        for value, (first, last) in self._spans.items():
            changes[first] += self.nbytes(value)
            changes[last + 1] -= self.nbytes(value)
        live = list(accumulate(changes))
        self.peak = max(live)
        self.peak_at = live.index(self.peak)

    def nbytes(self, value: SSAValue) -> int:
        return self._size(spec_of(value).nbytes)

    def duration(self) -> float:
        return sum(map(self._time, self.ops))

    def candidates(self) -> Iterator[_Candidate]:
        """The values that lie in memory at the peak, and are not used there."""
        for value, (first, last) in self._spans.items():
            if first < self.peak_at < last and self.nbytes(value):
                uses = self._uses[value]
                until = uses[bisect_left(uses, self.peak_at)]
                if until > self.peak_at and (found := self._remade(value, until)):
                    yield found

    def is_free(self, candidate: _Candidate) -> bool:
        """Whether it is one kernel that is bound by memory, or gathers weights that would else
        stay whole while others are gathered.
        """
        if gathers := list(filter(self._gathers_weights, candidate.chain)):
            uses = self._uses[candidate.value]
            used = uses[bisect_left(uses, self.peak_at) - 1]
            waits = bisect_right(self._gathers, used) < bisect_left(self._gathers, candidate.until)
            is_weight = self.nbytes(candidate.value) <= self.nbytes(gathers[-1].results[0])
            return waits and is_weight and candidate.value in self._resident
        op, *others = (each for each in candidate.chain if not isinstance(each, ViewOp))
        return not others and isinstance(op, CallTIROp) and self._time(op) <= 2 * self._moved(op)

    def recompute(self, candidate: _Candidate) -> None:
        before, copies = self.ops[candidate.until], dict[SSAValue, SSAValue]()
        for op in candidate.chain:
            Rewriter.insert_op(op.clone(copies), InsertPoint.before(before))

        def copy_of(value: SSAValue) -> SSAValue:
            if value not in copies:
                view = value.owner
                assert isinstance(view, ViewOp)
                copy_of(view.source)
                Rewriter.insert_op(view.clone(copies), InsertPoint.before(before))
            return copies[value]

        remade = {value for value in copies if self._owner[value] is value}
        later = {n for value in remade for n in self._uses[value] if n >= candidate.until}
        for op in (self.ops[position] for position in sorted(later)):
            for index, value in enumerate(op.operands):
                if self._owner.get(value) in remade and self._at[value.owner] < candidate.until:  # type: ignore[index]
                    op.operands[index] = copy_of(value)

    def _gathers_weights(self, op: Operation) -> bool:
        return isinstance(op, AllGatherOp) and op.result in self._resident

    def _remade(self, value: SSAValue, until: int) -> _Candidate | None:
        """From the values that are in memory at that time anyway."""
        chain, reads, stack = set[Operation](), set[SSAValue](), [value]
        while stack:
            owner = self._owner[needed := stack.pop()]
            if self._overwritten.get(needed, until) < until:
                return None
            if owner is not value and self._spans.get(owner, (0, until))[1] >= until:
                reads.add(owner)
                continue
            op = needed.owner
            if not isinstance(op, CallTIROp | CollectiveOp | ViewOp) or updated_by(op):
                return None
            if op not in chain:
                chain.add(op)
                stack += op.operands
        price = sum(map(self._time, chain)) / self.nbytes(value)
        return _Candidate(price, value, until, sorted(chain, key=self._at.__getitem__), reads)

    def _moved(self, op: Operation) -> int:
        return sum(map(self.nbytes, (*op.operands, *op.results)))

    def _time_of(self, op: Operation) -> float:
        """In that of moving one byte."""
        if not isinstance(op, CallTIROp):
            return _LINK_SLOWNESS * self._moved(op) * isinstance(op, CollectiveOp)
        operations = self._size(_operations(self._kernels.of(op)))
        return self._moved(op) + operations / _OPERATIONS_PER_BYTE


def _drop(timeline: _Timeline, candidates: list[_Candidate], wanted: float) -> bool:
    """Takes the cheapest, until they free so many bytes or the others' prices may have changed."""
    remade, read, deferred = set[SSAValue](), set[SSAValue](), float("inf")
    for each in sorted(candidates, key=lambda candidate: candidate.price):
        if wanted <= 0 or each.price > 2 * deferred:
            break
        results = {value for op in each.chain for value in op.results}
        if results & (remade | read) or each.reads & remade:
            deferred = min(deferred, each.price)
            continue
        timeline.recompute(each)
        remade |= results
        read |= each.reads
        wanted -= timeline.nbytes(each.value)
    return bool(remade)


def _erase_unused(function: func.FuncOp) -> None:
    for op in reversed(list(function.body.block.ops)):
        if op.results and not updated_by(op) and not any(value.uses for value in op.results):
            Rewriter.erase_op(op)


@dataclass(frozen=True)
class Recompute(ModulePass):
    """In a module with `dist.training`, frees values that lie unused at the peak of memory, and
    computes them again before their next use. The results keep their bits.

    It always does so for gathered parameters, and for a value of `min_bytes` or more that one
    memory-bound kernel makes from values which are kept anyway. With a `dist.memory_limit` it
    goes on, by the least time for each byte, until the weights, the state and the arena fit,
    or the step takes four times as long.
    """

    name = "recompute"
    min_bytes: int = 1 << 16

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if TRAINING not in op.attributes:
            return
        expect_local_view(op, self.name)
        function, kernels = entry_function(op), Kernels(op)
        values = usual_sizes_of(op) | mesh_of(op).rank_values(0)
        size = cache(lambda each: typical(substitute(each, values)))

        def rounds() -> Iterator[_Timeline]:
            for _ in range(_ROUNDS):
                yield _Timeline(function, kernels, size)
                _erase_unused(function)

        for timeline in rounds():
            large = (c for c in timeline.candidates() if timeline.nbytes(c.value) >= self.min_bytes)
            if not _drop(timeline, list(filter(timeline.is_free, large)), float("inf")):
                break
        if (limit := memory_limit_of(op)) is None:
            return
        kept = (p for p in parameters(function) if ACCUMULATOR not in p.attributes)
        held = (size(spec_of(p.value).nbytes) for p in kept if p.role != "input")
        room, target, peaks = limit - sum(held), timeline.peak, list[int]()
        longest = _MOST_SLOWDOWN * timeline.duration()
        for timeline in rounds():
            peaks.append(timeline.peak)
            if len(peaks) - peaks.index(min(peaks)) > _PATIENCE or timeline.duration() > longest:
                break
            # The arena differs from the peak by its gaps, and by the results that overwrite inputs.
            if timeline.peak <= target:
                if (excess := size(arena_size(op, function, kernels)) - room) <= 0:
                    break
                target = timeline.peak - excess
            if not _drop(timeline, list(timeline.candidates()), timeline.peak - target):
                break
