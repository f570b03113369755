"""A mixture of experts at prefill, beside a dense layer of the same FLOPs."""

from collections.abc import Iterator
from functools import partial

import torch
import transformers as hf
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP, Qwen3MoeSparseMoeBlock

import meshloom as ml
from cpu.options import Options
from cpu.results import MESHLOOM, Result, Row, Target, checked_error
from cpu.timing import best_turns, repeated

_EXPERTS, _CHOSEN, _TOKENS = 64, 4, 2048


def _prefill(options: Options) -> Iterator[Result]:
    """Meshloom compiles both. The time of the experts includes their router."""
    width, inner = options.width(1024), options.width(512)
    config = hf.Qwen3MoeConfig(
        hidden_size=width,
        moe_intermediate_size=inner,
        num_experts=_EXPERTS,
        num_experts_per_tok=_CHOSEN,
    )
    sparse = Qwen3MoeSparseMoeBlock(config)
    dense = Qwen3MoeMLP(config, _CHOSEN * inner)  # type: ignore[no-untyped-call]
    for weight in sparse.parameters():
        weight.normal_(0, 0.02)
    x = torch.randn(1, options.length(_TOKENS), width)
    with (
        ml.compile(sparse.eval(), (x,), target="cpu") as program,
        ml.compile(dense.eval(), (x,), target="cpu") as peer,
    ):
        error = checked_error(program(x), sparse(x), 1e-4)
        calls = {MESHLOOM: repeated(partial(program, x)), "dense": repeated(partial(peer, x))}
        yield Result(best_turns(calls, options.rounds), Target(1 / 1.5, ("dense",)), error)


ROWS: dict[str, Row] = {"experts": _prefill}
