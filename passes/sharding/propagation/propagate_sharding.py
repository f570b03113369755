"""From a few annotations to a placement for every tensor."""

from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, NameLoc, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import Rewriter

from meshloom.core.layout import Layout, place
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Partial, R
from meshloom.dialects.dist import (
    LOCAL_VIEW,
    TRAINING,
    AnnotateOp,
    DistTensorType,
    ReshardOp,
    layout_of,
    mesh_of,
)
from meshloom.dialects.local_call import LocalCallOp
from meshloom.dialects.relax.function import graph_functions, update_signature
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import KernelCallOp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import editing_kernels, kernel_name, rewrite_graphs
from meshloom.passes.sharding.propagation.f32_partials import RoundAfterwards, needs_other_type
from meshloom.passes.sharding.propagation.graph import ShardingGraph
from meshloom.passes.sharding.propagation.inference import Inferred, infer
from meshloom.passes.sharding.propagation.inline_masks import InlineMask, inline_masks
from meshloom.passes.sharding.propagation.join_attention import join_attentions
from meshloom.passes.sharding.propagation.rematerialize_constants import rematerialize_constants
from meshloom.passes.sharding.propagation.split_stencils import SplitStencil, blocked_stencils
from meshloom.passes.sharding.propagation.top_k import SelectLocallyFirst, divided_selections
from meshloom.passes.sharding.reshard_steps import sends
from meshloom.passes.simplify.flatten import flatten


def _infer(module: ModuleOp, function: func.FuncOp, mesh: Mesh) -> Inferred:
    """Some placements call for other ops, which are then placed in turn."""
    while True:
        with editing_kernels(module) as kernels:
            inferred = infer(ShardingGraph.of(function, mesh, kernels))
            taken = (pair for choice in inferred.choices for pair in choice.strategies.items())
            if mistyped := {
                node.op for node, strategy in taken if needs_other_type(node, strategy)
            }:
                rewrite_graphs(module, RoundAfterwards(kernels, mistyped))
            elif selections := divided_selections(inferred):
                rewrite_graphs(module, SelectLocallyFirst(kernels, selections))
            elif stencils := blocked_stencils(inferred):
                rewrite_graphs(module, SplitStencil(kernels, stencils))
            elif TRAINING not in module.attributes and (
                joined := join_attentions(inferred, kernels)
            ):
                rewrite_graphs(module, InlineMask(kernels, joined))
            elif not rematerialize_constants(inferred):
                return inferred


class DropAnnotation(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: AnnotateOp, rewriter: PatternRewriter) -> None:
        rewriter.replace(op, [], [op.source])


def _hub(held: Layout, needs: Set[Layout]) -> Layout:
    """The layout from which a value's readers take theirs, so that it is sent only once."""
    if len(moved := [need for need in needs if sends(held, need)]) < 2:
        return held
    columns = list(zip(*(need.placement for need in moved), strict=True))
    entries = tuple(column[0] if len(set(column)) == 1 else R for column in columns)
    hub = place(held.shape, held.mesh, entries)
    reduces = any(
        isinstance(a, Partial) and a != b for a, b in zip(held.placement, entries, strict=True)
    )
    return (
        hub if (hub in moved or reduces) and not any(sends(hub, need) for need in moved) else held
    )


class PlaceOp(RewritePattern):
    """Gives an op's results their types, and reshards each operand that is not as it needs."""

    def __init__(self, inferred: Iterable[Inferred]) -> None:
        self.layouts: dict[SSAValue, Layout] = {}
        self._needs: dict[Operation, dict[int, tuple[Layout, Layout]]] = {}
        self._reshards: dict[tuple[SSAValue, Layout], SSAValue] = {}
        for each in inferred:
            self.layouts |= each.layouts
            self._note_needs(each)

    def _note_needs(self, inferred: Inferred) -> None:
        """For each operand by its position: the layout that it comes from, and that it needs."""
        wanted: dict[SSAValue, set[Layout]] = defaultdict(set)
        for node, needs in inferred.needs.items():
            for value, need in zip(node.operands, needs, strict=True):
                wanted[value].add(need)
        hubs = {value: _hub(self.layouts[value], needs) for value, needs in wanted.items()}
        for node, needs in inferred.needs.items():
            found = dict(enumerate(needs))
            if isinstance(node.op, func.ReturnOp):
                found = {n: needs[0] for n, v in enumerate(node.op.operands) if v in node.operands}
            for position, need in found.items():
                value = node.op.operands[position]
                source = hubs[value] if sends(self.layouts[value], need) else self.layouts[value]
                self._needs.setdefault(node.op, {})[position] = source, need

    def _moved(
        self, value: SSAValue, layout: Layout, op: Operation, rewriter: PatternRewriter
    ) -> SSAValue:
        if layout_of(value) == layout:
            return value
        if (value, layout) not in self._reshards:
            reshard = ReshardOp(value, DistTensorType((layout, spec_of(value).dtype)))
            cause = kernel_name(op) if isinstance(op, TensorOp | KernelCallOp) else op.name
            reshard.location = NameLoc(StringAttr(cause), op.location)
            self._reshards[value, layout] = rewriter.insert(reshard).result
        return self._reshards[value, layout]

    def typed(self, value: SSAValue) -> DistTensorType:
        return DistTensorType((self.layouts[value], spec_of(value).dtype))

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        for position, (source, need) in self._needs.get(op, {}).items():
            value = self._moved(op.operands[position], source, op, rewriter)
            op.operands[position] = self._moved(value, need, op, rewriter)
        if isinstance(op, AnnotateOp):
            rewriter.replace(op, [], [op.source])
            return
        if isinstance(op, LocalCallOp):
            # Inference has not seen it, if every value already had its type.
            for position, kind in enumerate(op.placements):
                op.operands[position] = self._moved(op.inputs[position], kind.layout, op, rewriter)
        for result in (result for result in op.results if result in self.layouts):
            rewriter.replace_value_with_new_type(result, self.typed(result))


def _is_placed(function: func.FuncOp) -> bool:
    """Whether every value already has its placement."""
    block = function.body.block
    if any(isinstance(op, AnnotateOp) for op in block.ops):
        return False
    values = (*block.args, *(result for op in block.ops for result in op.results))
    return all(isinstance(value.type, DistTensorType) for value in values)


@dataclass(frozen=True)
class PropagateSharding(ModulePass):
    """Gives every tensor a `!dist.tensor` type, and puts a `dist.reshard` where placements differ.

    Annotations are binding. Results are replicated unless they are annotated or `dist.auto`. An op
    that cannot run on its operands as they are gets them through the cheapest reshard.
    """

    name = "propagate-sharding"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        mesh = mesh_of(op)
        if mesh == Mesh() or LOCAL_VIEW in op.attributes:
            rewrite_graphs(op, DropAnnotation())
            return
        flatten(op)
        inline_masks(op)
        functions = [function for function in graph_functions(op) if not _is_placed(function)]
        placing = PlaceOp([_infer(op, function, mesh) for function in functions])
        for argument in (value for function in functions for value in function.body.block.args):
            Rewriter.replace_value_with_new_type(argument, placing.typed(argument))
        rewrite_graphs(op, placing)
        for function in functions:
            update_signature(function)
