"""What both commands do at their edge: `--version`, and turning failures into messages."""

import argparse
import atexit
import errno
import gc
import os
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn

from meshloom.core.errors import Error, InternalError
from meshloom.tools.terminal import show_warning

# What a shell reports for a process that these signals end.
_INTERRUPTED, _PIPE_CLOSED = 130, 141
_INTERNAL = 70  # EX_SOFTWARE
_UNWRITABLE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO
_OBJECTS_BETWEEN_COLLECTIONS, _USUAL_THRESHOLDS = 2_000_000, gc.get_threshold()


class _Version(argparse.Action):
    """argparse's own action needs the version beforehand, which would slow every command down."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"{parser.prog} {version('meshloom')}, on xDSL {version('xdsl')}")
        parser.exit()


def add_version_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-v", "--version", action=_Version, nargs=0, help="show the version")


def status_of(command: Callable[[], int | None]) -> int:
    """Runs a command, and gives the status that its process exits with."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            try:
                return command() or 0
            finally:
                sys.stdout.flush()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return _INTERNAL if isinstance(error, InternalError) else 1
    except MemoryError:
        print("error: there is not enough memory", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        _drop_output()
        return _PIPE_CLOSED
    except OSError as error:
        # Whatever opens a file reports its own failures, so one without a name is a stream's.
        if error.errno not in _UNWRITABLE or error.filename:
            raise
        _drop_output()
        print(f"error: cannot write the output: {error.strerror}", file=sys.stderr)
        return 1


def run_as_process(main: Callable[[], int]) -> NoReturn:
    """Nearly all that a command makes lasts until it ends: libraries, graphs and kernels. Python
    would spend a sixth of its time looking for cycles among them, and then a second freeing them.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    statuses: list[int] = []

    # Handlers run last to first, so this one follows those of all that `main` imports.
    @atexit.register
    def leave() -> None:
        for status in statuses:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    statuses.append(main())
    sys.exit(*statuses)


def collect_as_usual() -> None:
    """For a command that has started up, and now runs without end."""
    gc.set_threshold(*_USUAL_THRESHOLDS)


def _drop_output() -> None:
    """Python flushes once more as it exits, and would report the same failure then."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
