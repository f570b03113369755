"""All that a compilation gives, and the parts of a saved program that hold it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from meshloom.core.convention import Convention, is_tensor
from meshloom.core.dtypes import DType
from meshloom.core.errors import Error, ModelError
from meshloom.core.executable import Executable, KernelCode
from meshloom.runtime.arrays import to_numpy
from meshloom.runtime.saved.encoding import Decoding, Encoding, UnknownFieldError
from meshloom.runtime.saved.folder import (
    MANIFEST,
    Chunks,
    Part,
    check_destination,
    checksums_in,
    verified,
    worker_of,
    write_folder,
)
from meshloom.runtime.saved.shards import Shards, shard_chunks
from meshloom.runtime.saved.source_paths import module_without_folders, without_folders
from meshloom.runtime.saved.weights import Resident, as_held, checkpoint_chunks
from meshloom.runtime.weights.checkpoint import Checkpoint, Weights
from meshloom.runtime.weights.safetensors_file import array_chunks, read_arrays

_SOURCES: dict[str, Part] = {"python": "kernels.py", "llvm": "kernels.ll"}
"""The part that holds the kernels of each language."""


@dataclass(frozen=True)
class Decoder:
    """What generating text needs besides the program: `slots` sequences of `context` tokens.

    They share `pages` pages of the cache, or without any, each slot has room for its own. With
    `sampling` it takes a temperature and a seed, and with `truncating` also top-k and top-p. Those
    are the same for all rows, unless it `samples_by_row`. With `scoring` it can give every token's
    logits too. A step has at most `chunk` tokens in a row. `generation` is the model's generation
    config, as JSON. With `least_pages`, a step's page table may be that narrow, and a wider one
    costs time. The rest are those of its `Form`.
    """

    context: int
    vocabulary: int
    stop_tokens: tuple[int, ...]
    precision: DType
    sampling: bool = False
    weights: str | None = None
    group_size: int | None = None
    slots: int = 1
    truncating: bool = False
    scoring: bool = False
    generation: str = "{}"
    chunk: int | None = None
    growing: bool = False
    rescaled_after: int | None = None
    restarts: bool = False
    source: tuple[int, ...] | None = None
    recurrent: bool = False
    pages: int = 0
    page_size: int = 16
    samples_by_row: bool = False
    least_pages: int = 0

    @property
    def generation_config(self) -> dict[str, Any]:
        return dict(json.loads(self.generation))

    @property
    def is_batched(self) -> bool:
        """Whether the step has a dimension for rows."""
        return self.slots > 1 or self.pages > 0

    @property
    def has_states(self) -> bool:
        """Whether a step may replace a state. Older programs say so only by their chunk."""
        return self.recurrent or self.chunk == 1

    @property
    def shares_prefixes(self) -> bool:
        """Whether the cache has an entry for each token, which depends only on those up to it."""
        return not self.has_states and self.chunk is None and self.source is None

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


@dataclass(frozen=True)
class Description:
    """`examples` are the shapes that the report uses. `aliases` are tied weights' other names.
    `precision` has the arguments of `Precision` with which the module is compiled again.
    """

    executable: Executable
    convention: Convention
    examples: tuple[tuple[int, ...], ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    decoder: Decoder | None = None
    precision: Mapping[str, int | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Compiled:
    """`module` is the IR before any pass. `tokenizer` is a language model's, as JSON.
    `defaults` are the leaves of the parameters' defaults. Those that are inputs are saved.
    """

    description: Description
    module: str
    tokenizer: bytes | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def parts(self) -> dict[Part, Chunks]:
        """Each part of a saved program but the weights."""
        kernels: dict[KernelCode, int] = {}
        encoding = Encoding({KernelCode: lambda kernel: kernels.setdefault(kernel, len(kernels))})
        data = encoding.fields(self.description)
        sources, data["kernels"] = dict[Part, list[str]](), []
        for kernel in kernels:
            lines = sources.setdefault(_SOURCES[kernel.language], [])
            first = len(lines) + 1
            lines += kernel.source.split("\n")
            data["kernels"].append(encoding.fields(kernel) | {"source": [first, len(lines)]})
        return {
            "program.json": [json.dumps(data).encode()],
            "module.mlir": [self.module.encode()],
            **{part: ["\n".join(lines).encode()] for part, lines in sources.items()},
            **({} if self.tokenizer is None else {"tokenizer.json": [self.tokenizer]}),
            **self._default_parts(),
        }

    def _default_parts(self) -> dict[Part, Chunks]:
        """Each is stored under its input's position, since a file cannot have every name."""
        inputs = enumerate(self.description.convention.inputs)
        given = ((str(n), self.defaults[name]) for n, name in inputs if name in self.defaults)
        arrays = {key: to_numpy(value) for key, value in given if is_tensor(value)}
        return {"defaults.safetensors": array_chunks(arrays)} if arrays else {}

    @staticmethod
    def read(files: Mapping[str, Path]) -> "Compiled":
        """From the file of each part."""
        data = json.loads(files["program.json"].read_bytes())
        table = data.pop("kernels")

        @cache
        def lines_of(part: str) -> list[str]:
            if part not in files:
                raise ValueError(f"it needs {part}, which {MANIFEST} does not list")
            return files[part].read_bytes().decode().split("\n")

        def kernel(position: int) -> KernelCode:
            first, last = table[position]["source"]
            lines = lines_of(_SOURCES[table[position].get("language", "python")])
            fields = table[position] | {"source": "\n".join(lines[first - 1 : last])}
            return decoding.build(fields, KernelCode)

        decoding = Decoding({KernelCode: kernel})
        tokenizer = files["tokenizer.json"].read_bytes() if "tokenizer.json" in files else None
        module = files["module.mlir"].read_bytes().decode()
        description = decoding.build(data, Description)
        stored = read_arrays(file) if (file := files.get("defaults.safetensors")) else {}
        defaults = {description.convention.inputs[int(n)]: array for n, array in stored.items()}
        return Compiled(description, module, tokenizer, defaults)

    def changed(self, **fields: Any) -> "Compiled":
        """With other values for some fields of the description."""
        return replace(self, description=replace(self.description, **fields))


def save_program(
    compiled: Compiled, resident: Resident, folder: Path, sharded: bool = False
) -> None:
    """If `sharded`, with a file for each worker in place of the whole weights."""
    if compiled.description.convention.results is None:
        raise ModelError(
            "cannot save a model that returns this kind of container; "
            "return tensors in tuples, lists, dataclasses, or dicts with plain keys"
        )
    check_destination(folder)
    executable = as_held(compiled.description.executable)
    module, executable = module_without_folders(compiled.module), without_folders(executable)
    parts = replace(compiled, module=module).changed(executable=executable).parts()
    workers = range(executable.mesh.size if sharded else 0)
    if not sharded:
        parts["weights.safetensors"] = checkpoint_chunks(executable, resident)
    try:
        write_folder(folder, parts, [shard_chunks(executable, resident, w) for w in workers])
    except OSError as error:
        raise ModelError(f"cannot save to {folder}: {error.strerror}") from None


def is_training_run(folder: Path) -> bool:
    return any(name.startswith("training-") for name in checksums_in(folder))


def read_program(folder: Path) -> tuple[Compiled, Weights]:
    if is_training_run(folder):
        raise ModelError(f"{folder} is a training run; resume it in Python, with meshloom.load")
    compiled, weights, _ = read_saved(folder)
    return compiled, weights


def read_saved(folder: Path) -> tuple[Compiled, Weights, dict[str, Path]]:
    """Also gives the file of each part."""
    checksums = checksums_in(folder)
    shards = {name: each for name, each in checksums.items() if worker_of(name) is not None}
    files = verified(folder, {name: each for name, each in checksums.items() if name not in shards})
    for part in (
        "program.json",
        "module.mlir",
        *["weights.safetensors"] * (not shards),
    ):
        if part not in files:
            raise ModelError(f"{folder / MANIFEST} is damaged: it lists no {part}")
    try:
        compiled = Compiled.read(files)
    except UnknownFieldError as error:
        raise ModelError(
            f"{folder} was saved by a newer Meshloom: this one does not know {error}; upgrade it"
        ) from None
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from None
    except (Error, ValueError, TypeError, LookupError, AttributeError) as error:
        raise ModelError(f"{files['program.json']} is damaged: {error}") from None
    if shards:
        return compiled, Shards(compiled.description.executable, folder, shards), files
    return compiled, Checkpoint(files["weights.safetensors"]), files
