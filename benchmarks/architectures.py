"""Compares each causal architecture of transformers with its own uncached logits.

A small random model of each is saved, compiled for two workers, and given a prefill and several
decode steps. With several slots, the cache is paged, and they decode in one batch.
Sizes are shrunk by the names that configs use for them. Nothing is set for one model.
"""

import argparse
import fnmatch
import json
import logging
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto

import meshloom as ml
from meshloom.core.errors import InternalError

VERDICTS = ("passed", "refused", "wrong", "crashed", "unbuilt")
"""An architecture is unbuilt if transformers itself cannot run it at these sizes."""

CAUSAL = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MULTIMODAL = [
    n for n in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if n not in CAUSAL
]
"""The others that write text from images and text."""

TOLERANCE = 2e-4
"""Of the greatest logit."""

WORDS, CONTEXT = 96, 32
_PREFILLS, _DECODED = (5, 3), 4
_LONG_CONTEXT, _LEAD = 64, 27
"""With several slots, the first has so many more tokens: enough for three pages and a full ring."""
_MOST_PARAMETERS = 20_000_000

# The first pattern that matches a key gives its value.
_SIZES = {
    r"(.*_)?vocab_size(_.*)?": WORDS,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_size|embed_dim|word_embed_proj_dim": 32,
    r"hidden_size_per_layer_input|.*_rank|.*_state(_size|_dim)?|state_size": 8,
    r"indexer_kv_heads|index_num_heads": 1,
    r"(num_|n_)?(.*_)?(key_value|kv)_heads(_.*)?|linear_num_key_heads": 2,
    r"mamba_(n_heads|num_heads)|n_mamba_heads": 8,
    r"(num_|n_)(.*_)?heads?|.*_attention_heads|.*_(num|n)_(.*_)?heads": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 4,
    r"(.*_)?head_?dim|mamba_d_head|kv_channels|head_size|d_kv": 8,
    r"mamba_d_ssm": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size)(_.*)?|d_ff|dff|n_inner|lru_width": 32,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"(num_)?experts_per_tok(en)?|moe_topk|moe_top_k|moe_k|top_k_experts": 2,
    r"n_group|num_expert_group|topk_group|(mamba_)?n_groups": 1,
    r"n_shared_experts|first_k_dense_replace": 1,
    r".*_layer_period|num_kv_shared_layers": 2,
    r".*_layer_offset|num_dense_layers|n_(input|recurrent)_layers": 1,
    r"n_output_layers": 0,
    r"(sliding_)?window(_size)?|attention_chunk_size|attention_window_size|index_topk": 4,
    r"indexer_budget|compress_rates|index_pool_size": 4,
    r"indexer_compress_ratio|index_compression|index_num_(local|sink)_tokens": 2,
    r"(mamba_)?chunk_size": 4,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 64,
}
_LAYERS = r"num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|depth|num_blocks"
_NEEDED = r"num_key_value_heads|.*experts.*|head_dim|indexer_.*"
"""These get their size even where the default is to have none."""
_UNDECLARED = {"rope_theta"}
"""A model may read these though its config has no default for them."""

# Configs tie their sizes together in different ways. The first of these that runs is taken,
# if possible one that also runs with its own cache.
_VARIANTS: tuple[dict[str, Any], ...] = (
    {},
    {"num_key_value_heads": 4},
    {"num_key_value_heads": 4, "head_dim": 4},
    {"head_dim": 16},
    {"layer_types": ["conv", "full_attention"]},
    {"head_dim": 16, "index_layers": None, "kv_source_layers": None, "mlp_only_layers": None},
    {"num_key_value_heads": 4, "per_layer_config": {0: {"q_lora_rank": 16}}},
    {"mrope_section": [2, 1, 1]},
    {"mrope_section": [1, 1, 0]},
    {"rope_theta": 1e4, "clip_qkv": 2.0},
    {"default_language": "en_XX"},
    {"rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}}},
    {"hidden_size": 128, "embedding_dim": 128},
)


class Outcome(NamedTuple):
    verdict: str
    message: str = ""


def small_settings(config: Any, layers: int, variant: dict[str, Any]) -> dict[str, Any]:
    """The arguments that make a config like this one small."""
    settings: dict[str, Any] = {key: variant[key] for key in variant.keys() & _UNDECLARED}
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in config.to_dict().items():
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
            own = small_settings(inner, layers, variant)
            settings[key] = {"model_type": inner.model_type} | own
        elif key in variant:
            settings[key] = variant[key]
        elif key == "rope_parameters" and "mrope_section" in variant and value:
            settings[key] = value | variant
        elif re.fullmatch(_LAYERS, key):
            settings[key] = layers
        elif key.endswith("token_id") and isinstance(value, int):
            settings[key] = min(value, WORDS - 1)
        elif key.endswith("_layer_indices") and value is None:
            settings[key] = [1]
        elif size is not None and type(value) is int and value > 0:
            settings[key] = min(size, value)
        elif size is not None and isinstance(value, dict):
            settings[key] = dict.fromkeys(value, size)
        elif size is not None and value is None and re.fullmatch(_NEEDED, key):
            settings[key] = size
        elif isinstance(value, list) and len(value) == depth:
            kinds = [size] if size else [x for n, x in enumerate(value) if x not in value[:n]]
            settings[key] = [kinds[n % len(kinds)] for n in range(layers)]
    return settings | ({"is_decoder": True} if hasattr(config, "is_decoder") else {})


def build(model_type: str, **changes: Any) -> Any:
    """A small model in which no weight is left constant, since that would hide a wrong one.

    A multimodal one is built whole, as its checkpoints are.
    """
    kind = transformers.CONFIG_MAPPING[model_type]
    is_whole = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind.sub_configs
    is_whole = is_whole or model_type in MULTIMODAL
    auto: Any = transformers.AutoModelForImageTextToText
    auto = auto if is_whole else transformers.AutoModelForCausalLM
    failure: Exception | None = None
    first = None
    for layers, variant in product((2, 4), _VARIANTS):
        try:
            config = kind(**small_settings(kind(), layers, variant) | changes)
            with torch.device("meta"):
                if auto.from_config(config).num_parameters() > _MOST_PARAMETERS:
                    raise ValueError("it stays large")
            torch.manual_seed(0)
            model = auto.from_config(config, dtype=torch.float32).eval()
            for weight in model.parameters():
                spread = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.1
                weight.data += torch.randn_like(weight) * spread
            uncached(model, [1, 1, 1])
            first = model if first is None else first
            with torch.no_grad():
                model(input_ids=torch.tensor([[1]]), use_cache=True)
            return model
        except Exception as error:
            failure = failure or error
    if first is None:
        raise ValueError(failure)
    return first


def save(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(WORDS)}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)  # type: ignore[no-untyped-call]


def uncached(model: Any, tokens: Sequence[int]) -> Any:
    with torch.no_grad(), patch.object(torch.Tensor, "topk", _earliest_top_k):
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy()


def _earliest_top_k(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, **_: Any) -> Any:
    """A small indexer gives many keys the same score, and PyTorch leaves their order open."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


def check(
    model_type: str, workers: int = 2, target: Any = "cpu", slots: int = 1, **changes: Any
) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        try:
            save(model := build(model_type, **changes), Path(folder))
        except Exception as error:
            return Outcome("unbuilt", str(error))
        options = {"mesh": ml.Mesh(tp=workers), "target": target, "precision": "f32"}
        options |= {"slots": slots, "context": CONTEXT if slots == 1 else _LONG_CONTEXT}
        try:
            with ml.compile_generator(folder, sampling=False, **options) as ours:
                form = _form(ours.decoder)
                for tokens, got in _steps(ours, slots):
                    wanted = uncached(model, tokens)
                    if not (gap := np.abs(got - wanted).max() / np.abs(wanted).max()) < TOLERANCE:
                        return Outcome("wrong", f"off by {gap:.2g} after {len(tokens)} tokens")
        except ml.Error as error:
            return Outcome("crashed" if isinstance(error, InternalError) else "refused", str(error))
        except Exception as error:
            return Outcome("crashed", f"{type(error).__name__}: {error}")
    return Outcome("passed", form)


def _steps(ours: Any, slots: int) -> Iterator[tuple[list[int], Any]]:
    """A sequence's tokens so far with its logits, after each step."""
    texts = np.random.default_rng(0).integers(3, WORDS - 1, (slots, _LONG_CONTEXT)).tolist()
    # What an earlier sequence has left in the cache must not show.
    ours.prefill(0, texts[0][-_PREFILLS[0] :])
    ours.reset()
    for slot, count in [*[(0, _LEAD)] * (slots > 1), *product(range(slots), _PREFILLS)]:
        end = ours.lengths[slot] + count
        yield texts[slot][:end], ours.prefill(slot, texts[slot][end - count : end])
    for _ in range(_DECODED):
        rows = {slot: texts[slot][: ours.lengths[slot] + 1] for slot in reversed(range(slots))}
        logits = ours.decode({slot: tokens[-1] for slot, tokens in rows.items()})
        yield from zip(rows.values(), logits, strict=True)


def _form(decoder: Any) -> str:
    kinds = ["stepwise"] * (decoder.chunk == 1) + ["growing"] * decoder.growing
    return (" and ".join(kinds) or "fixed") + (", recurrent" if decoder.recurrent else "")


def table(outcomes: dict[str, Outcome], names: Sequence[str]) -> str:
    """The architectures by their form of step, or by the reason for which they are refused."""
    groups: dict[tuple[int, str], list[str]] = {}
    for name, (verdict, message) in sorted(outcomes.items()):
        reason = re.sub(r"^\w+ is not supported[^:]*: ", "", message)
        reason = reason.rpartition("tensors: ")[2].replace(":\n ", ":", 1)
        reason = re.split(r"\n|; |, for seq ", reason)[0]
        label = f"{verdict}: {reason}" if verdict != "unbuilt" else "not built small"
        groups.setdefault((VERDICTS.index(verdict), label), []).append(name)
    rows = [f"| {key[1]} | {len(own)} | {', '.join(own)} |" for key, own in sorted(groups.items())]
    if rest := sorted({*names} - outcomes.keys()):
        rows.append(f"| not measured | {len(rest)} | {', '.join(rest)} |")
    return "\n".join(["| outcome | count | `model_type` |", "| --- | --- | --- |", *rows])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=["*"], help="globs of model types")
    parser.add_argument("--multimodal", action="store_true", help="the other models with images")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--slots", type=int, default=1)
    parser.add_argument("--record", type=Path, help="a JSON file to add the outcomes to")
    parser.add_argument("--resume", action="store_true", help="skip what has passed in the record")
    flags = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    logging.disable()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    known = json.loads(flags.record.read_text()) if flags.record and flags.record.exists() else {}
    outcomes = {name: Outcome(*each) for name, each in known.items()}
    names = MULTIMODAL if flags.multimodal else CAUSAL
    for name in names:
        is_done = flags.resume and name in outcomes and outcomes[name].verdict == "passed"
        if not is_done and any(fnmatch.fnmatch(name, glob) for glob in flags.only):
            outcomes[name] = outcome = check(name, flags.workers, flags.target, flags.slots)
            print(f"{name}: {outcome.verdict}: {outcome.message[:400]}", flush=True)
            if flags.record:
                flags.record.write_text(json.dumps(outcomes, indent=0))
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    print(
        table(outcomes, names), ", ".join(f"{counts[each]} {each}" for each in VERDICTS), sep="\n\n"
    )
    return int(counts["wrong"] + counts["crashed"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
