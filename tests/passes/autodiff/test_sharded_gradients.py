"""The collectives and the memory of backward passes."""

import pytest
import torch
from gradients import check_gradients, leaf
from graphs import kinds
from torch import nn
from torch.nn import functional as F

import meshloom as ml
from meshloom.passes.autodiff import cross_entropy

BY_COLUMNS, BY_ROWS = ("query", "key", "value", "gate", "up"), ("out", "down")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        widths = {"query": 32, "key": 16, "value": 16, "gate": 24, "up": 24}
        for name, width in widths.items():
            self.add_module(name, nn.Linear(16, width, bias=False))
        self.out, self.down = nn.Linear(32, 16, bias=False), nn.Linear(24, 16, bias=False)
        self.first, self.second = nn.RMSNorm(16), nn.LayerNorm(16)

    def forward(self, x):
        normed, projections = self.first(x), (self.query, self.key, self.value)
        q, k, v = (each(normed).unflatten(-1, (-1, 8)).transpose(1, 2) for each in projections)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.second(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.table, self.body = nn.Embedding(50, 16), body
        self.double()

    def forward(self, ids):
        logits = F.linear(self.body(self.table(ids)), self.table.weight)
        capped = torch.tanh(logits[:, :-1] / 9) * 9
        return F.cross_entropy(capped.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0)


def test_a_sharded_batch_only_all_reduces_the_gradients():
    model, ids = Model(Layer()), torch.randint(50, (5, 7))
    report = check_gradients(model, ids, mesh=ml.Mesh(dp=3), shard={"ids": "S[0]"})
    assert set(kinds(report)) == {"all_reduce"}
    parameters = sum(each.nbytes for each in model.parameters())
    assert parameters <= sum(each.bytes for each in report.collectives) <= parameters + 64


def test_a_sharded_batch_of_images_sends_no_activations():
    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4, track_running_stats=False), nn.ReLU()
    model = nn.Sequential(*layers, nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 4, 1, groups=2)).double()
    images = torch.randn(3, 2, 12, 12, dtype=torch.float64)
    shard = {"input": "S[0]", "cotangent.0": "S[0]"}
    report = check_gradients(model, images, mesh=ml.Mesh(dp=2), shard=shard)
    assert set(kinds(report)) == {"all_reduce"}
    assert sum(each.bytes for each in report.collectives) < images[0].nbytes


def test_tensor_parallelism_all_reduces_twice_in_each_direction():
    """The last one of the forward pass is not needed for the gradients."""
    shard = {f"{name}.weight": "S[0]" for name in BY_COLUMNS}
    shard |= {f"{name}.weight": "S[1]" for name in BY_ROWS}
    placed = ["R", *(shard.get(name, "R") for name, _ in Layer().named_parameters())]
    shard |= {f"output.{n}": placement for n, placement in enumerate(placed)}
    x = leaf(2, 5, 16)
    report = check_gradients(Layer().double(), x, mesh=ml.Mesh(tp=2), shard=shard)
    assert [(each.kind, each.bytes) for each in report.collectives] == [
        ("all_reduce", x.nbytes)
    ] * 3


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_LARGE", 1)
    monkeypatch.setattr(cross_entropy, "_LEAST_TOKENS", 1)
    monkeypatch.setattr(cross_entropy, "_MOST_CHUNKS", 2)


@pytest.mark.parametrize("dynamic", [None, {"ids": {1: "tokens"}}], ids=["fixed", "dynamic"])
def test_chunks_of_logits(small_chunks, dynamic):
    options = {"mesh": ml.Mesh(dp=2, tp=2), "shard": {"ids": "S[0], R", "table.weight": "R, S[0]"}}
    check_gradients(Model(nn.Tanh()), torch.randint(50, (3, 12)), dynamic=dynamic, **options)


@pytest.mark.parametrize("dynamic", [None, {"x.0": {0: "rows"}, "x.2": {0: "rows"}}])
def test_chunks_of_a_sharded_batch_of_rows_send_no_rows(small_chunks, dynamic):
    def loss(hidden, weight, labels, shares):
        return F.cross_entropy(F.linear(hidden, weight), labels, shares, label_smoothing=0.1)

    inputs = leaf(13, 4), leaf(6, 4), torch.randint(6, (13,)), torch.rand(6).double()
    options = {"mesh": ml.Mesh(dp=3), "shard": dict.fromkeys(("x.0", "x.2", "output.0"), "S[0]")}
    report = check_gradients(loss, *inputs, dynamic=dynamic, target="numpy", **options)
    assert set(kinds(report)) == {"all_reduce"}


@pytest.mark.parametrize(("tokens", "smoothing"), [((2, 1024), 0.0), ((2048,), 0.1)])
def test_the_logits_are_never_held_at_once(tokens, smoothing):
    def loss(hidden, weight, labels):
        logits = F.linear(hidden, weight).flatten(0, -2)
        return F.cross_entropy(logits, labels.flatten(), label_smoothing=smoothing)

    classes = 8192
    floats = (leaf(*shape, dtype=torch.float32) for shape in ((*tokens, 16), (classes, 16)))
    report = check_gradients(loss, *floats, torch.randint(classes, tokens), tolerance=1e-4)
    assert report.arena_bytes[0] < 2048 * classes * 4 / 2


class Head(torch.nn.Linear):
    def forward(self, hidden, labels):
        return F.cross_entropy(super().forward(hidden).flatten(0, 1), labels.flatten())


def test_a_training_step_holds_one_chunk_of_logits():
    model, batch = Head(16, 32768), (torch.randn(2, 1024, 16), torch.randint(32768, (2, 1024)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ml.compile_training(model, batch, optimizer=optimizer) as trainer:
        assert trainer.report.arena_bytes[0] < 2048 * 32768 * 4 / 2
