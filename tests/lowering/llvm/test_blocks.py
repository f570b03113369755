"""Any `vectorize` and `unroll` leave a block's meaning as it is. NumPy takes it point by point."""

import ctypes
import random

import numpy as np
import pytest

from meshloom.core.bounds import Axis
from meshloom.core.dtypes import DType
from meshloom.core.sizes import evaluate, symbol, var
from meshloom.dialects.tir.kernel import Block, Grid, Kernel, Loop
from meshloom.dialects.tir.terms import Buffer, cast
from meshloom.lowering.llvm.printer import print_llvm
from meshloom.runtime.arrays import numpy_dtype
from meshloom.runtime.targets.native import jit

SIDE = 40
N, VARIABLES = symbol("n"), tuple(map(var, "ijk"))
IDS = Buffer("ids", (SIDE,), DType.I32)
WIDER = {DType.F32: DType.F32, DType.BF16: DType.F32, DType.I8: DType.I32, DType.I64: DType.I64}
COMBINE = {"sum": np.add, "max": np.maximum}
FUNCTION = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)


def random_entry(rng):
    """A function of i, j, k and a reader of `ids`, which takes both sizes and arrays."""
    a, b = rng.sample(range(3), 2)
    step, divisor = rng.choice([-2, -1, 2, 3, 4, 5]), rng.choice([2, 3, 8, 16])
    shift = rng.choice([0, 0, 0, 1, -3, 16, 33])
    forms = [
        *[lambda v, ids: v[a] + shift] * 5,
        lambda v, ids: step * v[a] + shift,
        lambda v, ids: v[a] + v[b] + shift,
        lambda v, ids: (v[a] + shift) // divisor,
        lambda v, ids: (v[a] + shift) % divisor,
        lambda v, ids: ids(v[a]),
    ]
    return rng.choice(forms)


def random_target(rng):
    shift = rng.choice([0, 0, -2, 30])
    forms = [
        lambda i, j: (i + shift, j),
        lambda i, j: (j, i + shift),
        lambda i, j: (2 * i, 20 - j + shift),
    ]
    return rng.choice(forms)


def read(array, *index):
    """Zero outside the array."""
    index = np.broadcast_arrays(*index)
    inside = np.all([(at >= 0) & (at < SIDE) for at in index], 0)
    return np.where(inside, array[tuple(np.clip(at, 0, SIDE - 1) for at in index)], 0)


def run(kernel, n, *arrays):
    (code,) = print_llvm(kernel, str, "block")
    module = jit.load(code.source)
    sizes = [evaluate(size, {N: n}) for size in code.sizes]
    words = np.array([*(array.ctypes.data for array in arrays), *sizes], np.int64)
    scratch, stop = np.zeros(code.scratch, np.uint8), np.zeros(1, np.int32)
    addresses = scratch.ctypes.data, stop.ctypes.data
    FUNCTION(module.address("block"))(words.ctypes.data, 0, 1, *addresses)


def check_random_block(rng):
    dtype, n = rng.choice(list(WIDER)), rng.choice([0, 1, 9, 21])
    x, y = Buffer("x", (SIDE, SIDE), dtype), Buffer("y", (SIDE, SIDE), WIDER[dtype])
    combiner = rng.choice([None, None, "sum", "sum", "max"])
    extents = [rng.choice([1, 3, 8, 16, 19, 35, N, N, 2 * N]) for _ in VARIABLES]
    axes = tuple(map(Axis, VARIABLES, extents))[: 3 if combiner else 2]
    subscripts = [(random_entry(rng), random_entry(rng)) for _ in range(2)]
    target, accumulate = random_target(rng), bool(combiner) and rng.random() < 0.3

    at = [*(axis.var for axis in axes), 0]
    left, right = (x[tuple(entry(at, lambda i: IDS[i]) for entry in s)] for s in subscripts)
    lanes = rng.choice([2, 4, 8, 16])
    counts = [(axis.var, rng.choice([1, 1, 2, 3, min(lanes, 4)])) for axis in axes]
    block = Block(
        tuple(rng.sample(axes[:2], 2)),
        y[target(*at[:2])],
        cast(left, y.dtype) * cast(right, y.dtype),
        axes[2:],
        combiner,
        accumulate,
        vectorize=((rng.choice(axes).var, lanes),) * (rng.random() < 0.9),
        unroll=tuple(each for each in counts if each[1] > 1),
    )

    # Each array lies between two others, which no access may reach.
    values = np.random.default_rng(rng.getrandbits(32)).integers(-9, 10, (2, 3, SIDE, SIDE))
    xs, ys = (v.astype(numpy_dtype(b.dtype)) for v, b in zip(values, (x, y), strict=True))
    ids = np.array(rng.choices([-1, SIDE, *range(SIDE)], k=SIDE), np.int32)
    lengths = [evaluate(axis.extent, {N: n}) for axis in axes]
    points = np.indices([*lengths, 1][:3])
    left, right = (
        read(values[0, 1], *(entry(points, lambda i: read(ids, i)) for entry in s))
        for s in subscripts
    )
    least = -np.inf if y.dtype.is_float else np.iinfo(ys.dtype).min
    products, place = (left * right).astype(ys.dtype), target(*np.indices(lengths[:2]))
    combine = COMBINE[combiner or "sum"]
    results = combine.reduce(products, 2, initial=least if combiner == "max" else 0)
    results = combine(results, read(ys[1], *place)) if accumulate else results
    inside, expected = read(np.ones((SIDE, SIDE)), *place) > 0, ys.copy()
    expected[1][place[0][inside], place[1][inside]] = results[inside]

    run(Kernel((x, IDS, y), (y,), (Loop((), (block,), (), Grid()),)), n, xs[1], ids, ys[1])
    np.testing.assert_array_equal(ys, expected, f"n = {n} in {block}")


@pytest.mark.parametrize("seed", range(6))
def test_random_blocks(seed):
    rng = random.Random(seed)
    for _ in range(10):
        check_random_block(rng)
