"""Judging logits by what they predict. Their norm says little: adding a constant changes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from meshloom.core.convention import Container, Tree
from meshloom.runtime.arrays import Array

_NEAR_TIE = np.log(2)
"""A class that the reference finds at least half as likely as its best is no clear miss."""


@dataclass(frozen=True)
class Predictions:
    """Over `rows` rows of logits, in all calls.

    kl: the mean KL divergence of the program's distribution from the reference's, in nats.
    top1: the share of rows in which both find the same class most likely.
    misses: the share in which the program's class is under half as likely, for the reference, as
        its own. Rounding can tip a near tie, so it is these that are judged.
    """

    rows: int
    kl: float
    top1: float
    misses: float
    max_kl: float
    max_misses: float

    @property
    def passed(self) -> bool:
        return self.kl <= self.max_kl and self.misses <= self.max_misses

    def __str__(self) -> str:
        return (
            f"a KL divergence of {self.kl:.2e} (at most {self.max_kl:g}), and the same top-1 class "
            f"in {self.top1:.0%} of {self.rows} rows, with a clear miss in {self.misses:.0%} "
            f"(at most {self.max_misses:.0%})"
        )


def named_logits(tree: Tree | None, own_name: str = "") -> Iterator[int]:
    """The positions of the results whose names end in "logits"."""
    if isinstance(tree, Container):
        names = [str(key.value) for key in tree.keys] or [""] * len(tree.items)
        for name, item in zip(names, tree.items, strict=True):
            yield from named_logits(item, name)
    elif isinstance(tree, int) and own_name.lower().endswith("logits"):
        yield tree


def _log_probabilities(logits: Array) -> Array:
    rows = logits.astype(np.float64).reshape(-1, logits.shape[-1])
    shifted = rows - rows.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def compare_predictions(
    pairs: Sequence[tuple[Array, Array]], max_kl: float, max_misses: float
) -> Predictions | None:
    """Each pair is the program's logits and the reference's, with classes along the last axis."""
    kl, regret = [], []
    with np.errstate(all="ignore"):
        for actual, wanted in pairs:
            if actual.shape == wanted.shape and actual.size and actual.shape[-1:] > (1,):
                ours, theirs = _log_probabilities(actual), _log_probabilities(wanted)
                terms = np.where(theirs > -np.inf, np.exp(theirs) * (theirs - ours), 0)
                kl += np.nan_to_num(terms.sum(1), nan=np.inf, posinf=np.inf).tolist()
                regret += (theirs.max(1) - theirs[np.arange(len(ours)), ours.argmax(1)]).tolist()
    if not kl:
        return None
    top1, misses = np.mean(np.equal(regret, 0)), np.mean(np.greater(regret, _NEAR_TIE))
    mean = max(float(np.mean(kl)), 0.0)
    return Predictions(len(kl), mean, float(top1), float(misses), max_kl, max_misses)
