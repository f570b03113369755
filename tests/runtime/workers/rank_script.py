"""What each of three ranks does for test_torchrun.py. It prints each scenario's outcome as JSON."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from collective_suite import check_collectives, values_of
from graphs import Graph, N

import meshloom as ml
from meshloom import runtime
from meshloom.runtime.collectives import BACKENDS

RANK, FOLDER, MESH = int(sys.argv[1]), Path(sys.argv[2]), ml.Mesh(tp=3)
X = np.arange(12, dtype=np.float32).reshape(2, 6)
WEIGHT = np.arange(24, dtype=np.float32).reshape(4, 6)


def session(**options):
    return runtime.Session(MESH, "torchrun", target="cpu", **options)


def program(weight=WEIGHT, activation="relu", mesh=MESH):
    g = Graph(n=2)
    y = getattr(g, activation)(g.linear(g.input("x", N, 6), g.weight("w", 4, 6)))
    options = {"mesh": mesh, "shard": {"w": "S[1]"}, "weights": {"w": weight}}
    return ml.compile(g.module(y), session="torchrun", target="cpu", **options)


def collectives():
    with session() as s:
        check_collectives(s, [np.float32])
        large = np.random.default_rng(0).random(1 << 18, np.float32)
        assert np.array_equal(s.copy_from_worker(s.broadcast(large), 2), large)
        return s.pids, s.from_first(RANK + 5)


def calls():
    with program() as compiled:
        compiled.save(FOLDER / "saved")
        refused = outcome(lambda: compiled(X[:, 1:]))
        unsaved = outcome(lambda: compiled.save(FOLDER / "store"))
        y = compiled(X)
    with ml.load(FOLDER / "saved", session="torchrun") as loaded:
        return y.tolist(), loaded(X).tolist(), refused, unsaved


def function_fault():
    runtime.register_function("divide", lambda by: 6 // (by - runtime.current_worker().number))
    with session() as s:
        return outcome(lambda: s.call_function("divide", 1)), values_of(
            s, s.call_function("divide", 3)
        )


def other_code():
    program(activation="tanh" if RANK == 2 else "relu")


def other_weights():
    program(WEIGHT + (RANK == 1) * (WEIGHT == 23))


def other_mesh():
    program(mesh=ml.Mesh(tp=2) if RANK == 2 else MESH)


def too_few_workers():
    program(mesh=ml.Mesh(tp=2))


def other_inputs():
    program()(X + (RANK == 2))


def other_calls():
    s = session()
    return s.empty(1) if RANK else s.synchronize()


def all_reduce_after(action, **options):
    """The last rank acts while the others wait for it in a collective."""

    def connect(membership):
        backend = BACKENDS["gloo"](membership)
        if RANK == 2:
            backend.all_reduce = lambda exchange: action()
        return backend

    runtime.register_backend("faulty", connect)
    s = session(backend="faulty", **options)
    x, start = s.empty(4), time.monotonic()
    return outcome(lambda: s.all_reduce(x)), time.monotonic() - start, s.is_closed


def collective_fault():
    return all_reduce_after(lambda: 1 // 0)


def stuck():
    def wait():
        while not all((FOLDER / f"gave-up-{rank}").exists() for rank in (0, 1)):
            time.sleep(0.05)

    found = all_reduce_after(wait, timeout=3)
    (FOLDER / f"gave-up-{RANK}").touch()
    return found


def own_group():
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()


def killed():
    return all_reduce_after(lambda: os.kill(os.getpid(), signal.SIGKILL))


def outcome(action):
    try:
        return action()
    except ml.Error as error:
        return str(error)


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=RANK, world_size=3)
    for scenario in (
        *(collectives, calls, function_fault, other_code, other_weights, other_mesh),
        *(too_few_workers, other_inputs, other_calls, collective_fault, stuck, own_group, killed),
    ):
        print(json.dumps({scenario.__name__: outcome(scenario)}), flush=True)
