"""What a `forward` does beside tensor ops is carried out or refused, and the model is untouched."""

import array
import collections
import contextvars
import copy
import datetime
import functools
import itertools
import os
import random
import time
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import meshloom as ml
from meshloom.core.errors import ModelError
from meshloom.frontends.pytorch import import_torch
from meshloom.frontends.pytorch.effects import repeating

X, ROWS = torch.tensor([1.0, 2, 3, 4]), {"x": {0: "n"}}
close = torch.testing.assert_close


def module(source, buffers=(), **attributes):
    """`source` is the body of `forward(self, x)`, with `;;` for a new line."""
    names = {"torch": torch, "np": np, "random": random, "os": os, "time": time, "G": [0], "n": 0}
    exec("def forward(self, x, memo=[]):\n " + source.replace(";; ", "\n "), names)
    model = type("Model", (nn.Module,), {"forward": names["forward"], "shared": 0})()
    for name, value in dict(buffers).items():
        model.register_buffer(name, value.clone())
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


class Slotted:
    __slots__ = ("__weakref__", "count", "unset")

    def __init__(self):
        self.count = 0


def counter():
    count = 0

    def step():
        nonlocal count
        return (count := count + 1)

    return step


class Called(nn.Identity):
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return super().__call__(x) * self.calls


def compiled():
    model = module("self.compiled += 1; return x * self.compiled", compiled=0)
    model.compile(backend="eager")
    return model


def switching():
    a, b = {"k": 1}, {"k": 2}
    return module("y = x * self.active['k']; self.active = self.b; return y", a=a, b=b, active=a)


def held_weakly(refer, use):
    model = module(f"{use}.count += 1; return x * {use}.count", weak=refer(box := Slotted()))
    weakref.finalize(model, id, box)  # Keeps it alive, where the model cannot reach it.
    return model


def counting(item, holder):
    return lambda: module(f"self.held{item} += 1; return x * self.held{item}", held=holder())


def labelled():
    (tensor := X * 1).count = 0
    return tensor


K = {"k": torch.zeros(4)}
STATEFUL = {
    "pos": lambda: module(
        "self.k[self.pos] = x; self.pos += 1; return self.k.sum(0)", {"k": torch.zeros(3, 4)}, pos=0
    ),
    "history": lambda: module("self.history.append(x); return sum(self.history)", history=[]),
    "window": lambda: module(
        "self.window.append(x); return self.window[0] * 1",
        window=collections.deque([torch.zeros(4)] * 3, 3),
    ),
    "table": lambda: module(
        "self.table['a'] = self.table.get('a', 0) + x; return self.table['a']", table={}
    ),
    "late": lambda: module("self.late += 1; return x * (self.late > 3)", late=0),
    "first": lambda: module("y = x * (1 + self.first); self.first = False; return y", first=True),
    "literal": lambda: module(
        "y = x * torch.tensor([self.literal]); self.literal = 2.0; return y", literal=1.0
    ),
    "which": lambda: module(
        "y = x * getattr(self, self.which); self.which = 'b'; return y",
        {"a": X, "b": -X},
        which="a",
    ),
    "seen": lambda: module("y = x * len(self.seen); self.seen.add(1); return y", seen=set()),
    "previous": lambda: module("y = x - getattr(self, 'previous', 0); self.previous = x; return y"),
    "cache": lambda: module(
        "if self.cache is None: self.cache = torch.zeros(4);; self.cache += x; return self.cache",
        cache=None,
    ),
    "box.count": lambda: module("self.box.count += 1; return x * self.box.count", box=Slotted()),
    "box.n": lambda: module(
        "self.box.n += 1; return x * self.box.n", box=types.SimpleNamespace(n=0)
    ),
    "array": lambda: module("self.array += 1; return x * float(self.array[0])", array=np.zeros(2)),
    "count": lambda: module("return x * self.step()", step=counter()),
    "steps": lambda: module("return x * next(self.steps)", steps=itertools.count(1)),
    "pair": lambda: module("return x * next(self.pair[1][0])", pair=(0, (itertools.count(1),))),
    "take": lambda: module("return x * self.take()", take=functools.partial(next, iter([1, 2]))),
    "default": lambda: module(
        "return x * self.f()",
        f=lambda default=itertools.count(1): next(default),  # noqa: B008
    ),
    "unset": lambda: module(
        "self.unset.set(self.unset.get(0) + 1); return x * self.unset.get()",
        unset=contextvars.ContextVar("unset"),
    ),
    "G": lambda: module("G[0] += 1; return x * G[0]"),
    '"n"': lambda: module("global n; n += 1; return x * n"),
    "memo": lambda: module("memo.append(1); return x * len(memo)"),
    "Model.shared": lambda: module("type(self).shared += 1; return x * self.shared"),
    "kept": lambda: module("self.kept[0].add_(1); return x * self.kept[0]", kept=[X * 0]),
    "box.t": lambda: module(
        "self.box.t[1:] += x[1:]; return self.box.t + 0", box=types.SimpleNamespace(t=X * 0)
    ),
    "sliced": lambda: module("self.sliced[1:].add_(1); return x * self.sliced", sliced=X * 0),
    "step": lambda: module("self.step[0] += 1; return x * self.step", step=torch.zeros(1)),
    "via_data": lambda: module("self.via_data.data += 1; return x * self.via_data", via_data=X * 0),
    "active": switching,
    "phase": lambda: module(
        "y = self.phase(x); self.phase = lambda v: v * 3; return y", phase=lambda v: v * 2
    ),
    "weak.referent": lambda: held_weakly(weakref.ref, "self.weak()"),
    "weak.referent.count": lambda: held_weakly(weakref.proxy, "self.weak"),
    "held.data": counting("[int]", lambda: weakref.WeakKeyDictionary({int: 0})),
    '"held"': counting("[0]", lambda: array.array("i", [0])),
    "held": counting("[0]", lambda: np.array([0], object)),
    "held.count": counting(".count", labelled),
    "members": lambda: module(
        "(box,) = self.members; box.count += 1; return x * box.count",
        members=frozenset([Slotted()]),
    ),
    "variable": lambda: module(
        "self.variable.set(self.variable.get() + 1); return x * self.variable.get()",
        variable=contextvars.ContextVar("variable", default=0),
    ),
    "pop": lambda: module("return x * self.pop()", pop=[1, 2, 3].pop),
    "advance": lambda: module("return x * self.advance()", advance=itertools.count(1).__next__),
    "calls": Called,
    "compiled": compiled,
    "training": lambda: module("y = x * self.training; self.eval(); return y"),
    "k.data": lambda: module("self.k.data = self.k + x; return self.k * 1", K),
    "w.data": lambda: module(
        "self.w.data = self.w + x; return self.w * 1", w=nn.Parameter(torch.zeros(4))
    ),
    '"plain"': lambda: module("self.plain.data.add_(x); return self.plain * 1", plain=X * 0),
    '"k" changes its type': lambda: module(
        "self.k = self.k + x.mean(); return self.k * 1", {"k": torch.tensor(0)}
    ),
    '"k" changes its shape': lambda: module("self.k = torch.cat([self.k, x]); return self.k", K),
    "the shape or the memory": lambda: module("return self.k.unsqueeze_(0) + x", K),
    'shares memory with "j"': lambda: module(
        "self.j += x; self.k = self.j; return self.k * 1", K | {"j": X}
    ),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_python_state_is_refused_by_name_and_left_as_it_was(name):
    model, fresh = STATEFUL[name](), STATEFUL[name]()
    with pytest.raises(ModelError, match=name):
        import_torch(model, X)
    for x in X, 2 * X:
        close(model(x.clone()), fresh(x.clone()))


class Helper:
    table = None

    def get(self, count):
        if self.table is None or self.table.shape[0] < count:
            self.table = torch.arange(count) * torch.tensor([0.5])
        return self.table[:count]


def nested():
    inner = module("self.k = self.k + x; return self.k", K)
    return module("self.k = self.k - 1; return self.inner(x) + self.k", K, inner=inner)


REPEATABLE = {
    "a table in a helper": lambda: module("return x + self.helper.get(4)", helper=Helper()),
    "a memo": lambda: module("return x + self.f(4)", f=functools.cache(lambda n: torch.arange(n))),
    "a stash": lambda: module("self.last = x * 2; self.k += x; return self.last + self.k", K),
    "a new buffer": lambda: module(
        "if not hasattr(self, 'k'): self.register_buffer('k', torch.ones_like(x));; "
        "return x + self.k"
    ),
    "a hook that sets a weight": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "a pruned layer": lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
    "a stash beside a cast that does nothing": lambda: module(
        "self.last = x * self.k.float(); return self.last", {"k": X}
    ),
    "weak references to weights": lambda: module("return self.rnn(x[None])[0]", rnn=nn.LSTM(4, 2)),
    "a seeded generator": lambda: module("return x * np.random.default_rng(0).random()"),
    "a timer": lambda: module("time.perf_counter(); return x * 2"),
    "a write through data": lambda: module("self.k.data += x; return self.k * 1", K),
    "buffers of one name": nested,
    "an old buffer as the result": lambda: module("old = self.k; self.k = old + x; return old", K),
    "a copy before an update": lambda: module(
        "self.b[:] = self.a[:]; self.a[x[:1].long()] = x; return self.b + 0",
        {"a": torch.zeros(5, 4), "b": torch.zeros(5, 4)},
    ),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("case", REPEATABLE)
def test_caches_and_buffers_run_and_the_model_is_as_it_was(case):
    model = REPEATABLE[case]()
    with ml.compile(model, (X,), target="numpy") as program:
        for x in X, 2 * X, X - 1:
            wanted = model(x)
            assert type(wanted) is torch.Tensor
            close(program(x), wanted)


def test_a_flag_that_changes_nothing_takes_one_more_call_to_check():
    model = module("self.kind = self.kind or 'dense'; return x * 2", kind=None)
    with mock.patch.object(repeating, "_Probe", side_effect=AssertionError):
        import_torch(model, X)
    assert model.kind is None


def test_a_table_that_grows_serves_every_size_and_a_remembered_size_is_refused():
    model = module("return x + self.helper.get(x.shape[0])", helper=Helper())
    with ml.compile(model, (X,), dynamic=ROWS, target="numpy") as program:
        for x in torch.ones(7), torch.ones(2):
            close(program(x), model(x))
    longest = module("self.most = max(self.most, x.shape[0]); return x * self.most", most=0)
    with pytest.raises(ModelError, match='"most" changes'):
        import_torch(longest, X, ROWS)


def test_the_models_containers_stay_the_same_objects():
    model = module("return x * self.scales[0]", scales=(scales := [2]))
    with torch.inference_mode():
        import_torch(nn.Sequential(model, nn.BatchNorm1d(4).eval()), X[None])
    assert model.scales is scales


@pytest.mark.parametrize("change", ["x['h'] = x['h'] + 1", "x['l'].append(1)", "x.pop('l')"])
def test_a_change_to_an_argument_is_refused(change):
    given = {"h": X, "l": [X]}
    with pytest.raises(ModelError, match=r"changes its argument \"x\['[hl]'\]"):
        import_torch(module(f"{change}; return x['h'] * 2"), (given,))
    assert given == {"h": X, "l": [X]}


@pytest.mark.parametrize(
    "draw",
    [
        *("torch.from_numpy(np.random.rand(4))", "random.random()", "self.rng.random()"),
        *("np.random.default_rng().random()", "random.Random().random()", "os.urandom(1)[0]"),
        *("self.old.rand()", "self.own.gauss()"),
    ],
)
def test_randomness_from_outside_is_refused_and_its_state_kept(draw):
    generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    model = module(
        f"return x + {draw}", **dict(zip(["rng", "old", "own"], generators, strict=True))
    )
    every = [*generators, random._inst, np.random.mtrand._rand]
    wanted = [each.random() for each in copy.deepcopy(every)]
    with pytest.raises(ModelError, match="draws random numbers"):
        import_torch(model, X)
    assert [each.random() for each in every] == wanted


@pytest.mark.parametrize(
    "now", ["time.perf_counter()", "self.clock()", "self.date.now().timestamp()"]
)
def test_a_result_that_depends_on_the_clock_is_refused(now):
    held = {"clock": time.perf_counter, "date": datetime.datetime}
    model = module(f"return x + {now}", **{name: held[name] for name in held if name in now})
    with pytest.raises(ModelError, match="the time"):
        import_torch(model, X)


def test_a_change_from_elsewhere_is_not_blamed_on_a_model_that_could_read_the_clock():
    model = module("self.hook(); return x * 2", date=datetime.datetime, shared=[])
    # It is out of the model's reach, and changes the list only while the model is traced again.
    actions = iter([int, *[functools.partial(model.shared.append, 1)] * 3])
    model.hook = mock.Mock(side_effect=lambda: next(actions)())
    import_torch(model, X)


def test_the_clock_and_entropy_are_found_however_they_are_imported():
    model = module("from datetime import datetime; return x + datetime.now().timestamp()")
    with pytest.raises(ModelError, match="the time"):
        import_torch(model, X)
    model = module("return x + int.from_bytes(self.urandom(4))", urandom=os.urandom)
    with pytest.raises(ModelError, match="randomness"):
        import_torch(model, X)


@pytest.mark.parametrize(
    "source",
    [
        "return torch.func.grad(lambda v: (v * v).sum())(x)",
        "return torch.func.jvp(torch.sin, (x,), (x,))[1]",
        "with torch.enable_grad(): v = x.clone().requires_grad_(); "
        "return torch.autograd.grad((v * v).sum(), v)[0]",
        "return torch.vmap(torch.sin)(x)",
    ],
)
def test_a_function_transform_runs_or_is_refused(source):
    try:
        program = ml.compile(model := module(source), (X,), target="numpy")
    except ModelError:
        return
    close(program(X), model(X))


@pytest.mark.parametrize(
    ("source", "required"),
    [
        ("return torch.zeros(3) if x.numel() == 0 else x.mean(0)", [1, 2, 5]),
        ("return x.sum(0) + (1 if x.shape[0] else 2)", [1, 2, 5]),
        ("return x.sum(0) / max(x.shape[0], 1)", [1, 2, 5]),
        ("return x.sum(0) + (1 if x.shape[0] >= 0 else 2)", [0, 1, 2, 5]),
        ("y = x * 1; z = y.t().contiguous(); z += 1; return y", [2, 5]),
        ("y = x * 1; z = y[:, :2].reshape(-1); y += 1; return z", [2, 5]),
        ("z = (x * 1).t().contiguous(); z += 1; return z", [1, 2, 5]),
        ("y = x * 1; y[-1] = 7; y[0] += 1; return y", [1, 2, 5]),
        ("return x * x.t().is_contiguous()", [2, 5]),
    ],
)
def test_a_size_of_0_or_1_is_right_or_refused(source, required):
    model = module(source)
    with ml.compile(model, (torch.ones(4, 3),), dynamic=ROWS, target="numpy") as program:
        for x in (torch.randn(size, 3) for size in (0, 1, 2, 5)):
            try:
                close(program(x), model(x))
            except ml.Error:
                assert len(x) not in required


@pytest.mark.parametrize(
    "source",
    [
        "y = x * 1; y.contiguous().add_(1); return y",
        "y = x * 1; y.reshape(-1)[0] = 9; return y",
        "return x.as_strided((2, 2), (1, 2)) * 1",
        "return x * x.stride(0)",
    ],
)
def test_strides_that_matter_are_the_examples_and_others_are_refused(source, tmp_path):
    model, plain = module(source), torch.arange(6.0).view(2, 3)
    for own, other in itertools.permutations([plain, plain.t().contiguous().t()]):
        with ml.compile(model, (own,), target="numpy") as program:
            close(program(own), model(own))
            program.save(tmp_path / "saved")
        with ml.load(tmp_path / "saved") as loaded, pytest.raises(ml.Error, match="lies in memory"):
            loaded(other)


@pytest.mark.parametrize("view", ["y.unfold(0, 2, 2)", "y.unfold(0, 2, 1)[0]", "y.expand(2, 3)[0]"])
def test_a_write_through_a_view_that_pytorch_cannot_undo_is_refused(view):
    with pytest.raises(ModelError, match="repeats or leaves out elements"):
        import_torch(module(f"y = x[:3] + 0; {view}.add_(10); return y"), X)


def test_dynamic_names_what_kwargs_takes_by_its_keyword():
    class Keywords(nn.Module):
        def forward(self, x, **kwargs):
            return x + kwargs["types"]

    dynamic = ROWS | {"types": {0: "n"}}
    with ml.compile(Keywords(), {"x": X, "types": X}, dynamic=dynamic, target="numpy") as program:
        close(program(X[:3], types=X[1:]), X[:3] + X[1:])
