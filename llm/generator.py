"""A compiled language model: the slots of its cache, and prompts continued in them."""

from __future__ import annotations

import json
import secrets
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from meshloom.core.errors import ExecutionError
from meshloom.driver.fitting import PREFILL_CHUNK
from meshloom.inspection.program import Program
from meshloom.inspection.report import Report
from meshloom.llm.choosing import choose, log_softmax
from meshloom.llm.logit_rules import LogitRules
from meshloom.llm.openings import DETECTED, opening
from meshloom.llm.prompts import (
    NEW_TOKENS,
    Piece,
    Request,
    as_list,
    check_complete,
    check_prompt,
    check_tokens,
    each_prompt,
    each_recording,
)
from meshloom.llm.sampling import SEEDS, Sampling, whole_number
from meshloom.llm.step_inputs import GREEDY, Row, step_inputs
from meshloom.runtime.arrays import Array
from meshloom.runtime.saved.compiled import Decoder

if TYPE_CHECKING:
    from meshloom.frontends.huggingface import Features, Tokenizer

_TOKEN = "output.1"
_FEED = {"tokens": _TOKEN, "positions": "output.2"}
_SCORED_CHUNK = 64
"""Each of these tokens has a whole row of logits."""

_Chosen = list[tuple[int, float | None]]
"""A token for each prompt that is running, with its log-probability."""


@dataclass(frozen=True)
class _Choice:
    """How the prompts of one stream get their tokens."""

    sampling: Sampling
    rules: LogitRules
    logprobs: bool = False

    @property
    def needs_logits(self) -> bool:
        return bool(self.rules or self.logprobs or self.sampling.min_p)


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
        self._features, self._sources = features, dict[int, Array]()
        self.step, self.decoder, self.tokenizer = step, decoder, tokenizer
        self.context, self.slots = decoder.context, decoder.slots
        self.vocabulary, self.stop_tokens = decoder.vocabulary, frozenset(decoder.stop_tokens)
        inputs = step_inputs(decoder, [Row(0, 0, [0])]).items()
        own = "tokens", "positions", "past", "source"
        fixed = {name: value for name, value in inputs if name not in own}
        self.program = step.narrowed(fixed, result=0)
        """The step in the first slot, from `tokens` and `positions` to the logits alone."""
        self._held: list[list[int]] = [[] for _ in range(self.slots)]
        self._lock = threading.RLock()
        self._writer: object = None

    @property
    def report(self) -> Report:
        return self.step.report

    @property
    def lengths(self) -> tuple[int, ...]:
        """How many tokens `prefill` and `decode` have put into each slot."""
        return tuple(map(len, self._held))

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
                if self.decoder.source is None or self._held[slot]:
                    raise ExecutionError("only an encoder-decoder's empty slot takes a source")
                self._writer, self._sources[slot] = None, self._source(self._encoded(source, False))
            return np.asarray(self._append({slot: tokens})[0])

    def decode(self, tokens: Mapping[int, int]) -> Array:
        """Appends a token to each of these slots, in one step. Gives a row of logits for each, in
        the order of `tokens`. Other slots stay as they are, and cost nothing.
        """
        if not isinstance(tokens, Mapping):
            raise ExecutionError("decode takes a token for each of some slots, as {slot: token}")
        ids = check_tokens("the step", tokens.values(), self.vocabulary)
        with self._lock:
            added = {self._slot(slot): [token] for slot, token in zip(tokens, ids, strict=True)}
            return self._append(added) if added else np.empty((0, self.vocabulary), np.float32)

    def logprobs(self, text: str | Sequence[int]) -> Array:
        """The log-probability of each token of a text but the first, given those before it.

        It runs in an empty slot. Without `scoring`, that takes a step for each token.
        """
        if self.decoder.source is not None:
            raise ExecutionError("an encoder-decoder gives no probabilities to its prompt")
        tokens = check_prompt(self._encoded(text, chat=False), self.context, self.vocabulary)
        size = self._chunk if self.decoder.scoring else 1
        found = [np.empty(0)]
        with self._lock:
            self._writer = None
            for row in Row(self._empty_slots()[0], 0, tokens[:-1], length=len(tokens)).chunks(size):
                results = self.step.session.call(self._inputs([row]))
                logits = results[-1][0] if self.decoder.scoring else results[0]
                following = tokens[row.start + 1 :][: len(logits)]
                found.append(log_softmax(logits)[np.arange(len(logits)), following])
        return np.concatenate(found)

    def reset(self, slot: int | None = None) -> None:
        """Empties a slot, or all of them."""
        with self._lock:
            for each in range(self.slots) if slot is None else [self._slot(slot)]:
                self._held[each] = []
                self._sources.pop(each, None)
            self._recover()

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
        sampling = Sampling.of(temperature, top_k, top_p, min_p)
        rules = self._rules.changed(
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
        )
        ends = check_tokens("stop_tokens", stop_tokens, self.vocabulary)
        stops = [*_texts(stop), *_texts(self._generation.get("stop_strings") or ())]
        each = each_recording if self._features else each_prompt
        encoded = [self._encoded(prompt, chat) for prompt in each(prompts)]
        requests = self._requests(encoded, max_new_tokens, sampling, seed, ends)
        for request in requests:
            request.text = self.tokenizer.continuation(_known(request.prompt), stops)
        return self._continued(requests, _Choice(sampling, rules, logprobs))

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
        if stops := _texts(self._generation.get("stop_strings") or ()):
            requests[0].text = self.tokenizer.continuation(_known(requests[0].prompt), stops)
        return (piece.token for piece in self._continued(requests, _Choice(sampling, self._rules)))

    @cached_property
    def _generation(self) -> dict[str, Any]:
        return dict(json.loads(self.decoder.generation))

    @cached_property
    def _rules(self) -> LogitRules:
        return LogitRules.of(self._generation, self.vocabulary)

    @property
    def _chunk(self) -> int:
        most = min(PREFILL_CHUNK, _SCORED_CHUNK) if self.decoder.scoring else PREFILL_CHUNK
        return min(most, self.decoder.chunk or most)

    def _source(self, prompt: Any) -> Array:
        if self._features is not None:
            return self._features.of(prompt)
        return np.array(check_prompt(prompt, self.context, self.vocabulary), np.int64)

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
            source = None if self.decoder.source is None else self._source(prompt)
            if source is None:
                tokens = check_prompt(prompt, self.context, self.vocabulary)
            elif len(tokens := opening(self._generation)) > self.context:
                raise ExecutionError(f"an answer needs a context of at least {len(tokens)}")
            # The last token is never fed back, and so needs no place in the cache.
            wanted = min(NEW_TOKENS, self.context - len(tokens) + 1) if count is None else count
            own = whole_number("the seed", given, 0)
            requests.append(Request(number, tokens, wanted, self.context, own, ends, None, source))
        return requests

    def _continued(self, requests: Sequence[Request], choice: _Choice) -> Iterator[Piece]:
        """Steps go on until a prompt ends. Then the next one takes its slot."""
        waiting, running = deque(r for r in requests if r.wanted), dict[int, Request]()
        cut: list[int] = []
        on_host = choice.needs_logits or self.decoder.growing
        # A GPU runs steps ahead. They can be repeated, unless they have moved a recurrent state.
        leaves_early = any if self.decoder.chunk != 1 or on_host else all
        with self._lock:
            self._writer, turns = (this_stream := object()), None
        while waiting or running:
            with self._lock:
                # A loop notices other uses of the cache, but only while it runs.
                if self._writer is not this_stream or turns not in (None, self.step.session.turns):
                    raise ExecutionError(
                        "the model was used while this stream was paused, so its cache has "
                        "changed; finish one loop or generation before the next call"
                    )
                self._admit(waiting, running)
                steps = (self._on_host if on_host else self._on_workers)(running, choice)
                turns = self.step.session.turns if on_host else None
            for chosen in steps:
                for request, (token, logprob) in zip(running.values(), chosen, strict=True):
                    if not request.is_done:
                        piece = request.accept(token)
                        piece.logprob = logprob
                        cut += [piece.prompt] * (piece.finish == "context")
                        yield piece
                if leaves_early(request.is_done for request in running.values()):
                    break
            running = {slot: request for slot, request in running.items() if not request.is_done}
        check_complete(requests, cut)

    def _admit(self, waiting: deque[Request], running: dict[int, Request]) -> None:
        """The prompt's last token starts the loop, so that is captured before any result."""
        for slot, request in running.items():
            if self._restarts(request.position, request.position + 1):
                self._fill(Row(slot, 0, request.tokens[:-1], length=request.position + 1))
        for slot in self._empty_slots() if waiting else ():
            if waiting and slot not in running:
                running[slot] = request = waiting.popleft()
                start = 0 if request.source is None else self._open(slot, request)
                self._fill(Row(slot, start, request.prompt[start:-1], length=len(request.prompt)))

    def _open(self, slot: int, request: Request) -> int:
        """Gives a slot its source. Returns how many tokens that has put into the cache."""
        self._sources[slot] = request.source
        if DETECTED not in request.prompt:
            return 0
        first, _, *rest = request.prompt
        (logits,) = self._logits([Row(slot, 0, [first])])
        language = max(self._generation["lang_to_id"].values(), key=logits.__getitem__)
        request.prompt = [first, language, *rest]
        return 1

    def _on_workers(self, running: Mapping[int, Request], choice: _Choice) -> Iterable[_Chosen]:
        """They choose the tokens, and loop by themselves."""
        rows = [Row(slot, r.position, [r.last], r.seed) for slot, r in running.items()]
        counts = [request.steps_left for request in running.values()]
        if self.decoder.restarts and (last := self.decoder.rescaled_after):
            counts += [last - row.start for row in rows if row.start < last]
        inputs = self._inputs(rows, choice.sampling)
        steps = self.step.session.repeat(inputs, min(counts), _FEED, [_TOKEN])
        return ([(token, None) for token in chosen[:, 0].tolist()] for (chosen,) in steps)

    def _on_host(self, running: Mapping[int, Request], choice: _Choice) -> Iterable[_Chosen]:
        """One step, whose logits come here."""
        rows = [Row(slot, request.position, [request.last]) for slot, request in running.items()]
        chosen: _Chosen = []
        for r, logits in zip(running.values(), self._logits(rows), strict=True):
            if not np.isfinite(logits).all():
                chosen.append((-1, None))
                continue
            scores = choice.rules.apply(logits, r.prompt, r.made, r.wanted, r.stop_tokens)
            token = choose(scores, choice.sampling, r.position + 1, r.seed)
            chosen.append((token, float(log_softmax(logits)[token]) if choice.logprobs else None))
        return [chosen]

    def _slot(self, slot: object) -> int:
        return whole_number("a slot", slot, 0, self.slots - 1)

    def _recover(self) -> None:
        """After a step that failed, the cache can be cleared as soon as no slot needs it."""
        if self.step.session.needs_reset and not any(self._held):
            self.step.session.reset()

    def _empty_slots(self) -> list[int]:
        self._recover()
        if not (empty := [slot for slot, held in enumerate(self._held) if not held]):
            raise ExecutionError("no slot is empty; reset one, or compile with more slots")
        return empty

    def _restarts(self, held: int, length: int) -> bool:
        """Whether the keys of the tokens that are held are not those of so long a sequence."""
        return self.decoder.restarts and held <= (self.decoder.rescaled_after or 0) < length

    def _append(self, added: Mapping[int, list[int]]) -> Array:
        """The logits after equally many tokens in each of these slots."""
        self._recover()
        for slot, tokens in added.items():
            if (held := len(self._held[slot])) + len(tokens) > self.context:
                raise ExecutionError(
                    f"slot {slot} holds {held} tokens, and its context of {self.context} has no "
                    f"room for {len(tokens)} more; reset it, or compile for a larger context"
                )
        self._writer, rows = None, []
        for slot, tokens in added.items():
            held = len(self._held[slot])
            *first, last = Row(slot, held, tokens).chunks(self._chunk)
            if self._restarts(held, last.length):
                self._fill(Row(slot, 0, self._held[slot], length=last.length))
            for row in first:
                self._fill(row)
                # A recurrent state has taken these, even if the rest is interrupted.
                self._held[slot] += row.tokens
            rows.append(last)
        logits = self._logits(rows)
        for row in rows:
            self._held[row.slot] += row.tokens
        return logits

    def _inputs(self, rows: Sequence[Row], sampling: Sampling = GREEDY) -> list[Array]:
        source = self._sources.get(rows[0].slot)
        if source is None and self.decoder.source is not None:
            raise ExecutionError("an encoder-decoder's first prefill needs its prompt as `source`")
        return list(step_inputs(self.decoder, rows, sampling, source).values())

    def _fill(self, row: Row) -> None:
        """Writes the cache, and fetches nothing."""
        for chunk in row.chunks(self._chunk):
            next(self.step.session.repeat(self._inputs([chunk]), 1, {}, []))

    def _logits(self, rows: Sequence[Row]) -> Array:
        groups = [[row] for row in rows] if self.decoder.growing else [rows]
        return np.concatenate([self.step.session.call(self._inputs(each))[0] for each in groups])


def _known(prompt: Sequence[int]) -> list[int]:
    return [token for token in prompt if token != DETECTED]


def _texts(given: object) -> list[str]:
    return [given] if isinstance(given, str) else as_list("stop", given)


def _check_sampler(decoder: Decoder, sampling: Sampling) -> None:
    if sampling.temperature and not decoder.sampling:
        raise ExecutionError("the model was compiled without sampling, so it takes no temperature")
    if (sampling.top_k or sampling.top_p) and not decoder.truncating:
        raise ExecutionError("the model was saved without top-k and top-p; compile it again")
