"""Counting and placing threads, on machines that are made up."""

import os

import numpy as np
import pytest
from native_kernels import call_back

from meshloom.core.errors import ExecutionError
from meshloom.core.mesh import Mesh
from meshloom.runtime import Session, cores, register_function
from meshloom.runtime.cores import ThreadGroup, default_threads, group_of, group_threads
from meshloom.runtime.session.options import SessionOptions
from meshloom.runtime.targets.devices import place_threads
from meshloom.runtime.targets.native import device


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(allowed=range(16), nodes=(), files=()):
        monkeypatch.setattr(cores, "ROOT", tmp_path)
        monkeypatch.setattr(cores, "allowed_cores", lambda: frozenset(allowed))
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
        listed = {f"sys/devices/system/node/node{n}/cpulist": each for n, each in enumerate(nodes)}
        for name, text in (listed | dict(files)).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return make


V1, V2 = "3:memory:/m\n2:cpu,cpuacct:/docker/a", "0::/pods/a"


@pytest.mark.parametrize(
    ("group", "limits", "expected"),
    [
        (V2, {}, 16),
        (V2, {"pods/a/cpu.max": "max 100000"}, 16),
        (V2, {"pods/a/cpu.max": "250000 100000"}, 3),
        (V2, {"pods/a/cpu.max": "800000 100000", "pods/cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 50000}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_the_default_keeps_to_affinity_and_quota(machine, group, limits, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    machine(files=files | {"proc/self/cgroup": group})
    assert default_threads() == expected


@pytest.mark.parametrize(
    ("setting", "expected"), [("3", 3), (" 24,2", 24), ("", 16), ("0", 16), ("many", 16)]
)
def test_openmps_setting_comes_first(machine, monkeypatch, setting, expected):
    machine()
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert default_threads() == expected


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 10**6])
def test_a_bad_count_is_named(threads):
    with pytest.raises(ExecutionError, match="threads: give a number from 1 to 1024"):
        Session(target="cpu", threads=threads)


TWO = ["0-3,8-11", "4-7,12-15", ""]
FIRST, SECOND = frozenset([0, 1, 2, 3, 8, 9, 10, 11]), frozenset([4, 5, 6, 7, 12, 13, 14, 15])


def test_neighbours_share_a_node(machine):
    machine(nodes=TWO)
    groups = group_threads(range(4), 15)
    assert groups == (ThreadGroup((0, 1), 8, FIRST), ThreadGroup((2, 3), 7, SECOND))
    assert [group_of(groups, w)[1:] for w in (1, 2, 3)] == [(4, FIRST), (4, SECOND), (3, SECOND)]


def test_few_workers_take_several_nodes_each(machine):
    machine(nodes=["0-3", "4-7", "8-11", "12-15"])
    assert [sorted(each.cores) for each in group_threads(range(2), 16)] == [
        list(range(8)),
        list(range(8, 16)),
    ]


@pytest.mark.parametrize(
    ("allowed", "count", "threads"),
    [(range(16), 1, 16), (range(16), 3, 16), (range(16), 2, 1), (range(5), 2, 5), (FIRST, 2, 8)],
)
def test_no_thread_is_pinned_where_that_would_idle_cores(machine, allowed, count, threads):
    machine(allowed, TWO)
    assert group_threads(range(count), threads) == (ThreadGroup(tuple(range(count)), threads),)


def test_the_ranks_of_a_host_divide_its_threads(machine, monkeypatch):
    machine(nodes=TWO)
    job = {"RANK": 7, "LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": 4, "WORLD_SIZE": 8}
    for name, value in (job | {"MASTER_ADDR": "", "MASTER_PORT": ""}).items():
        monkeypatch.setenv(name, str(value))
    assert place_threads("torchrun", [7], None) == (ThreadGroup((7,), 4, SECOND),)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert [place_threads("torchrun", [7], n)[0].threads for n in (None, 8, 1)] == [3, 2, 1]


def test_processes_divide_the_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    register_function("threads", lambda: os.environ["OMP_NUM_THREADS"])
    with Session(Mesh(tp=2), "process", target="cpu", threads=5) as session:
        found = session.call_function("threads")
        assert [session.copy_from_worker(found, worker) for worker in (0, 1)] == ["3", "2"]


@pytest.mark.skipif(len(cores.allowed_cores()) < 2, reason="needs two cores")
def test_a_workers_programs_and_first_touches_stay_on_its_node(machine, build, monkeypatch):
    real, ran, touched = cores.allowed_cores(), set(), []
    nodes = sorted(real)[:2]
    machine(nodes, nodes)
    monkeypatch.setattr(device, "pinned", lambda c: touched.append({*c}) or cores.pinned(c))
    b = build("cpu", tp=2)
    w, total = b.weight("w", [8], "S[0]"), b.tensor([4])
    # Worker 0 has 50 programs, and worker 1 has 100.
    programs = 50 + 50 * next(iter(b.mesh.rank_values(0)))
    call_back(b, lambda n: ran.add((n >= 50, *os.sched_getaffinity(0))), w, programs)
    b.collective("all_reduce", "tp", w, total, "sum")
    b.output(total, [4])
    session = b.open(SessionOptions("thread", threads=4), {"w": np.arange(8, dtype=np.float32)})
    assert touched == [{nodes[0]}, {nodes[1]}]
    for _ in range(3):
        assert session.call([])[0].tolist() == [4, 6, 8, 10]
    assert ran == {(False, nodes[0]), (False, nodes[1]), (True, nodes[1])}
    assert os.sched_getaffinity(0) == real
