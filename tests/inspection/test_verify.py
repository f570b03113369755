"""`verify` passes what is right, and fails what is wrong at the right place."""

import copy
import json
import math
import sys
from dataclasses import replace

import numpy as np
import onnx_models
import pytest
import tiny_llama
import torch
from targets import on_every_target
from torch import nn

import meshloom as ml
from meshloom.dialects import ccl
from meshloom.dialects.locations import module_paths
from meshloom.dialects.text.module import parse
from meshloom.dialects.tir.kernel import map_blocks
from meshloom.dialects.tir.terms import Apply, transform
from meshloom.driver.reference.deviation import deviation
from meshloom.frontends.graph import Graph
from meshloom.frontends.pytorch import table
from meshloom.frontends.pytorch.table import Rule
from meshloom.inspection.verify import observation
from meshloom.passes.fusion import fuse_kernels
from meshloom.passes.sharding.local_view.lower_to_local_view import LowerGlobalViewToLocalView
from meshloom.tools.meshloom import main

SHARD = {"*.up.weight": "S[0]"}


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 14), act, nn.Linear(14, 8)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


def blocks():
    torch.manual_seed(0)
    model = nn.Sequential(Block(nn.ReLU()), Block(nn.Tanh()), Block(nn.ReLU()))
    return model.eval().requires_grad_(False), (torch.randn(4, 8),)


def overflowing():
    model, inputs = blocks()
    model[2].up.weight *= 1e5
    return model, (inputs[0] * 8,)


@pytest.mark.parametrize(
    ("actual", "wanted", "error"),
    [
        ([1.0] * 99 + [1.5], [1.0] * 100, 0.5),
        ([10.0] + [0.1] * 100, [10.0] + [0.0] * 100, 0.1),
        ([1.0, -math.inf], [2.0, -math.inf], 0.5),
        ([1.0, math.inf], [1.0, 1e30], math.inf),
        ([math.nan], [math.nan], math.inf),
        ([1e-3], [0.0], 1e-3),
        ([3, 4], [3, 5], 1),
        ([], [], 0),
    ],
)
def test_deviation(actual, wanted, error):
    assert deviation(np.array(actual), np.array(wanted)) == pytest.approx(error)


@on_every_target
@pytest.mark.slow_on_mock
def test_the_error_is_that_of_the_real_program(target):
    model, inputs = blocks()
    options = {"mesh": ml.Mesh(tp=3), "shard": SHARD, "precision": "bf16", "target": target}
    verdict = ml.verify(model, inputs, **options)
    with ml.compile(model, inputs, **options) as program:
        error = deviation(program(*inputs).numpy(), model(*inputs).numpy())
    assert verdict and verdict.first is None and verdict.tolerance == 5e-2
    assert verdict.error == pytest.approx(error, rel=1e-3) and error > 1e-4
    assert list(verdict.modules)[:4] == ["0.up", "0.act", "0.down", "0"]
    assert all(1e-4 < each < 5e-2 for each in verdict.modules.values())
    assert verdict.modules["2"] == pytest.approx(error, rel=0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": ml.Mesh(pp=2, tp=2), "shard": SHARD, "microbatches": 2},
        {"mesh": ml.Mesh(tp=2), "memory_limit": 2400},
        {"mesh": ml.Mesh(dp=2, tp=2), "shard": {"input": "S[0], R", "*.up.weight": "R, S[0]"}},
    ],
    ids=["pipeline", "auto", "two axes"],
)
def test_an_overflow_is_located_on_any_mesh(options):
    right = ml.verify(*overflowing(), **options)
    assert right and len(right.modules) == 12 and max(right.modules.values()) < 1e-5
    verdict = ml.verify(*overflowing(), precision="f16", **options)
    assert not verdict and verdict.error == math.inf
    assert (verdict.first.module, verdict.first.op) == ("2.down", "linear")
    assert "test_verify.py:" in verdict.first.source and verdict.modules["2.act"] < 1e-2


@pytest.mark.parametrize("limit", [1 << 26, 300], ids=["one run", "several runs"])
def test_a_wrong_collective_is_located(monkeypatch, limit):
    lower = LowerGlobalViewToLocalView.apply

    def faulty(self, ctx, module):
        lower(self, ctx, module)
        _, second, _ = (op for op in module.walk() if isinstance(op, ccl.AllReduceOp))
        second.reduction = type(second.reduction)("max")

    monkeypatch.setattr(LowerGlobalViewToLocalView, "apply", faulty)
    monkeypatch.setattr(observation, "MAX_ELEMENTS", limit)
    verdict = ml.verify(*blocks(), mesh=ml.Mesh(tp=2), shard=SHARD)
    assert not verdict and verdict.first.module == "1.down" and not verdict.notes
    assert verdict.modules["1.act"] < 1e-5 < 1e-2 < verdict.modules["1.down"]


def test_a_fault_that_observing_hides_still_fails_and_is_located(monkeypatch):
    def without_tanh(block):
        def drop(term):
            return term.args[0] if isinstance(term, Apply) and term.op == "tanh" else term

        return replace(block, value=transform(block.value, drop))

    fused = fuse_kernels.PullProducers._fused

    def faulty(self, op, value):
        call = fused(self, op, value)
        if call and value.has_one_use() and {"1.up", "1.act"} <= set(module_paths(call)):
            kernel = self.kernels.of(call)
            self.kernels._new[call] = replace(kernel, body=map_blocks(kernel.body, without_tanh))
        return call

    monkeypatch.setattr(fuse_kernels.PullProducers, "_fused", faulty)
    verdict = ml.verify(*blocks())
    assert max(verdict.modules.values()) < 1e-5
    assert not verdict and verdict.first.module == "1.act" and "fusion" in verdict.notes[0]


LOCAL = """
tir.func @total(%x: !tir.buffer<[m, WIDTH], f32>) -> (%y: !tir.buffer<[m], f32>) {
  tir.block spatial(i: m) reduce(r: WIDTH) {
    %a = tir.load %x[i, r]
    tir.store REDUCTION %a, %y[i]
  }
}
!x = !relax.tensor<[n, 6], f32>
!y = !relax.tensor<[n], f32>
!columns = !dist.tensor<[n, 6], f32, mesh<tp=2>, "S[1]">
!partial = !dist.tensor<[n], f32, mesh<tp=2>, "P(sum)">
!whole = !dist.tensor<[n], f32, mesh<tp=2>, "R">
func.func @main(%x: !x) -> !y {
  %h = relax.sin %x : !x loc("before")
  %p = relax.call_tir_local_view @total(%h as !columns) : !partial loc("pool")
  %s = ccl.all_reduce sum %p along "tp" : !whole loc("pool")
  %y = relax.tanh %s : !y loc("after")
  func.return %y : !y
}
"""


class Pool(nn.Module):
    def forward(self, x):
        return x.sum(1)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = Pool()

    def forward(self, x):
        return self.pool(x.sin()).tanh()


def local(width, reduction):
    return parse(LOCAL.replace("WIDTH", width).replace("REDUCTION", reduction))


def test_a_local_kernel_is_held_against_its_own_work_on_whole_tensors():
    assert (right := ml.verify(local("k", "sum"))) and not right.notes
    verdict = ml.verify(local("k", "max"))
    assert not verdict and (verdict.first.module, verdict.first.op) == ("pool", "@total")


def test_a_local_kernel_of_fixed_sizes_needs_a_reference():
    assert '@total in "pool" fits only' in ml.verify(local("3", "max")).notes[0]
    inputs, dynamic = (torch.randn(5, 6),), ({0: torch.export.Dim("n")},)
    reference = torch.export.export(Plain(), inputs, dynamic_shapes=dynamic)
    assert (right := ml.verify(local("3", "sum"), inputs, reference=reference)) and not right.notes
    verdict = ml.verify(local("3", "max"), inputs, reference=reference)
    assert not verdict and verdict.first.module == "pool"
    with pytest.raises(ml.Error, match=r'reference: the input "x" must have shape \[5, 6\]'):
        ml.verify(
            local("3", "sum"), reference=torch.export.export(Plain(), inputs), calls=[inputs[0][:2]]
        )


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(2, 4))
        self.head = nn.Linear(4, 3)

    def forward(self, x, at):
        return self.head(self.rows.index_copy_(0, at, x).sum(0) * 4e4)


def test_state_is_carried_from_call_to_call():
    first, second = (torch.ones(1, 4), torch.tensor([0])), (torch.ones(1, 4), torch.tensor([1]))
    model = Remembering().eval()
    assert ml.verify(model, first, precision="f16", calls=[second])
    verdict = ml.verify(model, first, precision="f16", calls=[first, second])
    assert not verdict and (verdict.first.module, verdict.first.call) == ("head", 1)


def test_nan_in_both_is_no_agreement():
    model, (x,) = blocks()
    verdict = ml.verify(model, (x * math.nan,))
    assert not verdict and verdict.first.module == "0.up" and "has NaN too" in verdict.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": math.nan}, "tolerance: expected"),
        ({"tolerance": -1}, "tolerance: expected"),
        ({"seed": -1}, "seed: expected"),
        ({"calls": []}, "calls: the list is empty"),
        ({"calls": [np.zeros((2, 3), np.float32)]}, r'calls\[0\]: the input "x" must have shape'),
        ({"weights": {}}, '"fc1.weight" is missing'),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ml.Error, match=message):
        ml.verify("examples/mlp.mlir", **options)


def test_the_command_fails_past_the_tolerance(tmp_path, capsys):
    model, inputs = overflowing()
    torch.export.save(torch.export.export(model, inputs), path := tmp_path / "model.pt2")
    command = ["verify", str(path), "--precision", "f16"]
    assert main(command) == 1
    out, err = capsys.readouterr()
    assert "2.down  not finite  past" in out and 'first parts at linear in "2.down"' in err
    assert main([*command, "--json"]) == 1
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (found["passed"], found["error"], found["first"]["module"]) == (False, None, "2.down")
    np.save(tmp_path / "x.npy", inputs[0].numpy() / 100)
    assert main([*command, "--input", f"input={tmp_path / 'x.npy'}"]) == 0
    assert "passed: " in capsys.readouterr().out


def test_a_language_model(tmp_path, capsys):
    folder = tiny_llama.save(tmp_path)
    flags = "--mesh", "pp=2,tp=2", "--precision", "f16", "--prompt", "Hello", "--json"
    assert main(["verify", str(folder), *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert 1e-5 < found["modules"]["model.layers.1.mlp.down_proj"] < 1e-2
    assert 1e-5 < found["error"] < 1e-2
    assert found["reference"] == "transformers" and 0 < found["predictions"]["kl"] < 1e-3
    assert ml.verify(folder, [5, 6, 7, 8], mesh=ml.Mesh(tp=2), shard="auto").error < 1e-5


def test_a_fault_of_the_importer_fails_against_pytorch_and_onnx_runtime(monkeypatch):
    emit = Graph.emit

    def faulty(graph, name, *operands, **options):
        return emit(graph, name.replace("tanh", "sin"), *operands, **options)

    monkeypatch.setattr(Graph, "emit", faulty)
    proto = onnx_models.model("g (float[n, 3] x) => (float[n, 3] y) { y = Tanh (x) }")
    for arguments, name in (blocks(), "PyTorch"), ((proto,), "ONNX Runtime"):
        verdict = ml.verify(*arguments)
        assert not verdict and verdict.reference == name and "in the import" in verdict.notes[-1]


def test_onnxs_evaluator_serves_without_onnx_runtime_and_takes_given_weights(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    text = "g (float[n, 3] x) => (float[n, 2] logits) { logits = MatMul (x, w) }"
    proto = onnx_models.model(text, w=onnx_models.normal(3, 2))
    verdict = ml.verify(proto, weights={"w": onnx_models.normal(3, 2, seed=1)})
    assert verdict and verdict.reference == "ONNX's evaluator" and verdict.calls == 5
    assert verdict.predictions.top1 == 1


def test_a_fault_that_needs_another_size_is_found(monkeypatch):
    def of_four(call, x, **_):
        return x.graph.emit("sum", x, axes=(0,)) / 4

    class Mean(nn.Module):
        def forward(self, x):
            return x.mean(0)

    monkeypatch.setitem(table._RULES, "aten.mean.dim", Rule(of_four, {"x": None}, {"dim"}))
    inputs = (torch.rand(4, 3),)
    assert ml.verify(Mean(), inputs)
    assert not ml.verify(Mean(), inputs, dynamic={"x": {0: "n"}})


def test_the_source_model_takes_given_weights_and_is_left_as_it_was():
    model, inputs = Remembering().eval(), (torch.ones(1, 4), torch.tensor([0]))
    before = copy.deepcopy(model.state_dict())
    weights = nn.ModuleDict({"head": nn.Linear(4, 3)}).state_dict()
    for each in model, torch.export.export(model, inputs):
        verdict = ml.verify(each, inputs, weights=weights)
        assert verdict and verdict.reference == "PyTorch" and not verdict.notes
    torch.testing.assert_close(model.state_dict(), before)
    with torch.device("meta"):
        empty = Remembering()
    assert ml.verify(empty, inputs, weights=weights).reference == "PyTorch"


class Shifted(nn.Module):
    """A large offset, which bf16 rounds coarsely, makes up nearly all of its logits' norm."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 30)
        nn.init.normal_(self.head.weight)
        nn.init.constant_(self.head.bias, 2000)

    def forward(self, x):
        return {"logits": self.head(x)}


def test_logits_are_judged_by_what_they_predict():
    torch.manual_seed(0)
    model, inputs = Shifted(), (torch.randn(20, 8),)
    assert ml.verify(model, inputs).predictions.top1 == 1
    verdict = ml.verify(model, inputs, precision="bf16")
    with ml.compile(model, inputs, precision="bf16") as program:
        ours, theirs = (each(*inputs)["logits"].double() for each in (program, model))
    kl = (theirs.softmax(1) * (theirs.log_softmax(1) - ours.log_softmax(1))).sum(1).mean()
    assert not verdict and verdict.error < 1e-2 and "KL divergence" in verdict.summary
    assert verdict.predictions.kl == pytest.approx(kl.item(), rel=1e-3)
    assert verdict.predictions.top1 == (ours.argmax(1) == theirs.argmax(1)).double().mean() < 1
    assert ml.verify(model, inputs, precision="bf16", max_kl=100)
    assert not ml.verify(model.head, inputs, precision="bf16", logits=True)


def test_an_overflow_fails_even_where_the_results_survive_it():
    model = nn.Sequential(nn.Linear(1, 1), nn.Tanh())
    verdict = ml.verify(model, (torch.tensor([1e5]),), precision="f16")
    assert not verdict and verdict.error < 1e-2 and "overflows f16" in verdict.summary
