"""What a frontend makes of a model."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from xdsl.dialects.builtin import ModuleOp

from meshloom.core.convention import Convention
from meshloom.core.dtypes import DType

KEY = "training.key"
"""The last input of a model that is imported for training, from which its random ops draw."""


@dataclass(frozen=True)
class External:
    """A weight that stays in a file, in row-major order, until each worker reads its shard."""

    path: Path
    status: os.stat_result
    offset: int
    shape: tuple[int, ...]
    dtype: DType


class Source(Protocol):
    """A model in its own framework, which shares nothing with its import."""

    @property
    def name(self) -> str:
        """The framework's."""

    def results(
        self, weights: Mapping[str, Any], calls: Sequence[Sequence[Any]]
    ) -> list[list[Any]]:
        """Of each call in turn, flat as those of `@main` are, from the model's present state, which
        it leaves as it is. `weights` go by their names in the IR, and replace the model's own.
        """


@dataclass(frozen=True)
class Imported:
    """A relax module whose `@main` takes and gives flat tensors, and the way to call it."""

    module: ModuleOp

    weights: Mapping[str, Any]
    """The weights that have values, as the model holds them, by their names in the IR."""

    aliases: Mapping[str, str]
    """Every other name of a tied weight, with the one name that it has in the IR."""

    examples: Sequence[Any]
    """The example inputs, flat."""

    convention: Convention
    """What `flatten` and `unflatten` do, as far as it can be told without the model's classes."""

    flatten: Callable[[Sequence[Any], Mapping[str, Any]], list[Any]]
    """From a call's `args` and `kwargs` to the inputs of `@main`. Raises `Error` on a misfit."""

    unflatten: Callable[[Sequence[Any]], Any]
    """From the results of `@main` to what the model returns."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The leaves of the parameters' default values."""

    modules: Sequence[str] = ()
    """The paths of the model's modules, among them those that left no op."""

    unsaved: Collection[str] = ()
    """The weights that a checkpoint need not hold: constants, and buffers that do not persist."""

    compiled_in: Mapping[str, Any] = field(default_factory=dict)
    """The model's named tensors whose values became part of the graph, and so cannot change."""

    source: Source | None = None
    """The model itself, unless it is IR."""

    result_name: str = ""
    """That of a single result, which the convention gives bare."""

    written: Sequence[str] = ()
    """In a model that is imported for training, the buffers whose new values end its results."""
