"""The scheduler: which requests run in each step, which wait, and which give up their pages."""

from __future__ import annotations

import secrets
from collections import OrderedDict
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from meshloom.core.errors import Error, ExecutionError
from meshloom.driver.fitting import PREFILL_CHUNK
from meshloom.llm.engine.jobs import Job
from meshloom.llm.engine.requests import Event, Request, Statistics
from meshloom.llm.engine.runner import Runner
from meshloom.llm.logit_rules import LogitRules
from meshloom.llm.prompts import as_texts, check_prompt
from meshloom.llm.sampling import SEEDS, Sampling
from meshloom.runtime.arrays import Array
from meshloom.runtime.saved.compiled import Decoder
from meshloom.runtime.session.session import ProgramSession

if TYPE_CHECKING:
    from meshloom.frontends.huggingface import Features

_HOST_CHUNK = 64
"""The tokens of a prompt that a CPU takes between two tokens of other requests."""


class Engine:
    """Runs requests in continuous batches. One thread at a time may use it.

    Requests start in the order of their arrival. When pages run out, the latest gives up its own,
    and is computed again later. So the oldest always goes on, and none fails for lack of room.
    """

    def __init__(
        self, session: ProgramSession, decoder: Decoder, features: Features | None = None
    ) -> None:
        self._session, self.runner = session, Runner(session, decoder)
        self._cache, self._decoder, self._features = self.runner.cache, decoder, features
        self.context, self.slots = decoder.context, decoder.slots
        self.vocabulary, self.stop_tokens = decoder.vocabulary, frozenset(decoder.stop_tokens)
        self.takes_source = decoder.source is not None
        self._shared_chunk = _HOST_CHUNK if session.gpu is None else PREFILL_CHUNK
        self._waiting, self._running = OrderedDict[Request, Job](), dict[Request, Job]()
        self._totals = Statistics()

    @property
    def stop_strings(self) -> list[str]:
        """Those of the model's generation config. The engine sees no text, so it applies none."""
        return as_texts(self._decoder.generation_config.get("stop_strings") or ())

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    @property
    def statistics(self) -> Statistics:
        """Any thread may ask."""
        pool, waiting, running = self._cache.pool, len(self._waiting), len(self._running)
        pages = {"pages": pool.count, "used_pages": pool.used, "cached_pages": pool.idle}
        return replace(self._totals, waiting=waiting, running=running, **pages)

    def add(self, request: Request) -> None:
        """Queues a request. If it is refused, nothing changes."""
        self.start(self.prepare(request))

    def prepare(self, request: Request) -> Job:
        """The first half of `add`: the checks."""
        source = self.source_of(request.prompt) if self.takes_source else None
        return Job(request, self._decoder, self._rules, source)

    def start(self, job: Job) -> None:
        if job.request in self._waiting or job.request in self._running:
            raise ExecutionError("the request has been added already")
        self._waiting[job.request] = job

    def source_of(self, prompt: Any) -> Array:
        """What an encoder-decoder's encoder takes."""
        if self._features is not None:
            return self._features.of(prompt)
        return np.array(check_prompt(prompt, self.context, self.vocabulary), np.int64)

    def cancel(self, request: Request) -> None:
        """Frees what it holds. It may have ended already."""
        self._waiting.pop(request, None)
        if job := self._running.pop(request, None):
            self._cache.close(job.sequence)

    def warm_up(self) -> None:
        """Runs short requests, alone and in a batch, so that the first real one waits for no kernel
        to compile. The engine must be idle. Its cache and statistics then start anew.
        """
        prompt = [0] * max(min(_HOST_CHUNK, self.context - 2), 1)
        greedy = Request(prompt, 2, ignore_eos=True)
        sampled = replace(greedy, prompt=prompt[:3], sampling=Sampling(1.0), seed=0)
        for batch in [greedy], [sampled, replace(sampled, logprobs=0)]:
            for request in batch:
                self.add(request)
            while not self.is_idle:
                self.step()
        self._cache.clear()
        self._totals = Statistics()

    def check_workers(self) -> None:
        """Raises if one has died."""
        self._session.synchronize()

    def step(self) -> list[Event]:
        """Feeds a chunk of the prompts, and gives each request that is past its prompt a token.

        The failure of one request is an event. What this raises concerns them all.
        """
        with self.runner.turn():
            self._make_room()
            events = [*self._admit(), *self._prefill(), *self._decode()]
        self._totals.steps += 1
        return events

    @cached_property
    def _rules(self) -> LogitRules:
        return LogitRules.of(self._decoder.generation_config, self.vocabulary)

    def _has_room(self, job: Job) -> bool:
        return self._cache.reserve(job.sequence, len(job.sequence.tokens))

    def _make_room(self) -> None:
        for job in list(self._running.values()):
            while job.request in self._running and not self._has_room(job):
                request, latest = self._running.popitem()
                self._cache.close(latest.sequence)
                latest.was_preempted = True
                self._waiting[request] = latest
                self._waiting.move_to_end(request, last=False)
                self._totals.preemptions += 1

    def _admit(self) -> list[Event]:
        while self._waiting and self._cache.has_free_slot:
            job = next(iter(self._waiting.values()))
            self._cache.open(job.sequence, job.reusable)
            if not self._has_room(job):
                self._cache.close(job.sequence)
                break
            self._running[job.request] = self._waiting.pop(job.request)
            self._totals.prompt_tokens += 0 if job.was_preempted else len(job.prompt)
            self._note_reuse(job, job.sequence.filled)
            if job.seed is None and job.request.sampling.temperature:
                job.seed = self.runner.agree_on(secrets.randbelow(SEEDS))
        if self._running or not self._waiting:
            return []
        # Only slots that the caller has filled can be in the way, and no step would free those.
        lack = "the cache is full" if self._cache.has_free_slot else "no slot is empty"
        error = ExecutionError(f"{lack}; reset a slot, or compile for more")
        return [self._failed(next(iter(self._waiting.values())), error)]

    def _note_reuse(self, job: Job, count: int) -> None:
        if not (job.was_preempted or job.made):
            job.cached_tokens += count
            self._totals.cached_tokens += count

    def _prefill(self) -> list[Event]:
        """The oldest prompt gets a chunk. A second one is for shorter prompts, the shortest first.

        A prompt's last token is left for the batch that decodes.
        """
        size = spare = PREFILL_CHUNK if len(self._running) == 1 else self._shared_chunk
        events, jobs = [], list(self._running.values())
        oldest = next((job for job in jobs if job.sequence.missing > 1), None)
        for job in sorted(jobs, key=lambda job: (job is not oldest, job.sequence.missing)):
            sequence = job.sequence
            if sequence.missing > 1:
                # An earlier request may have computed more of its prefix by now.
                before = sequence.filled
                self._cache.reuse(sequence, job.reusable)
                self._note_reuse(job, sequence.filled - before)
            left, most = sequence.missing - 1, size if job is oldest else spare
            is_shorter = oldest is not None and sequence.missing < oldest.sequence.missing
            if left and most and (job is oldest or left <= spare or is_shorter):
                count = min(left, most, self.runner.chunk(sequence, job.is_scoring))
                spare -= 0 if job is oldest else count
                events += self._feed(job, count)
            if not job.wanted and sequence.missing == 1 and job.request in self._running:
                events.append(job.event(None, "length"))
                self.cancel(job.request)
        return events

    def _feed(self, job: Job, count: int) -> list[Event]:
        if not job.is_scoring:
            self.runner.fill(job.sequence, count)
            return []
        start, logits = job.sequence.filled, self.runner.score(job.sequence, count)
        try:
            job.score(start, logits)
        except Error as error:
            return [self._failed(job, error)]
        return []

    def _decode(self) -> list[Event]:
        jobs, events = [job for job in self._running.values() if job.sequence.missing == 1], []
        choices = self.runner.decode(jobs, len(jobs) == len(self._running)) if jobs else []
        for job, choice in zip(jobs, choices, strict=True):
            try:
                tokens, event = job.accept(*choice)
            except Error as error:
                events.append(self._failed(job, error))
                continue
            self._cache.extend(job.sequence, tokens)
            if event:
                events.append(event)
                self._totals.generated_tokens += 1
                if event.finish:
                    self.cancel(job.request)
        return events

    def _failed(self, job: Job, error: Error) -> Event:
        self.cancel(job.request)
        return Event(job.request, None, "error", cached_tokens=job.cached_tokens, error=error)
