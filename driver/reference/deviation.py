"""The one measure of error, for verifying and for calibrating."""

import math

import numpy as np

from meshloom.runtime.arrays import Array, dtype_of


def deviation(actual: Array, wanted: Array, equal_nan: bool = False) -> float:
    """The relative error in the 2-norm or in the maximum norm, whichever is greater.

    The first alone would miss one wrong element of many, and the second many small ones. A NaN,
    or an infinity that only one side has, gives infinity. An integer that differs gives 1.
    """
    if actual.shape != wanted.shape:
        return math.inf
    if not dtype_of(wanted.dtype).is_float:
        return float(not np.array_equal(actual, wanted))
    with np.errstate(all="ignore"):
        actual, wanted = actual.astype(np.float64).ravel(), wanted.astype(np.float64).ravel()
        if not (finite := np.isfinite(actual) & np.isfinite(wanted)).all():
            if not np.array_equal(actual[~finite], wanted[~finite], equal_nan):
                return math.inf
            actual, wanted = actual[finite], wanted[finite]
        if np.array_equal(actual, wanted):
            return 0.0
        # Where all should be zero, there is only the absolute error.
        if (peak := np.abs(wanted).max()) == 0:
            return float(np.abs(actual).max())
        difference = (actual - wanted) / peak
        overall = np.linalg.norm(difference) / np.linalg.norm(wanted / peak)
        return float(max(overall, np.abs(difference).max()))
