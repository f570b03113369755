"""Verifying a language model's step: a prefill, and then some tokens decoded one by one.

The same text is then decoded from further back, for the logits of more positions.
"""

from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.core.errors import ModelError
from meshloom.driver.options import CompileOptions, Progress
from meshloom.frontends.huggingface.eager import Transformers
from meshloom.inspection.verify.verdict import Verdict
from meshloom.inspection.verify.verification import Verification
from meshloom.llm.language_model import LanguageModel
from meshloom.llm.step_inputs import Row, step_inputs
from meshloom.llm.step_options import StepOptions
from meshloom.runtime.arrays import Array
from meshloom.runtime.saved.compiled import Decoder
from meshloom.runtime.saved.folder import is_saved

_TOKENS, _DECODED, _SCORED = 16, 2, 64


def verify_language_model(
    verification: Verification,
    name: str,
    prompt: object,
    options: CompileOptions,
    progress: Progress,
    context: int | None = None,
    **checkpoint: Any,
) -> Verdict:
    """`prompt` is text, tokens, or how many to draw. `checkpoint` is for `LanguageModel`."""
    if is_saved(Path(name)):
        raise ModelError(
            f"{name} is a saved program, which has no wide weights to compare with; "
            "verify the model that it came from"
        )
    model = LanguageModel(name, progress, **checkpoint)
    tokens = _tokens(model, _TOKENS if prompt is None else prompt, verification.seed)
    compilation = model.compilation(StepOptions(model.context_for(tokens, 0, context)), options)
    decoder = compilation.decoder
    first, again = (_rows(decoder, tokens, count) for count in (_DECODED, _SCORED))
    given = _source(decoder, tokens, verification.seed)
    calls = [list(step_inputs(decoder, [row], source=given).values()) for row in first + again]
    ends = [row.start + len(row.tokens) for row in first + again]
    reference = Transformers(model.files, tokens, ends, given)
    return verification.of_step(compilation, calls, reference, len(first))


def _source(decoder: Decoder, tokens: list[int], seed: int) -> Array | None:
    """What an encoder takes: the same tokens, or noise for a recording's features."""
    if decoder.source:
        return np.random.default_rng(seed).standard_normal(decoder.source, np.float32)
    return None if decoder.source is None else np.array(tokens, np.int64)


def _rows(decoder: Decoder, tokens: list[int], decoded: int) -> list[Row]:
    """A step for each of the last `decoded` tokens, after a prefill of the rest."""
    first = max(len(tokens) - decoded, 1)
    rows = Row(0, 0, tokens[:first], length=len(tokens)).chunks(decoder.chunk or first)
    return rows + Row(0, first, tokens[first:], length=len(tokens)).chunks(1)


def _tokens(model: LanguageModel, prompt: object, seed: int) -> list[int]:
    if isinstance(prompt, str):
        return model.tokenizer.encode(prompt)
    if isinstance(prompt, int) and prompt > 0:
        return list(np.random.default_rng(seed).integers(model.vocabulary, size=prompt).tolist())
    given = np.atleast_1d(np.squeeze(np.array(prompt, object)))
    if given.ndim != 1 or not all(isinstance(token, Integral) for token in given):
        raise ModelError("inputs: a language model takes a text, or one row of token ids")
    return list(map(int, given))
