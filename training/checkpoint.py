"""A run's folder: a saved program with every tensor whole, and its source for other meshes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from meshloom.core.errors import Error, ModelError
from meshloom.runtime.saved.compiled import Compiled, read_saved
from meshloom.runtime.saved.encoding import Decoding, Encoding, UnknownFieldError
from meshloom.runtime.saved.folder import check_destination, write_folder
from meshloom.runtime.saved.source_paths import module_without_folders, without_folders
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.training.run import Position, Setup


@dataclass(frozen=True)
class Source:
    """What the step was compiled from: the forward function as text, and the user's arguments."""

    forward: str
    setup: Setup
    shard: Any
    memory_limit: int | None


@dataclass(frozen=True)
class Run:
    """`rates` has the options of each parameter group."""

    compiled: Compiled
    source: Source
    position: Position
    rates: Sequence[Mapping[str, Any]]


def write_run(folder: Path, run: Run, tensors: Iterable[bytes | memoryview]) -> None:
    """`tensors` is a safetensors file. Until all is written, the folder holds what it held."""
    check_destination(folder)
    compiled, source, encoding = run.compiled, run.source, Encoding({})
    executable = without_folders(compiled.description.executable)
    compiled = replace(compiled, module=module_without_folders(compiled.module))
    described = {
        "setup": encoding.fields(source.setup),
        "position": encoding.fields(run.position),
        "rates": run.rates,
        "shard": source.shard,
        "memory_limit": source.memory_limit,
    }
    parts = compiled.changed(executable=executable).parts()
    parts["training.json"] = [json.dumps(described).encode()]
    parts["forward.mlir"] = [module_without_folders(source.forward).encode()]
    parts["weights.safetensors"] = tensors
    try:
        write_folder(folder, parts)
    except OSError as error:
        raise ModelError(f"cannot save to {folder}: {error.strerror}") from None


def read_run(folder: Path) -> tuple[Run, Weights]:
    compiled, values, files = read_saved(folder)
    decoding = Decoding({})
    try:
        data = json.loads(files["training.json"].read_bytes())
        setup = decoding.build(data["setup"], Setup)
        forward = files["forward.mlir"].read_bytes().decode()
        source = Source(forward, setup, data["shard"], data["memory_limit"])
        return Run(
            compiled, source, decoding.build(data["position"], Position), data["rates"]
        ), values
    except UnknownFieldError as error:
        raise ModelError(
            f"{folder} was saved by a newer Meshloom: this one does not know {error}; upgrade it"
        ) from None
    except (Error, ValueError, TypeError, LookupError, AttributeError) as error:
        raise ModelError(f"the training run {folder} is damaged: {error}") from None
