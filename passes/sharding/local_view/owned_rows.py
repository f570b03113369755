"""Leaving the rows of a routed matmul on the workers that hold their experts.

With sharded experts, each row of the result is whole on one worker, and zero on the others. Work
that treats rows apart needs no all-reduce first, if what the others make of their zeros is never
used: the rows end in another matmul of the same routing, or in a sum that masks them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from meshloom.core.layout import Layout
from meshloom.core.placement import Cut, Partial, R
from meshloom.core.sizes import Shape
from meshloom.dialects.dist import ReshardOp, layout_of
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Apply, Buffer, Load, Term
from meshloom.passes.analysis.routing import routing_of
from meshloom.passes.sharding.division import Division, MisfitError, divide


class Owners(NamedTuple):
    """A row belongs to the worker that holds its element of `choices`, along these mesh axes."""

    choices: SSAValue
    cut: Cut
    axes: tuple[int, ...]

    @property
    def rows(self) -> Shape:
        return layout_of(self.choices).shape


def _treats_rows_apart(kernel: Kernel, source: Buffer, rows: Shape) -> bool:
    """Whether a row of each result depends on no other row of `source`."""
    following = {source, *(block.buffer for block in kernel.blocks)}
    return (kernel.is_flat and not kernel.is_in_place) and all(
        block.defines_buffer
        and access.buffer.shape[: len(rows)] == rows
        and access.index[: len(rows)] == block.target.index[: len(rows)]
        for block in kernel.blocks
        for access in (*block.reads, block.target)
        if access.buffer in following
    )


def _bare(term: Term) -> Term:
    is_cast = isinstance(term, Apply) and term.op == "cast" and term.dtype.is_float
    return _bare(term.operands[0]) if is_cast else term


def _is_sum(kernel: Kernel) -> bool:
    """Whether it only adds up elements of one operand, and then perhaps rounds."""
    return (
        kernel.is_flat
        and len(kernel.inputs) == len(kernel.outputs) == 1
        and [block.combiner for block in kernel.blocks if block.reduce] == ["sum"]
        and all(b.defines_buffer and isinstance(_bare(b.value), Load) for b in kernel.blocks)
        and all(buffer.dtype.is_float for buffer in kernel.buffers)
    )


@dataclass
class OwnedRows:
    """Found in the global view. The `skipped` reshards send nothing. Each of the `sums` takes
    only a worker's own rows of the routed op that it names, and is all-reduced.
    """

    kernels: Mapping[Operation, Kernel]
    layouts: Mapping[Operation, tuple[Layout, ...]]
    skipped: set[Operation] = field(default_factory=set)
    sums: dict[Operation, tuple[Operation, Division]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # An op can be right for only one set of owners.
        self._claimed: dict[Operation, Owners] = {}
        for op in self.kernels:
            if found := self._owners(op):
                self._follow(op.results[0], op, *found)

    def _owners(self, op: Operation) -> tuple[Owners, Division] | None:
        kernel = self.kernels[op]
        if (routing := routing_of(kernel)) is None or not isinstance(read := routing.choice, Load):
            return None
        rank, target = len(read.index), routing.block.target
        if (read.index, read.buffer.shape) != (target.index[:rank], target.buffer.shape[:rank]):
            return None
        try:
            routed = [d for d in divide(kernel, self.layouts[op]) if d.strategy.is_routed]
        except MisfitError:
            return None
        for division in routed:
            (_, cut), *_ = division.cuts.values()
            choices = op.operands[kernel.inputs.index(read.buffer)]
            return Owners(choices, cut, division.axes), division
        return None

    def _is_rowwise(self, op: Operation, position: int, owners: Owners) -> bool:
        """And whether its results lie as the choices do."""
        kernel, choices = self.kernels.get(op), layout_of(owners.choices)
        return (
            kernel is not None
            and _treats_rows_apart(kernel, kernel.inputs[position], owners.rows)
            and all(
                layout_of(result).division(dim) == choices.division(dim)
                for result in op.results
                for dim in range(len(owners.rows))
            )
        )

    def _is_local_sum(self, op: Operation) -> bool:
        kernel = self.kernels[op]
        return _is_sum(kernel) and all(d.strategy.is_free for d in divide(kernel, self.layouts[op]))

    def _follow(self, value: SSAValue, origin: Operation, owners: Owners, by: Division) -> None:
        """From a partial value to its reshards, through casts and the like."""
        whole = layout_of(value)
        for axis in owners.axes:
            whole = whole.with_entry(axis, R) if whole.placement[axis] == Partial() else whole
        for use in value.uses:
            op, sums, seen = use.operation, set[Operation](), set[SSAValue]()
            if isinstance(op, ReshardOp):
                if layout_of(op.result) == whole and self._can_stay(op.result, owners, sums, seen):
                    self.skipped.add(op)
                    self._claimed |= {use.operation: owners for v in seen for use in v.uses}
                    self.sums |= dict.fromkeys(sums, (origin, by))
            elif len(op.operands) == len(op.results) == 1 and self._is_rowwise(op, 0, owners):
                self._follow(op.results[0], origin, owners, by)

    def _can_stay(
        self, value: SSAValue, owners: Owners, sums: set[Operation], seen: set[SSAValue]
    ) -> bool:
        """Whether only its owner needs each row. Adds the sums in which the rows end."""
        if value in seen:
            return True
        seen.add(value)
        for use in value.uses:
            if self._claimed.get(op := use.operation, owners) != owners:
                return False
            is_whole = all(layout_of(v).placement[n] == R for v in op.results for n in owners.axes)
            if not self._is_rowwise(op, use.index, owners):
                if not (op in self.kernels and is_whole and self._is_local_sum(op)):
                    return False
                sums.add(op)
            elif (theirs := self._owners(op)) and theirs[0] == owners:
                continue
            elif not (is_whole and all(self._can_stay(v, owners, sums, seen) for v in op.results)):
                return False
        return True
