"""Checksums by which ranks tell that they were given the same things. They detect mistakes only."""

import json
from collections.abc import Mapping
from dataclasses import replace
from numbers import Number
from typing import Any
from zlib import crc32

import numpy as np

from meshloom.core.executable import Collective, Executable, reads
from meshloom.core.sizes import Expr
from meshloom.runtime.arrays import to_numpy
from meshloom.runtime.saved.encoding import Encoding
from meshloom.runtime.session.values import form_of
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.runtime.weights.loader import Presharded


def fingerprint(value: object) -> int:
    """Of tensors, numbers and text, and of containers of them. Any other object counts as equal."""
    seen: dict[int, int] = {}

    def of(each: object) -> int:
        if isinstance(each, np.ndarray) or form_of(each):
            # Each worker's shard of a replicated input is the same array.
            if id(each) not in seen:
                seen[id(each)] = _of_array(each)
            return seen[id(each)]
        if isinstance(each, Mapping):
            return _of_text(sorted((of(key), of(item)) for key, item in each.items()))
        if isinstance(each, list | tuple):
            return _of_text(list(map(of, each)))
        return _of_text(each) if isinstance(each, str | bytes | Number | Expr) else 0

    return of(value)


def program_fingerprints(executable: Executable, weights: Weights) -> dict[str, int]:
    """By what a message calls each part. It reads the weights, one at a time."""
    # A cause names a source file, which each host may keep elsewhere.
    steps = (replace(s, cause="") if isinstance(s, Collective) else s for s in executable.steps)
    fields = Encoding({}).fields(replace(executable, steps=tuple(steps), kept_wide=()))
    found = {"the compiled code": _of_text(json.dumps(fields))}
    if isinstance(weights, Presharded):
        return found | {"the files of weights": fingerprint(weights.checksums)}
    sources = (read.source[0] for each in executable.weights for read in reads(each.recipe))
    for name in dict.fromkeys(sources):
        whole = weights[name].read()
        found[f'the weight "{name}"'] = _of_array(whole)
        del whole
    return found


def _of_array(tensor: Any) -> int:
    array = to_numpy(tensor)
    if array.dtype.hasobject:
        return 0
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return crc32(data.data, _of_text((array.shape, array.dtype.name)))


def _of_text(value: object) -> int:
    return crc32(ascii(value).encode())
