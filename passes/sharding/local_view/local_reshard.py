"""A reshard as collectives, with the kernels that pad shards and put them in place."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.builder import Builder
from xdsl.ir import SSAValue

from meshloom.core.layout import DimSplit, Layout
from meshloom.core.placement import Partial, R, Shard
from meshloom.core.sizes import Shape, Size, maximum
from meshloom.dialects import ccl
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.terms import Buffer, Term, const, identity, is_less, select
from meshloom.passes.sharding.index_maps import IndexMap, at_least_one
from meshloom.passes.sharding.reshard_steps import reshard_steps

_COLLECTIVES: dict[tuple[bool, bool], type[ccl.CollectiveOp]] = {
    (False, False): ccl.AllReduceOp,
    (False, True): ccl.ReduceScatterOp,
    (True, False): ccl.AllGatherOp,
    (True, True): ccl.AllToAllOp,
}
"""By whether the tensor is sharded before, and after."""


@dataclass(frozen=True)
class _Level:
    """A dimension, and the innermost mesh axis that divides it, which has `size` workers."""

    dim: int
    division: DimSplit
    outer: Size
    size: int

    @staticmethod
    def of(layout: Layout, axis: int) -> "_Level | None":
        if not isinstance(entry := layout.placement[axis], Shard):
            return None
        division = layout.division(entry.dim)
        assert division and division.axes[-1] == axis
        outer, _ = layout.mesh.joined(division.axes[:-1])
        return _Level(entry.dim, division, outer, layout.mesh.shape[axis])

    @property
    def shard(self) -> IndexMap:
        return IndexMap.of(self.division.cut, self.division.worker, self.division.workers)

    @property
    def joint(self) -> IndexMap:
        """What the workers along the axis hold between them."""
        return IndexMap.of(self.division.cut, self.outer, self.division.workers // self.size)

    @property
    def is_nested(self) -> bool:
        return len(self.division.axes) > 1

    def message(self, peer: Size | None = None) -> IndexMap:
        """What is sent for a worker along the axis, by default this one.

        That is what it owns, unless the owner of a shared unit can be in another group.
        """
        cut = self.division.cut if self.is_nested else self.division.cut.owned
        worker = self.division.worker if peer is None else self.outer * self.size + peer
        return IndexMap.padded(cut, worker, self.division.workers)

    def received(self, stack: Buffer, i: Shape) -> Term:
        """The element at `i` of the joint shard, from the message of the worker that owns it."""
        joint = self.joint
        found: Term | None = None
        run, at = joint.split(i[self.dim])
        for number, segment in reversed(list(enumerate(self.division.cut.segments))):
            position = at - joint.starts[number] + joint.firsts[number]
            unit = position // at_least_one(segment.unit)
            owner = unit * self.division.workers // at_least_one(segment.count)
            peer = owner - self.outer * self.size
            message = self.message(
                peer := maximum(peer, 0) if segment.shared and self.is_nested else peer
            )
            slot = run * message.period + message.starts[number] + position - message.firsts[number]
            element = stack[(peer, *resized(i, self.dim, slot))]
            end = joint.starts[number] + joint.lengths[number]
            found = element if found is None else select(is_less(at, end), element, found)
        assert found is not None
        return found

    def moved(self, i: Shape, source: IndexMap, target: IndexMap) -> Shape:
        return resized(i, self.dim, source.into(target, i[self.dim]))


@dataclass
class Resharder:
    """Moves `value`, a shard of a tensor placed as `layout`, one mesh axis at a time."""

    builder: Builder
    kernels: Kernels
    value: SSAValue
    layout: Layout

    def move_to(self, target: Layout) -> SSAValue:
        for axis, after in reshard_steps(self.layout, target):
            (self._keep_part if self.layout.placement[axis] == R else self._exchange)(axis, after)
            self.layout = after
        return self.value

    def _compute(self, name: str, shape: Shape, element: Callable[[Buffer, Shape], Term]) -> None:
        source = Buffer("x", *spec_of(self.value))
        k = KernelBuilder([source])
        kernel = k.finish(k.compute(shape, lambda i: element(source, i)))
        (block,) = kernel.blocks
        if shape != source.shape or block.value is not source[block.target.index]:
            call = self.builder.insert(self.kernels.call(name, kernel, [self.value]))
            (self.value,) = call.outputs

    def _keep_part(self, axis: int, after: Layout) -> None:
        """From a tensor that is whole along the axis, without communication."""
        wanted, level = after.placement[axis], _Level.of(after, axis)

        def element(x: Buffer, i: Shape) -> Term:
            if level:
                return x[level.moved(i, level.shard, level.joint)]
            assert isinstance(wanted, Partial)
            is_first = is_less(after.mesh.ranks[axis], 1)
            # Added to -0.0, only -0.0 leaves it as it is.
            is_sum = wanted.reduction == "sum" and x.dtype.is_float
            others = const(-0.0, x.dtype) if is_sum else identity(wanted.reduction, x.dtype)
            return select(is_first, x[i], others)

        self._compute("local_part", after.local_shape, element)

    def _exchange(self, axis: int, after: Layout) -> None:
        held, workers = self.layout.placement[axis], after.mesh.shape[axis]
        gathered, scattered = _Level.of(self.layout, axis), _Level.of(after, axis)
        padded = self.layout.local_shape
        for level in filter(None, (gathered, scattered)):
            padded = resized(padded, level.dim, level.message().size)

        def pack(x: Buffer, i: Shape) -> Term:
            if scattered:
                i = scattered.moved(i[1:], scattered.message(i[0]), scattered.joint)
            return x[gathered.moved(i, gathered.message(), gathered.shard) if gathered else i]

        def unpack(x: Buffer, i: Shape) -> Term:
            if scattered:
                i = scattered.moved(i, scattered.shard, scattered.message())
            return gathered.received(x, i) if gathered else x[i]

        self._compute("pack", (workers,) * bool(scattered) + padded, pack)
        kind = _COLLECTIVES[bool(gathered), bool(scattered)]
        result = TensorType(kind.result_spec(spec_of(self.value), workers))
        reduction = held.reduction if isinstance(held, Partial) else None
        collective = kind(self.value, after.mesh.axes[axis], result, reduction)
        self.value = self.builder.insert(collective).result
        self._compute("unpack", after.local_shape, unpack)
