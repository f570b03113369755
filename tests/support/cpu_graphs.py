"""Graphs that are large enough for native code to unroll, with a ragged tail on every axis.

Each is a function from a `Graph` to its results.
"""

from functools import partial

import numpy as np
from graphs import N

from meshloom.core.dtypes import DType


def _turned(g, name, *shape):
    """An input that lies in memory with its last two dimensions swapped."""
    *batch, rows, columns = range(len(shape))
    stored = g.input(name, *shape[:-2], shape[-1], shape[-2])
    return g.transpose(stored, order=(*batch, columns, rows))


def matmul(g, layout, rows, depth=301, columns=83):
    """In `layout`, T marks a transposed factor, and a third letter a transposed result."""
    make = {"N": g.input, "T": partial(_turned, g)}
    product = g.matmul(make[layout[0]]("a", rows, depth), make[layout[1]]("b", depth, columns))
    return [g.transpose(product, order=(1, 0)) if layout[2:] else product]


def batched_matmul(g):
    return [g.matmul(g.input("a", 3, 1, 29, 45), _turned(g, "b", 2, 45, 37))]


def gated_mlp(g):
    x = g.rms_norm(g.input("x", 2, 19, 70), g.weight("gain", 70), axis=-1, epsilon=1e-5)
    gate, up = (g.linear(x, g.weight(name, 107, 70)) for name in ("gate", "up"))
    return [g.add(x, g.linear(g.multiply(g.silu(gate), up), g.weight("down", 70, 107)))]


def convolution(g, x, weight, lengths, **options):
    channels = weight[1] * options.get("groups", 1) if options.get("transposed") else weight[0]
    operands = g.input("x", *x), g.weight("w", *weight)
    return [g.relu(g.convolution(*operands, shape=(x[0], channels, *lengths), **options))]


def transposes(g, dtype):
    values = g.random.integers(-99, 99, (3, 67, 41))
    x = g.input("x", 3, 67, 41, dtype=dtype, values=values)
    return [g.transpose(x, order=order) for order in ((0, 2, 1), (2, 1, 0), (1, 0, 2))]


def strided_slices(g):
    x = g.input("x", 9, 211)
    steps = {-1: 210, 2: 1, 3: 0, 4: 3, 7: 5}
    return [
        g.slice(x, shape=(9, len(range(211)[start::step])), axis=1, start=start, step=step)
        for step, start in steps.items()
    ]


def repeats(g):
    x = g.input("x", 9, 53)
    twice, fourfold = (g.repeat(g.tanh(x), axis=1, times=times) for times in (2, 4))
    return [twice, g.slice(fourfold, shape=(9, 205), axis=1, start=3)]


def reductions(g, axes):
    x = g.input("x", 37, 5, 171)
    return [g.sum(x, axes=axes), g.max(x, axes=axes), g.argmin(x, axes=axes[-1:])]


def norms(g):
    x, gain = g.input("x", 21, 333), g.weight("gain", 333)
    softmaxes = [g.softmax(x, axis=axis) for axis in (0, 1)]
    return [*softmaxes, g.layer_norm(x, gain, gain, axis=1, epsilon=1e-5)]


def scans(g):
    x = g.input("x", 37, 91)
    return [g.cumsum(x, axis=0), g.cummax(x, axis=1)]


def pools(g):
    x, windows = g.input("x", 2, 9, 45), {"window": (3, 3), "strides": (2, 2), "padding": (1, 1)}
    return [g.op(name, x, shape=(2, 5, 23), **windows) for name in ("max_pool", "avg_pool")]


def attention(g, queries, causal=False):
    q = g.input("q", 4, queries, 24)
    k, v = g.input("k", 2, 150, 24), g.input("v", 2, 150, 40)
    return [g.attention(q, k, v, scale=0.2, causal=causal)]


def gathers(g):
    x = g.input("x", 50, 77)
    ids = g.input("ids", 43, dtype=DType.I32, values=g.random.integers(0, 50, 43))
    each = g.input("each", 50, 35, dtype=DType.I64, values=g.random.integers(0, 77, (50, 35)))
    return [g.take(x, ids), g.tanh(g.take(x, ids, axis=1)), g.take_along(x, each, axis=1)]


def scatters(g):
    x, values = g.input("x", 20, 45), g.input("values", 31, 45)
    rows, each = (
        g.input(name, 31, n, dtype=DType.I64, values=g.random.integers(0, 20, (31, n)))
        for name, n in (("rows", 1), ("each", 45))
    )
    pairs = ("scatter_sum", rows), ("scatter_sum", each), ("scatter", each)
    return [g.op(name, x, indices, values, axis=0) for name, indices in pairs]


def linear(g, dtype, levels, depth=288, columns=83):
    """Any number of rows. Each group of 32 weights holds all its `levels` times a power of two,
    the first one included, so quantising to those levels is exact.
    """
    values = g.random.choice(levels, (columns, depth // 32, 32))
    values[..., 5] = levels[0]
    values = values * 2.0 ** g.random.integers(-2, 1, (columns, depth // 32, 1)) / abs(levels[0])
    weight = g.weight("w", columns, depth, dtype=dtype, values=values.reshape(columns, depth))
    return [g.linear(g.input("x", N, depth, dtype=dtype), weight)]


_CONVOLUTIONS = {
    "1d": ((2, 7, 103), (37, 7, 5), (51,), {"strides": (2,), "padding": (1,)}),
    "2d": ((2, 35, 9, 11), (37, 35, 3, 3), (9, 11), {"padding": (1, 1)}),
    "3d": ((1, 3, 4, 5, 7), (19, 3, 2, 2, 3), (3, 4, 7), {"padding": (0, 0, 1)}),
    "pointwise": ((2, 45, 9, 11), (37, 45, 1, 1), (9, 11), {}),
    "stem": ((1, 3, 9, 37), (35, 3, 5, 5), (5, 19), {"strides": (2, 2), "padding": (2, 2)}),
    "dilated": ((1, 5, 7, 23), (21, 5, 2, 3), (5, 23), {"dilation": (2, 3), "padding": (0, 3)}),
    "grouped": ((2, 15, 5, 9), (57, 5, 3, 3), (5, 9), {"padding": (1, 1), "groups": 3}),
    "depthwise": ((2, 3, 4, 37), (3, 1, 3, 3), (4, 37), {"padding": (1, 1), "groups": 3}),
    "transposed": ((1, 9, 4, 10), (9, 19, 3, 4), (9, 22), {"strides": (2, 2), "transposed": True}),
}

GRAPHS = {
    "gemm of whole tiles": partial(matmul, layout="NN", rows=53, depth=601, columns=128),
    **{f"gemm {t}": partial(matmul, layout=t, rows=53) for t in ("NN", "NT", "TN", "TT", "NNT")},
    **{f"gemv {t}": partial(matmul, layout=t, rows=1) for t in ("NN", "NT")},
    "few rows": partial(matmul, layout="NN", rows=7),
    "one column": partial(matmul, layout="NN", rows=83, columns=1),
    "several tiles of rows": partial(matmul, layout="NT", rows=541, depth=19, columns=35),
    "panels that are packed once": partial(matmul, layout="TN", rows=541, depth=19, columns=35),
    "split depth of many rows": partial(matmul, layout="NN", rows=29, depth=2 * 4099, columns=19),
    "split depth": partial(matmul, layout="TN", rows=17, depth=3 * 4099, columns=19),
    **{
        f"{name} convolution": partial(convolution, x=x, weight=weight, lengths=lengths, **options)
        for name, (x, weight, lengths, options) in _CONVOLUTIONS.items()
    },
    **{f"transposes of {t}": partial(transposes, dtype=t) for t in (DType.F32, DType.BF16)},
    **{f"reductions {a}": partial(reductions, axes=a) for a in ((0,), (1,), (2,), (0, 2))},
    "decode attention": partial(attention, queries=1),
    "causal attention": partial(attention, queries=150, causal=True),
    "batched matmul": batched_matmul,
    "gated mlp": gated_mlp,
    "strided slices": strided_slices,
    **{each.__name__: each for each in (norms, scans, pools, gathers, scatters, repeats)},
}

WEIGHTS = {
    "f32": (DType.F32, None, np.arange(-127, 128), 2e-5),
    "bf16": (DType.BF16, None, np.arange(-127, 128), 4e-3),
    "f16": (DType.F16, None, np.arange(-127, 128), 5e-4),
    "int8": (DType.F32, "int8", np.arange(-127, 128), 2e-5),
    "fp8": (DType.F32, "fp8", np.array([448, -320, -15, -0.5, 0, 3, 88, 224]), 2e-5),
    "int4": (DType.F32, "int4", np.arange(-8, 8), 2e-5),
}
"""For each type of weight: the activations' type, the format, its levels, and a tolerance."""
