"""Tensors of more than 2^31 elements, which 32-bit offsets would wrap around in."""

import numpy as np
import pytest
from offline import compile_all
from targets import on_every_target, on_triton

import meshloom as ml
from meshloom import builder as mb
from meshloom.core.executable import Launch
from meshloom.dialects.text.module import parse
from meshloom.driver.building import build_executable

ROWS, COLUMNS = 65_537, 32_768
WIDE = {"convert-tir-to-tile.wide-indices": True}

TABLE = f"""
func.func @main(%at: !relax.tensor<[1], i64>, %row: !relax.tensor<[1, {COLUMNS}], i8>,
                %wanted: !relax.tensor<[2], i64>,
                %table: !relax.tensor<[{ROWS}, {COLUMNS}], i8> {{relax.state = "table"}})
    -> !relax.tensor<[2, {COLUMNS}], i8> {{
  %new = relax.update %table, %at, %row {{axis = 0}} : !relax.tensor<[{ROWS}, {COLUMNS}], i8>
  %rows = relax.take %new, %wanted : !relax.tensor<[2, {COLUMNS}], i8>
  return %rows : !relax.tensor<[2, {COLUMNS}], i8>
}}
"""


@on_every_target
@pytest.mark.slow_on_mock
def test_the_last_row_of_a_large_table_is_written_and_read(target):
    row = np.random.default_rng(0).integers(1, 100, (1, COLUMNS), np.int8)
    with ml.compile(parse(TABLE), target=target) as program:
        found = program(np.array([ROWS - 1]), row, np.array([0, ROWS - 1]))
    np.testing.assert_array_equal(found, np.concatenate([0 * row, row]))


@on_every_target
def test_a_row_whose_index_passes_32_bits_in_a_small_kernel(target):
    """Fusion leaves no large tensor, but the slice still starts at element 2^31."""
    g = mb.Graph()
    x, y = g.input("x", (ROWS, 1)), g.input("y", (1, COLUMNS))
    flat = mb.reshape(x + y, shape=(ROWS * COLUMNS,))
    module = g.finish(mb.slice(flat, shape=(8,), axis=0, start=2**31 - 4))
    rows, columns = np.arange(ROWS, dtype="f"), np.arange(COLUMNS, dtype="f")
    with ml.compile(module, target=target) as program:
        found = program(rows[:, None], columns[None])
    np.testing.assert_array_equal(found, [*rows[-2] + columns[-4:], *rows[-1] + columns[:4]])


@pytest.mark.parametrize("tokens", [1, 256])
def test_only_the_kernels_of_a_large_weight_are_wide_and_they_compile(tokens):
    g = mb.Graph()
    x, w = g.input("x", (tokens, COLUMNS), "bf16"), g.weight("w", (ROWS, COLUMNS), "bf16")
    executable = build_executable(g.finish(mb.linear(x, w), mb.exp(x)), "cuda")
    (weight,), kernels = executable.weights, compile_all(executable)
    launches = [step for step in executable.steps if isinstance(step, Launch)]
    assert {weight.tensor in each.tensors for each in launches} == {False, True}
    for each in launches:
        assert each.kernel.wide == (weight.tensor in each.tensors)
        lines = kernels[each.kernel.name].asm["ttir"].splitlines()
        strides = [line for line in lines if "arith.muli" in line]
        assert strides and all(("i64" in line) == each.kernel.wide for line in strides)


@on_triton
@pytest.mark.slow_on_mock
def test_a_symbolic_size_needs_the_option(target):
    g = mb.Graph()
    x = g.input("x", ("n", COLUMNS), "i8")
    module = g.finish(mb.take(x, g.input("at", (1,), "i64")))
    table, at = np.zeros((ROWS, COLUMNS), np.int8), np.array([ROWS - 1])
    table[-1] = 7
    with ml.compile(module, target=target) as program:
        with pytest.raises(ml.Error, match=r"\[65537, 32768\].*wide-indices=true"):
            program(table, at)
        assert not program(table[:3], at * 0).any()
    with ml.PassContext(config=WIDE), ml.compile(module, target=target) as program:
        np.testing.assert_array_equal(program(table, at), table[-1:])
