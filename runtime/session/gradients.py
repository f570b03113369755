"""Results that say they have no gradient, where PyTorch would take them for constants."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from meshloom.core.errors import ExecutionError

_Run = Callable[[Sequence[Any]], Sequence[torch.Tensor]]


class _Inference(torch.autograd.Function):
    @staticmethod
    def forward(run: _Run, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return tuple(run(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: Sequence[torch.Tensor]) -> None:
        ctx.mark_non_differentiable(*(each for each in output if not each.is_floating_point()))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise ExecutionError(
            "a gradient would have to pass through a compiled program, which computes none; "
            "detach() its inputs, or use the model itself there"
        )

    jvp = backward


def refusing_gradients(run: _Run, inputs: Sequence[Any]) -> list[torch.Tensor]:
    return list(_Inference.apply(run, *inputs))  # type: ignore[no-untyped-call]
