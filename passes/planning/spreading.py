"""Which weights are so large that the planner must shard them."""

import statistics
from itertools import accumulate

from meshloom.passes.planning.space import Space


def large_size(space: Space) -> float:
    """Half the median matrix, leaving out the smallest that are together 1% of the bytes.

    Dividing so many bytes of weights is worth one collective.
    """
    weights = [site for site in space.sites if site.kind.holds == "weight"]
    matrices = [s for s in weights if sum(n != 1 for n in s.kind.specs[-1].shape) > 1] or weights
    sizes = sorted(site.nbytes for site in matrices for _ in site.members)
    least = sum(sizes) / 100
    kept = [size for size, total in zip(sizes, accumulate(sizes), strict=True) if total >= least]
    return max(statistics.median_low(kept or [0]), 1) / 2


def spreading_axes(space: Space) -> list[int]:
    """A mesh axis that is meant for the batch need not divide weights, if another can."""
    others = [axis for axis in space.axes if space.mesh.axes[axis] != "dp"]
    return [axis for axis in others if axis not in space.batch_axes] or others or space.axes
