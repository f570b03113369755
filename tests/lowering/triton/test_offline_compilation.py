"""The interpreter accepts code that Triton's compiler would not, so compile it for a GPU too."""

import numpy as np
import pytest
from graphs import Graph, N
from offline import SM90_SHARED_MEMORY, compile_all, resources

from meshloom.core.dtypes import DType
from meshloom.driver.building import build_executable


def compiled(graph, *results, **options):
    kernels = compile_all(build_executable(graph.module(*results), "cuda"), **options)
    assert max(kernel.metadata.shared for kernel in kernels.values()) <= SM90_SHARED_MEMORY
    return kernels


@pytest.mark.parametrize("ones", [False, True], ids=["symbolic", "sizes of 1"])
@pytest.mark.parametrize("dtype", [DType.BF16, DType.F64], ids=str)
def test_every_intrinsic(dtype, ones):
    g = Graph()
    x, ids = g.input("x", N, 24, dtype=dtype), g.input("ids", N, dtype=DType.I64, values=[1] * 5)
    two = g.constant(shape=(), dtype=dtype, values=(2.0,))
    floats = g.minimum(g.power(g.tanh(g.erf(x)), two), g.power(two, g.sin(g.take(x, ids))))
    ramp = g.arange(shape=(N,), dtype=DType.I64, start=N * N, step=-1)
    flipped = g.reshape(g.slice(x, shape=(N, 24), axis=0, start=N - 1, step=-1), shape=(24, N))
    results = floats, g.floor_divide(ramp, ids), g.argmin(flipped, axes=(1,)), g.prod(x, axes=(0,))
    assert len(compiled(g, *results, ones=ones)) == len(results)


@pytest.mark.parametrize("ones", [False, True], ids=["symbolic", "sizes of 1"])
def test_attention_with_wide_heads(ones):
    g = Graph()
    q, k, v = (g.input(name, 2, N, 128, dtype=DType.F16) for name in "qkv")
    kernels = compiled(g, g.attention(q, k, v, scale=0.1, causal=True), ones=ones)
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
    assert len(compiled(g, *results)) == len(results)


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
