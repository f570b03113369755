"""Weights from a checkpoint that is laid out otherwise, through chains in a JSON file."""

import json
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import meshloom as ml
from meshloom.driver import building

HEADS, WIDTH = 3, 12
SHRINKING = iter(range(WIDTH, 0, -1))
X = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(0))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.gate_up = nn.Linear(WIDTH, 16, bias=False)
        self.down = nn.Linear(8, WIDTH)
        self.register_buffer("scale", torch.tensor(0.5, device="cpu"), persistent=False)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        gate, up = self.gate_up(q * k + v).chunk(2, -1)
        return self.down(gate.relu() * up) * self.scale


def build():
    torch.manual_seed(0)
    return nn.Sequential(Layer(), Layer()).eval()


@pytest.fixture(scope="module")
def exported():
    """Its own weights are all wrong."""
    model = build()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return torch.export.export(model, (X,))


def foreign(model):
    for n, layer in enumerate(model):
        by_head = layer.qkv.weight.view(3, HEADS, -1, WIDTH).transpose(0, 1)
        gate, up = layer.gate_up.weight.chunk(2)
        yield f"h.{n}.attn", by_head.reshape(-1, WIDTH).T
        yield f"h.{n}.gate", gate
        yield f"h.{n}.up", up.T
        yield f"h.{n}.down.weight", layer.down.weight.double()
        yield f"h.{n}.down.bias", layer.down.bias[None] / 4


CHAINS = {
    "*.qkv.weight": {
        "from": "h.*.attn",
        "steps": ["transpose", {"step": "reorder_qkv", "heads": HEADS}],
    },
    "*.gate_up.weight": {
        "from": ["h.*.gate", {"from": "h.*.up", "steps": ["transpose"]}],
        "steps": ["concatenate"],
    },
    "*.down.bias": {"from": "h.*.down.bias", "steps": [{"step": "first_row", "times": 4}]},
    "*": "h.*",
}


@pytest.fixture
def write(tmp_path):
    ml.register_step("first_row", lambda w, times: w[0] * times)
    tensors = {name: each.detach().clone().contiguous() for name, each in foreign(build())}

    def write(chains=CHAINS, **changes):
        kept = {name: each for name, each in (tensors | changes).items() if each is not None}
        save_file(kept, tmp_path / "model.safetensors")
        text = chains if isinstance(chains, str) else json.dumps({"parameters": chains}, indent=1)
        (tmp_path / "chains.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return tmp_path / "chains.json"

    return write


@pytest.mark.parametrize(
    ("mesh", "shard", "session"),
    [
        (None, None, None),
        (ml.Mesh(tp=2), {"*.qkv.weight": "S[0]", "*.gate_up.weight": "S[0]"}, "process"),
        (ml.Mesh(tp=5), {"*.weight": "S[1]", "*.bias": "S[0]"}, None),
        (ml.Mesh(pp=2, tp=2), {"*.gate_up.weight": "S[0]"}, None),
    ],
)
def test_one_file_serves_every_sharding(exported, write, mesh, shard, session):
    options = {"mesh": mesh, "shard": shard, "session": session, "target": "cpu"}
    with ml.compile(exported, weights=write(), **options) as program:
        torch.testing.assert_close(program(X), build()(X))


def test_chains_come_before_casts_and_quantising(exported, write):
    precision = ml.Precision("bf16", weights="int8")
    options = {"mesh": ml.Mesh(tp=2), "shard": {"*.gate_up.weight": "S[0]"}, "target": "cpu"}
    results = []
    for weights in write(), build().state_dict():
        with ml.compile(exported, weights=weights, precision=precision, **options) as program:
            results.append(program(X))
    assert torch.equal(*results)


def test_a_name_is_looked_up_at_each_load_and_a_function_runs_once_for_all_workers(exported, write):
    file, calls = write(), []

    @ml.register_step("first_row")
    def in_place(w, times):
        calls.append(w.shape)
        w *= times
        return torch.from_numpy(w[0])

    options = {"mesh": ml.Mesh(tp=4), "shard": {"*.gate_up.weight": "S[0]"}, "target": "cpu"}
    with ml.compile(exported, weights=file, **options) as program:
        torch.testing.assert_close(program(X), build()(X))
    assert calls == [(1, WIDTH)] * 3, "once to learn its result's shape, and once for each bias"


def test_every_fault_is_listed_before_anything_is_compiled(exported, write, monkeypatch):
    monkeypatch.delattr(building, "compile_imported")
    changes = {"h.0.gate": None, "h.0.up": None, "h.1.gate": torch.ones(7, WIDTH)}
    file = write(CHAINS | {"0.qkv.weight": {"from": "h.0.attn", "steps": "flip"}}, **changes)
    data = file.with_name("model.safetensors")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ml.Error) as caught:
        ml.compile(exported, weights=file, target="cpu")
    _, unknown, missing, truncated = str(caught.value).splitlines()
    assert '"0.qkv.weight" cannot be made: there is no step "flip"' in unknown
    assert missing.endswith('cannot be made: "h.0.gate" is missing; "h.0.up" is missing')
    assert '"1.gate_up.weight" cannot be made: "h.1.up" is truncated' in truncated


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda w, times: w, r'"0.down.bias" is f32 \[1, 12\], but must have shape \[12\]'),
        (lambda w: w, '"0.down.bias" cannot be made: the step "first_row" failed: TypeError'),
        (lambda w, times: None, "must return one array, not a NoneType"),
        (lambda w, times: w[0, : next(SHRINKING)], "must not depend on the val"),
    ],
)
def test_a_function_that_misbehaves(exported, write, function, message):
    ml.register_step("first_row", function)
    with pytest.raises(ml.Error, match=message):
        ml.compile(exported, weights=write(), target="cpu")


@pytest.mark.parametrize(
    ("chains", "message"),
    [
        ('{"parameters": {},}', "is not JSON: .* line 1"),
        ("[" * 100_000, "is not JSON"),
        ('{"fc1.weight": "w"}', "expected chains such as"),
        ('{"parameters": {"*": "a", "*": "b"}}', r'"\*" is given twice'),
        ('{"parameters": {}, "checkpoint": "no.bin"}', "no.bin is missing"),
        ({"*.qkv.wieght": "w"}, r'matches no parameter\n  did you mean "\*.qkv.weight"'),
        ({"0.down.*": "a", "*wn.bias": "b"}, 'both match "0.down.bias"'),
        ({"0.down.bias": "h.*"}, r"has a \* for which"),
        ({"*": {"form": "w"}}, 'no field "form"'),
        ({"*": {"from": ["a", "b"]}}, "a step that joins them"),
        ({"*": {"steps": [["cast", "f16"]]}}, "a step is a name"),
        ({"*": {"steps": ["transpose"] * 1000}}, "at most 64 steps"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_that_is_no_chains(exported, write, chains, message):
    with pytest.raises(ml.Error, match=message):
        ml.compile(exported, weights=write(chains), target="cpu")


@pytest.mark.parametrize("name", ["embed.weight", "head.weight"])
def test_a_chain_under_either_name_of_a_tied_weight_beats_the_checkpoint(tmp_path, name):
    model = nn.Sequential()
    model.embed, model.head = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    model.head.weight = model.embed.weight
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    (file := tmp_path / "c.json").write_text(
        json.dumps({"parameters": {name: {"steps": "transpose"}}})
    )
    with ml.compile(model, (X[:, :4],), weights=file, target="cpu") as program:
        torch.testing.assert_close(
            program(X[:, :4]), X[:, :4] @ model.head.weight @ model.head.weight
        )


def test_a_checkpoint_that_leaves_out_a_parameter_is_not_passed_over_in_silence(exported, tmp_path):
    state = build().state_dict()
    torch.save(state, file := tmp_path / "model.pt")
    with warnings.catch_warnings(action="error"):
        ml.compile(exported, weights=file, target="cpu").close()
    del state["1.down.bias"]
    torch.save(state, file)
    with pytest.warns(UserWarning, match='lacks "1.down.bias"; the model\'s own are used'):
        ml.compile(exported, weights=file, target="cpu").close()


@pytest.mark.parametrize(("name", "function"), [("cast", np.abs), (np.abs, None), ("abs", 3)])
def test_a_step_that_cannot_be_registered(name, function):
    with pytest.raises(ml.Error, match="step"):
        ml.register_step(name, function)
