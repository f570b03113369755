"""Long sums, and the values at the edges of each type, in whole vectors and in their tails."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from graphs import Graph, N

import meshloom as ml
from meshloom.core.dtypes import DType

TENTH = np.float32(0.1)
ERROR = 1e-5
"""What one tile's sum may lose. Ten million tenths added one by one in f32 are 9% off."""

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def outputs(g, *results):
    with ml.compile(g.module(*results), weights=g.weights, target="cpu") as program:
        return program(*g.inputs.values())


def assert_same(found, expected):
    """The sign of a zero counts, and that of a NaN does not."""
    assert found.dtype == expected.dtype
    found, expected = found.astype(float), expected.astype(float)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(x)]) for x in (found, expected)))


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((10**7,), (0,)),
        ((2, 10**7), (1,)),
        ((10**7, 2), (0,)),
        ((10**6, 20), (0,)),
        ((10**6, 2, 10), (0, 2)),
    ],
    ids=str,
)
def test_the_error_of_a_sum_does_not_grow_with_its_length(shape, axes, is_dynamic):
    g, tenths = Graph(n=max(shape)), np.full(shape, TENTH)
    sizes = [N if is_dynamic and size == max(shape) else size for size in shape]
    total = g.sum(g.input("x", *sizes, values=tenths), axes=axes)
    np.testing.assert_allclose(outputs(g, total), total.array, rtol=ERROR)


@pytest.mark.parametrize(("rows", "depth"), [(1, 200_000), (30, 200_000), (3, N)], ids=str)
def test_the_error_of_a_matmul_does_not_grow_with_its_depth(rows, depth):
    g = Graph(n=200_000)
    a = g.input("a", rows, depth, values=np.full((rows, 200_000), TENTH))
    product = g.matmul(a, g.input("b", depth, 17, values=np.ones((200_000, 17), np.float32)))
    np.testing.assert_allclose(outputs(g, product), product.array, rtol=ERROR)


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64, DType.BF16, DType.F16], ids=str)
def test_maximum_and_minimum_of_every_pair_of_special_values(dtype):
    special = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]
    left, right = np.array(list(itertools.product(special, repeat=2))).T
    g = Graph()
    x, y = (g.input(name, 49, dtype=dtype, values=v) for name, v in (("x", left), ("y", right)))
    results = g.maximum(x, y), g.minimum(x, y), g.relu(x), g.negative(x), g.abs(x)
    # Between zeros of both signs, the libraries differ in which one they give.
    is_settled = (left != right) | (np.signbit(left) == np.signbit(right))
    masks = is_settled, is_settled, (left != 0) | ~np.signbit(left), ..., ...
    for found, result, mask in zip(outputs(g, *results), results, masks, strict=True):
        expected = result.array.astype(found.dtype)
        np.testing.assert_array_equal(found.astype(float), result.array)
        assert_same(found[mask], expected[mask])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("rest", "odd"), [(1, np.nan), (-np.inf, -0.0), (np.inf, -0.0), (-np.inf, -np.inf), (1, np.inf)]
)
def test_a_reduction_sees_a_special_value_at_every_position(axis, rest, odd):
    x = (g := Graph()).input("x", 171, 171, values=np.where(np.eye(171), odd, rest))
    results = [g.op(name, x, axes=(axis,)) for name in ("max", "min", "sum", "argmax")]
    for found, result in zip(outputs(g, *results), results, strict=True):
        assert_same(found, result.array.astype(found.dtype))


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16], ids=str)
def test_every_16_bit_float_widens_exactly_and_its_neighbours_round_to_nearest_even(dtype):
    narrow = {DType.BF16: ml_dtypes.bfloat16, DType.F16: np.float16}[dtype]
    every = np.arange(1 << 16, dtype=np.uint16).view(narrow)
    exact = every.astype(np.float32)
    half = np.uint32(1 << 22 - ml_dtypes.finfo(narrow).nmant)
    ties = np.concatenate([exact.view(np.uint32) + half, (exact / 2).view(np.uint32)])
    wide = np.concatenate([exact.view(np.uint32), ties - 1, ties, ties + 1]).view(np.float32)[:-3]
    g = Graph()
    widened = g.cast(g.input("every", len(every), dtype=dtype, values=every), dtype=DType.F32)
    found = outputs(g, widened, g.cast(g.input("wide", len(wide), values=wide), dtype=dtype))
    assert_same(found[0], exact)
    assert_same(found[1], wide.astype(narrow))


@pytest.mark.parametrize("dtype", [DType.I8, DType.I32, DType.I64], ids=str)
def test_integer_division_never_traps(dtype):
    least, greatest = map(int, dtype.limits)
    divisors = [least, least + 1, -7, -2, -1, 1, 2, 7, greatest]
    g, values = Graph(), [0, *divisors]
    x = g.input("x", 10, 1, dtype=dtype, values=np.array(values)[:, None])
    y = g.input("y", 9, dtype=dtype, values=divisors)
    constants = [g.constant(shape=(), dtype=dtype, values=(n,)) for n in divisors]
    by_constants = g.concat(*(g.floor_divide(x, each) for each in constants), axis=1)
    # The least integer over -1 wraps around.
    expected = [[a // b if a // b <= greatest else least for b in divisors] for a in values]
    with ml.compile(g.module(g.floor_divide(x, y), by_constants), target="cpu") as program:
        with pytest.raises(ml.Error, match="divided by zero"):
            program(g.inputs["x"], 0 * g.inputs["y"])
        assert [found.tolist() for found in program(*g.inputs.values())] == [expected] * 2
