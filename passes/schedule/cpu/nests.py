"""The native schedule of a nest, by its structure."""

from meshloom.dialects.tir.kernel import Block
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.structure import matmuls
from meshloom.passes.schedule.cpu.attention import launch_attention
from meshloom.passes.schedule.cpu.matmuls import launch_matmuls
from meshloom.passes.schedule.cpu.positions import with_positions
from meshloom.passes.schedule.cpu.rows import launch_rows
from meshloom.passes.schedule.cpu.splitting import parts
from meshloom.passes.schedule.cpu.staging import without_repeated_gathers, without_repeats
from meshloom.passes.schedule.launches import Launches


def launch_natively(out: Launches, nest: Block) -> None:
    folded = with_positions(nest)
    if Attention.match(nest):
        launch_attention(out, folded if Attention.match(folded) else nest)
        return
    for part in parts(without_repeated_gathers(out, folded)):
        if matmuls(part):
            launch_matmuls(out, part)
        else:
            launch_rows(out, without_repeats(out, part))
