"""The inputs of a language model's step, in the order in which `import_decoder` declares them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshloom.driver.fitting import PREFILL_CHUNK
from meshloom.llm.sampling import Sampling
from meshloom.runtime.arrays import Array
from meshloom.runtime.saved.compiled import Decoder

GREEDY = Sampling()
_USUAL_POSITION = 4096


class Row(NamedTuple):
    """Tokens that go into a slot of the cache, from the position `start` on.

    `length` is that of the whole sequence, if more of it is to follow. `pages` are the sequence's.
    Without them, it has the slot's share of the cache.
    """

    slot: int
    start: int
    tokens: Sequence[int]
    length: int = 0
    pages: Sequence[int] | None = None
    sampling: Sampling = GREEDY
    seed: int = 0

    def chunks(self, size: int) -> list["Row"]:
        length = max(self.length, self.start + len(self.tokens))
        return [
            self._replace(start=self.start + at, tokens=self.tokens[at : at + size], length=length)
            for at in range(0, len(self.tokens), size)
        ]


def step_inputs(
    decoder: Decoder, rows: Sequence[Row], source: Array | None = None, scored: int = 1
) -> dict[str, Array]:
    """The rows have equally many tokens, of which the last `scored` get logits. A step for a single
    slot has no dimension for rows.

    `source` is what an encoder-decoder answers, by default zeros.
    """
    tokens, starts = _integers([r.tokens for r in rows]), _integers([r.start for r in rows])
    positions = starts[:, None] + np.arange(tokens.shape[1])
    inputs = {"tokens": tokens, "positions": positions if decoder.is_batched else positions[0]}
    if decoder.is_batched:
        inputs["slots"] = _integers([row.slot for row in rows])
    if decoder.pages:
        inputs["pages"] = _page_table(decoder, rows)
    if decoder.growing:
        inputs["past"] = np.zeros(starts.item(), np.int64)
    if decoder.rescaled_after is not None:
        inputs["length"] = _integers([row.length for row in rows])
    if decoder.source is not None:
        blank = np.zeros(decoder.source, np.float32) if decoder.source else np.zeros(1, np.int64)
        inputs["source"] = (blank if source is None else source)[None][: int(starts.item() == 0)]
    if decoder.scoring:
        inputs["scored"] = np.zeros(scored, np.int64)
    return inputs | _sampler_inputs(decoder, rows) if decoder.sampling else inputs


def _integers(values: object) -> Array:
    return np.array(values, np.int64)


def _page_table(decoder: Decoder, rows: Sequence[Row]) -> Array:
    """Attention stops at a row's position, so what the table has beyond that is never used."""
    width = whole = decoder.pages_for(decoder.context)
    if decoder.least_pages:
        ends = (len(r.pages or ()) or decoder.pages_for(r.start + len(r.tokens)) for r in rows)
        # Each width has a plan of its own, so there are few.
        width = min(max(1 << (max(ends) - 1).bit_length(), decoder.least_pages), whole)
    table = np.zeros((len(rows), width), np.int64)
    for entries, row in zip(table, rows, strict=True):
        if row.pages is None:
            entries[:] = (row.slot * whole + np.arange(width)) % decoder.pages
        else:
            entries[: len(row.pages)] = row.pages
    return table


def _sampler_inputs(decoder: Decoder, rows: Sequence[Row]) -> dict[str, Array]:
    """What no row asks for is left empty, and so costs nothing."""

    def by_row(values: Sequence[float], dtype: type, is_own: bool) -> Array:
        return np.array(values, dtype)[:, None] if is_own else np.array(values[0], dtype)

    asked, is_own = [row.sampling for row in rows], decoder.samples_by_row
    temperature = by_row([each.temperature for each in asked], np.float64, is_own)
    seed = by_row([row.seed for row in rows], np.int64, decoder.is_batched)
    if not decoder.truncating:
        return {"temperature": temperature, "seed": seed}
    top_k = by_row([each.top_k or decoder.vocabulary + 1 for each in asked], np.int64, is_own)
    top_p = by_row([each.top_p or math.inf for each in asked], np.float64, is_own)
    return {
        "temperature": temperature,
        "seed": seed[None][: any(each.temperature for each in asked)],
        "top_k": top_k[None][: any(each.top_k for each in asked)],
        "top_p": top_p[None][: any(each.top_p for each in asked)],
    }


def ending_at(decoder: Decoder, end: int, count: int, slots: int = 1) -> list[Array]:
    """Inputs for so many tokens in each of the first slots, which then hold `end` tokens."""
    count, slots = min(count, decoder.chunk or count), 1 if decoder.growing else slots
    rows = [Row(slot, end - count, [0] * count, sampling=Sampling(1.0)) for slot in range(slots)]
    return list(step_inputs(decoder, rows).values())


def usual_steps(decoder: Decoder) -> list[list[Array]]:
    """Decoding all slots, a short prefill and a long one."""
    end = min(decoder.context, _USUAL_POSITION)
    counts = dict.fromkeys(min(count, decoder.chunk or end) for count in (1, 32, PREFILL_CHUNK))
    return [ending_at(decoder, end, n, decoder.slots if n == 1 else 1) for n in counts]
