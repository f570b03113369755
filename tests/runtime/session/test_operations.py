"""A session without the compiler: references, copies, functions and saved programs."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from collective_suite import values_of

import meshloom as ml
from meshloom import runtime
from meshloom.runtime.session.session import open_session
from meshloom.runtime.weights.checkpoint import ArrayWeights

MESH = ml.Mesh(dp=1, tp=2)
SAVED = Path(__file__).parents[2] / "fixtures" / "format1"


@pytest.fixture(scope="module", params=["thread", "process", "thread with a timeout"])
def session(request):
    kind, timeout = request.param.split()[0], 600 if " " in request.param else None
    with runtime.Session(MESH, kind, target="cpu", timeout=timeout) as opened:
        yield opened


def call(session, function, *args, **kwargs):
    runtime.register_function("function", function)
    return session.call_function("function", *args, **kwargs)


def test_a_copy_reaches_one_worker_alone(session):
    x, given = session.empty((2, 3), np.int32), np.arange(6, dtype=np.int32).reshape(3, 2).T
    session.copy_to_worker(x, 1, given)
    session.synchronize()
    session.copy_from_worker(x, 1)[...] = -1
    np.testing.assert_array_equal(values_of(session, x), [0 * given, given], strict=True)
    assert (x.shapes, x.dtypes) == ([(2, 3)] * 2, ["int32"] * 2)


def test_a_function_gets_its_workers_own_values(session):
    @runtime.register_function("shift")
    def shift(x, *, by):
        return x + by * runtime.current_worker().coordinates["tp"]

    x = session.send_to_workers([np.zeros(1), np.ones(3)])
    y = session.call_function("shift", x, by=10)
    assert [each.tolist() for each in values_of(session, y)] == [[0], [11, 11, 11]]
    assert y.shapes == [(1,), (3,)]
    assert values_of(session, call(session, os.getpid)) == session.pids


def test_any_object_can_stay_on_a_worker(session):
    locks = call(session, lambda: {"lock": threading.Lock(), "calls": []})
    call(session, lambda state, n: state["calls"].append(n), locks, 7)
    assert values_of(session, call(session, lambda state: state["calls"], locks)) == [[7], [7]]
    with pytest.raises(ml.Error, match="pickle"):
        session.copy_from_worker(locks, 0)
    session.synchronize()


def test_workers_share_no_memory_with_the_caller_or_each_other(session):
    mine = np.zeros(2)
    x, y = call(session, lambda: mine), session.send_to_workers([mine, mine])
    same = call(session, lambda x: x, x)
    for reference in (x, y):
        session.copy_to_worker(reference, 0, np.ones(2))
    added = call(session, lambda a: np.add(a, 1, out=a), mine)
    assert [np.sum(values_of(session, each)) for each in (x, y, same, added)] == [2, 2, 0, 4]
    assert not mine.any()


class Witness:
    """Leaves a file when it is freed."""

    def __init__(self, folder):
        self.file = folder / str(runtime.current_worker().number)

    def __del__(self):
        self.file.touch()


def test_a_value_is_freed_when_its_reference_is_dropped(session, tmp_path):
    reference = call(session, Witness, tmp_path)
    session.synchronize()
    assert not list(tmp_path.iterdir())
    del reference
    deadline = time.monotonic() + 60
    while len(list(tmp_path.iterdir())) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_exception_names_its_worker_and_line_and_the_session_goes_on(session):
    def divide():
        return 1 // (1 - runtime.current_worker().number)

    pattern = r'(?s)^worker 1 failed in "function":.*1 // \(1 - runtime.*ZeroDivisionError'
    with pytest.raises(ml.Error, match=pattern):
        call(session, divide)
    assert values_of(session, call(session, abs, -2)) == [2, 2]


def ragged(session):
    return session.send_to_workers([np.zeros(2), np.zeros(4)])


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda s: s.empty((2, -1)), "`shape` must be"),
        (lambda s: s.empty(2, "complex64"), "`dtype` must be one of"),
        (lambda s: s.empty(1 << 60), "failed to allocate"),
        (lambda s: s.copy_from_worker(s.empty(1), 2), "`worker` must be from 0 to 1, not 2"),
        (lambda s: s.copy_from_worker(s.empty(1), -1), "`worker` must be from 0 to 1, not -1"),
        (lambda s: s.copy_to_worker(s.empty(1), 0, np.zeros(1)), r"`tensor` is f64 \[1\], but"),
        (lambda s: s.copy_to_worker(s.empty(2), 0, np.float32(1)), r"holds f32 \[2\]"),
        (lambda s: s.send_to_workers([np.zeros(1)]), "`tensors` must be a list of 2"),
        (lambda s: s.send_to_workers(["a", "b"]), "element type"),
        (lambda s: s.scatter(np.zeros(3)), "does not divide among 2"),
        (lambda s: s.all_reduce(np.zeros(3)), "expected a reference, not ndarray"),
        (lambda s: s.all_reduce(ragged(s)), r"f64 \[2\] on worker 0 but f64 \[4\] on worker 1"),
        (lambda s: s.all_reduce(s.empty(1), "avg"), "there are sum, prod, min, max, mean"),
        (lambda s: s.all_reduce(s.empty(1, "i32"), "mean"), "a mean needs floats"),
        (lambda s: s.all_gather(s.empty(1), axis="pp"), 'no axis "pp"; it has dp, tp'),
        (lambda s: s.all_gather(call(s, dict)), "holds no tensor on worker 0"),
        (lambda s: s.gather(s.empty(1), 1, axis="dp"), "`root` must be from 0 to 0"),
        (lambda s: s.send(s.empty(1), 1, 1), "are both 1"),
        (lambda s: s.receive(0, 1), "nothing was sent from 0 to 1"),
        (lambda s: s.call_function("nobody"), 'no function "nobody"'),
        (lambda s: call(s, len, [s.empty(1)]), "an argument of its own"),
        (lambda s: call(s, len, threading.Lock()), "pickle"),
        (lambda s: call(s, len, runtime.Session(target="cpu").empty(1)), "another session"),
        (lambda s: call(s, lambda: runtime.Session(target="cpu").empty(1)), "cannot use a session"),
        (lambda s: s.load(SAVED), r"is for Mesh\(tp=2\).*has Mesh\(dp=1, tp=2\)"),
    ],
)
def test_a_refusal_leaves_the_session_usable(session, act, message):
    with pytest.raises(ml.Error, match=message):
        act(session)
    assert session.copy_from_worker(session.empty(2), 1).tolist() == [0, 0]


def test_threads_make_and_drop_references_at_once(session):
    runtime.register_function("double", lambda x: 2 * x)

    def doubled(n):
        x = session.send_to_workers([np.array(n), np.array(-n)])
        return values_of(session, session.call_function("double", x))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(doubled, range(60))) == [[2 * n, -2 * n] for n in range(60)]


def test_programs_share_a_session_and_leave_it_open(session, build):
    def counter():
        b = build("cpu", dp=1, tp=2)
        total = b.state([])
        b.add(total, b.input("x", []), total)
        b.output(total, [])
        return open_session(b.executable(), ArrayWeights({}), session)

    first, second, one = counter(), counter(), [np.float32(1)]
    assert [each.call(one)[0] for each in (first, first, second)] == [1, 2, 1]
    assert second.copy_from_worker(session.empty(()), 0) == 0
    first.close()
    with pytest.raises(ml.Error, match="the program is closed"):
        first.call(one)
    assert second.call(one)[0] == 2 and second.pids == session.pids


def test_sends_are_received_in_order_as_they_were():
    with runtime.Session(MESH, target="cpu") as session:
        x = session.empty(())
        for value in (1, 2):
            session.copy_to_worker(x, 0, np.float32(value))
            session.send(x, 0, 1)
        assert [values_of(session, session.receive(0, 1)) for _ in "ab"] == [[None, 1], [None, 2]]


def test_a_saved_program_loads_on_a_session():
    x, weight = np.arange(8, dtype=np.float32).reshape(2, 4), np.arange(8).reshape(2, 4)
    with runtime.Session(ml.Mesh(tp=2), target="cpu") as session:
        for program in (session.load(SAVED), ml.load(SAVED, session=session)):
            with program:
                np.testing.assert_equal(program(x, np.array([2, 0]))[0], x @ weight.T)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "ray"}, 'no session "ray"; there are thread, process, torchrun'),
        ({"kind": "torchrun"}, "needs a launcher"),
        ({"mesh": 2}, "mesh: expected"),
        ({"timeout": 0}, "timeout: give a positive"),
        ({"timeout": "1"}, "timeout: give a positive"),
        ({"devices": "0,1"}, "devices: give GPUs by number"),
        ({"devices": [0]}, 'picks GPUs, but the target is "cpu"'),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ml.Error, match=message):
        runtime.Session(target="cpu", **options)
