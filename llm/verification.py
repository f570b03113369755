"""Verifying a language model's step: a prefill, and then some tokens decoded one by one."""

from numbers import Integral
from pathlib import Path

import numpy as np

from meshloom.core.errors import ModelError
from meshloom.driver.options import CompileOptions, Progress
from meshloom.inspection.verify.verdict import Verdict
from meshloom.inspection.verify.verification import Verification
from meshloom.llm.language_model import MAX_SLOTS, LanguageModel
from meshloom.llm.step_inputs import Row, step_inputs
from meshloom.runtime.saved.folder import is_saved

_TOKENS, _DECODED = 16, 2


def verify_language_model(
    verification: Verification,
    name: str,
    prompt: object,
    options: CompileOptions,
    progress: Progress,
    context: int | None = None,
) -> Verdict:
    """`prompt` is text, tokens, or how many to draw."""
    if is_saved(Path(name)):
        raise ModelError(
            f"{name} is a saved program, which has no wide weights to compare with; "
            "verify the model that it came from"
        )
    model = LanguageModel(name, progress)
    tokens = _tokens(model, _TOKENS if prompt is None else prompt, verification.seed)
    compilation = model.compilation(model.context_for(tokens, 0, context, MAX_SLOTS), options)
    decoder, first = compilation.decoder, max(len(tokens) - _DECODED, 1)
    rows = Row(0, 0, tokens[:first], length=len(tokens)).chunks(decoder.chunk or first)
    rows += Row(0, first, tokens[first:]).chunks(1)
    calls = [list(step_inputs(decoder, [row]).values()) for row in rows]
    # Only the logits count: the least rounding can tip the choice between two tokens.
    return verification.verdict(compilation, lambda _: calls, count=1)


def _tokens(model: LanguageModel, prompt: object, seed: int) -> list[int]:
    if isinstance(prompt, str):
        return model.tokenizer.encode(prompt)
    if isinstance(prompt, int) and prompt > 0:
        return list(np.random.default_rng(seed).integers(model.vocabulary, size=prompt).tolist())
    given = np.atleast_1d(np.squeeze(np.array(prompt, object)))
    if given.ndim != 1 or not all(isinstance(token, Integral) for token in given):
        raise ModelError("inputs: a language model takes a text, or one row of token ids")
    return list(map(int, given))
