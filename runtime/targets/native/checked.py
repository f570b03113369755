"""The `cpu` target in the checking mode.

Each launch runs twice, on copies of its tensors: once where each copy, and the scratch, begins
right after memory that faults when touched, and once where it ends right before such memory. The
second run takes the programs one at a time and backwards, and must give the same bytes.
"""

import ctypes
import mmap
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np

from meshloom.core.errors import ExecutionError
from meshloom.core.executable import ALIGNMENT
from meshloom.runtime.arrays import address_of
from meshloom.runtime.targets.checked_numpy import CheckedCpuDevice
from meshloom.runtime.targets.native import jit
from meshloom.runtime.targets.native.commands import Command, Recording, Span
from meshloom.runtime.targets.native.device import NativeDevice, Replay

_GUARD_BYTES = 1 << 28
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)
_POINTER, _NUMBER = ctypes.c_void_p, ctypes.c_int64

_C = ctypes.CDLL(None, use_errno=True)

_LOCK = threading.Lock()
"""Signal handlers belong to the process, and so do the regions."""
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


class _Region:
    """Whole pages between two guards."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = -(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._memory = mmap.mmap(-1, self.nbytes + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE, prot=0)
        self._start = address_of(np.frombuffer(self._memory, np.uint8)) + _GUARD_BYTES
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if _C.mprotect(_POINTER(self._start), ctypes.c_size_t(self.nbytes), access):
            raise OSError(ctypes.get_errno(), "cannot map memory between guard pages")

    def place(self, nbytes: int, at_end: bool) -> int:
        return self._start + (self.nbytes - nbytes) * at_end


_REGIONS: dict[int, _Region] = {}


def _guarded(number: int, nbytes: int, at_end: bool) -> int:
    if number not in _REGIONS or _REGIONS[number].nbytes < nbytes:
        _REGIONS[number] = _Region(nbytes)
    return _REGIONS[number].place(nbytes, at_end)


@cache
def _trap() -> tuple[jit.Module, Any]:
    module = jit.load(jit.with_intrinsics("trap"))
    return module, ctypes.CFUNCTYPE(ctypes.c_int, *[_NUMBER] * 7)(module.address("attempt"))


@contextmanager
def _trapping() -> Iterator[None]:
    # Room for a `struct sigaction`, whose layout does not matter here.
    saved = {number: ctypes.create_string_buffer(512) for number in _FAULTS}
    for number, action in saved.items():
        _C.sigaction(number, None, action)
    try:
        for number in _FAULTS:
            _C.signal(number, _POINTER(_trap()[0].address("escape")))
        yield
    finally:
        for number, action in saved.items():
            _C.sigaction(number, action, None)


def _bytes_of(span: Span) -> range:
    start = span.offset + (_NUMBER.from_address(span.origin).value if span.origin else 0)
    return range(start, start + span.nbytes)


def _blocks(tensors: Sequence[range]) -> list[range]:
    """Tensors that overlap are copied together, so that they still do."""
    blocks: list[range] = []
    for each in sorted(filter(None, tensors), key=lambda each: each.start):
        if blocks and each.start < blocks[-1].stop:
            blocks[-1] = range(blocks[-1].start, max(blocks[-1].stop, each.stop))
        else:
            blocks.append(each)
    return blocks


def _run_on_copies(
    command: Command, kernel: int, tensors: Sequence[range], blocks: Sequence[range], at_end: bool
) -> list[bytes]:
    """Gives what the blocks hold afterwards."""
    copies = {block: _guarded(n, len(block), at_end) for n, block in enumerate(blocks, 1)}
    for block, copy in copies.items():
        ctypes.memmove(copy, block.start, len(block))
    # An empty tensor lies in a guard.
    nowhere = _guarded(-1, 0, at_end=True)
    addresses = [
        next((c + each.start - b.start for b, c in copies.items() if each.start in b), nowhere)
        if each
        else nowhere
        for each in tensors
    ]
    words = np.array([*addresses, *command.sizes, 0], np.int64)
    arguments, stop = address_of(words), address_of(words[-1:])
    nbytes = -(-command.scratch // ALIGNMENT) * ALIGNMENT
    scratch, step = _guarded(0, nbytes, at_end), 1 if at_end else command.programs
    with _trapping():
        fault = _trap()[1](kernel, arguments, command.programs, step, scratch, nbytes, stop)
    if fault:
        # The handler never returned, so its signal is still blocked.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [fault])
        side = "past the end" if at_end else "outside"
        what = f"touched memory {side} of its tensors or its scratch"
        is_access = fault in (signal.SIGSEGV, signal.SIGBUS)
        raise _fault(command, what if is_access else f"raised {signal.Signals(fault).name}")
    return [ctypes.string_at(copy, len(block)) for block, copy in copies.items()]


def _run_checked(command: Command, kernel: int) -> None:
    tensors = list(map(_bytes_of, command.spans))
    blocks = _blocks(tensors)
    with _LOCK:
        first, second = (_run_on_copies(command, kernel, tensors, blocks, e) for e in (False, True))
    if first != second:
        raise _fault(command, "gives other bytes when its programs run apart, in another order")
    for block, contents in zip(blocks, first, strict=True):
        # An input may lie in memory that cannot be written.
        if contents != ctypes.string_at(block.start, len(block)):
            ctypes.memmove(block.start, contents, len(block))


def _fault(command: Command, what: str) -> ExecutionError:
    return ExecutionError(f"memory check: the kernel {command.name} {what}")


class _CheckedReplay(Replay):
    def __init__(self, recordings: Sequence[Recording], modules: dict[str, jit.Module]) -> None:
        self._recordings, self._modules = recordings, modules

    def __call__(self) -> None:
        self.timed()

    def timed(self) -> list[float]:
        seconds = []
        for recording in self._recordings:
            start = perf_counter()
            for command in recording.commands:
                _run_checked(command, self._modules[command.source].address(command.name))
            seconds.append(perf_counter() - start)
        return seconds


class CheckedNativeDevice(NativeDevice, CheckedCpuDevice):
    def replay(self, recordings: Sequence[Recording]) -> Replay:
        return _CheckedReplay(recordings, self.compile(recordings))
