"""From a few annotations to a placement for every tensor."""

from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, NameLoc, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import Rewriter

from meshloom.core.errors import ShardingError
from meshloom.core.layout import place
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Placement
from meshloom.dialects.dist import LOCAL_VIEW, AnnotateOp, DistTensorType, ReshardOp, mesh_of
from meshloom.dialects.relax.function import graph_functions, update_signature
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels, kernel_name, rewrite_graphs
from meshloom.passes.sharding.axis_graph import Way
from meshloom.passes.sharding.choose_cuts import Cuts
from meshloom.passes.sharding.choose_ways import Choice, Chooser
from meshloom.passes.sharding.graph import Graph, Node
from meshloom.passes.sharding.wide_partials import RoundAfterwards, can_overflow


@dataclass(frozen=True)
class Plan:
    """The type of each value, and the types in which each op needs its operands, by position."""

    types: dict[SSAValue, DistTensorType] = field(default_factory=dict)
    needs: dict[Operation, dict[int, DistTensorType]] = field(default_factory=dict)
    overflowing: set[Operation] = field(default_factory=set)


def _infer_axes(graph: Graph) -> tuple[list[Choice], list[Cuts]]:
    choices: list[Choice] = []
    found: list[Cuts] = []
    banned: set[tuple[Node, Way]] = set()
    while len(found) < len(graph.mesh.axes):
        choice = Chooser(graph, choices, banned).choose()
        cuts = Cuts(graph, len(found), choice)
        if faults := cuts.faults():
            banned |= faults
        else:
            choices.append(choice)
            found.append(cuts)
            banned = set()
    return choices, found


def _infer(graph: Graph, plan: Plan) -> None:
    def placed(value: SSAValue, placement: Placement) -> DistTensorType:
        shape, dtype = spec_of(value)
        return DistTensorType((place(shape, graph.mesh, placement), dtype))

    choices, axes = _infer_axes(graph)
    plan.overflowing.update(n.op for c in choices for n, w in c.ways.items() if can_overflow(n, w))
    for value in graph.arguments:
        plan.types[value] = placed(value, tuple(cuts.of_argument(value) for cuts in axes))
    for node in graph.nodes:
        placements = zip(*(cuts.of_node(node) for cuts in axes), strict=True)
        types = list(map(placed, node.operands + node.results, placements))
        plan.types.update(zip(node.results, types[len(node.operands) :], strict=True))
        needs = plan.needs.setdefault(node.op, {})
        if isinstance(node.op, func.ReturnOp):
            needs |= {n: types[0] for n, v in enumerate(node.op.operands) if v is node.operands[0]}
        else:
            needs |= dict(enumerate(types[: len(node.operands)]))
        if any(plan.types[node.operands[n]] != types[n] for n in node.updated):
            raise ShardingError("state cannot be updated in place with the placement that it has")


def _plan(functions: list[func.FuncOp], mesh: Mesh, kernels: Kernels) -> Plan:
    plan = Plan()
    for function in functions:
        _infer(Graph.of(function, mesh, kernels), plan)
    return plan


class DropAnnotation(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: AnnotateOp, rewriter: PatternRewriter) -> None:
        rewriter.replace(op, [], [op.source])


@dataclass
class Place(RewritePattern):
    """Gives an op's results their types, and reshards each operand that is not as it needs."""

    plan: Plan
    reshards: dict[tuple[SSAValue, DistTensorType], SSAValue] = field(default_factory=dict)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        for position, wanted in self.plan.needs.get(op, {}).items():
            value = op.operands[position]
            if value.type != wanted and (value, wanted) not in self.reshards:
                reshard = ReshardOp(value, wanted)
                cause = kernel_name(op) if isinstance(op, TensorOp | CallTIROp) else op.name
                reshard.location = NameLoc(StringAttr(cause), op.location)
                self.reshards[value, wanted] = rewriter.insert(reshard).result
            op.operands[position] = self.reshards.get((value, wanted), value)
        if isinstance(op, AnnotateOp):
            rewriter.replace(op, [], [op.source])
        elif op in self.plan.needs:
            for result in op.results:
                rewriter.replace_value_with_new_type(result, self.plan.types[result])


def _is_placed(function: func.FuncOp) -> bool:
    """Whether every value already has its placement."""
    block = function.body.block
    if any(isinstance(op, AnnotateOp) for op in block.ops):
        return False
    values = (*block.args, *(result for op in block.ops for result in op.results))
    return all(isinstance(value.type, DistTensorType) for value in values)


@dataclass(frozen=True)
class PropagateSharding(ModulePass):
    """Gives every tensor a `!dist.tensor` type, and puts a `dist.reshard` where ends disagree.

    Annotations are binding. Results are replicated unless they are annotated. An op that cannot
    run on its operands as they are gets them through the cheapest reshard.
    """

    name = "propagate-sharding"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        mesh = mesh_of(op)
        if mesh == Mesh() or LOCAL_VIEW in op.attributes:
            rewrite_graphs(op, DropAnnotation())
            return
        functions = [function for function in graph_functions(op) if not _is_placed(function)]
        with editing_kernels(op) as kernels:
            while (plan := _plan(functions, mesh, kernels)).overflowing:
                rewrite_graphs(op, RoundAfterwards(kernels, plan.overflowing))
        for argument in (value for function in functions for value in function.body.block.args):
            Rewriter.replace_value_with_new_type(argument, plan.types[argument])
        rewrite_graphs(op, Place(plan))
        for function in functions:
            update_signature(function)
