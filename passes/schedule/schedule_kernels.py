"""Tiling every kernel for a target."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import Rewriter

from meshloom.core.errors import CompileError
from meshloom.core.gpus import GPUS, Gpu
from meshloom.core.targets import TRITON_TARGETS, Target, TargetName
from meshloom.dialects.dist import expect_local_view
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels, editing_kernels, rewrite_graphs
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.dialects.tir.writer import write_kernel
from meshloom.passes.schedule.choices import scheduled


@dataclass
class ScheduleCall(RewritePattern):
    kernels: Kernels
    schedule: Callable[[Kernel], Kernel]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        if not isinstance(self.kernels.written[op.kernel_name], FuncOp):
            return
        if not (kernel := self.kernels.of(op)).is_scheduled:
            call = self.kernels.call(op.kernel_name, self.schedule(kernel), op.inputs)
            rewriter.replace(op, call, call.outputs[: len(op.outputs)])


@dataclass(frozen=True)
class ScheduleKernels(ModulePass):
    """Turns each kernel into `tir.grid` launches over tiles, chosen by its structure.

    Workspace becomes extra outputs of the call. Where the number of rows is a symbol, a GPU
    target gets a launch for each bucket of sizes. `arch` names the GPU (by default sm_90) or
    the CPU (avx2). `shared_memory`, in bytes, and `processors`, the SMs, replace a GPU's usual
    figures. Each of `tuned` is a `NAME=N` from a search.
    """

    name = "schedule-kernels"
    target: TargetName = "cuda"
    shared_memory: int = 0
    arch: str | None = None
    processors: int = 0
    tuned: tuple[str, ...] = ()

    @staticmethod
    def of(target: Target, tuned: Mapping[str, int]) -> "ScheduleKernels":
        picks = tuple(f"{name}={pick}" for name, pick in tuned.items())
        if isinstance(gpu := target.hardware, Gpu):
            return ScheduleKernels(target.name, gpu.shared_memory, gpu.arch, gpu.processors, picks)
        return ScheduleKernels(target.name, arch=target.arch, tuned=picks)

    def _target(self) -> Target:
        if self.target not in TRITON_TARGETS:
            return Target.named(self.target, self.arch)
        memory, processors = max(self.shared_memory, 0), max(self.processors, 0)
        if self.arch and self.arch not in GPUS and memory and processors:
            return Target(self.target, Gpu(self.arch, memory, processors))
        usual = Target.named(self.target, self.arch).gpu
        gpu = Gpu(usual.arch, memory or usual.shared_memory, processors or usual.processors)
        return Target(self.target, gpu)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        target, tuned = self._target(), dict(map(_pick, self.tuned))

        def schedule(kernel: Kernel) -> Kernel:
            return scheduled(kernel, target, tuned).kernel

        with editing_kernels(op) as kernels:
            rewrite_graphs(op, ScheduleCall(kernels, schedule))
            for func in kernels.uncalled:
                if not (kernel := read_kernel(func)).is_scheduled:
                    Rewriter.replace_op(func, write_kernel(func.sym_name.data, schedule(kernel)))


def _pick(text: str) -> tuple[str, int]:
    name, _, number = text.partition("=")
    if not number.isdecimal():
        raise CompileError(f'schedule-kernels: "{text}" needs the form NAME=N')
    return name, int(number)
