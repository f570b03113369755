"""Calls that hand native code the addresses of the caller's tensors, with nothing in between.

The general path, which cuts inputs for workers and assembles their results, takes twice as long for
a program that is too small to cost anything itself.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshloom.core.executable import Executable, Launch
from meshloom.runtime.arrays import address_of, numpy_dtype, to_numpy, to_torch
from meshloom.runtime.execute.loaded_executable import LoadedExecutable
from meshloom.runtime.session.signature import Signature


def can_call_natively(executable: Executable) -> bool:
    """Whether one worker's native kernels are all that reads the inputs."""
    given = {port.tensor for port in executable.inputs}
    return (
        executable.mesh.size == 1
        and bool(given)
        and all(executable.tensors[tensor].offset is None for tensor in given)
        and given.isdisjoint(
            executable.owner(port.tensor) for port in (*executable.outputs, *executable.checks)
        )
        and all(isinstance(s, Launch) and s.kernel.language == "llvm" for s in executable.steps)
    )


class _Form(NamedTuple):
    """What an input must be."""

    numpy_dtype: np.dtype[Any]
    torch_name: str
    itemsize: int


class NativeCalls:
    def __init__(
        self,
        executable: Executable,
        loaded: Callable[[], LoadedExecutable],
        signature: Callable[[tuple[tuple[int, ...], ...]], Signature],
        threads: int,
    ) -> None:
        dtypes = [executable.tensors[port.tensor].dtype for port in executable.inputs]
        self._forms = [_Form(numpy_dtype(d), d.library_name, d.itemsize) for d in dtypes]
        self._loaded, self._signature, self._threads = loaded, signature, threads
        self._outputs = range(len(executable.outputs))
        self._has_checks = bool(executable.checks)

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Does nothing unless each input is a dense array or tensor of its type, on the host."""
        if len(inputs) != len(self._forms):
            return None
        torch, has_tensors = sys.modules.get("torch"), False
        addresses, shapes = [], []
        for position, each in enumerate(inputs):
            dtype, name, itemsize = self._forms[position]
            if type(each) is np.ndarray:
                is_plain = each.dtype is dtype and each.flags.c_contiguous
                address = is_plain and address_of(each)
            elif torch and type(each) is torch.Tensor:
                has_tensors = True
                is_plain = each.dtype is getattr(torch, name) and each.layout is torch.strided
                is_plain = is_plain and each.is_cpu and each.is_contiguous() and not each.is_neg()
                address = is_plain and each.data_ptr()
            else:
                return None
            if not address or address % itemsize:
                return None
            addresses.append(address)
            shapes.append(tuple(each.shape))
        signature = self._signature(tuple(shapes))
        for position in signature.bounded:
            signature.check_input(position, to_numpy(inputs[position]), self._threads)
        results = self._loaded().plan(signature.symbols).run_at(addresses)
        if self._has_checks:
            signature.assemble({0: results})
        outputs = map(results.__getitem__, self._outputs)
        return list(map(to_torch, outputs) if has_tensors else outputs)
