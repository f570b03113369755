"""Merged collectives give what separate ones give, in no more rounds."""

import random

import numpy as np
import pytest
import tiny_llama
import torch
from graphs import Graph, N, check, kinds
from targets import on_every_target
from torch import nn
from xdsl.context import Context

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.dialects.ccl import CollectiveOp
from meshloom.dialects.relax.function import entry_function
from meshloom.dialects.text.module import parse
from meshloom.dialects.verifier import verify
from meshloom.inspection.intermediate_ir import run_module
from meshloom.passes.sharding.merge_collectives import MAX_MERGED, MergeCollectives
from meshloom.tools.meshloom import main

MOVES = {
    "all_reduce": ("P(sum)", "R"),
    "all_gather": ("S[1]", "R"),
    "reduce_scatter": ("P(sum)", "S[1]"),
    "all_to_all": ("S[0]", "S[1]"),
}


@on_every_target
@pytest.mark.parametrize("kind", MOVES)
@pytest.mark.parametrize("n", [0, 5])
def test_uneven_and_symbolic_operands(target, kind, n):
    g, (before, after) = Graph(n=n), MOVES[kind]
    inputs = g.input("a", 4, N), g.input("b", 2, 7, 2), g.input("c", N, 2), g.input("d", 5, 4)
    shard = dict.fromkeys("abcd", before) | {"output": after}
    report = check(g, *inputs, mesh=ml.Mesh(tp=3), shard=shard, target=target)
    assert kinds(report) == [kind]


def test_large_ones_stay_apart():
    g = Graph()
    inputs = [
        g.input(name, size) for name, size in zip("abcd", (3, 20_000, 20_000, 2), strict=True)
    ]
    report = check(g, *inputs, mesh=ml.Mesh(tp=2), shard={"*": "P(sum)", "output": "R"})
    assert sorted(each.bytes for each in report.collectives) == [20, 80_000, 80_000]


def test_more_than_one_kernel_can_pack():
    g = Graph()
    inputs = [g.input(f"x{n}", dtype=DType.F64) for n in range(2 * MAX_MERGED + 1)]
    report = check(g, *inputs, mesh=ml.Mesh(tp=2), shard={"*": "P(sum)", "output": "R"})
    assert [each.bytes // 8 for each in report.collectives] == [len(inputs)]


def test_the_report_names_every_cause():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(64, 3), nn.Linear(64, 5)

        def forward(self, x, y):
            return self.left(x), self.right(y)

    model, inputs = Heads(), (torch.randn(2, 64), torch.randn(2, 64))
    with ml.compile(model, inputs, mesh=ml.Mesh(tp=2), shard={"[xy]": "S[1]"}) as program:
        torch.testing.assert_close(program(*inputs), model(*inputs))
    (merged,) = program.report.collectives
    first, second = merged.cause.split("; ")
    assert ", left, " in first and ", right, " in second


def test_each_microbatch_merges_its_own():
    g = Graph()
    x = g.input("x", 4, 16)
    left, right = (g.relu(g.linear(x, g.weight(name, 8, 16))) for name in "ab")
    result = g.linear(g.multiply(left, right), g.weight("c", 8, 8))
    options = {"stages": {"a": 0, "b": 0, "c": 1}, "microbatches": 2, "shard": {"[ab]": "S[1]"}}
    report = check(g, result, mesh=ml.Mesh(pp=2, tp=2), **options)
    assert [each.bytes for each in report.collectives if each.axis == "tp"] == [2 * 2 * 8 * 4] * 2


def test_a_decoder_is_left_as_it_is(tmp_path, monkeypatch):
    apply, changed = MergeCollectives.apply, []

    def watched(self, context, module):
        before = str(module)
        apply(self, context, module)
        changed.append((str(module) != before, before.count("ccl.") > 4))

    monkeypatch.setattr(MergeCollectives, "apply", watched)
    arguments = ["--prompt", "a", "--max-new-tokens", "1", "--mesh", "tp=2"]
    assert main(["generate", str(tiny_llama.save(tmp_path)), *arguments]) == 0
    assert set(changed) == {(False, True)}


def random_module(seed):
    """Collectives, arithmetic and updates of one state, on values that differ between workers."""
    draw, values, state = random.Random(seed), ["%x"], "%state"
    lines = []
    for number in range(24):
        a, b, name = draw.choice(values), draw.choice([*values, state]), f"%v{number}"
        collective = f'ccl.all_reduce {draw.choice(["sum", "max"])} {b} along "tp"'
        update = f"relax.update {state}, %at, {a} {{axis = 0}}"
        op = draw.choice([collective] * 3 + [f"relax.subtract {a}, {b}"] * 3 + [update])
        lines.append(f"{name} = {op} : !t")
        values, state = (values, name) if op is update else ([*values, name], state)
    types = ", ".join(["!t"] * len(values))
    results = ", ".join(["!t {dist.global = !whole}"] * len(values))
    return parse(f"""
        !t = !relax.tensor<[8], f32>
        !whole = !dist.tensor<[16], f32, mesh<tp=2>, "S[0]">
        builtin.module attributes {{dist.mesh = #dist.mesh<tp=2>, dist.local_view}} {{
          func.func @main(%x: !t {{dist.global = !whole}}, %state: !t {{relax.state = "state"}},
                          %at: !relax.tensor<[8], i64>) -> ({results}) {{
            {" ".join(lines)}
            func.return {", ".join(values)} : {types}
          }}
        }}""")


def count_and_longest_chain(module):
    ops, depth = list(entry_function(module).body.block.ops), {}
    for op in ops:
        needed = [value.owner for value in op.operands]
        needed += [u.operation for n in getattr(op, "updated", ()) for u in op.operands[n].uses]
        depth[op] = max(depth.get(other, 0) for other in needed) + isinstance(op, CollectiveOp)
    return sum(isinstance(op, CollectiveOp) for op in ops), max(depth.values())


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs(seed):
    module, again = random_module(seed), random_module(seed)
    wanted, (_, chain) = run_module(module), count_and_longest_chain(module)
    for each in (module, again):
        MergeCollectives().apply(Context(), each)
    verify(module)
    count, merged_chain = count_and_longest_chain(module)
    assert merged_chain == chain and count <= 2 * chain
    assert str(module) == str(again)
    np.testing.assert_array_equal(run_module(module), wanted)
