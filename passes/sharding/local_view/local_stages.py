"""One worker's share of a call: its shrunk kernel, split around the collectives that it needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from meshloom.core.layout import Layout
from meshloom.core.mesh import Mesh
from meshloom.core.naming import Namer
from meshloom.dialects.ccl import AllReduceOp, BroadcastOp
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.relax.types import TensorType
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Buffer
from meshloom.passes.sharding.accumulators import Accumulators
from meshloom.passes.sharding.division import Division, divide
from meshloom.passes.sharding.local_view.local_halo import fill_window
from meshloom.passes.sharding.local_view.local_kernel import localize, with_own_rows
from meshloom.passes.sharding.local_view.local_ring import around_the_ring
from meshloom.passes.sharding.local_view.local_scan import LocalScan
from meshloom.passes.sharding.local_view.steps import Communicate, Compute, LocalStep
from meshloom.passes.sharding.partials import last_write, part_of


class Stages(NamedTuple):
    """`inputs` and `outputs` stand for the worker's shards of the operands and results."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    steps: tuple[LocalStep, ...]


@lru_cache(maxsize=1 << 12)
def local_stages(kernel: Kernel, layouts: tuple[Layout, ...]) -> Stages:
    """`layouts` are those of the operands, then the results."""
    divisions, mesh = divide(kernel, layouts), layouts[0].mesh
    kernel = next((d.strategy.carry.kernel for d in divisions if d.strategy.carry), kernel)
    local = localize(kernel, divisions)
    name = Namer(buffer.name for buffer in local.buffers)
    inputs, steps = list(local.inputs), list[LocalStep]()
    # What is exchanged along one dimension has the halos of those before it, and so the corners.
    for division in reversed(divisions):
        axes = [mesh.axes[axis] for axis in division.axes]
        for halo, held in division.halos.items():
            window, length = inputs[halo.position], held.held(division.worker, division.workers)
            shard = replace(
                window, name=name("shard"), shape=resized(window.shape, halo.dim, length)
            )
            if not division.strategy.is_ring:
                steps[:0] = fill_window(shard, window, halo, division, axes, name)
            inputs[halo.position] = shard
    shrunk = dict(zip(kernel.buffers, local.buffers, strict=True))
    for division in divisions:
        if (band := division.strategy.band) and band.is_ring:
            scratch = {shrunk[buffer]: dim for buffer, dim in band.scratch}
            axes = [mesh.axes[axis] for axis in division.axes]
            steps += around_the_ring(local, inputs, scratch, division, axes, name)
            return Stages(tuple(inputs), local.outputs, tuple(steps))
        if carry := division.strategy.carry:
            scan = LocalScan(local, carry.position, [shrunk[b] for b in carry.buffers], mesh, name)
            first, local = (scan.from_totals if carry.is_associative else scan.in_turn)(division)
            steps += first
    local = with_own_rows(kernel, local, divisions)
    steps += _around_collectives(local, divisions, shrunk, mesh)
    return Stages(tuple(inputs), local.outputs, tuple(steps))


def _around_collectives(
    local: Kernel, divisions: Sequence[Division], shrunk: Mapping[Buffer, Buffer], mesh: Mesh
) -> Iterator[LocalStep]:
    reducing = [division.strategy for division in divisions if division.strategy.reducing]
    if len(reducing) == 1 and reducing[0].scratch:
        found = Accumulators.of(local, reducing[0].reducing)
        if found and found.top.buffer in (shrunk[buffer] for buffer, _ in reducing[0].exchanges):
            local = found.in_one_pass()
    exchanges: dict[int, list[Communicate]] = {}
    for division in divisions:
        for whole, reduction in division.strategy.exchanges:
            buffer = shrunk[whole]
            make = partial(AllReduceOp, result=TensorType(buffer.spec), reduction=reduction)
            exchanges.setdefault(last_write(local, buffer) + 1, []).extend(
                Communicate(buffer, buffer, partial(make, axis=mesh.axes[axis]))
                for axis in division.axes
            )
        for buffer in map(
            shrunk.__getitem__, carry.kept if (carry := division.strategy.carry) else ()
        ):
            for axis in division.axes:
                last, kind = mesh.shape[axis] - 1, TensorType(buffer.spec)
                broadcast = partial(BroadcastOp, axis=mesh.axes[axis], result=kind, root=last)
                after = exchanges.setdefault(last_write(local, buffer) + 1, [])
                after.append(Communicate(buffer, buffer, broadcast))
    if not exchanges:
        yield Compute(local)
        return
    ends = sorted(exchanges)
    for start, end in zip([0, *ends], [*ends, len(local.body)], strict=True):
        if start < end:
            yield Compute(part_of(local, start, end))
            yield from exchanges.get(end, ())
