"""Calling a session: inputs, outputs, state and plans."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Port
from meshloom.core.sizes import symbol
from meshloom.runtime.execute.loaded_executable import KEPT_PLANS
from meshloom.runtime.targets import devices

N = symbol("n")
TARGETS = ["numpy", "interpret", pytest.param("cuda", marks=pytest.mark.gpu)]

pytestmark = pytest.mark.filterwarnings("ignore:.*workers share")


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) - 3


def tripling(b):
    """Three times an input of `n` rows, sharded by row, through the arena."""
    x = b.input("x", [N, 2], "S[0]")
    shape = b.tensors[x].shape
    twice, out = b.scratch(shape), b.tensor(shape)
    b.add(x, x, twice)
    b.add(twice, x, out)
    b.output(out, [N, 2], "S[0]")
    return b


@pytest.mark.parametrize("kind", ["thread", "process"])
@pytest.mark.parametrize("target", TARGETS)
def test_results_survive_repeats_growth_and_eviction(build, target, kind):
    session = tripling(build(target, tp=2)).open(kind)
    rows = [3, 3, 3, 0, 1, 70, 3, 3, 3, *range(KEPT_PLANS + 2), 70]
    inputs = [ramp(2, n).T[::-1] + call for call, n in enumerate(rows)]
    results = [session.call([x]) for x in inputs]
    for x, (y,) in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(y, 3 * x, strict=True)


@pytest.mark.parametrize("target", TARGETS)
def test_state_stays_until_reset(build, target):
    b = build(target, tp=2)
    total = b.state([])
    b.add(total, b.input("x", []), total)
    b.output(total, [])
    session = b.open()
    assert [session.call([np.float32(x)])[0] for x in (1, 2, 3, 4)] == [1, 3, 6, 10]
    session.reset()
    np.testing.assert_array_equal(session.call([np.float32(5)])[0], np.float32(5), strict=True)


@pytest.mark.parametrize(
    "placement",
    [
        "R, R",
        "S[0], S[1]",
        "S[1], S[1]",
        "R, S[1: ~2 x 6]",
        "S[0: 2 times 1 | 1], S[1: 2 x 2 | ~2 x 1 | 6]",
        "R, S[1: 2 x 6]",
        "P(sum), S[1: ~2 x 6]",
        "S[0], P(min)",
        "P(prod), P(sum)",
        "P(sum), P(max)",
    ],
)
@pytest.mark.parametrize("dtype", [DType.F32, DType.I64], ids=str)
def test_cutting_then_assembling_changes_nothing(build, placement, dtype):
    b, x = build(dp=2, tp=3), ramp(4, 12).astype(dtype.library_name)
    b.output(b.input("x", x.shape, placement, dtype), x.shape, placement)
    (y,) = b.open().call([x])
    np.testing.assert_array_equal(y, x, strict=True)
    assert not np.shares_memory(x, y)


def test_workers_hold_their_segments_in_order(build):
    b = build(tp=2)
    b.output(b.input("x", [7], "S[0: 4 | ~3]"), [8], "S[0]")
    b.output(b.input("y", [], "P(prod)"), [])
    b.output(b.inputs[1].tensor, [], "P(sum)")
    held, first, total = b.open().call([np.arange(7, dtype=np.float32), np.float32(5)])
    assert (held.tolist(), first, total) == ([0, 1, 4, 5, 2, 3, 5, 6], 5, 6)


def test_a_launch_is_skipped_where_a_condition_is_negative(build):
    b = build(tp=3)
    x = b.input("x", [3], "S[0]")
    b.add(x, x, x, conditions=(b.mesh.ranks[0] - 1,))
    b.output(x, [3], "S[0]")
    assert b.open().call([np.ones(3, np.float32)])[0].tolist() == [1, 2, 2]


IDS, ROWS = np.array([0, 9]), ramp(5, 2)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([IDS], r"takes 2 inputs \(ids, rows\), not 1"),
        ([IDS, ROWS.astype(np.float64)], '"rows" must be float32, not float64'),
        ([IDS[None], ROWS], r'"ids" must have shape \[n\], not \[1, 2\]'),
        ([IDS, ROWS[:4]], r'"rows" must have shape \[2 \* n \+ 1, 2\] with n = 2, not \[4, 2\]'),
        ([IDS + 1, ROWS], r'"ids" holds the index 10, outside \[0, 10\)'),
        ([IDS - 1, ROWS], '"ids" holds the index -1'),
        ([np.array([0, 5]), ROWS], r"twice the ids holds the index 10, outside \[0, 10\)"),
    ],
)
def test_a_refused_call_leaves_the_session_usable(build, inputs, message):
    b = build(tp=2)
    ids = b.input("ids", [N], "S[0]", DType.I64, bound=10)
    b.output(b.input("rows", [2 * N + 1, 2]), [2 * N + 1, 2])
    b.add(ids, ids, ids)
    b.checks.append(Port("twice the ids", b.layout([N], "S[0]"), ids, 10))
    session = b.open()
    with pytest.raises(ExecutionError, match=message):
        session.call(inputs)
    np.testing.assert_array_equal(session.call([IDS // 2, ROWS])[0], ROWS)


def test_a_kernel_with_32_bit_indices_is_refused_a_larger_tensor(build):
    b = build("interpret")
    x = b.input("x", [N])
    b.copy(b.scratch([N, N, N, N]), x)
    session = b.open()
    with pytest.raises(ExecutionError, match=r"\[256, 256, 256, 256\].*2\*\*31"):
        session.call([ramp(256)])
    assert session.call([ramp(2)]) == []
    b.copy(b.state([1 << 31]), x)
    with pytest.raises(ExecutionError, match=r"2\*\*31"):
        b.open()


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_threads_take_turns(build, kind):
    session = tripling(build(tp=2)).open(kind)
    inputs = [ramp(500 + i % 3, 2) + i for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: session.call([x]), inputs), strict=True):
            np.testing.assert_array_equal(y, 3 * x)


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_a_kernel_fault_shows_the_worker_and_the_line(build, kind):
    b = build(tp=2)
    b.launch("divide", "def divide(rank):\n    1 // (1 - rank)\n", sizes=b.mesh.ranks)
    pattern = r"(?s)^worker 1 failed in divide:.*1 // \(1 - rank\).*ZeroDivisionError"
    with pytest.raises(ExecutionError, match=pattern):
        b.open(kind).call([])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("target", ["numpy", "interpret"])
def test_overflow_in_a_kernel_is_silent(build, target):
    (y,) = tripling(build(target, tp=2)).open().call([np.full((1, 2), 3e38, np.float32)])
    assert np.isposinf(y).all()


def test_closing_twice_is_harmless_and_calling_afterwards_is_not(build):
    session = build().open(None)
    session.close()
    session.close()
    with pytest.raises(ExecutionError, match="closed"):
        session.call([])


def test_what_cannot_run_here_is_refused(build, monkeypatch):
    with pytest.raises(ExecutionError, match='no session "ray"; there are thread, process'):
        build().open("ray")
    monkeypatch.setattr(devices, "gpu_count", lambda: 0)
    assert devices.default_target() == "cpu"
    with pytest.raises(ExecutionError, match="needs a GPU"):
        build("cuda").open()
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    with pytest.raises(ExecutionError, match="needs Triton"):
        build("interpret").open()


def test_a_cpu_thread_session_imports_nothing_heavy(build):
    script = """
import pickle, sys
import numpy as np
from meshloom.runtime.arrays import to_numpy
from meshloom.runtime.weights.checkpoint import ArrayWeights
from meshloom.runtime.session.session import open_session
session = open_session(pickle.load(sys.stdin.buffer), ArrayWeights({}), None)
session.call([to_numpy(np.ones((3, 2), np.float32))])
assert not {"torch", "triton", "xdsl"} & set(sys.modules)
"""
    executable = tripling(build(tp=2)).executable()
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(executable), check=True)
