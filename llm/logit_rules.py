"""What changes the logits before a token is chosen: penalties, and tokens that are ruled out.

They apply in the order of transformers' logits processors, and to the same effect.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from meshloom.core.errors import ExecutionError, ModelError
from meshloom.runtime.arrays import Array

# These would change the tokens even of greedy decoding. Each has the value that does nothing.
_UNSUPPORTED = {
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "watermarking_config": None,
}

Tokens = Sequence[int]


@dataclass(frozen=True)
class LogitRules:
    """The fields are those of transformers' generation config, and the last two OpenAI's."""

    sequence_bias: Sequence[tuple[Tokens, float]] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Tokens] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    forced_bos_token_id: Tokens = ()
    forced_eos_token_id: Tokens = ()
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @staticmethod
    def of(config: Mapping[str, Any], vocabulary: int) -> LogitRules:
        """From a model's generation config."""
        for key, neutral in _UNSUPPORTED.items():
            if config.get(key) not in (None, neutral):
                raise ModelError(
                    f"the model's generation config has {key} = {config[key]!r:.60}, which is not "
                    "supported; remove it from generation_config.json to generate without it"
                )
        given = {}
        for key in (each.name for each in fields(LogitRules)[:-2]):
            try:
                if config.get(key) is not None:
                    given[key] = _parsed(key, config[key], vocabulary)
            except (TypeError, ValueError):
                raise ModelError(
                    f"the model's generation config cannot have {key} = {config[key]!r:.60}"
                ) from None
        return LogitRules(**given)

    def changed(self, **penalties: object) -> LogitRules:
        """With the caller's penalties, where those are not `None`."""
        given: dict[str, Any] = {key: n for key, n in penalties.items() if n is not None}
        for key, value in given.items():
            least = 0 if key == "repetition_penalty" else -math.inf
            if not (isinstance(value, int | float) and least < value < math.inf):
                kind = "a number above 0" if least == 0 else "a finite number"
                raise ExecutionError(f"{key} must be {kind}, not {value!r}")
        return replace(self, **given)

    def __bool__(self) -> bool:
        return self != LogitRules()

    def apply(
        self, logits: Array, prompt: Tokens, made: Tokens, wanted: int, ends: Collection[int]
    ) -> Array:
        """The scores for the token after `prompt` and `made`, of `wanted` new ones in all."""
        scores, tokens = logits.astype(np.float32), [*prompt, *made]
        for (*before, token), bias in self.sequence_bias:
            scores[token] += bias * _ends_with(tokens, before)
        if (penalty := self.repetition_penalty) != 1:
            seen = scores[tokens]
            scores[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
        if made and (self.presence_penalty or self.frequency_penalty):
            used, counts = np.unique(made, return_counts=True)
            scores[used] -= self.presence_penalty + self.frequency_penalty * counts
        scores[self._banned(tokens, len(made), ends)] = -np.inf
        is_last = len(made) == wanted - 1
        forced = self.forced_bos_token_id if len(tokens) == 1 else ()
        if forced := (self.forced_eos_token_id if is_last else ()) or forced:
            scores[:], scores[list(forced)] = -np.inf, 0
        scores[list(self.suppress_tokens)] = -np.inf
        if len(made) == (len(prompt) == 1 and bool(self.forced_bos_token_id)):
            scores[list(self.begin_suppress_tokens)] = -np.inf
        return scores

    def _banned(self, tokens: list[int], made: int, ends: Collection[int]) -> list[int]:
        banned = [
            token
            for *before, token in self.bad_words_ids
            if _ends_with(tokens, before) and (before or token not in ends)
        ]
        if 0 < (size := self.no_repeat_ngram_size) <= len(tokens):
            runs = np.lib.stride_tricks.sliding_window_view(tokens, size)
            banned += runs[(runs[:, :-1] == runs[-1, 1:]).all(1), -1].tolist()
        least = self.min_new_tokens or self.min_length - (len(tokens) - made)
        return [*banned, *ends] if made < least else banned


def _ends_with(tokens: list[int], ending: list[int]) -> bool:
    return not ending or (len(ending) < len(tokens) and tokens[-len(ending) :] == ending)


def _parsed(key: str, value: Any, vocabulary: int) -> Any:
    def ids(given: Any) -> tuple[int, ...]:
        found = (given,) if isinstance(given, int) else tuple(given)
        if not all(type(token) is int and 0 <= token < vocabulary for token in found):
            raise ValueError
        return found

    def run(given: Any) -> tuple[int, ...]:
        if not (found := ids(given)):
            raise ValueError
        return found

    match key:
        case "sequence_bias":
            return tuple((run(tokens), float(bias)) for tokens, bias in value)
        case "bad_words_ids":
            return tuple(map(run, value))
        case "repetition_penalty" if not 0 < value < math.inf:
            raise ValueError
        case "repetition_penalty":
            return float(value)
        case "no_repeat_ngram_size" | "min_length" | "min_new_tokens":
            return int(value)
        case "suppress_tokens" | "begin_suppress_tokens":
            # Configs list tokens of a larger vocabulary too.
            return ids([token for token in value if 0 <= token < vocabulary])
    return ids(value)
