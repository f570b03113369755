"""What PyTorch has no counterpart of, against differences of its compiled forward pass in f64."""

import numpy as np
from gradients import assert_slope, module_gradients

import meshloom as ml
from meshloom import builder as mb


def check(write, dynamic=None, **shapes):
    g, random = mb.Graph(), np.random.default_rng(0)
    module = g.finish(*write(*(g.input(name, shape, "f64") for name, shape in shapes.items())))
    values = {
        name: random.standard_normal([dynamic if isinstance(n, str) else n for n in shape])
        for name, shape in shapes.items()
    }
    with ml.compile(module, target="numpy") as forward:

        def reference(given):
            return forward(*given.values())

        cotangents = [random.standard_normal(each.shape) for each in reference(values)]
        found = module_gradients(module, list(values.values()), cotangents, list(values))
        for name in values:
            own = {name: values[name]}
            assert_slope(
                {name: found[name]}, lambda x: reference(values | x), own, cotangents, 1, 1e-6
            )


def test_attention_with_a_soft_cap_and_sinks():
    def write(q, k, v, mask, sinks):
        y = mb.attention(q, k, v, mask, sinks, scale=0.7, softcap=2.0, causal=True)
        return y, mb.sum(y, axes=(0,))

    check(write, q=(4, 5, 3), k=(2, 5, 3), v=(2, 5, 2), mask=(5, 5), sinks=(4,))


def test_a_recurrence_of_any_length():
    def write(x, start, weight):
        def step(state, item):
            return mb.tanh(state @ weight + item), state * item

        return mb.scan(step, start, x)

    check(write, 7, x=("time", 2, 3), start=(2, 3), weight=(3, 3))


def test_an_op_of_ones_own():
    @mb.op(precision="never")
    def windowed_energy(k, x, taps):
        shape = (x.shape[0] // 2,)
        sums = k.reduce("sum", shape, taps.shape, lambda i, r: x[2 * i[0] + r[0]] * taps[r])
        return sums, k.scan(shape, 0, lambda i: mb.exp(sums[i]))

    check(windowed_energy, x=(11,), taps=(3,))
