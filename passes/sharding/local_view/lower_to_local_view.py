"""From the global view to the program of one worker."""

from dataclasses import dataclass, field, replace

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, NameLoc, StringAttr, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import Rewriter

from meshloom.core.errors import ShardingError
from meshloom.core.layout import Layout
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Partial, R, Shard
from meshloom.core.sizes import Shape
from meshloom.dialects import ccl
from meshloom.dialects.dist import (
    GLOBAL,
    LOCAL_VIEW,
    MESH,
    DistTensorType,
    MeshAttr,
    ReshardOp,
    layout_of,
    mesh_of,
)
from meshloom.dialects.local_call import LocalCallOp
from meshloom.dialects.relax.function import (
    graph_functions,
    parameters,
    result_attributes,
    return_op,
    update_signature,
)
from meshloom.dialects.relax.marks import NARROWED, keep_mark
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels, kernel_name, rewrite_graphs
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Buffer, Load, Term, const, select
from meshloom.passes.analysis.routing import routing_of
from meshloom.passes.precision.retyping import unrounded
from meshloom.passes.sharding.local_view.local_kernel import is_owned
from meshloom.passes.sharding.local_view.local_reshard import Resharder
from meshloom.passes.sharding.local_view.local_stages import local_stages
from meshloom.passes.sharding.local_view.owned_rows import OwnedRows
from meshloom.passes.sharding.local_view.steps import Communicate, Compute

Layouts = dict[Operation, tuple[Layout, ...]]
"""Of each op's operands and then its results, noted before any type changes."""


class ReduceThenSlice(RewritePattern):
    """A partial result that is reduced only to be sliced can be reduced in its slices."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ReshardOp, rewriter: PatternRewriter) -> None:
        if not (isinstance(first := op.source.owner, ReshardOp) and op.source.has_one_use()):
            return
        layouts = map(layout_of, (first.source, op.source, op.result))
        entries = list(zip(*(layout.placement for layout in layouts), strict=True))
        if any(isinstance(a, Partial) and b == R and isinstance(c, Shard) for a, b, c in entries):
            rewriter.replace(op, ReshardOp(first.source, op.result.type))


@dataclass
class ShrinkKernel(RewritePattern):
    kernels: Kernels
    layouts: Layouts
    originals: dict[Operation, Kernel]
    owned: OwnedRows
    operands: dict[Operation, dict[Buffer, SSAValue]] = field(default_factory=dict)

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TensorOp | CallTIROp, rewriter: PatternRewriter) -> None:
        if any(name.leaf.kind == "rank" for name in self.originals[op].leaves):
            raise ShardingError(
                f"{kernel_name(op)}: only one worker's kernel can use a rank; "
                "call it with relax.call_tir_local_view"
            )
        try:
            inputs, outputs, steps = local_stages(self.originals[op], self.layouts[op])
        except ShardingError as error:
            raise ShardingError(f"{kernel_name(op)}: {error}") from None
        values: dict[Buffer, SSAValue] = dict(zip(inputs, op.inputs, strict=True))
        self.operands[op] = dict(zip(self.originals[op].inputs, op.inputs, strict=True))
        if op in self.owned.sums:
            (step,) = steps
            assert isinstance(step, Compute)
            rewriter.replace(op, [], [self._sum_own_rows(op, step.kernel, rewriter)])
            return
        for step in steps:
            if isinstance(step, Communicate):
                collective = step.collective(values[step.source])
                collective.location = NameLoc(StringAttr(kernel_name(op)), op.location)
                values[step.target] = rewriter.insert(collective).result
                continue
            kernel, name = step
            operands = [values[buffer] for buffer in kernel.inputs]
            call = self.kernels.call(name or kernel_name(op), kernel, operands)
            if name is None:
                keep_mark(NARROWED, op, call)
            values.update(zip(kernel.outputs, rewriter.insert(call).outputs, strict=True))
        rewriter.replace(op, [], [values[buffer] for buffer in outputs])

    def _sum_own_rows(
        self, op: TensorOp | CallTIROp, kernel: Kernel, rewriter: PatternRewriter
    ) -> SSAValue:
        """The partial sums cross in f32."""
        routed, division = self.owned.sums[op]
        routing = routing_of(self.originals[routed])
        assert routing and isinstance(routing.choice, Load)
        choices = self.operands[routed][routing.choice.buffer]
        chosen, x = Buffer("chosen", *spec_of(choices)), replace(kernel.inputs[0], name="x")

        def own(i: Shape) -> Term:
            is_own = is_owned(chosen[i[: len(chosen.shape)]], division)
            return select(is_own, x[i], const(-0.0, x.dtype))

        mask = Compute.of("own_rows", replace(x, name="out"), own).kernel
        operands = [choices if buffer is chosen else op.inputs[0] for buffer in mask.inputs]
        masked = rewriter.insert(self.kernels.call("own_rows", mask, operands)).outputs
        (total,) = rewriter.insert(self.kernels.call("sum", unrounded(kernel), masked)).outputs
        for axis in division.axes:
            reduce = ccl.AllReduceOp(total, self.layouts[op][0].mesh.axes[axis], total.type, "sum")
            reduce.location = NameLoc(StringAttr(kernel_name(op)), op.location)
            total = rewriter.insert(reduce).result
        if (dtype := kernel.outputs[0].dtype) is not spec_of(total).dtype:
            rounding = self.kernels.call_operator("cast", total, dtype=dtype)
            keep_mark(NARROWED, op, rounding)
            (total,) = rewriter.insert(rounding).outputs
        return total


@dataclass
class ReshardToCollectives(RewritePattern):
    kernels: Kernels
    layouts: Layouts
    owned: OwnedRows

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ReshardOp, rewriter: PatternRewriter) -> None:
        source, target = self.layouts[op]
        target = source if op in self.owned.skipped else target
        moved = Resharder(rewriter, self.kernels, op.source, source).move_to(target)
        rewriter.replace(op, [], [moved])


@dataclass
class TakeShards(RewritePattern):
    """What is written for one worker only needs the types of that worker's shards."""

    layouts: Layouts

    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: LocalCallOp | ccl.CollectiveOp, rewriter: PatternRewriter
    ) -> None:
        shards = [kind.local for kind in op.result_types if isinstance(kind, DistTensorType)]
        if isinstance(op, ccl.CollectiveOp):
            op.location = NameLoc(StringAttr(op.name), op.location)
            rewriter.replace_value_with_new_type(op.result, *shards)
        elif self.layouts[op] == tuple(kind.layout for kind in op.stated):
            rewriter.replace(op, CallTIROp(op.kernel_name, op.inputs, shards, op.updated))
        else:
            raise ShardingError(
                f"{op.kernel_name}: an operand needs a reshard; run propagate-sharding first"
            )


def _localize_arguments(function: func.FuncOp) -> None:
    """The whole tensors' types move to attributes, for whoever cuts inputs and joins results."""
    arguments = [p.attributes | {GLOBAL: p.value.type} for p in parameters(function)]
    returned = zip(return_op(function).operands, result_attributes(function), strict=True)
    update_signature(function, arguments, [a | {GLOBAL: value.type} for value, a in returned])
    for argument in function.body.block.args:
        if not isinstance(argument.type, DistTensorType):
            raise ShardingError("an argument has no placement; run propagate-sharding first")
        Rewriter.replace_value_with_new_type(argument, argument.type.local)


@dataclass(frozen=True)
class LowerGlobalViewToLocalView(ModulePass):
    """Shrinks each kernel to one worker's shard, and turns each reshard into `ccl` ops.

    Sizes and offsets that differ between workers are written in terms of `rank(axis, workers)`.
    """

    name = "lower-global-view-to-local-view"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        mesh, functions = mesh_of(op), graph_functions(op)
        if mesh == Mesh() or LOCAL_VIEW in op.attributes:
            return
        rewrite_graphs(op, ReduceThenSlice())
        ops = [inner for function in functions for inner in function.body.block.ops]
        layouts = {inner: tuple(map(layout_of, (*inner.operands, *inner.results))) for inner in ops}
        op.attributes |= {MESH: MeshAttr(mesh), LOCAL_VIEW: UnitAttr()}
        with editing_kernels(op) as kernels:
            originals: dict[Operation, Kernel] = {
                o: kernels.of(o) for o in ops if isinstance(o, TensorOp | CallTIROp)
            }
            owned = OwnedRows(originals, layouts)
            for function in functions:
                _localize_arguments(function)
            rewrite_graphs(
                op,
                ShrinkKernel(kernels, layouts, originals, owned),
                ReshardToCollectives(kernels, layouts, owned),
                TakeShards(layouts),
            )
        for function in functions:
            update_signature(function)
