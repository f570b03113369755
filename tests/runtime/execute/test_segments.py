"""How a call divides into segments, and how a GPU replays them."""

import numpy as np
import pytest

from meshloom.runtime.collectives.backend import Membership
from meshloom.runtime.collectives.local import LocalBackend
from meshloom.runtime.execute.host import Host
from meshloom.runtime.execute.loaded_executable import LoadedExecutable
from meshloom.runtime.targets import devices, launching
from meshloom.runtime.targets.numpy_device import CpuDevice

X = np.arange(8, dtype=np.float32)


def accumulating(b):
    """Adds twice the sum of the workers' rows to a state."""
    x, twice, total = b.input("x", [8], "S[0]"), b.scratch([4]), b.state([4])
    b.add(x, x, twice)
    b.collective("all_reduce", "tp", twice, twice, "sum")
    b.add(total, twice, total)
    b.output(total, [4])
    return b


@pytest.mark.parametrize(("gpus", "segments"), [({0: 0, 1: 0}, 1), ({0: 0, 1: 1}, 4)])
def test_only_a_change_of_device_ends_a_segment_and_a_plan_is_made_once(
    build, monkeypatch, gpus, segments
):
    scheduled = []
    monkeypatch.setattr(CpuDevice, "schedule", lambda _, work: scheduled.append(work) or work)
    b = accumulating(build(tp=2))
    host = Host("numpy", Membership(b.mesh, gpus))
    loaded = LoadedExecutable(b.executable(), LocalBackend(host.membership), host.devices)
    for calls in (1, 2):
        results = loaded.run((), {0: [X[:4]], 1: [X[4:]]})
        np.testing.assert_array_equal(results[0][0], 2 * calls * (X[:4] + X[4:]))
    assert len(scheduled) == segments


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*workers share")
def test_a_replay_launches_nothing_from_python(build, monkeypatch):
    session = accumulating(build("cuda", tp=2)).open("thread")
    for calls in (1, 2, 3, 4):
        np.testing.assert_array_equal(session.call([X])[0], 2 * calls * (X[:4] + X[4:]))
        if calls == 2:
            # Every launch takes this lock.
            monkeypatch.setattr(launching, "TRITON_LOCK", None)


@pytest.mark.gpu
def test_two_nccl_ranks_share_one_card(build, monkeypatch):
    monkeypatch.setattr(devices, "gpu_count", lambda: 1)
    with pytest.warns(UserWarning, match="2 workers share 1 GPU") as caught:
        session = accumulating(build("cuda", tp=2)).open("process")
    assert sum("workers share" in str(warning.message) for warning in caught) == 1
    for calls in (1, 2, 3, 4):
        np.testing.assert_array_equal(session.call([X])[0], 2 * calls * (X[:4] + X[4:]))


@pytest.mark.gpu
def test_the_card_is_found():
    assert devices.default_target() == "cuda"
    assert devices.target_here("cuda").gpu.shared_memory >= 48 * 1024
