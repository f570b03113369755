"""Packed weights give the same results, are resident once, and survive saving and reloading."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import meshloom as ml
from meshloom.runtime.weights import packing, stored
from meshloom.runtime.weights.checkpoint import ArrayWeights

PANEL = 16


def compiled(model, *inputs, **options):
    with ml.PassContext(config={"pack-weights.panel": PANEL}):
        return ml.compile(model.eval(), inputs, target="cpu", **options)


def shapes(program):
    executable = program.session.executable
    return [executable.tensors[weight.tensor].shape for weight in executable.weights]


class Block(nn.Module):
    """A tied table, merged siblings, and a weight with its columns last."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(70, 24)
        self.gate, self.up = nn.Linear(24, 50), nn.Linear(24, 50)
        self.down = nn.Parameter(torch.randn(50, 24))

    def forward(self, ids):
        x = self.table(ids)
        return (x + (self.gate(x).relu() * self.up(x)) @ self.down) @ self.table.weight.T


IDS = torch.tensor([0, 15, 16, 69, 33])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.detach(), rtol=1e-4, atol=1e-3)


def test_only_the_packed_copy_is_resident():
    with compiled(model := Block(), IDS) as program:
        assert_close(program(IDS), model(IDS))
        assert sorted(shapes(program)) == [(2, 50, 16), (5, 24, 16), (7, 24, 16), (100,)]
        assert program.report.weight_bytes == [4 * (16 * (2 * 50 + 12 * 24) + 100)]


@pytest.mark.parametrize("sharded", [False, True])
def test_uneven_shards_are_saved_and_reloaded(tmp_path, sharded):
    shard = {"table.weight": "S[0]", "gate.weight": "S[0]"}
    with compiled(model := Block(), IDS, mesh=ml.Mesh(tp=3), shard=shard) as program:
        assert sum(shape[-1] == PANEL for shape in shapes(program)) == 3
        assert_close(program(IDS), model(IDS))
        program.save(tmp_path / "saved", sharded=sharded)
        with ml.load(tmp_path / "saved") as again:
            assert torch.equal(again(IDS), program(IDS))
        other = Block()
        arrays = {name: each.numpy() for name, each in other.state_dict().items()}
        program.session.reload_weights(ArrayWeights(arrays), arrays)
        assert_close(program(IDS), other(IDS))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 20, 24))

    def forward(self, x):
        return (self.weight[x[:, :3].argmax(-1)] @ x[..., None])[..., 0]


@pytest.mark.parametrize(
    ("model", "given", "packed"),
    [
        (nn.Conv2d(5, 20, 3, padding=1, bias=False), (2, 5, 6, 6), (2, 3, 3, 5, 16)),
        (nn.Conv1d(24, 36, 3, groups=3, bias=False), (2, 24, 9), (3, 3, 8, 16)),
        (nn.ConvTranspose1d(12, 20, 3, 2, groups=2, bias=False), (2, 12, 5), (12, 10, 3)),
        (nn.ConvTranspose1d(40, 20, 3, 2, groups=2, bias=False), (2, 40, 5), (1, 3, 40, 16)),
        (nn.Linear(64, 7, bias=False), (2, 64), (7, 64)),
        (Experts(), (4, 24), (3, 2, 24, 16)),
    ],
    ids=["convolution", "grouped", "tiny", "transposed", "few columns", "experts"],
)
def test_the_indices_decide_the_layout(model, given, packed):
    with compiled(model, x := torch.randn(given)) as program:
        assert_close(program(x), model(x))
        assert shapes(program) == [packed]


@pytest.mark.parametrize("shape", [(3, 37, 5), (2, 16, 3), (2, 5, 9), (2, 0, 3)])
def test_blocks_may_end_inside_a_panel(shape, monkeypatch):
    monkeypatch.setattr(stored, "BLOCK_BYTES", 200)
    plain = np.arange(1, 1 + np.prod(shape)).reshape(shape)
    made = packing.panels([stored.InMemory(plain)], 1, 8)
    expected = np.zeros(made.shape, plain.dtype)
    for n in range(shape[1]):
        expected[:, n // 8, :, n % 8] = plain[:, n]
    assert np.array_equal(made.read_into(np.full(made.shape, -1)), expected)
    assert np.array_equal(packing.from_panels(expected, 1, shape), plain)


def test_loading_makes_no_second_copy(tmp_path):
    with compiled(nn.Linear(2048, 4000, bias=False), torch.randn(1, 2048)) as program:
        program.save(tmp_path / "saved")
    tracemalloc.start()
    with ml.load(tmp_path / "saved"):
        _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * 2048 * 4000 + 2.5 * stored.BLOCK_BYTES


def test_padding_gives_way_to_the_memory_limit():
    model, x = torch.nn.Linear(64, 41, bias=False), torch.randn(3, 64)
    exact, padded = 41 * 64 * 4, 48 * 64 * 4
    for limit, held in ((padded - 1, exact), (padded, padded)):
        with ml.compile(model, (x,), target="cpu", memory_limit=limit) as program, torch.no_grad():
            assert program.report.weight_bytes == [held]
            torch.testing.assert_close(program(x), model(x))
