"""What an internal failure leaves: the failing pass's input, and a command that fails on it."""

import shlex
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import DiagnosticException

from meshloom.core.errors import CompileError, Error, InternalError
from meshloom.dialects.text.module import load_dialects, parse, print_module
from meshloom.dialects.verifier import InvalidIRError, verify
from meshloom.driver.pass_manager.names import pass_names


class History:
    """A module before any pass, and the passes so far.

    A copy before every pass would cost more than most passes do. They are deterministic, so the
    input of one that fails is made again.
    """

    def __init__(self, start: ModuleOp | str) -> None:
        self._start = start
        self._steps: list[ModulePass] = []

    @contextmanager
    def running(self, step: ModulePass) -> Iterator[None]:
        self._steps.append(step)
        try:
            yield
        except (Error, MemoryError, Warning):
            raise
        except DiagnosticException as error:
            raise CompileError(f"{step.name}: {error}") from error
        except Exception as error:
            summary = "".join(traceback.format_exception_only(error)).strip()
            raise self._failure(error, f"failed with {summary}") from error

    @contextmanager
    def checking(self) -> Iterator[None]:
        """IR that was valid and no longer is shows a fault in a pass."""
        try:
            yield
        except InvalidIRError as error:
            # This raises the user's own error, if the module was invalid from the start.
            verify(self._original())
            raise self._failure(error, f"left invalid IR: {error}") from error

    def _original(self) -> ModuleOp:
        return parse(self._start) if isinstance(self._start, str) else self._start.clone()

    def _culprit(self) -> tuple[str, Sequence[ModulePass]]:
        """The first pass that fails or leaves invalid IR, with its input. If none does so again,
        all of them with theirs.
        """
        module, dialects = self._original(), load_dialects(Context())
        first = print_module(module)
        for step in self._steps:
            given = print_module(module)
            try:
                step.apply(dialects, module)
                verify(module)
            except Exception:
                return given, [step]
        return first, self._steps

    def _failure(self, cause: Exception, what: str) -> InternalError:
        text, steps = self._culprit()
        error = InternalError(f"internal failure: {steps[-1].name} {what}")
        # A full disk must not hide the failure.
        with suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix="meshloom-failure-"))
            words = ["meshloom-opt", str(folder / "input.mlir"), "-p", ",".join(map(str, steps))]
            command, trace = shlex.join(words), "".join(traceback.format_exception(cause))
            files = {"input.mlir": text, "command.sh": f"{command}\n", "traceback.txt": trace}
            for name, content in files.items():
                (folder / name).write_text(content, "utf-8", "backslashreplace")
            absent = [step.name for step in steps if step.name not in pass_names()]
            needs = f", once {absent[0]} has an entry point" if absent else ""
            error = InternalError(
                f"{error}\n  its input and the traceback are in {folder}\n"
                f"  to reproduce it{needs}: {command}"
            )
        return error
