"""From links between the stages' functions to sends and receives, a microbatch at a time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from meshloom.core.mesh import STAGE_AXIS
from meshloom.dialects.ccl import CollectiveOp, RecvOp, SendOp
from meshloom.dialects.dist import expect_local_view
from meshloom.dialects.relax.function import parameters, result_attributes, return_op
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels, kernel_name
from meshloom.dialects.stages import (
    LINK,
    MICROBATCHES,
    links_given,
    links_taken,
    number,
    stage_functions,
)
from meshloom.dialects.syntax import Spec
from meshloom.passes.stages.microbatches import Microbatches, plan_microbatches
from meshloom.passes.stages.rows import for_rows
from meshloom.passes.stages.stage_function import StageFunction


class _Stage:
    """Writes a stage's function again, in turns: 0 for what comes before the microbatches, then
    one for each of them, then one for what needs them all.
    """

    def __init__(self, function: func.FuncOp, plan: Microbatches, kernels: Kernels) -> None:
        self._function, self._plan, self._kernels = function, plan, kernels
        self._new = StageFunction()
        self._per_microbatch: dict[SSAValue, list[SSAValue]] = defaultdict(list)
        for p in parameters(function):
            if LINK not in p.attributes:
                self._new.take(p.value, p.attributes)

    def turns(self, subject: Operation | SSAValue) -> Sequence[int]:
        plan = self._plan
        if subject in plan.divided or subject in plan.dims:
            return range(1, len(plan.parts) + 1)
        return [len(plan.parts) + 1 if subject in plan.late else 0]

    def run(self, turn: int) -> None:
        for op in list(self._function.body.block.ops)[:-1]:
            if turn in self.turns(op):
                new = self._for_turn(op, [self._read(value, turn) for value in op.operands], turn)
                self._add(new, op.results, op)

    def send(self, value: SSAValue, turn: int, receiver: int) -> None:
        send = SendOp(self._read(value, turn), STAGE_AXIS, receiver)
        self._add(send, (), value.owner if isinstance(value.owner, Operation) else send)

    def receive(self, value: SSAValue, turn: int, sender: int) -> None:
        recv = RecvOp(self._type(value, turn), STAGE_AXIS, sender)
        self._add(recv, [value], recv)

    def finish(self) -> func.FuncOp:
        old = self._function
        for value, attributes in zip(return_op(old).operands, result_attributes(old), strict=True):
            if LINK not in attributes:
                self._new.values[value] = self._read(value, len(self._plan.parts) + 1)
                self._new.give(value, attributes)
        return self._new.finish(old.sym_name.data, old.attributes)

    def _add(self, op: Operation, old_results: Sequence[SSAValue], origin: Operation) -> None:
        op.location = origin.location
        self._new.block.add_op(op)
        for old, new in zip(old_results, op.results, strict=True):
            new.name_hint = old.name_hint
            if old in self._plan.dims:
                self._per_microbatch[old].append(new)
            else:
                self._new.values[self._plan.states.get(old, old)] = new

    def _read(self, value: SSAValue, turn: int) -> SSAValue:
        """Each version of a state is the newest: the turns keep the order that matters."""
        plan, values = self._plan, self._new.values
        if value in plan.dims and turn <= len(plan.parts):
            return self._per_microbatch[value][turn - 1]
        if value in plan.dims and value not in values:
            join = self._kernels.call_operator(
                "concat", *self._per_microbatch[value], axis=plan.dims[value]
            )
            self._new.block.add_op(join)
            values[value] = join.results[0]
        return values[plan.states.get(value, value)]

    def _type(self, value: SSAValue, turn: int) -> Attribute:
        if (dim := self._plan.dims.get(value)) is None:
            return value.type
        shape, dtype = spec_of(value)
        length = self._plan.parts[turn - 1].span(shape[dim])[1]
        return TensorType(Spec(resized(shape, dim, length), dtype))

    def _for_turn(self, op: Operation, operands: list[SSAValue], turn: int) -> Operation:
        plan = self._plan
        if (division := plan.divided.get(op)) is not None:
            assert isinstance(op, TensorOp | CallTIROp)
            pairs = zip(division.kernel.inputs, op.operands, strict=True)
            whole = frozenset(buffer for buffer, value in pairs if value not in plan.dims)
            kernel = for_rows(division, plan.parts[turn - 1], whole)
            return self._kernels.call(kernel_name(op), kernel, operands)
        if isinstance(op, CollectiveOp):
            types = [self._type(op.result, turn)]
            return op.create(operands=operands, result_types=types, properties=dict(op.properties))
        return op.clone(dict(zip(op.operands, operands, strict=True)))


class _Crossing(NamedTuple):
    sender: int
    source: SSAValue
    receiver: int
    target: SSAValue


def _connect(functions: list[func.FuncOp], plan: Microbatches, kernels: Kernels) -> list[_Stage]:
    """Stage `s` takes turn `t` at time `s + t`, and receives for it just before. So no send waits
    for more than the receiver's previous turn, even one that skips stages.
    """
    stages = [_Stage(function, plan, kernels) for function in functions]
    given = {link: (n, v) for n, f in enumerate(functions) for link, v in links_given(f).items()}
    crossings = [
        _Crossing(*given[link], receiver, target)
        for receiver in reversed(range(len(functions)))
        for link, target in links_taken(functions[receiver]).items()
    ]
    for time in range(len(stages) + len(plan.parts) + 1):
        for sender, source, receiver, target in crossings:
            if (turn := time - receiver) in stages[receiver].turns(target):
                stages[sender].send(source, turn, receiver)
                stages[receiver].receive(target, turn, sender)
        for position, stage in enumerate(stages):
            if 0 <= time - position <= len(plan.parts) + 1:
                stage.run(time - position)
    return stages


@dataclass(frozen=True)
class ConnectStages(ModulePass):
    """Turns each `dist.link` into a `ccl.send` and a `ccl.recv` for each stage that takes it.

    With `dist.microbatches`, each op that provably computes the batch's rows independently runs
    once for each microbatch, which is sent on before the next is begun. The pass comes after fusion
    and the lifting of weights, which look for weights that have a single use.
    """

    name = "connect-stages"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not (functions := stage_functions(op)):
            return
        expect_local_view(op, self.name)
        with editing_kernels(op) as kernels:
            plan = plan_microbatches(functions, kernels, number(op.attributes, MICROBATCHES) or 1)
            if any(map(links_given, functions)):
                for function, stage in zip(
                    functions, _connect(functions, plan, kernels), strict=True
                ):
                    Rewriter.replace_op(function, stage.finish())
        op.attributes.pop(MICROBATCHES, None)
