"""Timing the steps of a call. Clocks here are made up, so that no test depends on speed."""

import numpy as np
import pytest

from meshloom.core.errors import ExecutionError
from meshloom.runtime.collectives.backend import Membership
from meshloom.runtime.collectives.local import LocalBackend
from meshloom.runtime.execute.host import Host
from meshloom.runtime.execute.loaded_executable import LoadedExecutable
from meshloom.runtime.execute.timing import attribute
from meshloom.runtime.targets import device
from meshloom.runtime.targets.device import Activity
from meshloom.runtime.targets.numpy_device import CpuDevice

X = np.arange(8, dtype=np.float32)

pytestmark = pytest.mark.filterwarnings("ignore:.*workers share")


def accumulating(b):
    x, twice, total = b.input("x", [8], "S[0]"), b.scratch([4]), b.state([4])
    b.add(x, x, twice)
    b.collective("all_reduce", "tp", twice, twice, "sum")
    b.add(twice, twice, twice, conditions=(-1,))
    b.add(total, twice, total)
    b.output(total, [4])
    return b


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("numpy", "process"),
        ("interpret", "thread"),
        pytest.param("cuda", "thread", marks=pytest.mark.gpu),
        pytest.param("cuda", "process", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.filterwarnings("error:CUPTI")
def test_timing_counts_as_one_call(build, target, kind):
    session = accumulating(build(target, tp=2)).open(kind)
    session.call([X])
    times = session.time_steps([X], runs=3)
    assert [seconds is None for seconds in times] == [False, False, True, False]
    with pytest.raises(ExecutionError, match="must have shape"):
        session.time_steps([X[:4]])
    np.testing.assert_array_equal(session.call([X])[0], 3 * 2 * (X[:4] + X[4:]))


@pytest.mark.gpu
def test_events_stand_in_for_a_trace(build, monkeypatch):
    monkeypatch.setattr("meshloom.runtime.execute.timing.attribute", lambda *_: None)
    with pytest.warns(UserWarning, match="CUPTI"):
        times = accumulating(build("cuda", tp=2)).open("thread").time_steps([X])
    assert [seconds is None for seconds in times] == [False, False, True, False]


def first_workers_times(b, traced):
    host = Host("numpy", Membership(b.mesh, {0: None, 1: None}))
    loaded = LoadedExecutable(b.executable(), LocalBackend(host.membership), host.devices)
    return loaded.time((), {0: [X[:4]], 1: [X[4:]]}, 3, traced)[0]


def test_marks_give_the_first_workers_medians(build, monkeypatch):
    # Each run has five tasks and six marks. The first two runs only warm up.
    laps = [[scale * n for n in (99, 1, 2, 3, 4, 5)] for scale in (50, 50, 7, 1, 2)]
    readings = iter(np.cumsum(laps).tolist())
    monkeypatch.setattr(device, "perf_counter", lambda: next(readings))
    assert first_workers_times(accumulating(build(tp=2)), False) == [2, 6, None, 8]


def test_a_trace_gives_them_too(build, monkeypatch):
    run = [("add", 0, 1), ("add", 1, 3), ("sum", 4, 5), ("Memcpy", 5, 6), ("add", 6, 10)]
    run.append(("add", 10, 15))
    trace = [Activity(n, a + 99 * r, b + 99 * r) for r in range(4) for n, a, b in run]
    monkeypatch.setattr(CpuDevice, "trace", lambda *_: trace[2:])
    assert first_workers_times(accumulating(build(tp=2)), True) == [1, 3, None, 4]


TRACE = [("fill", 0, 1), ("a", 2, 5), ("b", 3, 6), ("nccl", 7, 9), ("nccl", 9, 11), ("b", 12, 14)]


def test_overlaps_count_once_and_gaps_go_to_what_follows():
    trace = [Activity(*each) for each in reversed(TRACE)]
    assert attribute(["a", "b", None, None, "b"], trace, 1) == [[3, 1, 3, 2, 3]]


@pytest.mark.parametrize("missing", ["a", "b", "nccl"])
def test_an_incomplete_trace_is_not_used(missing):
    trace = [Activity(*each) for each in TRACE if each[0] != missing]
    assert attribute(["a", "b", None, None, "b"], trace, 1) is None
