"""Arithmetic that Triton's compiler gets wrong unless asked with care. The interpreter hides it."""

import os
import random

import numpy as np
import pytest
from graphs import Graph, N
from targets import on_triton

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.dialects.text.module import parse

SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "150"))


def run(graph, *results, target):
    inputs = tuple(graph.inputs.values())
    with ml.compile(graph.module(*results), inputs, target=target) as program:
        return program(*inputs)


def same_bits(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


@on_triton
@pytest.mark.parametrize("dtype", [DType.I32, DType.I64], ids=str)
def test_runs_of_negative_integers_divide_towards_minus_infinity(target, dtype):
    g = Graph()
    ramp = g.arange(shape=(4096,), dtype=dtype, start=-64)
    results = [
        g.floor_divide(ramp, g.constant(shape=(), dtype=dtype, values=(n,))) for n in (4, -4)
    ]
    for got, wanted in zip(run(g, *results, target=target), results, strict=True):
        np.testing.assert_array_equal(got, wanted.array)


@on_triton
@pytest.mark.parametrize("dtype", [DType.I8, DType.I64], ids=str)
def test_integer_division_at_its_limits_is_numpys(target, dtype):
    g, (least, greatest) = Graph(), dtype.limits
    values = np.array([least, least + 1, -7, -2, -1, 0, 1, 2, 7, greatest])
    x = g.input("x", 10, 1, dtype=dtype, values=values[:, None])
    y = g.input("y", 9, dtype=dtype, values=values[values != 0])
    quotient = g.floor_divide(x, y)
    np.testing.assert_array_equal(run(g, quotient, target=target), quotient.array)


@on_triton
@pytest.mark.parametrize("seed", range(SEEDS // 50))
def test_random_indices_that_pass_below_zero(target, seed):
    draw = random.Random(seed)

    def quotient():
        inner = f"{draw.choice((1, 1, -1, 2))} * i - {draw.choice((16, 64, 100, 512))}"
        return f"{draw.choice(('floordiv', 'mod'))}({inner}, {draw.choice((2, 4, 4, 8, 6))})"

    subscripts = [f"{quotient()} + {draw.choice((quotient(), 'i'))} + 256" for _ in range(4)]
    buffer, tensor = "!tir.buffer<[4, 1024], f32>", "!relax.tensor<[4, 1024], f32>"
    blocks = "".join(
        f"tir.block spatial(i: 1024) {{ %v = tir.load %x[{n}, {at}] tir.store %v, %y[{n}, i] }}"
        for n, at in enumerate(subscripts)
    )
    text = f"""tir.func @moved(%x: {buffer}) -> (%y: {buffer}) {{ {blocks} }}
        func.func @main(%x: {tensor}) -> {tensor} {{
          %y = relax.call_tir @moved(%x) : {tensor} func.return %y : {tensor} }}"""
    x, names = np.tile(np.arange(1024, dtype=np.float32), (4, 1)), {"floordiv": np.floor_divide}
    wanted = np.array(
        [eval(at, names | {"mod": np.mod, "i": np.arange(1024)}) for at in subscripts]
    )
    with ml.compile(parse(text), target=target) as program:
        np.testing.assert_array_equal(program(x), wanted * ((wanted >= 0) & (wanted < 1024)))


@on_triton
def test_division_and_square_root_are_correctly_rounded(target):
    g, whole = Graph(n=4096), np.arange(1, 4097, dtype=np.float32)
    x, y = g.input("x", N, values=7 * whole), g.input("y", N, values=whole)
    third = g.divide(x, g.constant(shape=(), dtype=DType.F32, values=(3.0,)))
    got = run(g, g.divide(x, y), third, g.sqrt(x), target=target)
    for pair in zip(got, (7 * whole / whole, 7 * whole / 3, np.sqrt(7 * whole)), strict=True):
        same_bits(*pair)


@on_triton
def test_subnormals_and_signed_zeros_are_kept(target):
    g, values = Graph(), np.array([1e-40, -1e-40, -0.0, 0.0, 3e-39], np.float32)
    x = g.input("x", 5, values=values)
    zero, small = (g.constant(shape=(), dtype=DType.F32, values=(c,)) for c in (-0.0, 7e-41))
    results = g.floor(x), g.ceil(x), g.minimum(x, x), g.multiply(x, zero), g.fmod(x, small)
    wanted = (
        np.floor(values),
        np.ceil(values),
        values,
        values * -0.0,
        np.fmod(values, np.float32(7e-41)),
    )
    for pair in zip(run(g, *results, target=target), wanted, strict=True):
        same_bits(*pair)


@on_triton
def test_exp_is_within_two_units_in_the_last_place(target):
    g = Graph()
    y = g.exp(g.input("x", 1000, values=np.linspace(-87, 88, 1000)))
    np.testing.assert_allclose(run(g, y, target=target), y.array, rtol=2**-22)


@on_triton
def test_floats_wrap_into_small_integers_as_in_pytorch(target):
    g = Graph()
    x = g.input("x", 4, values=[-1.5, 200.0, 40_000.0, -70_000.0])
    got = run(g, *(g.cast(x, dtype=dtype) for dtype in (DType.I8, DType.I16)), target=target)
    for each in got:
        np.testing.assert_array_equal(each, x.array.astype(np.int64).astype(each.dtype))
