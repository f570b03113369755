"""Writing a plan as annotations, and seeing what propagation makes of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.layout import Layout, place
from meshloom.core.placement import Placement, R
from meshloom.core.sizes import evaluate, product
from meshloom.dialects.dist import AnnotateOp, Sharding, layout_of
from meshloom.dialects.recipes import held_share
from meshloom.dialects.relax.function import entry_function, return_op, unannotated
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.passes.planning.cost_model import Cost, CostModel
from meshloom.passes.planning.residents import Residents
from meshloom.passes.planning.space import Choice, Option, Plan, Space, placement_at
from meshloom.passes.sharding.propagation.graph import without_cut
from meshloom.passes.sharding.propagation.propagate_sharding import PropagateSharding
from meshloom.passes.stages.split_stages import argument_stages


def write_plan(
    module: ModuleOp,
    space: Space,
    plan: Plan,
    pinned: Set[int],
    copies: dict[SSAValue, SSAValue] | None = None,
) -> None:
    """Annotates the arguments, and the operands and results of the ops at the `pinned` sites.

    `copies` leads from the values of `space` to those of `module`, if that is a clone.
    """
    function = entry_function(module)
    block, returned = function.body.block, return_op(function)
    own: dict[SSAValue, Placement] = {}
    chosen: dict[SSAValue, tuple[Choice, int]] = {}

    def annotated(value: SSAValue, placement: Placement, where: InsertPoint) -> SSAValue:
        op = AnnotateOp(value, Sharding(space.mesh, placement))
        op.result.name_hint = value.name_hint
        # The report gives the location as the cause of a reshard.
        op.location = (where.insert_before or returned).location
        Rewriter.insert_op(op, where)
        own[op.result] = placement
        return op.result

    def bind(value: SSAValue, where: InsertPoint) -> None:
        uses = list(value.uses)
        result = annotated(value, placement_at(*chosen[value]), where)
        for use in uses:
            use.operation.operands[use.index] = result

    for number, (site, choice) in enumerate(zip(space.sites, plan, strict=True)):
        if number in pinned or (site.is_argument and not site.kind.is_given):
            for member in site.members:
                for at, value in enumerate(member.results, len(member.operands)):
                    chosen[copies[value] if copies else value] = choice, at
    ops = list(block.ops)
    for argument in filter(chosen.__contains__, block.args):
        bind(argument, InsertPoint.before(ops[0]))
    for op in (op for op in ops if op.results and op.results[0] in chosen):
        choice, _ = chosen[op.results[0]]
        for at, value in enumerate(op.operands):
            if own.get(value) != (wanted := placement_at(choice, at)):
                op.operands[at] = annotated(value, wanted, InsertPoint.before(op))
        for value in op.results:
            bind(value, InsertPoint.after(op))
    whole = (R,) * len(space.mesh.axes)
    for at, value in enumerate(returned.operands):
        # An annotation that is returned would place the result, which the user left whole.
        if own.get(value, whole) != whole:
            returned.operands[at] = annotated(value, whole, InsertPoint.before(returned))


def _evenly_cut(value: SSAValue) -> Layout:
    layout = layout_of(value)
    return place(layout.shape, layout.mesh, tuple(map(without_cut, layout.placement)))


@lru_cache(maxsize=1 << 12)
def _bytes_on_workers(value: SSAValue) -> list[int]:
    layout, itemsize = layout_of(value), spec_of(value).dtype.itemsize * held_share(value)
    size, mesh = product(layout.local_shape), layout.mesh
    return [round(itemsize * evaluate(size, mesh.rank_values(w))) for w in range(mesh.size)]


def _on_fullest_worker(stages: Mapping[SSAValue, Set[int]]) -> tuple[int, dict[SSAValue, int]]:
    """The bytes that it holds in all, and those of each value at its place within a stage."""
    amounts = {v: _bytes_on_workers(v) for v in stages}
    totals: Counter[tuple[int, int]] = Counter()
    for value, each in amounts.items():
        for stage in stages[value]:
            totals.update({(stage, worker): amount for worker, amount in enumerate(each)})
    stage, worker = max(sorted(totals), key=totals.__getitem__, default=(0, 0))
    return totals[stage, worker], {value: each[worker] for value, each in amounts.items()}


def _stray_axes(made: SSAValue, planned: Sequence[Layout]) -> Iterator[int]:
    """`made` is an argument, or a result of the op that is to be compared."""
    values = (*made.op.operands, *made.op.results) if isinstance(made, OpResult) else (made,)
    for layout, value in zip(planned, values, strict=True):
        pairs = zip(layout.placement, layout_of(value).placement, strict=True)
        yield from (
            axis for axis, (ours, theirs) in enumerate(pairs) if ours != without_cut(theirs)
        )


@dataclass(frozen=True)
class Trial:
    """A plan as propagation completes it.

    cost: by the cuts that were inferred. `even_cost` takes them as even, as the search does.
    strays: each site, mesh axis and planned option that propagation departs from.
    held: the bytes of weights and state on the fullest worker.
    shards: each weight's and state's part of that, by its site and choice.
    """

    plan: Plan
    pinned: frozenset[int]
    cost: Cost
    even_cost: Cost
    strays: set[tuple[int, int, Option]]
    held: int
    shards: dict[tuple[int, Choice], int]

    @staticmethod
    def of(
        module: ModuleOp, space: Space, model: CostModel, plan: Plan, pinned: frozenset[int]
    ) -> Trial:
        copies: dict[SSAValue, SSAValue] = {}
        clone = module.clone(copies)
        function = entry_function(clone)
        write_plan(clone, space, plan, pinned, copies)
        PropagateSharding().apply(Context(), clone)

        def placed(value: SSAValue) -> SSAValue | None:
            """Propagation gives each value a placed successor, unless it replaces the op."""
            copy = copies[unannotated(value)]
            if isinstance(copy, BlockArgument):
                return function.body.block.args[copy.index]
            assert isinstance(copy, OpResult)
            return copy.op.results[copy.index] if copy.op.parent else None

        kernels = Kernels(clone)
        stages = Residents.of(function, kernels).stages(argument_stages(clone))
        held, amounts = _on_fullest_worker(stages)
        strays, shards = set(), {}
        for number, (site, choice) in enumerate(zip(space.sites, plan, strict=True)):
            planned = space.layouts(number, choice)
            for result in (placed(member.results[0]) for member in site.members if member.results):
                if site.kind.holds and result in amounts:
                    shards[number, choice] = amounts[result]
                if result is not None and not site.kind.is_given:
                    strays |= {(number, n, choice[n]) for n in _stray_axes(result, planned)}
        cost = model.estimate(function, kernels)
        even_cost = model.estimate(function, kernels, _evenly_cut)
        return Trial(plan, pinned, cost, even_cost, strays, held, shards)
