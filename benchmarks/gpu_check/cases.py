"""The cases of each stage, by name. To add a stage, write a function here and list it in stages.py.

With `tiny`, sizes stop below those that take a mock long.
"""

import contextlib
import io
import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import meshloom as ml
from gpu_check.comparing import Case, Function, MismatchError, against_eager
from gpu_check.learning import check_training
from meshloom.core.quantization import ROUNDED
from models import SHAPES, Decoder

_BF16, _F32 = torch.bfloat16, torch.float32
_TINY = replace(SHAPES["tiny"], layers=1)


def _random(*shape: int, dtype: torch.dtype = _F32) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def one_kernel(tiny: bool) -> dict[str, Case]:
    calls = [(_random(1000), _random(1000).flip(0))]
    return {"add": against_eager(Function(torch.add), calls, 0)}


def _integers(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    ramp = torch.arange(x.shape[1], device=x.device) - 64
    return (x + ramp) // y, x % y, ramp // 4, ramp % 4


def _exact(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    return x / y, (y / y).trunc(), (x * 500).floor().square().sqrt(), (x * 1e-40).ceil()


def _functions(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    return x.exp() + y.tanh() + x.erf() + y.sin() + x.abs().log(), F.silu(x) * F.gelu(y)


def _reductions(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    return x.softmax(-1), x.softmax(0), F.layer_norm(y, y.shape[-1:]), x.argmax(-1), y.cumsum(-1)


def _indexing(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    places = x.topk(5).indices
    return places, y.gather(1, places), x.scatter_add(1, places, y[:, :5])


def _attention(x: Tensor, y: Tensor) -> Tensor:
    q, k = (torch.unflatten(each, -1, (-1, 64)).transpose(0, 1)[None] for each in (x, y))
    return F.scaled_dot_product_attention(q, k, k.flip(-1), is_causal=True)


def ops(tiny: bool) -> dict[str, Case]:
    """The row counts reach each schedule: GEMV, one tile of rows, and TMA with persistent tiles."""
    counts, width = ((1, 5, 70), 128) if tiny else ((1, 5, 70, 1100), 1024)

    def over_rows(
        function: Callable[[Tensor, Tensor], Any], tolerance: float, dtype: torch.dtype = _F32
    ) -> Case:
        calls = [(_random(n, width), _random(n + 1, width)[1:]) for n in counts]
        if not dtype.is_floating_point:
            calls = [(100 * x, torch.where(y < 0, -1, 1) + 5 * y) for x, y in calls]
        typed = [(x.to(dtype), y.to(dtype)) for x, y in calls]
        rows = {"x": {0: "n"}, "y": {0: "n"}}
        return against_eager(Function(function), typed, tolerance, dynamic=rows)

    def matmul(tolerance: float, dtype: torch.dtype) -> Case:
        weight = _random(4 * width, width, dtype=dtype)
        calls = [(_random(n, width, dtype=dtype), weight) for n in counts]
        return against_eager(Function(F.linear), calls, tolerance, dynamic={"x": {0: "n"}})

    images = [(_random(2, 16, 9, 9), _random(16, 16, 3, 3))]
    return {
        "matmul-bf16": matmul(1e-2, _BF16),
        "attention-bf16": over_rows(_attention, 2e-2, _BF16),
        "integer-division": over_rows(_integers, 0, torch.int64),
        "exact-floats": over_rows(_exact, 0),
        "functions": over_rows(_functions, 1e-6),
        "reductions": over_rows(_reductions, 1e-5),
        "indexing": over_rows(_indexing, 1e-6),
        "matmul-f32": matmul(1e-5, _F32),
        "convolution": against_eager(Function(F.conv2d), images, 1e-5),
    }


def _decoding(dtype: torch.dtype, tolerance: float, tiny: bool, **options: Any) -> Case:
    """Token after token, so all but two steps replay the CUDA graph over a growing KV cache."""
    torch.manual_seed(0)
    shape = replace(SHAPES["135m"], layers=2, heads=18, kv_heads=6, vocabulary=1000)
    model = Decoder(_TINY if tiny else shape, 1, 256).eval().to(dtype)
    steps = range(4 if tiny else 150)
    calls = [(torch.tensor([[7 * n % 200]]), torch.tensor([n])) for n in steps]
    return against_eager(model, calls, tolerance, repeats=1, **options)


def language_model(tiny: bool) -> dict[str, Case]:
    return {"f32": _decoding(_F32, 1e-4, tiny), "bf16": _decoding(_BF16, 4e-2, tiny)}


def two_ranks(tiny: bool) -> dict[str, Case]:
    warnings.filterwarnings("ignore", ".*workers share")
    options = {"mesh": ml.Mesh(tp=2), "shard": Decoder.SHARDED, "devices": [0]}
    return {"one-gpu": _decoding(_F32, 1e-4, tiny, session="process", **options)}


def quantised_weights(tiny: bool) -> dict[str, Case]:
    """Against the same weights, quantised alike, on the NumPy target."""

    def case(weights: Any) -> Case:
        precision = ml.Precision("f32", weights=weights)
        return _decoding(_F32, 1e-4, tiny, on_numpy=True, precision=precision)

    return {name: case(name) for name in ROUNDED}


def paged_attention(tiny: bool) -> dict[str, Case]:
    """The prompts end before, at and after the end of a page, and the last takes two chunks."""
    from gpu_check.generation import check_engine

    if tiny:
        return {"bf16": partial(check_engine, _TINY, _BF16, (3, 15), 4e-2)}
    # Such a vocabulary is reduced in chunks.
    shape, lengths = replace(SHAPES["135m"], layers=2), (3, 15, 70, 600)
    return {
        "f32": partial(check_engine, shape, _F32, lengths, 1e-4),
        "bf16": partial(check_engine, shape, _BF16, lengths, 4e-2),
    }


def training_step(tiny: bool) -> dict[str, Case]:
    if tiny:
        return {"bf16": partial(check_training, _TINY, (2, 8), "bf16", 1e-2)}
    shape = replace(SHAPES["bert"], layers=2, vocabulary=2000)
    return {
        "f32": partial(check_training, shape, (4, 128), "f32", 1e-4),
        "bf16": partial(check_training, shape, (4, 128), "bf16", 1e-2),
    }


def benchmark(row: str, tiny: bool) -> dict[str, Case]:
    def run_row(evidence: Path) -> tuple[str, Any]:
        import run

        # Such a peer would flatter Meshloom.
        warnings.filterwarnings("error", "torch.compile ran without its CUDA graph")
        with (
            (evidence / "log.txt").open("w", encoding="utf-8") as log,
            contextlib.redirect_stderr(log),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            # `generate` is held against the decode step, whose peers have a stage of their own.
            peers = ["--no-compile"] * row.startswith("generate")
            run.main([row, "--json", *peers, *(["--tiny", "--runs", "1"] if tiny else [])])
        report = json.loads(output.getvalue())
        (evidence / "report.json").write_text(output.getvalue(), "utf-8")
        if report["failed"]:
            raise RuntimeError(report["failed"][row])
        if report["wrong"]:
            raise MismatchError(f"the answer is out of line with the peers': {report['rows'][row]}")
        systems = report["rows"][row].items()
        times = (f"{name} {each['ms']:.3f} ms" for name, each in systems if "ms" in each)
        targets = (
            f"{each['figure']} {each['measured']:.2f} ({each['target']}: {each['verdict']})"
            for each in report["targets"]
        )
        return "; ".join((*times, *targets)), report

    return {row: run_row}
