"""Between text and a model's tokens."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from meshloom.core.errors import ModelError
from meshloom.core.file_kinds import VOCABULARIES, mistaken_for
from meshloom.frontends.failures import reported
from meshloom.frontends.huggingface.chat import ChatTemplate, is_text_in_parts

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_METHODS = ("__call__", "encode", "_encode_plus", "decode", "_decode", "apply_chat_template")

FILES = (*VOCABULARIES, "*.json", "merges.txt", "*.jinja", "additional_chat_templates/*")
"""Globs of all that a tokenizer may be read from."""


class Tokenizer:
    """From a model's folder, or from another's `data`, which is read without PyTorch.

    `data` is JSON, or nothing for a tokenizer that needs code of its own.
    """

    def __init__(self, source: Path | bytes, trusts_code: bool = False) -> None:
        self._tokenizer: Any
        self.data: bytes | None
        if isinstance(source, bytes):
            with reported("cannot read the saved tokenizer"):
                data = json.loads(source)
                self.data = source
                self._tokenizer = transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
                    tokenizer_object=tokenizers.Tokenizer.from_str(data["tokenizer"]),
                    chat_template=data["chat_template"],
                    split_special_tokens=data["split_special_tokens"],
                    chat_control_tokens=data.get("chat_control_tokens"),
                    **data["special_tokens"],
                )
            return
        # Without its files, transformers would make a tokenizer that knows no words.
        if not any(any(source.glob(files)) for files in VOCABULARIES):
            raise ModelError(f"{source} has no tokenizer: tokenizer.json is missing")
        for file in (file for files in FILES for file in source.glob(files)):
            if file.stem in ("tokenizer", "vocab", "spiece") and (kind := mistaken_for(file)):
                raise ModelError(f"{file} {kind}")
        with reported(f"cannot read the tokenizer in {source}"):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=trusts_code
            )
            self.data = _as_data(self._tokenizer)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    @property
    def added_tokens(self) -> Mapping[int, tokenizers.AddedToken]:
        return dict(self._tokenizer.added_tokens_decoder)

    def spellings(self) -> dict[int, str]:
        """Each token as the vocabulary has it, which is not always as it decodes."""
        return {token: text for text, token in self._tokenizer.get_vocab().items()}

    def definition(self) -> str | None:
        """As in tokenizer.json, unless it is written in Python."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        return None if backend is None else str(backend.to_str())

    def encode(self, text: str | Sequence[Mapping[str, Any]], *, chat: bool = False) -> list[int]:
        """With `chat`, the text is a user's message. It, or a list of messages with a `role` and
        a `content`, goes through the chat template, and the tokens lead up to the reply. A
        special token in a message is only text.
        """
        if isinstance(text, str) and not chat:
            with reported("cannot tokenise the prompt"):
                return list(self._tokenizer.encode(text))
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        if not isinstance(messages, Sequence) or not all(map(_is_message, messages)):
            raise ModelError('a conversation is a list of {"role": ..., "content": ...}')
        for kind in (kind for message in messages for kind in _kinds(message) if kind != "text"):
            raise ModelError(f'a message has a part of the type "{kind}"; only text is supported')
        for number in (n for n, message in enumerate(messages, 1) if not _has_text(message)):
            raise ModelError(f'the "content" of message {number} is no text')
        self.chat_template.check_roles(messages)
        return self.chat_template.encode(messages)

    def offsets(self, text: str) -> list[int]:
        """For each token of a text, the number of characters before it."""
        with reported("cannot find the tokens' places in the prompt"):
            spans = self._tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
        # Some tokenizers leave a leading space out of the span, and the tokens they add have none.
        ends = [0, *accumulate((end for _, end in spans), max)]
        return [min(a, end) if a < b else end for (a, b), end in zip(spans, ends, strict=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are left out."""
        with reported("cannot decode the tokens"):
            return self._decode(tokens)

    def continuation(self, prompt: Sequence[int], stops: Sequence[str] = ()) -> Continuation:
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise ModelError(f"stop: expected texts that are not empty, not {stops!r}")
        added = self._tokenizer.added_tokens_decoder.items() if stops else ()
        hidden = {
            token: each.content
            for token, each in added
            if any(each.content in stop for stop in stops) and not self._decode([token])
        }
        return Continuation(self._decode, prompt, stops, hidden)

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that `tokens` add to `prompt`, in pieces that never split a character."""
        text = self.continuation(prompt)
        yield from filter(None, map(text.add, tokens))
        yield from filter(None, [text.add(is_last=True)])

    def _decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text


class Continuation:
    """The text that new tokens add to a prompt, up to the first of `stops`.

    `hidden` has the text of special tokens, which a stop may hold but the result does not.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str],
        hidden: Mapping[int, str],
    ) -> None:
        self._decode, self.stops, self._hidden = decode, stops, hidden
        self._before, self._pending = list(prompt), list[int]()
        self._held: list[tuple[str, bool]] = []
        self.is_stopped = False

    def add(self, token: int | None = None, *, is_last: bool = False) -> str:
        """The text that is now certain. Half a character, or the start of a stop, has to wait.

        A token's text depends on what precedes it, so each piece is decoded behind the one before.
        """
        self._pending += [] if token is None else [token]
        before, whole = self._decode(self._before), self._decode(self._before + self._pending)
        # A prompt of ids may end within a character. Each of its bytes may have had a replacement.
        completes = before.endswith(_INCOMPLETE) and not whole.startswith(before)
        piece = whole[min(len(before), len(whole)) - 1 if completes else len(before) :]
        special = "" if token is None else self._hidden.get(token, "")
        letters = [*self._held, *((c, True) for c in piece), *((c, False) for c in special)]
        text = "".join(letter for letter, _ in letters)
        if found := [at for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.is_stopped, end = True, min(found)
        elif is_last:
            end = len(text)
        elif not special and (not piece or piece.endswith(_INCOMPLETE)):
            return ""
        else:
            stops = self.stops
            starts = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in stops))
            end = next(starts, len(text))
            self._held = letters[end:]
            if piece:
                self._before, self._pending = self._before * completes + self._pending, []
        return "".join(letter for letter, is_shown in letters[:end] if is_shown)


def _kinds(message: Mapping[str, Any]) -> list[object]:
    """The types of the parts of its content."""
    parts = message.get("content")
    listed = parts if isinstance(parts, list | tuple) else ()
    return [part.get("type", "text") for part in listed if isinstance(part, Mapping)]


def _has_text(message: Mapping[str, Any]) -> bool:
    """A template would write anything else as Python shows it. A tool's result may be JSON."""
    if (content := message.get("content")) is None:
        return bool(message.get("tool_calls"))
    return isinstance(content, str) or is_text_in_parts(content) or message["role"] == "tool"


def _is_message(message: object) -> bool:
    """A message that calls a tool may have no content."""
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        return False
    return "content" in message or "tool_calls" in message


def _as_data(tokenizer: Any) -> bytes | None:
    """Transformers corrects a tokenizer's files by the model's class and name, so this is of the
    tokenizer that it made of them.
    """
    plain = transformers.PreTrainedTokenizerFast
    if any(getattr(type(tokenizer), name, None) is not getattr(plain, name) for name in _METHODS):
        return None
    data = {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "split_special_tokens": tokenizer.split_special_tokens,
        "chat_template": tokenizer.chat_template,
        "chat_control_tokens": tokenizer.chat_control_tokens,
        "special_tokens": tokenizer.special_tokens_map,
    }
    return json.dumps(data).encode()
