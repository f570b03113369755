"""What communication costs, as bytes over one worker's link."""

from functools import lru_cache

from xdsl.ir import SSAValue

from meshloom.core.bounds import typical
from meshloom.core.placement import Entry, Partial, R, Shard
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.syntax import Spec
from meshloom.passes.sharding.strategy import Strategy

COLLECTIVE_LATENCY_BYTES = 1 << 16
"""The fixed cost of a collective, as the bytes that a link moves in that time."""


@lru_cache(maxsize=1 << 12)
def _typical_bytes(spec: Spec) -> int:
    return typical(spec.nbytes)


def nbytes(value: SSAValue) -> int:
    return _typical_bytes(spec_of(value))


def reshard_cost(source: Entry, target: Entry, size: int, workers: int) -> int:
    """For a tensor of `size` bytes."""
    if source in (target, R):
        return 0
    sent = size * (workers - 1) // workers
    if isinstance(source, Partial):
        return COLLECTIVE_LATENCY_BYTES + (sent if isinstance(target, Shard) else 2 * sent)
    return COLLECTIVE_LATENCY_BYTES + (sent // workers if isinstance(target, Shard) else sent)


def exchanged_bytes(strategy: Strategy) -> list[int]:
    return [_typical_bytes(buffer.spec) for buffer, _ in strategy.exchanges]


def exchange_cost(strategy: Strategy, workers: int) -> int:
    """Of the all-reduces inside the kernel."""
    return sum(reshard_cost(Partial(), R, size, workers) for size in exchanged_bytes(strategy))
