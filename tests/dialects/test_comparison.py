"""Structural comparison ignores names and locations, and nothing else."""

import re
from pathlib import Path

import pytest

import meshloom as ml
from meshloom.dialects.text.module import parse, print_module
from meshloom.driver.pass_manager.named_pipelines import CompileForCPU, CompileForCUDA

MLP = (Path(__file__).parents[2] / "examples" / "mlp.mlir").read_text()
KERNELS = """
tir.func @first(%a: !tir.buffer<[m, n], f32>) -> (%b: !tir.buffer<[n], f32>) {
  tir.block spatial(i: n) reduce(k: n) {
    %v = tir.load %a[i, k]
    %zero = arith.constant 0.0 : f32
    %w = arith.addf %v, %zero : f32
    tir.store sum %w, %b[i]
  }
}
// between
tir.func @second(%a: !tir.buffer<[n], f32>) -> (%b: !tir.buffer<[n], f32>) {
  tir.block spatial(i: n) {
    %v = tir.load %a[i]
    tir.store %v, %b[i]
  }
}
// between
!t = !relax.tensor<[4], f32>
func.func @main(%x: !relax.tensor<[6, 4], f32>) -> !t {
  %y = relax.call_tir @first(%x) : !t
  %z = relax.call_tir @second(%y) : !t
  func.return %z : !t
}
"""


def renamed(text, **names):
    text = re.sub(r"([%@])(?!main)([a-z])", r"\1other_\2", text)
    return re.sub(r'(?<![\w."%])\w+\b(?![."])', lambda word: names.get(word[0], word[0]), text)


@pytest.mark.parametrize("lower", [None, CompileForCPU(), CompileForCUDA()], ids=str)
def test_names_and_locations_do_not_count(lower):
    module = lower.lowered(parse(MLP)) if lower else parse(MLP)
    other = renamed(print_module(module), batch="zeta", i="b", j="a", k="aa", i0="z", p0="y")
    assert "batch" not in other and ml.first_difference(module, parse(other, "b.mlir")) is None


def test_the_order_of_kernels_does_not_count():
    first, second, main = KERNELS.split("// between")
    other = renamed(second + first + main, m="n", n="m", i="k", k="i")
    assert ml.first_difference(parse(KERNELS), parse(other)) is None


@pytest.mark.parametrize(
    ("text", "old", "new", "wanted"),
    [
        (MLP, "relax.relu", "relax.exp", "@main > op 3 (%hidden = relax.relu): relax.relu against"),
        (
            MLP,
            "%up, %b1",
            "%b1, %up",
            "@main > op 2 (%biased = relax.add) > operand 0: %up against",
        ),
        (MLP, "%hidden, %w2", "%biased, %w2", "operand 0: %hidden against %biased"),
        (MLP, "f32", "f16", "@main > argument 0 > type: !relax.tensor<[batch, 16], f32> against"),
        (MLP, "batch", "4", "@main > argument 0 > type"),
        (MLP, "fc1.bias", "fc3.bias", "@main > argument 2 > relax.weight"),
        (MLP, "S[0]", "S[1]", "@main > op 0 (%rows = dist.annotate) > sharding"),
        (MLP, "tp=2", "dp=2", "> sharding"),
        (MLP, "  func.return", "  %0 = relax.arange : !relax.tensor<[], i32>\nfunc.return", "op 6"),
        (
            KERNELS,
            "[i, k]",
            "[k, i]",
            "@first > op 0 (tir.block) > op 0 (%v = tir.load) > subscript",
        ),
        (KERNELS, "reduce(k: n)", "reduce(k: m)", "@first > op 0 (tir.block) > reduce"),
        (KERNELS, "constant 0.0", "constant -0.0", "(%zero = arith.constant) > value"),
        (KERNELS, "store sum", "store max", "> combiner"),
        (KERNELS, "%z = relax.call_tir @second(%y)", "%z = relax.exp %y", "@main > op 1"),
    ],
    ids=lambda text: text[:20],
)
def test_the_first_difference_is_named(text, old, new, wanted):
    left, right = parse(text), parse(text.replace(old, new))
    assert wanted in str(ml.first_difference(left, right))
    assert ml.first_difference(right, left) is not None


def test_a_further_function_is_a_difference():
    more = parse(MLP + "func.func private @spare() { func.return }")
    assert str(ml.first_difference(parse(MLP), more)).startswith("the module's end: nothing more")
    assert ml.first_difference(more, parse(MLP)).path == "@spare"
