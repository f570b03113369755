"""`ml.compile` and `ml.trace`, as a model engineer uses them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny_llama
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import meshloom as ml
from meshloom.dialects.text.module import parse

TP2 = ml.Mesh(tp=2)
EXAMPLE = Path(__file__).parents[2] / "examples" / "mlp.mlir"


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(16, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.fc2(self.fc1(x).relu())


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return MLP().requires_grad_(False)


X = torch.randn(4, 16, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("session", ["thread", "process"])
def test_one_compilation_serves_every_batch(model, session):
    options = {"shard": {"fc1.*": "S[0]"}, "dynamic": {"x": {0: "batch"}}, "session": session}
    with ml.compile(model, (X,), mesh=TP2, target="cpu", **options) as program:
        first = program(X)
        for batch in (1, 3, 300):
            x = torch.randn(16, batch).T
            torch.testing.assert_close(program(x), model(x))
        torch.testing.assert_close(first, model(X))
        assert isinstance(program(x=X.numpy()), np.ndarray)
    with pytest.raises(ml.Error, match="closed"):
        program(X)


@pytest.mark.parametrize("target", ["cpu", "interpret"])
@pytest.mark.parametrize("name", ["num_warps", "np", "i0", "range"])
def test_a_symbol_may_have_a_name_that_generated_code_uses(model, target, name):
    with ml.compile(model, (X,), dynamic={"x": {0: name}}, target=target) as program:
        torch.testing.assert_close(program(X), model(X))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_transformers_model_as_it_is(attention):
    sizes = tiny_llama.CONFIG | {"use_cache": False, "attn_implementation": attention}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()
    ids, shard = torch.randint(100, (2, 7)), {"*.q_proj.weight": "S[0]", "*.up_proj.weight": "S[0]"}
    with ml.compile(llama, (ids,), mesh=TP2, shard=shard, target="cpu") as program:
        torch.testing.assert_close(program(ids).logits, llama(ids).logits)
    assert [collective.kind for collective in program.report.collectives] == ["all_reduce"] * 4


def test_threads_may_compile_at_once(model):
    def run(_):
        with ml.compile(model, (X,), target="cpu") as program:
            return program(X)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(4)))
    torch.testing.assert_close(results, [model(X)] * 4)


def test_log2_is_exact_at_powers_of_two():
    class Exponent(nn.Module):
        def forward(self, x):
            return x.log2()

    exponents = torch.arange(-30.0, 30.0)
    assert ml.compile(Exponent(), (2**exponents,), target="cpu")(2**exponents).equal(exponents)


def test_a_decision_on_a_size_holds_in_every_call():
    class Flagged(nn.Module):
        def forward(self, x):
            return x + int(x.shape[0] == 1)

    program = ml.compile(Flagged(), (X,), dynamic={"x": {0: "n"}}, target="cpu")
    torch.testing.assert_close(program(X[:3]), X[:3])
    with pytest.raises(ml.Error, match="does not accept n = 1"):
        program(X[:1])


def test_a_function_is_not_a_model():
    with pytest.raises(ml.Error, match=r"expected an nn\.Module"):
        ml.compile(lambda x: x, (X,))


@pytest.mark.parametrize(("target", "head"), [("cpu", "define void @"), ("numpy", "def ")])
def test_report(model, target, head):
    with ml.compile(model, (X,), mesh=TP2, shard={"fc1.weight": "S[0]"}, target=target) as program:
        report = program.report
        assert (
            report.weight_bytes == program._session.weight_bytes == [(256 + 16 + 128 + 8) * 4] * 2
        )
    (collective,) = report.collectives
    assert (collective.kind, collective.axis, collective.bytes) == ("all_reduce", "tp", 4 * 8 * 4)
    assert "fc2" in collective.cause
    assert report.placements == {
        "x": "R",
        "fc1.weight": "S[0]",
        "fc1.bias": "S[0]",
        "fc2.weight": "S[1]",
        "fc2.bias": "R",
        "output": "R",
    }
    assert (report.launches, len(report.kernels), report.arena_bytes) == (3, 3, [384, 384])
    assert all(f"{head}{kernel.name}(" in kernel.source for kernel in report.kernels)


def test_a_traced_module_compiles_from_text_and_is_not_changed(model):
    text = str(ml.trace(model, (X,), mesh=TP2, shard={"fc1.weight": "S[0]"}))
    module = parse(text)
    before = str(module)
    with ml.compile(module, weights=model.state_dict(), precision="bf16", target="cpu") as program:
        torch.testing.assert_close(program(X), model(X), atol=0.02, rtol=0)
        assert len(program.report.weight_bytes) == 2
    assert "dist.annotate" in text
    assert str(module) == before


@pytest.mark.parametrize("source", ["file", "meta"])
def test_weights_from_a_checkpoint(model, tmp_path, source):
    save_file(model.state_dict(), path := tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = MLP()
    with ml.compile(
        EXAMPLE if source == "file" else empty, (X,), weights=path, target="cpu"
    ) as program:
        torch.testing.assert_close(program(X), model(X))


def test_a_full_name_beats_a_glob(model):
    shard = {"*.weight": "S[0]", "fc2.weight": "S[1]"}
    with ml.compile(model, (X,), mesh=TP2, shard=shard, target="cpu") as program:
        assert program.report.placements["fc2.weight"] == "S[1]"


def test_a_mesh_with_nothing_sharded_is_a_warning(model):
    with pytest.warns(UserWarning, match="nothing is sharded"):
        ml.compile(model, (X,), mesh=TP2, target="cpu").close()


def test_a_model_without_inputs_gives_torch_tensors():
    class Ones(nn.Module):
        def forward(self):
            return torch.ones(3)

    torch.testing.assert_close(ml.compile(Ones(), (), target="cpu")(), torch.ones(3))


def test_indices_outside_a_table_are_refused():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(6, 2)

        def forward(self, ids, more):
            return self.table(ids) + self.table(more + 1)

    model, ids = Shifted(), torch.tensor([0, 4])
    shard = {"table.weight": "S[0]", "more": "S[0]"}
    with ml.compile(model, (ids, ids.clone()), mesh=TP2, shard=shard, target="cpu") as program:
        with pytest.raises(ml.Error, match='"ids" holds the index -1'):
            program(ids - 1, ids)
        with pytest.raises(ml.Error, match="a computed index holds the index 6"):
            program(ids, ids + 1)
        torch.testing.assert_close(program(ids, ids), model(ids, ids))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": {"fc1.wieght": "S[0]"}}, 'matches no parameter or input\n.*"fc1.weight"'),
        ({"shard": {"fc1.bias": "S[1]"}}, '"fc1.bias": .*there is no dimension 1'),
        ({"shard": {"fc1.bias": "S[0], R"}}, "one entry for each mesh axis"),
        ({"shard": {"fc1.bias": "rows"}}, 'cannot read the placement "rows"'),
        ({"shard": {"fc1.*": "S[0]", "*.bias": "R"}}, 'place "fc1.bias" differently'),
        ({"shard": {"x": "S[0]"}, "mesh": None}, "does not fit the mesh"),
        ({"shard": "best"}, 'expected "auto" or placements'),
        ({"shard": {"output": "auto"}}, "a result needs a placement"),
        ({"memory_limit": "a lot"}, 'text such as "24GiB"'),
        ({"mesh": "tp=2"}, "expected a meshloom.Mesh"),
        ({"precision": "int4"}, 'no precision "int4"'),
        ({"target": "tpu"}, 'no target "tpu"'),
        ({"session": "ssh", "mesh": None}, 'no session "ssh"'),
        ({"weights": 3}, "weights: expected"),
        ({"weights": {"fc1.bias": torch.ones(3)}, "mesh": None}, "fc1.bias"),
        ({"weights": {"fc1.bais": torch.ones(32)}}, 'did you mean "fc1.bias"'),
    ],
    ids=str,
)
def test_misuse_names_its_cause(model, options, message):
    with pytest.raises(ml.Error, match=message):
        ml.compile(model, (X,), **{"mesh": TP2, "target": "cpu"} | options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("missing.mlir", "cannot read missing.mlir"),
        ("model.pb", "must be an .onnx, .mlir"),
        (EXAMPLE, "fc2.bias"),
    ],
    ids=["missing", "other", "weightless"],
)
def test_bad_paths(given, message):
    with pytest.raises(ml.Error, match=message):
        ml.compile(given, target="cpu")


def test_a_wrong_call_leaves_the_program_usable(model):
    with ml.compile(model, (X,), target="cpu") as program:
        for wrong in (X[:2], X.double(), [1.0], None):
            with pytest.raises(ml.Error, match=r"\bx\b"):
                program(wrong)
        torch.testing.assert_close(program(X), model(X))


def test_an_example_needs_no_values(model):
    with ml.compile(model, (X.to("meta"),), target="cpu") as program:
        torch.testing.assert_close(program(X), model(X))
