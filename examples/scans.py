"""One recurrence, written step by step and as an associative scan."""

import numpy as np

import meshloom as ml
from meshloom import builder as mb

g = mb.Graph()
decay, x = g.input("decay", ("time", 64)), g.input("x", ("time", 64))


def step(state, items):
    state = items[0] * state + items[1]
    return state, state  # The next state, and this step's output.


def combine(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


_, stepped = mb.scan(step, mb.broadcast(g.constant(0.0), shape=(64,)), (decay, x))
_, combined = mb.associative_scan(combine, (decay, x))
with ml.compile(g.finish(stepped, combined)) as program:
    np.testing.assert_allclose(*program(*np.random.rand(2, 100, 64).astype("f")), rtol=1e-5)
