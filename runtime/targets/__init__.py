"""A device for each target. Each is imported on demand, so that `cpu` needs no torch."""

from typing import Any

from meshloom.core.executable import Target
from meshloom.runtime.targets.device import Device


def open_device(target: Target, gpu: int | None) -> Device[Any]:
    if target == "cpu":
        from meshloom.runtime.targets.cpu import CpuDevice

        return CpuDevice()
    if target == "interpret":
        from meshloom.runtime.targets.interpret import InterpreterDevice

        return InterpreterDevice()
    from meshloom.runtime.targets.cuda import CudaDevice

    assert gpu is not None
    return CudaDevice(gpu)
