"""Prompts, and how far each has been continued."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from meshloom.core.errors import ExecutionError

if TYPE_CHECKING:
    from meshloom.frontends.huggingface.text import Continuation

NEW_TOKENS = 128
"""How many a prompt gets unless the caller says, provided that they fit the context."""


class _Piece(NamedTuple):
    prompt: int
    token: int
    text: str
    finish: Literal["stop", "length", "context"] | None


class Piece(_Piece):
    """A new token of one prompt, and the text that it completes, which may be none.

    `prompt` is the prompt's position among those given. Its last piece says why it is the last.
    """

    logprob: float | None = None
    """If asked for, the token's log-probability before any penalty or temperature."""


@dataclass
class Request:
    """A prompt that is to get `wanted` new tokens. It ends early at one of `stop_tokens`.

    For an encoder-decoder, the user's prompt is the `source`, and `prompt` opens the answer.
    """

    number: int
    prompt: Sequence[int]
    wanted: int
    context: int
    seed: int
    stop_tokens: frozenset[int]
    text: Continuation | None
    source: Any = None

    def __post_init__(self) -> None:
        self.made, self.is_done = list[int](), False

    @property
    def tokens(self) -> list[int]:
        return [*self.prompt, *self.made]

    @property
    def last(self) -> int:
        return (self.made or self.prompt)[-1]

    @property
    def position(self) -> int:
        """That of `last`, the one token that is not in the cache yet."""
        return len(self.prompt) + len(self.made) - 1

    @property
    def steps_left(self) -> int:
        return min(self.wanted - len(self.made), self.context - self.position)

    def accept(self, token: int) -> Piece:
        if token < 0:
            raise ExecutionError(
                f"the logits of new token {len(self.made) + 1} are not finite: the weights are "
                "damaged, or the model overflows this precision (bf16 and f32 reach further than "
                "f16)"
            )
        self.made.append(token)
        stops = token in self.stop_tokens
        text = self.text.add(token, is_last=stops or not self.steps_left) if self.text else ""
        stops = stops or bool(self.text and self.text.is_stopped)
        self.is_done = stops or not self.steps_left
        if not self.is_done or stops:
            return Piece(self.number, token, text, "stop" if stops else None)
        is_cut = len(self.made) < self.wanted
        return Piece(self.number, token, text, "context" if is_cut else "length")


def check_complete(requests: Sequence[Request], cut: Sequence[int]) -> None:
    """`cut` are the numbers of those that the context ended."""
    for request in (requests[number] for number in cut):
        which = f"prompt {request.number} " * (len(requests) > 1)
        raise ExecutionError(
            f"{which}stopped after {len(request.made)} of {request.wanted} new tokens: the context "
            f"of {request.context} is full; ask for fewer, or compile for a larger context"
        )


def as_list(subject: str, given: Any) -> list[Any]:
    """An array's or a tensor's items become plain numbers."""
    items = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise ExecutionError(f"{subject} must be a list, not {type(items).__name__}")
    return list(items)


def each_prompt(given: Any) -> list[Any]:
    """A prompt is a text, a list of tokens, or a list of messages. Anything else lists prompts."""
    if isinstance(given, str):
        return [given]
    items = as_list("the prompts", given)
    is_single = not items or isinstance(items[0], Mapping) or not isinstance(items[0], Iterable)
    return [items] if is_single else items


def each_recording(given: Any) -> list[Any]:
    """A recording is a file, or an array of samples. A list or a tuple holds several."""
    return list(given) if isinstance(given, list | tuple) else [given]


def check_tokens(subject: str, given: Any, vocabulary: int) -> list[int]:
    tokens = [t.item() if getattr(t, "ndim", None) == 0 else t for t in as_list(subject, given)]
    for token in tokens:
        if type(token) is not int:
            raise ExecutionError(f"{subject} has {token!r:.40}, which is no token's id")
        if not 0 <= token < vocabulary:
            raise ExecutionError(
                f"{subject} has the token {token}, outside the model's vocabulary of {vocabulary}"
            )
    return tokens


def check_prompt(prompt: Any, context: int, vocabulary: int) -> list[int]:
    if not (tokens := check_tokens("the prompt", prompt, vocabulary)):
        raise ExecutionError("the prompt has no tokens")
    if len(tokens) > context:
        raise ExecutionError(
            f"the prompt has {len(tokens)} tokens, but the context holds {context}"
        )
    return tokens
