"""The loop bounds that a mask gives, and the work that it lets a matmul skip."""

import math

import numpy as np
import pytest
import torch
from targets import TRITON

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.sizes import var
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.terms import Buffer, apply, const, index_value, select
from meshloom.driver.reference.evaluator import run_kernel
from meshloom.passes.analysis.masks import visible_range

KEYS = 40
POSITIONS = np.array([0, 1, 7, 8, 23, 39, 50, -3, 2**62, -(2**62)])


def both(*conditions):
    return apply("and", *conditions)


def chunk(index):
    return apply("floordiv", index, 8)


MASKS = {
    "causal": lambda key, at: apply("le", key, at),
    "window": lambda key, at: both(apply("le", 0, at - key), apply("lt", at - key, 5)),
    "negated window": lambda key, at: apply(
        "xor", apply("or", apply("lt", at, key), apply("le", key + 5, at)), 1
    ),
    "band": lambda key, at: apply("le", apply("abs", key - at), 3),
    "chunks": lambda key, at: apply("eq", chunk(key), chunk(at)),
    "two windows": lambda key, at: apply("or", apply("eq", key, at), apply("eq", key + 9, at)),
}


@pytest.mark.parametrize("name", MASKS)
def test_the_bounds_are_the_first_and_the_last_visible_key(name):
    k = KernelBuilder([positions := Buffer("positions", POSITIONS.shape, DType.I64)])

    def bounds(i):
        mask = MASKS[name](index_value(var("key")), positions[i])
        hidden = select(mask, const(1, DType.F32), const(-math.inf, DType.F32))
        return visible_range(hidden, -math.inf, var("key"))

    kernel = k.finish(
        k.compute(
            (len(POSITIONS), KEYS), lambda i: MASKS[name](index_value(i[1]), positions[i[0]])
        ),
        k.compute(POSITIONS.shape, lambda i: bounds(i).first or index_value(0)),
        k.compute(POSITIONS.shape, lambda i: bounds(i).reach),
    )
    for seen, first, reach in zip(*run_kernel(kernel, [POSITIONS], {}), strict=True):
        keys = np.flatnonzero(seen)
        assert all(first <= key < reach for key in keys)
        if len(keys) and keys[0] > 9 and keys[-1] < KEYS - 1 and name != "two windows":
            assert (first, reach) == (keys[0], keys[-1] + 1)


class Padded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = torch.nn.Linear(32, 48), torch.nn.Linear(32, 48)

    def forward(self, x, keep):
        zeroed = self.before(torch.where(keep[:, None], x, 0))
        return zeroed, torch.where(keep[:, None], self.after(x + 1), 7)


@pytest.mark.parametrize("target", ["cpu", "numpy", *TRITON])
def test_rows_that_are_masked_before_or_after_a_matmul(target):
    model, x, rows = Padded().eval(), torch.randn(600, 32), torch.arange(600)
    with ml.compile(model, (x, rows < 0), target=target) as program, torch.no_grad():
        for keep in (rows < 0, rows < 130, (rows > 590) | (rows == 3)):
            torch.testing.assert_close(program(x, keep), model(x, keep))


class Masked(torch.nn.Module):
    def forward(self, q, k, v, mask):
        scores = torch.where(mask, (q @ k.mT).tanh(), 3)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask), scores


def test_a_mask_tensor_skips_only_what_it_hides():
    q, k, v = torch.randn(2, 301, 24), torch.randn(2, 203, 24), torch.randn(2, 203, 24)
    rows, keys = torch.arange(301)[:, None], torch.arange(203)
    masks = [
        keys <= rows,
        keys > rows,
        keys // 70 == rows // 37 % 3,
        (keys == 64) & (rows % 89 == 0),
        (keys < 130).expand(301, -1),
        torch.rand(301, 203) < 0.002,
        keys + rows < 0,
    ]
    with ml.compile(Masked(), (q, k, v, masks[0]), target="cpu") as program:
        for mask in masks:
            torch.testing.assert_close(program(q, k, v, mask), Masked()(q, k, v, mask))


class Positions(torch.nn.Module):
    def forward(self, x, table):
        rows, columns = torch.arange(len(x))[:, None], torch.arange(x.shape[1])
        near = table[(columns - 7) // 2] + table[3 * rows - 5, None].squeeze(-1)
        hashed = (columns * (2**61 + 1) * 4 < 0) | (columns + 3 <= rows) | (rows + 1 < 0)
        return torch.where(hashed, x, near), x + table[columns * columns % 11]


def test_arithmetic_on_positions_keeps_its_values():
    x, table = torch.randn(70, 45), torch.randn(211)
    with ml.compile(Positions(), (x, table), target="cpu") as program:
        torch.testing.assert_close(program(x, table), Positions()(x, table))
