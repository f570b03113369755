"""How the next token is chosen. Checking that imports no library."""

import math
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Self

from meshloom.core.errors import ExecutionError

SEEDS = 1 << 63
_MAX_TEMPERATURE = 1e9


@dataclass(frozen=True)
class Sampling:
    """At a temperature of 0, the most likely token. A limit that rules nothing out is `None`."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    @classmethod
    def of(
        cls, temperature: object, top_k: object = None, top_p: object = None, min_p: object = None
    ) -> Self:
        """Whoever sets a limit wants samples, so the temperature then defaults to 1."""
        if temperature is None:
            temperature = float(any(limit is not None for limit in (top_k, top_p, min_p)))
        if not 0 <= (heat := _number(temperature)) <= _MAX_TEMPERATURE:
            raise ExecutionError(
                f"the temperature must be a number from 0 to {_MAX_TEMPERATURE:g}, "
                f"not {temperature!r}"
            )
        count = None if top_k is None else whole_number("top-k", top_k, 1)
        if not 0 < (mass := 1.0 if top_p is None else _number(top_p)) <= 1:
            raise ExecutionError(f"top-p must be a number above 0 and up to 1, not {top_p!r}")
        if not 0 <= (share := 0.0 if min_p is None else _number(min_p)) <= 1:
            raise ExecutionError(f"min-p must be a number from 0 to 1, not {min_p!r}")
        return cls(heat, count, mass if mass < 1 else None, share or None) if heat else cls()


def _number(value: object) -> float:
    with suppress(OverflowError):
        if isinstance(value, Real):
            return float(value)
    return math.nan


def whole_number(subject: str, value: object, least: int, most: int = SEEDS - 1) -> int:
    if isinstance(value, bool) or not (isinstance(value, Integral) and least <= int(value) <= most):
        limit = "2**63 - 1" if most == SEEDS - 1 else most
        raise ExecutionError(f"{subject} must be an integer from {least} to {limit}, not {value!r}")
    return int(value)
