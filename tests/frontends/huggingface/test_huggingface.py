"""Finding, checking and importing Hugging Face models, and their default plans."""

import json
import shutil
import subprocess
import sys

import pytest
import tiny_llama
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError, ShardingError
from meshloom.core.mesh import Mesh
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.verifier import verify
from meshloom.frontends.huggingface import (
    CausalModel,
    Tokenizer,
    default_plan,
    import_decoder,
    locate,
)
from meshloom.frontends.huggingface.checkpoint import hub
from meshloom.runtime.weights.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


def read(folder):
    return CausalModel.read(locate(str(folder), print).folder, Checkpoint(folder).names)


def test_the_decoder_has_the_checkpoints_weights_and_a_cache(llama):
    imported = import_decoder(read(llama), 32, DType.BF16)
    verify(imported.module)
    specs = {role: {} for role in ("input", "weight", "state")}
    for parameter in parameters(entry_function(imported.module)):
        specs[parameter.role][parameter.name] = str(spec_of(parameter.value))
    assert specs["input"] == {"tokens": "[1, seq], i64", "positions": "[seq], i64"}
    assert list(specs["state"].values()) == ["[1, 3, 32, 16], bf16"] * 4
    assert specs["weight"].keys() == {*Checkpoint(llama).names, *imported.weights}
    assert imported.weights["model.rotary_emb.inv_freq"][0] == 1
    assert imported.aliases == {"lm_head.weight": "model.embed_tokens.weight"}


def test_a_checkpoint_may_hold_a_tied_weight_under_its_other_name(copy):
    tensors = load_file(copy / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, copy / "model.safetensors")
    assert read(copy).stored.aliases == {"model.embed_tokens.weight": "lm_head.weight"}
    assert default_plan(read(copy), Mesh(tp=2))["lm_head.weight"] == "S[0]"


def test_the_plan_shards_attention_mlp_and_vocabulary(llama):
    plan = default_plan(read(llama), Mesh(dp=1, tp=2))
    kinds = {name.split(".")[-2]: placement for name, placement in plan.items()}
    columns = ["embed_tokens", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"]
    assert kinds == dict.fromkeys(columns, "R, S[0]") | {
        "o_proj": "R, S[1]",
        "down_proj": "R, S[1]",
    }
    assert len(plan) == 1 + 2 * 7
    assert default_plan(read(llama), Mesh(tp=1)) == {}


def test_the_plan_leaves_a_single_kv_head_alone(tmp_path):
    folder = tiny_llama.save(tmp_path, num_key_value_heads=1, tie_word_embeddings=False)
    plan = default_plan(read(folder), Mesh(tp=2))
    assert plan["lm_head.weight"] == plan["model.embed_tokens.weight"] == "S[0]"
    assert not any("k_proj" in name or "v_proj" in name for name in plan)


@pytest.mark.parametrize("mesh", [Mesh(dp=2), Mesh(pp=2, dp=2), Mesh(x=2, y=2)], ids=str)
def test_the_plan_needs_one_tensor_parallel_axis(llama, mesh):
    with pytest.raises(ShardingError, match="one tensor-parallel axis"):
        default_plan(read(llama), mesh)


def test_a_model_without_a_plan_leaves_it_to_the_compiler(tmp_path):
    model = read(tiny_llama.save(tmp_path, "gpt2"))
    assert default_plan(model, Mesh()) == {}
    assert default_plan(model, Mesh(tp=2))["*"] == "auto"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"model_type": "vit", "architectures": None}, "not a causal language model"),
        ({"model_type": "unheard-of"}, "cannot read .*config.json"),
        ({"is_causal": False}, "its attention is not causal"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}, "runs only if you ask"),
    ],
)
def test_refused_configs(copy, changes, message):
    file = copy / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(ModelError, match=message):
        read(copy)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors", "no .safetensors file"),
        ("tokenizer.json", "no tokenizer"),
    ],
)
def test_missing_files(copy, file, message):
    (copy / file).unlink()
    with pytest.raises(ModelError, match=message):
        Tokenizer(locate(str(copy), print).tokenizer)


def test_a_missing_folder(tmp_path):
    with pytest.raises(ModelError, match="there is no folder"):
        locate(str(tmp_path / "absent"), print)


def test_an_unreachable_hub(monkeypatch):
    def download(*args, **options):
        raise errors.LocalEntryNotFoundError("long advice") from ConnectionError("no route")

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(ModelError, match=r'(?s)"owner/model" is not .* in the cache.*no route'):
        locate("owner/model", print)


def test_a_download_reports_its_bytes(llama, monkeypatch):
    def download(name, tqdm_class, **options):
        files, data = tqdm_class(total=3), tqdm_class(total=10, unit="B")
        for bar, step in ((data, 4), (files, 1), (data, 6)):
            bar.update(step)
        return llama

    reports = []
    monkeypatch.setattr(hub, "snapshot_download", download)
    assert locate("owner/model", lambda *report: reports.append(report)).folder == llama
    assert reports == [("download", 4, 10), ("download", 10, 10)]


def test_without_transformers():
    code = "import sys; sys.modules['transformers'] = None; import meshloom.frontends.huggingface"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ModelError: Hugging Face models need transformers" in result.stderr


def test_streamed_text_never_splits_a_character(llama):
    tokenizer, text = Tokenizer(llama), "né 日本 🙂!"
    tokens = [*tokenizer.encode(text), tiny_llama.END_ID]
    assert list(tokenizer.stream(tokenizer.encode("é"), tokens)) == list(text)
    assert list(tokenizer.stream([0], tokens[:2])) == ["n", "\N{REPLACEMENT CHARACTER}"]


@pytest.mark.parametrize(
    ("stops", "pieces"),
    [
        (["éc"], ["a", "", "", "éb", "", "", ""]),
        (["ébéx"], ["a", "", "", "", "", "", "ébéc"]),
        (["c", "béc"], ["a", "", "é", "", "", "", ""]),
        (["c!"], ["a", "", "é", "b", "", "é", "c"]),
    ],
)
def test_what_may_start_a_stop_text_waits(llama, stops, pieces):
    tokenizer = Tokenizer(llama)
    text, (*tokens, last) = tokenizer.continuation([0], stops), tokenizer.encode("aébéc")
    assert [*map(text.add, tokens), text.add(last, is_last=True)] == pieces
    assert text.is_stopped == any(stop in "aébéc" for stop in stops)


@pytest.mark.parametrize(
    ("stop", "text"), [("<|end|>", "ab"), ("b<|end|>c", "a"), ("<|end|>x", "abc"), ("bc", "a")]
)
def test_a_stop_text_may_hold_a_special_token(llama, stop, text):
    tokenizer = Tokenizer(llama)
    continuation, shown = tokenizer.continuation([0], [stop]), ""
    for token in tokenizer.encode("ab<|end|>c"):
        shown += "" if continuation.is_stopped else continuation.add(token)
    assert (shown, continuation.is_stopped) == (text, text != "abc")


def test_an_image_in_a_message_is_refused_by_name(llama):
    content = [{"type": "image", "url": "cat.png"}, {"type": "text", "text": "What is this?"}]
    with pytest.raises(ModelError, match='type "image"; only text'):
        Tokenizer(llama).encode([{"role": "user", "content": content}])


def test_chat_uses_the_template(llama, copy):
    tokenizer = Tokenizer(llama)
    assert tokenizer.encode("hi", chat=True) == tokenizer.encode("[user]hi[assistant]")
    (copy / "chat_template.jinja").unlink()
    with pytest.raises(ModelError, match="no chat template"):
        Tokenizer(copy).encode("hi", chat=True)
