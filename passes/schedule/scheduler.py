"""From a kernel to its launches, each chosen by the structure of a nest."""

from meshloom.core.cards import Card
from meshloom.dialects.tir.kernel import Bind, Grid, Kernel, Loop, Statement, buffers_used
from meshloom.passes.analysis.structure import Attention, nests, products
from meshloom.passes.buffers.compact_buffers import compact
from meshloom.passes.fusion.inlining import as_one_term
from meshloom.passes.fusion.multi_output import SideResults, side_results
from meshloom.passes.fusion.stencils import chain, recomputed
from meshloom.passes.schedule import numpy_tiles
from meshloom.passes.schedule.attention_launches import launch_attention
from meshloom.passes.schedule.launches import Choose, Launches
from meshloom.passes.schedule.matmul_launches import launch_products
from meshloom.passes.schedule.row_launches import launch_rows
from meshloom.passes.schedule.strips import launch_chain


def _launch(out: Launches, work: SideResults) -> None:
    if Attention.match(work.main):
        launch_attention(out, work)
    elif products(work.main):
        launch_products(out, work)
    else:
        launch_rows(out, work.main)


def _in_order(out: Launches, body: tuple[Statement, ...]) -> None:
    """The general schedule: one program runs the kernel's own loops, a tile at a time."""
    tiler = out.tiler
    for statement in body:
        if isinstance(statement, Loop):
            before, tiler.body = tiler.body, []
            _in_order(out, statement.body)
            scratch = () if out.card else statement.scratch
            tiler.body = [*before, Loop(statement.axes, tuple(tiler.body), scratch)]
        elif isinstance(statement, Bind) or (not out.card and numpy_tiles.is_one_tile(statement)):
            tiler.body.append(statement)
        else:
            nest = as_one_term(statement)
            out.write(nest, (out.row_tilings if out.card else numpy_tiles.tilings)(nest)[0], None)


def schedule(kernel: Kernel, card: Card | None, choose: Choose) -> Kernel:
    """For a card, or else for the CPU. The result has its workspace as further outputs."""
    out = Launches(kernel, card, choose)
    kernel = recomputed(kernel) if card else kernel
    if card is None and (stages := chain(kernel)):
        launch_chain(out, stages)
    elif kernel.is_flat:
        found, fused = nests(kernel), side_results(kernel)
        out.workspace += dict.fromkeys(n.buffer for n in found if n.buffer in kernel.scratch)
        for work in [fused] if fused else (SideResults((), nest, nest) for nest in found):
            _launch(out, work)
    else:
        # Workspace cannot shrink later. Triton needs it for any scratch that it must index.
        kernel = compact(kernel)
        if card:
            out.workspace += (b for b in buffers_used(kernel.body) if b not in kernel.parameters)
        else:
            out.tiler.scratch += kernel.scratch
        with out.tiler.loop((), {}, Grid()):
            _in_order(out, kernel.body)
    outputs = (*kernel.outputs, *out.workspace)
    return Kernel(kernel.inputs, outputs, tuple(out.tiler.body), tuple(out.tiler.scratch))
