"""Steps that are a user's functions of whole arrays, and looking up any step by its name.

Such a function runs in the process that registered it, and workers get only their shards of its
result. So it need not be importable, and a saved program does not depend on it.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, overload

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.core.errors import Error, ModelError
from meshloom.core.sizes import format_shape
from meshloom.runtime.arrays import Array, dtype_of, to_numpy
from meshloom.runtime.registry import Registry
from meshloom.runtime.weights.steps import BUILT_IN, Computed, describe
from meshloom.runtime.weights.stored import Stored

Function = TypeVar("Function", bound=Callable[..., Any])

_STEPS = Registry[Callable[..., Any]]("step", BUILT_IN)


@overload
def register_step(name: str) -> Callable[[Function], Function]: ...
@overload
def register_step(name: str, function: Function) -> Function: ...
def register_step(name: str, function: Callable[..., Any] | None = None) -> Any:
    """Makes a function a step that chains can name. Without `function`, it is a decorator.

    The function takes whole NumPy arrays and the step's options, and gives one array or tensor,
    whose shape and type depend only on those of its inputs and on the options. A later
    registration replaces an earlier one.
    """
    if not isinstance(name, str) or not name:
        raise ModelError(f'a step needs a name, as in @register_step("halve"), not {name!r}')
    if function is None:
        return partial(register_step, name)
    _STEPS.add(name, function)
    return function


class Steps:
    """Applies steps by name. It learns what a user's function gives by one call for each
    combination of shapes, types and options, of which a model has few.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[tuple[int, ...], DType]] = {}

    def apply(self, name: str, tensors: Sequence[Stored], options: Mapping[str, Any]) -> Stored:
        if name in BUILT_IN:
            return _built_in(name, tensors, options)
        call = partial(_call, name, _STEPS[name], tensors, options)
        key = name, tuple(map(describe, tensors)), repr(options)
        if key not in self._results:
            self._results[key] = (result := call()).shape, dtype_of(result.dtype)
        shape, dtype = self._results[key]

        def make() -> Array:
            if ((result := call()).shape, dtype_of(result.dtype)) != (shape, dtype):
                raise ModelError(
                    f'the step "{name}" gave {dtype} {format_shape(shape)}, and then '
                    f"{dtype_of(result.dtype)} {format_shape(result.shape)} for inputs of the "
                    "same shapes and types; those must not depend on the values"
                )
            return result

        return Computed(make, shape, dtype)


def _built_in(name: str, tensors: Sequence[Stored], options: Mapping[str, Any]) -> Stored:
    signature = inspect.signature(BUILT_IN[name])
    try:
        signature.bind(tensors, **options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[1:])
        raise ModelError(f'the step "{name}": {error}; its options are {known}') from None
    try:
        return BUILT_IN[name](tensors, **options)
    except Error as error:
        raise ModelError(f'the step "{name}": {error}') from None


def _call(
    name: str, function: Callable[..., Any], tensors: Sequence[Stored], options: Mapping[str, Any]
) -> Array:
    # The function may write to its inputs, so none is a view of another tensor.
    arrays = [np.require(each.read(), requirements=["O", "W"]) for each in tensors]
    try:
        result = function(*arrays, **options)
        if not hasattr(result, "shape"):
            raise TypeError(f"it must return one array, not a {type(result).__name__}")
        dtype_of((array := to_numpy(result)).dtype)
    except Exception as error:
        raise ModelError(f'the step "{name}" failed: {type(error).__name__}: {error}') from error
    return array
