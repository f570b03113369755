"""No size, stride or index makes generated code touch memory outside its tensors.

Every launch here runs in the checking mode: against guard pages at either end of each tensor and of
the scratch, and with its programs in two orders.
"""

import itertools
import os

import numpy as np
import pytest
from graphs import Graph, N
from random_kernels import KernelDrawer

import meshloom as ml
from meshloom.core.cpus import CPUS
from meshloom.core.dtypes import DType
from meshloom.core.sizes import symbol
from meshloom.dialects.text.module import parse
from meshloom.passes.check_indices import CheckIndices
from meshloom.runtime.arrays import numpy_dtype

M = symbol("m")
SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "24"))
SIZES = (0, 1, 2, 7, 8, 9, 17, 33, 67)
"""Empty, tiny, and on each side of the vector widths and the register tiles."""


@pytest.fixture(autouse=True)
def _checking(monkeypatch):
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "1")


def pointwise(g):
    x, y = g.input("x", N, M), g.input("y", M, dtype=DType.BF16)
    mixed = g.add(g.tanh(x), g.cast(y, dtype=DType.F32))
    return mixed, g.cast(x, dtype=DType.F16), g.less(x, g.negative(x)), g.cast(x, dtype=DType.I8)


def rearranging(g):
    x = g.input("x", N, M, 3, dtype=DType.F16)
    return (
        g.transpose(x, order=(2, 1, 0)),
        g.slice(x, shape=(N, M, 3), axis=1, start=M - 1, step=-1),
        g.slice(x, shape=(N, M, 1), axis=2, start=2),
        g.concat(x, g.relu(x), axis=1),
        g.repeat(x, axis=1, times=2),
    )


def reductions(g):
    x = g.input("x", N, M)
    norm = g.layer_norm(x, axis=1, epsilon=0.1)
    return g.sum(x, axes=(0,)), g.sum(x, axes=(0, 1)), g.softmax(x, axis=0), norm


def matmuls(g):
    x, y = g.input("x", N, 13), g.input("y", 13, M)
    product = g.matmul(x, y)
    return (
        g.linear(x, g.weight("w", 37, 13)),
        product,
        g.matmul(g.transpose(x, order=(1, 0)), product),
    )


def attention(g):
    query, key = g.input("query", 4, N, 12), g.input("key", 2, M, 12)
    value, mask = g.input("value", 2, M, 5), g.less(g.input("a", N, 1), g.input("b", 1, M))
    return g.attention(query, key, value, scale=0.3, causal=True), g.attention(
        query, key, value, mask, scale=0.3
    )


def windows(g):
    x = g.input("x", 1, 3, N, M)
    padded = {"shape": (1, 5, N, M), "padding": (1, 1)}
    pooled = g.max_pool(x, shape=(1, 3, N // 2, M // 2), window=(2, 2), strides=(2, 2))
    return g.convolution(x, g.weight("w", 5, 3, 3, 3), **padded), pooled


def scans_and_sorts(g):
    x = g.input("x", N, M)
    return g.cumsum(x, axis=0), g.cumsum(x, axis=1), g.argsort(x, axis=1)


def opened(case, *targets):
    for target in targets:
        g = Graph()
        g.sizes[M] = 4
        module = g.module(*case(g))
        yield g, ml.compile(module, weights=g.weights, target=target)


def tupled(results):
    return results if isinstance(results, tuple | list) else (results,)


CASES = [pointwise, rearranging, reductions, matmuls, attention, windows, scans_and_sorts]


@pytest.mark.parametrize(
    ("case", "arch"),
    [*((each, "avx2") for each in CASES), *zip(CASES[:-1], itertools.cycle([*CPUS][1:]))],
)
def test_every_size_of_a_dynamic_program(monkeypatch, case, arch):
    monkeypatch.setenv("MESHLOOM_CPU", arch)
    random = np.random.default_rng(0)
    (g, native), (_, reference) = opened(case, "cpu", "numpy")
    pairs = [*zip(SIZES, SIZES, strict=True), *zip(SIZES, SIZES[::-1], strict=True)]
    with native, reference:
        for n, m in pairs:
            inputs = []
            for name, example in g.inputs.items():
                shape = [{N: n, M: m}.get(size, size) for size in g.arguments[name].shape]
                # Every other one has gaps, and is read backwards.
                x = random.standard_normal([*shape, 2]).astype(example.dtype)[::-1, ..., 0]
                inputs.append(x if (n + m) % 2 else x.copy())
            results = map(tupled, (native(*inputs), reference(*inputs)))
            for found, wanted in zip(*results, strict=True):
                np.testing.assert_allclose(found.astype(float), wanted.astype(float), 2e-3, 1e-3)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_hand_written_kernels(seed):
    """Their indices run past both ends of their buffers."""
    kernel, random = KernelDrawer(1000 + seed), np.random.default_rng(seed)
    inputs = [random.uniform(-1, 1, kernel.shapes[x]).astype("f") for x in "ab"]
    with ml.compile(parse(kernel.text()), target="cpu") as program:
        outputs = tupled(program(*inputs))
    for output, wanted in zip(outputs, kernel.reference(inputs), strict=True):
        np.testing.assert_allclose(output, wanted, rtol=1e-4, atol=1e-4)


BY_DATA = """
!x = !relax.tensor<[m, 3], f32>
!ids = !relax.tensor<[n], i64>
!y = !relax.tensor<[n, 3], f32>
tir.func @gather(%x: !tir.buffer<[m, 3], f32>, %ids: !tir.buffer<[n], i64>)
    -> (%y: !tir.buffer<[n, 3], f32>) {
  tir.block spatial(i: n, j: 3) {
    %id = tir.load %ids[i]
    %v = tir.load %x[%id, j]
    tir.store %v, %y[i, j]
  }
}
tir.func @scatter(%x: !tir.buffer<[m, 3], f32>, %y: !tir.buffer<[n, 3], f32>,
                  %ids: !tir.buffer<[n], i64>) -> (%z: !tir.buffer<[m, 3], f32>) {
  tir.block spatial(i: m, j: 3) {
    %v = tir.load %x[i, j]
    %w = arith.negf %v : f32
    tir.store %w, %z[i, j]
  }
  tir.block spatial(i: n, j: 3) {
    %id = tir.load %ids[i]
    %v = tir.load %y[i, j]
    tir.store %v, %z[%id, j]
  }
}
func.func @main(%x: !x, %ids: !ids) -> (!y, !x) {
  %y = relax.call_tir @gather(%x, %ids) : !y
  %z = relax.call_tir @scatter(%x, %y, %ids) : !x
  func.return %y, %z : !y, !x
}
"""


@pytest.mark.parametrize("rows", [0, 5])
def test_indices_from_data_that_lie_anywhere(monkeypatch, rows):
    """A load outside gives zero, and a store outside is dropped, even if nothing refuses them."""
    monkeypatch.setattr(CheckIndices, "apply", lambda *_: None)
    wild = [-1, rows, 2**31, -(2**31), 2**32 + 1, 2**62, 2**63 - 1, -(2**63), (2**64 + 2) // 3]
    x, ids = np.arange(1, 3 * rows + 1, dtype="f").reshape(rows, 3), np.array([*wild, 1, 4])
    with ml.compile(parse(BY_DATA), target="cpu") as run:
        gathered, scattered = run(x, ids)
    inside = (ids >= 0) & (ids < rows)
    np.testing.assert_array_equal(gathered[inside], x[ids[inside]])
    assert not gathered[~inside].any()
    np.testing.assert_array_equal(scattered, np.where(np.isin(range(rows), ids)[:, None], x, -x))


@pytest.mark.parametrize("dtype", [DType.I8, DType.U8, DType.I32, DType.I64], ids=str)
def test_division_by_zero_and_of_the_least_integer_by_minus_one(dtype):
    least, greatest = dtype.limits
    values = np.array([least, greatest, 0, 1, 7, -1 if least else 2], numpy_dtype(dtype))
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    g = Graph(n=len(x))
    operands = g.input("x", N, dtype=dtype, values=x), g.input("y", N, dtype=dtype, values=y)
    quotient = g.floor_divide(*operands)
    with ml.compile(g.module(quotient), target="cpu") as program:
        with pytest.raises(ml.Error, match="divided by zero"):
            program(x, y)
        (some,) = y.nonzero()
        np.testing.assert_array_equal(program(x[some], y[some]), quotient.array[some], strict=True)
        for n in some:
            assert program(x[n : n + 1], y[n : n + 1]) == quotient.array[n]
