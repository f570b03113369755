"""Giving more registers to a kernel that spills.

To fit one more program on an SM, ptxas may spill a few registers of a kernel that is far below the
255 that a thread can have. Which kernels it does that to changes with each of its versions.
"""

import re

_REGISTERS_OF_AN_SM, _REGISTERS_OF_A_THREAD = 1 << 16, 255
_ALLOCATED_TOGETHER = 8


def spilled_bytes(local_bytes: int, ptx: str) -> int:
    """Of a thread's local memory, what is not an array, such as the one in libdevice's `sin`."""
    arrays = re.findall(r"__local_depot\d+\[(\d+)\]", ptx) if local_bytes else ()
    return max(local_bytes - sum(-(int(size) // -16) * 16 for size in arrays), 0)


def register_limit(registers: int, spilled: int, warps: int) -> int | None:
    """The most that cost no more occupancy than holding the spilled bytes must. None if nothing is
    spilled, or a thread can have no more.
    """
    available = _REGISTERS_OF_AN_SM // (32 * warps) // _ALLOCATED_TOGETHER
    needed = -((4 * registers + spilled) // -(4 * _ALLOCATED_TOGETHER))
    programs = max(available // needed, 1)
    limit = min(available // programs * _ALLOCATED_TOGETHER, _REGISTERS_OF_A_THREAD)
    return limit if spilled and limit > registers else None
