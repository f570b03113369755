"""Finding the parts of a graph that repeat, so that one decision serves every layer."""

from collections.abc import Sequence
from typing import Any

_LEAST_DEPTH = 6
_ENOUGH_CLASSES = 600


def _ranks(keys: Sequence[Any]) -> list[int]:
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return [ranks[key] for key in keys]


def fold(labels: Sequence[str], sources: Sequence[Sequence[tuple[int, int]]]) -> list[int]:
    """The class of each vertex. `sources` has the vertex and the result behind each operand.

    Vertices share a class if they look alike as far out as was looked, which is until no class
    splits or there are enough. The numbers do not depend on the order of the vertices.
    """
    readers: list[list[tuple[int, int, int]]] = [[] for _ in labels]
    for reader, operands in enumerate(sources):
        for position, (source, result) in enumerate(operands):
            readers[source].append((reader, position, result))
    classes, count, depth = _ranks(labels), 0, 0
    while count < (count := len(set(classes))) and (
        depth < _LEAST_DEPTH or count < _ENOUGH_CLASSES
    ):
        surroundings = [
            (
                own,
                tuple((classes[source], result) for source, result in before),
                tuple(sorted((classes[reader], *where) for reader, *where in after)),
            )
            for own, before, after in zip(classes, sources, readers, strict=True)
        ]
        classes, depth = _ranks(surroundings), depth + 1
    return classes
