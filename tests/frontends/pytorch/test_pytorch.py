"""The PyTorch frontend's names, structures, dynamic sizes, state and refusals."""

import io
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from targets import on_every_target
from torch import nn

import meshloom as ml
from meshloom.core.errors import ModelError
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.verifier import verify
from meshloom.frontends.pytorch import import_torch, table

BATCH = {"x": {0: "n"}}


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def roles(imported):
    return [(p.role, p.name) for p in parameters(entry_function(imported.module))]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Parameter(torch.ones(1))
        self.register_buffer("gain", torch.full((4,), 2.0), persistent=False)
        self.shift = torch.ones(4)

    def forward(self, ids, spare):
        return self.head(self.embed(ids) * self.gain + self.shift)


def test_arguments_have_the_models_names_and_tied_weights_are_one():
    imported = import_torch(Tied(), (torch.tensor([1]), np.ones(2, np.float32)))
    verify(imported.module)
    weights = {"embed.weight", "unused", "gain", "shift"}
    assert roles(imported)[:2] == [("input", "ids"), ("input", "spare")]
    assert sorted(roles(imported)[2:]) == sorted(("weight", name) for name in weights)
    assert imported.weights.keys() == weights
    assert imported.aliases == {"head.weight": "embed.weight"}


def test_a_model_on_the_meta_device_has_weights_without_values():
    imported = import_torch(nn.Linear(4, 2, device="meta"), torch.ones(3, 4))
    assert roles(imported) == [("input", "input"), ("weight", "weight"), ("weight", "bias")]
    assert not imported.weights


def test_ops_carry_their_module_and_line():
    imported = import_torch(Tied(), (torch.tensor([1]), torch.ones(2)))
    location = entry_function(imported.module).body.block.first_op.location
    assert location.desc.data == "embed"
    assert location.location.filename.data == __file__
    assert location.location.line.data == Tied.forward.__code__.co_firstlineno + 1


Pair = namedtuple("Pair", ["first", "second"])


class Nested(nn.Module):
    def forward(self, pair, batch, scale=2.0, unused=None):
        return {"sum": (pair[0] - pair[1] + batch["key"]) * scale, "rest": Pair([pair[1], 3], None)}


def nested_inputs():
    return (torch.randn(2), torch.randn(2)), {"key": torch.randn(2)}, 3.0


def test_nested_arguments_and_results():
    same = torch.ones(2)
    example = (same, same), {"key": same}, 3.0
    names = [name for _, name in roles(import_torch(Nested(), example))]
    assert names == ["pair.0", "pair.1", "batch.key"]
    pair, batch, scale = nested_inputs()
    with ml.compile(Nested(), example, target="cpu") as program:
        result = program(pair, scale=scale, batch=batch)
    torch.testing.assert_close(result, Nested()(pair, batch, scale))
    assert isinstance(result["rest"], Pair)


class Keywords(nn.Module):
    def forward(self, x=None, unused=None, pair=None, *, gain, **others):
        return (x - pair[0]) * gain + others["shift"]


def test_example_inputs_by_keyword():
    def inputs(n):
        a, b, c = torch.randn(3, n)
        return {"shift": a, "gain": 3.0, "pair": (b,), "x": c}

    dynamic = {name: {0: "n"} for name in ("x", "pair.0", "others.shift")}
    with ml.compile(Keywords(), UserDict(inputs(2)), dynamic=dynamic, target="cpu") as program:
        torch.testing.assert_close(program(**(call := inputs(5))), Keywords()(**call))


def test_a_mapping_that_does_not_name_the_parameters_is_one_argument():
    imported = import_torch(Formula(lambda x: x["a"] + 1), {"a": torch.ones(2)})
    assert roles(imported) == [("input", "x.a")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pair, batch, scale: (pair,), "missing a required argument: 'batch'"),
        (lambda pair, batch, scale: (pair[0], batch, scale), r"the call has \(pair, batch.key\)"),
        (lambda pair, batch, scale: (pair, batch), '"scale" was compiled in as 3.0'),
        (lambda pair, batch, scale: (pair, batch, scale, pair[0]), "cannot be a tensor"),
        (lambda pair, batch, scale: (pair, {"key": 1}, scale), '"batch.key" must be a tensor'),
    ],
)
def test_a_call_that_differs_from_the_example_is_refused(change, message):
    imported = import_torch(Nested(), nested_inputs())
    with pytest.raises(ml.Error, match=message):
        imported.flatten(change(*nested_inputs()), {})


def attend(x):
    heads = x.view(x.shape[0], 2, 2).transpose(0, 1)
    mixed = (heads @ heads.mT).softmax(-1) @ heads
    return mixed.transpose(0, 1).contiguous().view(-1, 4), x.t().reshape(-1)


# Each formula, with the sizes that it must accept. It is right or refuses at every other size.
DYNAMIC = {
    "strides are not assumptions": (attend, [1, 2, 7]),
    "sizes as values": (lambda x: x.sum(0) / x.shape[0] ** 0.5 + x.shape[0], [1, 2, 7]),
    "positions": (lambda x: x.T * torch.arange(x.shape[0]), [1, 7]),
    "clamped slices": (lambda x: (x[:3], x[-3:], x[::2], x.flip(0)), [1, 2, 3, 7]),
    "differences": (lambda x: x[1:] - x[:-1] + x[-1:], [1, 2, 7]),
    "joins": (lambda x: (torch.cat([x, x]), F.pad(x, (0, 0, 1, 2)), x.var(0)), [2, 7]),
    "a fixed row": (lambda x: x[2], [3, 7]),
    "a branch": (lambda x: x * 2 if x.shape[0] > 3 else x, [4, 7]),
    "a branch on one": (lambda x: attend(x)[0] * (2 if x.shape[0] == 1 else 3), [2, 7]),
    "pairs": (lambda x: x[:, 0].reshape(-1, 2).sum(1), [2, 4, 6]),
    "halves": (lambda x: x.chunk(2), [2, 3, 7]),
    "squeeze": (lambda x: x.squeeze(), [2, 7]),
    "a table": (lambda x: x + torch.eye(6, 4)[: x.shape[0]], [1, 6]),
    "decomposed": (lambda x: (x.logsumexp(0), F.mish(x.t()).reshape(-1)), [1, 7]),
}


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("case", DYNAMIC)
def test_is_right_at_every_size_that_it_accepts(case):
    formula, required = DYNAMIC[case]
    with ml.compile(Formula(formula), (torch.ones(4, 4),), dynamic=BATCH, target="cpu") as program:
        for size in range(8):
            x = torch.randn(size, 4)
            try:
                result = program(x)
            except ml.Error:
                assert size not in required
            else:
                torch.testing.assert_close(result, formula(x), equal_nan=True)


@pytest.mark.parametrize("size", [0, 1])
def test_a_small_example_is_still_dynamic(size):
    imported = import_torch(Formula(torch.exp), torch.ones(size, 4), BATCH)
    assert "!relax.tensor<[n, 4], f32>" in str(imported.module)


def test_one_symbol_on_two_inputs():
    inputs, dynamic = (torch.tensor([1]), torch.ones(3, 1)), {"ids": {0: "n"}, "spare": {-1: "n"}}
    text = str(import_torch(Tied(), inputs, dynamic).module)
    assert "<[n], i64>" in text and "<[3, n], f32>" in text


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ({"inputs": {0: "n"}}, 'did you mean "input"'),
        ({"input": {2: "n"}}, "no dimension 2"),
        ({"input": {0: "a b"}}, "cannot name a size"),
        ({"input": [0]}, "write it as"),
        ({"input": {0: "n", 1: "n"}}, "n is 3 in the example"),
        ({"input": {1: "n"}}, 'fixes dimension 1 of "input" at 4'),
    ],
)
def test_bad_dynamic(dynamic, message):
    with pytest.raises(ml.Error, match=message):
        import_torch(nn.Linear(4, 2), torch.ones(3, 4), dynamic)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize("transport", [lambda program: program, saved_and_loaded])
def test_an_exported_program_keeps_its_ranges(transport):
    model, rows = nn.Linear(4, 2), torch.export.Dim("rows", max=6)
    exported = torch.export.export(model, (torch.ones(3, 4),), dynamic_shapes=[{0: rows}])
    with ml.compile(transport(exported), target="cpu") as program:
        torch.testing.assert_close(program(torch.ones(1, 4)), model(torch.ones(1, 4)))
        with pytest.raises(ml.Error):
            program(torch.ones(7, 4))


@pytest.mark.parametrize("transport", [lambda program: program, saved_and_loaded])
def test_an_exported_program_keeps_its_guards(transport):
    model = Formula(lambda x: x * 2 if x.shape[0] % 2 else x)
    exported = torch.export.export(
        model, (torch.ones(3),), dynamic_shapes=[[torch.export.Dim.AUTO]]
    )
    with pytest.raises(ml.Error), ml.compile(transport(exported), target="cpu") as program:
        program(torch.ones(4))


class Memory(nn.Module):
    def __init__(self, finish=torch.exp, start=0.0):
        super().__init__()
        self.finish = finish
        self.register_buffer("slots", torch.full((4, 2), start))

    def forward(self, at, x):
        self.slots.index_copy_(0, at, x)
        return self.finish(self.slots.sum(0))


@pytest.mark.parametrize("finish", [torch.exp, F.mish], ids=["direct", "decomposed"])
def test_a_buffer_keeps_its_updates_and_the_model_is_unchanged(finish):
    model, reference = Memory(finish), Memory(finish)
    with ml.compile(model, (torch.tensor([0]), torch.ones(1, 2)), target="cpu") as program:
        for slot in (2, 0, 2):
            inputs = torch.tensor([slot]), torch.randn(1, 2)
            torch.testing.assert_close(program(*inputs), reference(*inputs))
    assert not model.slots.any()


class Assigned(nn.Module):
    def __init__(self, assign):
        super().__init__()
        self.assign = assign
        self.register_buffer("slots", torch.zeros(2, 5, 3))

    def forward(self, at, x):
        self.assign(self.slots, at, x)
        return self.slots * 2


def columns(slots, at, x):
    slots[:, at] = x


def twice_and_decomposed(slots, at, x):
    slots[:, at] = x
    slots[..., at // 2] = F.mish(x[0, 0, 0])


@pytest.mark.parametrize(
    ("assign", "index_shape", "value_shape"),
    [(columns, (2,), (2, 2, 3)), (columns, (2, 1), (3,)), (twice_and_decomposed, (2,), (2, 2, 3))],
    ids=["whole", "broadcast", "decomposed"],
)
def test_assigning_at_an_index_updates_a_buffer(assign, index_shape, value_shape):
    model = Assigned(assign)
    calls = [
        (torch.tensor(at).view(index_shape), torch.randn(value_shape)) for at in ([3, 0], [-1, 1])
    ]
    with ml.compile(model, calls[0], target="cpu") as program:
        for inputs in calls:
            torch.testing.assert_close(program(*inputs), model(*inputs))
        with pytest.raises(ml.Error, match="5"):
            program(torch.tensor([0, 5]).view(index_shape), calls[0][1])


class Streaming(nn.Module):
    """Writes to its buffers in each of the ways that models do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.linspace(1, 2, 4))
        self.register_buffer("window", torch.zeros(3, 4))
        self.register_buffer("votes", torch.zeros(5, 4))
        self.register_buffer("slots", torch.ones(5, 4))
        self.register_buffer("last", torch.zeros(4))
        self.register_buffer("earlier", torch.zeros(4))

    def forward(self, at, x):
        self.count += 1
        self.mean.mul_(0.5).add_(x[0], alpha=0.5)
        self.window.copy_(self.window.roll(1, 0))
        self.window[0] = x[1]
        self.votes.index_put_((at,), x, accumulate=True)
        self.slots.index_copy_(0, at[:1], x[:1])
        oldest = self.earlier.clone()
        self.earlier.copy_(self.last)
        self.last = x.sum(0)
        return oldest, self.mean / self.count, self.window.sum(0), self.votes + self.slots


@on_every_target
@pytest.mark.parametrize("shard", [None, {"votes": "S[0]", "window": "S[0]", "mean": "S[0]"}])
@pytest.mark.slow_on_mock
def test_buffers_carry_any_update_from_any_start(target, shard):
    model, mesh = Streaming(), ml.Mesh(tp=2) if shard else None
    calls = [(torch.tensor(at), torch.randn(2, 4)) for at in ([3, 3], [0, 4], [4, 1], [2, 3])]
    with ml.compile(model, calls[0], target=target, mesh=mesh, shard=shard) as program:
        for inputs in calls:
            torch.testing.assert_close(program(*inputs), model(*inputs))


def test_a_buffer_that_is_only_written_by_slices_may_start_with_values():
    model, at = Memory(start=1.0), torch.tensor([1])
    with ml.compile(model, (at, torch.ones(1, 2)), target="cpu") as program:
        for inputs in ((at, torch.randn(1, 2)), (at + 1, torch.randn(1, 2))):
            torch.testing.assert_close(program(*inputs), model(*inputs))


def test_a_written_buffer_that_shares_memory_is_refused():
    model = Memory()
    model.register_buffer("row", model.slots[1])
    with pytest.raises(ModelError, match='"slots", which shares memory with "row"'):
        import_torch(model, (torch.tensor([0]), torch.ones(1, 2)))


class Difference(Memory):
    def forward(self, at, x):
        before = self.slots.clone()
        return self.slots.index_copy_(0, at, x) - before


def test_a_clone_keeps_the_value_of_state_from_before_its_update():
    model, at = Difference(), torch.tensor([0])
    program = ml.compile(Difference(), (at, torch.ones(1, 2)), target="cpu")
    for x in torch.arange(4.0).view(2, 1, 2) + 1:
        torch.testing.assert_close(program(at, x), model(at, x))


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(4)

    def forward(self, x):
        self.total = self.total + x
        return self.total


def test_an_attribute_that_carries_state_is_refused_and_unchanged():
    model = Running()
    with pytest.raises(ModelError, match="total"):
        import_torch(model, torch.ones(4))
    assert torch.equal(model.total, torch.zeros(4))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Dropout(), r"call model.eval\(\)"),
        (nn.BatchNorm1d(4), r"call model.eval\(\)"),
        (Formula(lambda x: x[0].add_(1)), 'writes to its input "x"'),
        (Formula(lambda x: x[x > 0]), "depends on the values in a tensor"),
        (Formula(lambda x: x if x.sum() > 0 else -x), "depends on the values in a tensor"),
        (Formula(lambda x: x * x.max().item()), "depends on the values in a tensor"),
        (Formula(lambda x: x.view(torch.int32)), "aten.view.dtype: it is not supported"),
        (Formula(lambda x: x.to(torch.uint16)), "has the type torch.uint16"),
        (Formula(lambda x: x + torch.rand(4)), "aten.rand"),
        (Formula(lambda x: x[:, :2].as_strided((2,), (3,))), "gaps or overlaps in memory"),
        (Formula(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), "cond: it is not"),
        (Formula(lambda x: x @ x), "cannot export the model"),
    ],
)
def test_refusals_are_short_and_quiet(model, message, capfd):
    with pytest.raises(ModelError, match=message) as raised:
        import_torch(model, torch.ones(3, 4))
    assert len(str(raised.value).splitlines()) <= 5
    assert capfd.readouterr() == ("", "")


def test_a_failing_decomposition_names_the_models_line(monkeypatch):
    # PyTorch's own form of `take` reads an index of no dimensions as a number.
    monkeypatch.delitem(table._RULES, "aten.take")
    model = Formula(lambda x: x.take(x.argmax()))
    with pytest.raises(
        ModelError, match=r"cannot export the model: .*\n  at .*tests.*\.py:\d+: \w"
    ):
        import_torch(model, torch.ones(3, 4))


class Exotic(nn.Module):
    def forward(self, x):
        running = x.digamma()
        rows = torch.nonzero(torch.lgamma(running + 1) + torch.lgamma(x))
        return rows.erfinv(), x.digamma()


def test_one_error_lists_every_unknown_op_with_its_line():
    with pytest.raises(ModelError) as raised:
        import_torch(Exotic(), torch.ones(3))
    message, line = str(raised.value), Exotic.forward.__code__.co_firstlineno
    assert all(
        message.count(f"aten.{op}") == 1 for op in ("digamma", "lgamma", "nonzero", "erfinv")
    )
    assert [message.count(f"{__file__}:{line + n}:") for n in (1, 2, 3)] == [1, 2, 2]
    assert f"{__file__}:{line + 1}: running = x.digamma()" in message


def test_integers_are_rounded_where_pytorch_rounds_them():
    def formula(x):
        ranges = [(0, 10, 7), (-3.7, 100.2, 50), (5, -1000, 31), (0, 2**25 + 1, 4)]
        sizes = [{"size": (5, 23), "align_corners": True}, {"scale_factor": (1.7, 0.6)}]
        modes = "bilinear", "bicubic"
        resized = [F.interpolate(x, mode=mode, **size) for mode in modes for size in sizes]
        return resized, [torch.linspace(*each, dtype=torch.int64) for each in ranges]

    x = torch.randint(256, (1, 3, 9, 11), generator=torch.Generator().manual_seed(0)).byte()
    with ml.compile(Formula(formula), (x,), target="numpy") as program:
        torch.testing.assert_close(program(x), formula(x))
