"""Builds and loads libcuda.c, and answers its calls. A launch runs the cubin's PTX."""

import ctypes
import os
import re
import subprocess
import tempfile
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import cache, partial
from pathlib import Path

import ptx
import triton

from meshloom.runtime.targets.spills import spilled_bytes
from mock_gpu import devices

_modules = [None]
"""By handle: a cubin, and its GPU."""
_parse = cache(ptx.parse)
_kept = []
"""C holds pointers to these."""


def _load(image):
    devices.not_capturing("loading a module")
    cubin = ptx.read_cubin(lambda offset, size: ctypes.string_at(image + offset, size))
    found = devices.properties(gpu := devices.this_thread.context)
    if re.search(r"\.target sm_(\d+)", cubin.ptx)[1] != f"{found.major}{found.minor}":
        devices.refuse("no kernel image is available for execution on the device")
    _modules.append((cubin, gpu))
    devices.note("load")
    return len(_modules) - 1


def _launch(handle, ctas, threads, shared_bytes, stream, dependent, pointers):
    cubin, gpu = _modules[handle]
    module = _parse(cubin.ptx)
    entry = module.entry
    # A GPU would run it, slowly. This is what holds every kernel of every test to its registers.
    if spilled := spilled_bytes(cubin.local_bytes, cubin.ptx):
        devices.refuse(f"{entry.name} spills {spilled} bytes beside {cubin.registers} registers")
    if gpu != devices.this_thread.context:
        devices.refuse("a kernel was launched in another context than its own")
    if threads != module.threads:
        devices.refuse("a kernel was launched with the wrong number of threads")
    sizes = [entry.variables[name] for name in entry.parameters]
    parameters = [ctypes.string_at(pointers[n], size) for n, size in enumerate(sizes)]
    launch = ptx.Launch(ctas, shared_bytes, parameters, partial(devices.memory_at, gpu=gpu))
    devices.note("launch", entry.name, ctas, threads, shared_bytes, bool(dependent))
    addresses = [int.from_bytes(each[:8], "little") for each in parameters if len(each) >= 8]
    devices.streams[gpu, stream].submit(partial(ptx.run, module, launch), addresses, entry.name)


def _reported(function, failure):
    """An exception cannot cross C."""

    def call(*arguments):
        try:
            return function(*arguments)
        except Exception as error:
            traceback.print_exc()
            _kept.append(ctypes.create_string_buffer(str(error).encode()))
            return failure(ctypes.addressof(_kept[-1]))

    return call


def _context():
    return -1 if devices.this_thread.context is None else devices.this_thread.context


def _build():
    """Once, for this process and those that it starts."""
    if "MOCK_GPU_LIBRARY" not in os.environ:
        _kept.append(folder := tempfile.TemporaryDirectory(prefix="mock-gpu-"))
        headers = Path(triton.__file__).parent / "backends/nvidia/include"
        source, library = Path(__file__).with_name("libcuda.c"), f"{folder.name}/libcuda.so.1"
        flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}"
        subprocess.run([os.environ.get("CC", "gcc"), *flags, source, "-o", library], check=True)
        os.environ |= {"MOCK_GPU_LIBRARY": library, "TRITON_LIBCUDA_PATH": folder.name}
    return os.environ["MOCK_GPU_LIBRARY"]


def install():
    launching = c_void_p, c_int, c_uint, c_uint, c_uint, c_uint64, c_int, POINTER(c_void_p)
    callbacks = [
        CFUNCTYPE(c_int, c_int, c_char_p)(
            lambda gpu, name: getattr(devices.properties(gpu), name.decode())
        ),
        CFUNCTYPE(c_int)(_context),
        CFUNCTYPE(None, c_int)(devices.select),
        CFUNCTYPE(c_int, c_uint64)(lambda address: devices.owner(address)[1] is not None),
        CFUNCTYPE(c_int, c_void_p)(_reported(_load, lambda message: 0)),
        CFUNCTYPE(*launching)(_reported(_launch, lambda message: message)),
        CFUNCTYPE(c_int, c_int, c_char_p)(
            lambda handle, name: getattr(_modules[handle][0], name.decode())
        ),
    ]
    _kept.append(callbacks)
    table = (c_void_p * len(callbacks)).in_dll(ctypes.CDLL(_build()), "mock")
    table[:] = [ctypes.cast(callback, c_void_p) for callback in callbacks]
