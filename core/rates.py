"""The speeds that the cost model assumes."""

from typing import NamedTuple


class Rates(NamedTuple):
    """One worker's speeds, which only serve to compare plans, fusions and schedules.

    tensor_core_flops, other_flops: FLOP/s, in 16-bit matmuls and in all other arithmetic.
    memory, link: bytes a second, from its own memory and in one direction to a peer.
    latency: the seconds that the smallest collective takes.
    launch, step: the seconds of an empty launch, and of a loop's step that waits for memory.
    """

    tensor_core_flops: float
    other_flops: float
    memory: float
    link: float
    latency: float
    launch: float = 2e-6
    step: float = 5e-7
