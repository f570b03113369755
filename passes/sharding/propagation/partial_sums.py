"""When a partial sum should pass through a linear op, so that it is reduced once, and later."""

from collections.abc import Collection

from xdsl.ir import SSAValue

from meshloom.core.dtypes import DType
from meshloom.core.placement import Partial
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.tir.terms import is_exact
from meshloom.passes.sharding.link_bytes import nbytes
from meshloom.passes.sharding.propagation.graph import Node, ShardingGraph
from meshloom.passes.sharding.strategy import Strategy


def _passed(node: Node, strategy: Strategy) -> list[SSAValue]:
    pairs = zip(node.operands, strategy.operands, strict=True)
    return [value for value, entry in pairs if isinstance(entry, Partial)]


def can_stay_partial(
    node: Node, strategy: Strategy, sums: Collection[SSAValue] | None = None
) -> bool:
    """Only if nothing else needs the sums, they get no bigger, and they cannot lose range.

    `sums` are the operands that are partial already. By default, all that the strategy takes as
    partial.
    """
    passed = {value for value in _passed(node, strategy) if sums is None or value in sums}
    before, after = ({spec_of(v).dtype for v in side} for side in (passed, node.results))
    return (
        all(use.operation is node.op for value in passed for use in value.uses)
        and sum(map(nbytes, node.results)) <= sum(map(nbytes, passed))
        and DType.F16 not in after
        and all(is_exact(old, new) for old in before for new in after)
    )


def joining_values(graph: ShardingGraph) -> set[SSAValue]:
    """The values that linear ops alone carry to an addition with what may be a partial sum.

    So a matmul's bias is added on one worker, if the result is then added to another matmul's.
    """
    carriers: dict[Node, list[list[SSAValue]]] = {}
    possible: set[SSAValue] = set()
    for node in graph.nodes:
        for strategy in node.strategies:
            sums = [
                v
                for v in _passed(node, strategy)
                if v in possible and can_stay_partial(node, strategy, [v])
            ]
            if sums:
                carriers.setdefault(node, []).append(sums)
            if sums or (strategy.is_partial and not strategy.passes_partials):
                possible.update(node.results)
    joining: set[SSAValue] = set()
    for node, groups in reversed(carriers.items()):
        for sums in groups:
            if len(set(sums)) > 1 or all(value in joining for value in node.results):
                joining.update(sums)
    return joining
