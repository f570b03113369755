"""From a kernel to its native launches, each chosen by the structure of a nest."""

from meshloom.dialects.tir.kernel import Bind, Block, Grid, Kernel, Loop
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.nests import nests
from meshloom.passes.analysis.structure import matmuls
from meshloom.passes.buffers.compact_buffers import compact
from meshloom.passes.fusion.inlining import as_one_term
from meshloom.passes.fusion.stencils import recomputed
from meshloom.passes.schedule.cpu.attention import launch_attention
from meshloom.passes.schedule.cpu.loops import launch_loop, write_in_order
from meshloom.passes.schedule.cpu.matmuls import launch_matmuls
from meshloom.passes.schedule.cpu.rows import launch_rows
from meshloom.passes.schedule.cpu.staging import without_repeats
from meshloom.passes.schedule.launches import Launches


def _launch(out: Launches, nest: Block) -> None:
    if Attention.match(nest):
        launch_attention(out, nest)
    elif matmuls(nest):
        launch_matmuls(out, nest)
    else:
        launch_rows(out, without_repeats(out, nest))


def launch_kernel(out: Launches, kernel: Kernel) -> None:
    """Scratch that passes from one launch to another becomes workspace."""
    if kernel.is_flat:
        found = nests(kernel := recomputed(kernel))
        out.workspace += dict.fromkeys(n.buffer for n in found if n.buffer not in kernel.parameters)
        for nest in found:
            _launch(out, nest)
        return
    kernel = compact(kernel)
    out.workspace += kernel.scratch
    for position, statement in enumerate(kernel.body):
        if isinstance(statement, Bind):
            # No launch can have a grid that depends on data.
            with out.tiler.loop((), {}, Grid()):
                write_in_order(out, kernel.body[position:])
            return
        if isinstance(statement, Loop):
            launch_loop(out, statement)
        else:
            _launch(out, as_one_term(statement))
