"""Rounding a matmul once, after its bias is added.

In the graph, the matmul rounds its own result to 16 bits, and the addition rounds again. Where both
are in one kernel, the first rounding only adds error.
"""

from dataclasses import replace

from meshloom.dialects.tir.kernel import Kernel, map_blocks
from meshloom.dialects.tir.terms import Apply, Load, Term, loads, unwidened


def round_once(kernel: Kernel) -> Kernel:
    sums = {block.buffer for block in kernel.blocks if block.combiner == "sum"}

    def unrounded(term: Term) -> Term:
        if not (isinstance(term, Apply) and term.op == "cast" and term.dtype.is_narrow):
            return term
        match term.args[0]:
            case Apply(wide, "add", args):
                for summed, bias in (args, args[::-1]):
                    rounded = unwidened(summed)
                    if not (isinstance(rounded, Apply) and rounded.op == "cast"):
                        continue
                    (exact,) = rounded.args
                    is_matmul = any(read.buffer in sums for read in loads(exact))
                    same = (exact.dtype, rounded.dtype) == (wide, term.dtype)
                    if is_matmul and same and _is_bias(unwidened(bias), kernel):
                        return replace(term, args=(exact + bias,))
        return term

    if not sums:
        return kernel
    return replace(kernel, body=map_blocks(kernel.body, lambda block: block.map_terms(unrounded)))


def _is_bias(term: Term, kernel: Kernel) -> bool:
    is_read = isinstance(term, Load) and term.buffer in kernel.inputs
    return is_read and sum(size != 1 for size in loads(term)[-1].buffer.shape) <= 1
