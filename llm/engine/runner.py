"""Running the compiled step on sequences of the cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from meshloom.driver.fitting import PREFILL_CHUNK
from meshloom.llm.engine.jobs import Job
from meshloom.llm.engine.kv_cache import CachedSequence, KVCache
from meshloom.llm.step_inputs import Row, step_inputs
from meshloom.runtime.arrays import Array
from meshloom.runtime.execute.loop import STEPS_AHEAD
from meshloom.runtime.saved.compiled import Decoder
from meshloom.runtime.session.session import ProgramSession

_TOKEN = "output.1"
_FEED = {"tokens": _TOKEN, "positions": "output.2"}
_SCORED_CHUNK = 64
"""Each of these tokens has a whole row of logits."""

_LOOP_STEPS = 64
"""A loop has one page table, so it takes the pages for so many steps at its start, if it can."""


class _Loop(NamedTuple):
    """Steps in which the workers feed these jobs their own tokens, while nothing else happens."""

    places: list[tuple[Job, int]]
    steps: Iterator[list[Array]]


class Runner:
    """Its methods are for use inside `turn`. A sequence must have room for what they write."""

    def __init__(self, session: ProgramSession, decoder: Decoder) -> None:
        self._session, self.decoder = session, decoder
        self.cache = KVCache(decoder, is_resident=session.gpu is not None)
        self._names = [port.name for port in session.executable.inputs]
        self._loop: _Loop | None = None
        self._turns, self._runs = session.turns, session.runs
        # A step that ran ahead is run again if its loop is given up. A state cannot take that.
        self._is_risky = decoder.has_states and STEPS_AHEAD[session.target] > 0

    @property
    def was_bypassed(self) -> bool:
        """Whether the workers have been used since the last turn."""
        return self._turns != self._session.turns

    @contextmanager
    def turn(self) -> Iterator[None]:
        """After an interrupted step, or one that somebody else ran, the cache is made again."""
        session = self._session
        if session.needs_reset:
            session.reset()
        if self.was_bypassed:
            if self._runs != session.runs or (self._loop and self._is_risky):
                self.cache.clear()
            self._loop = None
        yield
        self._turns, self._runs = session.turns, session.runs

    def agree_on(self, seed: int) -> int:
        self._loop = None
        return self._session.from_first(seed)

    def chunk(self, sequence: CachedSequence, is_scored: bool = False) -> int:
        """The most of its next tokens that one step can take."""
        decoder = self.decoder
        most = min(PREFILL_CHUNK, decoder.chunk or PREFILL_CHUNK)
        if is_scored:
            most = min(most, _SCORED_CHUNK if decoder.scoring else 1)
        if decoder.rescaled_after is None or decoder.restarts:
            return most
        # Past both of these, each token had the rotary frequencies for its own position.
        return max(min(most, max(sequence.length, decoder.rescaled_after) - sequence.filled), 1)

    def fill(self, sequence: CachedSequence, count: int) -> None:
        """Writes its next tokens, and fetches nothing."""
        inputs = self._inputs([_row(sequence, count)], sequence)
        next(self._session.repeat(inputs, 1, {}, []))
        self.cache.advance(sequence, count)

    def score(self, sequence: CachedSequence, count: int) -> Array:
        """Writes its next tokens, and gives the logits of each."""
        results = self._session.call(self._inputs([_row(sequence, count)], sequence, count))
        self.cache.advance(sequence, count)
        return np.asarray(results[-1][0]) if self.decoder.scoring else results[0]

    def logits(self, sequences: Sequence[CachedSequence]) -> Array:
        """Writes their missing tokens, which are equally many. Gives the logits of the last."""
        return self._call(sequences, [_row(each, each.missing) for each in sequences])[0]

    def decode(self, jobs: Sequence[Job], is_steady: bool) -> list[tuple[int, Array | None]]:
        """Writes each job's last token. Gives the next, with the logits if a job needs them.

        `is_steady` says that the next step is likely to be for the same jobs.
        """
        if self.decoder.growing or any(job.needs_logits for job in jobs):
            rows = [job.sampled(_row(job.sequence, 1)) for job in jobs]
            logits, tokens = self._call([job.sequence for job in jobs], rows)
            return list(zip(tokens[:, 0].tolist(), logits, strict=True))
        places, loop = [(job, job.sequence.moves) for job in jobs], self._loop
        results = next(loop.steps, None) if loop and loop.places == places else None
        if results is None:
            count = self._reserved_steps(jobs) if is_steady else 1
            rows = [job.sampled(_row(job.sequence, 1)) for job in jobs]
            inputs = self._inputs(rows, jobs[0].sequence)
            self._loop = _Loop(places, self._session.repeat(inputs, count, _FEED, [_TOKEN]))
            results = next(self._loop.steps)
        for job in jobs:
            self.cache.advance(job.sequence, 1)
        return [(token, None) for token in results[0][:, 0].tolist()]

    def _reserved_steps(self, jobs: Sequence[Job]) -> int:
        """How many a loop can run. With a single slot, it is given up only with its job."""
        if self._is_risky and self.decoder.slots > 1:
            return 1
        cache, counts = self.cache, []
        is_roomy = cache.pool.available >= 2 * len(jobs) * self.decoder.pages_for(_LOOP_STEPS)
        for job in jobs:
            filled = job.sequence.filled
            if is_roomy:
                cache.reserve(job.sequence, filled + min(job.steps_left, _LOOP_STEPS))
            counts.append(min(job.steps_left, cache.room(job.sequence) - filled))
        return min(counts)

    def _call(self, sequences: Sequence[CachedSequence], rows: Sequence[Row]) -> list[Array]:
        """The logits, and the tokens that the workers chose."""
        if self.decoder.growing and rows[1:]:
            each = (self._call([own], [row]) for own, row in zip(sequences, rows, strict=True))
            return list(map(np.concatenate, zip(*each, strict=True)))
        results = self._session.call(self._inputs(rows, sequences[0]))
        for sequence in sequences:
            self.cache.advance(sequence, len(rows[0].tokens))
        return results[:2]

    def _inputs(self, rows: Sequence[Row], first: CachedSequence, scored: int = 1) -> list[Array]:
        self._loop = None
        inputs = step_inputs(self.decoder, rows, first.source, scored)
        return [inputs[name] for name in self._names]


def _row(sequence: CachedSequence, count: int) -> Row:
    start = sequence.filled
    tokens = sequence.tokens[start : start + count]
    return Row(sequence.slot, start, tokens, sequence.length, sequence.pages)
