"""Writing into a module what its conversion depends on, so that the cache's key has it too."""

from dataclasses import replace

import numpy as np
from xdsl.dialects.builtin import FloatAttr, ModuleOp, f64

from meshloom.core.precision import OWN, Precision
from meshloom.dialects.relax.function import entry_function, parameters, update_signature
from meshloom.dialects.relax.marks import MAGNITUDE
from meshloom.dialects.relax.types import spec_of
from meshloom.driver.options import CodeOptions
from meshloom.frontends.imported import Imported
from meshloom.passes.precision.classify import classify, is_convertible
from meshloom.passes.precision.ranges import fits
from meshloom.runtime.arrays import Array
from meshloom.runtime.weights.checkpoint import Weights, in_memory


def classified(imported: Imported, options: CodeOptions) -> CodeOptions:
    """Turns the overrides and registrations into marks, and gives the options without them."""
    if options.precision == OWN:
        return options
    classify(imported.module, options.precision, imported.modules, imported.aliases)
    return replace(options, precision=options.precision.without_rules)


def _magnitude(array: Array) -> float:
    with np.errstate(invalid="ignore"):
        ends = np.array([array.min(initial=0), array.max(initial=0)], np.float64)
    if np.isfinite(ends).all():
        return float(np.abs(ends).max())
    return _magnitude(array[np.isfinite(array)])


def note_magnitudes(module: ModuleOp, weights: Weights, precision: Precision) -> None:
    """Only on the weights in memory that do not fit, so that other values share one compilation."""
    if (dtype := precision.dtype) is None or not dtype.is_narrow:
        return
    arguments = parameters(function := entry_function(module))
    unfit = {}
    for weight in arguments:
        is_given = weight.role == "weight" and weight.name in weights.names
        if is_given and is_convertible(spec_of(weight.value).dtype, dtype):
            array = in_memory(weights[weight.name])
            is_numeric = array is not None and array.dtype.kind in "fiuV"
            if array is not None and is_numeric and not fits(found := _magnitude(array), dtype):
                unfit[weight.name] = {MAGNITUDE: FloatAttr(found, f64)}
    if unfit:
        update_signature(function, [p.attributes | unfit.get(p.name, {}) for p in arguments])
