"""A halo exchange as the sends that it comes to for one set of sizes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Collective, Executable
from meshloom.core.sizes import Size, substitute


class HaloSend(NamedTuple):
    """Some rows of the sender's source, and where in the receiver's target they go."""

    sender: int
    receiver: int
    given: slice
    taken: slice


def halo_sends(
    executable: Executable, step: Collective, group: Sequence[int], value: Callable[[Size], int]
) -> list[HaloSend]:
    """In the one order that every worker keeps, so that none can deadlock. Every other sender goes
    first, so a chain of neighbours takes two rounds however long it is.
    """

    def rows(tensor: int, first: Size) -> Iterator[range]:
        for ranks in map(executable.mesh.rank_values, group):
            start = value(substitute(first, ranks))
            yield range(
                start, start + value(substitute(executable.tensors[tensor].shape[0], ranks))
            )

    given, sends = list(rows(step.source, step.first_rows[0])), []
    for receiver, wanted in enumerate(rows(step.target, step.first_rows[1])):
        found: list[tuple[int, int]] = []
        for sender, held in enumerate(given):
            both = range(max(held.start, wanted.start), min(held.stop, wanted.stop))
            if both and sender != receiver:
                ends = (slice(both.start - r.start, both.stop - r.start) for r in (held, wanted))
                sends.append(HaloSend(group[sender], group[receiver], *ends))
                found.append((both.start, both.stop))
        edges = [wanted.start, *(edge for run in sorted(found) for edge in run), wanted.stop]
        if edges[::2] != edges[1::2]:
            raise ExecutionError(
                f"halo_exchange: worker {group[receiver]} takes the rows from {wanted.start} up to "
                f"{wanted.stop}, and exactly one other worker must give each of them"
            )

    def turn(send: HaloSend) -> tuple[int, int]:
        sender, receiver = group.index(send.sender), group.index(send.receiver)
        return receiver - sender, sender // (receiver - sender) % 2

    return sorted(sends, key=turn)
