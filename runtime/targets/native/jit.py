"""Machine code in this process's memory, found by its source."""

import os
import platform
import threading
import weakref
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from itertools import count
from typing import Any

import llvmlite.binding as llvm

from meshloom.runtime.targets.native import processor
from meshloom.runtime.targets.native.code_cache import CodeCache
from meshloom.runtime.targets.native.codegen import SETTINGS, compile_modules, target_machine

KEPT_MODULES = 1024
"""The modules that were used last stay loaded. Any other is freed with its last table."""

_HALF_CONVERSIONS = (b"__extendhf", b"__truncsfhf2", b"__truncdfhf2")

_LOCK = threading.RLock()
# A fork must not copy LLVM in the middle of a change.
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


class Module:
    """Its functions stay in memory as long as it does."""

    _numbers = count()

    def __init__(self, code: bytes) -> None:
        self._code = code
        self._libraries: list[Any] = []
        self._addresses: dict[str, int] = {}
        weakref.finalize(self, _DROPPED.append, self._libraries).atexit = False

    def address(self, function: str) -> int:
        if function not in self._addresses:
            with _LOCK:
                self._libraries.append(self._find(function))
                self._addresses[function] = self._libraries[-1][function]
        return self._addresses[function]

    def _find(self, function: str) -> Any:
        if self._libraries:
            return _linker().lookup(self._libraries[0].name, function)
        library = llvm.JITLibraryBuilder().add_object_img(self._code).export_symbol(function)
        if any(name in self._code for name in _HALF_CONVERSIONS):
            library.add_object_img(load(packaged("half"))._code)
        return library.add_current_process().link(_linker(), f"module{next(self._numbers)}")


_RECENT: dict[str, Module] = {}
_LOADED = weakref.WeakValueDictionary[str, Module]()
_DROPPED: list[list[Any]] = []
"""The libraries of collected modules. Collection may happen anywhere, without the lock."""


def load_all(sources: Iterable[str], threads: int = 1) -> dict[str, Module]:
    """By source. What neither this process nor the disk has is compiled on up to `threads`."""
    with _LOCK:
        known = {source: _LOADED.get(source) for source in sources}
        missing = [source for source, module in known.items() if module is None]
        codes = _object_codes(missing, threads) if missing else {}
        modules = {source: module or Module(codes[source]) for source, module in known.items()}
        for source, module in modules.items():
            _RECENT.pop(source, None)
            _RECENT[source] = _LOADED[source] = module
        while len(_RECENT) > KEPT_MODULES:
            del _RECENT[next(iter(_RECENT))]
        while _DROPPED:
            for library in reversed(_DROPPED.pop()):
                library.close()
    return modules


def load(source: str) -> Module:
    return load_all([source])[source]


@cache
def packaged(name: str) -> str:
    """The source of one of the runtime's own modules."""
    return (files(__package__) / "ir" / f"{name}.ll").read_text(encoding="utf-8")


def with_intrinsics(name: str) -> str:
    """The same, joined with the functions that differ between architectures."""
    is_arm = platform.machine().lower() in processor.ARM_MACHINES
    return packaged(name) + packaged("aarch64" if is_arm else "x86_64")


def _object_codes(sources: list[str], threads: int) -> dict[str, bytes]:
    host = processor.host_processor()
    disk = CodeCache((llvm.llvm_version_info, llvm.get_process_triple(), host, SETTINGS))
    stored = {source: code for source in sources if (code := disk.read(source))}
    compiled = compile_modules([each for each in sources if each not in stored], host, threads)
    disk.write(compiled)
    return stored | compiled


@cache
def _linker() -> Any:
    # JITLink keeps an object's sections together, which the small code model needs.
    machine = target_machine(processor.host_processor())
    return llvm.create_lljit_compiler(machine, use_jit_link=True)
