"""The reductions that combine the workers' partial results, on the host."""

from collections.abc import Sequence

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.runtime.arrays import Array, dtype_of, numpy_dtype

_FUNCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def identity(reduction: str, dtype: DType) -> float:
    least, greatest = (-np.inf, np.inf) if dtype.is_float else dtype.limits
    return {"sum": 0, "prod": 1, "min": greatest, "max": least}[reduction]


def reduce_arrays(reduction: str, parts: Sequence[Array], target: Array) -> None:
    """Combines `parts` in order and rounds once. `target` may be one of them."""
    wide = numpy_dtype(dtype_of(target.dtype).wide)
    total = parts[0].astype(wide)
    with np.errstate(all="ignore"):
        for part in parts[1:]:
            _FUNCTIONS[reduction](total, part.astype(wide, copy=False), out=total)
        target[...] = total
