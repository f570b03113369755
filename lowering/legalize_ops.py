"""From relax operators to calls of kernels."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.dialects.relax.marks import NARROWED, TOP_K, keep_mark
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.rewriting import Kernels, editing_kernels, kernel_name, rewrite_graphs


@dataclass
class CallKernel(RewritePattern):
    kernels: Kernels

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TensorOp, rewriter: PatternRewriter) -> None:
        call = self.kernels.call(kernel_name(op), op.kernel, op.inputs, op.result_types)
        keep_mark(NARROWED, op, call)
        if op.OPERATOR.name == "topk":
            call.attributes[TOP_K] = op.written_options
        rewriter.replace(op, call)


@dataclass(frozen=True)
class LegalizeOps(ModulePass):
    """Turns each operator into a `relax.call_tir` of its kernel. Equal kernels are shared."""

    name = "legalize-ops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with editing_kernels(op) as kernels:
            rewrite_graphs(op, CallKernel(kernels))
