"""One continuation of a prompt: from the engine's tokens to text, log-probabilities and calls."""

import codecs
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from meshloom.frontends.huggingface.text import Continuation
from meshloom.llm.engine.jobs import Job
from meshloom.llm.engine.requests import Event, Logprobs, Request
from meshloom.llm.server.errors import ApiError
from meshloom.llm.server.tool_calls import CallPart, CallReader
from meshloom.llm.server.vocabulary import Vocabulary

Utf8 = codecs.getincrementaldecoder("utf-8")


class Scored(NamedTuple):
    """`offset` counts the characters before the token. A prompt's first has no `logprobs`."""

    token: int
    offset: int
    logprobs: Logprobs | None


class Prompt(NamedTuple):
    """`offsets` has each token's, if the answer is to repeat them."""

    tokens: list[int]
    text: str = ""
    offsets: Sequence[int] = ()


@dataclass
class Delta:
    """What is new in choice number `index`."""

    index: int
    text: str = ""
    scored: list[Scored] = field(default_factory=list)
    calls: list[CallPart] = field(default_factory=list)
    finish: str | None = None

    def __bool__(self) -> bool:
        return bool(self.text or self.scored or self.calls or self.finish)


class Offsets:
    """Counts the characters of tokens, some of which hold only a part of one."""

    def __init__(self) -> None:
        self._decoder, self._count = Utf8("replace"), 0

    def add(self, piece: bytes) -> int:
        """Where the piece starts."""
        start, self._count = self._count, self._count + len(self._decoder.decode(piece))
        return start


@dataclass
class Choice:
    """With `scores_end`, the tokens that ended the answer have log-probabilities too, though they
    are no part of its text.
    """

    index: int
    job: Job
    prompt: Prompt
    text: Continuation
    vocabulary: Vocabulary
    calls: CallReader | None = None
    echo: bool = False
    scores_end: bool = False

    def __post_init__(self) -> None:
        self.made, self.cached, self.is_started, self.is_done = 0, 0, False, False
        self._offsets, self._shown, self._held = Offsets(), 0, deque[Scored]()

    @property
    def request(self) -> Request:
        return self.job.request

    def advance(self, event: Event) -> Delta:
        if isinstance(event.error, ApiError):
            raise event.error
        if event.error is not None:
            raise ApiError(str(event.error), status=500)
        delta = self._echoed(event) if self.echo and not self.is_started else Delta(self.index)
        self.is_started, self.cached = True, max(self.cached, event.cached_tokens)
        self.made += event.token is not None
        is_calling = self.calls is not None and self.calls.is_calling
        if is_calling:
            # A client's stop text is for the content. It would match markup that it never sees.
            self.text.stops = ()
        text = self.text.add(event.token, is_last=event.finish is not None)
        self.is_done = event.finish is not None or self.text.is_stopped
        self._shown += len(text)
        delta.scored += self._scored(event)
        if self.calls is not None:
            text, delta.calls = self.calls.add(text, self.is_done)
        delta.text += text
        if self.calls is not None and self.calls.is_over:
            self.is_done, delta.finish = True, "tool_calls"
        elif self.text.is_stopped or event.finish == "stop":
            is_whole = self.calls is not None and self.calls.has_whole_calls
            delta.finish = "tool_calls" if is_whole else "length" if is_calling else "stop"
        elif self.is_done:
            delta.finish = "length"
        return delta

    def _echoed(self, event: Event) -> Delta:
        delta = Delta(self.index, self.prompt.text)
        if self.request.prompt_logprobs is not None:
            logprobs = [None, *(event.prompt_logprobs or ())]
            each = zip(self.prompt.tokens, self.prompt.offsets, logprobs, strict=True)
            delta.scored = list(map(Scored._make, each))
        return delta

    def _scored(self, event: Event) -> list[Scored]:
        """A token's log-probabilities go out with its text, which may be held back for a stop."""
        if event.token is None or event.logprobs is None:
            return []
        piece, start = self.vocabulary.shown(event.token), len(self.prompt.text)
        if self.scores_end or piece or event.finish != "stop":
            self._held.append(Scored(event.token, start + self._offsets.add(piece), event.logprobs))
        takes_all = self.is_done and (self.scores_end or not self.text.is_stopped)
        ready = []
        while self._held and (takes_all or self._held[0].offset < start + self._shown):
            ready.append(self._held.popleft())
        return ready
