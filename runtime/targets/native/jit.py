"""Turning LLVM IR into machine code in this process."""

import threading
from functools import cache, lru_cache
from itertools import count
from typing import Any

import llvmlite.binding as llvm

from meshloom.runtime.targets.native.processor import Processor, host_processor

KEPT_MODULES = 2048

_LOCK = threading.RLock()
_NUMBERS = count()


class Code:
    """A function in memory, which stays there as long as this does."""

    def __init__(self, library: Any, name: str) -> None:
        self._library = library
        self.address: int = library[name]


@lru_cache(KEPT_MODULES)
def load(name: str, source: str) -> Code:
    """The function `name` of a module."""
    with _LOCK:
        library = llvm.JITLibraryBuilder().add_object_img(_compile(source, host_processor()))
        library.add_current_process().export_symbol(name)
        return Code(library.link(_linker(), f"module{next(_NUMBERS)}"), name)


def _compile(source: str, processor: Processor) -> bytes:
    machine = _machine(processor)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


@cache
def _machine(processor: Processor) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*processor, opt=2, reloc="pic", codemodel="small")


@cache
def _linker() -> Any:
    # JITLink keeps an object's sections together, which the small code model needs.
    return llvm.create_lljit_compiler(_machine(host_processor()), use_jit_link=True)
