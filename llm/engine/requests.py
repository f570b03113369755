"""What the engine takes, and what it gives back."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from meshloom.core.errors import Error
from meshloom.llm.sampling import Sampling
from meshloom.runtime.arrays import Array

Finish = Literal["stop", "length", "context", "error"]
"""A stop token, `max_new_tokens`, a context that filled up before that, or `Event.error`."""


class Constraint(Protocol):
    """Rules out tokens, as a grammar does. It hears of each new token once, in order.

    An `Error` that it raises ends its request, and no other.
    """

    def allowed(self) -> Array:
        """For each token of the vocabulary, whether it may come next."""

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt to continue. The object itself names the request, in events and to `cancel`.

    prompt: token ids. For an encoder-decoder they are the encoder's, or else it is a recording.
    max_new_tokens: with 0, the prompt is only scored. The default is as many as fit the context.
    seed: the default is a fresh one.
    repetition_penalty: the default is that of the model's generation config.
    logit_bias: is added to these tokens' logits.
    stop_tokens: end it, besides the model's own unless `ignore_eos`.
    logprobs: gives each new token its `Logprobs`, with so many of the most likely tokens.
    prompt_logprobs: the same for the prompt's tokens, none of which then come from the cache.
    """

    prompt: Sequence[int] | Any
    max_new_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_tokens: Collection[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None


class Logprobs(NamedTuple):
    """The model's own log-probabilities, before any penalty, bias, constraint or temperature."""

    chosen: float
    top: tuple[tuple[int, float], ...] = ()
    """The most likely tokens with theirs, the best first."""


class Event(NamedTuple):
    """A request's next token. Its last event has `finish`; a cancelled request has no last event.

    `token` is `None` only after an error, or where no new token was asked for.
    """

    request: Request
    token: int | None
    finish: Finish | None = None
    logprobs: Logprobs | None = None
    cached_tokens: int = 0
    """How many of the prompt's tokens were found in the prefix cache."""
    prompt_logprobs: Sequence[Logprobs] | None = None
    """In the first event, if asked for: those of each of the prompt's tokens but the first."""
    error: Error | None = None


@dataclass
class Statistics:
    """The first five are the present state. The others count from the engine's start."""

    waiting: int = 0
    running: int = 0
    pages: int = 0
    used_pages: int = 0
    """Those that running requests hold."""
    cached_pages: int = 0
    """Those that hold a prefix for later requests, until their room is needed."""
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
