"""Attention fused with the updates of its cache, over several calls, against PyTorch."""

import copy

import pytest
import torch
from targets import on_every_target, on_triton
from torch import nn

import meshloom as ml


class Cached(nn.Module):
    """With a norm on the heads, the new key holds a reduction of its own."""

    def __init__(self, batch, heads, groups, capacity, normed=False, shift=0):
        super().__init__()
        self.sizes, self.shift = (heads, groups, groups), shift
        self.norm = nn.RMSNorm(16, 1e-5) if normed else nn.Tanh()
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(batch, groups, capacity, 16))

    def forward(self, x, positions):
        q, k, v = x.split(self.sizes, 1)
        self.keys.index_copy_(2, positions, self.norm(k))
        self.values.index_copy_(2, positions + self.shift, v)
        mask = torch.arange(self.keys.shape[2]) <= positions[:, None]
        attend = nn.functional.scaled_dot_product_attention
        return attend(self.norm(q), self.keys, self.values, mask, enable_gqa=True)


def compare(model, steps, target, **options):
    """Gives the launches for the first step's sizes."""
    generator, peer = torch.Generator().manual_seed(0), copy.deepcopy(model)
    shape = model.keys.shape[0], sum(model.sizes)
    calls = [(torch.randn(*shape, len(s), 16, generator=generator), torch.tensor(s)) for s in steps]
    with ml.compile(model.eval(), calls[0], target=target, **options) as program, torch.no_grad():
        for call in calls:
            torch.testing.assert_close(program(*call), peer(*call), atol=2e-5, rtol=0)
    return program.report.launches


@on_every_target
@pytest.mark.parametrize(
    "model",
    [Cached(1, 4, 2, 130), Cached(1, 3, 1, 130, normed=True)],
    ids=["grouped", "one normed key head"],
)
def test_one_token_and_many(target, model):
    steps = [[0], [3, 1, 2], [4], [129], [4], list(range(40, 110)), [64], [128]]
    launches = compare(model, steps, target, dynamic={"x": {2: "n"}, "positions": {0: "n"}})
    assert launches == {"numpy": 1, "cpu": 3}.get(target, 2) + 1


@on_triton
def test_a_value_may_go_elsewhere_than_its_key(target):
    compare(Cached(1, 2, 2, 40, shift=1), [[0], [1], [5], [2]], target)


@on_every_target
def test_the_heads_of_a_large_batch_share_their_keys(target):
    compare(Cached(11, 12, 2, 20), [[0], [7], [1]], target)


@on_triton
def test_a_few_tokens_split_their_keys(target):
    assert compare(Cached(1, 4, 2, 600), [[0, 1], [599, 300], [2, 301]], target) == 1 + 3


@on_every_target
@pytest.mark.parametrize("workers", [2, 4])
def test_sharded_by_batch(target, workers):
    options = {"mesh": ml.Mesh(dp=workers), "shard": {"x": "S[0]"}}
    compare(Cached(3, 4, 2, 70), [[0], [69], [1]], target, **options)


class Paged(nn.Module):
    """Six pages of four tokens."""

    def __init__(self):
        super().__init__()
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(6, 2, 4, 16))

    def forward(self, x, positions, table):
        q, k, v = x.split((4, 2, 2), 1)
        pages, held = table.gather(1, positions // 4), []
        for cache, new in ((self.keys, k.tanh()), (self.values, v)):
            cache[pages, :, positions % 4] = new.transpose(1, 2)
            rows = cache.index_select(0, table.flatten()).unflatten(0, table.shape)
            held.append(rows.transpose(1, 2).flatten(2, 3))
        mask = torch.arange(12) <= positions[:, None, :, None]
        return nn.functional.scaled_dot_product_attention(q, *held, mask, enable_gqa=True)


@on_every_target
def test_a_paged_cache_is_written_where_one_token_attends(target):
    first, second = [5, 0, 2], [5, 3, 1]
    steps = [
        ([[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]], [first, [4, 3, 1]]),
        ([[5]], [first]),
        # Its place in its page is also one of the shared page, and of a page that it does not have.
        ([[5]], [second]),
        ([[6], [10]], [first, second]),
        ([[11]], [second]),
        ([[0]], [[4, 4, 4]]),
    ]
    generator, peer = torch.Generator().manual_seed(0), Paged()
    calls = [
        (torch.randn(len(at), 8, len(at[0]), 16, generator=generator), *map(torch.tensor, (at, t)))
        for at, t in steps
    ]
    dynamic = {"x": {0: "batch", 2: "n"}, "positions": {0: "batch", 1: "n"}, "table": {0: "batch"}}
    with ml.compile(Paged().eval(), calls[0], dynamic=dynamic, target=target) as program:
        for call in calls:
            torch.testing.assert_close(program(*call), peer(*call), atol=2e-5, rtol=0)
        attending = [k for k in program.report.kernels if "attention" in k.name]
    assert attending and all("update" in kernel.name for kernel in attending)


class Slots(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("cache", torch.zeros(4, 3, 6, 2))

    def forward(self, x, rows, positions):
        self.write(self.cache, x, rows, positions)
        return self.cache * 2


def runs(cache, x, rows, positions):
    cache[rows[:, None], :, positions] = x


def single_slices(cache, x, rows, positions):
    cache[rows, :, positions[:, 0]] = x[:, 1]


def adjacent_and_broadcast(cache, x, rows, positions):
    cache[rows[:, None], positions[0] % 3] = x[0, 0, 0]


@on_every_target
@pytest.mark.parametrize("write", [runs, single_slices, adjacent_and_broadcast])
@pytest.mark.filterwarnings("ignore:.*workers share")
def test_each_row_is_written_at_its_own_positions(target, write):
    x, peer = torch.arange(1.0, 25).reshape(2, 2, 3, 2), Slots(write)
    places = ([3, 0], [[4, 5], [0, 1]]), ([-3, 3], [[2, 0], [-1, 3]])
    calls = [(x, *map(torch.tensor, each)) for each in places]
    options = {"mesh": ml.Mesh(tp=2), "shard": {"cache": "S[3]"}, "target": target}
    assert "relax.update" in str(ml.trace(Slots(write), calls[0]))
    with ml.compile(Slots(write), calls[0], **options) as program:
        for call in calls:
            assert torch.equal(program(*call), peer(*call))
        with pytest.raises(ml.Error, match=r"index 4, outside \[0, 4\)"):
            program(x, torch.tensor([4, 0]), calls[0][2])
