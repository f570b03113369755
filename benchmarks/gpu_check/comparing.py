"""Comparing a compiled model with eager PyTorch, on one input after another."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

import meshloom as ml
from meshloom.inspection.report import Report

Case: TypeAlias = Callable[[Path], tuple[str, Any]]
"""Given a folder for the evidence of a failure, it returns a line of text and figures for JSON."""

CALLS = 3
"""An eager run, a capture, and a replay."""


class MismatchError(Exception):
    """A result is wrong, and the GPU still works."""


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, y: Tensor) -> Any:
        return self.function(x, y)


def against_eager(
    model: nn.Module,
    calls: Sequence[tuple[Tensor, ...]],
    tolerance: float,
    repeats: int = CALLS,
    on_numpy: bool = False,
    **options: Any,
) -> Case:
    """The calls go from the smallest to the largest, which is the example, so a failure stops at
    the smallest input that shows it. The tolerance is relative to the largest element of a result.

    Meshloom gets the model on the GPU. Eager runs on the CPU, and in f32 for a 16-bit model.
    With `on_numpy`, that target takes its place.
    """

    @torch.no_grad()
    def run(evidence: Path) -> tuple[str, Any]:
        reference: Callable[..., Any] = copy.deepcopy(model).float()
        if on_numpy:
            reference = ml.compile(model, calls[-1], target="numpy", **options)
        worst = 0.0
        example = tuple(x.cuda() for x in calls[-1])
        with ml.compile(copy.deepcopy(model).cuda(), example, target="cuda", **options) as program:
            keep_kernels(program.report, evidence)
            for inputs in calls:
                torch.save(inputs, evidence / "inputs.pt")
                wanted = reference(*(x.float() if x.dtype is torch.bfloat16 else x for x in inputs))
                for number in range(repeats):
                    got = program(*(x.cuda() for x in inputs))
                    where = f"call {number + 1} on {[list(x.shape) for x in inputs]}"
                    worst = max(worst, relative_error(got, wanted, tolerance, where))
        return f"error {worst:.1e}", {"error": worst}

    return run


def keep_kernels(report: Report, evidence: Path) -> None:
    for kernel in report.kernels:
        (evidence / f"{kernel.name}.py").write_text(kernel.source, "utf-8")


def relative_error(got: Any, wanted: Any, tolerance: float, where: str) -> float:
    """The greatest, over the largest element of its result. One above the tolerance is raised."""
    worst, many = 0.0, isinstance(wanted, tuple)
    for number, pair in enumerate(zip(got, wanted, strict=True) if many else [(got, wanted)]):
        ours, theirs = (each.cpu().double() for each in pair)
        if ours.shape != theirs.shape:
            raise MismatchError(f"{where}: result {number} has the shape {list(ours.shape)}")
        scale = float(theirs.nan_to_num(0, 0, 0).abs().max()) or 1
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        errors = torch.where(same, 0, (ours - theirs).abs().nan_to_num(torch.inf) / scale)
        if len(wrong := (errors > tolerance).nonzero()):
            at = tuple(wrong[0].tolist())
            raise MismatchError(
                f"{where}: result {number} has {float(ours[at]):.9g} at {list(at)}, in place of "
                f"{float(theirs[at]):.9g}; {len(wrong)} of {ours.numel()} elements are wrong"
            )
        worst = max(worst, float(errors.max()))
    return worst
