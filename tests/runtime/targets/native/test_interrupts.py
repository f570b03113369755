"""Ctrl-C, timeouts, forks and exits, while native code runs."""

import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from native_kernels import UNTIL_STOPPED, call_back

from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError
from meshloom.runtime.session.options import SessionOptions

SHORT, ENDLESS = ([np.array(n)] for n in (0, 1))


def endless(b, started=lambda: None, programs=1, **options):
    """Its second launch runs until it is stopped, unless its input is zero. The third counts."""
    x, y = b.input("x", [], dtype=DType.I64), b.tensor([], DType.I64)
    one, calls = b.weight("one", []), b.state([])
    call_back(b, lambda _: started(), x, 1)
    b.launch("until_stopped", UNTIL_STOPPED, x, y, programs=programs, language="llvm", flops=2**40)
    b.add(calls, one, calls)
    b.output(calls, [])
    return b.open(SessionOptions("thread", **options), {"one": np.ones((), np.float32)})


def signalling(pending):
    """Each item of `pending` sends one SIGINT."""

    def send():
        if pending and pending.pop():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    return send


@contextmanager
def handling(handler):
    earlier = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize(("workers", "threads", "programs"), [(1, 1, 1), (1, 3, 1), (2, 2, 10**6)])
def test_ctrl_c_ends_a_call_and_the_program_goes_on_after_a_reset(
    build, workers, threads, programs
):
    pending = []
    session = endless(build("cpu", tp=workers), signalling(pending), programs, threads=threads)
    for call in (session.call, lambda x: next(session.repeat(x, 1, {}, []))):
        pending.append(True)
        with handling(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
            call(ENDLESS)
        with pytest.raises(ExecutionError, match="updated the state: it was interrupted"):
            session.call(SHORT)
        session.reset()
        assert session.call(SHORT)[0] == 1


def test_any_exception_of_a_handler_ends_a_call(build):
    session = endless(build("cpu"), signalling([True]))
    with handling(lambda *_: 1 / 0), pytest.raises(ExecutionError, match="stopped by ZeroDiv"):
        session.call(ENDLESS)
    assert session.needs_reset


def test_a_handler_that_does_not_raise_leaves_the_call_whole(build):
    handled, refusals = threading.Event(), []
    send = signalling([True])
    session = endless(build("cpu"), lambda: (send(), handled.wait(60)))

    def handler(*_):
        with pytest.raises(ExecutionError, match="inside one of its own calls") as refusal:
            session.call(SHORT)
        refusals.append(refusal)
        handled.set()

    with handling(handler):
        assert session.call(SHORT)[0] == 1 and refusals


def test_a_handler_may_close_the_session(build):
    session = endless(build("cpu"), signalling([True]), threads=2)
    with handling(lambda *_: session.close()), pytest.raises(ExecutionError, match="was closed"):
        session.call(ENDLESS)


def test_a_timeout_stops_the_kernel(build):
    threads = []
    session = endless(build("cpu"), lambda: threads.append(threading.current_thread()), timeout=2)
    with pytest.raises(ExecutionError, match="within the timeout"):
        session.call(ENDLESS)
    threads[0].join(60)
    assert not threads[0].is_alive()


SCRIPT = """
import os, sys, threading, warnings
import numpy as np
from conftest import Builder
from native_kernels import UNTIL_STOPPED, call_back
from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError
from meshloom.runtime.session.options import SessionOptions

warnings.simplefilter("ignore", DeprecationWarning)
options, started = SessionOptions("thread", threads=3), threading.Event()

def adding(dtype):
    b = Builder([], "cpu")
    x, y = b.input("x", [999], dtype=dtype), b.tensor([999], dtype)
    b.add(x, x, y)
    b.output(y, [999])
    return b.open(options)

b = Builder([], "cpu")
x, y = b.input("x", [], dtype=DType.I64), b.tensor([], DType.I64)
call_back(b, lambda _: started.set(), x, 1)
b.launch("until_stopped", UNTIL_STOPPED, x, y, language="llvm")
b.output(y, [])
idle, busy = adding(DType.F32), b.open(options)
idle.call([np.ones(999, np.float32)])
threading.excepthook = lambda _: None
threading.Thread(target=busy.call, args=[[np.array(1)]], daemon=True).start()
started.wait()
if not (child := os.fork()):
    try:
        idle.call([np.ones(999, np.float32)])
    except ExecutionError as error:
        print("fork" in str(error), adding(DType.I64).call([np.ones(999, np.int64)])[0].sum())
    sys.exit()
print(os.waitpid(child, 0)[1], idle.call([np.ones(999, np.float32)])[0].sum())
"""


def test_a_fork_and_an_exit_in_the_middle_of_a_call():
    tests = Path(__file__).parents[3]
    path = f"import sys; sys.path[:0] = {[str(tests / 'runtime'), str(tests / 'support')]}"
    done = subprocess.run(
        [sys.executable, "-P", "-c", path + SCRIPT], capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "True 1998\n0 1998.0\n", "")
