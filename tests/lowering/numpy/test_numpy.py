"""The NumPy printer's views and variables, against tir's meaning taken one element at a time."""

import itertools
import math
import random

import numpy as np
import pytest

from meshloom.core.bounds import Axis
from meshloom.core.dtypes import DType
from meshloom.core.sizes import evaluate, symbol, var
from meshloom.dialects.tir.kernel import Block, Kernel, Loop
from meshloom.dialects.tir.terms import Buffer, Load
from meshloom.lowering.numpy.intrinsics import erf
from meshloom.lowering.numpy.printer import numpy_library, print_numpy
from meshloom.runtime.targets.source import define

N, T, I, J = symbol("n"), var("t"), var("i"), var("j")  # noqa: E741
X, Y, SCRATCH = (Buffer(name, (12, 12), DType.I64) for name in ("x", "y", "scratch"))


def points(axes, known):
    for values in itertools.product(*(range(evaluate(a.extent, known)) for a in axes)):
        yield known | dict(zip((a.var for a in axes), values, strict=True))


def place(access, point):
    index = tuple(evaluate(entry, point) for entry in access.index)
    return index if all(0 <= entry < 12 for entry in index) else None


def value(term, point, memory):
    if isinstance(term, Load):
        return 0 if (index := place(term, point)) is None else memory[term.buffer][index]
    left, right = (value(arg, point, memory) for arg in term.args)
    return {"add": left + right, "mul": left * right}[term.op]


def interpret(body, known, memory):
    for each in body:
        if isinstance(each, Loop):
            for point in points(each.axes, known):
                interpret(each.body, point, memory)
            continue
        before = {buffer: array.copy() for buffer, array in memory.items()}
        for point in points(each.spatial, known):
            if (index := place(each.target, point)) is not None:
                total = sum(value(each.value, p, before) for p in points(each.reduce, point))
                memory[each.buffer][index] = total + each.accumulate * before[each.buffer][index]


def check(*body, n=2):
    """Runs the body both ways, and gives its source."""
    x, y = np.random.default_rng(0).integers(1, 99, (2, 12, 12))
    memory = {X: x, Y: y.copy(), SCRATCH: np.zeros_like(x)}
    interpret(body, {N: n}, memory)
    printed = print_numpy(Kernel((X, Y), (Y,), body, (SCRATCH,)), "kernel", "kernel")
    define("kernel", numpy_library().module([printed.source]))(x, y, *[n] * (N in printed.sizes))
    np.testing.assert_array_equal(y, memory[Y], printed.source)
    return printed.source


def random_block(rng):
    i, j, k = axes = [Axis(var(name), rng.choice([1, 2, 3, 4, 6, N, 2 * N])) for name in "ijk"]

    def entry():
        a, b = rng.sample(axes, 2)
        divisor, shift = rng.choice([2, 3]), rng.choice([0, 0, 1, -2, 9, -20, N])
        forms = [0, a.var, 2 * a.var, -a.var, a.var // divisor, a.var % divisor, a.var + b.var]
        return rng.choice([*forms, *[a.var * b.extent + b.var] * 3]) + shift

    left, right = (rng.choice([X, Y])[entry(), entry()] for _ in range(2))
    shift = rng.choice([0, 0, -1, 9])
    target = rng.choice([Y[i.var + shift, j.var], Y[0, i.var * j.extent + j.var + shift]])
    term = rng.choice([left, left * right, left + right])
    return Block((i, j), target, term, (k,), "sum", rng.random() < 0.3)


def test_random_subscripts():
    rng = random.Random(0)
    source = "".join(check(random_block(rng), n=rng.choice([0, 1, 3])) for _ in range(300))
    assert all(form in source for form in ("padded(", "reshape(", "gather(", "scatter(", "_high"))


ROW = (Axis(I, 4),)


@pytest.mark.parametrize(
    ("body", "is_variable"),
    [
        pytest.param(
            [Block(ROW, Y[0, I], X[0, I]), Block(ROW, Y[1, I], SCRATCH[0, I])],
            True,
            id="the source changes",
        ),
        pytest.param(
            [
                Loop((Axis(T, 3),), (Block(ROW, SCRATCH[0, I], X[T, I], (), "sum", True),)),
                Block(ROW, Y[1, I], SCRATCH[0, I]),
            ],
            True,
            id="carried through a loop",
        ),
        pytest.param(
            [Block(ROW, SCRATCH[0, I], X[0, 0]), Block(ROW, Y[1, I], SCRATCH[0, I])],
            True,
            id="one value for all",
        ),
        pytest.param(
            [Block((Axis(I, 2),), SCRATCH[0, I], X[0, I]), Block(ROW, Y[1, I], SCRATCH[0, I])],
            False,
            id="a part is replaced",
        ),
        pytest.param([Block(ROW, Y[1, I], SCRATCH[0, 3 - I])], False, id="read backwards"),
    ],
)
def test_scratch_is_a_variable_only_if_it_is_always_used_whole(body, is_variable):
    source = check(Block(ROW, SCRATCH[0, I], Y[0, I]), *body)
    assert ("np.empty" not in source) == is_variable


def test_grouped_heads_share_their_keys_without_a_copy():
    keys = X[I // 3, J] * Y[I, J]
    assert "gather" not in check(Block((Axis(I, 6),), Y[11, I], keys, (Axis(J, 4),), "sum"))


@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 1e-3), ("float32", 3e-7), ("float64", 1e-14)]
)
def test_erf_is_as_precise_as_its_type(dtype, error):
    sizes = [*np.linspace(0, 7, 9001), *np.geomspace(1e-4, 0.01, 999), math.inf, math.nan]
    x = np.array([sizes, np.negative(sizes)], dtype)
    with np.errstate(invalid="ignore"):
        result = erf(x)
    assert result.dtype == dtype
    np.testing.assert_allclose(result, np.vectorize(math.erf)(x), rtol=error)
