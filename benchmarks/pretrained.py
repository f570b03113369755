"""Greedy decoding of a real checkpoint, beside transformers' own `generate`."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from meshloom.driver.options import CompileOptions
from meshloom.llm.language_model import LanguageModel
from settings import DEVICE, Figures, Settings

_PROMPT = "Here is a long story about a lighthouse keeper. Once upon a time,"
_TOKENS = 32
_ROUNDS = 5


def _rate(generate: Callable[[int], list[int]], count: int) -> float:
    """The time for one token, which is the prefill's, is subtracted."""
    start = time.perf_counter()
    generate(1)
    middle = time.perf_counter()
    tokens = generate(count)
    return (len(tokens) - 1) / ((time.perf_counter() - middle) - (middle - start))


def measure_pretrained(name: str, settings: Settings) -> Figures:
    """The two take turns, so that a busy spell of the machine slows both."""
    peer: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=settings.dtype)
    peer.to(DEVICE)
    model = LanguageModel(name)
    prompt = model.tokenizer.encode(_PROMPT)

    def theirs(count: int) -> list[int]:
        ids = torch.tensor([prompt], device=DEVICE)
        output = peer.generate(ids, max_new_tokens=count, do_sample=False)
        return list(output[0, len(prompt) :].tolist())

    context = model.context_for(prompt, _TOKENS)
    with model.compile(
        context, CompileOptions(mesh=settings.mesh, precision=settings.precision)
    ) as generator:

        def ours(count: int) -> list[int]:
            return list(generator.generate(prompt, count))

        same = statistics.mean(a == b for a, b in zip(ours(_TOKENS), theirs(_TOKENS), strict=False))
        rounds = [(_rate(ours, _TOKENS), _rate(theirs, _TOKENS)) for _ in range(_ROUNDS)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    return {
        "meshloom": {"tokens/s": own, "over transformers": own / other, "same tokens": same},
        "transformers": {"tokens/s": other},
    }
