"""Training steps, against eager PyTorch's."""

import copy
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import meshloom as ml
from gpu_check.comparing import CALLS, MismatchError, keep_kernels, relative_error
from models import Encoder, Shape

_MAX_GRAD_NORM = 1.0


class _Predicting(nn.Module):
    def __init__(self, shape: Shape, length: int) -> None:
        super().__init__()
        self.encoder = Encoder(shape, length)
        self.head = nn.Linear(shape.hidden, shape.vocabulary, bias=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.encoder(tokens)).flatten(0, 1), labels.flatten())


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """With the usual epsilon, Adam would turn a gradient's rounding error into a whole step."""
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)


def check_training(
    shape: Shape, batch: tuple[int, int], precision: str, tolerance: float, evidence: Path
) -> tuple[str, Any]:
    """Each step's loss, and then how far the parameters have moved. Eager trains in f32."""
    torch.manual_seed(0)
    model, batches = (
        _Predicting(shape, batch[1]),
        torch.randint(shape.vocabulary, (CALLS, 2, *batch)),
    )
    torch.save(batches, evidence / "inputs.pt")
    first, own, optimizer = (
        copy.deepcopy(model.state_dict()),
        copy.deepcopy(model),
        _optimizer(model),
    )
    with ml.compile_training(
        own.cuda(),
        tuple(batches[0].cuda()),
        optimizer=_optimizer(own),
        max_grad_norm=_MAX_GRAD_NORM,
        precision=precision,
        target="cuda",
    ) as trainer:
        keep_kernels(trainer.report, evidence)
        for number, inputs in enumerate(batches, 1):
            optimizer.zero_grad()
            (loss := model(*inputs)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRAD_NORM)
            optimizer.step()
            got = trainer.step(*inputs.cuda())
            relative_error(got, loss.detach(), tolerance, f"the loss of step {number}")
        trained = trainer.state_dict()
    errors = {
        name: float(torch.dist(trained[name].cpu(), wanted) / torch.dist(first[name], wanted))
        for name, wanted in model.state_dict().items()
    }
    for name, error in errors.items():
        if not error <= 10 * tolerance:
            raise MismatchError(f"{name} is off by {error:.1e} of how far it should have moved")
    return f"error {max(errors.values()):.1e}", {"error": max(errors.values())}
