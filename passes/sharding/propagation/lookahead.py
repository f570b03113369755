"""Looking ahead: what later ops will have to send if a value arrives sharded.

One backward sweep gives each value a lookahead cost for each dimension. It only settles choices
that the operands leave open, and it depends on the consumers alone, whatever their order.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from xdsl.ir import SSAValue

from meshloom.core.placement import Entry, R, Shard
from meshloom.dialects.relax.types import spec_of
from meshloom.passes.sharding.link_bytes import exchange_cost, nbytes, reshard_cost
from meshloom.passes.sharding.propagation.graph import Node, ShardingGraph
from meshloom.passes.sharding.strategy import Strategy


class FutureCost(NamedTuple):
    """`extra_cost` is the cost of communication beyond what a whole value would need. The dimension
    is `stranded` if some op must give it up before a reduction or an annotation is reached.
    """

    extra_cost: int = 0
    stranded: bool = False


class _Tensor(NamedTuple):
    """`fixed` is its entry, if an annotation decides that."""

    size: int
    fixed: Entry
    future_costs: tuple[FutureCost, ...]


_FutureCosts: TypeAlias = tuple[FutureCost, ...]


@lru_cache(maxsize=1 << 12)
def _after(entry: Entry, size: int, future_costs: _FutureCosts, workers: int) -> FutureCost:
    """The best that can be done with a value that is made with this entry."""
    ends: list[tuple[Entry, int]] = [(R, 0)]
    ends += [(Shard(dim), each.extra_cost) for dim, each in enumerate(future_costs)]
    extra_cost = min(reshard_cost(entry, end, size, workers) + rest for end, rest in ends)
    return FutureCost(extra_cost, isinstance(entry, Shard) and future_costs[entry.dim].stranded)


def _together(first: _FutureCosts, second: _FutureCosts) -> _FutureCosts:
    return tuple(
        FutureCost(a.extra_cost + b.extra_cost, a.stranded or b.stranded)
        for a, b in zip(first, second, strict=True)
    )


@lru_cache(maxsize=1 << 12)
def _needs(
    strategies: tuple[Strategy, ...],
    operands: Sequence[_Tensor],
    results: Sequence[_Tensor],
    workers: int,
) -> list[_FutureCosts]:
    """What one op adds to the future costs of each operand."""
    costs, stranded = {}, {}
    for strategy in (strategy for strategy in strategies if not strategy.passes_partials):
        pairs = zip(strategy.results, results, strict=True)
        later = [
            _after(entry, result.size, result.future_costs, workers) for entry, result in pairs
        ]
        costs[strategy] = exchange_cost(strategy, workers) + sum(each.extra_cost for each in later)
        for entry, operand in zip(strategy.operands, operands, strict=True):
            costs[strategy] += reshard_cost(operand.fixed, entry, operand.size, workers)
        stranded[strategy] = not strategy.is_free or any(each.stranded for each in later)

    def future_cost(position: int, held: Shard) -> FutureCost:
        size, fixed, _ = operands[position]
        rest = {
            w: costs[w] - reshard_cost(fixed, w.operands[position], size, workers) for w in costs
        }
        moves = {
            strategy: reshard_cost(held, strategy.operands[position], size, workers)
            for strategy in costs
        }
        extra_cost = min(rest[strategy] + moves[strategy] for strategy in costs) - min(
            rest.values()
        )
        return FutureCost(
            extra_cost, all(moves[strategy] or stranded[strategy] for strategy in costs)
        )

    return [
        tuple(future_cost(position, Shard(dim)) for dim in range(len(operand.future_costs)))
        for position, operand in enumerate(operands)
    ]


class Lookahead:
    """Along one mesh axis."""

    def __init__(self, graph: ShardingGraph, axis: int) -> None:
        self._axis, self._workers = axis, graph.mesh.shape[axis]
        self._future_costs: dict[SSAValue, _FutureCosts] = {}
        self._fixed: dict[SSAValue, Entry] = {}
        for node in graph.nodes:
            self._fix(node)
        for node in reversed(graph.nodes):
            for value, added in zip(node.operands, self._needs_of(node), strict=True):
                known = self._future_costs.get(value)
                self._future_costs[value] = added if known is None else _together(known, added)

    def _fix(self, node: Node) -> None:
        """An annotation's entry reaches its reader through casts and views."""
        if node.given is not None:
            self._fixed.update(
                zip(node.results, node.given_strategy(self._axis).results, strict=True)
            )
        elif len(node.operands) == 1 and isinstance(
            held := self._fixed.get(node.operands[0]), Shard
        ):
            following = (
                strategy
                for strategy in node.strategies
                if strategy.is_free and strategy.operands == (held,)
            )
            if (strategy := next(following, None)) and not strategy.is_partial:
                self._fixed.update(zip(node.results, strategy.results, strict=True))

    def _of(self, value: SSAValue) -> _FutureCosts:
        return self._future_costs.get(value) or (FutureCost(),) * len(spec_of(value).shape)

    def _needs_of(self, node: Node) -> list[_FutureCosts]:
        blanks = [(FutureCost(),) * len(spec_of(value).shape) for value in node.operands]
        if node.given is not None:
            wanted = node.given_strategy(self._axis).operands
            return [
                tuple(
                    FutureCost(reshard_cost(Shard(dim), entry, nbytes(value), self._workers))
                    for dim in range(len(blank))
                )
                for value, entry, blank in zip(node.operands, wanted, blanks, strict=True)
            ]
        operands = tuple(
            _Tensor(nbytes(value), self._fixed.get(value, R), blank)
            for value, blank in zip(node.operands, blanks, strict=True)
        )
        results = tuple(_Tensor(nbytes(value), R, self._of(value)) for value in node.results)
        return _needs(node.strategies, operands, results, self._workers)

    def about(self, value: SSAValue) -> tuple[int, _FutureCosts]:
        """All that `after` reads of it."""
        return nbytes(value), self._of(value)

    def after(self, value: SSAValue, entry: Entry) -> FutureCost:
        return _after(entry, *self.about(value), self._workers)
