"""Keeping a long native call open to Ctrl-C.

Python handles a signal only in the main thread, and only between its own instructions. So another
thread makes the call, while the main thread waits in Python.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

_WAKE_SECONDS = 0.1
"""A signal that the system delivers to another thread does not end the main thread's wait."""


def run_interruptibly(call: Callable[[], None], stop: Callable[[], None]) -> None:
    """If a signal's handler raises, it calls `stop`, and waits until `call` is over."""
    running, finished = threading.RLock(), threading.Lock()
    failures: list[BaseException] = []
    is_wanted = True

    def stand_in() -> None:
        with running:
            try:
                if is_wanted:
                    call()
            except BaseException as error:
                failures.append(error)
        finished.release()

    finished.acquire()
    try:
        threading.Thread(target=stand_in, name="meshloom-call", daemon=True).start()
        while not finished.acquire(timeout=_WAKE_SECONDS):
            pass
    except BaseException:
        is_wanted = False
        # The call's memory must outlive it, however often the user interrupts.
        while True:
            with suppress(BaseException):
                stop()
                running.acquire()
                break
        running.release()
        raise
    if failures:
        raise failures.pop()
