"""What the values of stored weights say about how they may be quantised."""

from contextlib import suppress

import numpy as np

from meshloom.core.errors import ModelError
from meshloom.core.quantization import WeightEncoding
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.runtime.weights.encoded import Encoded
from meshloom.runtime.weights.stored import Stored

_OUTLIER_RATIO = 8
"""Over the median magnitude. A channel so far above the rest costs a matmul three bits."""


def has_outliers(stored: Stored) -> bool:
    """Whether it is a vector of floats, such as a norm's gains, of which a few dwarf the rest."""
    if len(stored.shape) != 1 or not stored.dtype.is_float or 0 in stored.shape:
        return False
    magnitudes = np.abs(stored.read().astype(np.float64))
    return bool(magnitudes.max() > _OUTLIER_RATIO * np.median(magnitudes))


def traits(weights: Weights, outliers: bool) -> dict[str, WeightEncoding | str]:
    """The encodings of the quantised weights and, if asked for, the vectors with outliers."""
    found: dict[str, WeightEncoding | str] = {}
    for name in sorted(weights.names):
        # A tensor that cannot be read is reported where a program needs it.
        with suppress(ModelError):
            if isinstance(stored := weights[name], Encoded):
                found[name] = stored.encoding
            elif outliers and has_outliers(stored):
                found[name] = "outliers"
    return found
