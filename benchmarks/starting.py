"""Time to the first result, and time to compile, each in a process that has done nothing else."""

import importlib
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import torch

import meshloom as ml
from meshloom.driver.building import build_executable
from meshloom.runtime.targets.devices import default_target
from models import Decoder
from settings import Figures, Settings, empty_caches, synchronize
from systems import SYSTEMS
from workloads import CONTEXT, decode, randomized

# What the compilers import at their first use. The clock starts after it.
_IMPORTS = (
    "torch._inductor.compile_fx",
    "meshloom.frontends.pytorch",
    "meshloom.llm.language_model",
)


def _after_imports(job: Callable[[], float]) -> float:
    for module in _IMPORTS:
        importlib.import_module(module)
    with torch.no_grad():
        return job()


def _in_new_process(job: Callable[[], float]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_after_imports, job).result()


def _cold_and_warm(job: Callable[[], float]) -> dict[str, float]:
    """The second process finds what the first has left in the caches."""
    with empty_caches("MESHLOOM_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        return {"cold s": _in_new_process(job), "warm s": _in_new_process(job)}


def _first_step(system: str, name: str, settings: Settings) -> float:
    work = replace(decode(name, 1, settings), history=None)
    model = randomized(work.construct, settings.dtype)
    synchronize()
    start = time.perf_counter()
    with SYSTEMS[system](model, work, settings) as step:
        step()
        synchronize()
        return time.perf_counter() - start


def measure_start(name: str, settings: Settings) -> Figures:
    """From a module on the device to its first decode step's result, with no search."""
    settings = replace(settings, tune=False)
    peers = [peer for peer in settings.peers if peer != "eager"]
    figures = {
        system: _cold_and_warm(partial(_first_step, system, name, settings))
        for system in ("meshloom", *peers)
    }
    for peer in peers:
        figures["meshloom"][f"over {peer}"] = (
            figures[peer]["cold s"] / figures["meshloom"]["cold s"]
        )
    return figures


def _first_token(folder: str, settings: Settings) -> float:
    from generating import generate

    for module in ("meshloom.frontends.huggingface", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)
    start = time.perf_counter()
    generate(folder, range(8), 1, settings)
    return time.perf_counter() - start


def measure_generate_start(name: str, settings: Settings) -> Figures:
    """The whole of `meshloom generate`, for one token and with no search."""
    from generating import checkpoint

    settings = replace(settings, tune=False)
    with checkpoint(settings.shape(name), settings.dtype) as folder:
        return {"meshloom": _cold_and_warm(partial(_first_token, folder, settings))}


def _compilation(name: str, layers: int, settings: Settings) -> float:
    with torch.device("meta"):
        model = Decoder(replace(settings.shape(name), layers=layers), 1, CONTEXT)
        inputs = torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    exported = torch.export.export(model.eval().to(settings.dtype), inputs)
    shard = model.SHARDED if settings.mesh.size > 1 else None
    start = time.perf_counter()
    build_executable(ml.trace(exported, mesh=settings.mesh, shard=shard), default_target())
    return time.perf_counter() - start


def measure_compilation(name: str, few: int, many: int, settings: Settings) -> Figures:
    """From an exported decoder to its kernels' source, at two depths."""
    short, long = (
        _in_new_process(partial(_compilation, name, settings.count(layers), settings))
        for layers in (few, many)
    )
    return {f"{few} layers": {"s": short}, f"{many} layers": {"s": long, "growth": long / short}}
