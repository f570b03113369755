"""Rows of whole models in f32: two checkpoints, and a few layers of each model family."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from cpu.forward import Forward, measure_forward
from cpu.options import Options
from cpu.results import Result, Row, Target

_BEST_OF_ALL = Target(1, ("eager", "torch.compile", "onnxruntime"))
_VOCABULARY = 4096


class _FirstOutput(nn.Module):
    """A transformers model, from these inputs to its logits or its last hidden state."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        result: Tensor = self.model(**dict(zip(self.names, inputs, strict=True)))[0]
        return result


def _minilm(options: Options) -> Iterator[Result]:
    model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    ids = torch.randint(1000, 20000, (8, options.width(128)))
    work = Forward(
        _FirstOutput(model, "input_ids", "attention_mask", "token_type_ids"),
        (ids, torch.ones_like(ids), torch.zeros_like(ids)),
        lambda: Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
    )
    yield measure_forward(work, _BEST_OF_ALL, options)


def _resnet50(options: Options) -> Iterator[Result]:
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    side = options.length(224)
    work = Forward(_FirstOutput(model, "pixel_values"), (torch.randn(1, 3, side, side),))
    onnx = partial(options.cached, "resnet-50.onnx", work.export)
    yield measure_forward(replace(work, onnx=onnx), _BEST_OF_ALL, options)


def random_model(kind: Any, **settings: object) -> Any:
    """The weights repeat one stretch of noise, since drawing a billion numbers takes long."""
    with no_init_weights():
        model = kind(kind.config_class(**settings))
    model.tie_weights()
    noise = torch.randn(1_000_003)  # A prime, so that rows differ
    for name, weight in model.named_parameters():
        inputs = weight.shape[-1] if "experts" in name else math.prod(weight.shape[1:])
        is_gain = weight.ndim == 1 and name.endswith("weight")
        values = noise.roll(int(torch.randint(len(noise), ()))) / max(inputs, 64) ** 0.5 + is_gain
        for part in weight.data.view(-1).split(len(noise)):
            part.copy_(values[: len(part)])
    return model.eval()


class _Family(NamedTuple):
    """`widths` are the settings that `--tiny` shrinks, and `inputs` are shapes."""

    kind: Any
    widths: dict[str, int]
    settings: dict[str, object]
    inputs: dict[str, tuple[int, ...]]


def _widths(hidden: int, inner: int) -> dict[str, int]:
    return {"hidden_size": hidden, "intermediate_size": inner}


def _decoder(kind: Any, hidden: int, inner: int, heads: int, kv_heads: int, **more: int) -> _Family:
    settings = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, **more}
    return _Family(kind, _widths(hidden, inner), _TEXT | settings, _PROMPT)


_LAYERS: dict[str, object] = {"num_hidden_layers": 2}
# With so few layers, the real vocabulary's matmul would be most of the work.
_TEXT = _LAYERS | {"vocab_size": _VOCABULARY, "use_cache": False}
_PROMPT: dict[str, tuple[int, ...]] = {"input_ids": (1, 128)}
_IMAGE: dict[str, tuple[int, ...]] = {"pixel_values": (1, 3, 224, 224)}

# Llama-3.2-1B, Qwen2.5-0.5B, Qwen3-0.6B, Mixtral-8x7B, ResNet-50, and the others' base sizes
FAMILIES = {
    "llama": _decoder(hf.LlamaForCausalLM, 2048, 8192, 32, 8),
    "qwen2": _decoder(hf.Qwen2ForCausalLM, 896, 4864, 14, 2),
    "qwen3": _decoder(hf.Qwen3ForCausalLM, 1024, 3072, 16, 8, head_dim=128),
    "mixtral": _decoder(hf.MixtralForCausalLM, 4096, 14336, 32, 8, num_hidden_layers=1),
    "gpt2": _Family(hf.GPT2LMHeadModel, {"n_embd": 768}, _TEXT, _PROMPT),
    "bert": _Family(hf.BertModel, _widths(768, 3072), _TEXT, {"input_ids": (4, 128)}),
    "t5": _Family(
        hf.T5ForConditionalGeneration,
        {"d_model": 768, "d_ff": 3072, "d_kv": 64},
        _TEXT | {"num_layers": 2, "num_heads": 12},
        _PROMPT | {"decoder_input_ids": (1, 32)},
    ),
    "vit": _Family(hf.ViTForImageClassification, _widths(768, 3072), _LAYERS, _IMAGE),
    "resnet": _Family(hf.ResNetForImageClassification, {}, {"depths": [1, 1, 1, 1]}, _IMAGE),
    "whisper": _Family(
        WhisperEncoder,
        {"d_model": 512, "encoder_ffn_dim": 2048},
        {"encoder_layers": 2, "encoder_attention_heads": 8},
        {"input_features": (1, 80, 3000)},
    ),
    "wav2vec2": _Family(
        hf.Wav2Vec2ForCTC, _widths(768, 3072), _LAYERS, {"input_values": (1, 48000)}
    ),
}


def _random_input(name: str, shape: tuple[int, ...], options: Options) -> Tensor:
    """`--tiny` shortens sequences. A configuration fixes the size of an image or a spectrogram."""
    shape = (shape[0], options.width(shape[1])) if len(shape) == 2 else shape
    return torch.randint(_VOCABULARY, shape) if name.endswith("ids") else torch.randn(shape)


def _family(family: _Family, options: Options) -> Iterator[Result]:
    widths = {name: options.width(size) for name, size in family.widths.items()}
    model = _FirstOutput(random_model(family.kind, **widths, **family.settings), *family.inputs)
    inputs = tuple(_random_input(name, shape, options) for name, shape in family.inputs.items())
    yield measure_forward(Forward(model, inputs), Target(0.7, ("eager",)), options)


ROWS: dict[str, Row] = {
    "models/minilm": _minilm,
    "models/resnet-50": _resnet50,
    **{f"families/{name}": partial(_family, family) for name, family in FAMILIES.items()},
}
