"""Makes SmolLM2 overflow in f16, and has calibration repair it on two workers."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import meshloom as ml

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "A compiler translates a program from one language into another, and keeps its meaning.",
    "The river rose overnight, and by morning the lower fields were under a foot of water.",
    "To make the dough, mix flour, salt and warm water, and then leave it to rest for an hour.",
]


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lm = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.lm(tokens, use_cache=False).logits


model = Logits().eval().requires_grad_(False)
# The function stays the same, but two matmuls get operands that are 8,192 times larger.
for layer in 7, 20:
    model.lm.model.layers[layer].mlp.up_proj.weight *= 2**13
    model.lm.model.layers[layer].mlp.down_proj.weight /= 2**13

tokenizer = AutoTokenizer.from_pretrained(NAME)
*batches, unseen = (tokenizer(text, return_tensors="pt").input_ids[:, :16] for text in TEXTS)
shard = {"*.[qkv]_proj.weight": "S[0]", "*.gate_proj.weight": "S[0]"}

for precision in "f16", ml.Precision("f16", calibrate=batches, tolerance=1e-2):
    with ml.compile(model, unseen, mesh=ml.Mesh(tp=2), shard=shard, precision=precision) as program:
        try:
            error = program(unseen) - (wanted := model(unseen))
            print(f"error on another text: {error.norm() / wanted.norm():.1e}")
        except ml.Error as refusal:
            print(refusal)
        for kept in program.report.kept_wide:
            print(f"  {kept.module} stays in f32: {kept.reason}")
