"""Checksums of torch tensors, which are computed again only if something may have written to them.

A tensor's version misses writes through `.data`. So its storage is marked as copy-on-write, with no
second owner: the first access that could write to it, through any tensor, then clears the mark and
copies nothing.
"""

import threading
from collections.abc import Hashable
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

from meshloom.runtime.arrays import to_numpy

_KNOWN: WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, int]] = WeakKeyDictionary()
"""For each view of a storage. They hold for as long as it is marked."""

_LOCK = threading.Lock()


def checksum(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    with _LOCK:
        known = _KNOWN.get(storage, {}) if torch._C._is_cow_tensor(tensor) else {}  # type: ignore[attr-defined]
        if view not in known:
            known[view] = xxh3_128_intdigest(np.ravel(to_numpy(tensor)).view(np.uint8).data)
            # Memory that NumPy, a file or another process shares can change unseen. PyTorch either
            # has made it fixed in size or refuses to mark it, and it is read every time.
            if storage.resizable():
                _KNOWN[storage] = known
                with suppress(RuntimeError):
                    torch._lazy_clone(tensor.detach())
        return known[view]
