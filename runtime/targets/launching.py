"""Defining and launching Triton kernels, whether compiled or interpreted."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton

from meshloom.core.executable import Kernel
from meshloom.runtime.targets.device import Action
from meshloom.runtime.targets.source import define

TRITON_LOCK = threading.RLock()
"""Triton's knobs are global, and its interpreter rewires `triton.language` while it runs."""


@cache
def _define(name: str, source: str, interpret: bool) -> Any:
    with TRITON_LOCK, triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = interpret
        return define(name, source)


def bind_launch(
    kernel: Kernel, arguments: Sequence[torch.Tensor | int], programs: int, *, interpret: bool
) -> Action:
    function = _define(kernel.name, kernel.source, interpret)[(programs,)]

    # Fusing a multiply and an add in one place and not in another would make a value differ from
    # its own recomputation, which arg-max compares it with.
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": False}

    def launch() -> None:
        with TRITON_LOCK:
            function(*arguments, **options)

    return launch
