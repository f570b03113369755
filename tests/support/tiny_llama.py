"""Tiny random language models with a byte tokenizer, and what transformers generates from them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
END_ID = 256
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

# Like SmolLM2's, these heads divide evenly among three workers and not among two.
CONFIG = {
    "vocab_size": END_ID + 1,
    "hidden_size": 72,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": END_ID,
}


def tokenizer() -> transformers.PreTrainedTokenizerFast:
    """One token for each byte, so most characters outside ASCII take several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=END, chat_template=CHAT_TEMPLATE
    )


def save(folder: Path, model_type: str = "llama", seed: int = 18, **changes: Any) -> Path:
    """Saves a two-layer model in f32. `changes` override `CONFIG`. The seed gives clear margins."""
    config = transformers.AutoConfig.for_model(model_type, **CONFIG | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    # With transformers' small initial weights, a tied model would only repeat its last token.
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        values = 1 + noise / 4 if "norm" in name else noise * 1.5 / parameter.shape[-1] ** 0.5
        # Values that bf16 holds exactly keep the narrow precisions close to f32.
        parameter.data = values.bfloat16().float()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def reference(folder: Path, prompt: Sequence[int], count: int) -> tuple[list[int], float]:
    """Transformers' greedy tokens in f32, and the least lead of any over its runner-up."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best, second = torch.cat(output.logits).topk(2).values.T
    return output.sequences[0, len(prompt) :].tolist(), float((best - second).min())
