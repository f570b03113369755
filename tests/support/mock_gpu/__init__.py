"""A mock of the CUDA driver, under which the real `cuda` target runs on a machine without a GPU.

Triton's JIT, compiler and launcher are the real ones. Below them is libcuda.c, whose launches run
the compiled PTX on the host. It is no GPU: it says nothing of speed, and little of concurrency.
"""

import os
import sys
from functools import cache
from pathlib import Path

VARIABLE = "MOCK_GPU"


def environment():
    """The variables under which a Python process starts with the mock in place."""
    here = Path(__file__).parent
    paths = str(here / "site"), str(here.parent), os.environ.get("PYTHONPATH")
    return {VARIABLE: "1", "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def install():
    """For the rest of this process, and for those that it starts."""
    # A session's workers take their path from here, and xdist resets it in each of its processes.
    sys.path.insert(0, str(Path(__file__).with_name("site")))
    _install_once()


@cache
def _install_once():
    from meshloom.runtime.targets import peak_rates
    from mock_gpu import driver, nccl, tensors, torch_cuda

    for part in (driver, torch_cuda, tensors, nccl):
        part.install()
    # The host would take minutes over the copy and the matmul that find a GPU's peak rates.
    peak_rates._GPU_BYTES, peak_rates._GPU_SIDE = 1 << 20, 128
    if VARIABLE not in os.environ:
        os.environ.update(environment())
