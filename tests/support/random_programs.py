"""Seeded PyTorch source with views, writes in place, buffers and odd sizes.

Each statement is run as it is drawn, and dropped if eager PyTorch refuses it. Values stay small
integers, so every result is exact.
"""

import copy
import random

import torch
from torch import nn

COLUMNS = 6
VIEWS = [
    *("{x}.t()", "{x}.transpose(0, -1)", "{x}[{i}]", "{x}[..., {i}]", "{x}[{i}:]", "{x}[:{j}]"),
    *("{x}[..., {i}::2]", "{x}[:]", "{x}[None]", "{x}.view(-1)", "{x}.detach()", "{x}.data"),
    *("{x}.diagonal({i})", "{x}.chunk(2, -1)[{i}]", "{x}.unbind(-1)[{i}]", "{x}.narrow(-1, 1, 2)"),
    *("{x}.unfold(-1, 2, {j})", "{x}.expand(2, *{x}.shape)", "{x}.unflatten(-1, (2, -1))"),
    *("{x}.contiguous()", "{x}.reshape(-1)", "{x}.flatten()", "{x}.t().contiguous()"),
    *("{x}.float()", "{x}.movedim(0, -1)", "{x}.as_strided((2, 2), (1, 2))", "{x}.squeeze(-1)"),
]
FRESH = [
    *("{x}.clone()", "{x} + {j}", "{x} - {y}", "{x} * 1", "{x}.sum(0)", "{x}.flip(-1)"),
    *("{x}.cumsum(-1)", "torch.cat([{x}, {y}])", "{x}.roll(1, -1)", "torch.zeros_like({x})"),
    *("torch.where({x} > 0, {x}, {y})", "{x}[..., at]", "{x}.long().float()"),
]
WRITES = [
    *("{x} += {j}", "{x}.mul_(-1)", "{x}.zero_()", "{x}.copy_({y}.clone())", "{x}.relu_()"),
    *("{x}[{i}] = {y}.sum() % 7", "{x}[..., {i}] += 1", "{x}[:] = {y}.clone()", "{x}.fill_({j})"),
    *("{x}[..., at] = {y}.sum() % 5", "{x}[at] = {j}", "{x}.masked_fill_({x} > 1, -{j})"),
    *("{x}.sub_({y}.sum(0) % 3)", "torch.add({y}.clone(), 1, out={x}.view_as({y}))"),
    *("{x}.index_add_(-1, at, {x}[..., :2].clone())", "{x}.index_fill_(0, at, {j})"),
    *("{x}.index_copy_(0, at, {x}[:2] + {j})", "{x}.clamp_(max={j})", "{x}[{x} < 0] = {j}"),
]
ASSIGNMENTS = [
    *("{b} = {b} + {x}.sum() % 3", "{b} = {b}.flip(0)", "{b} = ({x}.sum() % 4).repeat({b}.shape)"),
    "self.first, self.inner.first = self.inner.first.clone(), self.first.clone()",
]
BUFFERS = ["self.first", "self.second", "self.inner.first"]


class Program(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.lines = nn.Module(), []
        self.register_buffer("first", torch.zeros(3, COLUMNS))
        self.register_buffer("second", torch.arange(5.0))
        self.inner.register_buffer("first", torch.zeros(3, COLUMNS))

    @property
    def source(self):
        return "\n    ".join(["def forward(self, x, at):", "v0 = x * 1", *self.lines])

    def ending(self, *lines):
        """A copy, with these lines at the end of its `forward`."""
        other, names = copy.deepcopy(self), {"torch": torch}
        other.lines += lines
        exec(other.source, names)
        other.__class__ = type("Drawn", (Program,), {"forward": names["forward"]})
        return other


def inputs(seed, rows, is_transposed=False):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randint(-3, 4, (rows, COLUMNS), generator=generator).float()
    at = torch.randperm(3, generator=generator)[:2]
    return x.t().contiguous().t() if is_transposed else x, at


def draw(seed, rows, length=9):
    choices, program, names = random.Random(seed), Program(), ["v0"]
    while len(program.lines) < length:
        (kind,) = choices.choices([VIEWS, FRESH, WRITES, ASSIGNMENTS], [8, 2, 6, 1])
        x, y = (choices.choice([*names, *names[-2:] * 2, *BUFFERS]) for _ in range(2))
        i, j, b = choices.choice([0, 1, -1]), choices.randint(1, 3), choices.choice(BUFFERS)
        line, made = choices.choice(kind).format(x=x, y=y, i=i, j=j, b=b), []
        if kind in (VIEWS, FRESH):
            made = [f"v{len(names)}"]
            line = f"{made[0]} = {line}"
        try:
            program.ending(line)(*inputs(seed, rows))
        except (RuntimeError, IndexError, TypeError):
            continue
        program.lines.append(line)
        names += made
    kept = choices.sample(names, min(len(names), 3)) + BUFFERS
    return program.ending(f"return {', '.join(f'{name} + 0' for name in kept)}")
