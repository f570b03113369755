"""Loops over time, as people write them, become recurrences that give PyTorch's results."""

import contextlib
import itertools
import operator

import pytest
import torch
import torch.nn.functional as F
from targets import TRITON
from torch._higher_order_ops import associative_scan, scan

import meshloom as ml


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(*x)


def drawn(shapes, length):
    generator = torch.Generator().manual_seed(length)
    sizes = ([length if n == "t" else n for n in shape] for shape in shapes)
    return [torch.rand(size, generator=generator) - 0.3 for size in sizes]


def checked(function, *shapes, lengths=(5, 1, 37), is_dynamic=True, **options):
    """The report. "t" in a shape is the length, and the first of `lengths` is the example's."""
    dynamic = {f"x.{n}": {s.index("t"): "t"} for n, s in enumerate(shapes) if "t" in s}
    example, options = drawn(shapes, lengths[0]), {"target": "numpy"} | options
    with ml.compile(
        Function(function), (example,), dynamic=dynamic if is_dynamic else None, **options
    ) as program:
        for inputs in (drawn(shapes, length) for length in lengths):
            torch.testing.assert_close(program(inputs), function(*inputs), atol=2e-4, rtol=2e-4)
        return program.report


def selective_scan(x, dt, a, b, c):
    decay = torch.exp(a[None, :, None, :] * -dt[..., None].abs())
    added = dt[..., None] * b[:, None] * x[..., None]
    state, outputs = x.new_zeros(x.shape[0], *a.shape), []
    for t in range(x.shape[2]):
        state = decay[:, :, t] * state + added[:, :, t]
        outputs.append(torch.matmul(state, c[:, t].unsqueeze(-1))[:, :, 0])
    return torch.stack(outputs, dim=-1), state


def gated_attention(q, k, v, gate):
    state = torch.zeros(*k.shape[:2], k.shape[3], v.shape[3])
    out = torch.zeros_like(v)
    for t in range(q.shape[2]):
        state = state * gate[:, :, t, :, None].sigmoid() + k[:, :, t, :, None] * v[:, :, t, None]
        out[:, :, t] = torch.einsum("bhk,bhkv->bhv", q[:, :, t], state)
    return out, state


def delta_rule(q, k, v, beta):
    def step(state, items):
        query, key, value, rate = items
        error = (value - (state * key[..., None]).sum(-2)) * rate
        state = state * 0.9 + key[..., None] * error[..., None, :]
        return state, (state * query[..., None]).sum(-2)

    return scan(step, torch.zeros(k.shape[1], k.shape[2], v.shape[2]), (q, k, v, beta))


def associative(x, dt, a, b, c):
    def combine(left, right):
        return left[0] * right[0], right[0] * left[1] + right[1]

    decay = torch.exp(a[None, :, None, :] * -dt[..., None].abs())
    added = dt[..., None] * b[:, None] * x[..., None]
    _, states = associative_scan(combine, (decay, added), dim=2, combine_mode="generic")
    return torch.einsum("bdtn,btn->bdt", states, c)


MAMBA = (2, 20, "t"), (2, 20, "t"), (20, 6), (2, "t", 6), (2, "t", 6)
MODELS = {
    "selective scan": (selective_scan, MAMBA, 2),
    "gated attention": (gated_attention, [(1, 2, "t", n) for n in (4, 4, 24, 4)], 1),
    "delta rule": (delta_rule, [("t", 2, n) for n in (4, 4, 24, 1)], 1),
    "associative": (associative, MAMBA, 2),
}


@pytest.mark.parametrize("target", ["cpu", "numpy", *TRITON])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow_on_mock
def test_a_recurrence_is_one_loop_for_any_length(name, target):
    """A second launch transposes the steps' outputs, which nothing here reads."""
    function, shapes, launches = MODELS[name]
    lengths = (5, 1, 37) if target in ("cpu", "numpy") else (3, 4)
    assert checked(function, *shapes, lengths=lengths, target=target).launches <= launches


@pytest.mark.parametrize("function", [selective_scan, associative])
def test_a_selective_scan_holds_no_state_for_each_step(function):
    report = checked(function, *MAMBA, lengths=(400,), is_dynamic=False, target="cpu")
    assert report.launches <= 2 and report.arena_bytes[0] <= 2 * 20 * 400 * 4


@pytest.mark.parametrize("placement", ["S[0]", "S[1]", "S[2]"])
def test_a_recurrence_is_sharded_by_its_indices(placement):
    shard = {"x.0": placement, "x.1": placement}
    checked(selective_scan, *MAMBA, mesh=ml.Mesh(tp=2), shard=shard)


def test_a_recurrence_that_is_sharded_in_time_sends_only_its_state():
    def decay(a, b):
        state, outputs = torch.zeros_like(b[0]), []
        for t in range(a.shape[0]):
            state = a[t] * state + b[t]
            outputs.append(state)
        return torch.stack(outputs)

    inputs, shard = drawn([("t", 3), ("t", 3)], 40), {"x.*": "S[0]", "output": "S[0]"}
    with ml.compile(Function(decay), (inputs,), mesh=ml.Mesh(tp=3), shard=shard) as program:
        torch.testing.assert_close(program(inputs), decay(*inputs))
    assert {each.bytes for each in program.report.collectives} == {12}


def test_the_scan_ops_of_an_exported_program():
    def both(a, b):
        def combine(a1, b1, a2, b2):
            return a1 * a2, a2 * b1 + b2

        stepped = scan(lambda h, x: (x[0] * h + x[1], h * 1), b[0] * 0, (a, b), reverse=True)
        return stepped, torch.ops.higher_order.associative_scan(combine, [a, b], ())[1]

    inputs = drawn([("t", 3), ("t", 3)], 6)
    with ml.compile(torch.export.export(Function(both), (inputs,)), target="numpy") as program:
        torch.testing.assert_close(program(inputs), both(*inputs))


def backwards(a, b):
    state, outputs = torch.zeros_like(a[0]), []
    for t in reversed(range(a.shape[0])):
        state = a[t] * state + b[t]
        outputs.append(state[None])
    return torch.cat(outputs[::-1])


def reading_its_results(a, b):
    out = b.clone()
    for t in range(1, a.shape[0]):
        out[t] += a[t] * out[t - 1]
    return out


def through_the_last_item(a, b):
    states = [torch.ones_like(a[0])]
    for gate, added in zip(a.unbind(0), b, strict=True):
        states.append(torch.tanh(gate * states[-1] + added))
    return torch.stack(states[1:], 1), states[-1]


def starting_from_none(a, b):
    state = None
    for t, added in enumerate(b):
        state = added if state is None else a[t] * state + added / (t + 1)
    return state


def branching_on_the_first(a, b):
    total = 0
    for t in range(a.shape[0]):
        last = a[t] * 2 if t == 0 else b[t] * a[t - 1]
        total = total + last
    return total, last


def swapping(a, b):
    pair = a[0], b[0]
    for t in range(0, a.shape[0], 2):
        pair = pair[1], pair[0] * a[t] + pair[1]
    return pair[0] + 0, pair[1] + 0


def in_place(a, b):
    state, outputs = torch.zeros_like(a[0]), []
    for t in range(a.shape[0]):
        state.mul_(a[t]).add_(b[t])
        outputs.append(state.clone())
    return torch.stack(outputs), state


def in_layers(a, b):
    states, outputs = [torch.zeros_like(a[0]) for _ in range(2)], []
    for t in range(a.shape[0]):
        x = b[t]
        for layer in range(2):
            x = states[layer] = torch.tanh(states[layer] * a[t] + x)
        outputs.append(x.softmax(-1))
    return torch.stack(outputs)


def asking_for_types(a, b):
    state, outputs = a[0], []
    for t in range(a.shape[0]):
        state = state * (0.5 if isinstance(t, int) else 0.1) + b[t]
        outputs.append(F.dropout(state, 0.5, training=False))
    return torch.stack(outputs) * isinstance(outputs, list)


def slicing(a, b):
    state, out, outputs = torch.zeros_like(a[0])[None], torch.zeros_like(a), []
    for t in range(a.shape[0]):
        out[t : t + 1] = state = a[t : t + 1] * state + b[t : t + 1]
        outputs.append(state * 2)
    return out, torch.cat(outputs)


SPELLINGS = [
    *(backwards, reading_its_results, through_the_last_item, starting_from_none),
    *(branching_on_the_first, swapping, in_place, in_layers, asking_for_types, slicing),
]


@pytest.mark.parametrize("function", SPELLINGS)
def test_spellings_of_a_loop(function):
    checked(function, ("t", 3, 5), ("t", 3, 5), target="cpu")


def counting(a):
    state, count = a[0], 0
    for t in range(a.shape[0]):
        count = count + 1
        state = state * 0.5 + a[t] * (count % 5 == 0)
    return state


def measuring_its_list(a):
    outputs = []
    for t in range(a.shape[0]):
        outputs.append(a[t] * (len(outputs) > 7))
    return torch.stack(outputs)


def taking_a_few(a):
    outputs = []
    for t in range(a.shape[0]):
        outputs.append(a[t] + 1)
    return torch.stack(outputs[:3])


def leaving_early(a):
    state = a[0]
    for t in range(a.shape[0]):
        if t == 9:
            break
        state = state + a[t]
    return state


def appending_what_it_overwrites(a):
    state, outputs = a[0].clone(), []
    for t in range(a.shape[0]):
        state += a[t]
        outputs.append(state)
    return torch.stack(outputs)


def sharing_its_list(a):
    same = outputs = []
    for t in range(a.shape[0]):
        outputs.append(a[t] * 2)
    return torch.stack(same)


def with_a_hidden_counter(a):
    state = a[0]
    for t, n in zip(range(a.shape[0]), itertools.count(), strict=False):
        state = state * 0.5 + a[t] * n
    return state


def remembering_the_step(a):
    state, before = a[0], 3
    for t in range(a.shape[0]):
        state, before = state * 0.5 + a[before], t
    return state


def growing(a):
    state = a[0]
    for t in range(a.shape[0]):
        state = state * 0.5 + a[: t + 1].mean(0)
    return state


def counting_in_a_tensor(a):
    state, count = a[0], torch.tensor(0)
    for t in range(a.shape[0]):
        state = state * (0.5 if count < 3 else 0.9) + a[t]
        count = count + 1
    return state


def recognising_its_start(a):
    state = start = a[0] * 1
    for t in range(a.shape[0]):
        state = a[t] * 9 if state is start else state + a[t]
    return state


def catching_any_error(a):
    state = a[0]
    for t in range(a.shape[0]):
        state = state + a[t]
        with contextlib.suppress(Exception):
            state = state * [2.0, 3.0][t]
    return state


def asking_what_is_left(a):
    state = a[0]
    for t in range(a.shape[0]):
        item = a[t]
        state = state + item
    return state * torch.is_tensor(item)


def naming_its_step(a):
    state, gains = a[0], {"gain15": 3.0}
    for t in range(a.shape[0]):
        state = state * gains.get(f"gain{t}", 1.0) + a[t]
    return state


def asking_for_the_exact_type(a):
    state = a[0]
    for t in range(a.shape[0]):
        kind = type(t)
        state = state * (0.5 if kind is int else 0.1) + a[t]
    return state


def asking_a_helper_for_the_type(a):
    def gain(step):
        return 0.5 if type(step) is int else 0.1

    state = a[0]
    for t in range(a.shape[0]):
        state = state * gain(t + 1) + a[t]
    return state


def recognising_its_start_in_a_helper(a):
    def step(states, item):
        (old,) = states
        return item * 9 if old is start else old + item

    state = start = a[0] * 1
    for t in range(a.shape[0]):
        state = step((state,), a[t])
    return state


def comparing_ids(a):
    state = start = a[0] * 1
    for t in range(a.shape[0]):
        state = a[t] * 9 if id(state) == id(start) else state + a[t]
    return state


def asking_an_operator(a):
    state = start = a[0] * 1
    for t in range(a.shape[0]):
        state = a[t] * 9 if operator.is_(state, start) else state + a[t]
    return state


def asking_a_set(a):
    state = a[0] * 1
    marks = {mark := a[1] * 1}
    older = old = a[2] * 1
    for t in range(a.shape[0]):
        state = state * (0.1 if older in marks else 0.9) + a[t]
        older, old = old, mark
    return state


def comparing_afterwards(a):
    state, outputs = a[0], []
    for t in range(a.shape[0]):
        state = state * 0.5 + a[t]
        outputs.append(state)
    return torch.stack(outputs) * (2 if state is outputs[-1] else 3)


def asking_for_the_type_afterwards(a):
    outputs = []
    for t in range(a.shape[0]):
        outputs.append(a[t] + 1)
    return torch.stack(outputs) * (2 if type(outputs) is list else 3)


def matching_its_step(a):
    state = a[0]
    for t in range(a.shape[0]):
        state = state * 0.9 + a[t] * (operator.is_(t, 5) + 1)
    return state


def looking_up_a_late_step(a):
    state, gains = a[0], {35: 3.0}
    for t in range(a.shape[0]):
        state = state * 0.9 + a[t]
        with contextlib.suppress(KeyError, TypeError):
            state = state * gains[t]
    return state


def matching_a_late_step(a):
    state = a[0]
    for t in range(a.shape[0]):
        state = state * 0.9 + a[t] * (operator.is_(t, 35) + 1)
    return state


def matching_under_another_name(a):
    state, same = a[0], operator.is_
    for t in range(a.shape[0]):
        state = state * 0.9 + a[t] * (same(t, 35) + 1)
    return state


def matching_in_a_helper(a):
    def gain(t, same=operator.is_):
        return same(t, 35) + 1

    state = a[0]
    for t in range(a.shape[0]):
        state = state * 0.9 + a[t] * gain(t)
    return state


def counting_in_an_attribute(a):
    state = a[0] * 1
    for t in range(a.shape[0]):
        age = getattr(state, "age", 0)
        state = state * (0.5 if age == 35 else 0.9) + a[t]
        state.age = age + 1
    return state


def asking_for_strides(a):
    state = a[:2] * 1
    for t in range(a.shape[0]):
        state = (state * (0.5 if state.is_contiguous() else 0.9) + a[t]).T
    return state


OTHER_LOOPS = [
    *(counting, measuring_its_list, taking_a_few, leaving_early, appending_what_it_overwrites),
    *(sharing_its_list, with_a_hidden_counter, remembering_the_step, growing),
    *(counting_in_a_tensor, recognising_its_start, catching_any_error, asking_what_is_left),
    *(naming_its_step, asking_for_the_exact_type, asking_a_helper_for_the_type),
    *(recognising_its_start_in_a_helper, comparing_ids, asking_an_operator, asking_a_set),
    *(comparing_afterwards, asking_for_the_type_afterwards, matching_its_step, asking_for_strides),
]


@pytest.mark.parametrize("function", OTHER_LOOPS)
def test_a_loop_that_is_no_recurrence_is_unrolled(function):
    checked(function, ("t", 2), lengths=(17,), is_dynamic=False)


LATE_STEPS = [
    *(looking_up_a_late_step, matching_a_late_step, matching_under_another_name),
    *(matching_in_a_helper, counting_in_an_attribute),
]


@pytest.mark.parametrize("function", LATE_STEPS)
def test_a_step_that_differs_late_is_noticed(function):
    with pytest.raises(ml.Error, match="fixes its length: a step"):
        checked(function, ("t", 2))


def test_a_short_example_does_not_hide_a_later_step():
    with pytest.raises(ml.Error, match=r"written out, .* at .*test_loops.py:\d+"):
        checked(asking_a_set, ("t", 2), lengths=(3,))


def test_a_length_that_changes_what_follows_the_loop_is_refused():
    def noticing_one_step(a):
        before, state = a[0] * 2, a[0] * 1
        start = state
        for t in range(a.shape[0]):
            before, state = state, state + a[t]
        return state * (2 if before is start else 3)

    checked(noticing_one_step, ("t", 2), lengths=(5, 2))
    with pytest.raises(ml.Error, match="needs t to be at least 2"):
        checked(noticing_one_step, ("t", 2), lengths=(5, 1))


def test_a_dynamic_loop_that_is_no_recurrence_says_why():
    with pytest.raises(ml.Error, match=r'test_loops.py:\d+ fixes its length: "count" changes'):
        checked(counting, ("t", 2))


@pytest.mark.parametrize("target", ["cpu", *TRITON])
def test_a_step_looks_up_and_scatters_by_its_state(target):
    def walking(a, table):
        state, counts = a[0], torch.zeros(2, 4)
        for t in range(a.shape[0]):
            best = (state + a[t]).argmax(-1)
            state, counts = state * 0.5 + table[best], counts.scatter_add(1, best[:, None], a[t])
        return state, counts

    checked(walking, ("t", 2, 4), (4, 4), lengths=(3, 6), target=target)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda n, table: table[n + 4], r"index 4, outside \[0, 4\)"),
        (lambda n, table: torch.ones_like(n) // n, "divided by zero"),
    ],
)
def test_indices_and_divisors_in_a_step_are_checked(use, message):
    def using(a, table):
        return scan(lambda s, x: (s + use(x.long(), table), s * 1), torch.zeros(2), a)[0]

    inputs = [torch.zeros(3, 2), torch.ones(4)]
    with (
        ml.compile(Function(using), (inputs,), target="numpy") as program,
        pytest.raises(ml.Error, match=message),
    ):
        program(inputs)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: torch.nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2),
        lambda: torch.nn.GRU(3, 4, batch_first=True, bias=False),
        lambda: torch.nn.RNN(3, 4, nonlinearity="relu"),
    ],
)
def test_a_recurrent_layer_takes_any_length(layer):
    model = layer().eval()
    with ml.compile(
        model, (torch.randn(4, 2, 3),), dynamic={"input": {0: "a", 1: "b"}}, target="numpy"
    ) as program:
        for x in (torch.randn(1, 1, 3), torch.randn(9, 7, 3)):
            torch.testing.assert_close(program(x), model(x))


def test_projections_of_all_steps_are_one_matmul_each():
    def projected(x, into, back):
        state, outputs = torch.zeros(2, 32), []
        for t in range(x.shape[0]):
            state = state * 0.5 + F.linear(x[t], into).tanh()
            outputs.append(F.linear(state, back) + 1)
        return torch.stack(outputs)

    assert checked(projected, ("t", 2, 16), (32, 16), (8, 32), target="cpu").launches >= 3


def test_a_long_associative_scan_of_few_rows_keeps_its_digits():
    def running(x):
        return associative_scan(torch.add, x * 0 + 0.1, 0, combine_mode="generic")

    assert checked(running, ("t", 2), lengths=(600, 1, 513, 200_000), target="cpu").launches > 1
