"""Telling ops and values apart without running Python, which is much of what passes do."""

from abc import ABCMeta
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import IRDLOperation


class ByInheritance(ABCMeta):
    """For a class that has no virtual subclasses. `ABCMeta` would look for them in every
    `isinstance` that fails.
    """

    __instancecheck__ = type.__instancecheck__


# xDSL compares and hashes these by identity, as `object` does, but in methods of its own.
_BY_IDENTITY: tuple[Any, ...] = Operation, IRDLOperation, SSAValue
for _kind in _BY_IDENTITY:
    _kind.__eq__, _kind.__hash__ = object.__eq__, object.__hash__
