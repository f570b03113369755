"""Prompts as callers give them, and the pieces that continue them."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from meshloom.core.errors import ExecutionError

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


def as_list(subject: str, given: Any) -> list[Any]:
    """An array's or a tensor's items become plain numbers."""
    items = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise ExecutionError(f"{subject} must be a list, not {type(items).__name__}")
    return list(items)


def as_texts(stop: object) -> list[str]:
    return [stop] if isinstance(stop, str) else as_list("stop", stop)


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
