"""From relax operators to calls of kernels."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.dialects.relax.marks import NARROWED, TOP_K, keep_mark
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels, editing_kernels, kernel_name, rewrite_graphs
from meshloom.dialects.tir.kernel import Kernel, map_blocks
from meshloom.dialects.tir.scalars import DetachOp
from meshloom.dialects.tir.terms import Apply, Term


def _without_detach(kernel: Kernel) -> Kernel:
    def value(term: Term) -> Term:
        return term.args[0] if isinstance(term, Apply) and term.op == "detach" else term

    return replace(kernel, body=map_blocks(kernel.body, lambda block: block.map_terms(value)))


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
    """Turns each operator into a `relax.call_tir` of its kernel. Equal kernels are shared.

    Each `tir.detach` becomes its first operand, since no gradient is taken from here on.
    """

    name = "legalize-ops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with editing_kernels(op) as kernels:
            marked = {
                name
                for name, kernel in kernels.written.items()
                if any(isinstance(each, DetachOp) for each in kernel.walk())
            }
            for call in list(op.walk()) if marked else ():
                if isinstance(call, CallTIROp) and call.kernel_name in marked:
                    kernels.replace(call, _without_detach(kernels.of(call)), call.result_types)
            rewrite_graphs(op, CallKernel(kernels))
