"""The `interpret` target in the checking mode.

The high bits of each pointer name the argument that it came from, so an access is caught even if
it lands in the tensor next door.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime import interpreter

from meshloom.core.executable import KernelCode
from meshloom.runtime.targets.device import Action
from meshloom.runtime.targets.interpret import InterpreterDevice
from meshloom.runtime.targets.launching import TRITON_LOCK

_ADDRESS_BITS = np.uint64(48)


class _Pointers:
    """Those of one launch."""

    def __init__(self) -> None:
        self._spans = [(0, 0)]

    def tagged(self, convert: Any, argument: Any) -> Any:
        value = convert(argument)
        if isinstance(argument, torch.Tensor):
            value.handle.data += np.uint64(len(self._spans)) << _ADDRESS_BITS
            self._spans.append((argument.data_ptr(), argument.data_ptr() + argument.nbytes))
        return value

    def load(self, load: Any, pointers: Any, mask: Any, *rest: Any, **options: Any) -> Any:
        return load(self._checked(pointers, mask, "load"), mask, *rest, **options)

    def store(self, store: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        return store(self._checked(pointers, mask, "store"), value, mask, *rest)

    def _checked(self, pointers: Any, mask: Any, access: str) -> Any:
        tags = pointers.data >> _ADDRESS_BITS
        addresses = pointers.data - (tags << _ADDRESS_BITS)
        spans = np.array(self._spans, np.uint64)[np.where(tags < len(self._spans), tags, 0)]
        outside = mask.data & ((addresses < spans[..., 0]) | (addresses >= spans[..., 1]))
        if outside.any():
            start, stop = map(int, spans[outside][0])
            raise IndexError(
                f"memory check: a {access} at byte {int(addresses[outside][0]) - start} "
                f"is outside a tensor of {stop - start} bytes"
            )
        return interpreter.TensorHandle(addresses, pointers.dtype)


def _run(launch: Action) -> None:
    pointers, builder = _Pointers(), interpreter.interpreter_builder
    with (
        TRITON_LOCK,
        patch.object(
            interpreter, "_implicit_cvt", partial(pointers.tagged, interpreter._implicit_cvt)
        ),
        patch.multiple(
            builder,
            create_masked_load=partial(pointers.load, builder.create_masked_load),
            create_masked_store=partial(pointers.store, builder.create_masked_store),
        ),
    ):
        launch()


class CheckedInterpreterDevice(InterpreterDevice):
    def bind(
        self,
        kernel: KernelCode,
        buffers: Sequence[torch.Tensor],
        sizes: Sequence[int],
        programs: int,
    ) -> Action:
        return partial(_run, super().bind(kernel, buffers, sizes, programs))
