"""`meshloom generate` on a checkpoint with random weights."""

import contextlib
import io
import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor

from meshloom.tools.meshloom import main
from models import NORM_EPSILON, Shape
from settings import DEVICE, Figures, Settings, release_memory
from workloads import CONTEXT, random_tokens, randomized

_NEW_TOKENS = 256


@contextlib.contextmanager
def checkpoint(shape: Shape, dtype: torch.dtype) -> Iterator[str]:
    """The folder of a Llama that never stops, and whose words are the tokens' numbers."""
    config = transformers.AutoConfig.for_model(
        "llama",
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        rms_norm_eps=NORM_EPSILON,
        eos_token_id=None,
    )
    construct = partial(transformers.AutoModelForCausalLM.from_config, config)
    numbers = {str(token): token for token in range(shape.vocabulary)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer: Any = transformers.PreTrainedTokenizerFast
    with tempfile.TemporaryDirectory() as folder:
        randomized(construct, dtype).save_pretrained(folder)
        tokenizer(tokenizer_object=words).save_pretrained(folder)
        release_memory()
        yield folder


def generate(folder: str, prompt: Sequence[int], count: int, settings: Settings) -> Any:
    """Runs the command in this process, and gives the object that it prints."""
    flags = ["--prompt", " ".join(map(str, prompt)), "--max-new-tokens", str(count), "--json"]
    flags += ["--mesh", str(settings.mesh)] if settings.mesh.size > 1 else []
    flags += ["--tune"] if settings.tune else []
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := main(["generate", folder, *flags]):
            raise SystemExit(status)
    return json.loads(output.getvalue())


@torch.no_grad()
def _logits(folder: str, tokens: Sequence[int], count: int, dtype: torch.dtype) -> Tensor:
    """Transformers' logits for each of the last `count` tokens, given those before it."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    before = torch.tensor([tokens[:-1]], device=DEVICE)
    logits: Tensor = model.to(DEVICE)(before, logits_to_keep=count).logits
    return logits[0].float()


def measure_generate(name: str, step_ms: float, settings: Settings) -> Figures:
    """The command's rate up to a full cache, beside that of a decode step of `step_ms`.

    It prints no logits. But if f32 prefers another token than the one that it chose, then one of
    those two logits was off by half their distance, which is compared with transformers' error.
    """
    shape, count = settings.shape(name), settings.count(_NEW_TOKENS)
    prompt = random_tokens(shape, 1, settings.count(CONTEXT) - count)[0].tolist()
    with checkpoint(shape, settings.dtype) as folder:
        result = generate(folder, prompt, count, settings)
        tokens = [*prompt, *result["tokens"]]
        wanted, narrow = (
            _logits(folder, tokens, count, t) for t in (torch.float32, settings.dtype)
        )
    chosen = wanted.gather(1, torch.tensor(result["tokens"], device=DEVICE)[:, None])
    missed = (wanted.amax(1, keepdim=True) - chosen).max() / 2
    rate = result["tokens_per_second"]
    return {
        "meshloom": {
            "tokens/s": rate,
            "share of step": rate * step_ms / 1e3,
            "error": float(missed / wanted.std()),
        },
        "transformers": {"error": float((narrow - wanted).abs().max() / wanted.std())},
    }
