"""A device for each target. Each is imported on demand, so that `cpu` needs no torch."""

from typing import Any

from meshloom.core.targets import TargetName
from meshloom.runtime.cores import ThreadGroups
from meshloom.runtime.targets.device import Device


def open_device(
    target: TargetName, gpu: int | None, checking: bool = False, threads: ThreadGroups = ()
) -> Device[Any]:
    """With `checking`, its kernels' accesses are bounds-checked, except on a GPU."""
    if target == "cpu" and checking:
        from meshloom.runtime.targets.native.checked import CheckedNativeDevice

        return CheckedNativeDevice(threads)
    if target == "cpu":
        from meshloom.runtime.targets.native.device import NativeDevice

        return NativeDevice(threads)
    if target == "numpy":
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
