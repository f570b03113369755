"""The pool: who runs each program, when, and what is left afterwards."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from native_kernels import call_back, kernel

from meshloom.core.dtypes import DType
from meshloom.core.sizes import symbol
from meshloom.runtime.session.options import SessionOptions
from meshloom.runtime.targets.native import pool

N = symbol("n")
PATIENCE = 60


def opened(b, threads, kind="thread", **options):
    return b.open(SessionOptions(kind, threads=threads, **options))


def helpers():
    return [each for each in threading.enumerate() if each.name.startswith("meshloom-pool")]


# Each program adds its neighbour's element of the launch before, so a launch that starts early,
# and a program that is run twice or not at all, change the result.
MIX = kernel(
    "mix",
    "ptr %source, ptr %target, i64 %n",
    """
  %far = mul i64 %i, 7919
  %j = urem i64 %far, %n
  %from = getelementptr i64, ptr %source, i64 %j
  %to = getelementptr i64, ptr %target, i64 %i
  %x = load i64, ptr %from
  store volatile i64 %x, ptr %scratch
  %old = load i64, ptr %to
  %thrice = mul i64 %old, 3
  %kept = load volatile i64, ptr %scratch
  %y = add i64 %thrice, %kept
  store i64 %y, ptr %to""",
)


@pytest.mark.parametrize("spin", [0, pool.SPIN_NANOSECONDS], ids=["sleeping", "spinning"])
@pytest.mark.parametrize(("workers", "threads"), [(1, 1), (1, 2), (1, 7), (2, 2), (3, 5), (5, 2)])
def test_each_program_runs_once_and_after_the_launch_before(
    build, monkeypatch, workers, threads, spin
):
    monkeypatch.setattr(pool, "SPIN_NANOSECONDS", spin)
    b, choices, n = build("cpu", tp=workers), random.Random(threads), 3000
    x = b.input("x", [workers * n], "S[0]", DType.I64)
    pair = [b.scratch([n], DType.I64), b.scratch([n], DType.I64)]
    counts = [choices.choice([0, 1, 1, 2, 3, 5, 64, 700, n]) for _ in range(120)]
    for each in pair:
        b.copy(x, each)
    for step, count in enumerate(counts):
        source, target = pair[step % 2], pair[1 - step % 2]
        if count:
            options = {"sizes": (n,), "programs": count, "scratch": 8, "language": "llvm"}
            b.launch("mix", MIX, source, target, **options)
        else:
            b.collective("all_reduce", "tp", source, source, "sum")
    b.output(pair[0], [workers * n], "S[0]")
    values = np.random.default_rng(0).integers(0, 1 << 60, (workers, n))
    expected = [values.copy(), values.copy()]
    for step, count in enumerate(counts):
        source, target = expected[step % 2], expected[1 - step % 2]
        target[:, :count] = 3 * target[:, :count] + source[:, np.arange(count) * 7919 % n]
        if not count:
            source[:] = source.sum(0)
    session = opened(b, threads)
    for _ in range(40):
        assert (session.call([values.ravel()])[0] == expected[0].ravel()).all()


def meeting(b, parties, programs):
    """Each program waits until `parties` of them run at once. Gives their threads, by program."""
    barrier, seen = threading.Barrier(parties, timeout=PATIENCE), []

    def meet(program):
        barrier.wait()
        seen.append((program, threading.get_ident()))

    call_back(b, meet, b.scratch([1]), programs)
    return seen


def test_all_threads_work_and_each_starts_on_a_run_of_its_own(build):
    seen = meeting(b := build("cpu"), 3, 12)
    opened(b, 3).call([])
    rounds = [{program for program, _ in seen[n : n + 3]} for n in range(0, 12, 3)]
    assert rounds == [{n, n + 4, n + 8} for n in range(4)]
    assert len({(program // 4, thread) for program, thread in seen}) == 3


def test_workers_run_at_the_same_time(build):
    seen = meeting(b := build("cpu", tp=3), 3, 1)
    opened(b, 3).call([])
    assert len({thread for _, thread in seen}) == 3


def test_the_others_take_over_from_a_thread_that_is_held_up(build):
    b, finished, rest = build("cpu"), [], threading.Event()

    def work(program):
        if program == 0:
            rest.wait(PATIENCE)
        finished.append(program)
        if len(finished) == 7:
            rest.set()

    call_back(b, work, b.scratch([1]), 8)
    opened(b, 2).call([])
    assert finished[-1] == 0 and sorted(finished) == list(range(8))


def doubling(b):
    x, y = b.input("x", [N]), b.tensor([N])
    b.add(x, x, y)
    b.output(y, [N])
    return b


def ones(n):
    return [np.ones(n, np.float32)]


def test_nobody_waits_for_threads_that_never_run(build, monkeypatch):
    monkeypatch.setattr(pool._native(), "serve", lambda _: None)
    assert (opened(doubling(build("cpu", tp=2)), 9).call(ones(1000))[0] == 2).all()


def cpu_seconds(threads):
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)


def fall_asleep(threads):
    deadline, used = time.monotonic() + PATIENCE, None
    while used != (used := cpu_seconds(threads)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return used


def test_threads_start_when_needed_sleep_when_idle_and_end_with_the_last_session(build):
    before = helpers()
    first, second = (opened(doubling(build("cpu")), 11) for _ in range(2))
    first.call(ones(1))
    assert helpers() == before
    for session in (first, second):
        session.call(ones(100))
    started = {*helpers()} - {*before}
    assert len(started) == 10
    used = fall_asleep(started)
    for _ in range(100):
        first.call(ones(1))
    time.sleep(0.1)
    assert cpu_seconds(started) == used
    first.close()
    assert (second.call(ones(100))[0] == 2).all()
    second.close()
    assert not started & {*helpers()}


def test_calls_from_several_threads(build):
    sessions = [opened(doubling(build("cpu")), 2) for _ in range(3)]

    def calls(seed):
        x = np.random.default_rng(seed).random(500 + seed % 2, np.float32)
        return all((sessions[n % 3].call([x])[0] == 2 * x).all() for n in range(seed, seed + 100))

    with ThreadPoolExecutor(6) as executor:
        assert all(executor.map(calls, range(6)))


def test_programs_of_two_sessions_run_at_the_same_time(build):
    barrier, met = threading.Barrier(2, timeout=PATIENCE), []
    builders = build("cpu"), build("cpu")
    for b in builders:
        call_back(b, lambda _: met.append(barrier.wait()), b.scratch([1]), 1)
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda session: session.call([]), [opened(b, 1) for b in builders]))
    assert sorted(met) == [0, 1]


def test_subnormals_survive_whatever_the_caller_has_set(build):
    torch = pytest.importorskip("torch")
    tiny, session = np.arange(1, 5001, dtype=np.int32), opened(doubling(build("cpu")), 13)
    assert torch.set_flush_denormal(True)
    try:
        # The first call is made by another thread, and later ones by this one.
        for _ in range(3):
            assert (session.call([tiny.view(np.float32)])[0].view(np.int32) == 2 * tiny).all()
        assert not (tiny.view(np.float32) * 2).view(np.int32).any()
    finally:
        torch.set_flush_denormal(False)


def test_scratch_is_aligned_and_grows(build):
    b = build("cpu")
    x, y = b.input("x", [N]), b.tensor([4], DType.I64)
    body = """
  call void @llvm.memset.p0.i64(ptr %scratch, i8 1, i64 %bytes, i1 false)
  %to = getelementptr ptr, ptr %out, i64 %i
  store ptr %scratch, ptr %to"""
    source = kernel("where", "ptr %x, ptr %out, i64 %bytes", body)
    options = {"sizes": (N * 2**20,), "scratch": N * 2**20}
    b.launch("where", source, x, y, programs=4, language="llvm", **options)
    b.output(y, [4])
    session = opened(b, 2)
    for n in (1, 9, 2):
        assert not (session.call(ones(n))[0] % 128).any()


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_a_step_is_timed_inside_the_call(build, kind):
    b = build("cpu", tp=2)
    x, total = b.input("x", [4]), b.state([4])
    source = kernel("nap", "ptr %x", "call i32 @usleep(i32 20000)") + "declare i32 @usleep(i32)"
    b.launch("nap", source, x, language="llvm")
    b.add(x, x, total, conditions=(-1,))
    b.add(total, x, total)
    b.collective("all_reduce", "tp", total, total, "max")
    b.output(total, [4])
    session = opened(b, 1, kind)
    napping, skipped, adding, reducing = session.time_steps(ones(4), runs=3)
    assert skipped is None and 0 < adding < 0.02 <= napping and reducing > 0
    assert (session.call(ones(4))[0] == 2).all()


def test_inputs_in_any_form(build):
    session, n = opened(doubling(build("cpu")), 2), 33
    values = np.arange(n, dtype=np.float32)
    unaligned = np.zeros(4 * n + 1, np.uint8)[1:].view(np.float32)
    unaligned[:] = values
    forms = (
        unaligned,
        np.repeat(values, 2)[::2],
        values[::-1],
        np.frombuffer(values.tobytes(), np.float32),
        np.broadcast_to(np.float32(3), n),
        values[:0],
        np.ma.array(values),
    )
    for x in forms:
        np.testing.assert_array_equal(session.call([x])[0], 2 * x)


def test_a_large_result_takes_the_memory_of_one_that_was_dropped_and_of_no_other(build):
    session, x = opened(doubling(build("cpu")), 1), ones(1 << 19)[0]
    held, dropped = session.call([x])[0][5:9], session.call([2 * x])[0]
    address = dropped.ctypes.data
    del dropped
    again, another = session.call([3 * x])[0], session.call([4 * x])[0]
    assert again.ctypes.data == address
    assert [set(each) for each in (held, again[::999], another[::999])] == [{2}, {6}, {8}]


def test_weights_lie_in_memory_that_may_have_huge_pages(build):
    if not os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        pytest.skip("needs Linux's transparent huge pages")
    b, names = build("cpu"), [f"w{n}" for n in range(6)]
    weights, out = [b.weight(name, [1 << 18]) for name in names], b.tensor([], DType.I64)
    source = kernel("where", "ptr %w, ptr %out", "store ptr %w, ptr %out")
    b.launch("where", source, weights[3], out, language="llvm")
    b.output(out, [])
    session = b.open(weights=dict.fromkeys(names, np.ones(1 << 18, np.float32)))
    address, flags = session.call([])[0].item(), []
    with open("/proc/self/smaps") as lines:
        for first, *rest in map(str.split, lines):
            if not first.endswith(":"):
                is_inside = address in range(*(int(each, 16) for each in first.split("-")))
            elif first == "VmFlags:" and is_inside:
                flags = rest
    assert "hg" in flags
