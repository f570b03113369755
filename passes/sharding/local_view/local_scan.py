"""Starting each worker's part of a sequential loop from what the parts before it leave."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from meshloom.core.bounds import Axis
from meshloom.core.mesh import Mesh
from meshloom.core.naming import Namer
from meshloom.core.sizes import Shape, minimum, var
from meshloom.dialects.ccl import AllGatherOp
from meshloom.dialects.relax.structural import flat_index
from meshloom.dialects.relax.types import TensorType
from meshloom.dialects.tir.builder import axes_over
from meshloom.dialects.tir.kernel import Block, Kernel, Loop
from meshloom.dialects.tir.terms import Buffer, const, identity, is_less, select
from meshloom.passes.analysis.running import running_totals
from meshloom.passes.sharding.division import Division
from meshloom.passes.sharding.halos import Interval, Side
from meshloom.passes.sharding.local_view.local_halo import exchange_rows
from meshloom.passes.sharding.local_view.steps import Communicate, Compute, LocalStep, computing


class LocalScan:
    """`kernel` is the worker's, whose statement at `position` is the loop that has `carries`.

    Each method gives the steps that come first, and the kernel that takes what they receive.
    """

    def __init__(
        self, kernel: Kernel, position: int, carries: Sequence[Buffer], mesh: Mesh, name: Namer
    ) -> None:
        loop = kernel.body[position]
        assert isinstance(loop, Loop)
        self._kernel, self._carries, self._mesh, self._name = kernel, carries, mesh, name
        self._before, self._loop = kernel.body[:position], loop

    def _resumed(self, received: Iterable[Buffer], start: Iterable[Block]) -> Kernel:
        kernel, position = self._kernel, len(self._before)
        body = (*self._before, *start, *kernel.body[position:])
        return replace(kernel, inputs=(*kernel.inputs, *received), body=body)

    def from_totals(self, division: Division) -> tuple[list[LocalStep], Kernel]:
        """All workers find the totals of their own steps at once, and gather them."""
        steps, stacks, start = list[LocalStep](), list[Buffer](), list[Block]()
        counts: Shape = tuple(self._mesh.shape[axis] for axis in division.axes)
        peers = tuple(Axis(var(f"peer.{n}"), count) for n, count in enumerate(counts))
        peer = tuple(axis.var for axis in peers)
        for total in map(running_totals(self._loop).__getitem__, self._carries):
            block, combiner = total.block, total.combiner
            stack = replace(block.buffer, name=self._name("total"))
            at, dtype = block.target.index, stack.dtype
            own = Block(block.spatial, stack[at], total.element, self._loop.axes, combiner)
            steps.append(Compute(computing([stack], (*self._before, own)), "total"))
            for axis in reversed(division.axes):
                shape = (self._mesh.shape[axis], *stack.shape)
                stack, given = Buffer(self._name("totals"), shape, dtype), stack
                gather = partial(AllGatherOp, axis=self._mesh.axes[axis])
                steps.append(
                    Communicate(given, stack, partial(gather, result=TensorType(stack.spec)))
                )
            is_sum = combiner == "sum" and dtype.is_float
            nothing = const(-0.0, dtype) if is_sum else identity(combiner, dtype)
            is_earlier = is_less(flat_index(counts, peer), division.worker)
            earlier = select(is_earlier, stack[(*peer, *at)], nothing)
            start.append(Block(block.spatial, block.target, earlier, peers, combiner, True))
            stacks.append(stack)
        return steps, self._resumed(stacks, start)

    def in_turn(self, division: Division) -> tuple[list[LocalStep], Kernel]:
        """In each round, every worker runs its steps from the carry that it has, and hands on the
        result. So after round `r`, the first `r + 1` workers have the right one.
        """
        worker, axes = division.worker, [self._mesh.axes[axis] for axis in division.axes]
        side = Side(Interval(worker, worker + 1), Interval(worker - 1, worker))
        given, taken, start, end = list[Buffer](), list[Buffer](), list[Block](), list[Block]()
        for carry in self._carries:
            spatial, i = axes_over(carry.shape)
            rows = minimum(worker, 1), *carry.shape
            given.append(Buffer(self._name("given"), (1, *carry.shape), carry.dtype))
            taken.append(Buffer(self._name("taken"), rows, carry.dtype))
            value = select(is_less(worker, 1), carry[i], taken[-1][(0, *i)])
            start.append(Block(spatial, carry[i], value))
            end.append(Block(spatial, given[-1][(0, *i)], carry[i]))
        exchanges = list(map(partial(exchange_rows, side=side, axes=axes), given, taken))
        first, later = (
            Compute(computing(given, (*self._before, *resume, self._loop, *end)), "carry")
            for resume in ((), start)
        )
        steps: list[LocalStep] = []
        for turn in range(division.workers - 1):
            steps.append(later if turn else first)
            steps += exchanges
        return steps, self._resumed(taken, start)
