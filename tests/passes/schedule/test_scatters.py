"""On Triton, scatters that combine fill the grid, and keep a fixed order."""

import numpy as np
import pytest
import torch
from scheduled_work import scheduled_operations
from targets import on_triton

import meshloom as ml


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, at):
        return self.function(x, at)


@on_triton
@pytest.mark.slow_on_mock
def test_sorted_values_add_in_their_own_order(target):
    """So the bits are those of a plain loop, on either side of the length at which it sorts."""

    def added(x, at):
        return torch.ones(70, 3).index_add(0, at, x.T * 3)

    random, dynamic = np.random.default_rng(0), {"x": {1: "n"}, "at": {0: "n"}}
    example = torch.ones(3, 9), torch.ones(9, dtype=torch.int64)
    with ml.compile(Function(added), example, target=target, dynamic=dynamic) as program:
        for count in (9, 300):
            x, at = random.standard_normal((3, count), "f"), random.integers(0, 60, count) // 2 * 2
            np.add.at(wanted := np.ones((70, 3), "f"), at, x.T * 3)
            np.testing.assert_array_equal(program(torch.tensor(x), torch.tensor(at)), wanted)


def test_a_dynamic_number_of_values_is_sorted_in_about_n_log_n():
    model = Function(lambda x, at: torch.zeros(50_000).index_add(0, at, x))
    example, dynamic = (torch.ones(9), torch.ones(9).long()), {"x": {0: "n"}, "at": {0: "n"}}
    module = ml.trace(model, example, dynamic=dynamic)
    few, many = (scheduled_operations(module.clone(), "cuda", n) / n for n in (1 << 14, 1 << 24))
    assert many < 4 * few


@on_triton
def test_each_row_sorts_its_own_places(target):
    def added(x, at):
        return torch.zeros(2, 40).scatter_add(1, at.flip(1), x.flip(1))

    x, at = torch.randn(2, 260), torch.randint(40, (2, 260))
    with ml.compile(Function(added), (x, at), target=target) as program:
        assert program.report.launches > 3
        assert program(x, at).equal(added(x, at))


@pytest.mark.parametrize(
    "target", ["cpu", "interpret", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_histograms(target):
    def counted(x, at):
        greatest = torch.zeros(5).scatter_reduce(0, at, x, "amax")
        return torch.histc(x, 7, -1, 1.5), torch.histc(at.float(), 3), greatest

    x, at = torch.randn(300), torch.randint(4, (300,))
    x[:3] = torch.tensor([-1, 1.5, 9])
    with ml.compile(Function(counted), (x, at), target=target) as program:
        torch.testing.assert_close(program(x, at), counted(x, at), atol=0, rtol=0)
