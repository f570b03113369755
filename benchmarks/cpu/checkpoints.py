"""The language models, as transformers' folders and as llama.cpp's files."""

import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor

from cpu.networks import random_model
from cpu.options import Options


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    options: Options

    def eager(self) -> Any:
        return hf.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)

    def eager_logits(self, tokens: list[int]) -> Tensor:
        """In f32, after each of the last two tokens."""

        def write(path: Path) -> None:
            torch.save(self.eager()(torch.tensor([tokens]), logits_to_keep=2).logits[0], path)

        name = f"{self.name}-{zlib.crc32(repr(tokens).encode()):08x}.pt"
        logits: Tensor = torch.load(self.options.cached(name, write))
        return logits

    def gguf(self, encoding: str) -> Path:
        write = partial(_write_gguf, self.folder, encoding)
        return self.options.cached(f"{self.name}-{encoding}.gguf", write)


def open_checkpoint(name: str, options: Options) -> Checkpoint:
    if name == "smollm2" and not options.tiny:
        files = ["*.json", "model.safetensors"]
        folder = Path(
            snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
        )
    else:
        folder = options.cached(name, partial(_write_random_llama, options))
    return Checkpoint(name, folder, options)


def _write_random_llama(options: Options, folder: Path) -> None:
    """In the shape of Llama-3.2-1B. Its words are the tokens' numbers."""
    vocabulary = options.width(128256)
    model = random_model(
        hf.LlamaForCausalLM,
        hidden_size=options.width(2048),
        intermediate_size=options.width(8192),
        num_hidden_layers=options.width(16),
        num_attention_heads=options.width(32),
        num_key_value_heads=2 if options.tiny else 8,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    model.to(torch.bfloat16).save_pretrained(folder)
    numbers = {str(token): token for token in range(vocabulary)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer: Any = hf.PreTrainedTokenizerFast
    tokenizer(tokenizer_object=words).save_pretrained(folder)


def _write_gguf(folder: Path, encoding: str, path: Path) -> None:
    """Every matrix in that encoding, and no tokenizer.

    The file is only timed, so Q and K are not put in the order that llama.cpp's RoPE expects.
    """
    import gguf

    config, writer = hf.AutoConfig.from_pretrained(folder), gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    with safe_open(folder / "model.safetensors", "pt") as weights:
        for name in weights.offset_keys():
            values = weights.get_tensor(name).float().numpy()
            stored = gguf.GGMLQuantizationType[encoding if values.ndim == 2 else "F32"]
            renamed = names.get_name(name, try_suffixes=[".weight"])
            assert renamed
            writer.add_tensor(renamed, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
