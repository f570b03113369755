"""Whole weights again, from the shards that the workers hold, one weight at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.executable import Executable, Read, Recipe, Transform, reads
from meshloom.core.quantization import WORD_BITS
from meshloom.core.sizes import evaluate_shape
from meshloom.runtime.arrays import Array
from meshloom.runtime.shard_map import ShardMap, is_replica
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.runtime.weights.loader import check_weights, follow, pack_weight
from meshloom.runtime.weights.packing import BitFields, from_panels, nibbles
from meshloom.runtime.weights.safetensors_file import METADATA, file_chunks

Resident: TypeAlias = Callable[[int, Sequence[int]], Mapping[int, Array]]
"""Given a weight's position and some workers, the shard that each of them holds."""


def resident_from(executable: Executable, weights: Weights) -> Resident:
    """What workers would hold, without starting any."""
    check_weights(executable, weights)

    def shards(position: int, workers: Sequence[int]) -> dict[int, Array]:
        recipe = executable.weights[position].recipe
        parcels = pack_weight(executable, position, weights, workers)
        return {worker: follow(recipe, parcel) for worker, parcel in parcels.items()}

    return shards


def as_held(executable: Executable) -> Executable:
    """The executable with each read in the type that the workers hold, and under its own name.

    Equal reads, as of a weight that two stages hold, keep one name.
    """
    taken: dict[str, Read | None] = {METADATA: None}

    def rewritten(recipe: Recipe, dtype: DType, bits: int = 0) -> Recipe:
        if isinstance(recipe, Transform):
            if recipe.step == "words":
                dtype, bits = DType.I8, int(recipe.arguments[0])
            inputs = tuple(rewritten(source, dtype, bits) for source in recipe.inputs)
            return inputs[0] if recipe.step == "cast" else replace(recipe, inputs=inputs)
        read = replace(recipe, dtype=dtype, quantized=None, bits=bits)
        while taken.setdefault(read.name, read) != read:
            read = replace(read, name=f"{read.name}'")
        return read

    weights = (
        replace(each, recipe=rewritten(each.recipe, executable.tensors[each.tensor].dtype))
        for each in executable.weights
    )
    return replace(executable, weights=tuple(weights))


def held_wholes(
    executable: Executable, resident: Resident, position: int
) -> Iterator[tuple[Read, Array]]:
    """The whole tensors that a resident is made of, in the type that the workers hold."""
    recipe, tensor = (weight := executable.residents[position]).recipe, weight.tensor
    holders = {
        read: [w for w in range(read.layout.mesh.size) if not is_replica(read.layout, w)]
        for read in reads(recipe)
    }
    stage, ranks = executable.holders(tensor), sorted(set().union(*holders.values()))
    held = resident(position, [stage[rank] for rank in ranks])
    shards = {rank: dict(_undo(recipe, held[stage[rank]], rank)) for rank in ranks}
    del held  # Unpacking has copied it.
    for read, workers in holders.items():
        yield (
            read,
            ShardMap(read.layout, read.dtype, {}).assemble({w: shards[w][read] for w in workers}),
        )


def checkpoint_chunks(executable: Executable, resident: Resident) -> Iterator[bytes | memoryview]:
    """A safetensors file from which an executable `as_held` loads the same shards."""

    def wholes() -> Iterator[Array]:
        written: set[Read] = set()
        for position in range(len(executable.weights)):
            for read, whole in held_wholes(executable, resident, position):
                if read not in written:
                    written.add(read)
                    yield nibbles(whole) if read.bits else whole
                del whole  # Before the next is made.

    tensors = {
        read.name: (evaluate_shape(read.source[1], {}), DType.U8 if read.bits else read.dtype)
        for weight in executable.weights
        for read in reads(weight.recipe)
    }
    return file_chunks(tensors, wholes())


def _undo(recipe: Recipe, shard: Array, worker: int) -> Iterator[tuple[Read, Array]]:
    if isinstance(recipe, Read):
        yield recipe, shard
        return
    if recipe.step == "transpose":
        parts = [shard.transpose(np.argsort(recipe.arguments))]
    elif recipe.step == "panels":
        parts = [from_panels(shard, int(recipe.arguments[0]), _shape(recipe.inputs[0], worker))]
    elif recipe.step == "words":
        values = BitFields(shard.ndim - 1, int(recipe.arguments[0])).values(shard)
        parts = [values[..., : _shape(recipe.inputs[0], worker)[-1]]]
    else:
        assert recipe.step == "concatenate", f"{recipe.step} cannot be undone"
        axis = int(recipe.arguments[0])
        lengths = [_shape(source, worker)[axis] for source in recipe.inputs]
        parts = np.split(shard, np.cumsum(lengths[:-1], dtype=int), axis)
    for source, part in zip(recipe.inputs, parts, strict=True):
        yield from _undo(source, part, worker)


def _shape(recipe: Recipe, worker: int) -> list[int]:
    if isinstance(recipe, Read):
        layout = recipe.layout
        return list(evaluate_shape(layout.local_shape, layout.mesh.rank_values(worker)))
    shape, *others = (_shape(source, worker) for source in recipe.inputs)
    if recipe.step == "transpose":
        return [shape[int(dim)] for dim in recipe.arguments]
    if recipe.step == "words":
        return [*shape[:-1], -(shape[-1] * int(recipe.arguments[0]) // -WORD_BITS)]
    axis = int(recipe.arguments[0])
    shape[axis] += sum(other[axis] for other in others)
    return shape
