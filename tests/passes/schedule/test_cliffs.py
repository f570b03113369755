"""What can be counted in the scheduled program stays near what the source needs."""

import math
import os
import random
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from near_variants import Traffic
from scheduled_work import scheduled_operations
from targets import TRITON
from torch.utils.flop_counter import FlopCounterMode

import meshloom as ml
from meshloom.core.cpus import CPUS
from meshloom.core.executable import Launch
from meshloom.core.sizes import evaluate, leaves
from meshloom.core.targets import Target
from meshloom.dialects.tile import TileType
from meshloom.driver.building import build_executable
from meshloom.driver.pass_manager.pipeline import pipeline
from meshloom.driver.pass_manager.runner import run_passes
from meshloom.passes.schedule import gpu_tiles, row_launches

on_both = pytest.mark.parametrize("target", ["cpu", "cuda"])
SMS = Target.named("cuda").gpu.processors


class Function(torch.nn.Module):
    def __init__(self, function, *weights):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(torch.empty(shape) for shape in weights)

    def forward(self, x):
        return self.function(*x, *self.weights)


def traced(function, *inputs, weights=()):
    inputs = [each if torch.is_tensor(each) else torch.empty(each) for each in inputs]
    return ml.trace(Function(function, *weights).eval(), (inputs,))


def indices(*shape):
    return torch.empty(shape, dtype=torch.int64)


class Counts:
    """Of a program that is compiled and never run."""

    def __init__(self, module, target):
        executable = build_executable(module, Target.named(target))
        launches = [step.kernel for step in executable.steps if isinstance(step, Launch)]
        self.programs, self.flops, self.bytes = (
            [evaluate(getattr(each, name), {}) for each in launches]
            for name in ("programs", "flops", "bytes")
        )
        self.launches, self.arena = len(launches), evaluate(executable.arena_bytes, {})


def scores(q, k):
    return q @ k.mT / 8


ATTENTIONS = {
    "log-sum-exp": (lambda q, k, v: ((s := scores(q, k)).softmax(-1) @ v, s.logsumexp(-1)), 64),
    "greatest score": (lambda q, k, v: ((s := scores(q, k)).amax(-1), s.softmax(-1) @ v), 64),
    "sink": (lambda q, k, v: F.pad(scores(q, k), (0, 1)).softmax(-1)[..., :-1] @ v, 64),
    "wide heads": (F.scaled_dot_product_attention, 320),
}


@on_both
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_multiplies_once_and_holds_no_scores(name, target):
    function, width = ATTENTIONS[name]
    counts = Counts(traced(function, *[(8, 2048, width)] * 3), target)
    assert (counts.arena, counts.flops) == (0, [4 * 8 * 2048**2 * width])
    assert sum(counts.bytes) <= 1.1 * 4 * (8 * 2048 * width * 4)
    assert counts.programs[0] >= SMS


def causal(s):
    return s.masked_fill(torch.arange(s.shape[-1]) > torch.arange(s.shape[-2])[:, None], -math.inf)


BOTH_SIDES = {
    "a softmax over the queries": lambda s, v: causal(s).softmax(-2) @ v,
    "each key's total weight": lambda s, v: ((p := causal(s).softmax(-1)) @ v, p.sum(-2)),
    "a dual softmax": lambda s, v: 100 * (s.softmax(-2) * s.softmax(-1)) @ v,
}


@pytest.mark.parametrize("name", BOTH_SIDES)
def test_reductions_along_both_sides_hold_no_scores(name):
    model = Function(lambda q, k, v: BOTH_SIDES[name](scores(q, k), v)).eval()
    inputs = [torch.randn(2, 1100, 8), *torch.randn(2, 2, 1030, 8)]
    with ml.compile(model, (inputs,)) as program:
        torch.testing.assert_close(program(inputs), model(inputs), atol=1e-4, rtol=1e-4)
        assert program.report.arena_bytes[0] < 1100 * 1030 // 10


def test_gradients_of_written_out_attention_do_not_repeat_its_matmuls():
    def gradients(q, k, v, g):
        p, dp = scores(q, k).softmax(-1), g @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True))
        return ds @ k, ds.mT @ q, p.mT @ g

    assert sum(Counts(traced(gradients, *[(2, 1024, 64)] * 4), "cpu").flops) == 5 * 4 * 64 << 20


@on_both
def test_a_loss_holds_no_logits(target):
    def loss(x, labels, weight):
        return F.cross_entropy(x @ weight.T, labels)

    counts = Counts(traced(loss, (2048, 256), indices(2048), weights=[(32000, 256)]), target)
    assert counts.arena < 2048 * 32000 // 16 and sum(counts.flops) < 1.1 * 2 * 2048 * 256 * 32000


LARGE = {
    "cumsum": (lambda x: x.cumsum(1), (4096, 4096)),
    "cumsum of columns": (lambda x: x.cumsum(0), (4096, 4096)),
    "index_add": (lambda x, at, v: x.index_add(0, at, v), (32000, 512), indices(8192), (8192, 512)),
    "cumsum of one row": (lambda x: x.cumsum(0), (1 << 24,)),
    "cumprod": (lambda x: x.cumprod(0), (1 << 24,)),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), (2, 1 << 23)),
    "histogram": (lambda x: torch.histc(x, 100, -3, 3), (1 << 22,)),
    "softmax of columns": (lambda x: x.softmax(0), (4096, 512)),
    "a deep matmul": (lambda x, y: x.T @ y, (1 << 20, 16), (1 << 20, 16)),
    "the loss of a short text": (
        lambda x, w, y: F.cross_entropy(x @ w.T, y),
        *[(256, 64), (50_000, 64), indices(256)],
    ),
    "searchsorted": (torch.searchsorted, (1 << 19,), (1 << 19,)),
}


@pytest.mark.parametrize("name", LARGE)
def test_the_heaviest_launch_fills_a_gpu(name):
    counts = Counts(traced(*LARGE[name]), "cuda")
    heavy = [
        n for n, b in zip(counts.programs, counts.bytes, strict=True) if 4 * b >= max(counts.bytes)
    ]
    assert min(heavy) >= SMS


@on_both
def test_the_stages_of_a_sort_share_their_workspace(target):
    assert Counts(traced(torch.argsort, (1 << 13,)), target).arena < 48 << 13


def test_a_scatter_on_a_gpu_shares_the_workspace_of_its_sort():
    module = traced(lambda x, at, v: x.index_add(0, at, v), (5000,), indices(1 << 15), (1 << 15,))
    assert Counts(module, "cuda").arena < 64 << 15


@pytest.mark.parametrize("shape", [(1 << 22,), (1 << 17, 64)])
def test_the_chunks_of_a_long_reduction_are_combined_once_on_a_cpu(shape):
    module = traced(lambda x: x - x.mean(0), shape)
    assert scheduled_operations(module, "cpu") < 4 * math.prod(shape)


@pytest.mark.parametrize("function", [torch.softmax, torch.sum])
def test_threads_share_the_columns_of_a_reduction(function):
    (programs,) = Counts(traced(lambda x: function(x, 0), (2048, 2048)), "cpu").programs
    assert programs >= 4


@pytest.mark.parametrize(("rows", "launches"), [(1, 3), (64, 1)])
def test_only_a_scan_of_few_rows_is_cut_into_chunks_on_a_cpu(rows, launches):
    assert Counts(traced(lambda x: x.cumsum(1), (rows, 4096)), "cpu").launches == launches


@pytest.mark.parametrize("arch", CPUS)
@pytest.mark.parametrize("side", [56, 100, 224])
def test_a_convolution_stores_whole_vectors_of_pixels(arch, side):
    convolve = partial(F.conv2d, stride=2, padding=3)
    module = traced(convolve, (4, 3, side, 64), weights=[(64, 3, 7, 7)])
    *_, last = (
        s
        for s in build_executable(module, Target.named("cpu", arch)).steps
        if isinstance(s, Launch)
    )
    assert "store <" in last.kernel.source and "store float" not in last.kernel.source


def test_upsampling_gathers_each_row_of_its_input_once():
    module = traced(lambda x: F.interpolate(x, scale_factor=4, mode="bilinear"), (1, 8, 64, 64))
    takes = (op for op in module.walk() if op.name == "relax.take")
    gathered = (op for op in takes if op.options.get("axis") == 3)
    assert {op.result.type.data.shape for op in gathered} == {(1, 8, 64, 256)}


@on_both
def test_indices_that_are_broadcast_are_checked_without_a_copy(target):
    def picked(x, at):
        return x.gather(1, (at // 2)[..., None].expand(-1, -1, 512))

    module = traced(picked, (8, 100, 512), indices(8, 50))
    assert sum(Counts(module, target).bytes) < 3 * 8 * 50 * 512 * 4


@on_both
def test_a_selective_scan_reads_only_its_inputs(target):
    def selective_scan(x, dt, b, c, a):
        decay, added = (dt[..., None] * a).exp(), (dt * x)[..., None] * b[:, None]
        state, outputs = torch.zeros_like(a), []
        for t in range(x.shape[0]):
            state = decay[t] * state + added[t]
            outputs.append(state @ c[t])
        return torch.stack(outputs)

    rows, narrow = [(2048, 1536)] * 2, [(2048, 16)] * 2
    counts = Counts(traced(selective_scan, *rows, *narrow, weights=[(1536, 16)]), target)
    assert counts.arena <= 2048 * 1536 * 4 and sum(counts.bytes) < 7 * 2048 * 1536 * 4
    assert counts.launches <= 2 and counts.programs[-1] >= (SMS if target == "cuda" else 8)


@on_both
@pytest.mark.parametrize("turned", ["", "qkv", "k"])
def test_siblings_merge_in_any_layout(turned, target):
    def projected(x, *weights):
        q, k, v = (x @ (w.T if n in turned else w) for n, w in zip("qkv", weights, strict=True))
        return q * k + v

    counts = Counts(traced(projected, (128, 512), weights=[(512, 512)] * 3), target)
    assert [each for each in counts.flops if each] == [2 * 128 * 512 * 3 * 512]


@on_both
def test_a_grouped_convolution_between_transposes_multiplies_each_tap_once(target):
    def positions(x, weight):
        return F.gelu(F.conv1d(x.mT, weight, padding=64, groups=16)[..., :-1]).mT

    counts = Counts(traced(positions, (1, 174, 768), weights=[(768, 48, 128)]), target)
    assert 1 <= sum(counts.flops) / (2 * 174 * 768 * 48 * 128) < 1.05


def costly(x):
    return F.gelu(x).exp().sin()


@on_both
def test_a_costly_producer_is_not_repeated_for_each_tap(target):
    def pooled(x):
        return F.avg_pool1d(costly(x), 64, 1)

    source = build_executable(traced(pooled, (64, 4096)), Target.named(target)).steps[-1].kernel
    assert "gelu" not in source.name


def hashed(x):
    for _ in range(8):
        x = (x * 2654435761) ^ (x >> 13)
    return x


REPEATING = {
    "two matmuls in a third": (
        lambda x, a, b, c: (x @ a) @ (b @ c),
        [(512, 16), (16, 2048), (2048, 4096), (4096, 64)],
    ),
    "a wide hidden layer": (
        lambda x, a, b: (x @ a).relu() @ b,
        [(512, 1024), (1024, 8192), (8192, 1024)],
    ),
    "attention on projected values": (
        lambda q, k, w: (q @ k.mT).softmax(-1) @ (k @ w),
        [(2048, 64), (2048, 64), (64, 64)],
    ),
    "a table under a batch": (
        lambda x, t: x + costly(costly(costly(t))),
        [(64, 512, 512), (512, 512)],
    ),
    "integers under a window": (
        lambda x: F.avg_pool1d(hashed(x).float(), 64, 1),
        [indices(64, 4096)],
    ),
}


def apart(function, inputs):
    """The FLOPs of its matmuls, and a few operations for each element that an op touches."""
    inputs = [x if torch.is_tensor(x) else torch.empty(x) for x in inputs]
    with FlopCounterMode(display=False) as counter, Traffic() as traffic:
        function(*(x.to("meta") for x in inputs))
    return counter.get_total_flops() + 8 * traffic.elements


@on_both
@pytest.mark.parametrize("name", REPEATING)
def test_fusion_does_not_multiply_work(name, target):
    function, inputs = REPEATING[name]
    assert scheduled_operations(traced(function, *inputs), target) < 1.5 * apart(function, inputs)


@pytest.mark.parametrize("seed", range(int(os.environ.get("MESHLOOM_SEEDS", "4"))))
def test_random_trees_of_matmuls_do_not_multiply_work(seed):
    draw = random.Random(seed)
    sizes = [draw.choice((16, 64, 64, 512, 2048, 8192)) for _ in range(5)]
    order, between = [draw.randrange(n) for n in (3, 2, 1)], draw.choice((torch.relu, torch.clone))

    def tree(*factors):
        factors = list(factors)
        for at in order:
            factors[at : at + 2] = [between(factors[at] @ factors[at + 1])]
        return factors[0]

    module, limit = traced(tree, *pairwise(sizes)), 2 * apart(tree, pairwise(sizes))
    assert all(scheduled_operations(module.clone(), each) < limit for each in ("cpu", "cuda"))


@on_both
def test_a_dynamic_length_does_not_excuse_repeated_work(target):
    model, x = Function(lambda x: F.avg_pool1d(costly(x), 64, 1)).eval(), torch.empty(1, 99)
    module = ml.trace(model, ([x],), dynamic={"x.0": {1: "n"}})
    assert scheduled_operations(module, target, 1 << 16) < 200 << 16


def test_chained_pools_compute_only_their_borders_again_on_a_cpu():
    module = traced(lambda x: F.max_pool2d(F.max_pool2d(x, 3, 1), 3, 1), (1, 1028, 1028))
    assert Counts(module.clone(), "cpu").arena == 0
    assert scheduled_operations(module, "cpu") < 1.5 * 2 * 9 * 1024**2


@on_both
def test_any_score_of_two_dynamic_lengths_is_streamed(target):
    model, inputs = Function(lambda q, k: (q @ k.mT).sigmoid() @ k).eval(), torch.empty(2, 9, 320)
    module = ml.trace(model, ([*inputs],), dynamic={"x.0": {0: "m"}, "x.1": {0: "n"}})
    arena = build_executable(module, Target.named(target)).arena_bytes
    assert evaluate(arena, dict.fromkeys(leaves(arena), 4096)) < 4096**2 // 100


def test_a_costly_producer_is_not_repeated_for_each_tile_of_a_gemm():
    def flops(before):
        module = traced(lambda x, w: before(x) @ w, (2048, 1024), weights=[(1024, 4096)])
        return [bool(each) for each in Counts(module, "cuda").flops]

    assert flops(costly) == [False, True] and flops(torch.relu) == [True]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_tiles_of_a_reduction_fit_the_registers(axis):
    module = traced(lambda x: x.softmax(axis), (4096, 24, 512))
    run_passes(pipeline(Target.named("cuda")), module)
    types = (result.type for op in module.walk() for result in op.results)
    assert max(math.prod(t.data.shape) for t in types if isinstance(t, TileType)) <= 32 * 4 * 32


def windowed(q, k, v, _):
    gap = torch.arange(q.shape[1])[:, None] + 330 - torch.arange(k.shape[1])
    return F.scaled_dot_product_attention(q, k, v, (gap >= 0) & (gap < 50))


def ragged(q, k, v, offsets):
    """Each of the sequences attends to its own part of the packed keys."""
    keys = torch.arange(k.shape[1])
    is_own = (keys >= offsets[:-1, None, None]) & (keys < offsets[1:, None, None])
    return scores(q, k).masked_fill(~is_own, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("target", ["cpu", *TRITON])
@pytest.mark.parametrize("function", [windowed, ragged])
def test_hidden_keys_are_not_read(function, target):
    """A NaN among the values shows in each row that sees it, and not if its tile is skipped."""
    inputs = [torch.randn(2, 20, 16), *torch.randn(2, 1, 700, 16), torch.tensor([270, 300, 380])]
    if function is windowed:
        inputs[0] = inputs[0][:1]
    wanted = function(*inputs)
    inputs[2][:, :256] = inputs[2][:, 384:] = inputs[2][:, 299, 0] = math.nan
    with ml.compile(Function(function).eval(), (inputs,), target=target) as program:
        found = program(inputs)
    torch.testing.assert_close(found[..., 1:], wanted[..., 1:])
    assert found[0, :19, 0].isnan().all()


@pytest.mark.parametrize("target", TRITON)
def test_long_columns_are_reduced_in_chunks(target):
    model, inputs = Function(lambda x: x.log_softmax(0)).eval(), [torch.randn(4100, 33)]
    with ml.compile(model, (inputs,), target=target) as program:
        assert program.report.launches == 3
        torch.testing.assert_close(program(inputs), model(inputs))


@pytest.mark.parametrize("target", TRITON)
def test_a_dynamic_length_is_reduced_in_chunks_once_it_is_long(target, monkeypatch):
    for name, value in ("_MOST_CHUNKS", 4), ("_LONG_ROW", 64), ("_LEAST_COLUMN", 64):
        monkeypatch.setattr(row_launches, name, value)
    model, x = Function(lambda x: x.log_softmax(0)).eval(), torch.randn(101, 17)
    with ml.compile(model, ([x[:9]],), target=target, dynamic={"x.0": {0: "n"}}) as program:
        for given, launches in ([x[:9]], 1), ([x], 3):
            torch.testing.assert_close(program(given), model(given))
            assert len(program.profile(given).steps) == launches


@pytest.mark.parametrize("target", TRITON)
def test_programs_split_a_long_depth_and_many_keys(target, monkeypatch):
    monkeypatch.setattr(row_launches, "_LONG_ROW", 256)
    monkeypatch.setattr(row_launches, "_CHUNK", 64)
    monkeypatch.setattr(gpu_tiles, "_MANY_KEYS", 256)

    def both(q, k):
        return k[0].exp().T @ k[0].cos() + 1, F.scaled_dot_product_attention(q, k, k)

    inputs = [torch.randn(1, 35, 16), torch.randn(1, 301, 16)]
    with ml.compile(Function(both).eval(), (inputs,), target=target) as program:
        assert program.report.launches == 4
        torch.testing.assert_close(program(inputs), both(*inputs), atol=1e-3, rtol=1e-4)
