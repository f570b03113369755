"""What this machine can run, and which GPU each worker gets."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from itertools import cycle
from typing import Literal

from meshloom.core.errors import CompileError, ExecutionError
from meshloom.core.executable import Executable, Launch
from meshloom.core.gpus import Gpu
from meshloom.core.mesh import Mesh
from meshloom.core.targets import TARGET_NAMES, TRITON_TARGETS, Target, TargetName
from meshloom.runtime import cores
from meshloom.runtime.job import place_in_job
from meshloom.runtime.session.options import SessionOptions
from meshloom.runtime.targets.native.processor import host_cpu


def gpu_count() -> int:
    # Importing torch takes seconds, and a build for the CPU says so in its version.
    if "torch" not in sys.modules and version("torch").endswith("+cpu"):
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def default_target() -> Literal["cuda", "cpu"]:
    return "cuda" if find_spec("triton") and gpu_count() else "cpu"


def parse_target(name: str | None) -> TargetName:
    """The target of this name, or else the default."""
    wanted = str(name or default_target()).strip().lower()
    target = next((each for each in TARGET_NAMES if each == wanted), None)
    if target is None:
        raise CompileError(f'there is no target "{name}"; there are {", ".join(TARGET_NAMES)}')
    return target


def require(target: TargetName) -> None:
    """Raises unless `target` can run here."""
    if target in TRITON_TARGETS and find_spec("triton") is None:
        raise ExecutionError(
            f'the target "{target}" needs Triton, which is not installed; use the target "cpu"'
        )
    if target == "cuda" and not gpu_count():
        raise ExecutionError(
            'the target "cuda" needs a GPU, and PyTorch sees none; '
            'compile for the target "cpu", or for "interpret" to run the Triton kernels slowly'
        )


def describe_gpu(gpu: int) -> Gpu:
    """It only asks. Making a GPU the current one would create a context on it."""
    import torch
    from triton.runtime import driver

    found = torch.cuda.get_device_properties(gpu)
    arch = (
        found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    )
    # This is the figure that Triton holds a kernel's shared memory against when it loads it.
    shared_memory = driver.active.utils.get_device_properties(gpu)["max_shared_mem"]
    return Gpu(arch, int(shared_memory), found.multi_processor_count)


def target_here(name: TargetName, gpus: Sequence[int] | None = None) -> Target:
    """With this machine's hardware: for "cuda", what each of `gpus`, by default all, can run."""
    check_devices(name, gpus)
    if name == "cuda" and gpu_count():
        return Target(name, common_gpu(gpus or range(gpu_count())))
    return Target(name, host_cpu()) if name == "cpu" else Target.named(name)


def common_gpu(gpus: Iterable[int]) -> Gpu:
    found = list(map(describe_gpu, gpus))
    oldest = min(found, key=lambda each: each.capability)
    return replace(oldest, shared_memory=min(each.shared_memory for each in found))


def check_gpu(executable: Executable, gpu: int) -> None:
    """Raises unless this GPU has all that the kernels were tiled to use."""
    if (wanted := executable.gpu) is None:
        return
    found = describe_gpu(gpu)
    kernels = [step.kernel for step in executable.steps if isinstance(step, Launch)]
    memory = f"{wanted.shared_memory // 1024} KiB of shared memory"
    lacks = {
        "dependent launch": any(k.dependent for k in kernels) and not found.has_dependent_launch,
        "tensor descriptors": any(k.descriptors for k in kernels) and not found.has_descriptors,
        memory: wanted.shared_memory > found.shared_memory,
    }
    if missing := [feature for feature, lacking in lacks.items() if lacking]:
        raise ExecutionError(
            f"the program was compiled for {wanted.arch}, but GPU {gpu} is {found.arch} and lacks "
            f"{', '.join(missing)}; compile it again on this machine"
        )


def assign_gpus(workers: int) -> list[int]:
    """A GPU for each worker, in turn from the caller's current one."""
    import torch

    first, count = torch.cuda.current_device(), gpu_count()
    return [(first + worker) % count for worker in range(workers)]


def check_devices(target: TargetName, gpus: Sequence[int] | None) -> None:
    if gpus is None:
        return
    if target != "cuda":
        reason = "" if gpu_count() else ", and PyTorch sees no GPU"
        raise ExecutionError(f'devices: it picks GPUs, but the target is "{target}"{reason}')
    require(target)
    if (last := gpu_count() - 1) < max(gpus):
        raise ExecutionError(f"devices: there is no GPU {max(gpus)}; PyTorch sees 0 to {last}")


def place_workers(mesh: Mesh, target: TargetName, options: SessionOptions) -> dict[int, int | None]:
    """Each worker's GPU, or None for the host. Under torchrun, only this rank's."""
    check_devices(target, chosen := options.devices)
    if options.kind == "torchrun":
        rank, local_rank, _ = place_in_job()
        if target != "cuda":
            return {rank: None}
        if local_rank is None and chosen is None:
            return {rank: assign_gpus(1)[0]}
        chosen, turn = (
            chosen or tuple(range(gpu_count())),
            rank if local_rank is None else local_rank,
        )
        return {rank: chosen[turn % len(chosen)]}
    if target != "cuda":
        return dict.fromkeys(range(mesh.size))
    return dict(zip(range(mesh.size), cycle(chosen or assign_gpus(mesh.size))))


def place_threads(kind: str, workers: list[int], count: int | None) -> cores.ThreadGroups:
    """`count` is for all the workers of this host together."""
    if kind != "torchrun":
        return cores.group_threads(workers, count or cores.default_threads())
    place = place_in_job()
    ranks = range(place.local_size)
    # A launcher sets OpenMP's variable for each rank.
    count = count or len(ranks) * (cores.threads_from_environment() or 0) or cores.core_count()
    own = cores.group_of(cores.group_threads(ranks, count), (place.local_rank or 0) % len(ranks))
    return (own._replace(workers=tuple(workers)),)
