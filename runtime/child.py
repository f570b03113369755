"""The program that each worker of a process session runs."""

import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from meshloom.runtime.faults import fault
from meshloom.runtime.team import Team

_WATCH_SECONDS = 0.25


def serve(worker: int, connection: Connection) -> None:
    """The first request holds the arguments of a `Team`; the others name one of its methods."""
    team = None
    while True:
        request = connection.recv()
        reply = None
        try:
            if team is None:
                team = Team(*request)
            else:
                reply = getattr(team, request[0])(*request[1:])
        except Exception as error:
            reply = fault(worker, "to start" if team is None else f"to {request[0]}", error)
        connection.send(reply)


def _leave(folder: str) -> NoReturn:
    """Tidies up for a controller that could not, and exits without waiting on any peer."""
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _watch(controller: int, folder: str) -> None:
    # The main thread may be deep in a kernel or a collective when the controller dies.
    while os.getppid() == controller:
        time.sleep(_WATCH_SECONDS)
    _leave(folder)


def main(worker: str, descriptor: str, controller: str, folder: str) -> None:
    threading.Thread(target=_watch, args=(int(controller), folder), daemon=True).start()
    os.set_inheritable(int(descriptor), False)
    with suppress(EOFError, OSError):
        serve(int(worker), Connection(int(descriptor)))
    _leave(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
