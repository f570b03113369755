"""Large nests that the CPU splits where a comparison of indices changes."""

import pytest
import torch
import torch.nn.functional as F

import meshloom as ml

CASES = {
    "concatenation": (lambda x, w: torch.cat([x, x[..., :5] * 2, -x], -1), 3),
    "reflection": (lambda x, w: F.pad(x, (3, 2, 1, 4), mode="reflect"), 9),
    "roll": (lambda x, w: x.roll(5, 3) + 1, 2),
    "phases": (lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1), 8),
}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(torch.randn(14, 20, 3, 3), requires_grad=False)

    def forward(self, x):
        return self.function(x, self.weight)


@pytest.mark.parametrize("name", CASES)
def test_the_parts_give_the_whole(name):
    function, launches = CASES[name]
    model, x = Function(function).eval(), torch.randn(1, 14, 67, 71)
    with ml.compile(model, (x,), target="cpu") as program:
        torch.testing.assert_close(program(x), model(x))
        assert program.report.launches == launches
