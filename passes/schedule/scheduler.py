"""From a kernel to its launches, each chosen by the structure of a nest."""

from meshloom.core.targets import Target
from meshloom.dialects.tir.kernel import Block, Kernel, buffers_used
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.nests import nests
from meshloom.passes.analysis.structure import matmuls
from meshloom.passes.fusion.extra_results import in_one_pass
from meshloom.passes.fusion.joint_updates import as_one_nest
from meshloom.passes.fusion.multi_output import MultiOutput, multi_output
from meshloom.passes.fusion.stencils import in_strips, recomputed
from meshloom.passes.schedule.attention_launches import launch_attention
from meshloom.passes.schedule.chunks import in_chunks
from meshloom.passes.schedule.cpu.chains import launch_tiled_chain
from meshloom.passes.schedule.cpu.nests import launch_natively
from meshloom.passes.schedule.launches import Choose, Launches
from meshloom.passes.schedule.loop_launches import launch_loops
from meshloom.passes.schedule.matmul_launches import launch_matmuls
from meshloom.passes.schedule.row_launches import launch_rows
from meshloom.passes.schedule.strips import launch_chain
from meshloom.passes.schedule.workspace import sharing_workspace


def _launch(out: Launches, work: MultiOutput) -> None:
    if out.target.generator == "llvm":
        launch_natively(out, work.main)
    elif Attention.match(work.main):
        launch_attention(out, work)
    elif matmuls(work.main):
        launch_matmuls(out, work)
    else:
        launch_rows(out, work.main)


def schedule(kernel: Kernel, target: Target, choose: Choose) -> Kernel:
    """The result has its workspace as further outputs."""
    kernel = in_chunks(kernel, is_native=target.generator == "llvm")
    out, generator = Launches(kernel, target, choose), target.generator

    def launch(nest: Block) -> None:
        _launch(out, MultiOutput((), nest, nest))

    if stages := in_strips(kernel, generator):
        (launch_chain if generator == "numpy" else launch_tiled_chain)(out, stages)
    elif kernel.blocks[1:] and (joint := as_one_nest(kernel)):
        if generator == "triton":
            out.write_updates(joint, kernel.blocks)
        else:
            launch(joint)
    elif kernel.is_flat:
        kernel = recomputed(kernel)
        # A native launch costs well under a microsecond, so it is not worth computing values again.
        fused = multi_output(kernel) if generator != "llvm" else None
        found = nests(kernel)
        found = found if fused else sharing_workspace(in_one_pass(found), kernel.parameters)
        out.workspace += (b for b in buffers_used(found) if b not in kernel.parameters)
        if fused:
            _launch(out, fused)
        else:
            for nest in found:
                launch(nest)
    else:
        launch_loops(out, kernel, launch)
    outputs = (*kernel.outputs, *out.workspace)
    return Kernel(kernel.inputs, outputs, tuple(out.tiler.body), tuple(out.tiler.scratch))
