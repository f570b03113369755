"""The interpreter accepts code that Triton's compiler would not, so compile it for a GPU too."""

import os
import random
import re

import numpy as np
import pytest
import random_graphs
from dependent_launch import check_chain
from graphs import Graph, N, Value, build
from offline import SM90_SHARED_MEMORY, compile_all, compile_launch, resources

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.executable import Launch
from meshloom.core.targets import Target
from meshloom.driver.building import build_executable

SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "150"))


def compiled(graph, *results):
    kernels = compile_all(build_executable(graph.module(*results), "cuda"))
    assert max(kernel.metadata.shared for kernel in kernels.values()) <= SM90_SHARED_MEMORY
    return kernels


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F64], ids=str)
def test_every_intrinsic(dtype):
    g = Graph()
    x, ids = g.input("x", N, 24, dtype=dtype), g.input("ids", N, dtype=DType.I64, values=[1] * 5)
    two = g.constant(shape=(), dtype=dtype, values=(2.0,))
    floats = g.minimum(g.power(g.tanh(g.erf(x)), two), g.power(two, g.sin(g.take(x, ids))))
    ramp = g.arange(shape=(N,), dtype=DType.I64, start=N * N, step=-1)
    flipped = g.reshape(g.slice(x, shape=(N, 24), axis=0, start=N - 1, step=-1), shape=(24, N))
    results = floats, g.floor_divide(ramp, ids), g.argmin(flipped, axes=(1,)), g.prod(x, axes=(0,))
    # One more checks that no integer is divided by zero. For a long `n`, that one and the product
    # have two more each, which run in chunks, and the arg-min has three.
    assert len(compiled(g, *results)) == len(results) + 1 + 7


def test_attention_with_wide_heads():
    g = Graph()
    q, k, v = (g.input(name, 2, N, 128, dtype=DType.F16) for name in "qkv")
    kernels = compiled(g, g.attention(q, k, v, scale=0.1, causal=True))
    assert ["wgmma" in kernel.asm["ptx"] for kernel in kernels.values()] == [False, False, True]


@pytest.mark.parametrize("length", [N, 2000], ids=str)
def test_sorting(length):
    g = Graph()
    x = g.input("x", 2, length, dtype=DType.BF16)
    first = g.topk(x, shape=(2, 5), axis=1)
    compiled(g, g.take_along(x, first, axis=1), g.logsumexp(x, axes=(1,)))


def test_scatters_scans_remainders_and_bytes():
    g = Graph()
    x, ids = g.input("x", N, 24), g.input("ids", N, 1, dtype=DType.I64, values=[[1]] * 5)
    small = g.input("small", N, 24, dtype=DType.U8, values=np.ones((5, 24)))
    results = g.scatter_sum(x, ids, x, axis=0), g.cummax(small, axis=1), g.fmod(x, g.atan(x))
    # The scatter also sorts its places, which takes twenty launches.
    assert len(compiled(g, *results)) == len(results) + 20


def test_convolution():
    g = Graph(n=1)
    x, w = (
        g.input(n, *s, dtype=DType.BF16) for n, s in (("x", (N, 32, 8, 8)), ("w", (32, 32, 3, 3)))
    )
    plain = g.convolution(x, w, shape=(N, 32, 8, 8), padding=(1, 1))
    spread = g.convolution(x, w, shape=(N, 64, 17, 17), strides=(2, 2), groups=2, transposed=True)
    assert any("mma" in kernel.asm["ptx"] for kernel in compiled(g, plain, spread).values())


def test_a_gathered_residual_does_not_spill_in_any_bucket_of_rows():
    g = Graph(n=1)
    x, ids = g.input("x", N, 4096, dtype=DType.BF16), g.input("ids", N, dtype=DType.I64, values=[0])
    weight = g.input("w", 4096, 4096, dtype=DType.BF16)
    kernels = compiled(g, g.add(g.linear(x, weight), g.take(weight, ids)))
    assert [resources(kernel)[1] for kernel in kernels.values()] == [0, 0, 0, 0]


def test_reductions_over_a_leading_axis_keep_to_small_tiles():
    g = Graph()
    x = g.input("x", N, 3, 20, dtype=DType.F64)
    for kernel in compiled(g, g.softmax(x, axis=0), g.layer_norm(x, axis=1, epsilon=1e-5)).values():
        assert resources(kernel)[1] == 0 and kernel.asm["ptx"].count("\n") < 5000


def float_instructions(graph, *results):
    texts = (kernel.asm["ptx"] for kernel in compiled(graph, *results).values())
    return set(re.findall(r"\b[a-z2]+(?:\.\w+)*\.f32\b", "".join(texts)))


def test_exact_arithmetic_has_no_approximate_or_flushing_instruction():
    g = Graph()
    x, y = g.input("x", N), g.input("y", N)
    found = float_instructions(g, g.floor(g.add(g.multiply(g.divide(x, y), x), g.sqrt(y))))
    assert found == {"div.rn.f32", "mul.rn.f32", "sqrt.rn.f32", "add.rn.f32", "cvt.rmi.f32.f32"}


@pytest.mark.parametrize("is_rounded", [True, False], ids=["rounded", "stored as f32"])
def test_a_matmuls_epilogue_is_approximate_only_below_the_precision_of_its_result(is_rounded):
    g = Graph()
    x, w = (g.input(name, 16, 16, dtype=DType.BF16) for name in "xw")
    y = g.linear(x, w)
    found = float_instructions(g, g.silu(y if is_rounded else g.cast(y, dtype=DType.F32)))
    assert ("div.full.f32" in found) == is_rounded != ("div.rn.f32" in found)


def drawn_layer(draw):
    """Random graphs are too small for tensor cores, so these have a model's sizes."""
    g, dtype = Graph(n=1), draw.choice((DType.BF16, DType.BF16, DType.F16, DType.F32))

    def given(name, *shape):
        return g.input(name, *shape, dtype=dtype, values=np.zeros([1] * len(shape)))

    def op(name, *operands, **options):
        g.block.add_op(made := build(name, *(x.ssa for x in operands), **options))
        return Value(made.result, None)

    rows = draw.choice((1, 3, 16, 100, 2048, N))
    if draw.random() < 0.4:
        width, keys = draw.choice((32, 64, 80, 128)), draw.choice((rows, 1024, N))
        q, k, v = given("q", 8, rows, width), *(given(name, 8, keys, width) for name in "kv")
        return g.module(op("attention", q, k, v, scale=0.1, causal=keys == rows))
    depth, columns = draw.choice((72, 576, 2048, 4096)), draw.choice((50, 768, 4096))
    x = given("x", rows, depth)
    x = op("rms_norm", x, given("gain", depth), axis=1, epsilon=1e-5) if draw.random() < 0.5 else x
    y = op(draw.choice(("silu", "gelu", "relu")), op("linear", x, given("w", columns, depth)))
    return g.module(op("add", y, given("residual", rows, columns)) if draw.random() < 0.5 else y)


@pytest.mark.filterwarnings("ignore:nothing is sharded")
@pytest.mark.parametrize("seed", range(SEEDS // 50))
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_random_kernels_fit_each_gpu(arch, seed):
    draw, target = random.Random(f"{arch} {seed}"), Target.named("cuda", arch)
    graph, results, sharding = random_graphs.draw(draw.randrange(1 << 20))
    for module in (ml.trace(graph.module(*results), **sharding), drawn_layer(draw)):
        executable = build_executable(module, target)
        launches = {s.kernel.name: s for s in executable.steps if isinstance(s, Launch)}
        for name in draw.sample(sorted(launches), min(len(launches), 2)):
            code = compile_launch(executable, launches[name])
            registers, spilled = resources(code)
            assert code.metadata.shared <= target.gpu.shared_memory and not spilled, name
            threads = code.metadata.num_warps * code.metadata.warp_size
            assert registers * threads <= (1 << 16 if target.gpu.capability else 1 << 17), name


@pytest.mark.filterwarnings("ignore:nothing is sharded")
@pytest.mark.parametrize("seed", range(SEEDS // 50))
def test_random_graphs_read_nothing_new_before_their_wait(seed):
    graph, results, sharding = random_graphs.draw(seed)
    executable = build_executable(ml.trace(graph.module(*results), **sharding), "cuda")
    texts = {name: code.asm["ptx"] for name, code in compile_all(executable).items()}
    for n in (0, 1, 5):
        check_chain(executable, texts, dict.fromkeys(executable.symbols, n))


def test_the_check_of_dependent_launch_notices_each_kind_of_fault():
    g = Graph()
    x = g.input("x", 4, 64)
    old, new = g.softmax(x, axis=1), g.softmax(x, axis=0)
    executable = build_executable(g.module(g.matmul(g.transpose(new, order=(1, 0)), old)), "cuda")
    texts = {name: code.asm["ptx"] for name, code in compile_all(executable).items()}
    *_, (last, _) = check_chain(executable, texts)
    name, wait = last.kernel.name, "griddepcontrol.wait ;"
    bare = re.sub(r"griddepcontrol\S* ;", "", texts[name])
    for text, message in {
        texts[name].replace(wait, ""): "launch_dependents.* before its wait",
        bare: "st.global.* before its wait",
        re.sub(r"(\n.*(st\.global|ret;))", rf"\n{wait}\1", bare): "reads what is being written",
    }.items():
        with pytest.raises(AssertionError, match=message):
            check_chain(executable, texts | {name: text})
