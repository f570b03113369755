"""From one function to a function for each stage."""

from collections import defaultdict
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from meshloom.core.errors import ShardingError
from meshloom.core.mesh import Mesh
from meshloom.core.naming import Namer
from meshloom.dialects.ccl import RecvOp, SendOp
from meshloom.dialects.dist import LOCAL_VIEW, has_global_view, mesh_of
from meshloom.dialects.relax.function import (
    entry_function,
    parameters,
    result_attributes,
    return_op,
)
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.stages import (
    LINK,
    PORT,
    STAGE,
    STAGES,
    integer,
    named_stages,
    pipeline_mesh,
    stage_functions,
)
from meshloom.passes.simplify.flatten import flatten
from meshloom.passes.stages.assignment import Assignment
from meshloom.passes.stages.naming import check_keys, names_in, path_of
from meshloom.passes.stages.stage_function import StageFunction


class _Needs:
    """The stages in which each op `runs` and each value is `needed`, and each result's stage."""

    def __init__(self, function: func.FuncOp, assignment: Assignment, count: int) -> None:
        self.runs: dict[Operation, set[int]] = {}
        self.needed: dict[SSAValue, set[int]] = defaultdict(set)
        self._ops, self._assignment = list(function.body.block.ops)[:-1], assignment
        self._spread()
        self.results = [self._home(value, count - 1) for value in return_op(function).operands]
        self._spread()
        for p in parameters(function):
            if not self.needed[p.value]:
                self.needed[p.value].add(assignment.named.get(p.name, 0))

    def _spread(self) -> None:
        for op in reversed(self._ops):
            stage = self._assignment.stage.get(op)
            users = (s for value in op.results for s in self.needed[value])
            self.runs[op] = set(users) if stage is None else {stage}
            for value in op.operands:
                self.needed[value] |= self.runs[op]

    def _home(self, value: SSAValue, last: int) -> int:
        """A result that any stage could make comes from one that has it, or else from the last."""
        path = path_of(value.owner) if isinstance(value.owner, Operation) else ""
        otherwise = max(self.needed[value], default=self._assignment.named.get(path, last))
        self.needed[value].add(stage := self._assignment.stage.get(value, otherwise))
        return stage


def _assignment(module: ModuleOp, count: int) -> Assignment:
    return Assignment(entry_function(module), Kernels(module), named_stages(module), count)


def argument_stages(module: ModuleOp) -> dict[SSAValue, set[int]]:
    """The stages that will hold each argument of the entry function: 0 outside a pipeline."""
    function, whole = entry_function(module), pipeline_mesh(module)
    if whole is None:
        return {value: {0} for value in function.body.block.args}
    assignment = _assignment(module, whole.stage_count)
    needed, homes = _Needs(function, assignment, whole.stage_count).needed, assignment.stage
    return {v: {homes[v]} if v in homes else needed[v] for v in function.body.block.args}


def _split(function: func.FuncOp, assignment: Assignment, count: int) -> list[StageFunction]:
    needs, homes = _Needs(function, assignment, count), assignment.stage
    stages, given = [StageFunction() for _ in range(count)], parameters(function)
    inputs = [p.value for p in given if p.role == "input"]
    for p in given:
        port = {PORT: integer(inputs.index(p.value))} if p.role == "input" else {}
        for stage in [homes[p.value]] if p.value in homes else needs.needed[p.value]:
            stages[stage].take(p.value, p.attributes | port)
    links = [v for v in homes if isinstance(v, SSAValue) and needs.needed[v] - {homes[v]}]
    for link, value in enumerate(links):
        for stage in needs.needed[value] - {homes[value]}:
            stages[stage].take(value, {LINK: integer(link)})
    for op in list(function.body.block.ops)[:-1]:
        for stage in needs.runs[op]:
            stages[stage].copy(op)
    returned = return_op(function).operands, result_attributes(function), needs.results
    for position, (value, attributes, stage) in enumerate(zip(*returned, strict=True)):
        stages[stage].give(value, attributes | {PORT: integer(position)})
    for link, value in enumerate(links):
        stages[homes[value]].give(value, {LINK: integer(link)})
    return stages


@dataclass(frozen=True)
class SplitStages(ModulePass):
    """Replaces the entry of a module that has a `dist.pipeline` with a function for each stage.

    Ops go where `dist.stages` names them, and otherwise where the weights come out even. Each
    function takes only the weights and state that it uses, and makes cheap values for itself. Any
    other value that crosses is a `dist.link`: a result of one function, an argument of others.
    Without `strict`, a key may match nothing, as when earlier passes have removed its module's ops.
    """

    name = "split-stages"
    strict: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if (whole := pipeline_mesh(op)) is None or stage_functions(op):
            return
        if not (mesh_of(op) == Mesh() or LOCAL_VIEW in op.attributes or has_global_view(op)):
            raise ShardingError(f"{self.name} needs placements; run propagate-sharding first")
        flatten(op)
        function = entry_function(op)
        if any(isinstance(inner, SendOp | RecvOp) for inner in function.body.block.ops):
            raise ShardingError("a function with its own sends cannot be split; write each stage")
        if self.strict:
            check_keys(named_stages(op), names_in(function))
        stages = _split(function, _assignment(op, whole.stage_count), whole.stage_count)
        name = Namer(top.sym_name.data for top in op.ops if hasattr(top, "sym_name"))
        functions = [
            stage.finish(name(f"stage{n}"), function.attributes | {STAGE: integer(n)})
            for n, stage in enumerate(stages)
        ]
        Rewriter.replace_op(function, functions)
        op.attributes.pop(STAGES, None)
