"""Compiling Triton kernels side by side, before their first launch would compile them in turn."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import Context
from typing import Any

import triton

from meshloom.runtime.collector import collector_paused
from meshloom.runtime.cores import core_count
from meshloom.runtime.targets.launching import TRITON_LOCK, BoundLaunch
from meshloom.runtime.targets.spills import register_limit, spilled_bytes


def compile_together(launches: Sequence[BoundLaunch]) -> None:
    """Compiles and loads for the current GPU, in threads: LLVM and ptxas run without the GIL.

    A kernel that spills is compiled again with more registers, and its launch takes that one. A
    kernel that fails is left to its launch, which compiles it again and says where it failed.
    """
    # The lock keeps the interpreter from rewiring the language under the pool's threads.
    # In Python 3.11, `ast.parse` fails if a collection inside it lets another thread parse.
    with (
        TRITON_LOCK,
        collector_paused(),
        ThreadPoolExecutor(core_count(), "meshloom-compile") as pool,
    ):
        while launches:
            # Triton's mode is a context variable, which 3.6 leaves set after an interrupt.
            kernels = Context().run(_compile, launches, pool)
            limits = {kernel: _higher_limit(kernel) for kernel in set(kernels) - {None}}
            pairs = zip(launches, map(limits.get, kernels), strict=True)
            launches = []
            for launch, limit in pairs:
                # ptxas may take fewer registers than it is allowed, and still spill.
                if limit and limit > launch.options.get("maxnreg", 0):
                    launch.options["maxnreg"] = limit
                    launches.append(launch)


def _compile(launches: Sequence[BoundLaunch], pool: ThreadPoolExecutor) -> list[Any]:
    """Each launch's kernel, or None."""
    with triton.AsyncCompileMode(pool, ignore_errors=True):
        found = [launch.compile() for launch in launches]
    new = {each: each.kernel for each in found if isinstance(each, triton.FutureKernel)}
    wait([pool.submit(_build_launcher, kernel) for kernel in new.values() if kernel])
    return [new.get(each, each) for each in found]


def _higher_limit(kernel: Any) -> int | None:
    """Only NVIDIA's compiler takes a limit. The driver counts registers as it loads a kernel."""
    with suppress(triton.OutOfResources):
        kernel._init_handles()
        if "ptx" in kernel.asm:
            spilled = spilled_bytes(4 * kernel.n_spills, kernel.asm["ptx"])
            return register_limit(kernel.n_regs, spilled, kernel.metadata.num_warps)
    return None


def _build_launcher(kernel: Any) -> None:
    """Triton 3.6 builds a C module for each signature, and finds it on disk the next time."""
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
