"""A compiled language model: the slots of its cache, and prompts continued in them."""

from __future__ import annotations

import secrets
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from meshloom.core.errors import ExecutionError
from meshloom.driver.fitting import PREFILL_CHUNK
from meshloom.inspection.program import Program
from meshloom.inspection.report import Report
from meshloom.llm.prompts import (
    NEW_TOKENS,
    Piece,
    Request,
    as_list,
    check_complete,
    check_prompt,
    check_tokens,
    each_prompt,
)
from meshloom.llm.sampling import SEEDS, Sampling, whole_number
from meshloom.llm.step_inputs import GREEDY, Row, step_inputs
from meshloom.runtime.arrays import Array
from meshloom.runtime.saved.compiled import Decoder

if TYPE_CHECKING:
    from meshloom.frontends.huggingface import Tokenizer

_TOKEN = "output.1"
_FEED = {"tokens": _TOKEN, "positions": "output.2"}


class Generator:
    """Made by `compile_generator`. Its cache has `slots` slots, each for `context` tokens.

    `stream` continues prompts. `prefill`, `decode` and `reset` leave the choice of tokens, and of
    what is in each slot, to the caller. `close`, or leaving a `with` block, stops the workers.
    """

    def __init__(self, step: Program, decoder: Decoder, tokenizer: Tokenizer) -> None:
        self.step, self.decoder, self.tokenizer = step, decoder, tokenizer
        self.context, self.slots = decoder.context, decoder.slots
        self.vocabulary, self.stop_tokens = decoder.vocabulary, frozenset(decoder.stop_tokens)
        fixed = list(step_inputs(decoder, [Row(0, 0, [0])]).items())[2:]
        self.program = step.narrowed(dict(fixed), result=0)
        """The step in the first slot, from `tokens` and `positions` to the logits alone."""
        self._lengths = [0] * self.slots
        self._lock = threading.RLock()
        self._writer: object = None

    @property
    def report(self) -> Report:
        return self.step.report

    @property
    def lengths(self) -> tuple[int, ...]:
        """How many tokens `prefill` and `decode` have put into each slot."""
        return tuple(self._lengths)

    def close(self) -> None:
        self.step.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def prefill(self, slot: int, tokens: Sequence[int]) -> Array:
        """Appends tokens to a slot. Gives the logits of the token after them, as `[vocabulary]`."""
        tokens = check_prompt(tokens, self.context, self.vocabulary)
        with self._lock:
            row = self._appended(slot, tokens)
            self._writer = None
            last = (len(tokens) - 1) // PREFILL_CHUNK * PREFILL_CHUNK
            self._fill(row._replace(tokens=tokens[:last]))
            return np.asarray(self._logits([Row(row.slot, row.start + last, tokens[last:])])[0])

    def decode(self, tokens: Mapping[int, int]) -> Array:
        """Appends a token to each of these slots, in one step. Gives a row of logits for each, in
        the order of `tokens`. Other slots stay as they are, and cost nothing.
        """
        if not isinstance(tokens, Mapping):
            raise ExecutionError("decode takes a token for each of some slots, as {slot: token}")
        ids = check_tokens("the step", tokens.values(), self.vocabulary)
        with self._lock:
            rows = [self._appended(slot, [token]) for slot, token in zip(tokens, ids, strict=True)]
            if not rows:
                return np.empty((0, self.vocabulary), np.float32)
            self._writer = None
            return self._logits(rows)

    def reset(self, slot: int | None = None) -> None:
        """Empties a slot, or all of them."""
        with self._lock:
            for each in range(self.slots) if slot is None else [self._slot(slot)]:
                self._lengths[each] = 0

    def stream(
        self,
        prompts: Any,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] | None = None,
        stop: str | Iterable[str] = (),
        stop_tokens: Iterable[int] = (),
    ) -> Iterator[Piece]:
        """Continues a prompt, or a list of them, and gives each new token as soon as it is there.

        prompts: each a text, a list of token ids, or a conversation as a list of messages.
        max_new_tokens: for each prompt. The default is 128, or as many as fit the context. If the
            context is too short for this many, the stream raises after its last piece.
        chat: a text is a user's message, to be answered through the chat template.
        temperature: 0 takes the most likely token. The default is 0, or 1 with `top_k` or `top_p`.
        top_k, top_p: samples are among the `top_k` most likely tokens, and of those among the
            fewest that have the share `top_p` of their probability.
        seed: for all prompts, or one for each. A prompt draws the same whatever runs beside it.
        stop: texts that end a continuation, and are left out of it.
        stop_tokens: ids that end a continuation, besides the model's own `stop_tokens`.

        The prompts run in the empty slots, and those that find none wait for one.
        """
        sampling = Sampling.of(temperature, top_k, top_p)
        ends = check_tokens("stop_tokens", stop_tokens, self.vocabulary)
        stops = [stop] if isinstance(stop, str) else as_list("stop", stop)
        encoded = [self._encoded(prompt, chat) for prompt in each_prompt(prompts)]
        requests = self._requests(encoded, max_new_tokens, sampling, seed, ends)
        for request in requests:
            request.text = self.tokenizer.continuation(request.prompt, stops)
        return self._continued(requests, sampling)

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
        sampling = Sampling.of(temperature, top_k, top_p)
        requests = self._requests([prompt], max_new_tokens, sampling, seed)
        return (piece.token for piece in self._continued(requests, sampling))

    def _encoded(self, prompt: Any, chat: bool) -> Sequence[int]:
        if not isinstance(prompt, str):
            prompt = as_list("the prompt", prompt)
            if not (prompt and isinstance(prompt[0], Mapping)):
                if chat:
                    raise ExecutionError("chat: the template takes a text or messages, not tokens")
                return list(prompt)
        return self.tokenizer.encode(prompt, chat=chat)

    def _requests(
        self,
        prompts: Sequence[Sequence[int]],
        count: int | None,
        sampling: Sampling,
        seed: object,
        stop_tokens: Iterable[int] = (),
    ) -> list[Request]:
        _check_sampler(self.decoder, sampling)
        seeds = (
            as_list("seed", seed)
            if isinstance(seed, list | tuple | range | np.ndarray)
            else [seed] * len(prompts)
        )
        if any(each is None for each in seeds):
            fresh = [secrets.randbelow(SEEDS) if each is None else each for each in seeds]
            seeds = self.step.session.from_first(fresh) if sampling.temperature else fresh
        if len(seeds) != len(prompts):
            raise ExecutionError(f"there are {len(seeds)} seeds for {len(prompts)} prompts")
        count = None if count is None else whole_number("max_new_tokens", count, 0)
        requests, ends = [], self.stop_tokens.union(stop_tokens)
        for number, (prompt, given) in enumerate(zip(prompts, seeds, strict=True)):
            tokens = check_prompt(prompt, self.context, self.vocabulary)
            # The last token is never fed back, and so needs no place in the cache.
            wanted = min(NEW_TOKENS, self.context - len(tokens) + 1) if count is None else count
            own = whole_number("the seed", given, 0)
            requests.append(Request(number, tokens, wanted, self.context, own, ends, None))
        return requests

    def _continued(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Piece]:
        """The workers loop by themselves until a prompt ends. Then the next one takes its slot."""
        waiting, running = deque(r for r in requests if r.wanted), dict[int, Request]()
        cut: list[int] = []
        with self._lock:
            self._writer = this_stream = object()
        while waiting or running:
            with self._lock:
                # A loop notices other uses of the cache, but only while it runs.
                if self._writer is not this_stream:
                    raise ExecutionError(
                        "the model was used while this stream was paused, so its cache has "
                        "changed; finish one loop or generation before the next call"
                    )
                self._admit(waiting, running)
                rows = [Row(slot, r.position, [r.last], r.seed) for slot, r in running.items()]
                count = min(request.steps_left for request in running.values())
                steps = self.step.session.repeat(
                    self._inputs(rows, sampling), count, _FEED, [_TOKEN]
                )
            for (chosen,) in steps:
                for request, token in zip(running.values(), chosen[:, 0].tolist(), strict=True):
                    piece = request.accept(token)
                    cut += [piece.prompt] * (piece.finish == "context")
                    yield piece
                if any(request.is_done for request in running.values()):
                    break
            running = {slot: request for slot, request in running.items() if not request.is_done}
        check_complete(requests, cut)

    def _admit(self, waiting: deque[Request], running: dict[int, Request]) -> None:
        for slot, length in enumerate(self._lengths):
            if waiting and not length and slot not in running:
                running[slot] = request = waiting.popleft()
                # The prompt's last token starts the loop, so that is captured before any result.
                self._fill(Row(slot, 0, request.prompt[:-1]))
        if not running:
            raise ExecutionError("no slot is empty; reset one, or compile with more slots")

    def _slot(self, slot: object) -> int:
        return whole_number("a slot", slot, 0, self.slots - 1)

    def _appended(self, slot: object, tokens: Sequence[int]) -> Row:
        held = self._lengths[slot := self._slot(slot)]
        if held + len(tokens) > self.context:
            raise ExecutionError(
                f"slot {slot} holds {held} tokens, and its context of {self.context} has no room "
                f"for {len(tokens)} more; reset it, or compile for a larger context"
            )
        return Row(slot, held, tokens)

    def _inputs(self, rows: Sequence[Row], sampling: Sampling = GREEDY) -> list[Array]:
        return list(step_inputs(self.decoder, rows, sampling).values())

    def _fill(self, row: Row) -> None:
        """Writes the cache, and fetches nothing."""
        for at in range(0, len(row.tokens), PREFILL_CHUNK):
            chunk = Row(row.slot, row.start + at, row.tokens[at : at + PREFILL_CHUNK])
            next(self.step.session.repeat(self._inputs([chunk]), 1, {}, []))

    def _logits(self, rows: Sequence[Row]) -> Array:
        logits = self.step.session.call(self._inputs(rows))[0]
        for row in rows:
            self._lengths[row.slot] = row.start + len(row.tokens)
        return logits


def _check_sampler(decoder: Decoder, sampling: Sampling) -> None:
    if sampling.temperature and not decoder.sampling:
        raise ExecutionError("the model was compiled without sampling, so it takes no temperature")
    if (sampling.top_k or sampling.top_p) and not decoder.truncating:
        raise ExecutionError("the model was saved without top-k and top-p; compile it again")
