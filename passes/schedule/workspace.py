"""Reusing a kernel's workspace, all of which the arena holds for as long as the kernel runs."""

from collections.abc import Collection, Sequence

from meshloom.dialects.tir.kernel import Block, buffers_used
from meshloom.dialects.tir.terms import Buffer, Load, Term


def sharing_workspace(nests: Sequence[Block], parameters: Collection[Buffer]) -> tuple[Block, ...]:
    """Each new buffer is one of its type that no later nest needs, as a sort's stages have."""
    used = [[b for b in buffers_used((nest,)) if b not in parameters] for nest in nests]
    last = {buffer: n for n, each in enumerate(used) for buffer in each}
    places, free = dict[Buffer, Buffer](), list[Buffer]()
    for n, each in enumerate(used):
        for buffer in (buffer for buffer in each if buffer not in places):
            places[buffer] = next((old for old in free if old.spec == buffer.spec), buffer)
            free = [old for old in free if old is not places[buffer]]
        free += (places[buffer] for buffer in each if last[buffer] == n)

    def moved(term: Term) -> Term:
        is_moved = isinstance(term, Load) and term.buffer in places
        return places[term.buffer][term.index] if isinstance(term, Load) and is_moved else term

    is_shared = len(set(places.values())) < len(places)
    return tuple(nest.map_terms(moved) if is_shared else nest for nest in nests)
