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

from meshloom.core.errors import ExecutionError
from meshloom.core.sizes import symbol
from meshloom.runtime.checkpoint import ArrayWeights
from meshloom.runtime.session import open_session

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
from meshloom.runtime.checkpoint import ArrayWeights
from meshloom.runtime.session import open_session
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


def test_a_large_message_arrives_whole_each_way(build):
    b, x = build(tp=2), np.random.default_rng(0).random(25 << 20, np.float32)
    b.output(b.input("x", [symbol("n")]), [symbol("n")])
    assert np.array_equal(b.open("process").call([x])[0], x)
