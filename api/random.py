"""Random numbers from explicit keys, the same under any sharding and on any target.

A key is any 64-bit integer. Each function takes it as a PyTorch tensor, in a model or outside one,
as a tensor of a `meshloom.builder.Graph`, or as an integer or NumPy array, and gives that kind of
tensor. Keys of shape `s` give results of shape `s + shape`. `generator` is "threefry" or "philox".
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshloom.core.errors import CompileError
from meshloom.driver.reference.random_draws import evaluate
from meshloom.frontends.builder.arithmetic import shape_from
from meshloom.frontends.builder.draws import generator_named
from meshloom.frontends.builder.graphs import Tensor
from meshloom.frontends.builder.random import RANDOM

__all__ = ["bits", "normal", "split", "uniform"]


def split(key: Any, count: Any = 2, *, generator: str = "threefry") -> Any:
    """`count` new keys. A key that is split or drawn from should not be used again."""
    return _draw(key, (count,), "split", generator)


def bits(key: Any, shape: Sequence[Any] = (), *, generator: str = "threefry") -> Any:
    """Integers in `[0, 2**32)`, as i64."""
    return _draw(key, shape, "bits", generator)


def uniform(key: Any, shape: Sequence[Any] = (), *, generator: str = "threefry") -> Any:
    """Multiples of `2**-23` in `[0, 1)`, as f32."""
    return _draw(key, shape, "uniform", generator)


def normal(key: Any, shape: Sequence[Any] = (), *, generator: str = "threefry") -> Any:
    """Standard normal f32 values. Targets agree as far as their logarithms and cosines do."""
    return _draw(key, shape, "normal", generator)


def _draw(key: Any, shape: Sequence[Any], kind: str, generator: str) -> Any:
    generator = generator_named(generator)
    if isinstance(key, Tensor):
        return RANDOM(key, shape=shape_from(shape), kind=kind, generator=generator)
    if "torch" in sys.modules and isinstance(key, sys.modules["torch"].Tensor):
        from meshloom.driver.reference.torch_random import draw

        if not isinstance(shape, tuple | list):
            raise CompileError(f"a shape is a tuple such as (8, 64), not {shape!r}")
        return draw(key, list(shape), kind, generator)
    if not isinstance(key, int | np.integer | np.ndarray):
        raise CompileError(f"a key is an integer or an i64 tensor, not {key!r}")
    if isinstance(key, int) and not -(1 << 63) <= key < 1 << 63:
        raise CompileError(f"the key {key} does not fit an i64")
    return evaluate(np.asarray(key), shape_from(shape), kind, generator)
