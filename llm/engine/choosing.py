"""Choosing a token on the host, as `add_selection` does on the workers, from changed logits."""

import numpy as np

from meshloom.llm.engine.requests import Logprobs
from meshloom.llm.sampling import Sampling
from meshloom.runtime.arrays import Array

_LOW = (1 << 32) - 1
_NOISE_RANGE = 27
"""Gumbel noise from 32 bits lies between -3.2 and 22.9."""


def choose(scores: Array, sampling: Sampling, position: int, seed: int) -> int:
    """The token for this `position`. Minus infinity rules one out."""
    if not sampling.temperature:
        return int(scores.argmax())
    wide = scores.astype(np.float64)
    ids = np.flatnonzero(wide >= _least(wide, sampling))
    uniform = (_philox(ids, position, seed) + 0.5) / (_LOW + 1)
    return int(ids[(wide[ids] - sampling.temperature * np.log(-np.log(uniform))).argmax()])


def logprobs_of(logits: Array, token: int, alternatives: int) -> Logprobs:
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top: list[int] = []
    if count := min(alternatives, len(logits)):
        ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        top = ids[np.argsort(-logits[ids], kind="stable")[:count]].tolist()
    return Logprobs(float(logprobs[token]), tuple((n, float(logprobs[n])) for n in top))


def _least(scores: Array, sampling: Sampling) -> float:
    """The lowest score that top-k, then top-p, then min-p leave, and that noise could lift."""
    least, best = -np.inf, scores.max()
    if sampling.top_k and sampling.top_k < len(scores):
        least = np.partition(scores, -sampling.top_k)[-sampling.top_k]
    if sampling.top_p:
        falling = np.sort(scores[scores >= least])[::-1]
        mass = np.cumsum(np.exp((falling - best) / sampling.temperature))
        least = falling[np.searchsorted(mass, sampling.top_p * mass[-1])]
    if sampling.min_p:
        least = max(least, best + sampling.temperature * np.log(sampling.min_p))
    return float(max(least, best - _NOISE_RANGE * sampling.temperature))


def _philox(ids: Array, position: int, seed: int) -> Array:
    """The first word of Philox4x32-10, as `relax.philox` gives it."""
    a: Array = ids.astype(np.uint64)
    b, c, d = np.zeros_like(a), np.full_like(a, position), np.zeros_like(a)
    first, second = seed & _LOW, seed >> 32
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = right >> 32 ^ b ^ first, right & _LOW, left >> 32 ^ d ^ second, left & _LOW
        first, second = (first + 0x9E3779B9) & _LOW, (second + 0xBB67AE85) & _LOW
    return a
