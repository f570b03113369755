"""Small work that joins a GEMV's launch gives the same values, for any number of rows."""

import pytest
from graphs import Graph, N, check
from targets import on_triton


@on_triton
@pytest.mark.parametrize("rows", [0, 1, 3, 70])
def test_small_work_on_inputs_takes_no_launch_for_one_row(target, rows):
    g = Graph(n=rows)
    x, other = g.input("x", N, 16), g.input("other", 3)
    angle = g.multiply(g.input("position", N, 1), g.weight("speeds", 4))
    results = g.floor(angle), g.linear(x, g.weight("w", 8, 16)), g.ceil(angle), g.square(other)
    assert check(g, *results, target=target).launches == (1 if rows <= 1 else 2)


@on_triton
def test_a_read_of_state_keeps_its_place(target):
    g = Graph()
    x, total = g.input("x", 1, 8), g.state("total", 1, 8)
    before = g.exp(total)
    after = g.assign(total, x)
    check(g, before, g.linear(after, g.weight("w", 8, 8)), target=target)
