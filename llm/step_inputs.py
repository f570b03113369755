"""The inputs of a language model's step, in the order in which `import_decoder` declares them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshloom.driver.fitting import PREFILL_CHUNK
from meshloom.llm.sampling import Sampling
from meshloom.runtime.arrays import Array
from meshloom.runtime.saved.compiled import Decoder

GREEDY = Sampling()


class Row(NamedTuple):
    """Tokens that go into a slot of the cache, from the position `start` on.

    `length` is that of the whole sequence, if more of it is to follow.
    """

    slot: int
    start: int
    tokens: Sequence[int]
    seed: int = 0
    length: int = 0

    def chunks(self, size: int) -> list["Row"]:
        length = max(self.length, self.start + len(self.tokens))
        return [
            self._replace(start=self.start + at, tokens=self.tokens[at : at + size], length=length)
            for at in range(0, len(self.tokens), size)
        ]


def step_inputs(
    decoder: Decoder, rows: Sequence[Row], sampling: Sampling = GREEDY, source: Array | None = None
) -> dict[str, Array]:
    """The rows have equally many tokens. A step for a single slot has no dimension for them.

    `source` is what an encoder-decoder answers, by default zeros.
    """
    columns = zip(*rows, strict=True)
    slots, starts, tokens, seeds, lengths = (np.array(each, np.int64) for each in columns)
    positions = starts[:, None] + np.arange(tokens.shape[1])
    if decoder.slots == 1:
        inputs, seeds = {"tokens": tokens, "positions": positions[0]}, seeds.reshape(())
    else:
        inputs, seeds = {"tokens": tokens, "positions": positions, "slots": slots}, seeds[:, None]
    if decoder.growing:
        inputs["past"] = np.zeros(starts.item(), np.int64)
    if decoder.rescaled_after is not None:
        inputs["length"] = lengths
    if decoder.source is not None:
        blank = np.zeros(decoder.source, np.float32) if decoder.source else np.zeros(1, np.int64)
        inputs["source"] = (blank if source is None else source)[None][: int(starts.item() == 0)]
    if decoder.sampling:
        inputs |= {"temperature": np.array(sampling.temperature, np.float64), "seed": seeds}
    if decoder.truncating:
        inputs["seed"] = seeds[None][: int(sampling.temperature > 0)]
        inputs["top_k"] = np.array([sampling.top_k] if sampling.top_k else [], np.int64)
        inputs["top_p"] = np.array([sampling.top_p] if sampling.top_p else [], np.float64)
    return inputs


def at_the_end(decoder: Decoder, count: int, slots: int = 1) -> list[Array]:
    """Inputs for so many tokens in each of the first slots, which attend to a full cache."""
    count, slots = min(count, decoder.chunk or count), 1 if decoder.growing else slots
    rows = [Row(slot, decoder.context - count, [0] * count) for slot in range(slots)]
    return list(step_inputs(decoder, rows, Sampling(1.0)).values())


def usual_steps(decoder: Decoder) -> list[list[Array]]:
    """Decoding all slots, a short prefill and a long one."""
    most = decoder.chunk or decoder.context
    counts = dict.fromkeys(min(count, most) for count in (1, 32, PREFILL_CHUNK))
    return [at_the_end(decoder, n, decoder.slots if n == 1 else 1) for n in counts]
