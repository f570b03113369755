"""A compiled language model: the slots of its cache, and prompts continued in them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from meshloom.core.errors import ExecutionError
from meshloom.inspection.program import Program
from meshloom.inspection.report import Report
from meshloom.llm.engine.engine import Engine
from meshloom.llm.engine.jobs import Job
from meshloom.llm.engine.requests import Event, Request
from meshloom.llm.engine.slots import Slots
from meshloom.llm.openings import DETECTED
from meshloom.llm.prompts import (
    NEW_TOKENS,
    Piece,
    as_list,
    as_texts,
    check_prompt,
    check_tokens,
    each_prompt,
    each_recording,
)
from meshloom.llm.sampling import Sampling, whole_number
from meshloom.llm.step_inputs import Row, step_inputs
from meshloom.runtime.arrays import Array
from meshloom.runtime.saved.compiled import Decoder

if TYPE_CHECKING:
    from meshloom.frontends.huggingface import Features, Tokenizer
    from meshloom.frontends.huggingface.text import Continuation


class Generator:
    """Made by `compile_generator`. Its cache has `slots` slots, each for `context` tokens.

    `stream` continues prompts. `prefill`, `decode` and `reset` leave the choice of tokens, and of
    what is in each slot, to the caller. `close`, or leaving a `with` block, stops the workers.
    """

    def __init__(
        self,
        step: Program,
        decoder: Decoder,
        tokenizer: Tokenizer,
        features: Features | None = None,
    ) -> None:
        self.step, self.decoder, self.tokenizer = step, decoder, tokenizer
        self.context, self.slots = decoder.context, decoder.slots
        self.vocabulary, self.stop_tokens = decoder.vocabulary, frozenset(decoder.stop_tokens)
        inputs = step_inputs(decoder, [Row(0, 0, [0])]).items()
        own = "tokens", "positions", "past", "source"
        fixed = {name: value for name, value in inputs if name not in own}
        self.program = step.narrowed(fixed, result=0)
        """The step in the first slot, from `tokens` and `positions` to the logits alone."""
        self.engine = Engine(step.session, decoder, features)
        """What runs the prompts. A server adds its requests there, and then calls nothing here."""
        self._features, self._slots = features, Slots(self.engine.runner)
        self._lock = threading.RLock()
        self._streamed: dict[Request, Job] = {}

    @property
    def report(self) -> Report:
        return self.step.report

    @property
    def lengths(self) -> tuple[int, ...]:
        """How many tokens `prefill` and `decode` have put into each slot."""
        return tuple(map(self._slots.length, range(self.slots)))

    def close(self) -> None:
        self.step.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def prefill(self, slot: int, tokens: Sequence[int], source: Any = None) -> Array:
        """Appends tokens to a slot. Gives the logits of the token after them, as `[vocabulary]`.

        An encoder-decoder's tokens are the answer's. The first come with the prompt, as `source`.
        """
        tokens = check_prompt(tokens, self.context, self.vocabulary)
        with self._lock:
            slot = self._slot(slot)
            if source is not None:
                if self.decoder.source is None or self._slots.length(slot):
                    raise ExecutionError("only an encoder-decoder's empty slot takes a source")
                source = self.engine.source_of(self._encoded(source, chat=False))
            self._end_stream()
            return np.asarray(self._slots.append({slot: tokens}, source)[0])

    def decode(self, tokens: Mapping[int, int]) -> Array:
        """Appends a token to each of these slots, in one step. Gives a row of logits for each, in
        the order of `tokens`. Other slots stay as they are, and cost nothing.
        """
        if not isinstance(tokens, Mapping):
            raise ExecutionError("decode takes a token for each of some slots, as {slot: token}")
        ids = check_tokens("the step", tokens.values(), self.vocabulary)
        with self._lock:
            added = {self._slot(slot): [token] for slot, token in zip(tokens, ids, strict=True)}
            if not added:
                return np.empty((0, self.vocabulary), np.float32)
            self._end_stream()
            return self._slots.append(added)

    def logprobs(self, text: str | Sequence[int]) -> Array:
        """The log-probability of each token of a text but the first, given those before it.

        It runs in an empty slot. Without `scoring`, that takes a step for each token.
        """
        job = self.engine.prepare(Request(self._encoded(text, chat=False), 0, prompt_logprobs=0))
        (event,) = self._events({job.request: job})
        return np.array([each.chosen for each in event.prompt_logprobs or ()])

    def reset(self, slot: int | None = None) -> None:
        """Empties a slot, or all of them."""
        with self._lock:
            for each in range(self.slots) if slot is None else [self._slot(slot)]:
                self._slots.reset(each)

    def stream(
        self,
        prompts: Any,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        seed: int | Sequence[int] | None = None,
        stop: str | Iterable[str] = (),
        stop_tokens: Iterable[int] = (),
        logprobs: bool = False,
    ) -> Iterator[Piece]:
        """Continues a prompt, or a list of them, and gives each new token as soon as it is there.

        prompts: each a text, a list of token ids, or a conversation as a list of messages. For a
            model of speech, each is an audio file or an array of samples.
        max_new_tokens: for each prompt. The default is 128, or as many as fit the context. If the
            context is too short for this many, the stream raises after its last piece.
        chat: a text is a user's message, to be answered through the chat template.
        temperature: 0 takes the most likely token. The default is 0, or 1 with the next three.
        top_k, top_p: samples are among the `top_k` most likely tokens, and of those among the
            fewest that have the share `top_p` of their probability.
        min_p: of those, samples leave out any less likely than this share of the most likely.
        repetition_penalty: divides the positive logits of all tokens so far, and multiplies the
            negative ones. The default is that of the model's generation config.
        presence_penalty, frequency_penalty: are subtracted from the logit of a token that has been
            generated, once and for each time.
        seed: for all prompts, or one for each. With it, a prompt samples the same in any batch.
        stop: texts that end a continuation, and are left out of it.
        stop_tokens: ids that end a continuation, besides the model's own `stop_tokens`.
        logprobs: gives each piece its `logprob`.

        The prompts run in the empty slots, and those that find none wait for one.
        """
        settings = Request(
            (),
            max_new_tokens,
            Sampling.of(temperature, top_k, top_p, min_p),
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            stop_tokens=as_list("stop_tokens", stop_tokens),
            logprobs=0 if logprobs else None,
        )
        each = each_recording if self._features else each_prompt
        jobs = self._jobs([self._encoded(own, chat) for own in each(prompts)], settings, seed)
        stops = [*as_texts(stop), *self.engine.stop_strings]
        return self._pieces(jobs, [self._continuation(job, stops) for job in jobs])

    def generate(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """`stream` from the ids of one prompt to the new ids, with no text."""
        settings = Request((), max_new_tokens, Sampling.of(temperature, top_k, top_p))
        (job,), stops = self._jobs([prompt], settings, seed), self.engine.stop_strings
        text = self._continuation(job, stops) if stops else None
        return (piece.token for piece in self._pieces([job], [text]))

    def _slot(self, slot: object) -> int:
        return whole_number("a slot", slot, 0, self.slots - 1)

    def _encoded(self, prompt: Any, chat: bool) -> Any:
        if self._features is not None:
            return prompt
        if not isinstance(prompt, str):
            prompt = as_list("the prompt", prompt)
            if not (prompt and isinstance(prompt[0], Mapping)):
                if chat:
                    raise ExecutionError("chat: the template takes a text or messages, not tokens")
                return list(prompt)
        return self.tokenizer.encode(prompt, chat=chat)

    def _jobs(self, prompts: Sequence[Any], settings: Request, seed: Any) -> list[Job]:
        if settings.sampling.temperature and not self.decoder.sampling:
            raise ExecutionError(
                "the model was compiled without sampling, so it takes no temperature"
            )
        is_listed = isinstance(seed, list | tuple | range | np.ndarray)
        seeds = as_list("seed", seed) if is_listed else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise ExecutionError(f"there are {len(seeds)} seeds for {len(prompts)} prompts")
        pairs = zip(prompts, seeds, strict=True)
        jobs = [self.engine.prepare(replace(settings, prompt=p, seed=own)) for p, own in pairs]
        for job in jobs if settings.max_new_tokens is None else ():
            job.wanted = min(job.wanted, NEW_TOKENS)
        return jobs

    def _continuation(self, job: Job, stops: Sequence[str]) -> Continuation:
        return self.tokenizer.continuation([t for t in job.prompt if t != DETECTED], stops)

    def _pieces(self, jobs: Sequence[Job], texts: Sequence[Continuation | None]) -> Iterator[Piece]:
        numbers, cut = {job.request: number for number, job in enumerate(jobs)}, []
        for event in self._events(pending := {job.request: job for job in jobs if job.wanted}):
            number, finish = numbers[event.request], event.finish
            assert event.token is not None and finish != "error"
            text = texts[number]
            added = text.add(event.token, is_last=finish is not None) if text else ""
            if text and text.is_stopped:
                finish = "stop"
                with self._lock:
                    self.engine.cancel(event.request)
                    pending.pop(event.request, None)
            piece = Piece(number, event.token, added, finish)
            piece.logprob = event.logprobs.chosen if event.logprobs else None
            cut += [number] * (finish == "context")
            yield piece
        for number in cut:
            which, job = f"prompt {number} " * (len(jobs) > 1), jobs[number]
            raise ExecutionError(
                f"{which}stopped after {len(job.made)} of {job.wanted} new tokens: the context of "
                f"{self.context} is full; ask for fewer, or compile for a larger context"
            )

    def _events(self, pending: dict[Request, Job]) -> Iterator[Event]:
        """Runs the engine until no job is pending, or something else uses the model."""
        with self._lock:
            self._end_stream()
            if not self.engine.is_idle:
                raise ExecutionError("the engine has requests of its own; finish or cancel them")
            self._streamed, has_stepped = pending, False
            for job in pending.values():
                self.engine.start(job)
        while pending:
            with self._lock:
                was_bypassed = has_stepped and self.engine.runner.was_bypassed
                if self._streamed is not pending or was_bypassed:
                    raise ExecutionError(
                        "the model was used while this stream was paused, so its cache has "
                        "changed; finish one loop or generation before the next call"
                    )
                events, has_stepped = self.engine.step(), True
                for event in (each for each in events if each.finish):
                    del pending[event.request]
            for event in events:
                if event.error:
                    raise event.error
                yield event

    def _end_stream(self) -> None:
        """A stream that is paused, abandoned or has failed still holds slots."""
        for request in self._streamed:
            self.engine.cancel(request)
        self._streamed = {}
