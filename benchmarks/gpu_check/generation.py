"""The generation engine with a paged KV cache, against transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import meshloom as ml
from generating import checkpoint
from gpu_check.comparing import MismatchError, keep_kernels, relative_error
from models import Shape


@torch.no_grad()
def check_engine(
    shape: Shape, dtype: torch.dtype, lengths: Sequence[int], tolerance: float, evidence: Path
) -> tuple[str, Any]:
    """Prompts of these lengths decode alone and together, and are then continued as a server's."""
    prompts = [[(7 * n + length) % shape.vocabulary for n in range(length)] for length in lengths]
    torch.save(prompts, evidence / "inputs.pt")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with (
        checkpoint(shape, dtype) as folder,
        ml.compile_generator(folder, context=2 * max(lengths), slots=len(prompts)) as engine,
    ):
        keep_kernels(engine.report, evidence)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

        def logits(tokens: list[int]) -> Tensor:
            found: Tensor = model(torch.tensor([tokens])).logits[0, -1]
            return found

        def error(got: Any, tokens: list[int]) -> float:
            where = f"the logits after {len(tokens)} tokens"
            return relative_error(torch.from_numpy(got), logits(tokens), tolerance, where)

        held = [list(prompt) for prompt in prompts]
        errors = [error(engine.prefill(slot, tokens), tokens) for slot, tokens in enumerate(held)]
        for token, slots in enumerate(3 * [[0]] + 3 * [list(range(len(held)))]):
            for slot, row in zip(slots, engine.decode(dict.fromkeys(slots, token)), strict=True):
                held[slot].append(token)
                errors.append(error(row, held[slot]))
        engine.reset()
        # Either limit leaves the sampler only the most likely token.
        limits: list[dict[str, Any]] = [{}, {"top_k": 1}, {"top_p": 1e-9}]
        for limit in limits:
            held = [list(prompt) for prompt in prompts]
            for piece in engine.stream(prompts, 3, **limit):
                wanted = logits(tokens := held[piece.prompt])
                if wanted.max() - wanted[piece.token] > 2 * tolerance * wanted.abs().max():
                    raise MismatchError(
                        f"after {len(tokens)} tokens with {limit}, it chose {piece.token} in place "
                        f"of {int(wanted.argmax())}"
                    )
                tokens.append(piece.token)
    return f"error {max(errors):.1e}", {"error": max(errors)}
