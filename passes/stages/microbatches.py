"""Which ops of each stage run once for each microbatch, and which before or after them all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from meshloom.core.bounds import is_nonnegative
from meshloom.core.errors import ShardingError
from meshloom.core.sizes import Size, ceildiv
from meshloom.dialects.ccl import CollectiveOp, HaloExchangeOp, RecvOp, SendOp
from meshloom.dialects.locations import module_paths
from meshloom.dialects.relax.function import Parameter, is_overwritten, parameters, updated_by
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, kernel_name
from meshloom.dialects.stages import PORT, links_given, links_taken, number
from meshloom.passes.stages.rows import BatchDims, RowRange, divide


class _Seed(NamedTuple):
    """A dimension of some inputs, by their positions, that may be the batch."""

    batch: Size
    dims: dict[int | None, int]


@dataclass
class Microbatches:
    """An op is `divided`, with its kernel's division if it has a kernel, or `late`, with the op
    that mixes rows and so is the cause. Any other runs first.

    `dims` has the values that exist as one tensor for each of `parts`. State stays whole, and
    `states` has the argument behind each version of one that is updated.
    """

    parts: list[RowRange] = field(default_factory=list)
    divided: dict[Operation, BatchDims | None] = field(default_factory=dict)
    late: dict[Operation | SSAValue, Operation] = field(default_factory=dict)
    dims: dict[SSAValue, int] = field(default_factory=dict)
    states: dict[SSAValue, SSAValue] = field(default_factory=dict)


class _Analysis:
    """One attempt, for one choice of the batch."""

    def __init__(self, kernels: Kernels, seed: _Seed, count: int) -> None:
        self._kernels, self._seed = kernels, seed
        count = min(count, seed.batch) if isinstance(seed.batch, int) else count
        starts = [ceildiv(n * seed.batch, count) for n in range(count + 1)]
        parts = [RowRange(seed.batch, starts[n], starts[n + 1] - starts[n]) for n in range(count)]
        self.plan = Microbatches(parts)
        self._offered: dict[SSAValue, int] = {}
        self._links: dict[int, SSAValue] = {}
        # For a state that a divided op has touched: that op, and the dimension that it followed.
        self._touched: dict[SSAValue, tuple[Operation, int | None]] = {}

    def run(self, functions: Sequence[func.FuncOp]) -> str | None:
        """Fills in the plan, and says why it would keep no stage busy, if so."""
        plan = self.plan
        for stage, function in enumerate(functions):
            self._enter(function)
            for op in list(function.body.block.ops)[:-1]:
                self._place(op)
            self._links |= (given := links_given(function))
            for value in given.values():
                if (state := plan.states.get(value)) in self._touched:
                    plan.late.setdefault(value, self._touched[state][0])
            causes = [plan.late[value] for value in given.values() if value in plan.late]
            if causes and plan.dims.keys().isdisjoint(given.values()):
                return f"stage {stage} could send nothing until {_describe(causes[0])} had all rows"
        if plan.dims.keys().isdisjoint(self._links.values()):
            return "nothing that crosses between stages can be computed for some rows alone"
        return None

    def _enter(self, function: func.FuncOp) -> None:
        plan = self.plan
        for p in parameters(function):
            if (dim := self._seed.dims.get(number(p.attributes, PORT))) is not None:
                self._offered[p.value] = dim
            if is_overwritten(p.value):
                plan.states[p.value] = p.value
        for link, value in links_taken(function).items():
            if (source := self._links[link]) in plan.late:
                plan.late[value] = plan.late[source]
            elif source in plan.dims:
                plan.dims[value] = plan.dims[source]

    def _place(self, op: Operation) -> None:
        plan, operands = self.plan, list(enumerate(op.operands))
        states = {n: plan.states[value] for n, value in operands if value in plan.states}
        if isinstance(op, TensorOp | CallTIROp) and updated_by(op):
            kernel = self._kernels.of(op)
            for value, buffer in zip(op.results, kernel.outputs, strict=True):
                if buffer in kernel.inputs:
                    plan.states[value] = states[kernel.inputs.index(buffer)]
        needs: dict[int, int | None] = {n: plan.dims[v] for n, v in operands if v in plan.dims}
        needs |= {
            n: self._touched[state][1] for n, state in states.items() if state in self._touched
        }
        causes = [plan.late[v] for v in (*op.operands, *states.values()) if v in plan.late]
        known = {n: dim for n, dim in needs.items() if dim is not None}
        if not causes and known == needs and self._divide(op, known, states):
            return
        if causes or needs:
            cause = causes[0] if causes else op
            plan.late |= dict.fromkeys((op, *op.results, *states.values()), cause)
            return
        # What is made from whole inputs is whole too, and its rows are as free to follow.
        for dim in {self._offered[value] for value in op.operands if value in self._offered}:
            fitting = (v for v in op.results if spec_of(v).shape[dim:][:1] == (self._seed.batch,))
            self._offered |= {value: dim for value in fitting if value not in plan.states}

    def _divide(self, op: Operation, needs: dict[int, int], states: dict[int, SSAValue]) -> bool:
        plan = self.plan
        if isinstance(op, CollectiveOp):
            if not needs or states or needs[0] < (op.TAKES_STACK or isinstance(op, HaloExchangeOp)):
                return False
            plan.divided[op] = None
            plan.dims[op.result] = needs[0] - op.TAKES_STACK + op.GIVES_STACK
            return True
        if not isinstance(op, TensorOp | CallTIROp):
            return False
        kernel, batch = self._kernels.of(op), self._seed.batch
        choices = (tuple(given.items()) for given in self._choices(op, needs, states))
        division = next(filter(None, (divide(kernel, given, batch) for given in choices)), None)
        if division is None:
            return False
        plan.divided[op] = division
        for value, buffer in zip(op.results, kernel.outputs, strict=True):
            if value not in plan.states:
                plan.dims[value] = division.dims[buffer]
        for state in states.values():
            found = {division.dims.get(kernel.inputs[n]) for n in states if states[n] is state}
            self._touched[state] = op, found.pop() if len(found) == 1 else None
        return True

    def _choices(
        self, op: Operation, needs: dict[int, int], states: dict[int, SSAValue]
    ) -> Iterator[dict[int, int]]:
        """Inputs are whole on every stage, so an op may follow their rows and need not."""
        offers = {n: self._offered[v] for n, v in enumerate(op.operands) if v in self._offered}
        for taken in (offers, *({n: dim} for n, dim in offers.items()), {}):
            if not (given := needs | taken):
                continue
            if fresh := [n for n in states if n not in needs]:
                rank = min(len(spec_of(op.operands[n]).shape) for n in fresh)
                yield from (given | dict.fromkeys(fresh, dim) for dim in range(rank))
            yield given


def _describe(op: Operation) -> str:
    name = kernel_name(op) if isinstance(op, TensorOp | CallTIROp) else op.name
    return name + "".join(f' in "{path}"' for path in module_paths(op)[-1:])


def _inputs(functions: Sequence[func.FuncOp]) -> dict[int, Parameter]:
    ports = ((number(p.attributes, PORT), p) for f in functions for p in parameters(f))
    found = {port: p for port, p in ports if port is not None and spec_of(p.value).shape}
    return dict(sorted(found.items()))


def _seeds(inputs: dict[int, Parameter]) -> Iterator[tuple[str, _Seed]]:
    """Leading dimensions come first, and the last of several, which holds features, never."""
    shapes = {port: spec_of(p.value).shape for port, p in inputs.items()}
    for dim in range(max(map(len, shapes.values()), default=0)):
        lengths = {port: s[dim] for port, s in shapes.items() if dim < max(len(s) - 1, 1)}
        for port, batch in lengths.items():
            if not is_nonnegative(1 - batch):
                name = f'dimension {dim} of "{inputs[port].name}"'
                yield name, _Seed(batch, {p: dim for p in lengths if lengths[p] == batch})
                yield name, _Seed(batch, {port: dim})


def plan_microbatches(
    functions: Sequence[func.FuncOp], kernels: Kernels, count: int
) -> Microbatches:
    """Nothing is divided where stages take nothing from each other, or the batch is one row."""
    if count == 1:
        return Microbatches()
    if any(isinstance(op, SendOp | RecvOp) for f in functions for op in f.body.block.ops):
        raise ShardingError("microbatches: a stage with its own sends cannot be divided")
    if not any(map(links_given, functions)):
        return Microbatches()
    inputs, refusals = _inputs(functions), []
    for name, seed in _seeds(inputs):
        analysis = _Analysis(kernels, seed, count)
        if (reason := analysis.run(functions)) is None:
            return analysis.plan
        refusals.append(f"with {name} as the batch, {reason}")
    if all(is_nonnegative(1 - spec_of(p.value).shape[0]) for p in inputs.values()):
        return Microbatches()
    raise ShardingError(f"microbatches: {refusals[0]}; leave out microbatches")
