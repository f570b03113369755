"""Cutting whole tensors into the workers' shards, and putting shards back together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.layout import Layout
from meshloom.core.placement import Partial, Replicated
from meshloom.core.sizes import Expr, evaluate_shape
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.reductions import identity, reduce_arrays

Ranges: TypeAlias = Sequence[Sequence[range]]
"""For each dimension, the global indices that a worker holds, in local order."""

Dense = TypeVar("Dense", bound=Any)
"""An array or a torch tensor."""


def index_of(ranges: Ranges) -> tuple[Any, ...]:
    """The NumPy index that selects a shard. It gives a view unless a dimension has gaps."""

    def indices(spans: Sequence[range]) -> Array:
        return np.concatenate([np.arange(span.start, span.stop) for span in spans])

    # NumPy pairs up several index arrays, unless they are shaped to broadcast.
    if sum(len(spans) > 1 for spans in ranges) > 1:
        return np.ix_(*map(indices, ranges))
    index = (indices(s) if len(s) > 1 else slice(s[0].start, s[0].stop) for s in ranges)
    return (*index, ...)


def filler(layout: Layout, worker: int, dtype: DType) -> Array | None:
    """What a worker gets in place of its shard, if it is not the first on a partial axis."""
    pairs = zip(layout.placement, layout.mesh.coordinates(worker), strict=True)
    for entry, coordinate in reversed(list(pairs)):
        if isinstance(entry, Partial) and coordinate > 0:
            return np.array(identity(entry.reduction, dtype), numpy_dtype(dtype))
    return None


def is_replica(layout: Layout, worker: int) -> bool:
    """Whether an earlier worker holds the same shard, so that this one need not report it."""
    pairs = zip(layout.placement, layout.mesh.coordinates(worker), strict=True)
    return any(isinstance(entry, Replicated) and coordinate > 0 for entry, coordinate in pairs)


def _empty_array(like: Any, shape: tuple[int, ...]) -> Any:
    return np.empty(shape, like.dtype)


class ShardMap:
    """A layout with its symbols bound: where each worker's shard lies in the whole."""

    def __init__(self, layout: Layout, dtype: DType, symbols: Mapping[Expr, int]) -> None:
        mesh = layout.mesh
        self._layout = layout
        self._shape = evaluate_shape(layout.shape, symbols)
        self._indices = [
            index_of(layout.ranges({**symbols, **mesh.rank_values(worker)}))
            for worker in range(mesh.size)
        ]
        self.is_whole = all(isinstance(entry, Replicated) for entry in layout.placement)
        self._fillers = [filler(layout, worker, dtype) for worker in range(mesh.size)]
        self._partials = {
            axis: entry for axis, entry in enumerate(layout.placement) if isinstance(entry, Partial)
        }

    def cut(self, whole: Dense, worker: int) -> Dense | Array:
        """The worker's shard, or a scalar to fill it with."""
        if self.is_whole:
            return whole
        fill = self._fillers[worker]
        return whole[self._indices[worker]] if fill is None else fill

    def assemble(
        self,
        shards: Mapping[int, Dense],
        empty: Callable[[Dense, tuple[int, ...]], Dense] = _empty_array,
        reduce: Callable[[str, Sequence[Any], Any], None] = reduce_arrays,
    ) -> Dense:
        """The whole, from the shards of the workers that are not replicas."""
        if len(shards) == 1:
            return shards[0]
        mesh = self._layout.mesh
        # One whole tensor for each coordinate on the partial axes, which are then reduced away.
        counts = tuple(mesh.shape[axis] for axis in self._partials)
        stack = empty(shards[0], counts + self._shape)
        for worker, shard in shards.items():
            coordinates = mesh.coordinates(worker)
            layer: tuple[Any, ...] = (*(coordinates[axis] for axis in self._partials), ...)
            stack[layer][self._indices[worker]] = shard
        for depth, entry in reversed(list(enumerate(self._partials.values()))):
            parts = [stack[(*[slice(None)] * depth, i, ...)] for i in range(counts[depth])]
            stack = empty(stack, parts[0].shape)
            reduce(entry.reduction, parts, stack)
        return stack
