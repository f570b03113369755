"""Writing into a module what its conversion depends on, so that the cache's key has it too."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from xdsl.dialects.builtin import FloatAttr, ModuleOp, UnitAttr, f64
from xdsl.ir import Attribute

from meshloom.core.dtypes import DType
from meshloom.core.precision import OWN, Precision
from meshloom.dialects.recipes import ENCODING, EncodingAttr
from meshloom.dialects.relax.function import Parameter, entry_function, parameters, update_signature
from meshloom.dialects.relax.marks import MAGNITUDE, OUTLIERS
from meshloom.dialects.relax.types import spec_of
from meshloom.driver.options import CodeOptions
from meshloom.frontends.imported import Imported
from meshloom.passes.precision.classify import classify, is_convertible
from meshloom.passes.precision.ranges import fits
from meshloom.runtime.arrays import Array
from meshloom.runtime.weights.checkpoint import Weights, in_memory
from meshloom.runtime.weights.encoded import Encoded
from meshloom.runtime.weights.stored import Stored
from meshloom.runtime.weights.traits import has_outliers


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


def _unfit_magnitude(weight: Parameter, stored: Stored, dtype: DType | None) -> float | None:
    """Only of a weight in memory that does not fit, so that other values share one compilation."""
    if dtype and dtype.is_narrow and is_convertible(spec_of(weight.value).dtype, dtype):
        array = in_memory(stored)
        if array is not None and array.dtype.kind in "fiuV":
            return None if fits(found := _magnitude(array), dtype) else found
    return None


def note_weights(module: ModuleOp, weights: Weights, precision: Precision) -> None:
    """Marks each weight with what its stored values say about how it may be converted."""
    if precision == OWN:
        return

    def marks(weight: Parameter) -> Iterator[tuple[str, Attribute]]:
        if weight.role != "weight" or weight.name not in weights.names:
            return
        stored = weights[weight.name]
        if (magnitude := _unfit_magnitude(weight, stored, precision.dtype)) is not None:
            yield MAGNITUDE, FloatAttr(magnitude, f64)
        if precision.weights and has_outliers(stored):
            yield OUTLIERS, UnitAttr()
        if isinstance(stored, Encoded):
            yield ENCODING, EncodingAttr(stored.encoding)

    arguments = parameters(function := entry_function(module))
    if any(found := [dict(marks(argument)) for argument in arguments]):
        pairs = zip(arguments, found, strict=True)
        update_signature(function, [argument.attributes | new for argument, new in pairs])
