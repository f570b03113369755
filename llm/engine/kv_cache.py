"""Where each sequence lies in the KV cache. The tensors themselves are on the workers."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from itertools import takewhile

from meshloom.llm.engine.pages import PagePool
from meshloom.runtime.arrays import Array
from meshloom.runtime.saved.compiled import Decoder

_IDLE_SHARE = 8
"""Where untouched memory is free, idle prefixes get one context, or one part in so many."""


@dataclass(eq=False)
class CachedSequence:
    """Tokens, of which the cache holds the first `filled`. The rest can be computed at any time.

    `length` is the one for which rotary frequencies are scaled, and `source` what an encoder takes.
    `digests` are the keys of its first pages, and `moves` counts the changes of its place.
    """

    tokens: list[int]
    length: int
    source: Array | None = None
    slot: int = -1
    filled: int = 0
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    moves: int = 0

    @property
    def missing(self) -> int:
        return len(self.tokens) - self.filled


class KVCache:
    """An open sequence has a slot, for its rings and recurrent states, and pages for other keys.

    In a step without pages the slot holds those too, and a free slot keeps its last tokens for a
    sequence that starts alike.
    """

    def __init__(self, decoder: Decoder, is_resident: bool) -> None:
        """`is_resident` says that even untouched pages take memory, as on a GPU."""
        self._decoder = decoder
        share = max(decoder.pages_for(decoder.context), decoder.pages // _IDLE_SHARE)
        self.pool = PagePool(decoder.pages, decoder.pages if is_resident else share)
        self.occupants: dict[int, CachedSequence] = {}
        self._left: dict[int, tuple[int, list[int]]] = {}

    @property
    def has_free_slot(self) -> bool:
        return len(self.occupants) < self._decoder.slots

    def open(self, sequence: CachedSequence, reusable: int = 0, slot: int | None = None) -> None:
        """Gives it a free slot, and up to `reusable` tokens that the cache already holds."""
        free = (each for each in range(self._decoder.slots) if each not in self.occupants)
        if slot is None:
            slot = max(free, key=partial(self._left_for, sequence)) if self._left else next(free)
        sequence.slot, sequence.filled = slot, min(self._left_for(sequence, slot), reusable)
        self._left.pop(slot, None)
        self.occupants[slot] = sequence
        self.reuse(sequence, reusable)

    def close(self, sequence: CachedSequence) -> None:
        if self._decoder.shares_prefixes and not self._decoder.pages:
            self._left[sequence.slot] = self._scaling(sequence), sequence.tokens[: sequence.filled]
        self.rewind(sequence)
        del self.occupants[sequence.slot]

    def rewind(self, sequence: CachedSequence) -> None:
        """Gives up what the cache holds of it."""
        # The last page is evicted first, since it is of no use without those before it.
        while sequence.pages:
            self.pool.release(sequence.pages.pop())
        sequence.filled, sequence.digests = 0, []
        sequence.moves += 1

    def clear(self) -> None:
        """For when the tensors have changed. Open sequences are computed again."""
        for sequence in self.occupants.values():
            self.rewind(sequence)
        self.pool.clear()
        self._left.clear()

    def extend(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        before, limit = len(sequence.tokens), self._decoder.rescaled_after or 0
        sequence.tokens += tokens
        if self._decoder.restarts and before <= limit < len(sequence.tokens):
            self.rewind(sequence)
            sequence.length = len(sequence.tokens)

    def room(self, sequence: CachedSequence) -> int:
        """The tokens for which it has a place."""
        decoder = self._decoder
        return len(sequence.pages) * decoder.page_size if decoder.pages else decoder.context

    def reserve(self, sequence: CachedSequence, count: int) -> bool:
        """Makes room for its first `count` tokens, if there are pages for all of them."""
        if count > self.room(sequence):
            lacking = self._decoder.pages_for(count) - len(sequence.pages)
            if lacking > self.pool.available and not self._reclaim(lacking):
                return False
            sequence.pages += [self.pool.take() for _ in range(lacking)]
        return True

    def advance(self, sequence: CachedSequence, count: int) -> None:
        """A step has written so many more of its tokens."""
        size, before = self._decoder.page_size, sequence.filled
        sequence.filled += count
        if sequence.pages and self._decoder.shares_prefixes:
            for number in range(before // size, sequence.filled // size):
                self.pool.publish(self._digest(sequence, number), sequence.pages[number])

    def reuse(self, sequence: CachedSequence, reusable: int) -> None:
        """Takes the published pages that continue it, within its first `reusable` tokens."""
        if not (self._decoder.pages and self._decoder.shares_prefixes):
            return
        size = self._decoder.page_size
        for number in range(sequence.filled // size, reusable // size):
            if (page := self.pool.share(self._digest(sequence, number))) is None:
                return
            for own in sequence.pages[number : number + 1]:
                self.pool.release(own)
            sequence.pages[number : number + 1] = [page]
            sequence.filled = (number + 1) * size
            sequence.moves += 1

    def _reclaim(self, lacking: int) -> bool:
        """Takes back the pages for tokens that are yet to come, if that makes enough available."""
        surplus = {
            each: max(len(each.pages) - self._decoder.pages_for(len(each.tokens)), 0)
            for each in self.occupants.values()
        }
        if lacking > self.pool.available + sum(surplus.values()):
            return False
        for sequence, count in surplus.items():
            sequence.moves += count
            for _ in range(count):
                self.pool.release(sequence.pages.pop())
        return True

    def _scaling(self, sequence: CachedSequence) -> int:
        """Sequences that differ in this have different keys for the same tokens."""
        limit = self._decoder.rescaled_after
        if limit is None or sequence.length <= limit:
            return 0
        return 1 if self._decoder.restarts else sequence.length

    def _digest(self, sequence: CachedSequence, number: int) -> bytes:
        size, digests = self._decoder.page_size, sequence.digests
        for start in range(len(digests) * size, (number + 1) * size, size):
            before = digests[-1] if digests else self._scaling(sequence).to_bytes(32)
            tokens = array("q", sequence.tokens[start : start + size])
            digests.append(sha256(before + tokens.tobytes()).digest())
        return digests[number]

    def _left_for(self, sequence: CachedSequence, slot: int) -> int:
        """How many of its first tokens a free slot holds."""
        scaling, tokens = self._left.get(slot, (0, []))
        pairs = zip(tokens, sequence.tokens, strict=False)
        common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return common if scaling == self._scaling(sequence) else 0
