"""Ordinary PyTorch programs on a mesh: the unsharded answer, with the least communication."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshloom as ml

TP2, TP3, TP4 = (ml.Mesh(tp=workers) for workers in (2, 3, 4))
ROWS, COLUMNS = {"x": "S[0]"}, {"x": "S[1]"}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Unary(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        self.layers = list(layers.values())
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(x, *self.layers)


class Binary(Unary):
    def forward(self, x, y):
        return self.function(x, y, *self.layers)


def run(model, *inputs, shard, mesh=TP4, **options):
    """Holds the program against the eager model, and gives its report."""
    if not isinstance(model, nn.Module):
        model = (Unary, Binary)[len(inputs) - 1](model)
    options.setdefault("target", "cpu")
    with ml.compile(model.eval(), inputs, mesh=mesh, shard=shard, **options) as program:
        got, wanted = program(*inputs), model(*inputs)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=2e-5, equal_nan=True)
    return program.report


def kinds(report):
    return [collective.kind for collective in report.collectives]


def traffic(report):
    return [(collective.kind, collective.bytes) for collective in report.collectives]


def most_bytes(report):
    return max(collective.bytes for collective in report.collectives)


def mlp(width=64, hidden=256):
    up, down = nn.Linear(width, hidden), nn.Linear(hidden, width)
    return Unary(lambda x, up, down: down(F.gelu(up(x))), up=up, down=down)


def test_an_mlp_adds_its_second_bias_once():
    report = run(mlp(), torch.randn(8, 64), shard={"up.weight": "S[0]"})
    assert traffic(report) == [("all_reduce", 8 * 64 * 4)]
    assert report.weight_bytes == [4 * (2 * 64 * 64 + 64 + 64)] * 4


HALVES = {
    "chunk": lambda h, n: h.chunk(2, -1),
    "split": lambda h, n: h.split(n, -1),
    "slices": lambda h, n: (h[..., :n], h[..., n:]),
    "unbind": lambda h, n: h.unflatten(-1, (2, n)).unbind(-2),
    "interleaved": lambda h, n: h.unflatten(-1, (n, 2)).unbind(-1),
    "strided": lambda h, n: (h[..., ::2], h[..., 1::2]),
}


@pytest.mark.parametrize("hidden", [96, 37])
@pytest.mark.parametrize("spelling", HALVES)
def test_gate_and_up_in_one_weight(spelling, hidden, without_padding):
    def gated(x, both, down):
        gate, up = HALVES[spelling](both(x), hidden)
        return down(F.silu(gate) * up)

    model = Unary(gated, both=nn.Linear(32, 2 * hidden), down=nn.Linear(hidden, 32, bias=False))
    report = run(model, torch.randn(2, 5, 32), shard={"both.weight": "S[0]"})
    assert traffic(report) == [("all_reduce", 2 * 5 * 32 * 4)]
    assert max(report.weight_bytes) == 4 * math.ceil(hidden / 4) * (3 * 32 + 2)


def grouped_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def attention_by_hand(q, k, v):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


def attention_by_bmm(q, k, v):
    a, b, c = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).flatten(0, 1) for x in (q, k, v))
    return a.bmm(b.mT).softmax(-1).bmm(c).view(q.shape)


def attention_by_einsum(q, k, v):
    scores = torch.einsum("bgrqd,bgkd->bgrqk", q.unflatten(1, (k.shape[1], -1)), k)
    return torch.einsum("bgrqk,bgkd->bgrqd", scores.softmax(-1), v).flatten(1, 2)


class Attention(nn.Module):
    def __init__(self, heads, groups, fused=False, attend=grouped_attention, width=48):
        super().__init__()
        self.widths, self.attend = (8 * heads, 8 * groups, 8 * groups), attend
        if fused:
            self.qkv = nn.Linear(width, sum(self.widths))
        else:
            self.q, self.k, self.v = (nn.Linear(width, each) for each in self.widths)
        self.o = nn.Linear(8 * heads, width)

    def forward(self, x):
        if hasattr(self, "qkv"):
            parts = self.qkv(x).split(self.widths, -1)
        else:
            parts = self.q(x), self.k(x), self.v(x)
        heads = (part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in parts)
        return self.o(self.attend(*heads).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("fused", [False, True], ids=["apart", "one weight"])
@pytest.mark.parametrize("attend", [grouped_attention, attention_by_hand])
@pytest.mark.parametrize(
    ("heads", "groups", "workers"), [(8, 4, 4), (8, 2, 4), (9, 3, 2), (4, 4, 3), (8, 1, 4)]
)
def test_attention(heads, groups, workers, attend, fused):
    model, shard = Attention(heads, groups, fused, attend), {"[qkv]*.weight": "S[0]"}
    report = run(model, torch.randn(2, 6, 48), shard=shard, mesh=ml.Mesh(tp=workers))
    assert traffic(report) == [("all_reduce", 2 * 6 * 48 * 4)]


@pytest.mark.parametrize("attend", [attention_by_einsum, attention_by_bmm])
@pytest.mark.parametrize(
    ("heads", "groups", "mesh"), [(6, 1, TP4), (8, 4, TP4), (9, 3, TP2)], ids=str
)
def test_attention_with_its_heads_reshaped(heads, groups, mesh, attend):
    model = Attention(heads, groups, attend=attend)
    report = run(model, torch.randn(2, 6, 48), shard={"[qkv].weight": "S[0]"}, mesh=mesh)
    assert kinds(report) == ["all_reduce"]


@pytest.mark.parametrize("mesh", [TP4, TP3], ids=str)
def test_queries_keys_and_values_unbound_from_one_product(mesh):
    def attend(x, qkv, o):
        q, k, v = qkv(x).view(2, 6, 3, 4, 8).permute(2, 0, 3, 1, 4).unbind()
        return o(grouped_attention(q, k, v).transpose(1, 2).reshape(2, 6, 32))

    model = Unary(attend, qkv=nn.Linear(32, 96), o=nn.Linear(32, 32))
    report = run(model, torch.randn(2, 6, 32), shard={"qkv.weight": "S[0]"}, mesh=mesh)
    assert kinds(report) == ["all_reduce"]


@pytest.mark.parametrize("bias", [False, True])
def test_the_sum_of_two_row_parallel_products(bias):
    layers = {name: nn.Linear(256, 32, bias) for name in "ab"}
    model = Binary(lambda x, y, a, b: a(x) + b(y), **layers)
    report = run(model, torch.randn(8, 256), torch.randn(8, 256), shard={"*.weight": "S[1]"})
    assert traffic(report) == [("all_reduce", 8 * 32 * 4)]


@pytest.mark.parametrize("bias", [False, True])
def test_a_row_parallel_product_with_a_sharded_result(bias):
    shard = {"weight": "S[1]", "output": "S[0]"}
    report = run(nn.Linear(256, 32, bias), torch.randn(8, 256), shard=shard)
    assert kinds(report) == ["reduce_scatter"]


@pytest.mark.parametrize("shape", [(64, 32), (7, 5)], ids=str)
def test_rows_in_and_columns_out(shape):
    report = run(torch.relu, torch.randn(shape), shard=ROWS | {"output": "S[1]"})
    assert kinds(report) == ["all_to_all"]


def test_adding_rows_to_columns():
    shard = {"x": "S[0]", "y": "S[1]", "output": "S[0]"}
    report = run(torch.add, torch.randn(64, 32), torch.randn(64, 32), shard=shard)
    assert kinds(report) == ["all_to_all"]


@pytest.mark.parametrize(
    "gram", [lambda x: x @ x.T, lambda x: torch.einsum("ik,jk", x, x)], ids=["matmul", "einsum"]
)
def test_a_matrix_times_its_transpose(gram):
    assert kinds(run(gram, torch.randn(64, 16), shard=ROWS | {"output": "S[0]"})) == ["all_gather"]
    assert kinds(run(gram, torch.randn(16, 256), shard=COLUMNS)) == ["all_reduce"]


def softmax_by_hand(x):
    grown = (x - x.max(-1, keepdim=True).values).exp()
    return grown / grown.sum(-1, keepdim=True)


def layer_norm_by_hand(x):
    return (x - x.mean(-1, True)) / (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt()


ROW_WISE = {
    "rms norm": (nn.RMSNorm, 1),
    "rms norm by hand": (lambda n: lambda x: x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt(), 1),
    "normalize": (lambda n: F.normalize, 1),
    "softmax": (lambda n: nn.Softmax(-1), 2),
    "log softmax": (lambda n: nn.LogSoftmax(-1), 2),
    "softmax by hand": (lambda n: softmax_by_hand, 2),
    "softmax by logsumexp": (lambda n: lambda x: (x - x.logsumexp(-1, True)).exp(), 2),
    "layer norm": (nn.LayerNorm, 2),
    "layer norm by hand": (lambda n: layer_norm_by_hand, 2),
}


@pytest.mark.parametrize("width", [512, 67])
@pytest.mark.parametrize("name", ROW_WISE)
def test_a_norm_over_the_sharded_axis_sends_a_few_numbers_a_row(name, width):
    make, count = ROW_WISE[name]
    model = make(width)
    model = Unary(lambda x, norm: norm(x), norm=model) if isinstance(model, nn.Module) else model
    report = run(model, torch.randn(6, width) * 3 + 5, shard=COLUMNS | {"output": "S[1]"})
    assert 1 <= len(report.collectives) <= count and most_bytes(report) <= 6 * 2 * 4


@pytest.mark.parametrize("length", [64, 10, 3])
@pytest.mark.parametrize("reduce", [torch.sum, torch.prod, torch.amin, torch.amax, torch.mean])
def test_a_reduction_over_the_sharded_axis(reduce, length):
    x = -1 - torch.rand(length, 5) / 8
    assert traffic(run(lambda x: reduce(x, 0), x, shard=ROWS)) == [("all_reduce", 5 * 4)]


@pytest.mark.parametrize("length", [256, 3])
@pytest.mark.parametrize("spread", [torch.var, torch.std, torch.var_mean])
def test_variance(spread, length):
    report = run(lambda x: spread(x, 1), torch.randn(5, length) + 100, shard=COLUMNS)
    assert len(report.collectives) <= 2 and most_bytes(report) <= 5 * 2 * 4


@pytest.mark.parametrize("length", [101, 3])
@pytest.mark.parametrize("extreme", [torch.argmax, torch.argmin, torch.max, torch.min])
def test_the_first_of_equal_extremes(extreme, length):
    x = torch.randint(3, (8, length)).float()
    x[0], x[1, -2:], x[2] = 1, math.nan, -math.inf
    report = run(lambda x: extreme(x, 1), x, shard=COLUMNS)
    assert len(report.collectives) <= 2 and most_bytes(report) <= 8 * 2 * 8


@pytest.mark.parametrize("vocabulary", [1000, 10, 3])
def test_an_embedding_with_the_vocabulary_sharded(vocabulary):
    ids = torch.randint(vocabulary, (2, 7))
    report = run(nn.Embedding(vocabulary, 16), ids, shard={"weight": "S[0]"})
    assert traffic(report) == [("all_reduce", 2 * 7 * 16 * 4)]


TOP_FIVE = {
    "topk": lambda logits: logits.topk(5),
    "smallest": lambda logits: logits.topk(5, largest=False).values.softmax(1),
    "sorted": lambda logits: [each[:, :5] for each in logits.sort(descending=True)],
    "fifth": lambda logits: logits.kthvalue(5),
}


@pytest.mark.parametrize("vocabulary", [1000, 8191])
@pytest.mark.parametrize("spelling", TOP_FIVE)
def test_the_top_five_of_sharded_logits(spelling, vocabulary):
    model = Unary(lambda x, head: TOP_FIVE[spelling](head(x)), head=nn.Linear(16, vocabulary))
    report = run(model, torch.randn(3, 16), shard={"head.weight": "S[0]"})
    assert traffic(report) == [("all_gather", 3 * 5 * 2 * 4)]


LOSSES = {
    "mean": F.cross_entropy,
    "smoothed": lambda x, y: F.cross_entropy(x, y, ignore_index=7, label_smoothing=0.1),
    "each": lambda x, y: F.nll_loss(x.log_softmax(1), y, reduction="none"),
    "gathered": lambda x, y: (x.logsumexp(1) - x.gather(1, y[:, None])[:, 0]).mean(),
    "one hot": lambda x, y: -(F.one_hot(y, 1001) * x.log_softmax(1)).sum(1).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_cross_entropy_with_the_vocabulary_sharded(name):
    model = Binary(lambda x, y, head: LOSSES[name](head(x), y), head=nn.Linear(16, 1001))
    targets = torch.tensor([0, 1000, 7, 251, 250, 600])
    report = run(model, torch.randn(6, 16), targets, shard={"head.weight": "S[0]"})
    assert set(kinds(report)) == {"all_reduce"}
    assert len(report.collectives) <= 3 and most_bytes(report) <= 6 * 2 * 4


@pytest.mark.parametrize("rows", [16, 3])
def test_a_loss_over_a_sharded_batch(rows):
    x, shard = torch.randn(rows, 9), {"[xy]": "S[0]"}
    targets = torch.randint(9, (rows,)).index_fill(0, torch.tensor(1), -100)
    assert traffic(run(F.cross_entropy, x, targets, shard=shard)) == [("all_reduce", 8)]
    assert traffic(run(F.mse_loss, x, x.flip(0), shard=shard)) == [("all_reduce", 4)]


@pytest.mark.parametrize("rows", [16, 7])
@pytest.mark.parametrize(
    "function",
    [torch.tril, lambda x: x.triu(2), lambda x: x + torch.arange(len(x))[:, None]],
    ids=["tril", "triu", "arange"],
)
def test_indices_are_global(function, rows):
    assert kinds(run(function, torch.randn(rows, 9), shard=ROWS | {"output": "S[0]"})) == []


def test_a_number_is_added_to_a_partial_sum_once():
    model, x = Unary(lambda x: x.sum() + 10), torch.arange(10.0)
    with ml.compile(model, (x,), mesh=TP4, shard=ROWS) as program:
        assert program(x) == 55


@pytest.mark.parametrize("length", [10, 3])
def test_a_mean_divides_by_the_global_count(length):
    assert kinds(run(torch.mean, torch.arange(float(length)), shard=ROWS)) == ["all_reduce"]


def test_a_sharded_axis_of_symbolic_length():
    model = Unary(lambda x: (x.mean(0), x.softmax(0), x.argmax(0), x.tril(), x.topk(1, 0)))
    options = {"mesh": TP4, "shard": ROWS, "dynamic": {"x": {0: "n"}}}
    with ml.compile(model, (torch.randn(8, 5),), **options) as program:
        for x in (torch.randn(length, 5) for length in (1, 3, 4, 17)):
            torch.testing.assert_close(program(x), model(x))


def test_data_and_tensor_parallel():
    shard = {"x": "S[0], R", "output": "S[0], R", "up.weight": "R, S[0]"}
    report = run(mlp(), torch.randn(8, 64), shard=shard, mesh=ml.Mesh(dp=2, tp=2))
    assert [(each.kind, each.axis) for each in report.collectives] == [("all_reduce", "tp")]


def test_a_replicated_weight_an_unused_one_and_nested_tuples():
    def nested(x, up, down, unused):
        first, (second, third) = x
        hidden = up(first + second).relu()
        return (down(hidden), (third * 2, hidden)), first

    model = Unary(nested, up=nn.Linear(8, 32), down=nn.Linear(32, 8), unused=nn.Linear(8, 8))
    x = torch.randn(4, 8), (torch.randn(4, 8), torch.randn(3))
    shard = {"up.weight": "S[0]", "down.weight": "R", "unused.weight": "S[0]"}
    placements = run(model, x, shard=shard).placements
    assert (placements["up.weight"], placements["down.weight"]) == ("S[0]", "R")


ACROSS_WORKERS = {
    "cumsum": lambda x: x.cumsum(2),
    "sort": lambda x: x.sort(2),
    "flip": lambda x: x.flip(2),
    "roll": lambda x: x.roll(3, 2),
    "reflect": lambda x: F.pad(x, (2, 1), "reflect"),
    "difference": lambda x: x[..., 1:] - x[..., :-1],
    "convolution": nn.Conv1d(3, 4, 3, padding=1),
    "strided convolution": nn.Conv1d(3, 3, 2, stride=2, dilation=2, groups=3),
    "transposed convolution": nn.ConvTranspose1d(3, 2, 3, stride=2),
}


@pytest.mark.parametrize("output", ["R", "S[2]"])
@pytest.mark.parametrize("name", ACROSS_WORKERS)
def test_ops_that_read_along_the_sharded_axis(name, output):
    model = ACROSS_WORKERS[name]
    model = Unary(lambda x, layer: layer(x), layer=model) if isinstance(model, nn.Module) else model
    for length in (16, 3):
        run(model, torch.randn(2, 3, length), shard={"x": "S[2]", "output": output})


def test_sorting_moves_its_operand_once():
    x = torch.randn(256)
    assert traffic(run(torch.sort, x, shard=ROWS)) == [("all_gather", 64 * 4)]


@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_with_the_channels_between_them_sharded(groups):
    first, second = nn.Conv2d(4, 16, 3, padding=1, groups=groups), nn.Conv2d(16, 4, 3, stride=2)
    model, shard = nn.Sequential(first, nn.ReLU(), second), {"0.weight": "S[0]"}
    assert kinds(run(model, torch.randn(2, 4, 7, 7), shard=shard, mesh=TP2)) == ["all_reduce"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.between = nn.LayerNorm(256), nn.RMSNorm(256)
        self.attention, self.mlp = Attention(32, 4, width=256), mlp(256, 512)

    def forward(self, x):
        x = x + self.attention(self.before(x))
        return x + self.mlp(self.between(x))


TENSOR_PARALLEL = {"*.[qkv].weight": "S[0]", "*.up.weight": "S[0]"}


@pytest.mark.parametrize("tokens", [48, 7])
def test_sequence_parallelism_follows_from_the_residual_stream(tokens):
    """Gathering a key weight costs less than gathering 48 tokens, but the queries need them too."""
    model, x = nn.Sequential(Block(), Block()), torch.randn(2, tokens, 256)
    assert kinds(run(model, x, shard=TENSOR_PARALLEL)) == ["all_reduce"] * 4
    report = run(model, x, shard=TENSOR_PARALLEL | {"input": "S[1]", "output": "S[1]"})
    assert kinds(report) == ["all_gather", "reduce_scatter"] * 4
