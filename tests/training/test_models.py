"""Whole models follow eager PyTorch step after step, on meshes that divide nothing evenly."""

import runpy
from pathlib import Path

import peft
import tiny_llama
import torch
import transformers as hf
from offline import compile_launch, resources
from targets import on_host, on_triton
from torch import nn
from torch.nn import functional as F
from trained import WithLoss, adamw, batches, follow, mlp, sgd

import meshloom as ml

BY_BATCH = {"x": "S[0]", "y": "S[0]"}


def kinds(report):
    return [each.kind for each in report.collectives]


def tokens(shapes, masked=False):
    torch.manual_seed(2)
    found = []
    for shape in shapes:
        ids = torch.randint(50, shape)
        found.append({"input_ids": ids, "labels": ids.masked_fill(torch.rand(shape) < 0.3, -100)})
        if masked:
            lengths = torch.randint(2, shape[1] + 1, (shape[0], 1))
            found[-1]["attention_mask"] = mask = (torch.arange(shape[1]) < lengths).long()
            ids *= mask
    return found


def llama(**changes):
    torch.manual_seed(0)
    settings = tiny_llama.CONFIG | {"num_hidden_layers": 1, "head_dim": 8} | changes
    return hf.LlamaForCausalLM(hf.LlamaConfig(**settings))


@on_host
def test_an_mlp_on_two_axes(target):
    shard = {"x": "S[0], R", "y": "S[0], R", "net.0.weight": "R, S[0]"}
    report = follow(mlp(), batches(), mesh=ml.Mesh(dp=2, tp=3), shard=shard, target=target)
    assert (
        report.placements["net.2.weight"] == report.placements["net.2.weight:exp_avg"] == "R, S[1]"
    )


@on_triton
def test_a_step_runs_as_triton_kernels(target):
    torch.manual_seed(0)
    follow(WithLoss(nn.Linear(6, 4, bias=False)), batches(2), target=target)


def test_a_convolutional_network_has_the_whole_batchs_statistics():
    torch.manual_seed(0)
    model = WithLoss(
        *(nn.Conv2d(3, 5, 3, padding=1, bias=False), nn.BatchNorm2d(5), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.Conv2d(5, 4, 3, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        loss=F.cross_entropy,
    )
    data = [(torch.randn(5, 3, 10, 10), torch.randint(4, (5,))) for _ in range(3)]
    report = follow(model, data, sgd, mesh=ml.Mesh(dp=3), shard=BY_BATCH, target="cpu")
    assert set(kinds(report)) == {"all_reduce"}


def test_llama_with_uneven_heads_and_batch():
    shard = {"input_ids": "S[0], R", "labels": "S[0], R"}
    shard |= {f"*.{name}_proj.weight": "R, S[0]" for name in ("q", "k", "v", "gate", "up")}
    data = tokens([(3, 7)] * 3)
    report = follow(llama(), data, mesh=ml.Mesh(dp=2, tp=2), shard=shard, max_grad_norm=0.5)
    assert report.placements["model.layers.0.mlp.down_proj.weight"] == "R, S[1]"


def test_bert_with_padding_and_dynamic_sizes():
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 3}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = hf.BertForMaskedLM(
        hf.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes, **dropout)
    )
    data = tokens([(3, 6), (5, 4), (1, 9)], masked=True)
    dynamic = {name: {0: "batch", 1: "seq"} for name in data[0]}
    shard = dict.fromkeys(data[0], "S[0]")
    follow(model, data, mesh=ml.Mesh(dp=2), shard=shard, dynamic=dynamic)


def test_gpt2_fully_sharded():
    torch.manual_seed(0)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 20, "n_layer": 1, "n_head": 2}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **dropout))
    report = follow(model, tokens([(4, 6)] * 3), mesh=ml.Mesh(dp=3), shard={"*": "S[0]"})
    assert {"all_gather", "reduce_scatter"} <= set(kinds(report))


def test_a_mixture_of_experts_with_its_balancing_loss():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    config = hf.MixtralConfig(**sizes, **heads, num_local_experts=3, output_router_logits=True)
    shard = {"input_ids": "S[0]", "labels": "S[0]"}
    model, data = hf.MixtralForCausalLM(config), tokens([(3, 5)] * 2)
    follow(model, data, mesh=ml.Mesh(dp=2), shard=shard)


def test_lora_trains_only_its_adapters():
    settings = peft.LoraConfig(r=2, target_modules=["net.0"], init_lora_weights=False)
    model = peft.get_peft_model(mlp(), settings)
    data = [{"x": x, "y": y} for x, y in batches(2)]
    report = follow(model, data, mesh=ml.Mesh(dp=2), shard=BY_BATCH, target="cpu")
    assert report.state_bytes == [3 * 4 * 2 * (6 + 10)] * 2


def test_the_example_saves_a_model_that_has_learnt_its_text(tmp_path):
    folder = tiny_llama.save(tmp_path / "model", num_hidden_layers=1)
    example = runpy.run_path(Path(__file__).parents[2] / "examples/finetune.py")
    losses = example["finetune"](folder, text := "warp and weft, " * 6, tmp_path / "out", 12, 1e-2)
    ids = torch.tensor([hf.AutoTokenizer.from_pretrained(tmp_path / "out").encode(text[:64])])
    tuned = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert max(losses[-1], tuned(ids, labels=ids).loss) < losses[0] / 4


def test_a_step_compiles_for_a_gpu_and_holds_no_scores():
    class Attending(nn.Linear):
        def forward(self, x, y):
            q = super().forward(x)[:, None]
            mixed = F.scaled_dot_product_attention(q, q, q, dropout_p=0.1, is_causal=True)
            return F.cross_entropy(mixed.flatten(0, 2), y.flatten())

    model, tokens = Attending(64, 64, bias=False, device="meta"), 4096
    batch = torch.randn(2, tokens, 64), torch.randint(64, (2, tokens))
    options = {"optimizer": adamw(model), "precision": "bf16", "microbatches": 2}
    trainer = ml.compile_training(model, batch, target="interpret", **options)
    assert trainer.report.arena_bytes[0] < tokens * tokens
    executable = trainer._run.compiled.description.executable
    launches = {step.kernel.name: step for step in executable.steps}
    (update,) = (step for name, step in launches.items() if "update_parameter" in name)
    assert resources(compile_launch(executable, update))[1] == 0
    assert update.kernel.source.count("tl.store(") == 3
