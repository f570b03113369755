"""Defining operators, and writing graphs without PyTorch.

Each relax operator is also a function here, such as `exp` or `softmax`. It takes the tensors of a
`Graph`, and a pointwise one takes the elements inside a kernel too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from meshloom.core.errors import suggestion
from meshloom.dialects.relax.operator import OPS
from meshloom.frontends.builder.graphs import Graph
from meshloom.frontends.builder.operators import built_in, op
from meshloom.frontends.builder.scans import associative_scan, scan

__all__ = ["Graph", "associative_scan", "op", "scan"]


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in OPS:
        raise AttributeError(f'meshloom.builder has no "{name}"{suggestion(name, __dir__())}')
    return partial(built_in, name)


def __dir__() -> list[str]:
    return [*__all__, *OPS]
