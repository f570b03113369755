"""Compiling Triton kernels side by side, before their first launch would compile them in turn."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any

import triton

from meshloom.runtime.collector import collector_paused
from meshloom.runtime.cores import core_count
from meshloom.runtime.targets.launching import TRITON_LOCK, BoundLaunch


def compile_together(launches: Sequence[BoundLaunch]) -> None:
    """Compiles for the current GPU. Threads suffice, since LLVM and ptxas run without the GIL.

    A kernel that fails is left to its launch, which compiles it again and says where it failed.
    """
    # The lock keeps the interpreter from rewiring the language under the pool's threads.
    # In Python 3.11, `ast.parse` fails if a collection inside it lets another thread parse.
    with (
        TRITON_LOCK,
        collector_paused(),
        ThreadPoolExecutor(core_count(), "meshloom-compile") as pool,
    ):
        # Triton's mode is a context variable, which 3.6 leaves set after an interrupt.
        for kernel in Context().run(_compile, launches, pool):
            pool.submit(_build_launcher, kernel)


def _compile(launches: Sequence[BoundLaunch], pool: ThreadPoolExecutor) -> list[Any]:
    """The kernels that were new."""
    with triton.AsyncCompileMode(pool, ignore_errors=True):
        found = [launch.compile() for launch in launches]
    futures = dict.fromkeys(each for each in found if isinstance(each, triton.FutureKernel))
    return [future.kernel for future in futures if future.kernel is not None]


def _build_launcher(kernel: Any) -> None:
    """Triton 3.6 builds a C module for each signature, and finds it on disk the next time."""
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
