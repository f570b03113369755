"""Looking ahead: what it will cost the ops further on to find a value divided.

One backward sweep gives each value an outlook for each dimension. It only settles choices that
the operands leave open, and it depends on the consumers alone, whatever their order.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from xdsl.ir import SSAValue

from meshloom.core.placement import Entry, R, Shard
from meshloom.dialects.relax.types import spec_of
from meshloom.passes.sharding.link_bytes import exchange_cost, nbytes, reshard_cost
from meshloom.passes.sharding.propagation.graph import Graph, Node
from meshloom.passes.sharding.strategy import Way


class Prospect(NamedTuple):
    """`regret` is the cost of communication beyond what a whole value would need. The dimension
    is `stranded` if some op must give it up before a reduction or an annotation is reached.
    """

    regret: int = 0
    stranded: bool = False


class _Tensor(NamedTuple):
    """`fixed` is its entry, if an annotation decides that."""

    size: int
    fixed: Entry
    prospects: tuple[Prospect, ...]


_Prospects: TypeAlias = tuple[Prospect, ...]


def _after(entry: Entry, size: int, prospects: _Prospects, workers: int) -> Prospect:
    """The best that can be done with a value that is made with this entry."""
    ends: list[tuple[Entry, int]] = [(R, 0)]
    ends += [(Shard(dim), each.regret) for dim, each in enumerate(prospects)]
    regret = min(reshard_cost(entry, end, size, workers) + rest for end, rest in ends)
    return Prospect(regret, isinstance(entry, Shard) and prospects[entry.dim].stranded)


@lru_cache(maxsize=1 << 12)
def _needs(
    ways: tuple[Way, ...], operands: Sequence[_Tensor], results: Sequence[_Tensor], workers: int
) -> list[_Prospects]:
    """What one op adds to the prospects of each operand."""
    costs, stranded = {}, {}
    for way in (way for way in ways if not way.passes_partials):
        pairs = zip(way.results, results, strict=True)
        later = [_after(entry, result.size, result.prospects, workers) for entry, result in pairs]
        costs[way] = exchange_cost(way, workers) + sum(each.regret for each in later)
        for entry, operand in zip(way.operands, operands, strict=True):
            costs[way] += reshard_cost(operand.fixed, entry, operand.size, workers)
        stranded[way] = not way.is_free or any(each.stranded for each in later)

    def prospect(position: int, held: Shard) -> Prospect:
        size, fixed, _ = operands[position]
        rest = {
            w: costs[w] - reshard_cost(fixed, w.operands[position], size, workers) for w in costs
        }
        moves = {way: reshard_cost(held, way.operands[position], size, workers) for way in costs}
        regret = min(rest[way] + moves[way] for way in costs) - min(rest.values())
        return Prospect(regret, all(moves[way] or stranded[way] for way in costs))

    return [
        tuple(prospect(position, Shard(dim)) for dim in range(len(operand.prospects)))
        for position, operand in enumerate(operands)
    ]


class Outlook:
    """Along one mesh axis."""

    def __init__(self, graph: Graph, axis: int) -> None:
        self._axis, self._workers = axis, graph.mesh.shape[axis]
        self._prospects: dict[SSAValue, _Prospects] = {}
        self._fixed: dict[SSAValue, Entry] = {}
        for node in graph.nodes:
            self._fix(node)
        for node in reversed(graph.nodes):
            for value, added in zip(node.operands, self._needs_of(node), strict=True):
                self._prospects[value] = tuple(
                    Prospect(old.regret + new.regret, old.stranded or new.stranded)
                    for old, new in zip(self._of(value), added, strict=True)
                )

    def _fix(self, node: Node) -> None:
        """An annotation's entry reaches its reader through casts and views."""
        if node.given is not None:
            self._fixed.update(zip(node.results, node.given_way(self._axis).results, strict=True))
        elif len(node.operands) == 1 and isinstance(
            held := self._fixed.get(node.operands[0]), Shard
        ):
            following = (way for way in node.ways if way.is_free and way.operands == (held,))
            if (way := next(following, None)) and not way.is_partial:
                self._fixed.update(zip(node.results, way.results, strict=True))

    def _of(self, value: SSAValue) -> _Prospects:
        return self._prospects.get(value) or (Prospect(),) * len(spec_of(value).shape)

    def _needs_of(self, node: Node) -> list[_Prospects]:
        blanks = [(Prospect(),) * len(spec_of(value).shape) for value in node.operands]
        if node.given is not None:
            wanted = node.given_way(self._axis).operands
            return [
                tuple(
                    Prospect(reshard_cost(Shard(dim), entry, nbytes(value), self._workers))
                    for dim in range(len(blank))
                )
                for value, entry, blank in zip(node.operands, wanted, blanks, strict=True)
            ]
        operands = tuple(
            _Tensor(nbytes(value), self._fixed.get(value, R), blank)
            for value, blank in zip(node.operands, blanks, strict=True)
        )
        results = tuple(_Tensor(nbytes(value), R, self._of(value)) for value in node.results)
        return _needs(node.ways, operands, results, self._workers)

    def after(self, value: SSAValue, entry: Entry) -> Prospect:
        return _after(entry, nbytes(value), self._of(value), self._workers)
