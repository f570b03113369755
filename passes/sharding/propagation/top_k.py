"""Top-k along a sharded axis, as the best of each worker's own best."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.bounds import typical, upper_bound
from meshloom.core.dtypes import DType
from meshloom.core.layout import DimSplit, Layout, place
from meshloom.core.placement import Partial, R, Shard
from meshloom.core.sizes import Shape, Size
from meshloom.dialects.dist import DistTensorType
from meshloom.dialects.relax.marks import TOP_K
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.options import OptionsAttr
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.relax.sorting import Entries, Sorter
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Buffer, Term, cast, index_value, is_less, select
from meshloom.passes.sharding.index_maps import IndexMap
from meshloom.passes.sharding.propagation.inference import Inferred

_EXACT_BELOW = {DType.F32: 1 << 24, DType.I32: 1 << 31}
"""The positions that these types hold exactly."""


class Selection(NamedTuple):
    axis: int
    k: Size
    largest: bool


def _selection(op: Operation) -> Selection | None:
    """What it selects, if it is or was a `relax.topk` that does not keep whole rows."""
    is_operator = isinstance(op, TensorOp) and op.OPERATOR.name == "topk"
    given = op.properties["written_options"] if is_operator else op.attributes.get(TOP_K)
    if not isinstance(given, OptionsAttr) or (len(op.operands), len(op.results)) != (1, 1):
        return None
    rows, shape = (spec_of(value).shape for value in (*op.operands, *op.results))
    if len(dims := [d for d, (a, b) in enumerate(zip(rows, shape, strict=False)) if a != b]) != 1:
        return None
    return Selection(dims[0], shape[dims[0]], bool(given.data.values.get("largest", True)))


def _takes_along(kernel: Kernel, axis: int) -> bool:
    """Whether all that it does is to look its first operand up with its second, along the axis."""
    if (
        not kernel.is_flat
        or len(kernel.body) != 1
        or not (block := kernel.blocks[0]).defines_buffer
    ):
        return False
    (rows, positions), i = kernel.inputs, block.target.index
    is_whole = block.buffer.shape == positions.shape and not block.reduce
    return is_whole and block.value is rows[(*i[:axis], positions[i], *i[axis + 1 :])]


@dataclass(frozen=True)
class TopK:
    """A selection from rows that are placed as `layout`, which divides its axis.

    Each worker gives `k` candidates, as pairs of a key and its global position. One type
    holds both exactly, so that one collective gathers them.
    """

    selection: Selection
    layout: Layout
    dtype: DType

    @staticmethod
    def of(selection: Selection, rows: Layout, dtype: DType) -> TopK | None:
        """None unless the axis is sharded, and the rows can be more bytes than the candidates."""
        if rows.division(selection.axis) is None:
            return None
        reduced = tuple(R if isinstance(entry, Partial) else entry for entry in rows.placement)
        top = TopK(selection, place(rows.shape, rows.mesh, reduced), dtype)
        outgrows = upper_bound(top._length) is None and upper_bound(selection.k) is not None
        saves = typical(top.candidates.spec.nbytes) < typical(Spec(rows.shape, dtype).nbytes)
        return top if outgrows or saves else None

    @property
    def _length(self) -> Size:
        return self.layout.shape[self.selection.axis]

    @property
    def _division(self) -> DimSplit:
        division = self.layout.division(self.selection.axis)
        assert division is not None
        return division

    @property
    def _slots(self) -> Size:
        return self._division.workers * self.selection.k

    @property
    def _carrier(self) -> DType:
        short, long = (DType.F32, DType.F64) if self.dtype.is_float else (DType.I32, DType.I64)
        end = upper_bound(self._length + self._slots)
        fits = end is not None and end < _EXACT_BELOW[short]
        return short if fits and self.dtype is not long else long

    def _placed(self, length: Size, dtype: DType, gathered: bool, *more: Size) -> DistTensorType:
        """The rows with another length. The other dimensions are sharded as they were."""
        axis, layout = self.selection.axis, self.layout
        placement = tuple(
            (R if gathered else Shard(axis)) if mesh_axis in self._division.axes else entry
            for mesh_axis, entry in enumerate(layout.placement)
        )
        shape = (*resized(layout.shape, axis, length), *more)
        return DistTensorType((place(shape, layout.mesh, placement), dtype))

    @property
    def candidates(self) -> DistTensorType:
        return self._placed(self._slots, self._carrier, False, 2)

    @property
    def gathered(self) -> DistTensorType:
        return self._placed(self._slots, self._carrier, True, 2)

    def result(self, dtype: DType) -> DistTensorType:
        return self._placed(self.selection.k, dtype, True)

    def proposing(self) -> Kernel:
        """One worker's candidates. Those that it lacks come after every element of the row."""
        (axis, count, largest), part = self.selection, self._division
        held, owned = (
            IndexMap.of(c, part.worker, part.workers) for c in (part.cut, part.cut.owned)
        )
        k = KernelBuilder([x := Buffer("x", self.layout.local_shape, self.dtype)])

        def own(i: Shape) -> Term:
            return x[resized(i, axis, owned.into(held, i[axis]))]

        def in_row(at: Term) -> Term:
            if part.cut.single:
                return at + index_value(owned.firsts[0])
            row = IndexMap.of(part.cut)
            return k.compute((owned.size,), lambda i: index_value(owned.into(row, i[0])), "at")[at]

        rows = x if owned == held else k.compute(resized(x.shape, axis, owned.size), own, "owned")
        sorter = Sorter(k, axis, largest)
        best = sorter.first(sorter.comparable(rows), count)

        def pair(i: Shape) -> Term:
            slot, is_real = i[:-1], is_less(i[axis], owned.size)
            key = select(is_real, best.keys[slot], sorter.last_key(best.keys.dtype))
            beyond = index_value(self._length + part.worker * count + i[axis])
            position = select(is_real, in_row(best.positions[slot]), beyond)
            return select(is_less(i[-1], 1), *(cast(t, self._carrier) for t in (key, position)))

        return k.finish(k.compute(self.candidates.local.spec.shape, pair, "candidates"))

    def choosing(self, with_values: bool) -> Kernel:
        """The positions of the best of all candidates, and then perhaps their values."""
        axis, count, largest = self.selection
        k = KernelBuilder([pairs := Buffer("candidates", *self.gathered.local.spec)])
        shape = pairs.shape[:-1]
        keys = k.compute(shape, lambda i: pairs[(*i, 0)], "key")
        positions = k.compute(shape, lambda i: cast(pairs[(*i, 1)], DType.I64), "position")
        best = Sorter(k, axis, largest).sort(Entries(keys, positions), count)
        values = best.keys
        if values.dtype is not self.dtype:
            values = k.compute(values.shape, lambda i: cast(best.keys[i], self.dtype), "values")
        return k.finish(best.positions, *[values] * with_values)


def divided_selections(inferred: Inferred) -> dict[Operation, TopK]:
    """The ops that should not gather the rows that they select from."""
    found = {}
    for node in inferred.graph.nodes:
        if node.kernel and (selection := _selection(node.op)):
            (rows,) = node.operands
            if top := TopK.of(selection, inferred.layouts[rows], spec_of(rows).dtype):
                found[node.op] = top
    return found


@dataclass
class SelectLocallyFirst(RewritePattern):
    """The candidates have the values too, so a lookup of them in the rows sends nothing more."""

    kernels: Kernels
    found: Mapping[Operation, TopK]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TensorOp | CallTIROp, rewriter: PatternRewriter) -> None:
        if (top := self.found.get(op)) is None:
            return
        (rows,), (positions,) = op.operands, op.results
        users = dict.fromkeys(use.operation for use in positions.uses)
        lookups = [u for u in users if self._looks_up(u, rows, positions, top.selection.axis)]
        types = DistTensorType((top.layout, top.dtype)), top.candidates
        own = self.kernels.call_locally("topk", top.proposing(), [rows], types)
        results = [top.result(DType.I64), *[top.result(top.dtype)] * bool(lookups)]
        kernel = top.choosing(bool(lookups))
        best = self.kernels.call_locally("topk", kernel, own.outputs, [top.gathered, *results])
        for lookup in lookups:
            rewriter.replace(lookup, [], best.outputs[1:])
        rewriter.replace(op, [own, best], best.outputs[:1])

    def _looks_up(self, op: Operation, rows: SSAValue, positions: SSAValue, axis: int) -> bool:
        return (
            isinstance(op, TensorOp | CallTIROp)
            and tuple(op.operands) == (rows, positions)
            and _takes_along(self.kernels.of(op), axis)
        )
