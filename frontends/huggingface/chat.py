"""A model's chat template, in which the text of a message stays text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeGuard

from meshloom.core.errors import ModelError
from meshloom.frontends.failures import reported

Objects = Sequence[Mapping[str, Any]]

_SAMPLE = "sample_text"
_REFUSED = "the chat template cannot take the conversation"


class ChatTemplate:
    """Of one of transformers' tokenizers. Its *control tokens* mark the turns: they are the special
    tokens, and the other added tokens that the template writes.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ModelError("the model has no chat template, so it can only continue plain text")
        self._tokenizer = tokenizer
        source = f"{tokenizer.chat_template} {tokenizer.chat_control_tokens}"
        self._controls = {
            token: each.content
            for token, each in tokenizer.added_tokens_decoder.items()
            if each.content.strip() and (each.special or each.content in source)
        }
        texts = sorted(self._controls.values(), key=len, reverse=True)
        whole, first = ("|".join(map(re.escape, each)) for each in (texts, {t[0] for t in texts}))
        self._starts = re.compile(f"({whole})|{first}" if texts else "(?!)")
        # Some templates of multimodal models write nothing for a content that is not a list.
        # Others would write a list as Python shows it.
        self._adapted: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict
        plain, in_parts = map(self._sample, (_SAMPLE, [{"type": "text", "text": _SAMPLE}]))
        if plain != in_parts:
            self._adapted = _in_parts if _SAMPLE in in_parts and _SAMPLE not in plain else _joined

    def render(self, messages: Objects, tools: Objects | None = None, opens: bool = True) -> str:
        """With `opens`, the text leads up to the reply."""
        with reported(_REFUSED):
            return str(self._apply(messages, tools, add_generation_prompt=opens, tokenize=False))

    def encode(self, messages: Objects, tools: Objects | None = None) -> list[int]:
        """The tokens that lead up to the reply. Only the template can write a control token.

        Transformers encodes one as text where a value holds all of it. It could still come from a
        key, from two texts that the template joins, or from the tokenizer's normalisation. So the
        count of them is compared with that for a copy in which nothing could start one.
        """
        given = [list(messages), tools and list(tools)]
        tokens, harmless = self._encode(*given), self._harmless(given)
        if harmless != given:
            forged = self._count(tokens) - self._count(self._encode(*harmless))
            for text in forged:
                raise ModelError(f"the conversation would forge the template's token {text}")
        return tokens

    def check_roles(self, messages: Objects) -> None:
        """Many templates write nothing for a role that they do not know."""
        roles = sorted({message["role"] for message in messages} - {"user", "assistant"})
        marks = {role: f"{_SAMPLE}_{number}_" for number, role in enumerate(roles)}
        marked = [{**m, "content": marks[m["role"]]} if m["role"] in marks else m for m in messages]
        text = self.render(marked) if marks else ""
        for role in (role for role, mark in marks.items() if mark not in text):
            raise ModelError(f'the chat template leaves out the messages with the role "{role}"')

    @cached_property
    def _escapes(self) -> bool:
        """A tokenizer with code of its own may not encode control tokens as text when asked."""
        texts = _SAMPLE, _SAMPLE + next(iter(self._controls.values()))
        with suppress(ModelError):
            plain, marked = (self._encode([{"role": "user", "content": t}], None) for t in texts)
            return self._count(marked) == self._count(plain)
        return False

    def _sample(self, content: object) -> str:
        with suppress(ModelError):
            return self.render([{"role": "user", "content": content}])
        return ""

    def _apply(self, messages: Objects, tools: Objects | None, **options: bool) -> Any:
        adapted = list(map(self._adapted, messages))
        return self._tokenizer.apply_chat_template(adapted, tools=tools, **options)

    def _encode(self, messages: Any, tools: Any) -> list[int]:
        with reported(_REFUSED):
            options = {"add_generation_prompt": True, "sanitize_control_tokens": True}
            return list(self._apply(messages, tools, **options)["input_ids"])

    def _count(self, tokens: Sequence[int]) -> Counter[str]:
        return Counter(self._controls[token] for token in tokens if token in self._controls)

    def _harmless(self, given: Any, is_key: bool = False) -> Any:
        """Whole control tokens stay in values, since a template may act on them."""
        if isinstance(given, Mapping):
            return {self._harmless(key, True): self._harmless(each) for key, each in given.items()}
        if isinstance(given, list | tuple):
            return list(map(self._harmless, given))
        if not isinstance(given, str):
            return given

        def replaced(found: re.Match[str]) -> str:
            stays = found[1] and not is_key and self._escapes
            return found[0] if stays else f"_{found[0].encode().hex()}"

        return self._starts.sub(replaced, unicodedata.normalize("NFKC", given))


def _joined(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not is_text_in_parts(parts := message.get("content")):
        return message
    return {**message, "content": "".join(part["text"] for part in parts)}


def is_text_in_parts(content: object) -> TypeGuard[Objects]:
    return isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    )


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(text := message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}
