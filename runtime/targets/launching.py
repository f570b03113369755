"""Defining and launching Triton kernels, whether compiled or interpreted."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from meshloom.core.executable import KernelCode
from meshloom.runtime.targets.source import define

TRITON_LOCK = threading.RLock()
"""Triton's knobs are global, and its interpreter rewires `triton.language` while it runs."""


@cache
def _define(name: str, source: str, interpret: bool) -> Any:
    with TRITON_LOCK, triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = interpret
        return define(name, source)


def launch_options(kernel: KernelCode) -> dict[str, int]:
    # Fusing a multiply and an add in one place and not in another would make a value differ from
    # its own recomputation, which arg-max compares it with.
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": False}
    if torch.version.hip is None:
        # Otherwise libdevice takes subnormal numbers for zero, and `ceil(1e-40)` is 0.
        options["enable_reflect_ftz"] = False
    return options | {"launch_pdl": True} if kernel.dependent else options


def _describe(tensor: torch.Tensor, box: tuple[int, int]) -> TensorDescriptor:
    width = tensor.shape[-1]
    # A descriptor cannot be empty. Nothing is read from or written to an empty tensor.
    matrix = tensor.view(-1, width) if tensor.numel() else tensor.new_zeros(box)
    return TensorDescriptor.from_tensor(matrix, list(box))


@dataclass(frozen=True)
class BoundLaunch:
    function: Any
    programs: int
    arguments: tuple[object, ...]
    options: dict[str, int]

    def __call__(self) -> None:
        with TRITON_LOCK:
            self.function[(self.programs,)](*self.arguments, **self.options)

    def compile(self) -> Any:
        """The kernel that the launch will run, which Triton specialises for its arguments."""
        with TRITON_LOCK:
            return self.function.warmup(*self.arguments, grid=(self.programs,), **self.options)


def bind_launch(
    kernel: KernelCode,
    tensors: Sequence[torch.Tensor],
    sizes: Sequence[int],
    programs: int,
    *,
    interpret: bool,
) -> BoundLaunch:
    function = _define(kernel.name, kernel.source, interpret)
    descriptors = (_describe(tensors[each.position], each.box) for each in kernel.descriptors)
    return BoundLaunch(function, programs, (*tensors, *descriptors, *sizes), launch_options(kernel))
