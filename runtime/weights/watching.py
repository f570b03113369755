"""Checksums of torch tensors, by which a changed weight is noticed.

Each reads the whole tensor. PyTorch sees no write through an address that was taken earlier, as by
DLPack or a CUDA graph, so nothing less would be sure.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

from meshloom.runtime.arrays import to_numpy

_ROW, _ROWS_AT_ONCE = 1 << 12, 1 << 10
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """A GPU's tensors stay there, and only their digests cross."""
    near = {name: x if x.is_cpu else digest(x) for name, x in tensors.items()}
    return {
        n: xxh3_128_intdigest(np.ravel(to_numpy(x)).view(np.uint8).data) for n, x in near.items()
    }


def digest(tensor: torch.Tensor) -> torch.Tensor:
    """For each row of its words, their sum with random odd factors. A change to one word always
    shows, and any other but for a chance of about 2**-32.
    """
    words = tensor.detach().contiguous().view(-1).view(_WORDS[tensor.element_size()])
    factors, whole = _factors(tensor.device), len(words) // _ROW * _ROW
    rows, rest = words[:whole].view(-1, _ROW), words[whole:]
    sums = [(part * factors).sum(1) for part in torch.split(rows, _ROWS_AT_ONCE)]
    return torch.cat([*sums, (rest * factors[: len(rest)]).sum(0, keepdim=True)])


@cache
def _factors(device: torch.device) -> torch.Tensor:
    drawn = np.random.default_rng(0).integers(-(1 << 63), 1 << 63, _ROW, np.int64)
    return torch.from_numpy(drawn | 1).to(device)
