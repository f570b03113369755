"""Amounts of memory, as people write and read them."""

import math
import re
from fractions import Fraction

from meshloom.core.errors import ShardingError

_BINARY = {f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", 1)}
_DECIMAL = {f"{prefix}B": 1000**power for power, prefix in enumerate("KMGT", 1)}
_UNITS = {name.lower(): size for name, size in {"": 1, "B": 1, **_BINARY, **_DECIMAL}.items()}


def parse_limit(limit: object) -> int:
    """The bytes in a number, or in text such as `24GiB` or `1.5 GB`."""
    amount = Fraction(0)
    match = re.fullmatch(
        r"\s*(\d{1,30}(?:\.\d{1,30})?(?:e\+?\d\d?)?)\s*(\w*)\s*", str(limit).lower()
    )
    if match and match[2] in _UNITS:
        amount = Fraction(match[1]) * _UNITS[match[2]]
    if amount < 1:
        raise ShardingError(
            f'a memory limit is a positive number of bytes, or text such as "24GiB", not {limit!r}'
        )
    return math.floor(amount)


def rounded_bytes(count: int) -> str:
    name, size = max(_BINARY.items(), key=lambda unit: unit[1] * (unit[1] <= count))
    return f"{count / size:.1f} {name}" if size <= count else f"{count} B"


def format_bytes(count: int) -> str:
    """Exact, with a rounded figure after it if that is easier to read."""
    exact = f"{count:,} byte{'s' * (count != 1)}"
    return f"{exact} ({rounded_bytes(count)})" if count >= _BINARY["KiB"] else exact


class OverLimitError(ShardingError):
    """A worker holds `needed` bytes, and may hold `limit`."""

    needed = limit = 0


def over_limit(needed: int, limit: int, plan: str, parts: str, remedy: str) -> OverLimitError:
    error = OverLimitError(
        f"the model does not fit: {plan}, a worker holds {format_bytes(needed)} of {parts}, "
        f"which is {format_bytes(needed - limit)} over the memory limit of "
        f"{format_bytes(limit)}\n  {remedy}"
    )
    error.needed, error.limit = needed, limit
    return error
