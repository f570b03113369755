"""Multi-query attention (MQA): finding a single KV head, which every worker must hold whole.

A factor of size 1 cannot be sharded, so such a head first arrives sharded along its width.
"""

from typing import NamedTuple

from xdsl.ir import SSAValue

from meshloom.core.placement import Shard
from meshloom.dialects.relax.function import role_of
from meshloom.dialects.relax.types import spec_of
from meshloom.passes.sharding.propagation.choose_strategies import AxisChoice
from meshloom.passes.sharding.propagation.graph import ShardingGraph


class _Origin(NamedTuple):
    """Of a value that is sharded only because weights are.

    `ones` are the dimensions, counted from the end, that have had size 1 since its projection.
    """

    is_projected: bool
    ones: frozenset[int] = frozenset()


def _from_end(value: SSAValue, dim: int) -> int:
    return dim - len(spec_of(value).shape)


def mqa_heads(graph: ShardingGraph, choice: AxisChoice) -> set[SSAValue]:
    """The projections that conflict, in a batched matmul, with an operand that is sharded
    where they have one element, or copies of one.
    """
    found: set[SSAValue] = set()
    entries = choice.entries
    origins = {value: _Origin(False) for value in graph.arguments if role_of(value) == "weight"}
    held = {v: _from_end(v, e.dim) for v in graph.named if isinstance(e := entries[v], Shard)}
    for node in graph.nodes:
        divided = [value for value in node.operands if value in held and value not in choice.mqa]
        for value in () if node in choice.optional else node.results:
            if isinstance(entry := entries[value], Shard):
                held[value] = _from_end(value, entry.dim)
        pairs = zip(node.operands, choice.strategies[node].operands, strict=True)
        sources = {value: origins[value] for value in divided if value in origins}
        if any(value in divided and entries[value] != wanted for value, wanted in pairs):
            activations = (v for v in divided if v not in sources or sources[v].is_projected)
            heads = {held[v] for v in activations if held[v] < -2}
            for value, origin in sources.items() if node.reduces else ():
                if held[value] not in heads and heads & origin.ones:
                    found.add(value)
        elif divided and len(sources) == len(set(divided)):
            is_projected = node.reduces or any(each.is_projected for each in sources.values())
            for value in node.results:
                shape = spec_of(value).shape
                ones = frozenset(dim - len(shape) for dim, n in enumerate(shape) if n == 1)
                before = (each.ones for each in sources.values())
                origins[value] = _Origin(
                    is_projected, ones.union(*before) if is_projected else frozenset()
                )
    return found
