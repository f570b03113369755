"""Checkpoints as people download them: each file is applied or refused, and none is skipped."""

import errno
import json
import shutil

import numpy as np
import peft
import pytest
import tiny_llama
import torch
import transformers
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

import meshloom as ml
from meshloom.frontends.huggingface import locate, locate_config
from meshloom.frontends.huggingface.checkpoint import hub
from meshloom.llm.pretrained import Pretrained
from meshloom.runtime.weights.checkpoint import Checkpoint

PROMPT = [40, 69, 76, 76, 79]
GPT2 = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 18}
EXPERTS = ["experts.down_proj", "experts.gate_up_proj"]
SQUARE_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 72}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 269060552\n"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


def opened(folder, **options):
    return Pretrained(locate(str(folder), print, **options))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


def adapt(base, folder, **options):
    """Saves an adapter in which every tensor counts, and gives PEFT's model with it."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.data = weight.data + torch.randn_like(weight) / 8
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"use_rslora": True, "target_modules": "all-linear"}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.self_attn\.v_proj": 20}}),
        ("llama", {"use_dora": True, "target_modules": ["q_proj", "down_proj"]}),
        ("llama", {"target_modules": ["embed_tokens", "o_proj"], "layers_to_transform": None}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "gate.weight"]}),
        ("gpt_oss", {"target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 2}}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    ],
)
def test_an_adapter_merges_to_what_peft_computes(llama, tmp_path, model_type, options):
    sizes = GPT2 if model_type == "gpt2" else SQUARE_EXPERTS
    base = llama if model_type == "llama" else tiny_llama.save(tmp_path / "b", model_type, **sizes)
    theirs, ours = adapt(base, tmp_path / "lora", **options), opened(tmp_path / "lora")
    config = transformers.AutoConfig.from_pretrained(base, tie_word_embeddings=False)
    merged = transformers.AutoModelForCausalLM.from_config(config).eval()
    names = ours.outline.names.items()
    merged.load_state_dict({n: torch.tensor(ours.weights[key].read()) for n, key in names})
    for weight in (ours.weights[key] for _, key in names):
        inner = weight.piece([[range(1, size)] for size in weight.shape]).read()
        np.testing.assert_allclose(inner, weight.read()[(np.s_[1:],) * inner.ndim], atol=1e-6)
    ids = torch.tensor([PROMPT])
    torch.testing.assert_close(merged(ids).logits, theirs(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_may_have_the_checkpoints_names(tmp_path):
    """These lack the prefix. The square layer is transposed, and the embedding is tied."""
    base = tiny_llama.save(tmp_path / "base", "gpt2", **GPT2)
    adapt(base, lora := tmp_path / "lora", target_modules=r".*(attn\.c_proj|wte)")
    ours = opened(lora)
    wanted = {name: np.array(ours.weights[key].read()) for name, key in ours.outline.names.items()}
    for file in base / "model.safetensors", lora / "adapter_model.safetensors":
        tensors = {key.replace("transformer.", ""): x.clone() for key, x in load_file(file).items()}
        file.unlink()
        save_file(tensors, file)
    ours = opened(lora)
    for name, key in ours.outline.names.items():
        np.testing.assert_array_equal(ours.weights[key].read(), wanted[name], name)


def test_an_adapter_in_the_models_folder_is_sharded_with_the_weights(llama, copy):
    wanted = adapt(llama, copy, target_modules="all-linear")(torch.tensor([PROMPT])).logits[0, -1]
    options = {"context": 8, "sampling": False, "mesh": ml.Mesh(tp=2), "target": "cpu"}
    with ml.compile_generator(copy, **options) as model:
        np.testing.assert_allclose(model.prefill(0, PROMPT), wanted.detach(), atol=1e-4)
    with pytest.raises(ml.Error, match="has an adapter of its own"):
        opened(copy, adapter=str(copy))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "only LORA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication = "),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"an_option_of_tomorrow": True}, "an_option_of_tomorrow"),
        ({"r": 5}, "for a rank of 5"),
        ({"use_rslora": "false"}, "use_rslora is true or false"),
        ({"use_dora": True}, "not .*magnitude_vector"),
    ],
)
def test_an_adapters_option_is_refused_by_name(llama, tmp_path, changes, message):
    adapt(llama, tmp_path)
    edit(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(ml.Error, match=message):
        opened(llama, adapter=str(tmp_path))


def test_an_adapters_tokenizer_may_be_in_an_older_format(llama, tmp_path):
    adapt(llama, tmp_path)
    assert locate(str(llama), print, adapter=str(tmp_path)).tokenizer == llama
    (tmp_path / "vocab.json").write_text(json.dumps({"<|endoftext|>": 0, "a": 1, "b": 2}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    settings = {"tokenizer_class": "GPT2Tokenizer", "chat_template": "b{{ messages[0].content }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert opened(llama, adapter=str(tmp_path)).tokenizer.encode("a", chat=True) == [2, 1]


def test_an_adapter_needs_its_own_base(llama, tmp_path):
    adapt(llama, lora := tmp_path / "lora")
    assert locate_config(str(lora), print) == llama
    shallow = tiny_llama.save(tmp_path / "shallow", num_hidden_layers=1)
    with pytest.raises(ml.Error, match=r'for another model: this has no "model.layers.1.\*"'):
        opened(shallow, adapter=str(lora))
    edit(lora / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(ml.Error, match=r"is only a LoRA adapter for .*gone"):
        opened(lora)
    with pytest.raises(ml.Error, match="not a PEFT adapter"):
        opened(llama, adapter=str(shallow))


def test_weights_that_the_model_does_not_use_are_named(copy):
    add_tensors(copy, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert opened(copy).outline.unused == []
    edit(copy / "config.json", num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r'does not use .*: "model.layers.1.\*"$'):
        opened(copy)


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv", "lora_A.default.weight"])
def test_what_would_change_a_weight_is_not_skipped(copy, name):
    add_tensors(copy, {f"model.layers.0.mlp.up_proj.{name}": torch.ones(1)})
    with pytest.raises(ml.Error, match=f'{name}", but its config does not say how'):
        opened(copy)


def test_the_config_may_name_the_file_of_weights(copy):
    name, tensors = "model.norm.weight", load_file(copy / "model.safetensors")
    save_file(tensors | {name: -tensors[name]}, copy / "tuned.safetensors")
    edit(copy / "config.json", transformers_weights="tuned.safetensors")
    assert np.array_equal(opened(copy).weights[name].read(), -tensors[name])
    for file, message in ("lost.safetensors", "has no lost"), ("../x.safetensors", "is outside"):
        edit(copy / "config.json", transformers_weights=file)
        with pytest.raises(ml.Error, match=message):
            opened(copy)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_git_lfs_pointer_says_so(copy, file):
    (copy / file).write_text(POINTER)
    with pytest.raises(ml.Error, match=f"{file} is a Git LFS pointer.*git lfs pull"):
        opened(copy)


def test_a_gguf_file_says_so(tmp_path):
    (file := tmp_path / "model-q4.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(64))
    for attempt in (lambda: opened(file), lambda: opened(tmp_path), lambda: Checkpoint(file)):
        with pytest.raises(ml.Error, match=r"model-q4\.gguf is a GGUF file"):
            attempt()


@pytest.fixture
def offline_cache(llama, tmp_path, monkeypatch):
    """The Hub's cache as transformers leaves it, and the client's own code without a network."""
    from huggingface_hub import _snapshot_download as client
    from huggingface_hub import constants

    commit, repository = "ab" * 20, tmp_path / "models--owner--model"
    snapshot = shutil.copytree(llama, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    names = [*(file.name for file in snapshot.iterdir()), "trainer_state.json"]
    tree = {name: client.TreeCacheEntry(size=1, blob_id=commit) for name in names}
    client.write_tree_cache(str(repository), commit, tree)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    download = client.snapshot_download
    monkeypatch.setattr(
        hub, "snapshot_download", lambda *a, **k: download(*a, **k, local_files_only=True)
    )
    return snapshot


def test_offline_needs_only_what_transformers_does(offline_cache):
    assert locate("owner/model", print).checkpoint == offline_cache / "model.safetensors"
    (offline_cache / "model.safetensors").unlink()
    with pytest.raises(ml.Error, match='only a part of "owner/model" is in the cache'):
        locate("owner/model", print)


def test_all_files_come_from_the_commit_of_the_revision(llama, tmp_path, monkeypatch):
    (snapshot := tmp_path / ("c0" * 20)).mkdir()
    revisions = []

    def download(name, revision, allow_patterns, **options):
        revisions.append(revision)
        for file in (file for pattern in allow_patterns for file in llama.glob(pattern)):
            shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert locate("owner/model", print, "v2").checkpoint.is_file()
    assert revisions == ["v2", snapshot.name]
    with pytest.raises(ml.Error, match='local folder, which has no revision "v2"'):
        locate(str(llama), print, "v2")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "there is no model"),
        (errors.RevisionNotFoundError, 'no branch, tag or commit "v2"'),
        (errors.LocalEntryNotFoundError("404"), 'commit "v2" of "owner/model" is not in the cache'),
        (OSError(errno.ENOSPC, "No space left on device"), "the disk is too full"),
        (ConnectionResetError("peer closed"), "broke off; run this again"),
    ],
)
def test_a_failed_download_says_why(monkeypatch, kind, message):
    def download(*args, **options):
        raise kind.__new__(kind) if isinstance(kind, type) else kind

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(ml.Error, match=message):
        locate("owner/model", print, "v2")
