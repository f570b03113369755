"""The cost model on a mesh: a worker's share of an op, a reshard, or a whole placed function."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import BlockArgument, SSAValue

from meshloom.core.bounds import typical
from meshloom.core.dtypes import DType
from meshloom.core.layout import Layout, place
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Entry, Partial, R
from meshloom.core.rates import Rates
from meshloom.core.sizes import Expr, Shape, Size, substitute
from meshloom.dialects.dist import ReshardOp, layout_of
from meshloom.dialects.recipes import held_share
from meshloom.dialects.relax.function import unannotated
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.kernel import Block, Kernel, statements
from meshloom.passes.analysis.cost import Work, operations
from meshloom.passes.fusion.inlining import as_one_term
from meshloom.passes.planning.residents import Residents
from meshloom.passes.sharding.axis_graph import strategies
from meshloom.passes.sharding.link_bytes import Transfer, transfers
from meshloom.passes.sharding.propagation.graph import without_cut
from meshloom.passes.sharding.reshard_steps import reshard_steps


@dataclass(frozen=True)
class Cost:
    """Seconds in kernels, seconds in collectives, and the number of collectives."""

    computation: float = 0.0
    communication: float = 0.0
    collectives: int = 0

    @property
    def seconds(self) -> float:
        return self.computation + self.communication

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.computation + other.computation,
            self.communication + other.communication,
            self.collectives + other.collectives,
        )

    def __mul__(self, times: int) -> Cost:
        return Cost(self.computation * times, self.communication * times, self.collectives * times)


class Demand(NamedTuple):
    """What an unsharded kernel does. `bytes` has the bytes for each operand and each result.

    `exchanges` has the collectives inside the kernel, by a strategy's entries and its workers.
    """

    tensor_core_flops: float
    other_flops: float
    bytes: tuple[int, ...]
    exchanges: tuple[tuple[tuple[tuple[Entry, ...], int], tuple[Transfer, ...]], ...] = ()


class CostModel:
    """For one GPU, and for `sizes` of the symbols. A symbol that is not there is middling."""

    def __init__(self, rates: Rates, sizes: Mapping[Expr, int]) -> None:
        self.rates, self._sizes = rates, sizes
        # A model repeats a few dozen kernels and layouts.
        self.elements, self.share = cache(self._elements), cache(self._share)
        self.op, self.reshard = cache(self._op), cache(self._reshard)
        self._work = cache(self._kernel_work)

    def estimate(
        self,
        function: func.FuncOp,
        kernels: Kernels,
        layout: Callable[[SSAValue], Layout] = layout_of,
    ) -> Cost:
        """One call of a function in which `propagate-sharding` has placed every value."""
        residents, cost = Residents.of(function, kernels), Cost()
        for op in function.body.block.ops:
            if isinstance(op, ReshardOp):
                cost += self.reshard(layout(op.source), layout(op.result), spec_of(op.source).dtype)
            elif isinstance(op, TensorOp | CallTIROp):
                layouts = tuple(layout(value) for value in (*op.operands, *op.results))
                cost += self.op(self.work(op, kernels, residents, layouts[0].mesh), layouts)
        return cost

    def work(
        self, op: TensorOp | CallTIROp, kernels: Kernels, residents: Residents, mesh: Mesh
    ) -> Demand:
        if op in residents.loading:
            return Demand(0, 0, (0,) * (len(op.operands) + len(op.results)))
        stored = (v in residents or isinstance(unannotated(v), BlockArgument) for v in op.operands)
        work = self._work(kernels.of(op), tuple(stored), mesh)
        shares = zip_longest(work.bytes, map(held_share, op.operands), fillvalue=1)
        return work._replace(bytes=tuple(round(nbytes * share) for nbytes, share in shares))

    def _elements(self, shape: Shape) -> int:
        return math.prod(max(self._value(size), 0) for size in shape)

    def _value(self, size: Size) -> int:
        return typical(substitute(size, self._sizes))

    def _bytes(self, spec: Spec) -> int:
        return self.elements(spec.shape) * spec.dtype.itemsize

    def _share(self, layout: Layout, axes: int | None = None) -> float:
        """The part of the tensor that the first worker holds, after so many mesh axes, or all."""
        entries = layout.placement[:axes]
        entries += (R,) * (len(layout.placement) - len(entries))
        held = self.elements(place(layout.shape, layout.mesh, entries).local_shape)
        return held / self.elements(layout.shape) if held else 1.0

    def _kernel_work(self, kernel: Kernel, stored: tuple[bool, ...], mesh: Mesh) -> Demand:
        """`stored` says which operands lie in memory whatever is fused."""
        narrow = other = 0.0
        touched = dict.fromkeys(kernel.buffers, 0)
        for block, around in statements(kernel.body):
            if not isinstance(block, Block):
                continue
            steps, points = (self.elements(tuple(dict(a).values())) for a in (around, block.axes))
            each = operations(block.spatial, as_one_term(block).value, self._value)
            narrow += steps * each.tensor_core_flops
            # Even a copy takes an instruction.
            other += steps * max(each.other_flops, 0 if block.reduce else points)
            for access in (*block.reads, block.target):
                touched[access.buffer] += steps * points
        # Fusion keeps in registers what passes between kernels that reduce nothing.
        reduces = any(block.reduce for block in kernel.blocks)
        moved = (
            min(touched[buffer], self.elements(buffer.shape)) * buffer.dtype.itemsize
            if reduces or is_stored
            else 0
            for buffer, is_stored in zip_longest(kernel.inputs + kernel.outputs, stored)
        )
        # Of the strategies that place all alike, propagation tries the first.
        first = {strategy.entries: strategy for strategy in reversed(strategies(kernel))}
        exchanges = (
            ((entries, workers), tuple(transfers(strategy, workers, self._value)))
            for entries, strategy in first.items()
            for workers in sorted({*mesh.shape} - {1})
            if strategy.sends
        )
        return Demand(narrow, other, tuple(moved), tuple(exchanges))

    def _op(self, work: Demand, layouts: tuple[Layout, ...]) -> Cost:
        """`layouts` are those of the operands and the results."""
        rates, share, mesh = self.rates, self.share, layouts[0].mesh
        parts = [
            min(share(layout, axis + 1) / share(layout, axis) for layout in layouts)
            for axis in range(len(mesh.axes))
        ]
        part = math.prod(parts)
        moved = sum(n * share(layout) for n, layout in zip(work.bytes, layouts, strict=True))
        cost = Cost(
            Work(part * work.tensor_core_flops, part * work.other_flops, moved).seconds(rates)
        )
        columns = zip(*(layout.placement for layout in layouts), strict=True)
        keys = zip((tuple(map(without_cut, c)) for c in columns), mesh.shape, strict=True)
        exchanges = [dict(work.exchanges).get(key, ()) for key in keys]
        rows = math.prod(part for part, found in zip(parts, exchanges, strict=True) if not found)
        for found, workers in zip(exchanges, mesh.shape, strict=True):
            if any(kind == "carry" for kind, _ in found):
                cost = replace(cost, computation=cost.computation * workers)
            for kind, nbytes in found:
                cost += (
                    self._collective(2, rows * nbytes, workers)
                    if kind == "all_reduce"
                    else Cost(0, rates.latency + rows * nbytes / rates.link, 1)
                )
        return cost

    def _collective(self, passes: float, nbytes: float, workers: int) -> Cost:
        """A ring, around which the tensor goes so many times."""
        sent = passes * nbytes * (workers - 1) / workers
        return Cost(0, self.rates.latency + sent / self.rates.link, 1)

    def _copy(self, nbytes: float) -> Cost:
        return Cost(2 * nbytes / self.rates.memory)

    def _reshard(self, source: Layout, target: Layout, dtype: DType) -> Cost:
        cost, whole = Cost(), self._bytes(Spec(source.shape, dtype))
        for axis, after in reshard_steps(source, target):
            held, workers = source.placement[axis], source.mesh.shape[axis]
            nbytes = whole * self.share(source)
            if isinstance(held, Partial) and dtype is DType.F16:
                nbytes *= 2  # They cross in f32.
            if held == R:
                cost += self._copy(whole * self.share(after))
            elif after.placement[axis] != R:
                cost += self._collective(1, nbytes, workers) + self._copy(nbytes)
            elif isinstance(held, Partial):
                cost += self._collective(2, nbytes, workers)
            else:
                cost += self._collective(1, workers * nbytes, workers) + self._copy(
                    workers * nbytes
                )
            source = after
        return cost
