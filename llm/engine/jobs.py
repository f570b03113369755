"""A request that has been checked, and how far it has come."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from meshloom.core.errors import ExecutionError
from meshloom.llm.engine.choosing import choose, logprobs_of
from meshloom.llm.engine.kv_cache import CachedSequence
from meshloom.llm.engine.requests import Event, Finish, Logprobs, Request
from meshloom.llm.logit_rules import LogitRules
from meshloom.llm.openings import DETECTED, opening
from meshloom.llm.prompts import check_prompt, check_tokens
from meshloom.llm.sampling import whole_number
from meshloom.llm.step_inputs import GREEDY, Row
from meshloom.runtime.arrays import Array
from meshloom.runtime.saved.compiled import Decoder

_GREATEST_BIAS = 1e38


class Job:
    """`rules` are the model's own. With a `source`, `prompt` is what opens the answer."""

    def __init__(
        self, request: Request, decoder: Decoder, rules: LogitRules, source: Array | None
    ) -> None:
        self.request, self._decoder = request, decoder
        self.prompt = _prompt(request, decoder)
        count, self.made = request.max_new_tokens, list[int]()
        # The last token is never fed back, and so needs no place in the cache.
        self._most = decoder.context - len(self.prompt) + 1
        self.wanted = self._most if count is None else whole_number("max_new_tokens", count, 0)
        self.seed = None if request.seed is None else whole_number("the seed", request.seed, 0)
        ends = check_tokens("stop_tokens", request.stop_tokens, decoder.vocabulary)
        self._ends = frozenset(ends).union(() if request.ignore_eos else decoder.stop_tokens)
        for alternatives in request.logprobs, request.prompt_logprobs:
            whole_number("the number of log-probabilities", alternatives or 0, 0)
        self._rules = _with_settings(rules, request, decoder.vocabulary)
        # This depends on the request alone, so that its tokens do not depend on the others.
        self._chooses_on_host = bool(self._rules or request.constraint) or not _on_workers(
            request, decoder
        )
        known = self.prompt[:1] if DETECTED in self.prompt else self.prompt
        self.sequence = CachedSequence(list(known), len(self.prompt), source)
        self.cached_tokens, self.was_preempted = 0, False
        self._scores: list[Logprobs] = []

    @property
    def steps_left(self) -> int:
        return min(self.wanted, self._most) - len(self.made)

    @property
    def needs_logits(self) -> bool:
        return self._chooses_on_host or self.request.logprobs is not None or self._is_detecting

    @property
    def is_scoring(self) -> bool:
        """Whether log-probabilities of its prompt are still to come."""
        return self.request.prompt_logprobs is not None and len(self._scores) < len(self.prompt) - 1

    @property
    def reusable(self) -> int:
        """Its first tokens whose logits are not needed."""
        return len(self._scores) if self.is_scoring else len(self.sequence.tokens) - 1

    @property
    def _is_detecting(self) -> bool:
        return len(self.sequence.tokens) < len(self.prompt)

    def sampled(self, row: Row) -> Row:
        """With what the workers need to choose its token."""
        sampling = GREEDY if self._chooses_on_host else self.request.sampling
        return row._replace(sampling=sampling, seed=self.seed or 0)

    def score(self, start: int, logits: Array) -> None:
        """Takes the logits of its tokens from `start` on."""
        for position in range(len(self._scores), start + len(logits)):
            if not np.isfinite(own := logits[position - start]).all():
                raise _not_finite(f"the prompt's token {position + 1}")
            alternatives = self.request.prompt_logprobs or 0
            self._scores.append(logprobs_of(own, self.prompt[position + 1], alternatives))

    def accept(self, token: int, logits: Array | None) -> tuple[list[int], Event | None]:
        """Takes the workers' choice, and the logits if it needs those. Gives the tokens that
        continue its sequence, and an event if one of them is new.
        """
        if token < 0:
            raise _not_finite(f"new token {len(self.made) + 1}")
        request, logprobs = self.request, None
        if logits is not None:
            if self._is_detecting:
                languages = self._decoder.generation_config["lang_to_id"].values()
                self.prompt[1] = max(languages, key=logits.__getitem__)
                return self.prompt[1:], None
            token = self._chosen(logits) if self._chooses_on_host else token
            if request.logprobs is not None:
                logprobs = logprobs_of(logits, token, request.logprobs)
        if request.constraint:
            request.constraint.accept(token)
        self.made.append(token)
        finish: Finish | None = None
        if token in self._ends:
            finish = "stop"
        elif not self.steps_left:
            finish = "context" if len(self.made) < self.wanted else "length"
        return [token], self.event(token, finish, logprobs)

    def event(
        self, token: int | None, finish: Finish | None, logprobs: Logprobs | None = None
    ) -> Event:
        has_scores = self.request.prompt_logprobs is not None and len(self.made) <= 1
        scores = self._scores if has_scores else None
        return Event(self.request, token, finish, logprobs, self.cached_tokens, scores)

    def _chosen(self, logits: Array) -> int:
        request = self.request
        # A setting may be so large that scores overflow. They then tie at the greatest float.
        with np.errstate(all="ignore"):
            scores = self._rules.apply(logits, self.prompt, self.made, self.wanted, self._ends)
            scores = np.nan_to_num(scores, neginf=-np.inf)
            if request.constraint:
                scores = np.where(request.constraint.allowed(), scores, -np.inf)
            if scores.max() == -np.inf:
                raise ExecutionError(f"the settings rule out every token after {len(self.made)}")
            return choose(scores, request.sampling, len(self.sequence.tokens), self.seed or 0)


def _prompt(request: Request, decoder: Decoder) -> list[int]:
    if decoder.source is None:
        return check_prompt(request.prompt, decoder.context, decoder.vocabulary)
    if request.prompt_logprobs is not None:
        raise ExecutionError("an encoder-decoder gives no probabilities to its prompt")
    if len(tokens := opening(decoder.generation_config)) > decoder.context:
        raise ExecutionError(f"an answer needs a context of at least {len(tokens)}")
    return tokens


def _with_settings(rules: LogitRules, request: Request, vocabulary: int) -> LogitRules:
    rules = rules.changed(
        repetition_penalty=request.repetition_penalty,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
    )
    tokens, biases = check_tokens("logit_bias", list(request.logit_bias), vocabulary), []
    for token, bias in zip(tokens, request.logit_bias.values(), strict=True):
        if not (isinstance(bias, int | float) and abs(bias) < _GREATEST_BIAS):
            raise ExecutionError(f"logit_bias must have finite numbers, not {bias!r:.40}")
        biases.append(((token,), float(bias)))
    return replace(rules, sequence_bias=(*rules.sequence_bias, *biases))


def _on_workers(request: Request, decoder: Decoder) -> bool:
    """Whether the step's own sampler has the request's settings."""
    sampling = request.sampling
    has_own = decoder.samples_by_row or not decoder.is_batched
    return not sampling.temperature or (decoder.truncating and has_own and not sampling.min_p)


def _not_finite(subject: str) -> ExecutionError:
    return ExecutionError(
        f"the logits of {subject} are not finite: the weights are damaged, or the model overflows "
        "this precision (bf16 and f32 reach further than f16)"
    )
