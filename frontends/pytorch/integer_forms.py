"""Decompositions that round integers at the same steps as PyTorch's kernels for the CPU do.

PyTorch's own decompositions of these ops compute in f32 and round once, and so can differ by 1.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size

_Decomposition = Callable[..., Tensor]


def exact_linspace(usual: _Decomposition) -> _Decomposition:
    def linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
        dtype = options.get("dtype")
        if dtype is None or dtype.is_floating_point or not isinstance(steps, int) or steps < 2:
            return usual(start, end, steps, **options)
        at = torch.arange(steps, dtype=torch.float64, device=options.get("device"))
        start, end = (x.long().double() if isinstance(x, Tensor) else int(x) for x in (start, end))
        is_early, step = at < steps // 2, (at[:1] + end - start) / (steps - 1)
        # The kernel's multiply-add rounds once. Each half of the step has an exact product.
        high, count = step.float().double(), torch.where(is_early, at, at - (steps - 1))
        base = torch.where(is_early, at[:1] + start, at[:1] + end)
        exact: Tensor = base + high * count + (step - high) * count
        return exact.to(dtype)

    return linspace


def exact_resize(usual: _Decomposition) -> _Decomposition:
    """Bytes are resized along the width and then the height, with weights of 15 bits."""

    def resize(
        x: Tensor,
        size: Sequence[int],
        align_corners: bool,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Tensor:
        if x.dtype is not torch.uint8:
            return usual(x, size, align_corners, scales_h, scales_w)
        for length, scale in (size[1], scales_w), (size[0], scales_h):
            if length != (old := x.shape[-1]):
                units = torch.eye(old, dtype=torch.float64, device=x.device)[None, :, None]
                weights = usual(units, [1, length], align_corners, None, scale)[0, :, 0]
                unit = 2 ** torch.log2(32767.5 / weights.max()).floor().clamp(max=22)
                whole = (weights * unit + 0.5 * weights.sign()).trunc()
                x = (x.double() @ whole / unit + 0.5).floor().clamp(0, 255)
            x = x.mT
        return x.to(torch.uint8).contiguous()

    return resize


def by_factors(usual: _Decomposition, resize: _Decomposition) -> _Decomposition:
    """The overload of a resize that takes either a size or scale factors."""

    def either(x: Tensor, size: Any, align_corners: bool, factors: Any) -> Tensor:
        if x.dtype is not torch.uint8:
            return usual(x, size, align_corners, factors)
        size = upsample_compute_output_size(x.shape, size, factors)  # type: ignore[no-untyped-call]
        return resize(x, size, align_corners, *factors or ())

    return either
