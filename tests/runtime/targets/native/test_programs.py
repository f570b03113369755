"""Compiled programs on native code: threads, calls, saving and other processors."""

import json
import platform
import threading
from itertools import pairwise

import numpy as np
import pytest
import torch
from graphs import Graph, N

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.runtime import Backend, Session, register_backend
from meshloom.runtime.arrays import to_numpy
from meshloom.runtime.collectives import BACKENDS
from meshloom.runtime.session.program_calls import ProgramCalls
from meshloom.runtime.targets.native import jit, processor
from meshloom.tools.meshloom import main

SHARDED = {"mesh": ml.Mesh(tp=2), "shard": {"up": "S[0]"}}


def mlp(dtype=DType.F32):
    g = Graph(n=50)
    x, up = g.input("x", N, 96, dtype=dtype), g.weight("up", 256, 96, dtype=dtype)
    hidden = g.gelu(g.linear(g.floor(x), up))
    y = g.softmax(g.linear(hidden, g.weight("down", 96, 256, dtype=dtype)), axis=1)
    return g, g.module(y), y.array


def compiled(dtype=DType.F32, **options):
    g, module, _ = mlp(dtype)
    return ml.compile(module, weights=g.weights, target="cpu", **options)


X, WANTED = mlp()[0].inputs["x"], mlp()[2]


def pool_threads():
    return {each for each in threading.enumerate() if each.name.startswith("meshloom-pool")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with compiled(**SHARDED) as program:
        program.save(folder := tmp_path_factory.mktemp("native") / "mlp")
    return folder


def test_any_number_of_threads_or_processes_gives_the_same_bits(saved):
    results = []
    for kind, threads in (("thread", 1), ("thread", 2), ("thread", 19), ("process", 3)):
        before = pool_threads()
        with ml.load(saved, session=kind, threads=threads) as program:
            results.append(program(X))
            assert program.session.threads == threads
            assert threads != 19 or len(pool_threads() - before) == 18
    np.testing.assert_allclose(results[0], WANTED, atol=1e-5)
    assert all((a == b).all() for a, b in pairwise(results))


def test_a_back_end_of_the_users_runs_between_native_calls(saved, monkeypatch):
    monkeypatch.setattr(BACKENDS, "_entries", dict(BACKENDS._entries))
    seen = []

    class Summing(Backend):
        def all_reduce(self, exchange):
            seen.append(total := exchange.sources[0] + exchange.sources[1])
            for target in exchange.targets:
                target[...] = total

    register_backend("summing", Summing)
    with Session(ml.Mesh(tp=2), target="cpu", backend="summing", threads=2) as session:
        np.testing.assert_allclose(session.load(saved)(X), WANTED, atol=1e-5)
        with pytest.raises(ml.Error, match="`threads` cannot change an open session"):
            ml.load(saved, session=session, threads=1)
    assert len(seen) == 1


def test_a_programs_session_also_holds_values(saved):
    with ml.load(saved) as program:
        session = program.session
        total = session.all_reduce(session.scatter(np.arange(4.0)))
        assert session.copy_from_worker(total, 1).tolist() == [2, 4]


def test_the_flag_sizes_the_pool(saved, tmp_path, monkeypatch, capsys):
    counts, call = [], ProgramCalls.call
    monkeypatch.setattr(ProgramCalls, "call", lambda s, x: counts.append(s.threads) or call(s, x))
    np.save(tmp_path / "x.npy", X)
    command = ["run", str(saved), "--input", f"x={tmp_path}/x.npy", "-o", f"{tmp_path}/y.npz"]
    assert main([*command, "--threads", "3"]) == 0 and counts == [3]
    assert main([*command, "--threads", "0"]) != 0
    assert "threads: give a number from 1" in capsys.readouterr().err


def test_a_saved_program_holds_ir_and_no_python(saved):
    assert json.loads((saved / "manifest.json").read_text())["format"] == 2
    (kernels,) = saved.glob("kernels-*")
    assert kernels.suffix == ".ll" and "define void @" in kernels.read_text()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")
def test_a_program_for_avx512_gives_the_same_bits_on_the_first_x86_64(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHLOOM_CPU", "avx512")
    x = X[:7].astype(np.float16)
    with compiled(DType.F16, **SHARDED) as program:
        program.save(tmp_path)
        here = program(x)
    monkeypatch.setattr(processor, "host_processor", lambda: processor.Processor("x86-64"))
    monkeypatch.setattr(jit, "_LOADED", {})
    monkeypatch.setattr(jit, "_RECENT", {})
    with ml.load(tmp_path) as program:
        np.testing.assert_array_equal(program(x), here)
    assert any(b"fmaf" in module._code for module in jit._LOADED.values())
    np.testing.assert_allclose(here, WANTED[:7], atol=5e-3)


def test_dense_inputs_go_straight_to_the_kernels_and_others_give_the_same(monkeypatch):
    general, call = [], ProgramCalls.call
    monkeypatch.setattr(ProgramCalls, "call", lambda s, x: general.append(1) or call(s, x))
    x = torch.from_numpy(X)
    shifted = torch.frombuffer(bytearray(b"0" + X.tobytes()), dtype=x.dtype, offset=1)
    others = x.T.contiguous().T, torch._neg_view(-x), shifted.view(x.shape), np.asfortranarray(X)
    with compiled() as program:
        wanted = program(X)
        for given in (X, x, x.clone().requires_grad_(), *others):
            result = program(given)
            assert type(result) is type(given) and (to_numpy(result) == wanted).all()
        assert len(general) == len(others)
        for wrong, message in ((x.double(), "must be float32"), (x[:, :5].clone(), "have shape")):
            with pytest.raises(ml.Error, match=message):
                program(wrong)
    np.testing.assert_allclose(wanted, WANTED, atol=1e-5)


def test_indices_are_checked_on_the_straight_way():
    g = Graph()
    ids = g.input("ids", 2, dtype=DType.I64, values=[0, 1])
    table = g.weight("table", 5, 3)
    module = g.module(g.take(table, ids), g.take(table, g.square(ids)))
    with ml.compile(module, weights=g.weights, target="cpu") as program:
        rows = program.session.call_directly([torch.tensor([1, 2])])[1]
        np.testing.assert_array_equal(rows, g.weights["table"][[1, 4]])
        for wrong, index in (([0, -1], -1), ([3, 0], 9)):
            with pytest.raises(ml.Error, match=f"holds the index {index},"):
                program.session.call_directly([torch.tensor(wrong)])


def test_threads_share_the_check_of_many_indices():
    g, count = Graph(), (1 << 20) + 3
    ids = g.input("ids", count, dtype=DType.I64, values=np.zeros(count))
    module = g.module(g.take(g.weight("table", 5), ids))
    with ml.compile(module, weights=g.weights, target="cpu", threads=2) as program:
        np.testing.assert_array_equal(program(g.inputs["ids"]), g.weights["table"][0])
        for place, index in ((0, 5), (-1, -1)):
            (wrong := np.zeros(count, np.int64))[place] = index
            with pytest.raises(ml.Error, match=f"holds the index {index},"):
                program(wrong)


def test_profile_and_tune(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path))
    g, module, _ = mlp()
    with ml.compile(module, (X,), weights=g.weights, target="cpu", tune=True, threads=2) as program:
        np.testing.assert_allclose(program(X), WANTED, atol=1e-5)
        profile = program.profile(X)
    assert profile.steps and all(step.seconds > 0 for step in profile.steps)
    assert json.loads(next(tmp_path.glob("tuned-*")).read_text())
