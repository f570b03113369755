"""The stages, in order. This file imports nothing heavy, so that the parent never touches CUDA."""

from typing import NamedTuple

NO_GPU, RESTART = 3, 4
"""The statuses of a stage that sees no GPU, and of one that has reported a fault."""

TOTAL_SECONDS = 600
"""The limit of a run that names no stage."""


class Stage(NamedTuple):
    """`cases` names a function in cases.py, which is called with `arguments`."""

    seconds: int
    cases: str
    arguments: tuple[str, ...] = ()


_ROWS = {
    "decode-1b": 240,
    "decode-135m": 240,
    "encoder": 120,
    "prefill-8b": 240,
    "decode-8b": 300,
    "batch-1b": 240,
    "generate-1b": 240,
}

STAGES = {
    "kernel": Stage(60, "one_kernel"),
    "ops": Stage(120, "ops"),
    "model": Stage(90, "language_model"),
    "nccl": Stage(120, "two_ranks"),
    "quantised": Stage(90, "quantised_weights"),
    "paged": Stage(120, "paged_attention"),
    "training": Stage(120, "training_step"),
    **{f"benchmark-{row}": Stage(limit, "benchmark", (row,)) for row, limit in _ROWS.items()},
}
