"""Shifts keep the sign, and take their amount modulo the width."""

import numpy as np
import pytest
from targets import on_every_target

import meshloom as ml
from meshloom.dialects.text.module import parse

MODULE = """
tir.func @shifts(%x: !tir.buffer<[n], T>, %by: !tir.buffer<[n], T>) -> (%y: !tir.buffer<[2, n], T>) {
  tir.block spatial(i: n) {
    %value = tir.load %x[i]
    %amount = tir.load %by[i]
    %left = arith.shli %value, %amount : T
    tir.store %left, %y[0, i]
  }
  tir.block spatial(i: n) {
    %value = tir.load %x[i]
    %amount = tir.load %by[i]
    %right = arith.shrsi %value, %amount : T
    tir.store %right, %y[1, i]
  }
}
func.func @main(%x: !relax.tensor<[140], T>, %by: !relax.tensor<[140], T>) -> !relax.tensor<[2, 140], T> {
  %y = relax.call_tir @shifts(%x, %by) : !relax.tensor<[2, 140], T>
  func.return %y : !relax.tensor<[2, 140], T>
}
"""  # noqa: E501


@on_every_target
@pytest.mark.parametrize("bits", [8, 32, 64])
def test_shifts_agree_with_python(target, bits):
    dtype, half = np.dtype(f"int{bits}"), 1 << (bits - 1)
    x = np.random.default_rng(0).integers(-half, half, 140, dtype)
    by = np.arange(-70, 70).astype(dtype)
    with ml.compile(parse(MODULE.replace("T", f"i{bits}")), target=target) as program:
        left, right = np.asarray(program(x, by)).tolist()
    pairs = list(zip(x.tolist(), by.tolist(), strict=True))
    assert left == [((a << b % bits) + half) % (2 * half) - half for a, b in pairs]
    assert right == [a >> b % bits for a, b in pairs]
