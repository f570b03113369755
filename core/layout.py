"""Which elements of a placed tensor each worker holds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from meshloom.core.errors import ShardingError
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Cut, Entry, Placement, R, Segment, Shard, format_placement
from meshloom.core.sizes import Expr, Shape, Size, evaluate, format_shape


@dataclass(frozen=True)
class DimSplit:
    """How one dimension is divided. Mesh axes that shard it act as one, the first outermost."""

    cut: Cut
    worker: Size
    workers: int
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """A global shape placed on a mesh. Build one with `place`, so that equal ones compare equal."""

    shape: Shape
    mesh: Mesh
    placement: Placement

    def __str__(self) -> str:
        return format_placement(self.placement)

    def division(self, dim: int) -> DimSplit | None:
        axes = tuple(
            axis
            for axis, entry in enumerate(self.placement)
            if isinstance(entry, Shard) and entry.dim == dim
        )
        if not axes:
            return None
        entry = self.placement[axes[0]]
        assert isinstance(entry, Shard)
        return DimSplit(
            entry.cut or Cut((Segment(self.shape[dim]),)), *self.mesh.joined(axes), axes
        )

    @cached_property
    def local_shape(self) -> Shape:
        """The shape of one worker's shard, in terms of its coordinates."""
        divisions = map(self.division, range(len(self.shape)))
        return tuple(
            size if part is None else part.cut.held(part.worker, part.workers)
            for size, part in zip(self.shape, divisions, strict=True)
        )

    def ranges(self, values: Mapping[Expr, int]) -> list[list[range]]:
        """For each dimension, the global indices that a worker holds, in local order.

        `values` gives the symbols and the worker's `Mesh.rank_values`.
        """
        result = []
        for dim, size in enumerate(self.shape):
            part = self.division(dim)
            if part is None:
                result.append([range(evaluate(size, values))])
                continue
            held, start = [], 0
            for segment in part.cut.segments * evaluate(part.cut.repeat, values):
                first = start + evaluate(segment.first(part.worker, part.workers), values)
                count = evaluate(segment.held(part.worker, part.workers), values)
                held.append(range(first, first + count))
                start += evaluate(segment.length, values)
            result.append(held or [range(0)])
        return result

    def with_entry(self, position: int, entry: Entry) -> Layout:
        """This layout with another entry on one mesh axis."""
        entries = (*self.placement[:position], entry, *self.placement[position + 1 :])
        return place(self.shape, self.mesh, entries)


@lru_cache(maxsize=1 << 12)
def place(shape: Shape, mesh: Mesh, placement: Placement = (R,)) -> Layout:
    """Checks that the placement fits, and makes it canonical. A single `R` fits any mesh."""
    if placement == (R,):
        placement = (R,) * len(mesh.axes)
    text = format_placement(placement)
    if len(placement) != len(mesh.axes):
        raise ShardingError(
            f'"{text}" does not fit the mesh ({str(mesh) or "one worker"}): '
            "it needs one entry for each mesh axis"
        )
    entries: list[Entry] = []
    for entry, size in zip(placement, mesh.shape, strict=True):
        if isinstance(entry, Shard):
            if entry.dim >= len(shape):
                raise ShardingError(
                    f'"{text}" does not fit the shape {format_shape(shape)}: '
                    f"there is no dimension {entry.dim}"
                )
            entry = _canonical(entry, shape[entry.dim], mesh, placement)
        entries.append(entry if size > 1 else R)
    return Layout(shape, mesh, tuple(entries))


def _canonical(entry: Shard, length: Size, mesh: Mesh, placement: Placement) -> Entry:
    text = format_placement(placement)
    sharing = [
        (other, size)
        for other, size in zip(placement, mesh.shape, strict=True)
        if isinstance(other, Shard) and other.dim == entry.dim
    ]
    if any(other != entry for other, _ in sharing):
        raise ShardingError(f'"{text}" cuts dimension {entry.dim} in two different ways')
    plain = Cut((Segment(length),))
    cut = entry.cut or plain
    if cut.length != length:
        raise ShardingError(
            f'"{text}" does not fit: it cuts {cut.length} elements, '
            f"and dimension {entry.dim} has {length}"
        )
    canonical = cut.canonical(math.prod(size for _, size in sharing))
    return R if canonical is None else Shard(entry.dim, None if canonical == plain else canonical)
