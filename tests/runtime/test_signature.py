"""What a call is told about sizes that the model cannot take."""

import pytest
import torch
from torch import nn

import meshloom as ml


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(512))

    def forward(self, x):
        return x + self.table[: x.shape[0]]


def test_a_size_beyond_a_table_is_told_the_most():
    options = {"dynamic": {"x": {0: "seq"}}, "target": "numpy"}
    with ml.compile(Positions().eval(), torch.ones(4), **options) as program:
        assert program(torch.ones(512)).sum() == 1024
        with pytest.raises(ml.Error, match=r"seq = 600: the model needs seq to be at most 512$"):
            program(torch.ones(600))
