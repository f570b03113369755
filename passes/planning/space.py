"""The plans that a function allows: a decision for each class of arguments and ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from meshloom.core.bounds import typical
from meshloom.core.layout import Layout, place
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Entry, Partial, Placement, R, Shard
from meshloom.dialects.dist import AUTO, mesh_of
from meshloom.dialects.recipes import held_share
from meshloom.dialects.relax.function import entry_function, parameters, return_op, unannotated
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.syntax import Spec
from meshloom.passes.planning.cost_model import CostModel, Demand
from meshloom.passes.planning.repeats import fold
from meshloom.passes.planning.residents import Residents
from meshloom.passes.sharding.propagation.graph import Node, ShardingGraph, without_cut
from meshloom.passes.sharding.propagation.partial_sums import can_stay_partial, joining_values
from meshloom.passes.sharding.strategy import Strategy
from meshloom.passes.stages.split_stages import argument_stages

Option: TypeAlias = tuple[Entry, ...]
"""Along one mesh axis, the entry of each operand and then of each result. Cuts are left open."""

Choice: TypeAlias = tuple[Option, ...]
"""An option for each mesh axis."""

Plan: TypeAlias = Sequence[Choice]
"""A choice for each site."""


@dataclass(frozen=True)
class Kind:
    """All that a plan needs to know of an argument or an op. It holds no name.

    options: for each mesh axis.
    is_given: whether the user placed it, so that it has one option.
    rigid: the operands that must arrive as they are needed, with no reshard.
    holds: "weight" or "state", if its result stays on the workers.
    automatic: whether the user left that weight to the planner.
    from_weights: whether its results come from such weights and constants alone.
    joins: whether it may make a whole operand partial, since another sum is added later.
    returned: the positions at which the function returns its results.
    held_share: the part of its tensor's bytes that a weight takes once it is packed.
    """

    specs: tuple[Spec, ...]
    options: tuple[tuple[Option, ...], ...]
    is_given: bool = False
    work: Demand | None = None
    rigid: tuple[int, ...] = ()
    holds: str | None = None
    automatic: bool = False
    from_weights: bool = False
    joins: bool = False
    returned: tuple[int, ...] = ()
    held_share: float = 1


class Member(NamedTuple):
    """An argument has no op, and is its own result."""

    op: Operation | None
    operands: tuple[SSAValue, ...]
    results: tuple[SSAValue, ...]


@dataclass(frozen=True, eq=False)
class OpGroup:
    """Arguments or ops of one kind and with like surroundings, which are all placed alike.

    `held` counts, for each stage of a pipeline, the members whose result stays on its workers.
    """

    kind: Kind
    members: list[Member] = field(default_factory=list)
    held: Counter[int] = field(default_factory=Counter)

    @cached_property
    def nbytes(self) -> int:
        """Of one member's last result."""
        return round(typical(self.kind.specs[-1].nbytes) * self.kind.held_share)

    @property
    def is_argument(self) -> bool:
        return self.members[0].op is None


class GroupPort(NamedTuple):
    """A site's number, and a position among its operands and results."""

    site: int
    position: int


class Flow(NamedTuple):
    source: GroupPort
    readers: tuple[GroupPort, ...]


@dataclass(frozen=True)
class Space:
    """`flows` counts the values that pass between sites.

    `batch_axes` are the mesh axes along which the user sharded an input or a result.
    """

    mesh: Mesh
    sites: list[OpGroup]
    flows: dict[Flow, int]
    batch_axes: frozenset[int]

    @staticmethod
    def of(module: ModuleOp, model: CostModel) -> Space:
        function, mesh, kernels = entry_function(module), mesh_of(module), Kernels(module)
        graph, residents = (
            ShardingGraph.of(function, mesh, kernels),
            Residents.of(function, kernels),
        )
        stages = residents.stages(argument_stages(module))
        members, kinds = zip(*_members(function, graph, kernels, residents, model), strict=True)
        made = {
            v: (n, at) for n, member in enumerate(members) for at, v in enumerate(member.results)
        }
        labels = {kind: repr(kind) for kind in set(kinds)}
        classes = fold([labels[k] for k in kinds], [[made[v] for v in m.operands] for m in members])
        sites: dict[int, OpGroup] = {}
        readers: dict[SSAValue, set[GroupPort]] = {}
        for number, member, kind in zip(classes, members, kinds, strict=True):
            site = sites.setdefault(number, OpGroup(kind))
            site.members.append(member)
            site.held.update(stage for value in member.results for stage in stages.get(value, ()))
            for position, value in enumerate(member.operands):
                readers.setdefault(value, set()).add(GroupPort(number, position))

        def flow(value: SSAValue) -> Flow:
            maker, result = made[value]
            source = GroupPort(classes[maker], len(members[maker].operands) + result)
            return Flow(source, tuple(sorted(readers[value])))

        flows = dict(sorted(Counter(map(flow, readers)).items()))
        return Space(mesh, [sites[n] for n in sorted(sites)], flows, _batch_axes(function, graph))

    @property
    def axes(self) -> list[int]:
        """The mesh axes that have several workers."""
        return [axis for axis, size in enumerate(self.mesh.shape) if size > 1]

    def gathering(self, plan: Plan) -> frozenset[int]:
        """The ops that could take a sharded operand as it is, but for which the plan sends it."""

        def gathers(source: GroupPort, reader: GroupPort) -> bool:
            given, wanted = (placement_at(plan[p.site], p.position) for p in (source, reader))
            triples = zip(given, wanted, self.sites[reader.site].kind.options, strict=True)
            return any(
                isinstance(ours, Shard) and ours in {o[reader.position] for o in options} - {theirs}
                for ours, theirs, options in triples
            )

        return frozenset(r.site for s, readers in self.flows for r in readers if gathers(s, r))

    def layout(self, port: GroupPort, choice: Choice) -> Layout:
        shape = self.sites[port.site].kind.specs[port.position].shape
        return place(shape, self.mesh, placement_at(choice, port.position))

    def layouts(self, site: int, choice: Choice) -> tuple[Layout, ...]:
        return tuple(self.layout(GroupPort(site, n), choice) for n in range(len(choice[0])))


def placement_at(choice: Choice, position: int) -> Placement:
    return tuple(option[position] for option in choice)


def _batch_axes(function: func.FuncOp, graph: ShardingGraph) -> frozenset[int]:
    returned = set(return_op(function).operands)
    placements = [graph.named.get(p.value, ()) for p in parameters(function) if p.role == "input"]
    placements += [n.given[-1] for n in graph.nodes if n.given and returned.intersection(n.results)]
    return frozenset(n for p in placements for n, entry in enumerate(p) if isinstance(entry, Shard))


def _members(
    function: func.FuncOp,
    graph: ShardingGraph,
    kernels: Kernels,
    residents: Residents,
    model: CostModel,
) -> Iterator[tuple[Member, Kind]]:
    arguments, returned = parameters(function), list(return_op(function).operands)
    weights = [p for p in arguments if p.role == "weight" and p.value not in graph.named]
    automatic: set[SSAValue] = {p.value for p in weights if AUTO in p.attributes}
    from_weights, varying = set(automatic), set(graph.arguments) - automatic
    for node in graph.nodes:
        for values in (from_weights, varying):
            values.update(() if values.isdisjoint(node.operands) else node.results)

    def described(
        member: Member, options: Sequence[Option], given: Sequence[Placement] | None
    ) -> Kind:
        values = member.operands + member.results
        if given is None:
            along = [tuple(options[: None if size > 1 else 1]) for size in graph.mesh.shape]
        else:
            along = [(tuple(map(without_cut, entries)),) for entries in zip(*given, strict=True)]
        last = member.results[-1] if member.results else None
        holds = "weight" if last in residents.weights else "state" if last in residents else None
        return Kind(
            tuple(map(spec_of, values)),
            tuple(along),
            is_given=given is not None,
            holds=holds,
            automatic=holds == "weight" and automatic.issuperset(residents.weights[values[-1]]),
            from_weights=last in from_weights and last not in varying,
            returned=tuple(n for n, value in enumerate(returned) if value in member.results),
            held_share=held_share(values[-1]) if holds else 1,
        )

    for value in graph.arguments:
        member, dims = Member(None, (), (value,)), enumerate(spec_of(value).shape)
        entries: list[Entry] = [R, *(Shard(dim) for dim, length in dims if length not in (0, 1))]
        given = [graph.named[value]] if value in graph.named else None
        yield member, described(member, [(entry,) for entry in entries], given)
    joining = joining_values(graph)
    for node in graph.nodes:
        member = Member(node.op, node.operands, node.results)
        joins, rigid = joining.issuperset(node.results), node.updated
        kind = described(member, _options(node, joins), node.given)
        if isinstance(node.op, TensorOp | CallTIROp):
            rigid = _loaded_as_placed(node, graph) if node.op in residents.loading else rigid
            kind = replace(
                kind, work=model.work(node.op, kernels, residents, graph.mesh), joins=joins
            )
        yield member, replace(kind, rigid=rigid)


def _loaded_as_placed(node: Node, graph: ShardingGraph) -> tuple[int, ...]:
    """A reshard keeps the loader from doing the op, but given placements may force one."""
    given = [graph.named.get(unannotated(value)) for value in node.operands]
    follows = len(given) == 1 and not any(isinstance(entry, Partial) for entry in given[0] or ())
    return tuple(n for n, placement in enumerate(given) if placement is None or follows)


def _options(node: Node, joins: bool) -> list[Option]:
    def is_usable(strategy: Strategy) -> bool:
        if joins and any(can_stay_partial(node, strategy, [value]) for value in node.operands):
            return True
        return not strategy.passes_partials or can_stay_partial(node, strategy)

    return list(
        dict.fromkeys(strategy.entries for strategy in node.strategies if is_usable(strategy))
    )
