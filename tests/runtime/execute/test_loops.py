"""Repeating a call on the workers."""

import numpy as np
import pytest
from targets import on_every_target

from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Port
from meshloom.runtime.execute.loop import STEPS_AHEAD

pytestmark = pytest.mark.filterwarnings("ignore:.*workers share")

ONES = np.ones(2, np.int64)
FEED = {"x": "twice"}


def doubling(b, bound=None):
    """Doubles a sharded input, sums it over the workers, and counts its calls in a state."""
    x, twice = b.input("x", [2], "S[0]", DType.I64, bound), b.tensor([1], DType.I64)
    one, calls, total = b.weight("one", []), b.state([]), b.tensor([1], DType.I64)
    b.add(x, x, twice)
    b.add(calls, one, calls)
    b.collective("all_reduce", "tp", twice, total, "sum")
    b.outputs.append(Port("twice", b.layout([2], "S[0]"), twice))
    b.outputs += [Port("total", b.layout([1]), total), Port("calls", b.layout([]), calls)]
    b.outputs.append(Port("same", b.layout([2], "S[0]"), x))
    return b


def opened(b, kind="thread"):
    return b.open(kind, {"one": np.ones((), np.float32)})


def totals(steps):
    return [total.item() for (total,) in steps]


@on_every_target
def test_outputs_feed_inputs_and_calls_still_do_not(build, target):
    session = opened(doubling(build(target, tp=2)))
    steps = list(session.repeat([np.array([1, 3])], 7, FEED, ["calls", "twice"]))
    assert [(n, x.tolist()) for n, x in steps] == [(n, [2**n, 3 * 2**n]) for n in range(1, 8)]
    assert session.call([ONES])[3].tolist() == [1, 1]
    assert list(session.repeat([ONES], 0, FEED, [])) == []


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_steps_run_ahead_but_never_past_the_count(build, monkeypatch, kind):
    session = opened(doubling(build(tp=2)), kind)
    for ahead in (0, 3):
        monkeypatch.setitem(STEPS_AHEAD, "numpy", ahead)
        session.reset()
        assert totals(session.repeat([ONES], 5, FEED, ["total"])) == [4, 8, 16, 32, 64]
        assert session.call([ONES])[2] == 5 + 1
        session.reset()
        abandoned = session.repeat([ONES], 40, FEED, ["total"])
        assert totals([next(abandoned), next(abandoned)]) == [4, 8]
        # A worker that had run more steps than the other would give another total, or hang.
        _, total, calls, _ = session.call([ONES])
        assert (total, calls) == (4, 2 + ahead * (1 + (kind == "process")) + 1)
        with pytest.raises(ExecutionError, match="used while this loop"):
            next(abandoned)


@pytest.mark.parametrize("ahead", [0, 3])
def test_a_value_that_is_fed_back_must_keep_its_bound(build, monkeypatch, ahead):
    monkeypatch.setitem(STEPS_AHEAD, "numpy", ahead)
    session = opened(doubling(build(tp=2), bound=8))
    assert totals(session.repeat([ONES], 3, FEED, ["total"])) == [4, 8, 16]
    steps = session.repeat([ONES], 4, FEED, ["total"])
    assert totals(next(steps) for _ in range(3)) == [4, 8, 16]
    with pytest.raises(ExecutionError, match=r'"x" holds the index 8, outside \[0, 8\)'):
        next(steps)


def test_computed_indices_are_checked_at_each_step(build):
    b = doubling(build(tp=2))
    b.checks.append(Port("the total", b.layout([1]), b.outputs[1].tensor, 9))
    with pytest.raises(ExecutionError, match="the total holds the index 16"):
        list(opened(b).repeat([ONES], 5, FEED, []))


@pytest.mark.parametrize(
    ("feed", "watch", "message"),
    [
        ({"y": "twice"}, [], 'no input "y"'),
        (FEED, ["totals"], 'did you mean "total"'),
        ({"x": "total"}, [], '"total" cannot feed "x"'),
        (FEED, ["same"], '"same" is itself an input'),
    ],
)
def test_loops_that_do_not_fit(build, feed, watch, message):
    with pytest.raises(ExecutionError, match=message):
        opened(doubling(build(tp=2))).repeat([ONES], 2, feed, watch)
