"""Replacing copies that would leave every element where it is."""

from dataclasses import dataclass
from functools import lru_cache

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.bounds import is_within, simplify
from meshloom.core.sizes import Size, has_variables, substitute
from meshloom.dialects.arena import ViewOp, view_fault
from meshloom.dialects.dist import expect_local_view
from meshloom.dialects.relax.function import updated_by
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.structural import flat_index
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels, rewrite_graphs
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.terms import Load, Term, sizes_in


@lru_cache(maxsize=1 << 12)
def _copied_run(kernel: Kernel) -> tuple[int, Size] | None:
    """The input and the byte from which a kernel copies consecutive elements, if that is all."""
    if (
        not kernel.is_flat
        or kernel.is_in_place
        or (len(kernel.body), len(kernel.outputs)) != (1, 1)
    ):
        return None
    (block,) = kernel.blocks
    read, axes = block.value, block.spatial
    if block.reduce or not block.defines_buffer or block.buffer not in kernel.outputs:
        return None
    if not isinstance(read, Load) or read.buffer not in kernel.inputs:
        return None
    # A load outside its buffer gives zero, which no view can.
    for entry, length in zip(read.index, read.buffer.shape, strict=True):
        if isinstance(entry, Term) or not is_within(entry, length, axes):
            return None
    source, target = (
        flat_index(access.buffer.shape, tuple(sizes_in(access.index)))
        for access in (read, block.target)
    )
    single = {axis.var: 0 for axis in axes if axis.extent == 1}
    start = simplify(substitute(source - target, single), axes)
    if has_variables(start):
        return None
    return kernel.inputs.index(read.buffer), start * read.dtype.itemsize


def _can_be_returned(source: SSAValue, result: SSAValue) -> bool:
    """A result is handed to the caller with all the memory that it lies in."""
    while isinstance(source.owner, ViewOp):
        source = source.owner.source
    is_made = isinstance(source, OpResult) and not updated_by(source.op)
    return is_made and spec_of(source).nbytes == spec_of(result).nbytes


@dataclass
class CopyToView(RewritePattern):
    kernels: Kernels

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        if not isinstance(self.kernels.written[op.kernel_name], FuncOp):
            return
        if (run := _copied_run(self.kernels.of(op))) is None:
            return
        source, start, (result,) = op.inputs[run[0]], run[1], op.outputs
        is_returned = any(isinstance(use.operation, func.ReturnOp) for use in result.uses)
        if is_returned and not _can_be_returned(source, result):
            return
        if view_fault(source, start, result.type) is None:
            rewriter.replace(op, ViewOp(source, start, result.type))


@dataclass(frozen=True)
class AliasViews(ModulePass):
    """Turns each call that only copies consecutive elements into a `relax.view`, which takes no
    launch and no memory: a reshape, a slice of whole rows, a transpose of size-1 axes.

    The copy stays if its operand is later updated in place, or if it is returned and would give
    the caller an argument or a part of a larger tensor.
    """

    name = "alias-views"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        with editing_kernels(op) as kernels:
            rewrite_graphs(op, CopyToView(kernels))
