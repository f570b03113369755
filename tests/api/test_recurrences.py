"""The builder's recurrences, against loops in NumPy."""

import numpy as np
import pytest

import meshloom as ml
from meshloom import builder as mb


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_carries_a_tuple_along_any_axis(reverse):
    g = mb.Graph()
    x, start = g.input("x", (3, "time")), g.input("start", (3,))

    def step(state, item):
        return (state[1], mb.tanh(state[0] + item)), state[0] * item

    last, outputs = mb.scan(step, (start, start * 2), x, axis=-1, reverse=reverse)
    with ml.compile(g.finish(*last, outputs), target="cpu") as program:
        for length in (0, 1, 20):
            x, start = np.random.default_rng(0).random((3, length), "f"), np.ones(3, "f")
            state, wanted = (start, start * 2), np.empty_like(x)
            for t in range(length)[:: -1 if reverse else 1]:
                state, wanted[:, t] = (state[1], np.tanh(state[0] + x[:, t])), state[0] * x[:, t]
            for pair in zip(program(x, start), (*state, wanted), strict=True):
                np.testing.assert_allclose(*pair, rtol=1e-5)


@pytest.mark.parametrize("target", ["cpu", "numpy"])
def test_a_combiner_that_does_not_commute_across_chunks(target):
    """It keeps the last value that was marked, and its position."""
    g = mb.Graph()
    marks, x = g.input("marks", ("n",), "i64"), g.input("x", ("n",))

    def combine(earlier, later):
        return tuple(mb.where(later[0] > 0, b, a) for a, b in zip(earlier, later, strict=True))

    with ml.compile(g.finish(*mb.associative_scan(combine, (marks, x))), target=target) as program:
        marks, x = np.zeros(1700, np.int64), np.arange(1700, dtype="f")
        marks[[3, 511, 512, 1600]] = 3, 511, 512, 1600
        for found in program(marks, x):
            np.testing.assert_array_equal(found, np.maximum.accumulate(marks))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda state, x: state + x, "a step gives a pair"),
        (lambda state, x: ((state, x), None), "gives 2 tensors for a state of 1"),
        (lambda state, x: (mb.sum(x, axes=(0,)), None), r"the state <\[3\], i64> becomes"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(step, message):
    g = mb.Graph()
    with pytest.raises(ml.Error, match=message):
        mb.scan(step, g.input("start", (3,), "i64"), g.input("x", (5, 3), "i64"))
