"""The error of each precision on real checkpoints, beside `torch.autocast`'s."""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import meshloom as ml

_MODELS: dict[str, tuple[str, Any]] = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
    "gpt2": ("openai-community/gpt2", transformers.AutoModelForCausalLM),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
}
_NARROW = {"f16": torch.float16, "bf16": torch.bfloat16}
_QUANTIZED = {
    "int8": ml.Precision("bf16", weights="int8"),
    "int8/64": ml.Precision("bf16", weights="int8", group_size=64),
    "fp8": ml.Precision("bf16", weights="fp8"),
    "int4": ml.Precision("bf16", weights="int4"),
}
_TOKENS = 80


class _First(nn.Module):
    """A language model's logits, or an encoder's last hidden state."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        first: Tensor = self.model(input_ids=tokens, use_cache=False)[0]
        return first


def _error(found: Tensor, wanted: Tensor) -> float:
    """The median, over tokens, of the error's norm by the f32 result's."""
    return float(((found.float() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median())


def _perplexity(logits: Tensor, tokens: Tensor) -> float:
    loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    return math.exp(loss)


def _divergence(found: Tensor, wanted: Tensor) -> float:
    """The mean KL divergence of the predictions, which is steadier than perplexity."""
    ours, theirs = found.float().log_softmax(-1), wanted.log_softmax(-1)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def _as_ggml(weight: Tensor, bits: int) -> Tensor:
    """Rounded as in llama.cpp's Q4_0 or Q8_0: an f16 scale for each 32 elements of a row."""
    blocks = weight.reshape(-1, 32)
    top = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    scales = top / -8 if bits == 4 else top.abs() / 127
    levels = (blocks / scales).nan_to_num().round().clamp(max=2 ** (bits - 1) - 1)
    return (levels * scales.half()).reshape(weight.shape)


def _q4_0(model: _First) -> _First:
    """A copy with the weights of a Q4_0 file. Its output layer has 8 bits, where some have 6."""
    rounded = copy.deepcopy(model)
    for name, layer in rounded.named_modules():
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(_as_ggml(layer.weight, 8 if name.endswith("lm_head") else 4))
        elif isinstance(layer, transformers.Conv1D):
            layer.weight.copy_(_as_ggml(layer.weight.T, 4).T)
    return rounded


@torch.no_grad()
def _measure(key: str, choices: list[str]) -> None:
    name, kind = _MODELS[key]
    texts = Path(__file__).with_name("texts.txt").read_text("utf-8").strip().split("\n\n")
    rows = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    tokens = torch.tensor([row[:_TOKENS] for row in rows])
    model = _First(kind.from_pretrained(name, dtype=torch.float32)).eval()
    wanted, exported = model(tokens), torch.export.export(model, (tokens,))
    wide_bytes = sum(weight.nbytes for weight in model.parameters())
    for choice in choices:
        with ml.compile(exported, precision=_QUANTIZED.get(choice, choice)) as program:
            found = program(tokens)
        error, share = _error(found, wanted), program.report.weight_bytes[0] / wide_bytes
        line = f"{key:8} {choice:8} bytes {share:.3f}  error {error:.2e}"
        if choice in _NARROW:
            with torch.autocast("cpu", _NARROW[choice]):
                peer = _error(model(tokens), wanted)
            line += f"  autocast {peer:.2e}  ratio {error / peer:.2f}"
        if kind is transformers.AutoModelForCausalLM:
            ours, theirs = _perplexity(found, tokens), _perplexity(wanted, tokens)
            line += f"  perplexity {ours:.3f}, f32 {theirs:.3f} ({ours / theirs - 1:+.2%})"
            line += f"  KL {_divergence(found, wanted):.4f}"
            if choice == "int4":
                peer = _perplexity(logits := _q4_0(model)(tokens), tokens)
                line += f"  Q4_0 {peer / theirs - 1:+.2%}, error {_error(logits, wanted):.2e}"
                line += f", KL {_divergence(logits, wanted):.4f}"
        if left := program.report.left_as_floats:
            line += f"  floats: {', '.join(left)}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*_NARROW, *_QUANTIZED]
    parser.add_argument("--models", nargs="+", choices=list(_MODELS), default=list(_MODELS))
    parser.add_argument("--precisions", nargs="+", choices=choices, default=choices)
    flags = parser.parse_args()
    for key in flags.models:
        _measure(key, flags.precisions)


if __name__ == "__main__":
    main()
