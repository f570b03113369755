"""Answers in the shapes of OpenAI's API, whole or as the chunks of a stream."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from meshloom.llm.server.choices import Choice, Delta, Scored
from meshloom.llm.server.protocol import Generation, Json
from meshloom.llm.server.tool_calls import CallPart
from meshloom.llm.server.vocabulary import Vocabulary

# JSON has no infinity, and the specification names this for a token that is very unlikely.
_IMPOSSIBLE = -9999.0


class Reply(ABC):
    """The answer to one request. Its choices are `n` for the first prompt, and so on."""

    _ID: str
    _WHOLE: str
    _CHUNK: str

    def __init__(
        self, asked: Generation, model: str, choices: Sequence[Choice], vocabulary: Vocabulary
    ) -> None:
        self.choices, self._n, self._vocabulary = choices, asked.n, vocabulary
        self._streams_usage = bool(asked.stream_options and asked.stream_options.include_usage)
        self._has_logprobs = choices[0].request.logprobs is not None
        self._head = {
            "id": f"{self._ID}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, deltas: Sequence[Delta]) -> Json:
        own = [list[Delta]() for _ in self.choices]
        for delta in deltas:
            own[delta.index].append(delta)
        choices = [self._entry(joined := _joined(each), self._whole(joined)) for each in own]
        return self._head | {"object": self._WHOLE, "choices": choices, "usage": self._usage()}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        yield self._chunk([self._entry(delta, self._part(delta))])

    def last_chunks(self) -> Iterator[Json]:
        if self._streams_usage:
            yield self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = self._head | {"object": self._CHUNK, "choices": choices}
        return chunk | {"usage": None} if self._streams_usage else chunk

    def _entry(self, delta: Delta, content: Json) -> Json:
        logprobs = self._logprobs(delta.scored) if self._has_logprobs else None
        return {
            "index": delta.index,
            **content,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self._n]
        given = sum(len(choice.prompt.tokens) for choice in firsts)
        made = sum(choice.made for choice in self.choices)
        return {
            "prompt_tokens": given,
            "completion_tokens": made,
            "total_tokens": given + made,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached for choice in firsts)},
        }

    @abstractmethod
    def _whole(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _part(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, scored: Sequence[Scored]) -> Json: ...


class CompletionReply(Reply):
    _ID, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def _whole(self, delta: Delta) -> Json:
        return {"text": delta.text}

    _part = _whole

    def _logprobs(self, scored: Sequence[Scored]) -> Json:
        return {
            "tokens": [self._vocabulary.name(each.token) for each in scored],
            "token_logprobs": [each.logprobs and _finite(each.logprobs.chosen) for each in scored],
            "top_logprobs": list(map(self._top, scored)),
            "text_offset": [each.offset for each in scored],
        }

    def _top(self, scored: Scored) -> dict[str, float] | None:
        """With the chosen token. Of tokens that have one name, the more likely one stays."""
        if scored.logprobs is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*scored.logprobs.top, (scored.token, scored.logprobs.chosen)):
            top.setdefault(self._vocabulary.name(token), _finite(logprob))
        return top


class ChatReply(Reply):
    _ID, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, asked: Generation, model: str, choices: Sequence[Choice], vocabulary: Vocabulary
    ) -> None:
        super().__init__(asked, model, choices, vocabulary)
        self._opened: set[int] = set()

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if delta.index not in self._opened:
            self._opened.add(delta.index)
            role = {"delta": {"role": "assistant", "content": ""}}
            yield self._chunk([self._entry(Delta(delta.index), role)])
        yield from super().chunks(delta)

    def _whole(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        if delta.calls:
            message |= {"content": delta.text or None, "tool_calls": list(map(_call, delta.calls))}
        return {"message": message}

    def _part(self, delta: Delta) -> Json:
        part: Json = {"content": delta.text} if delta.text else {}
        if delta.calls:
            part["tool_calls"] = [{"index": call.index} | _call(call) for call in delta.calls]
        return {"delta": part}

    def _logprobs(self, scored: Sequence[Scored]) -> Json:
        content = [
            self._token(token, logprobs.chosen)
            | {"top_logprobs": [self._token(*each) for each in logprobs.top]}
            for token, _, logprobs in scored
            if logprobs is not None
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        name, piece = self._vocabulary.name(token), self._vocabulary.pieces[token]
        return {"token": name, "logprob": _finite(logprob), "bytes": list(piece)}


def _joined(deltas: Sequence[Delta]) -> Delta:
    """All of one choice, with one part for each call."""
    calls: dict[int, list[CallPart]] = {}
    for part in (part for delta in deltas for part in delta.calls):
        calls.setdefault(part.index, []).append(part)
    return Delta(
        deltas[-1].index,
        "".join(delta.text for delta in deltas),
        [each for delta in deltas for each in delta.scored],
        [
            CallPart(index, "".join(part.arguments for part in parts), parts[0].name, parts[0].id)
            for index, parts in calls.items()
        ],
        deltas[-1].finish,
    )


def _call(part: CallPart) -> Json:
    if part.name is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": part.id, "type": "function", "function": function}


def _finite(logprob: float) -> float:
    return float(logprob) if math.isfinite(logprob) else _IMPOSSIBLE
