"""Collective back ends: one suite for all of them, and adding one."""

import numpy as np
import pytest
from collective_suite import check_collectives, values_of

import meshloom as ml
from meshloom import runtime
from meshloom.runtime.collectives import BACKENDS
from meshloom.runtime.session.session import open_session
from meshloom.runtime.weights.checkpoint import ArrayWeights

pytestmark = pytest.mark.filterwarnings("ignore:.*workers share")

SUITE = [
    ("local", "thread", "numpy", "dp=2,tp=3"),
    ("local", "thread", "interpret", "tp=3"),
    ("gloo", "process", "numpy", "dp=2,tp=2"),
    ("local", "thread", "cuda", "dp=2,tp=2"),
    ("nccl", "process", "cuda", "tp=2"),
]


@pytest.fixture(autouse=True)
def _forget_added(monkeypatch):
    monkeypatch.setattr(BACKENDS, "_entries", dict(BACKENDS._entries))


@pytest.mark.parametrize(
    ("backend", "kind", "target", "mesh"),
    [pytest.param(*case, marks=[pytest.mark.gpu] * ("cuda" in case)) for case in SUITE],
)
def test_the_suite(backend, kind, target, mesh):
    with runtime.Session(ml.Mesh.parse(mesh), kind, target=target, backend=backend) as session:
        check_collectives(session)


def test_the_suite_has_every_back_end():
    assert {case[0] for case in SUITE} == set(runtime.backends())


class ThroughFiles(runtime.Backend):
    """Its one operation may be used once."""

    def all_gather(self, exchange):
        import time

        (worker,), base = self.membership.gpus, self.membership.rendezvous
        np.save(f"{base}-draft{worker}.npy", exchange.sources[0])
        base.with_name(f"{base.name}-draft{worker}.npy").rename(f"{base}{worker}.npy")
        (group,) = (each for each in self.membership.groups(exchange.axis) if worker in each)
        for position, peer in enumerate(group):
            while not (file := base.with_name(f"{base.name}{peer}.npy")).exists():
                time.sleep(0.01)
            exchange.targets[0][position] = np.load(file)


def test_a_users_back_end_reaches_processes_and_says_what_it_lacks(build):
    runtime.register_backend("files", ThroughFiles)
    b = build(tp=2)
    b.collective("all_reduce", "tp", b.tensor([4]), 0, "sum")
    lacks = '"files" has no all_reduce; it has all_gather'
    with runtime.Session(b.mesh, "process", target="numpy", backend="files") as session:
        x = session.send_to_workers([[1], [2]])
        with pytest.raises(ml.Error, match=lacks):
            session.all_reduce(x)
        with pytest.raises(ml.Error, match=lacks):
            open_session(b.executable(), ArrayWeights({}), session)
        assert np.array_equal(values_of(session, session.all_gather(x)), [[1, 2], [1, 2]])


@pytest.mark.parametrize(
    ("backend", "kind", "message"),
    [
        ("mpi", "process", 'no collective back end "mpi"; there are local, gloo, nccl'),
        ("local", "process", 'only in the session "thread"'),
        ("gloo", "thread", 'needs the session "process"'),
    ],
)
def test_a_back_end_that_cannot_serve_is_refused(backend, kind, message):
    with pytest.raises(ml.Error, match=message):
        runtime.Session(ml.Mesh(tp=2), kind, target="numpy", backend=backend)


def test_a_built_in_name_is_not_replaced():
    with pytest.raises(ml.Error, match='"gloo" is built in'):
        runtime.register_backend("gloo", ThroughFiles)
