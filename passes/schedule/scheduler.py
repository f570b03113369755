"""From a kernel to its launches, each chosen by the structure of a nest."""

from meshloom.core.targets import Target
from meshloom.dialects.tir.kernel import Bind, Grid, Kernel, Loop, Statement, buffers_used
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.nests import nests
from meshloom.passes.analysis.structure import matmuls
from meshloom.passes.buffers.compact_buffers import compact
from meshloom.passes.fusion.inlining import as_one_term
from meshloom.passes.fusion.multi_output import MultiOutput, multi_output
from meshloom.passes.fusion.stencils import chain, recomputed
from meshloom.passes.schedule import numpy_tiles
from meshloom.passes.schedule.attention_launches import launch_attention
from meshloom.passes.schedule.cpu.kernels import launch_kernel
from meshloom.passes.schedule.launches import Choose, Launches
from meshloom.passes.schedule.matmul_launches import launch_matmuls
from meshloom.passes.schedule.row_launches import launch_rows
from meshloom.passes.schedule.strips import launch_chain


def _launch(out: Launches, work: MultiOutput) -> None:
    if Attention.match(work.main):
        launch_attention(out, work)
    elif matmuls(work.main):
        launch_matmuls(out, work)
    else:
        launch_rows(out, work.main)


def _in_order(out: Launches, body: tuple[Statement, ...]) -> None:
    """The general schedule: one program runs the kernel's own loops, a tile at a time."""
    tiler, in_numpy = out.tiler, out.target.generator == "numpy"
    for statement in body:
        if isinstance(statement, Loop):
            before, tiler.body = tiler.body, []
            _in_order(out, statement.body)
            scratch = statement.scratch if in_numpy else ()
            tiler.body = [*before, Loop(statement.axes, tuple(tiler.body), scratch)]
        elif isinstance(statement, Bind) or (in_numpy and numpy_tiles.is_one_tile(statement)):
            tiler.body.append(statement)
        else:
            nest = as_one_term(statement)
            out.write(nest, (numpy_tiles.tilings if in_numpy else out.row_tilings)(nest)[0], None)


def schedule(kernel: Kernel, target: Target, choose: Choose) -> Kernel:
    """The result has its workspace as further outputs."""
    out = Launches(kernel, target, choose)
    kernel = recomputed(kernel) if target.generator == "triton" else kernel
    if target.generator == "llvm":
        launch_kernel(out, kernel)
    elif target.generator == "numpy" and (stages := chain(kernel)):
        launch_chain(out, stages)
    elif kernel.is_flat:
        found, fused = nests(kernel), multi_output(kernel)
        out.workspace += dict.fromkeys(n.buffer for n in found if n.buffer not in kernel.parameters)
        for work in [fused] if fused else (MultiOutput((), nest, nest) for nest in found):
            _launch(out, work)
    else:
        # Workspace cannot shrink later. Triton needs it for any scratch that it must index.
        kernel = compact(kernel)
        if target.generator == "triton":
            out.workspace += (b for b in buffers_used(kernel.body) if b not in kernel.parameters)
        else:
            out.tiler.scratch += kernel.scratch
        with out.tiler.loop((), {}, Grid()):
            _in_order(out, kernel.body)
    outputs = (*kernel.outputs, *out.workspace)
    return Kernel(kernel.inputs, outputs, tuple(out.tiler.body), tuple(out.tiler.scratch))
