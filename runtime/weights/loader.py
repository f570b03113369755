"""The shard loader: checks a source of weights, and follows a recipe to one worker's shard."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn, TypeAlias

import numpy as np

from meshloom.core.errors import Error, ModelError, suggestion
from meshloom.core.executable import Executable, Read, Recipe, reads
from meshloom.core.sizes import Shape, evaluate_shape, format_shape
from meshloom.runtime.arrays import Array
from meshloom.runtime.shard_map import filler
from meshloom.runtime.weights import packing, steps
from meshloom.runtime.weights.checkpoint import Table, Weights
from meshloom.runtime.weights.quantizing import quantized
from meshloom.runtime.weights.stored import InMemory, Stored

Parcel: TypeAlias = Stored
"""What one worker is to hold of a weight, not yet read. It can be sent to another process."""

STEPS: dict[str, Callable[..., Stored]] = {
    "cast": steps.cast,
    "transpose": lambda tensors, *order: steps.transpose(tensors, order),
    "concatenate": steps.concatenate,
    "panels": packing.panels,
    "words": packing.words,
}
"""The steps that a recipe applies to a worker's shards, with the arguments that the IR gives."""

_REMEDY = 'use a wider precision, or give its name the class "never" in the overrides'
_HINTS = 20
"""For how many missing tensors a near name is sought, which takes time for each pair of names."""


class Presharded(Table, ABC):
    """No whole tensors, but for each worker what it holds. `checksums` are of all their files."""

    checksums: Mapping[str, str]

    @abstractmethod
    def check(self, workers: Sequence[int]) -> None: ...

    @abstractmethod
    def held(self, position: int, worker: int) -> Stored: ...


def check_weights(
    executable: Executable, weights: Weights, workers: Sequence[int] | None = None
) -> None:
    """Raises one error that lists all that `weights` cannot provide to these workers, or to all."""
    if isinstance(weights, Presharded):
        weights.check(range(executable.mesh.size) if workers is None else workers)
    else:
        check_reads((read for each in executable.weights for read in reads(each.recipe)), weights)


def check_reads(needed: Iterable[Read], weights: Weights) -> None:
    check_tensors(dict(read.source for read in needed), weights)


def check_tensors(shapes: Mapping[str, Shape], weights: Weights) -> None:
    if found := faults(shapes, weights):
        refuse(found)


def refuse(found: Sequence[str]) -> NoReturn:
    raise ModelError("\n  ".join(["the weights do not fit the program:", *found]))


def faults(shapes: Mapping[str, Shape], weights: Weights) -> list[str]:
    """A line for each tensor that is missing, cannot be read, or has another shape."""
    found: list[str] = []
    spare = [name for name in weights.names if name not in shapes]
    for name, shape in shapes.items():
        if name not in weights.names:
            hint = suggestion(name, spare) if len(found) < _HINTS else ""
            found.append(f'"{name}" is missing' + hint.replace("\n  ", "; "))
            continue
        try:
            if (stored := weights[name]).shape != tuple(shape):
                wanted = format_shape(shape)
                found.append(f'"{name}" is {steps.describe(stored)}, but must have shape {wanted}')
        except Error as error:
            found.append(str(error))
    return found


def pack_weight(
    executable: Executable, position: int, weights: Weights, workers: Sequence[int] | None = None
) -> dict[int, Parcel]:
    """The parcel of each of these workers, by default all, that holds the weight at `position`."""
    weight = executable.residents[position]
    holders = [w for w in executable.holders(weight.tensor) if workers is None or w in workers]
    if isinstance(weights, Presharded):
        return {worker: weights.held(position, worker) for worker in holders}
    return {
        worker: pack(weight.recipe, weights, executable.rank_in_stage(worker)) for worker in holders
    }


def pack(recipe: Recipe, weights: Weights, rank: int) -> Parcel:
    """Reads nothing, except for a step that needs whole tensors."""
    if not isinstance(recipe, Read):
        if recipe.step not in STEPS:
            raise ModelError(f'there is no load step "{recipe.step}"; there are {", ".join(STEPS)}')
        inputs = [pack(each, weights, rank) for each in recipe.inputs]
        return STEPS[recipe.step](inputs, *recipe.arguments)
    layout = recipe.layout
    ranks, stored = layout.mesh.rank_values(rank), weights[recipe.source[0]]
    if recipe.quantized:
        return quantized(stored, recipe.quantized, layout.ranges(ranks))
    if recipe.bits:
        *rows, length = evaluate_shape(layout.shape, {})
        stored = packing.Unpacked(
            stored, packing.BitFields(len(rows), recipe.bits), [range(length)]
        )
    if (fill := filler(layout, rank, recipe.dtype)) is not None:
        return InMemory(np.broadcast_to(fill, evaluate_shape(layout.local_shape, ranks)))
    return steps.cast([stored.piece(layout.ranges(ranks))], recipe.dtype.text)


def follow(recipe: Recipe, parcel: Parcel, into: Array | None = None) -> Array:
    """The shard. Making it takes no memory beyond the shard itself and a few blocks."""
    try:
        return parcel.read() if into is None else parcel.read_into(into)
    except OverflowError as error:
        names = " or ".join(dict.fromkeys(f'"{read.source[0]}"' for read in reads(recipe)))
        is_inexact = "no value of" in str(error)
        remedy = "is this the right checkpoint?" if is_inexact else _REMEDY
        raise ModelError(f"the weight {names} {error}; {remedy}") from None
