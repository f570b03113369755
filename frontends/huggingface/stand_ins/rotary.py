"""Rotary frequencies that depend on the length of the sequence."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from meshloom.core.errors import ModelError


class _Table(NamedTuple):
    """The frequencies of one module, for one type of layer if it has several."""

    module: Any
    layer_type: str | None
    kind: str

    @property
    def settings(self) -> dict[str, Any]:
        given: dict[str, Any] = self.module.config.rope_parameters
        return given if self.layer_type is None else given[self.layer_type]

    @property
    def buffer(self) -> str:
        return "inv_freq" if self.layer_type is None else f"{self.layer_type}_inv_freq"

    @property
    def threshold(self) -> int:
        if self.kind == "longrope":
            return int(self.settings["original_max_position_embeddings"])
        return int(self.module.config.max_position_embeddings)

    def frequencies(self, length: int | Tensor) -> Tensor:
        make: Any = ROPE_INIT_FUNCTIONS[self.kind]
        place = length.device if isinstance(length, Tensor) else "cpu"
        made: Tensor = make(self.module.config, place, length, self.layer_type)[0]
        return made


def _tables(model: nn.Module) -> Iterator[_Table]:
    for module in model.modules():
        kinds = getattr(module, "rope_type", {})
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            yield _Table(module, layer_type, kind)


def _varying(model: nn.Module) -> list[_Table]:
    return [table for table in _tables(model) if table.kind in ("dynamic", "longrope")]


def rescaling(model: nn.Module) -> tuple[int | None, bool]:
    """The `rescaled_after` and `restarts` of the model's `Form`."""
    found = {(table.threshold, table.kind == "longrope") for table in _varying(model)}
    if len(found) > 1:
        raise ModelError("its layers rescale their rotary frequencies in different ways")
    return found.pop() if found else (None, False)


def reach(model: nn.Module, trained: int) -> int:
    """The positions that a model serves, if its rotary embedding stretches the `trained` ones."""
    spans = []
    for table in _tables(model):
        if table.kind in ("linear", "dynamic", "yarn"):
            given = table.settings.get("original_max_position_embeddings") or trained
            base = given if table.kind == "yarn" else trained
            spans.append(int(base * (table.settings.get("factor") or 1)))
    return max([trained, *spans])


@contextmanager
def for_length(model: nn.Module, length: Tensor | None) -> Iterator[None]:
    """Transformers keeps the frequencies for the longest row so far in a buffer. Here each row
    has those for its own `length`, which broadcasts to `[rows, tokens, frequencies]`. Without
    one, no sequence is long enough to change them.
    """
    with ExitStack() as undo:
        for table in _varying(model):
            module, fixed = table.module, "default"
            if length is not None:
                changed = {table.buffer: _at(table, length)}
                undo.enter_context(patch.dict(module._buffers, changed))
            kinds = {**module.rope_type, table.layer_type: fixed} if table.layer_type else fixed
            undo.enter_context(patch.object(module, "rope_type", kinds))
        yield


def _at(table: _Table, length: Tensor) -> Tensor:
    if table.kind == "dynamic":
        return table.frequencies(length)
    long = table.frequencies(table.threshold + 1).to(length.device)
    return torch.where(length > table.threshold, long, getattr(table.module, table.buffer))
