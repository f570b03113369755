"""The stage of each op: where the user named it, and otherwise where the weights come out even."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from statistics import median

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from meshloom.core.bounds import typical
from meshloom.core.errors import ShardingError
from meshloom.core.placement import Partial
from meshloom.dialects.dist import DistTensorType, ReshardOp
from meshloom.dialects.recipes import held_share
from meshloom.dialects.relax.function import is_overwritten, parameters
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.text.diagnostics import at
from meshloom.passes.stages.balance import Item, balance
from meshloom.passes.stages.naming import lineage, names_in, path_of, stages_by_name
from meshloom.passes.stages.rematerialization import Rematerialized, is_light

_SEND = 0.02
"""A send of a usual size, or a cut inside a layer, costs as much as two stages 10% off even."""

_NEVER = 1e9


def _held_bytes(weight: SSAValue) -> int:
    return round(typical(spec_of(weight).nbytes) * held_share(weight))


def _send_bytes(value: SSAValue) -> int:
    """A partial result counts a little more, so that it is reduced in the stage that made it."""
    if not isinstance(value.type, DistTensorType):
        return typical(spec_of(value).nbytes)
    is_partial = any(isinstance(entry, Partial) for entry in value.type.layout.placement)
    return typical(value.type.local.spec.nbytes) + is_partial


def _shared_layers(path: str, other: str) -> int:
    """In how many numbered modules both lie."""
    common = set(lineage(path)).intersection(lineage(other))
    return sum(name.rpartition(".")[2].isdigit() for name in common)


class Assignment:
    """`stage` has each op that is not rematerialised, and each state and result of such an op.

    `named` has the stage that the user gave a module path or a weight.
    """

    def __init__(
        self, function: func.FuncOp, kernels: Kernels, stages: Mapping[str, int], count: int
    ) -> None:
        self.rematerialized = Rematerialized.of(function, kernels)
        self.named = stages_by_name(stages, names_in(function))
        self._kernels, self._count = kernels, count
        self._ops = [
            op for op in list(function.body.block.ops)[:-1] if op not in self.rematerialized.ops
        ]
        given = parameters(function)
        self._names: dict[SSAValue, str] = {p.value: p.name for p in given}
        states: set[SSAValue] = {p.value for p in given if p.role == "state"}
        self._stored = {
            op: self.rematerialized.weights_of(op)
            + [value for value in op.operands if value in states]
            for op in self._ops
        }
        self._sources = {
            op: [
                o for v in op.operands if isinstance(o := v.owner, Operation) and o in self._stored
            ]
            for op in self._ops
        }
        self._users: dict[Operation, list[Operation]] = {op: [] for op in self._ops}
        for op in self._ops:
            for source in self._sources[op]:
                self._users[source].append(op)
        self._pins = self._find_pins()
        self._states = states
        self.stage: dict[Operation | SSAValue, int] = {}
        self._assign()

    def _name(self, op: Operation) -> str:
        return path_of(op) or next((self._names[value] for value in self._stored[op]), op.name)

    def _find_pins(self) -> dict[Operation, int]:
        """An op follows its module. A weight's name counts for its first user, unless that name
        says nothing of this op, as a tied head's does of the embedding.
        """
        named, pins, seen = self.named, {}, set[SSAValue]()
        uses = Counter(value for stored in self._stored.values() for value in stored)
        divided = {m for name in named for m in lineage(name) if named.get(m) != named[name]}
        for op, stored in self._stored.items():
            path = path_of(op)
            # What joins the parts of a module that spans stages goes wherever they need it.
            if path in named and (stored or path not in divided):
                pins[op] = named[path]
            for value in stored:
                name = self._names[value]
                is_own = not path or path in lineage(name) or (op not in pins and uses[value] == 1)
                if is_own and name in named and value not in seen:
                    pins[op] = named[name]
            seen.update(stored)
        return pins

    def _latest_stages(self) -> dict[Operation, int]:
        """Also frees what an earlier stage shares: equal ops of two modules are merged under the
        path of one, and a cast has that of its first user.
        """
        latest: dict[Operation, int] = {}
        needed_until: dict[Operation, int] = {}
        for op in reversed(self._ops):
            users, last = self._users[op], self._count - 1
            latest[op] = min((latest[user] for user in users), default=last)
            needed_until[op] = max((needed_until[user] for user in users), default=last)
            if (pin := self._pins.get(op)) is None:
                continue
            if latest[op] < pin <= needed_until[op] and not self._stored[op]:
                del self._pins[op]
            else:
                latest[op], needed_until[op] = min(latest[op], pin), pin
        return latest

    def _sequences(self) -> list[tuple[Operation, ...]]:
        """Orders in which named stages never decrease: an op that is free of a named one either
        stays after it, or goes before.
        """
        latest, current, keys = self._latest_stages(), 0, {}
        after: dict[Operation, tuple[int, Operation]] = {}
        for op in self._ops:
            bounds = (after[source] for source in self._sources[op])
            earliest, cause = after[op] = max(bounds, key=lambda b: b[0], default=(0, op))
            if (pin := self._pins.get(op)) is not None:
                if pin < earliest:
                    raise at(
                        op,
                        ShardingError(
                            f'stages: "{self._name(op)}" is in stage {pin}, but needs a result of '
                            f'"{self._name(cause)}" in stage {earliest}; values flow only to later '
                            "stages"
                        ),
                    )
                after[op], current = (pin, op), max(current, pin)
            keys[op] = max(after[op][0], min(current, latest[op]))
        orders = (
            sorted(self._ops, key=keys.__getitem__),
            sorted(self._ops, key=lambda op: after[op][0]),
        )
        return list(dict.fromkeys(map(tuple, orders)))

    def _crossing_costs(self, sequence: Sequence[Operation]) -> list[float]:
        spans: dict[SSAValue, tuple[int, int]] = {}
        for position, op in enumerate(sequence):
            for value in (*op.operands, *op.results):
                if value.owner in self._stored or value in self._states:
                    spans[value] = spans.get(value, (position,))[0], position
        usual = median(map(_send_bytes, spans)) if spans else 0
        # Whole numbers cancel exactly, so that equal cuts cost the same.
        sends, nbytes, states = ([0] * (len(sequence) + 1) for _ in range(3))
        for value, (first, last) in spans.items():
            amounts = 1, _send_bytes(value), int(is_overwritten(value))
            for changes, amount in zip((sends, nbytes, states), amounts, strict=True):
                changes[first + 1] += amount
                changes[last + 1] -= amount
        crossing = zip(*map(accumulate, (sends, nbytes, states)), strict=True)
        return [
            _SEND * (n + size / max(usual, 1)) / 2 + _NEVER * held for n, size, held in crossing
        ]

    def _cut_costs(self, sequence: Sequence[Operation]) -> list[float]:
        costs = self._crossing_costs(sequence)
        holders = [(n, op) for n, op in enumerate(sequence) if self._stored[op]]
        for (first, before), (last, op) in pairwise(holders):
            layers = _shared_layers(self._name(before), self._name(op))
            is_bias = (
                is_light(op, self._kernels)
                and not is_light(before, self._kernels)
                and path_of(op) == path_of(before)
                and all(len(spec_of(value).shape) <= 1 for value in self._stored[op])
            )
            for position in range(first + 1, last + 1):
                costs[position] += _SEND * layers + is_bias * 2 * self._count**2
        return costs

    def _assign(self) -> None:
        loads: dict[Operation, Mapping[Hashable, int]] = {
            op: {weight: _held_bytes(weight) for weight in self.rematerialized.weights_of(op)}
            for op in self._ops
        }
        if not (has_weights := any(loads.values())):
            loads = {op: {} if isinstance(op, ReshardOp) else {op: 1} for op in self._ops}
        plans = []
        for sequence in self._sequences():
            items = [Item(loads[op], self._pins.get(op)) for op in sequence]
            plans.append((*balance(items, self._cut_costs(sequence), self._count), sequence))
        _, stages, sequence = min(plans, key=lambda plan: plan[0])
        self.stage.update(zip(sequence, stages, strict=True))
        self._finish_early(has_weights)
        for op in self._ops:
            for value in (*op.results, *self._states.intersection(op.operands)):
                self.stage[value] = min(self.stage.get(value, self._count), self.stage[op])
        self._check_states()

    def _finish_early(self, has_weights: bool) -> None:
        """Work that only leads to results stays with its operands, wherever it was written."""
        endings: set[Operation] = set()
        for op in reversed(self._ops):
            is_bound = op in self._pins or self._stored[op] or any(map(is_overwritten, op.operands))
            is_spread = not (has_weights or isinstance(op, ReshardOp))
            if not (is_bound or is_spread) and endings.issuperset(self._users[op]):
                endings.add(op)
        for op in filter(endings.__contains__, self._ops):
            stages = (self.stage[source] for source in self._sources[op])
            self.stage[op] = max(stages, default=self.stage[op])

    def _check_states(self) -> None:
        for op in self._ops:
            for value in filter(is_overwritten, op.operands):
                if self.stage[value] != self.stage[op]:
                    error = ShardingError(
                        f'stages: "{self._name(op)}" is in stage {self.stage[op]}, but its state '
                        f"is in stage {self.stage[value]}; one stage must make all the updates of "
                        "a state, and all the reads before them"
                    )
                    raise at(op, error)
