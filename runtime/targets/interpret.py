"""The `interpret` target: Triton kernels under Triton's interpreter, on the host.

Triton means a process to be interpreted from its import onwards, or not at all. Here the
interpreter is switched on for one launch at a time, so the same process can also compile.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import MethodType
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, _patch_lang, interpreter_builder
from triton.runtime.jit import JITFunction

from meshloom.core.executable import KernelCode
from meshloom.runtime.targets.device import Action
from meshloom.runtime.targets.launching import TRITON_LOCK, bind_launch
from meshloom.runtime.targets.tensors import TensorDevice

# Everything that is patched during a launch. Triton itself restores only some of it.
_PATCHED = (
    tl,
    tl.core,
    tl.math,
    tl.tensor,
    tl.dtype,
    tl.condition,
    tl.core.tensor_descriptor_base,
    JITFunction,
    InterpretedFunction,
    interpreter_builder,
)


class InterpreterDevice(TensorDevice):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def bind(
        self,
        kernel: KernelCode,
        buffers: Sequence[torch.Tensor],
        sizes: Sequence[int],
        programs: int,
    ) -> Action:
        return _interpreting()(bind_launch(kernel, buffers, sizes, programs, interpret=True))

    def schedule(self, work: Action) -> Action:
        return np.errstate(all="ignore")(work)

    def synchronize(self) -> None:
        pass


@contextmanager
def _interpreting() -> Iterator[None]:
    """Lets a kernel call Triton's library: `tl.sum` and the like were defined for compiling."""
    with TRITON_LOCK:
        saved = [dict(vars(owner)) for owner in _PATCHED]
        try:
            # A launch patches the modules that the kernel names; the library names `tl.core`.
            _patch_lang(tl.sum.fn)
            # Overflow checks take almost half of the time, and only report in Triton's debug mode.
            options = replace(interpreter_builder.options, sanitize_overflow=False)
            interpreter_builder.options = options
            for kind in (JITFunction, InterpretedFunction):
                kind.__call__ = _call
                kind.__get__ = _as_method
            yield
        finally:
            for owner, attributes in zip(_PATCHED, saved, strict=True):
                _restore(owner, attributes)


@cache
def _rewrite(function: Callable[..., Any]) -> Any:
    return InterpretedFunction(function).rewrite()


def _call(callee: Any, /, *arguments: Any, **options: Any) -> Any:
    # Triton's own version patches the language again at every call, which is most of its cost.
    return _rewrite(callee.fn)(*arguments, **options)


def _as_method(callee: Any, instance: object, owner: type | None = None) -> Any:
    return callee if instance is None else MethodType(callee, instance)


def _restore(owner: object, attributes: dict[str, Any]) -> None:
    for name, value in list(vars(owner).items()):
        if name not in attributes:
            delattr(owner, name)
        elif value is not attributes[name]:
            setattr(owner, name, attributes[name])
