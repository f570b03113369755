"""A device for each target. Each is imported on demand, so that `cpu` needs no torch."""

from typing import Any

from meshloom.core.targets import TRITON_TARGETS, TargetName
from meshloom.runtime.targets.device import Device


def open_device(target: TargetName, gpu: int | None, checking: bool = False) -> Device[Any]:
    """With `checking`, its kernels' accesses are held against their tensors, except on a GPU."""
    if target not in TRITON_TARGETS and not checking:
        from meshloom.runtime.targets.native.device import NativeDevice

        return NativeDevice()
    if target not in TRITON_TARGETS:
        from meshloom.runtime.targets.checked_numpy import CheckedCpuDevice
        from meshloom.runtime.targets.numpy_device import CpuDevice

        return CheckedCpuDevice() if checking else CpuDevice()
    if target == "interpret" and checking:
        from meshloom.runtime.targets.checked_interpret import CheckedInterpreterDevice

        return CheckedInterpreterDevice()
    if target == "interpret":
        from meshloom.runtime.targets.interpret import InterpreterDevice

        return InterpreterDevice()
    from meshloom.runtime.targets.cuda import CudaDevice

    assert gpu is not None
    return CudaDevice(gpu)
