"""Gradient accumulation, as data parallelism in time.

The function is sharded by batch over a mesh of its own, and each all-reduce becomes a running sum.
So the results are those of the whole batch whatever the loss is. If the workers would all do the
same and wait for nothing, their one program is repeated. Otherwise their programs are written out
one after another.
"""

from collections.abc import Iterator
from typing import TypeAlias

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.errors import ShardingError
from meshloom.core.mesh import Mesh
from meshloom.core.placement import R, Shard
from meshloom.dialects.ccl import (
    AllGatherOp,
    AllReduceOp,
    AllToAllOp,
    CollectiveOp,
    ReduceScatterOp,
)
from meshloom.dialects.dist import GLOBAL, LOCAL_VIEW, MESH, AnnotateOp, MeshAttr, Sharding
from meshloom.dialects.relax.function import (
    CHECK,
    parameters,
    result_attributes,
    return_op,
    unannotated,
)
from meshloom.dialects.relax.marks import BACKWARD, PARTIAL_SUMS, keep_mark
from meshloom.dialects.relax.operator import TensorOp, is_named
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import (
    Kernels,
    describe_location,
    editing_kernels,
    kernel_name,
    rewrite_graphs,
)
from meshloom.frontends.graph import Value
from meshloom.lowering.legalize_ops import LegalizeOps
from meshloom.passes.sharding.local_view.lower_to_local_view import LowerGlobalViewToLocalView
from meshloom.passes.sharding.propagation.propagate_sharding import PropagateSharding
from meshloom.training.editing import Ending
from meshloom.training.placements import pin_uses
from meshloom.training.repeating import can_repeat, repeat

_COMBINERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}

_WRITTEN_OUT = CallTIROp | AllReduceOp | AllGatherOp | ReduceScatterOp | AllToAllOp

_Task: TypeAlias = tuple[Operation, int]
"""An op, and the microbatch that it runs for."""


def in_microbatches(module: ModuleOp, count: int) -> None:
    """Divides the first dimension of the first input, and of each other input that has the same."""
    graph, mesh = Ending(module, "microbatches"), Mesh(microbatch=count)
    given = parameters(graph.function)
    batch = next(
        filter(None, (spec_of(p.value).shape[:1] for p in given if p.role == "input")), None
    )
    with editing_kernels(module) as kernels:
        counts = _counts(graph, kernels)
    for parameter in given:
        uses, whole = list(parameter.value.uses), AnnotateOp(parameter.value, Sharding(mesh, (R,)))
        Rewriter.insert_op(whole, InsertPoint.at_start(graph.function.body.block))
        for use in uses:
            use.operation.operands[use.index] = whole.result
        if parameter.role == "input" and spec_of(parameter.value).shape[:1] == batch:
            pin_uses(whole.result, Sharding(mesh, (Shard(0),)))
        for op in counts:
            op.operands = [
                whole.result if unannotated(x) is parameter.value else x for x in op.operands
            ]
    module.attributes[MESH] = MeshAttr(mesh)
    for step in PropagateSharding(), LegalizeOps(), LowerGlobalViewToLocalView():
        step.apply(Context(), module)
    del module.attributes[MESH], module.attributes[LOCAL_VIEW]
    with editing_kernels(module) as kernels:
        # A gradient joins its sum as soon as it is computed.
        for op in list((block := graph.function.body.block).ops):
            if isinstance(op, CollectiveOp) and isinstance(source := op.source.owner, Operation):
                Rewriter.insert_op(block.detach_op(op), InsertPoint.after(source))
        if can_repeat(graph.function, kernels, mesh):
            repeat(graph, kernels, mesh)
        else:
            _Unrolling(graph, kernels, mesh).run()
    rewrite_graphs(module)


def _counts(graph: Ending, kernels: Kernels) -> list[Operation]:
    """Copies the ops of each sum that follows from the batch with no matmul, such as the number of
    labels in a mean. It is taken from the whole batch, so that no microbatch waits for the others.
    """
    light: set[SSAValue] = {
        p.value
        for p in parameters(graph.function)
        if p.role == "input" or not spec_of(p.value).shape[1:]
    }
    copies: dict[SSAValue, SSAValue] = {}
    made: list[Operation] = []
    for op in list(graph.function.body.block.ops):
        if not isinstance(op, TensorOp | CallTIROp) or BACKWARD in op.attributes:
            continue
        is_light = not any(block.reduce and block.reads[1:] for block in kernels.of(op).blocks)
        if is_light and light.issuperset(op.operands):
            light.update(op.results)
            made.append(copy := op.clone(copies))
            copy.location = op.location
            Rewriter.insert_op(copy, InsertPoint.after(op))
            if is_named(op, "sum") and not spec_of(op.result).shape:
                op.result.replace_all_uses_with(copy.results[0])
                light.update(copy.results)
    for op in reversed(made):
        if not any(value.uses for value in op.results):
            Rewriter.erase_op(op)
    return [op for op in made if op.parent]


class _Unrolling:
    def __init__(self, graph: Ending, kernels: Kernels, mesh: Mesh) -> None:
        self._graph, self._kernels, self._mesh = graph, kernels, mesh
        self._parts, self._last = range(mesh.size), mesh.size - 1
        self._made: dict[_Task, list[SSAValue]] = {}
        self._finished: dict[_Task, SSAValue] = {}

    def run(self) -> None:
        returned = return_op(function := self._graph.function)
        *ops, _ = function.body.block.ops
        # What only the results need, such as the loss, waits for the last microbatch.
        early: set[object] = set()
        for op in reversed(ops):
            if not isinstance(op, _WRITTEN_OUT):
                raise ShardingError(
                    f"microbatches: an op ({describe_location(op)}) passes values from row to row "
                    "of the batch; train it without microbatches"
                )
            if op in early or isinstance(op, CollectiveOp):
                early.update((op, *(value.owner for value in op.operands)))
        for part in self._parts:
            for op in filter(early.__contains__, ops):
                self._make((op, part))
        results, checks = [], dict[SSAValue, dict[str, Attribute]]()
        for value, attributes in zip(returned.operands, result_attributes(function), strict=True):
            if CHECK in attributes:
                del attributes[GLOBAL]
                checks |= {self._result(value, part): attributes for part in self._parts}
            else:
                results.append(self._result(value, 0))
        self._graph.give(results, checks)
        for op in reversed(ops):
            Rewriter.erase_op(op)

    def _result(self, value: SSAValue, part: int) -> SSAValue:
        for task in self._giving(value, part):
            self._make(task)
        return self._read(value, part)

    def _giving(self, value: SSAValue, part: int) -> Iterator[_Task]:
        if isinstance(op := value.owner, Operation):
            yield op, self._last if isinstance(op, CollectiveOp) else part

    def _make(self, task: _Task) -> None:
        """First makes what it needs, which may be ops of later microbatches."""
        stack = [task]
        while stack:
            op, part = stack[-1]
            needs = [each for value in op.operands for each in self._giving(value, part)]
            needs += [(op, part - 1)] * (isinstance(op, CollectiveOp) and part > 0)
            if missing := [each for each in needs if each not in self._made]:
                stack += reversed(missing)
            elif stack.pop() not in self._made:
                self._made[op, part] = self._copy(op, part)

    def _copy(self, op: Operation, part: int) -> list[SSAValue]:
        """A collective's is what it has been given so far."""
        graph, operands = self._graph, [self._read(value, part) for value in op.operands]
        graph.location = op.location
        if isinstance(op, CollectiveOp):
            earlier = self._made.get((op, part - 1), [])
            if not (op.combiner and earlier):
                return [*earlier, *operands]
            new, old = (Value(graph, each) for each in (*operands, *earlier))
            return [new.apply(_COMBINERS[op.combiner], old).ssa]
        assert isinstance(op, CallTIROp)
        kernel = self._kernels.of(op).substituted(self._mesh.rank_values(part))
        graph.add(call := self._kernels.call(kernel_name(op), kernel, operands))
        keep_mark(PARTIAL_SUMS, op, call)
        return list(call.results)

    def _read(self, value: SSAValue, part: int) -> SSAValue:
        if not isinstance(op := value.owner, Operation):
            return value
        if not isinstance(op, CollectiveOp):
            return self._made[op, part][op.results.index(value)]
        if (task := (op, part if op.TAKES_STACK else 0)) not in self._finished:
            given = [Value(self._graph, each) for each in self._made[op, self._last]]
            if op.TAKES_STACK:
                given = [x.slice(0, part, 1).reshape(x.shape[1:]) for x in given]
            if op.GIVES_STACK:
                rows = (x.reshape((1, *x.shape)) for x in given)
                given = [self._graph.emit("concat", *rows, axis=0)]
            self._finished[task] = given[0].ssa
        return self._finished[task]
