"""Getting kernels ready for a GPU, with Triton's own compiler and a driver that has no GPU."""

import gc
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Descriptor, KernelCode
from meshloom.core.gpus import Gpu
from meshloom.runtime.session.session import open_session
from meshloom.runtime.targets import compiling, devices, launching
from meshloom.runtime.targets.spills import register_limit
from meshloom.runtime.weights.checkpoint import ArrayWeights

PLAIN = """
import triton
import triton.language as tl

@triton.jit
def plain(out, count):
    tl.store(out + tl.arange(0, 16), 1.0, mask=tl.arange(0, 16) < count)
"""

MODERN = """
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

@triton.jit
def modern(out, boxes):
    gdc_wait()
    boxes.store([0, 0], boxes.load([0, 0]) * 2)
"""


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """Makes an sm_90 GPU the active one, and lists what it is asked to launch."""
    kernels = []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: lambda *_: kernels.append(metadata),
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
            load_binary=lambda *_: (1, 1, 32, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launching, "_define", launching._define.__wrapped__)
    return kernels


def bind(kernel, *sizes):
    return launching.bind_launch(kernel, [torch.zeros(16, 16)], sizes, 1, interpret=False)


def test_distinct_kernels_compile_at_once_and_launches_compile_nothing(launched, monkeypatch):
    real, both, names = triton.compiler.compile, threading.Barrier(2, timeout=60), []

    def compile_(source, **options):
        assert not gc.isenabled()
        names.append(source.name)
        both.wait()
        return real(source, **options)

    monkeypatch.setattr(triton.compiler, "compile", compile_)
    monkeypatch.setattr(compiling, "core_count", lambda: 2)
    modern = KernelCode("modern", MODERN, descriptors=(Descriptor(0, (16, 16)),), dependent=True)
    plain = bind(KernelCode("plain", PLAIN), 5)
    launches = [plain, bind(modern), replace(plain, arguments=(torch.zeros(9), 7))]
    compiling.compile_together(launches)
    assert (sorted(names), launched) == (["modern", "plain"], [])
    for launch in launches:
        launch()
    assert len(names) == 2
    assert [(k.name, k.launch_pdl) for k in launched] == [
        ("plain", False),
        ("modern", True),
        ("plain", False),
    ]


def test_a_kernel_that_does_not_compile_fails_at_its_launch(launched):
    broken = bind(KernelCode("plain", PLAIN.replace("16", "15")), 5)
    compiling.compile_together([broken])
    with pytest.raises(triton.CompilationError, match="power of 2"):
        broken()


@pytest.mark.parametrize(
    ("found", "options", "lacks"),
    [
        (Gpu.named("sm_80"), {}, "227 KiB of shared memory"),
        (Gpu("sm_80", 1 << 20, 1), {"dependent": True}, "dependent launch"),
        (Gpu("gfx942", 1 << 20, 1), {"descriptors": (Descriptor(0, (8, 8)),)}, "tensor descr"),
    ],
)
def test_a_card_that_cannot_run_the_kernels_is_refused(build, monkeypatch, found, options, lacks):
    b = build("cuda")
    b.launch("plain", PLAIN, b.tensor([16]), **options)
    executable = replace(b.executable(), gpu=Gpu.named("sm_90"))
    monkeypatch.setattr(devices, "gpu_count", lambda: 1)
    monkeypatch.setattr(devices, "assign_gpus", lambda count: [0])
    monkeypatch.setattr(devices, "describe_gpu", lambda gpu: found)
    with pytest.raises(
        ExecutionError, match=f"for sm_90, but GPU 0 is {found.arch} and lacks {lacks}"
    ):
        open_session(executable, ArrayWeights({}))
    monkeypatch.setattr(devices, "describe_gpu", lambda gpu: Gpu.named("sm_100"))
    devices.check_gpu(executable, 0)


def test_a_gpu_that_is_not_listed_has_rates_to_plan_with():
    assert Gpu("sm_103", 227 << 10, 160).rates == Gpu.named("sm_100").rates
    assert Gpu("gfx90a", 64 << 10, 104).rates == Gpu.named("gfx942").rates


@pytest.mark.parametrize(
    ("registers", "spilled", "warps", "limit"),
    [
        (56, 0, 4, None),
        (56, 8, 4, 64),
        (96, 16, 4, 128),
        (128, 8, 8, 255),
        (32, 11_640, 4, 255),
        (255, 24, 4, None),
        (128, 8, 16, None),
    ],
)
def test_a_spill_costs_as_little_occupancy_as_it_can(registers, spilled, warps, limit):
    assert register_limit(registers, spilled, warps) == limit
