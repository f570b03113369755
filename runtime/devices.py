"""What this machine can run, and which GPU each worker gets."""

from importlib.util import find_spec
from typing import Literal

from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Target


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def default_target() -> Literal["cuda", "cpu"]:
    return "cuda" if find_spec("triton") and gpu_count() else "cpu"


def require(target: Target) -> None:
    """Raises unless `target` can run here."""
    if target != "cpu" and find_spec("triton") is None:
        raise ExecutionError(
            f'the target "{target}" needs Triton, which is not installed; use the target "cpu"'
        )
    if target == "cuda" and not gpu_count():
        raise ExecutionError(
            'the target "cuda" needs a GPU, and PyTorch sees none; '
            'use the target "cpu", or "interpret" to run the Triton kernels slowly'
        )


def shared_memory_limit() -> int:
    """The bytes of shared memory that a block may opt in to on every visible GPU."""
    require("cuda")
    from triton.runtime import driver

    # This is the figure that Triton holds a kernel against when it loads it.
    properties = map(driver.active.utils.get_device_properties, range(gpu_count()))
    return min(int(each["max_shared_mem"]) for each in properties)


def assign_gpus(workers: int) -> list[int]:
    """A GPU for each worker, in turn from the caller's current one."""
    import torch

    first, count = torch.cuda.current_device(), gpu_count()
    return [(first + worker) % count for worker in range(workers)]
