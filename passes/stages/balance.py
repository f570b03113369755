"""Cutting a sequence of ops into runs of about equal weight, where little crosses."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Item(NamedTuple):
    """An op: the bytes of each weight that it uses, and the stage that it must have, if any."""

    weights: Mapping[Hashable, int]
    stage: int | None


def balance(
    items: Sequence[Item], cut_costs: Sequence[float], count: int
) -> tuple[float, list[int]]:
    """The least cost, and each item's stage. `cut_costs` are before each item, and at the end.

    A stage costs the square of its weight, in units of an even share, and counts a weight once
    however often it uses it. One without weights costs as much as one with them all, so that it is
    used even if that repeats a tied weight. The stages that items must have may not decrease.
    """
    sizes = {weight: nbytes for item in items for weight, nbytes in item.weights.items()}
    share, stages = max(sum(sizes.values()), 1) / count, np.arange(count)
    # best[s, i] is the least cost of giving the first i items to the stages before s.
    best = np.full((count + 1, len(items) + 1), np.inf)
    start = np.zeros(best.shape, int)
    held, earliest, last_use = np.zeros(len(items) + 1), np.zeros(count, int), dict[Hashable, int]()
    best[0, 0] = 0
    for end, cut_cost in enumerate(cut_costs):
        run = np.where(held[: end + 1] > 0, held[: end + 1] ** 2, count**2)
        for stage, first in enumerate(earliest):
            costs = best[stage, first : end + 1] + run[first:]
            # Among equal cuts the last is taken, so that an op stays with what it reads.
            back = costs[::-1].argmin()
            start[stage + 1, end], best[stage + 1, end] = end - back, costs[-1 - back] + cut_cost
        for item in items[end : end + 1]:
            for weight, nbytes in item.weights.items():
                held[last_use.get(weight, -1) + 1 : end + 1] += nbytes / share
                last_use[weight] = end
            if item.stage is not None:
                earliest[stages != item.stage] = end + 1
    chosen: list[int] = []
    for stage in reversed(range(count)):
        end = len(items) - len(chosen)
        chosen = [stage] * (end - start[stage + 1, end]) + chosen
    return float(best[-1, -1]), chosen
