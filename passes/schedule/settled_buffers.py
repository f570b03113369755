"""Which buffers a dependent launch may read before it waits.

Each launch waits before it lets the next one start. So while a launch runs ahead, only the one just
before it can still be running, and all that earlier ones wrote is in memory.
"""

from collections.abc import Iterator, Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from meshloom.core.bounds import is_nonnegative
from meshloom.core.sizes import Size, leaves, substitute
from meshloom.dialects import tile
from meshloom.dialects.arena import Lifetimes, ViewOp
from meshloom.dialects.relax.function import graph_functions, role_of
from meshloom.dialects.relax.ops import CallTIROp, bind_call
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.ops import parameter_spec


def settled_buffers(module: ModuleOp) -> dict[Operation, set[SSAValue]]:
    """For each launch, the kernel's inputs that the launch before it writes in no call."""
    kernels, found = Kernels(module), dict[Operation, set[SSAValue]]()
    for function in graph_functions(module):
        storage = Lifetimes(function, kernels).storage
        for call in (op for op in function.body.block.ops if isinstance(op, CallTIROp)):
            if isinstance(kernel := kernels.written[call.kernel_name], tile.KernelOp):
                for launch, settled in _in_call(kernel, call, storage):
                    found[launch] = found.get(launch, settled) & settled
    return found


def stored_buffers(op: Operation) -> set[SSAValue]:
    stores = (inner for inner in op.walk() if isinstance(inner, tile.StoreOp | tile.StoreBoxOp))
    return {store.args[0] for store in stores}


def _in_call(
    kernel: tile.KernelOp, call: CallTIROp, storage: Mapping[SSAValue, SSAValue]
) -> Iterator[tuple[Operation, set[SSAValue]]]:
    owners = dict(zip(kernel.inputs, map(storage.__getitem__, call.inputs), strict=True))
    sizes = bind_call([parameter_spec(v) for v in (*kernel.inputs, *kernel.outputs)], call.specs)
    updated: set[SSAValue] = set()
    for launch in kernel.body.ops:
        assert isinstance(launch, tile.LaunchOp)
        written = updated | _written_before(call, substitute(launch.programs, sizes), storage)
        yield launch, {buffer for buffer, owner in owners.items() if owner not in written}
        updated |= {owners[buffer] for buffer in stored_buffers(launch) if buffer in owners}


def _written_before(
    call: CallTIROp, programs: Size, storage: Mapping[SSAValue, SSAValue]
) -> set[SSAValue]:
    """Back to an op that is sure to launch something whenever that many programs are launched."""
    written: set[SSAValue] = set()
    op: Operation = call
    while op.prev_op is not None:
        op = op.prev_op
        if not isinstance(op, ViewOp):
            written.update(storage[result] for result in op.results)
        if isinstance(op, CallTIROp) and _is_sure_to_launch(op, programs, storage):
            return written
    # The inputs have just been copied in, and the last call may have updated a state.
    assert call.parent is not None
    return written | {value for value in call.parent.args if role_of(value) != "weight"}


def _is_sure_to_launch(op: CallTIROp, programs: Size, storage: Mapping[SSAValue, SSAValue]) -> bool:
    """It must, to make a new tensor that has elements."""
    symbols = (name for name in leaves(programs) if name.leaf.kind == "symbol")
    positive = {name: name + 1 for name in symbols if substitute(programs, {name: 0}) == 0}
    return any(
        all(is_nonnegative(substitute(size, positive) - 1) for size in spec_of(result).shape)
        for result in op.results
        if storage[result] is result and result.uses
    )
