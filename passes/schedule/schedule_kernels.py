"""Tiling every kernel for a target."""

from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import Rewriter

from meshloom.dialects.dist import expect_local_view
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels, editing_kernels, rewrite_graphs
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.dialects.tir.writer import write_kernel
from meshloom.passes.schedule.scheduler import schedule
from meshloom.passes.schedule.tile_sizes import Cpu, Gpu

SM90_SHARED_MEMORY = 227 * 1024


@dataclass
class ScheduleCall(RewritePattern):
    kernels: Kernels
    machine: Cpu | Gpu

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        if not isinstance(self.kernels.written[op.kernel_name], FuncOp):
            return
        if not (kernel := self.kernels.of(op)).is_scheduled:
            call = self.kernels.call(op.kernel_name, schedule(kernel, self.machine), op.inputs)
            rewriter.replace(op, call, call.outputs[: len(op.outputs)])


@dataclass(frozen=True)
class ScheduleKernels(ModulePass):
    """Turns each kernel into `tir.grid` launches over tiles, chosen by its structure.

    Workspace becomes further results of the call. Where the number of rows is a symbol, a GPU
    target gets a launch for each bucket of sizes. `shared_memory` is the card's limit in bytes.
    """

    name = "schedule-kernels"
    target: Literal["cuda", "interpret", "cpu"] = "cuda"
    shared_memory: int = SM90_SHARED_MEMORY

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        machine = Cpu() if self.target == "cpu" else Gpu(self.shared_memory)
        with editing_kernels(op) as kernels:
            rewrite_graphs(op, ScheduleCall(kernels, machine))
            for func in kernels.uncalled:
                if not (kernel := read_kernel(func)).is_scheduled:
                    scheduled = write_kernel(func.sym_name.data, schedule(kernel, machine))
                    Rewriter.replace_op(func, scheduled)
