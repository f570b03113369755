"""The registers and memories of a batch of CTAs, whose threads are the elements of arrays."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

POISON = 0xFF
UNSIGNED = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
TYPES = {
    name: np.dtype(dtype)
    for name, dtype in {
        **{f"{kind}{bits}": f"u{bits // 8}" for kind in "bu" for bits in (8, 16, 32, 64)},
        **{f"s{bits}": f"i{bits // 8}" for bits in (8, 16, 32, 64)},
        **{f"f{bits}": f"f{bits // 8}" for bits in (16, 32, 64)},
        "bf16": ml_dtypes.bfloat16,
        "pred": np.bool_,
    }.items()
}

INSTRUCTIONS = {}
"""By the first word of its name: a function of the machine, the name's words, and the operands."""


def instruction(*names):
    def register(function):
        INSTRUCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


class Fault(Exception):
    """What would stop a kernel on a GPU, or corrupt its memory."""


@dataclass
class Launch:
    """`allocation` gives the bytes of the live allocation that holds an address, or None."""

    ctas: int
    shared_bytes: int
    parameters: list[bytes]
    allocation: Callable[[int], np.ndarray | None]


@cache
def items(operand):
    """Those of `{a, b}`, of `(a, b)`, or the operand alone."""
    return re.findall(r"[^,\s{}()\[\]]+", operand)


@cache
def _address(operand):
    base, _, offset = operand.strip("[]").partition("+")
    return base.strip(), int(offset or 0)


@cache
def _literal(text, dtype):
    number = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    if dtype.kind == "b":
        return np.array([number != 0])
    return np.array([number % (1 << 8 * dtype.itemsize)], f"u{dtype.itemsize}").view(dtype)


class Machine:
    """A value has an element for each thread, or one for all. `mask` is None if all are active."""

    def __init__(self, module, launch, ctas):
        self.module, self.launch, self.count = module, launch, len(ctas) * module.threads
        self.cta, thread = np.divmod(np.arange(self.count), module.threads)
        self.lane = thread % 32
        self.function, self.mask, self.carry = module.entry, None, None
        specials = {"%tid.x": thread, "%ctaid.x": np.array(ctas)[self.cta], "%laneid": self.lane}
        self.fixed = {name: value.astype(np.uint32) for name, value in specials.items()}
        self.registers = {}
        self.shared = np.full(len(ctas) * -(launch.shared_bytes // -16) * 16, POISON, np.uint8)
        # Each variable has a place in a thread's local memory, except the kernel's parameters.
        self.places, self.local_bytes = {}, 0
        for function in module.functions.values():
            for name, size in function.variables.items():
                self.places[function.name, name] = self.local_bytes
                self.local_bytes += -(size // -16) * 16
        self.parameters = {
            self.places[module.entry.name, name]: np.frombuffer(data, np.uint8)
            for name, data in zip(module.entry.parameters, launch.parameters, strict=True)
        }
        self._local = None

    @property
    def local(self):
        if self._local is None:
            self._local = np.full((self.count, self.local_bytes), POISON, np.uint8)
        return self._local

    def get(self, operand, kind):
        dtype, value = TYPES[kind], self.registers.get(operand)
        if value is None:
            return self._not_written(operand, dtype)
        if value.itemsize != dtype.itemsize:
            value = value.astype(UNSIGNED[8 * dtype.itemsize])
        return value.view(dtype)

    def _not_written(self, operand, dtype):
        if operand in self.fixed:
            return self.fixed[operand].astype(dtype)
        if operand[0] == "!":
            return ~self.get(operand[1:], "pred")
        if operand in self.module.tables:
            return np.array([self.module.tables[operand].ctypes.data], dtype)
        if (place := self.places.get((self.function.name, operand))) is not None:
            return np.array([place], dtype)
        if operand == "global_smem":
            return np.zeros(1, dtype)
        return _literal("-1" if self.function.width(operand) else operand, dtype)

    def each(self, operand, kind):
        """With an element for each thread."""
        value = self.get(operand, kind)
        return value if value.size == self.count else np.repeat(value, self.count)

    def put(self, register, value):
        """A signed value is sign-extended to a wider register."""
        if register == "_":
            return
        bits = UNSIGNED[self.function.width(register)]
        if value.dtype.kind not in "iub":
            value = value.view(f"u{value.itemsize}")
        value = value.astype(bits, copy=False)
        if self.mask is not None and register in self.registers:
            value = np.where(self.mask, value, self.registers[register])
        self.registers[register] = value

    def active(self, value):
        return value if self.mask is None else value[self.mask]

    def spread(self, value):
        """From an element for each active thread to one for each thread."""
        if self.mask is None:
            return value
        whole = np.zeros((self.count, *value.shape[1:]), value.dtype)
        whole[self.mask] = value
        return whole

    def address(self, operand, space):
        base, offset = _address(operand)
        if space == "global":
            return self.each(base, "s64") + offset
        return (self.each(base, "s32") + offset).astype(np.int64)

    def locate(self, space, addresses, nbytes):
        """The memory as rows of `nbytes`, and the row that each active thread addresses."""
        at = self.active(addresses)
        if space == "global":
            memory = self.allocation(int(at[0]))
            start, size, first = memory.ctypes.data, memory.size, 0
        elif space == "shared":
            memory, start, size = self.shared, 0, self.launch.shared_bytes
            first = self.active(self.cta) * (memory.size * self.module.threads // self.count)
        else:
            memory, start, size = self.local.reshape(-1), 0, self.local_bytes
            first = self.active(np.arange(self.count)) * size
        if (at & (nbytes - 1)).any():
            raise Fault(f"a misaligned address of {space} memory")
        if at.min() < start or at.max() + nbytes > start + size:
            raise Fault(f"an illegal address of {space} memory")
        skipped = -start % nbytes
        rows = memory[skipped : skipped + (memory.size - skipped) // nbytes * nbytes]
        return rows.view(f"V{nbytes}"), (at + first - start - skipped) // nbytes

    def allocation(self, address):
        for table in self.module.tables.values():
            if 0 <= address - table.ctypes.data < table.size:
                return table
        if (memory := self.launch.allocation(address)) is None:
            raise Fault("an illegal address of global memory")
        return memory

    def read(self, space, addresses, kind, count):
        """`count` elements for each thread."""
        rows, at = self.locate(space, addresses, TYPES[kind].itemsize * count)
        return self.spread(rows[at].view(TYPES[kind]).reshape(-1, count))

    def write(self, space, addresses, values):
        rows, at = self.locate(space, addresses, values[0].nbytes)
        rows[at] = np.ascontiguousarray(self.active(values)).view(rows.dtype)[:, 0]
