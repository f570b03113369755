"""Calls whose torch tensors never go through the host."""

import numpy as np
import pytest
import torch
from targets import on_triton

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Port
from meshloom.core.sizes import symbol
from meshloom.runtime.session.program_calls import ProgramCalls

N = symbol("n")

pytestmark = [on_triton, pytest.mark.filterwarnings("ignore:.*workers share")]


@pytest.fixture
def place(target):
    return "cuda" if target == "cuda" else "cpu"


def test_a_program_keeps_tensors_on_the_device_and_gives_its_results_away(
    target, place, monkeypatch
):
    model = torch.nn.Linear(4, 6)
    inputs = [torch.randn(4, 3, device=place, requires_grad=True).T for _ in range(4)]
    options = {"target": target, "session": "thread", "shard": {"weight": "S[0]"}}
    with ml.compile(model, (torch.ones(3, 4),), mesh=ml.Mesh(tp=2), **options) as program:
        with pytest.raises(ml.Error, match="must be float32, not float64"):
            program(inputs[0].double())
        with pytest.raises(ml.Error, match=r"must have shape \[3, 4\]"):
            program(inputs[0].T)
        monkeypatch.delattr(ProgramCalls, "call")
        with torch.inference_mode():
            results = [program(x) for x in inputs[:2]]
        results += [program(x) for x in inputs[2:]]
    assert [y.requires_grad for y in results] == [False, False, True, True]
    for x, y in zip(inputs, results, strict=True):
        torch.testing.assert_close(y, model.to(place)(x))


@pytest.mark.parametrize(
    "placement",
    ["R, R", "S[1], S[1]", "S[0: 2 times 1 | 1], S[1: 2 x 2 | ~2 x 1 | 6]", "P(prod), P(max)"],
)
def test_cutting_then_assembling_changes_nothing(build, target, place, placement):
    b, x = build(target, dp=2, tp=3), torch.arange(48.0, device=place).reshape(4, 12) - 3
    b.output(b.input("x", x.shape, placement), x.shape, placement)
    session = b.open()
    (y,), _ = session.call_directly([x]), session.call_directly([-x])
    assert torch.equal(y, x)


@pytest.mark.parametrize("length", [3, 20_000])
@pytest.mark.parametrize("stateful", [False, True])
def test_a_bad_index_is_refused_and_leaves_the_state(build, target, place, stateful, length):
    b = build(target)
    b.input("ids", [N], dtype=DType.I64, bound=10)
    x, total = b.input("x", []), b.state([]) if stateful else b.tensor([])
    b.add(total if stateful else x, x, total)
    b.output(total, [])
    session, one = b.open(), torch.ones((), device=place)
    ids = torch.full((length,), 9, device=place)
    assert session.call_directly([ids, one])[0] == 2 - stateful
    for bad, where in ((10, place), (-1, place), (11, "cpu")):
        wrong = ids.to(where, copy=True)
        wrong[-2] = bad
        with pytest.raises(ExecutionError, match=f'"ids" holds the index {bad},'):
            session.call_directly([wrong, one])
    assert session.call_directly([ids, one])[0] == 2


def test_computed_indices_are_checked(build, target, place):
    b = build(target)
    ids, twice = b.input("ids", [1], dtype=DType.I64), b.tensor([1], DType.I64)
    b.add(ids, ids, twice)
    b.checks.append(Port("twice the ids", b.layout([1]), twice, 10))
    session = b.open()
    assert session.call_directly([torch.tensor([4], device=place)]) == []
    assert session.call_directly([np.array([4])]) is None
    with pytest.raises(ExecutionError, match="twice the ids holds the index 10"):
        session.call_directly([torch.tensor([5], device=place)])
