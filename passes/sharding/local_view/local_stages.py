"""One worker's share of a call: its shrunk kernel, split around the all-reduces that it needs."""

from functools import lru_cache
from typing import NamedTuple

from meshloom.core.layout import Layout
from meshloom.dialects.tir.kernel import Kernel, blocks, buffers_used
from meshloom.dialects.tir.terms import Buffer
from meshloom.passes.sharding.division import divide
from meshloom.passes.sharding.local_view.local_kernel import localize
from meshloom.passes.sharding.partials import last_write


class BufferAllReduce(NamedTuple):
    """An all-reduce of a buffer along a mesh axis."""

    buffer: Buffer
    axis: str
    reduction: str


class Stages(NamedTuple):
    """`steps` pass values to each other by the buffers of the `whole` kernel."""

    whole: Kernel
    steps: tuple[Kernel | BufferAllReduce, ...]


@lru_cache(maxsize=1 << 12)
def local_stages(kernel: Kernel, layouts: tuple[Layout, ...]) -> Stages:
    """`layouts` are those of the operands, then the results."""
    divisions = divide(kernel, layouts)
    local = localize(kernel, divisions)
    shrunk = dict(zip(kernel.buffers, local.buffers, strict=True))
    exchanges: dict[int, list[BufferAllReduce]] = {}
    for division in divisions:
        for buffer, reduction in division.strategy.exchanges:
            exchanges.setdefault(last_write(kernel, buffer) + 1, []).extend(
                BufferAllReduce(shrunk[buffer], layouts[0].mesh.axes[axis], reduction)
                for axis in division.axes
            )
    if not exchanges:
        return Stages(local, (local,))
    ends = sorted(exchanges)
    steps: list[Kernel | BufferAllReduce] = []
    for start, end in zip([0, *ends], [*ends, len(local.body)], strict=True):
        steps += [_stage(local, start, end), *exchanges.get(end, ())]
    return Stages(local, tuple(steps))


def _stage(kernel: Kernel, start: int, end: int) -> Kernel:
    body = kernel.body[start:end]
    used, written = set(buffers_used(body)), {block.buffer for block in blocks(body)}
    needed = {*kernel.outputs, *buffers_used(kernel.body[end:])}
    given = {*kernel.inputs, *(block.buffer for block in blocks(kernel.body[:start]))}
    named = (*kernel.parameters, *kernel.scratch)
    inputs = tuple(buffer for buffer in named if buffer in used & given)
    outputs = tuple(buffer for buffer in named if buffer in written & needed)
    scratch = tuple(buffer for buffer in named if buffer in used - {*inputs, *outputs})
    return Kernel(inputs, outputs, body, scratch)
