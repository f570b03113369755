"""The `interpret` target: Triton kernels under Triton's interpreter, on the host.

Triton means a process to be interpreted from its import onwards, or not at all. Here the
interpreter is switched on for one launch at a time, so the same process can also compile.
"""

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from types import MethodType
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, _patch_lang, interpreter_builder
from triton.runtime.jit import JITFunction

from meshloom.core.executable import KernelCode
from meshloom.runtime.targets.device import Action
from meshloom.runtime.targets.launching import TRITON_LOCK, BoundLaunch, bind_launch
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
    poisons_scratch = True

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def bind(
        self,
        kernel: KernelCode,
        buffers: Sequence[torch.Tensor],
        sizes: Sequence[int],
        programs: int,
    ) -> Action:
        return partial(_run, bind_launch(kernel, buffers, sizes, programs, interpret=True))

    def schedule(self, work: Action) -> Action:
        return np.errstate(all="ignore")(work)

    def synchronize(self) -> None:
        pass


def _run(launch: BoundLaunch) -> None:
    """A GPU runs programs in no particular order, so they are shuffled, the same way each time."""
    function, count = launch.function.fn, launch.programs
    parameters = inspect.signature(function).parameters.values()
    with _interpreting(function):
        arguments = [
            value if parameter.annotation is tl.constexpr else interpreter._implicit_cvt(value)
            for parameter, value in zip(parameters, launch.arguments, strict=True)
        ]
        interpreter_builder.set_grid_dim(count, 1, 1)
        # The first runs last, so that even two programs are out of order.
        for program in (*random.Random(count).sample(range(1, count), count - 1), 0):
            interpreter_builder.set_grid_idx(program, 0, 0)
            _rewrite(function)(*arguments)


@contextmanager
def _interpreting(kernel: Callable[..., Any]) -> Iterator[None]:
    """Lets a kernel call Triton's library: `tl.sum` and the like were defined for compiling."""
    with TRITON_LOCK:
        saved = [dict(vars(owner)) for owner in _PATCHED]
        try:
            # This patches the modules that a function names; the library names `tl.core`.
            _patch_lang(tl.sum.fn)
            _patch_lang(kernel)
            # Triton 3.6 converts an array of one element to an int, which NumPy 2.4 refuses.
            tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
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
