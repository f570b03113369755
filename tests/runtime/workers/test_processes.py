"""Process sessions: faults, and leaving nothing behind."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from meshloom import runtime
from meshloom.core.errors import ExecutionError
from meshloom.core.mesh import Mesh
from meshloom.core.sizes import symbol
from meshloom.runtime.session.options import SessionOptions
from meshloom.runtime.session.session import open_session
from meshloom.runtime.weights.checkpoint import ArrayWeights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

STALL = """
import time

def stall(rank):
    print("noise", flush=True)
    time.sleep(60 * rank)
"""

# It has no __main__ guard, on purpose.
CONTROLLER = """
import pickle, sys
from meshloom.runtime.weights.checkpoint import ArrayWeights
from meshloom.runtime.session.session import open_session
session = open_session(pickle.load(sys.stdin.buffer), ArrayWeights({}), "process")
print(*session.pids, flush=True)
session.call([])
"""


def running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_worker_killed_while_another_waits_in_a_collective(build):
    b = build(tp=2)
    total = b.tensor([4])
    b.launch("stall", STALL, sizes=b.mesh.ranks)
    b.collective("all_reduce", "tp", total, total, "sum")
    session = b.open("process")
    threading.Timer(0.3, os.kill, (session.pids[1], signal.SIGKILL)).start()
    start = time.monotonic()
    with pytest.raises(ExecutionError, match="worker 1 died of signal 9"):
        session.call([])
    assert time.monotonic() - start < 5
    assert not any(map(running, session.pids))
    with pytest.raises(ExecutionError, match="closed"):
        session.call([])


def test_a_worker_killed_between_calls(build):
    session = build(tp=2).open("process")
    os.kill(session.pids[0], signal.SIGKILL)
    with pytest.raises(ExecutionError, match="worker 0 died"):
        session.call([])
    assert not any(map(running, session.pids))


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_their_controller(build, tmp_path, ending):
    b = build(tp=2)
    b.launch("stall", STALL, sizes=(1 if ending else 0,))
    script, scratch = tmp_path / "script.py", tmp_path / "scratch"
    # A job started in the background inherits an ignored SIGINT.
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    script.write_text(restore + CONTROLLER)
    scratch.mkdir()
    with subprocess.Popen(
        [sys.executable, script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(scratch)},
    ) as controller:
        controller.stdin.write(pickle.dumps(b.executable()))
        controller.stdin.flush()
        pids = list(map(int, controller.stdout.readline().split()))
        if ending:
            time.sleep(0.2)
            controller.send_signal(ending)
        # The workers share the controller's stderr, so this waits for them too.
        output, errors = controller.communicate(timeout=5)
    deadline = time.monotonic() + 1
    while any(map(running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(pids) == 2
    assert not any(map(running, pids))
    assert output == b""
    assert errors.count(b"Traceback") == (ending == signal.SIGINT)
    assert not list(scratch.iterdir())


def test_a_dropped_session_leaves_nothing(build, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    descriptors = os.listdir("/proc/self/fd")
    pids = open_session(build(tp=2).executable(), ArrayWeights({}), "process").pids
    assert not any(map(running, pids))
    assert os.listdir("/proc/self/fd") == descriptors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mebibytes", [1, 100])
def test_a_large_message_arrives_whole_each_way(build, mebibytes):
    b, x = build(tp=2), np.random.default_rng(0).random(mebibytes << 18, np.float32)
    b.output(b.input("x", [symbol("n")]), [symbol("n")])
    session = b.open("process")
    assert np.array_equal(session.call([x])[0], x)
    assert np.array_equal(session.copy_from_worker(session.send_to_workers([x[:1], x]), 1), x)


def listening(pid):
    """The addresses of a process's listening TCP sockets, as the kernel prints them."""
    own = {os.readlink(each) for each in Path(f"/proc/{pid}/fd").iterdir()}
    tables = (Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6"))
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def test_workers_listen_on_loopback_and_the_stuck_one_is_told_from_those_that_wait(build):
    b = build(tp=2)
    total = b.tensor([4])
    b.launch("stall", STALL, sizes=b.mesh.ranks)
    b.collective("all_reduce", "tp", total, total, "sum")
    session = b.open(SessionOptions("process", timeout=4))
    addresses = {address for pid in session.pids for address in listening(pid)}
    assert addresses and addresses <= {"0100007F", "00000000000000000000000001000000"}
    with pytest.raises(ExecutionError, match=r"(?s)^worker 1 did not answer.* 4 s.* in stall"):
        session.call([])
    assert session.is_closed and not any(map(running, session.pids))
    with pytest.raises(ExecutionError, match="closed, since worker 1 did not answer"):
        session.synchronize()


@pytest.mark.parametrize("size", [1, 1 << 21], ids=["waiting for a reply", "while sending"])
def test_a_stopped_worker_times_out(size):
    session = runtime.Session(Mesh(tp=2), "process", target="cpu", timeout=2)
    os.kill(session.pids[1], signal.SIGSTOP)
    with pytest.raises(ExecutionError, match="worker 1 did not answer within the timeout of 2 s"):
        session.send_to_workers([np.zeros(size)] * 2)
    assert not any(map(running, session.pids))


def test_a_thread_session_with_a_timeout_gives_control_back():
    gate = threading.Event()
    runtime.register_function("wait", lambda: gate.wait())
    session = runtime.Session(target="cpu", timeout=0.1)
    with pytest.raises(ExecutionError, match=r"(?s)timeout of 0.1 s.*gate.wait"):
        session.call_function("wait")
    gate.set()
    assert session.is_closed


def test_a_fork_of_the_controller_leaves_the_workers_alone():
    script = """
import os, sys, warnings
import meshloom as ml
warnings.simplefilter("ignore")
session = ml.runtime.Session(kind="process", target="cpu")
x = session.empty(2)
if not os.fork():
    del x
    sys.exit()
os.wait()
print(session.copy_from_worker(x, 0))
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"[0. 0.]\n"


def test_a_notebook_starts_workers_that_run_its_functions(tmp_path):
    # As in a notebook, `__main__` has no file, and the source of a function is nowhere.
    cells = """
import sys
import meshloom as ml

class Scale:
    by = 3

@ml.runtime.register_function("scale")
def scale(x):
    print("from a worker")
    return Scale.by * x

with ml.runtime.Session(kind="process", target="cpu") as session:
    print(session.copy_from_worker(session.call_function("scale", 2), 0))
assert not {"xdsl", "torch"} & set(sys.modules)
"""
    ended = subprocess.run([sys.executable, "-"], input=cells, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "6\n", "from a worker\n")


@pytest.mark.parametrize("options", [{"timeout": 600}, {"kind": "process"}], ids=str)
def test_fifty_sessions_leave_nothing(tmp_path, monkeypatch, options):
    def census():
        return set(threading.enumerate()), len(os.listdir("/proc/self/fd")), [*tmp_path.iterdir()]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    (threads, descriptors, _), pids = census(), set()
    for _ in range(50):
        with runtime.Session(target="cpu", **options) as session:
            session.empty(1)
            pids |= {*session.pids} - {os.getpid()}
    now = census()
    assert now[0] <= threads and now[1] <= descriptors and now[2] == []
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_ten_thousand_calls_leave_memory_flat(build, kind):
    def here():
        # Python's cache of attribute lookups holds up to 4,096 of the names that unpickling makes.
        sys._clear_type_cache()
        gc.collect()
        return sys.getallocatedblocks()

    def blocks():
        there = session.copy_from_worker(session.call_function("blocks"), 0)
        return np.array([here(), there])

    def calls(count):
        for n in range(count):
            session.call([x])
            if n % 10 == 0:
                session.empty(1)

    b, x = build(), np.ones(4, np.float32)
    b.add(b.input("x", [4]), 0, b.tensor([4]))
    b.output(1, [4])
    session = b.open(kind)
    runtime.register_function("blocks", here)
    calls(100)
    before = blocks()
    calls(10_000)
    # One object kept by each call, or by each reference, would be well past this.
    assert (blocks() - before < 200).all()
