"""Slots of the cache that the caller fills, choosing each token from the logits."""

from collections.abc import Mapping

from meshloom.core.errors import ExecutionError
from meshloom.llm.engine.kv_cache import CachedSequence
from meshloom.llm.engine.runner import Runner
from meshloom.runtime.arrays import Array


class Slots:
    """The engine runs its requests in the other slots, and never pre-empts these."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._cache, self._decoder = runner, runner.cache, runner.decoder
        self._held: dict[int, CachedSequence] = {}

    def length(self, slot: int) -> int:
        return len(self._held[slot].tokens) if slot in self._held else 0

    def reset(self, slot: int) -> None:
        if sequence := self._held.pop(slot, None):
            self._cache.close(sequence)

    def append(self, added: Mapping[int, list[int]], source: Array | None = None) -> Array:
        """The logits after these tokens: any number in one slot, or one in each of several.

        If that fails, the slots keep the tokens that they had.
        """
        for slot, tokens in added.items():
            self._check(slot, len(tokens), source)
        before = {slot: self.length(slot) for slot in added}
        with self._runner.turn():
            try:
                return self._logits([self._extended(*each, source) for each in added.items()])
            except BaseException:
                for slot in before.keys() & self._held.keys():
                    del self._held[slot].tokens[before[slot] :]
                    self._held[slot].length = before[slot]
                    if not before[slot]:
                        self.reset(slot)
                raise

    def _check(self, slot: int, count: int, source: Array | None) -> None:
        held, context = self.length(slot), self._decoder.context
        if not held and slot in self._cache.occupants:
            raise ExecutionError(f"slot {slot} is running a request of the engine")
        if not held and source is None and self._decoder.source is not None:
            raise ExecutionError("an encoder-decoder's first prefill needs its prompt as `source`")
        if held + count > context:
            raise ExecutionError(
                f"slot {slot} holds {held} tokens, and its context of {context} has no "
                f"room for {count} more; reset it, or compile for a larger context"
            )

    def _extended(self, slot: int, tokens: list[int], source: Array | None) -> CachedSequence:
        if slot not in self._held:
            self._held[slot] = CachedSequence([], 0, source)
            self._cache.open(self._held[slot], slot=slot)
        self._cache.extend(sequence := self._held[slot], tokens)
        sequence.length = len(sequence.tokens)
        if not self._cache.reserve(sequence, len(sequence.tokens)):
            raise ExecutionError("the cache is full; reset a slot, or compile for more")
        return sequence

    def _logits(self, sequences: list[CachedSequence]) -> Array:
        runner = self._runner
        for sequence in sequences:
            while sequence.missing > (1 if sequences[1:] else runner.chunk(sequence)):
                runner.fill(sequence, min(runner.chunk(sequence), sequence.missing - 1))
        return runner.logits(sequences)
