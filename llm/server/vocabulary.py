"""The bytes of each token, which log-probabilities name and grammars match."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from llguidance import LLTokenizer, TokenizerWrapper

from meshloom.frontends.huggingface import Tokenizer


class Vocabulary:
    """Of a model with `size` logits, which may be more than its tokenizer has tokens.

    A special token has no text in an answer, and so no grammar allows it. The exceptions are those
    in `markup`, with which the model writes a tool call: they count as their text.
    """

    def __init__(
        self, tokenizer: Tokenizer, size: int, stop_tokens: Collection[int], markup: str = ""
    ) -> None:
        spellings, added, plain = tokenizer.spellings(), tokenizer.added_tokens, None
        if (definition := tokenizer.definition()) is not None:
            # It takes only tokenizers that can write any bytes, as a grammar may need.
            with suppress(ValueError):
                plain = LLTokenizer(definition, eos_token=0, slices=[])

        def piece(token: int) -> bytes:
            if token in added:
                return str(added[token].content).encode()
            if plain is not None and token in spellings:
                return plain.decode_bytes([token])
            return spellings.get(token, "").replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

        self.pieces = list(map(piece, range(size)))
        self.longest = max(map(len, self.pieces))
        special = (t for t, each in added.items() if each.special and each.content not in markup)
        self._hidden = frozenset([*special, *stop_tokens])
        self.for_grammars: LLTokenizer | None = None
        if plain is not None and stop_tokens:
            table = _Table(plain, self.pieces, self._hidden, min(stop_tokens))
            self.for_grammars = LLTokenizer(TokenizerWrapper(table), eos_token=sorted(stop_tokens))

    def name(self, token: int) -> str:
        """A part of a character is spelled as OpenAI spells it, so that names stay distinct."""
        try:
            return self.pieces[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.pieces[token])

    def shown(self, token: int) -> bytes:
        """What the token adds to an answer."""
        return b"" if token in self._hidden else self.pieces[token]

    def decode(self, tokens: Sequence[int]) -> str:
        """Exactly the text that a grammar has matched."""
        return b"".join(map(self.shown, tokens)).decode(errors="replace")


class _Table:
    """A tokenizer in the form that llguidance wraps."""

    bos_token_id = None

    def __init__(
        self, plain: LLTokenizer, pieces: list[bytes], hidden: frozenset[int], end: int
    ) -> None:
        self._plain, self._hidden = plain, hidden
        self.tokens, self.special_token_ids, self.eos_token_id = pieces, sorted(hidden), end

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for a text that the grammar leaves no choice about."""
        tokens: list[int] = []
        for token in self._plain.tokenize_bytes(text, parse_special=True):
            if token in self._hidden:
                tokens += self._plain.greedy_tokenize(self.tokens[token].decode())
            else:
                tokens.append(token)
        return tokens
