"""From LLVM IR to object code. No pass changes the IR, and no multiplication fuses with a sum."""

import ctypes
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from meshloom.runtime.targets.native.processor import Processor

SETTINGS = {"opt": 2, "reloc": "pic", "codemodel": "small"}

_SOURCE_PER_THREAD = 1 << 13
"""Less IR than this compiles in about the time that another thread takes to start."""

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


@cache
def target_machine(processor: Processor, thread: int = 0) -> Any:
    """Each thread that compiles needs its own."""
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*processor, **SETTINGS)


def compile_modules(sources: Sequence[str], processor: Processor, threads: int) -> dict[str, bytes]:
    """The object code of each source. One call at a time may run."""
    waiting, codes = deque(sorted(sources, key=len)), {}

    def work(thread: int) -> None:
        while True:
            try:
                source = waiting.pop()
            except IndexError:
                return
            codes[source] = _compile(source, target_machine(processor, thread))

    count = min(threads, len(sources), sum(map(len, sources)) // _SOURCE_PER_THREAD)
    with ThreadPoolExecutor(max(count, 1), "meshloom-compile") as executor:
        try:
            others = [executor.submit(work, thread) for thread in range(1, count)]
            work(0)
        finally:
            waiting.clear()
    for each in others:
        each.result()
    return codes


def _compile(source: str, machine: Any) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        with ffi.OutputString() as error:
            if not (buffer := _emit(machine, module, True, error)):
                raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


# This is `TargetMachine.emit_object` without llvmlite's lock, which lets one thread at a time into
# LLVM. LLVM itself only asks that threads share no context and no target machine.
_emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
