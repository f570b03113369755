"""Between text and a model's tokens."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers

from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch.failures import reported

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        # Without its files, transformers would make a tokenizer that knows no words.
        if not any(any(folder.glob(files)) for files in ("tokenizer.json", "vocab.*", "*.model")):
            raise ModelError(f"{folder} has no tokenizer: tokenizer.json is missing")
        with reported(f"cannot read the tokenizer in {folder}"):
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        """With `chat`, the text is a user's message, and the tokens lead up to the reply."""
        if chat and not self._tokenizer.chat_template:
            raise ModelError("the model has no chat template, so it can only continue plain text")
        with reported("cannot tokenise the prompt"):
            if not chat:
                return list(self._tokenizer.encode(text))
            messages = [{"role": "user", "content": text}]
            encoded = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            return list(encoded["input_ids"])

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that `tokens` add to `prompt`, in pieces that never split a character.

        A token's text depends on what precedes it, so each piece is decoded behind the one before.
        """
        context, pending, piece = list(prompt), [], ""
        for token in tokens:
            pending.append(token)
            piece = self._decode(context + pending)[len(self._decode(context)) :]
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                context, pending, piece = pending, [], ""
        if piece:
            yield piece

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
