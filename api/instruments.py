"""The built-in instruments. Those that print write to `file`, or else to standard error."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from meshloom.core.errors import CompileError
from meshloom.dialects.text.module import print_module
from meshloom.dialects.verifier import verify
from meshloom.driver.pass_manager.context import Instrument, PassContext
from meshloom.driver.pass_manager.names import find_pass

__all__ = ["DumpStages", "PrintAfter", "PrintBefore", "PrintChanged", "Timing", "VerifyEach"]


class _Printing(Instrument):
    def __init__(self, file: TextIO | None) -> None:
        if file is not None and not callable(getattr(file, "write", None)):
            raise CompileError(f"file: expected an open text file, not {file!r}")
        self._file = file

    def _print(self, text: str) -> None:
        (self._file or sys.stderr).write(f"{text}\n")


class Timed(NamedTuple):
    name: str
    seconds: float


class Timing(_Printing):
    """Prints the time of each pass as the context is left, and keeps them in `passes`.

    Put it last, so that it does not count the other instruments' time.
    """

    def __init__(self, *, file: TextIO | None = None) -> None:
        super().__init__(file)
        self.passes: list[Timed] = []
        # By module, since several threads may share a context.
        self._starts: dict[int, float] = {}

    def enter(self) -> None:
        self.passes = []

    def before_pass(self, step: ModulePass, module: ModuleOp) -> None:
        self._starts[id(module)] = time.perf_counter()

    def after_pass(self, step: ModulePass, module: ModuleOp) -> None:
        self.passes.append(Timed(step.name, time.perf_counter() - self._starts.pop(id(module))))

    def exit(self) -> None:
        for name, seconds in self.passes:
            self._print(f"Pass {name} took {seconds:.6f} seconds")
        if len(self.passes) > 1:
            self._print(f"All passes took {sum(each.seconds for each in self.passes):.6f} seconds")


class _PrintingIR(_Printing):
    """For the passes of these names, or else for all."""

    def __init__(self, *names: str, file: TextIO | None = None) -> None:
        super().__init__(file)
        for name in names:
            if not isinstance(name, str):
                raise CompileError(f"expected names of passes, one an argument, not {name!r}")
        self._names = names

    def enter(self) -> None:
        added = [step.name for step in PassContext.current().added]
        for name in self._names:
            if name not in added:
                find_pass(name, added)

    def _watches(self, step: ModulePass) -> bool:
        return not self._names or step.name in self._names


class PrintBefore(_PrintingIR):
    """Prints the module before the passes of these names, or else before each."""

    def before_pass(self, step: ModulePass, module: ModuleOp) -> None:
        if self._watches(step):
            self._print(f"// IR before {step.name}\n{module!s}")


class PrintAfter(_PrintingIR):
    """Prints the module after the passes of these names, or else after each."""

    def after_pass(self, step: ModulePass, module: ModuleOp) -> None:
        if self._watches(step):
            self._print(f"// IR after {step.name}\n{module!s}")


class PrintChanged(_PrintingIR):
    """As `PrintAfter`, but only where the pass changed the module's text."""

    def __init__(self, *names: str, file: TextIO | None = None) -> None:
        super().__init__(*names, file=file)
        self._before: dict[int, str] = {}

    def before_pass(self, step: ModulePass, module: ModuleOp) -> None:
        if self._watches(step):
            self._before[id(module)] = str(module)

    def after_pass(self, step: ModulePass, module: ModuleOp) -> None:
        if self._watches(step) and (text := str(module)) != self._before.pop(id(module)):
            self._print(f"// IR after {step.name}\n{text}")


class VerifyEach(Instrument):
    """Verifies the module after each pass, and not only after the last."""

    def after_pass(self, step: ModulePass, module: ModuleOp) -> None:
        verify(module)


class DumpStages(Instrument):
    """Writes the module into a folder as `000-input.mlir`, `001-canonicalize.mlir` and so on.

    It overwrites nothing: the numbers go on from those that are there.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
            raise CompileError(f"expected the path of a folder to dump into, not {folder!r}")
        self._folder = Path(folder)
        self._last: ModuleOp | None = None

    def enter(self) -> None:
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)

    def exit(self) -> None:
        self._last = None

    def before_pass(self, step: ModulePass, module: ModuleOp) -> None:
        if module is not self._last:
            self._last = module
            self._dump("input", module)

    def after_pass(self, step: ModulePass, module: ModuleOp) -> None:
        self._dump(re.sub(r"[^\w.-]", "_", step.name), module)

    def _dump(self, stage: str, module: ModuleOp) -> None:
        with self._writing():
            found = (re.match(r"([0-9]+)-", file.name) for file in self._folder.glob("*.mlir"))
            number = max((int(match[1]) + 1 for match in found if match), default=0)
            file = self._folder / f"{number:03}-{stage}.mlir"
            file.write_text(print_module(module), encoding="utf-8")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise CompileError(f"cannot dump into {self._folder}: {reason}") from None
