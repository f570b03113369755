"""Transformers' cache protocol, reduced to three operations on named tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor

from meshloom.core.errors import ModelError


class Unknown:
    """Stands for the number of earlier tokens, which a step of fixed shapes has only as data.

    A model may pass it around, and fails as soon as it would depend on it.
    """

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the model depends on the number of earlier tokens")

    __bool__ = __eq__ = __ne__ = _refuse


@dataclass(eq=False)
class Queries(Unknown):
    """Takes the new tokens' positions through the model's code to the function that masks."""

    positions: Tensor
    context: int
    note_keys: Callable[[Tensor, Tensor, int | None], None]


def is_index(name: str) -> bool:
    """Whether a sequence is what sparse attention chooses its keys by."""
    return not name.endswith((".keys", ".values"))


class StepCache(transformers.Cache, ABC):
    """What a model sees as its cache during one step.

    `past` is the number of earlier tokens, or nothing if the step has fixed shapes.
    """

    is_compileable = False
    is_initialized = True
    layers = ()  # type: ignore[assignment]

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ModelError("it asks its cache what the step cannot know")

    # The inherited ones would answer as for an empty cache.
    has_previous_state = get_max_length = __len__ = _refuse

    def __init__(self, positions: Tensor, context: int, past: int | None) -> None:
        self.positions, self.context, self.past = positions, context, past
        self.states: dict[str, Tensor] = {}
        """The recurrent states as the model has left them. It may change them in place."""
        self._appended: set[str] = set()

    @abstractmethod
    def append(self, name: str, new: Tensor) -> Tensor:
        """Adds `[rows, heads, tokens, width]` to a sequence, and gives what that holds."""

    @abstractmethod
    def recall(self, name: str) -> Tensor | None:
        """A copy of a recurrent state from before this step."""

    def note_keys(self, keys: Tensor, values: Tensor, window: int | None) -> None:
        """Attention has read these through this window."""

    def list_layers(self, count: int) -> None:
        """A model that loops over its layers lengthens this list. Its items hold nothing."""
        layers: Any = [SimpleNamespace(is_initialized=False) for _ in range(count)]
        self.layers = layers

    def __bool__(self) -> bool:
        return True

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        keys = self._extend(f"{layer_idx}.keys", key_states)
        return keys, self._extend(f"{layer_idx}.values", value_states)

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """A token holds the summary of its group so far, so a group's is that of its last token.
        The model hides the groups that are not complete.
        """
        if tail is not None:
            self.get_compression_tail(layer_idx, name)
            self.states[f"{layer_idx}.{name}_tail"] = tail
        held = self._extend(f"{layer_idx}.{name}", states)
        if group_size == 1:
            return held
        count = held.shape[1]
        lasts = torch.arange(0, count, group_size, device=held.device) + (group_size - 1)
        is_complete = (lasts <= self.positions[..., -1, None])[..., None]
        return torch.where(is_complete, held.index_select(1, lasts.clamp(max=count - 1)), 0)

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Tensor | None:
        """The tokens of the group that is not yet complete."""
        return self._state(f"{layer_idx}.{name}_tail")

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return Unknown() if self.past is None else self.past

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        if self.past is not None:
            return self.past
        return Queries(self.positions, self.context, self.note_keys)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[Any, Any]:
        return (Unknown(), Unknown()) if self.past is None else (self.past + query_length, 0)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._state(f"{layer_idx}.convolution{state_idx}")

    def update_conv_state(
        self,
        conv_states: Tensor,
        layer_idx: int,
        state_idx: int = 0,
        conv_kernel_size: int | None = None,
        **_: Any,
    ) -> Tensor:
        name = f"{layer_idx}.convolution{state_idx}"
        if (before := self._state(name)) is None:
            taps = conv_kernel_size or conv_states.shape[-1]
            before = conv_states.new_zeros((*conv_states.shape[:-1], taps))
        whole = torch.cat([before, conv_states], -1)
        self.states[name] = whole[..., -before.shape[-1] :]
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._state(f"{layer_idx}.recurrent{state_idx}")

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_: Any
    ) -> Tensor:
        self._state(name := f"{layer_idx}.recurrent{state_idx}")
        self.states[name] = recurrent_states
        return recurrent_states

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The positions count the tokens."""

    def _extend(self, name: str, new: Tensor) -> Tensor:
        if name in self._appended:
            raise ModelError(f"it adds to the same layer of its cache twice, as {name}")
        self._appended.add(name)
        return self.append(name, new[:, None])[:, 0] if new.dim() == 3 else self.append(name, new)

    def _state(self, name: str) -> Tensor | None:
        if name not in self.states and (state := self.recall(name)) is not None:
            self.states[name] = state
        return self.states.get(name)
