"""The program that each worker of a process session runs."""

import faulthandler
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from meshloom.runtime.execute.host import Host
from meshloom.runtime.faults import fault
from meshloom.runtime.session.requests import Request
from meshloom.runtime.workers.messages import decode, encode
from meshloom.runtime.workers.stacks import stack_file

_WATCH_SECONDS = 0.25


def serve(worker: int, connection: Connection) -> None:
    """The first message holds the arguments of a `Host`. Each later one is a `Request`, which gets
    a reply, or a list of handles to drop, which gets none.
    """
    host: Host | None = None

    def reply_to(data: bytes) -> memoryview | None:
        nonlocal host
        try:
            message = decode(data)
            # The bytes may be a shard of a weight, which must not be held twice.
            del data
            if host is None:
                host = Host(*message)
                return encode({})
            if isinstance(message, Request):
                return encode(host.answer(message))
        except Exception as error:
            return encode(fault(worker, "to start", error))
        host.drop(message)
        return None

    while True:
        if reply := reply_to(connection.recv_bytes()):
            connection.send_bytes(reply)
        # An idle worker must not keep a large reply.
        del reply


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
    # Standard output is the controller's alone.
    sys.stdout = sys.stderr
    with suppress(EOFError, OSError), stack_file(Path(folder), int(worker)).open("w") as stack:
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        serve(int(worker), Connection(int(descriptor)))
    _leave(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
