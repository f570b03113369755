"""A reshard as collectives, with the kernels that pad pieces and put them in place."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.builder import Builder
from xdsl.ir import SSAValue

from meshloom.core.layout import Layout
from meshloom.core.placement import Entry, Partial, R, Shard
from meshloom.core.sizes import Shape, ceildiv
from meshloom.dialects import ccl
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.terms import Buffer, Term, identity, is_less, select
from meshloom.passes.sharding.local_kernel import segment_of

_COLLECTIVES: dict[tuple[bool, bool], type[ccl.CollectiveOp]] = {
    (False, False): ccl.AllReduceOp,
    (False, True): ccl.ReduceScatterOp,
    (True, False): ccl.AllGatherOp,
    (True, True): ccl.AllToAllOp,
}
"""By whether the tensor is sharded before, and after."""


@dataclass
class Resharder:
    """Moves `value`, a piece of a tensor placed as `layout`, one mesh axis at a time."""

    builder: Builder
    kernels: Kernels
    value: SSAValue
    layout: Layout

    def move_to(self, target: Layout) -> SSAValue:
        for axis, wanted in enumerate(target.placement):
            if self.layout.placement[axis] not in (wanted, R):
                self._exchange(axis, wanted if self._can_scatter(wanted) else R)
        for axis, wanted in enumerate(target.placement):
            if self.layout.placement[axis] != wanted:
                self._keep_part(axis, wanted)
        return self.value

    def _can_scatter(self, wanted: Entry) -> bool:
        return (
            isinstance(wanted, Shard)
            and self.layout.division(wanted.dim) is None
            and not (wanted.cut and wanted.cut.segments[0].shared)
        )

    def _compute(self, name: str, shape: Shape, element: Callable[[Buffer, Shape], Term]) -> None:
        source = Buffer("x", *spec_of(self.value))
        k = KernelBuilder([source])
        kernel = k.finish(k.compute(shape, lambda i: element(source, i)))
        (block,) = kernel.blocks
        if shape != source.shape or block.value is not source[block.target.index]:
            self.value = self.builder.insert(self.kernels.call(name, kernel, [self.value])).results[
                0
            ]

    def _keep_part(self, axis: int, wanted: Entry) -> None:
        """From a whole tensor, without communication."""
        self.layout = layout = self.layout.with_entry(axis, wanted)
        worker, workers = layout.mesh.ranks[axis], layout.mesh.shape[axis]

        def element(x: Buffer, i: Shape) -> Term:
            if isinstance(wanted, Partial):
                return select(is_less(worker, 1), x[i], identity(wanted.reduction, x.dtype))
            assert isinstance(wanted, Shard)
            first = segment_of(layout, wanted.dim).first(worker, workers)
            return x[resized(i, wanted.dim, i[wanted.dim] + first)]

        self._compute("local_part", layout.local_shape, element)

    def _exchange(self, axis: int, wanted: Entry) -> None:
        before, after = self.layout, self.layout.with_entry(axis, wanted)
        held, mesh = before.placement[axis], before.mesh
        worker, workers = mesh.ranks[axis], mesh.shape[axis]
        gathered = (held.dim, segment_of(before, held.dim)) if isinstance(held, Shard) else None
        scattered = (
            (wanted.dim, segment_of(after, wanted.dim)) if isinstance(wanted, Shard) else None
        )
        padded = before.local_shape
        for dim, segment in filter(None, (gathered, scattered)):
            padded = resized(padded, dim, ceildiv(segment.count, workers) * segment.unit)

        def pack(x: Buffer, i: Shape) -> Term:
            if scattered:
                (dim, segment), peer, i = scattered, i[0], i[1:]
                i = resized(i, dim, i[dim] + segment.first(peer, workers))
            if gathered:
                dim, segment = gathered
                unowned = segment.owned.first(worker, workers) - segment.first(worker, workers)
                i = resized(i, dim, i[dim] + unowned)
            return x[i]

        def unpack(x: Buffer, i: Shape) -> Term:
            if not gathered:
                return x[i]
            dim, segment = gathered
            owner = i[dim] // segment.unit * workers // segment.count
            return x[(owner, *resized(i, dim, i[dim] - segment.owned.first(owner, workers)))]

        self._compute("pack", (workers,) * bool(scattered) + padded, pack)
        kind = _COLLECTIVES[bool(gathered), bool(scattered)]
        result = TensorType(kind.result_spec(spec_of(self.value), workers))
        reduction = held.reduction if isinstance(held, Partial) else None
        self.value = self.builder.insert(
            kind(self.value, mesh.axes[axis], result, reduction)
        ).result
        self._compute("unpack", after.local_shape, unpack)
        self.layout = after
