"""What communication costs, as bytes over one worker's link."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from xdsl.ir import SSAValue

from meshloom.core.bounds import typical
from meshloom.core.placement import Entry, Partial, R, Shard
from meshloom.core.sizes import Size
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
    """Of the buffers that cross whole. A halo is never more than a gather would send."""
    carried = strategy.carry.buffers if strategy.carry else ()
    return [_typical_bytes(buffer.spec) for buffer in (*dict(strategy.exchanges), *carried)]


class Transfer(NamedTuple):
    """A collective inside a kernel, and what a worker gets. A "carry" makes workers take turns."""

    kind: str
    nbytes: int


def transfers(strategy: Strategy, workers: int, value: Callable[[Size], int]) -> list[Transfer]:
    """`value` gives a size's usual value."""
    found = [Transfer("all_reduce", value(buffer.spec.nbytes)) for buffer, _ in strategy.exchanges]
    for halo in strategy.halos:
        sizes = halo.received_bytes(strategy.length, workers, value)
        if strategy.is_ring:
            sizes = [value(halo.length * halo.slice_bytes) // workers] * (workers - 1)
        found += [Transfer("halo_exchange", size) for size in sizes]
    if carry := strategy.carry:
        for size in (value(buffer.spec.nbytes) for buffer in carry.buffers):
            if carry.is_associative:
                found.append(Transfer("all_gather", size * (workers - 1)))
            else:
                found += [Transfer("carry", size)] * (workers - 1)
        found += [Transfer("broadcast", value(buffer.spec.nbytes)) for buffer in carry.kept]
    return found


@lru_cache(maxsize=1 << 12)
def exchange_cost(strategy: Strategy, workers: int) -> int:
    """Of the collectives inside the kernel. A ring is preferred to the gathers that it replaces,
    which send as much and hold far more.
    """
    if strategy.is_ring:
        sizes = (typical(halo.length * halo.slice_bytes) for halo in strategy.halos)
        return sum(reshard_cost(Shard(0), R, size, workers) - 1 for size in sizes)
    return sum(
        reshard_cost(Partial(), R, size, workers)
        if kind == "all_reduce"
        else COLLECTIVE_LATENCY_BYTES + size
        for kind, size in transfers(strategy, workers, typical)
    )
