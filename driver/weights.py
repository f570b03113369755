"""Where a program's weights come from: the caller's `weights`, and then the model."""

import re
import warnings
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError, suggestion
from meshloom.core.executable import reads
from meshloom.core.sizes import Shape
from meshloom.dialects.dist import mesh_of
from meshloom.dialects.recipes import recipe_of
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.relax.types import spec_of
from meshloom.frontends.imported import External, Imported
from meshloom.runtime.arrays import to_numpy
from meshloom.runtime.weights.chains import Chains
from meshloom.runtime.weights.checkpoint import (
    INDEX,
    ArrayWeights,
    Checkpoint,
    Table,
    Weights,
    combine,
)
from meshloom.runtime.weights.file_tensor import File, FileTensor
from meshloom.runtime.weights.loader import faults, refuse

_NAMED = 8
_SCALE = re.compile(r"(?:(.*)[._])?(?:scales?(?:_inv)?|absmax|SCB|zero_point)")
"""The group is the name of the weight, or of its module."""


def _in_memory(arrays: Mapping[str, Any]) -> Weights:
    return ArrayWeights({name: to_numpy(array) for name, array in arrays.items()})


def _own(imported: Imported) -> Weights:
    files = {name: each for name, each in imported.weights.items() if isinstance(each, External)}
    arrays = {name: each for name, each in imported.weights.items() if name not in files}
    stored = {
        name: FileTensor.dense(File.of(e.path, e.status), e.offset, e.shape, e.dtype)
        for name, e in files.items()
    }
    return combine(_in_memory(arrays), Table(stored))


def _open(given: Any, names: Collection[str]) -> Weights:
    if isinstance(given, Mapping) and all(isinstance(name, str) for name in given):
        return _in_memory(given)
    if isinstance(given, Weights):
        return given
    if not isinstance(given, str | PathLike) or given == "" or "\0" in str(given):
        raise ModelError(
            "weights: expected the path of a checkpoint or of chains, or names to arrays"
        )
    path = Path(given).expanduser()
    if path.suffix.lower() == ".json" and not path.name.endswith(INDEX):
        return Chains(path, names)
    return Checkpoint(path)


def meta_weights(imported: Imported) -> list[str]:
    """The weights of a PyTorch model that have no values."""
    given = parameters(entry_function(imported.module)) if imported.convention.from_torch else []
    return [p.name for p in given if p.role == "weight" and p.name not in imported.weights]


def _shapes(imported: Imported) -> dict[str, Shape]:
    mesh, given = mesh_of(imported.module), parameters(entry_function(imported.module))
    recipes = (recipe_of(p, mesh) for p in given if p.role == "weight")
    return dict(read.source for recipe in recipes for read in reads(recipe))


def _given_names(source: Weights, aliases: Mapping[str, str]) -> dict[str, str]:
    """Under which of its names each tied weight is given. One with a chain comes first."""
    ties: dict[str, list[str]] = {}
    for alias, name in aliases.items():
        ties.setdefault(name, [name]).append(alias)

    def merit(name: str) -> tuple[bool, bool]:
        try:
            source[name]
        except ModelError:
            return name in chained, False
        return name in chained, True

    chained = source.chained if isinstance(source, Chains) else ()
    given = {name: [each for each in tied if each in source.names] for name, tied in ties.items()}
    return {name: max(found, key=merit) for name, found in given.items() if found}


def _check_compiled_in(imported: Imported, source: Weights) -> None:
    for name, own in imported.compiled_in.items():
        if name in source.names and not np.array_equal(source[name].read(), own):
            raise ModelError(
                f'weights: "{name}" is compiled in as a constant; change it in the model instead'
            )


def _check_unscaled(imported: Imported, source: Weights, unused: Collection[str]) -> None:
    """A quantised checkpoint's tensors have the right names and shapes, and the wrong values."""
    scales = {found[1] or "": name for name in unused if (found := _SCALE.fullmatch(name))}
    for p in parameters(entry_function(imported.module)):
        if p.role != "weight" or p.name not in source.names or not spec_of(p.value).dtype.is_float:
            continue
        scale = scales.get(p.name) or scales.get(p.name.rpartition(".")[0])
        try:
            is_byte = source[p.name].dtype in (DType.I8, DType.U8)
        except ModelError:
            continue  # It is listed later, with the other faults.
        if is_byte or scale:
            how = f'has the scale "{scale}"' if scale else "holds 8-bit integers"
            raise ModelError(
                f'weights: "{p.name}" {how}, but the model takes plain floats there; '
                "give the weight multiplied out, or a chain of steps that does so"
            )


def find_weights(imported: Imported, given: Any, complete: bool = True) -> Weights:
    """Raises one error that lists every tensor at fault. One that nothing provides is at fault
    only if the weights must be `complete`. A tied weight may be given under any of its names.
    """
    shapes, own = _shapes(imported), _own(imported)
    saved = [
        n for n in (*shapes, *imported.aliases) if n not in imported.unsaved or n not in own.names
    ]
    source = _open({} if given is None else given, saved)
    _check_compiled_in(imported, source)
    others = _given_names(source, imported.aliases)
    kept = {name for name in shapes if name in own.names}.difference(source.names, others)
    if not isinstance(source, Chains):
        known = {*shapes, *imported.aliases, *imported.compiled_in}
        _check_unscaled(imported, source, unused := sorted(set(source.names) - known))
        # A misspelt name would quietly leave the model's own value in place.
        for name in unused:
            if (near := suggestion(name, kept)) or (kept and kept == shapes.keys()):
                raise ModelError(f'weights: the model has no weight "{name}"{near}')
        if unused and complete:
            names = ", ".join(f'"{name}"' for name in unused[:_NAMED])
            more = f" and {len(unused) - _NAMED} more" * (len(unused) > _NAMED)
            warnings.warn(f"weights: the model does not use {names}{more}", stacklevel=3)
    weights = combine(source, own, aliases=others)
    is_file = isinstance(given, str | PathLike) and imported.convention.from_torch
    lacking = [f'"{name}"' for name in saved if name in kept and is_file]
    if found := faults(
        {n: s for n, s in shapes.items() if complete or n in weights.names}, weights
    ):
        refuse(
            [*found, *(f"{name} is missing, so the model's own would be used" for name in lacking)]
        )
    if lacking:
        warnings.warn(f"{given} lacks {', '.join(lacking)}; the model's own are used", stacklevel=3)
    return weights
