"""The arena is as small as what is live, and a call allocates little else."""

import random
import tracemalloc
import weakref
from itertools import combinations

import numpy as np
import pytest
from graphs import Graph, N, check
from targets import on_every_target, on_host
from transformer_graphs import Outline, Transformer

import meshloom as ml
from meshloom.core.sizes import evaluate, symbol
from meshloom.driver.building import build_executable
from meshloom.passes.buffers.packing import Extent, aligned, live_peak, pack
from meshloom.runtime.execute.worker import Worker

M = symbol("m")


def live_bytes(executable, values):
    """From the steps alone. A tensor and the one that overwrites it count once."""
    lives = {}
    for number, step in enumerate(executable.steps):
        for used in getattr(step, "tensors", None) or (step.source, step.target):
            if (tensor := executable.tensors[executable.owner(used)]).offset is not None:
                place = evaluate(tensor.offset, values), evaluate(tensor.nbytes, values)
                lives[executable.owner(used)] = (
                    place,
                    lives.get(executable.owner(used), (0, number))[1],
                    number,
                )
    return max(
        sum(
            size
            for _, size in {place for place, first, last in lives.values() if first <= n <= last}
        )
        for n in range(len(executable.steps))
    )


def transformer(target, mesh=None, shard=None, **shape):
    g = Outline(n=8)
    result, by_hand = Transformer(512, 2048, 8, 2, 64, **shape).build(g)
    shard = shard or (mesh and {name: f"S[{dim}]" for name, dim in by_hand.items()})
    return build_executable(ml.trace(g.module(result), mesh=mesh, shard=shard), target)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_arena_is_what_is_live_at_any_length_and_depth(target):
    short, deep = (transformer(target, ml.Mesh(tp=2), layers=n, cache=4096) for n in (2, 20))
    for tokens in (1, 5, 300, 4096):
        values = {N: tokens, **deep.mesh.rank_values(0)}
        arena = evaluate(deep.arena_bytes, values)
        assert arena == evaluate(short.arena_bytes, values)
        assert live_bytes(deep, values) <= arena <= 1.1 * live_bytes(deep, values)


def test_a_sharded_batch_shards_the_arena():
    whole, part = (
        transformer("cpu", *placed, batch=8, tokens=32).arena_bytes
        for placed in ((), (ml.Mesh(dp=4), {"x": "S[0]"}))
    )
    assert part <= 0.3 * whole


@pytest.mark.parametrize("seed", range(20))
def test_a_packing_keeps_live_extents_apart_at_sizes_that_it_never_saw(seed):
    draw = random.Random(seed)
    kinds = (384, 1024, 128 * N, 640 * N, 256 * M, 128 * N * M, 100 * N + 4)
    extents = [
        Extent(first, first + draw.choice((0, 1, 1, 2, 7)), draw.choice(kinds))
        for first in range(24)
    ]
    *starts, end = pack(extents, [{N: 16, M: 16}])
    for values in ({N: 16, M: 16}, {N: 0, M: 3}, {N: 1000, M: 1}, {N: 1, M: 777}):
        spans = [
            (each, evaluate(start, values), evaluate(start + each.nbytes, values))
            for each, start in zip(extents, starts, strict=True)
        ]
        assert all(low % 128 == 0 and high <= evaluate(end, values) for _, low, high in spans)
        for (a, low, high), (b, start, stop) in combinations(spans, 2):
            assert a.last < b.first or max(low, start) >= min(high, stop)
    sizes = [evaluate(aligned(each.nbytes), {N: 16, M: 16}) for each in extents]
    assert evaluate(end, {N: 16, M: 16}) <= 1.1 * live_peak(extents, sizes)


@on_every_target
def test_views_take_no_launch_and_no_memory(target):
    g = Graph(n=3)
    y = g.exp(g.input("x", N, 4, 8))
    report = check(g, g.reshape(y, shape=(N, 32)), y, g.reshape(y, shape=(4 * N, 8)), target=target)
    assert (report.launches, report.arena_bytes) == (1, [0])


def two_products(target="cpu", **options):
    g = Graph(n=2)
    hidden = g.tanh(g.linear(g.input("x", N, 256), g.weight("up", 512, 256)))
    y = g.linear(hidden, g.weight("down", 256, 512))
    return ml.compile(g.module(y), weights=g.weights, target=target, **options)


def test_a_larger_call_grows_the_arena_once(monkeypatch):
    sizes, grow = [], Worker.replace_arena
    monkeypatch.setattr(Worker, "replace_arena", lambda w, n: (sizes.append(n), grow(w, n)))
    with two_products() as program:
        for rows in (4, 2, 4, 50, 50, 4, 49):
            program(np.ones((rows, 256), np.float32))
    assert sizes == [4 * 512 * 4, 50 * 512 * 4]


@on_host
@pytest.mark.parametrize("shard", [None, {"x": "S[0]"}, {"up": "S[0]", "down": "S[1]"}], ids=str)
def test_a_later_call_allocates_its_result_and_tiles(target, shard):
    x = np.ones((16384, 256), np.float32)
    with two_products(target, mesh=shard and ml.Mesh(tp=2), shard=shard) as program:
        first = program(x)
        tracemalloc.start()
        result = program(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert result.nbytes <= peak < 1.25 * result.nbytes and not np.shares_memory(first, result)


@on_host
def test_what_the_caller_holds_is_never_overwritten_nor_kept(target):
    g = Graph(n=4)
    x = g.input("x", N, 8)
    y = g.square(x)
    with ml.compile(g.module(y, g.reshape(y, shape=(8 * N,)), x), target=target) as program:
        given = g.inputs["x"].copy()
        given.flags.writeable = False
        results = program(given)
        assert not any(np.shares_memory(a, b) for a, b in combinations((*results, given), 2))
        program(given + 1)
        program(given[::-1])
        np.testing.assert_array_equal(results[0], np.square(given))
        np.testing.assert_array_equal(results[1], np.square(given).ravel())
        held = weakref.ref(given := given + 2)
        program(given)
        del given
        assert held() is None


@on_host
def test_the_error_function_is_right_across_its_parts(target, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "1")
    g = Graph()
    check(g, g.gelu(g.transpose(g.input("x", 131, 257), order=(1, 0))), target=target)
