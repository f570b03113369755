"""Fusing a kernel's own loop with what comes before and after it.

So a selective scan never holds its decays or its states for all steps.
"""

from dataclasses import replace
from functools import lru_cache

from xdsl.dialects import func

from meshloom.core.bounds import Axis, typical, typical_points
from meshloom.core.sizes import product
from meshloom.dialects.relax.function import CHECK, is_overwritten
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.axes import parallel_axes
from meshloom.dialects.tir.kernel import Block, Kernel, Loop, blocks, buffers_used
from meshloom.dialects.tir.terms import Buffer, Load, substitute_term
from meshloom.passes.fusion.groups import composed, ends_of, replace_group
from meshloom.passes.fusion.inlining import inline_pointwise
from meshloom.passes.fusion.loop_bodies import multiplies_weights

_MOST_JOINED, _LEAST_ROWS = 256, 16
"""A reduction inside the loop may join so many of its parallel rows, and must leave so many."""


def _rows(kernel: Kernel, loop: Loop) -> int:
    private = frozenset(kernel.buffers).difference(kernel.parameters)
    return typical(product(axis.extent for axis in parallel_axes((loop,), private)))


def _in_step(reader: Block, store: Block, step: Axis) -> Block | None:
    """The reader for one step, if that needs only what the store writes in the same step."""
    index = store.target.index
    if step.var not in index or step.var in (axis.var for axis in reader.axes):
        return None
    dim = index.index(step.var)
    entries = {read.index[dim] for read in reader.reads if read.buffer is store.buffer}
    along = next((a for a in reader.spatial if {a.var} == entries), None)
    if along is None or along.extent != step.extent or not reader.defines_buffer:
        return None
    target, value = (
        substitute_term(term, {along.var: step.var}) for term in (reader.target, reader.value)
    )
    assert isinstance(target, Load)
    spatial = tuple(axis for axis in reader.spatial if axis != along)
    return replace(reader, spatial=spatial, target=target, value=value)


@lru_cache(maxsize=1 << 12)
def _with_reader_inside(kernel: Kernel, stacked: Buffer) -> Kernel | None:
    """The kernel ends with blocks after its loop. One of them reduces what the steps stack."""
    users = [s for s in kernel.body if stacked in buffers_used((s,))]
    if len(users) != 2 or not (isinstance(loop := users[0], Loop) and isinstance(users[1], Block)):
        return None
    stores = [block for block in blocks(loop.body) if stacked in buffers_used((block,))]
    if len(stores) != 1 or stores[0] not in loop.body or len(loop.axes) != 1 or loop.grid:
        return None
    (step,), at, end = loop.axes, kernel.body.index(loop), kernel.body.index(users[1])
    written = {block.buffer for block in blocks(kernel.body[at:end])}
    moved = _in_step(users[1], stores[0], step)
    if moved is None or not moved.reduce or multiplies_weights(moved, step, written):
        return None
    if {read.buffer for read in moved.reads} & written != {stacked}:
        return None
    longer = replace(loop, body=(*loop.body, moved))
    body = (*kernel.body[:at], longer, *kernel.body[at + 1 : end], *kernel.body[end + 1 :])
    fused = replace(kernel, body=body)
    least = max(typical_points(stores[0].spatial) // _MOST_JOINED, _LEAST_ROWS)
    shared = replace(fused, outputs=(*fused.outputs, moved.buffer))
    return fused if _rows(shared, longer) >= least else None


def fuse_loop_readers(function: func.FuncOp, kernels: Kernels) -> None:
    """The only reader of a loop's stacked results moves into the loop, if it reduces them."""
    for op in list(function.body.block.ops):
        if not (op.parent and isinstance(op, CallTIROp)) or kernels.of(op).is_flat:
            continue
        for value in op.outputs:
            reader = value.get_user_of_unique_use()
            if not isinstance(reader, CallTIROp) or not kernels.of(reader).is_flat:
                continue
            calls = [op, reader]
            later = (u.operation for v in op.outputs for u in v.uses if v is not value)
            if CHECK in reader.attributes or any(u.is_before_in_block(reader) for u in later):
                continue
            inputs, outputs = ends_of(calls)
            if any(map(is_overwritten, inputs)) or sum(v in op.outputs for v in reader.inputs) > 1:
                continue
            parts = [kernels.of(op), inline_pointwise(kernels.of(reader))]
            kernel, wired = composed(calls, parts, inputs, outputs)
            if fused := _with_reader_inside(kernel, wired[value]):
                replace_group(calls, fused, inputs, outputs, kernels)
                break
