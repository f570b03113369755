"""The instructions that move data: to and from memory, between a warp's lanes, and by TMA.

An asynchronous copy is complete as soon as it starts.
"""

import numpy as np

from ptx.machine import TYPES, instruction, items


def _space(name):
    (space,) = {"global", "shared", "local", "param"}.intersection(w.split("::")[0] for w in name)
    return space


def _bits(name):
    """Floats move as their bits."""
    return name[-1].replace("f", "b")


@instruction("ld")
def _load(machine, name, targets, address, policy=None):
    space, targets, kind = _space(name), items(targets), _bits(name)
    at = machine.address(address, space)
    if space == "param" and (given := machine.parameters.get(int(at[0]))) is not None:
        values = given[: TYPES[kind].itemsize].view(TYPES[kind])[None]
    else:
        values = machine.read(space, at, kind, len(targets))
    for target, value in zip(targets, np.ascontiguousarray(values.T), strict=True):
        machine.put(target, value)


@instruction("st")
def _store(machine, name, address, sources, policy=None):
    values = np.stack([machine.each(source, _bits(name)) for source in items(sources)], 1)
    machine.write(_space(name), machine.address(address, _space(name)), values)


@instruction("shfl")
def _shuffle(machine, name, target, source, operand, clamp, members):
    assert clamp in ("31", "0x1f")
    other = machine.get(operand, "s32")
    lane = {"bfly": machine.lane ^ other, "idx": other & 31}[name[2]]
    machine.put(target, machine.each(source, "b32")[np.arange(machine.count) - machine.lane + lane])


@instruction("redux")
def _reduce_warp(machine, name, target, source, members):
    assert (machine.active(machine.each(members, "s32")) == -1).all()
    combine = {"add": np.add, "min": np.minimum, "max": np.maximum}.get(name[2])
    combine = combine or getattr(np, f"bitwise_{name[2]}")
    machine.put(
        target, combine.reduce(machine.each(source, name[-1]).reshape(-1, 32), 1).repeat(32)
    )


@instruction("elect")
def _elect(machine, name, targets, members):
    leader, chosen = targets.split("|")
    machine.put(leader, np.zeros(1, np.uint32))
    machine.put(chosen, machine.lane == 0)


def _row_addresses(machine, address, count):
    """Each thread's four bytes in each of `count` 8 x 8 matrices, whose rows eight lanes name."""
    given, lane = machine.address(address, "shared"), machine.lane
    first = np.arange(machine.count) - lane
    return [given[first + 8 * matrix + lane // 4] + 4 * (lane % 4) for matrix in range(count)]


def _transposed(pairs):
    matrices = np.ascontiguousarray(pairs).view(np.uint16).reshape(-1, 8, 8)
    return np.ascontiguousarray(matrices.transpose(0, 2, 1)).view(np.uint32).reshape(-1)


@instruction("ldmatrix")
def _load_matrices(machine, name, targets, address):
    targets = items(targets)
    for target, at in zip(targets, _row_addresses(machine, address, len(targets)), strict=True):
        pairs = machine.read("shared", at, "b32", 1)[:, 0]
        machine.put(target, _transposed(pairs) if "trans" in name else pairs)


@instruction("stmatrix")
def _store_matrices(machine, name, address, sources):
    sources = items(sources)
    for source, at in zip(sources, _row_addresses(machine, address, len(sources)), strict=True):
        pairs = machine.each(source, "b32")
        machine.write("shared", at, (_transposed(pairs) if "trans" in name else pairs)[:, None])


@instruction("movmatrix")
def _transpose_matrix(machine, name, target, source):
    machine.put(target, _transposed(machine.each(source, "b32")))


def swizzled(addresses, width):
    """Where shared memory holds a byte of rows that are `width` bytes wide."""
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4


@instruction("cp")
def _copy(machine, name, *operands):
    if "tensor" in name:
        loads = name[5].startswith("shared")
        _copy_box(machine, loads, *(operands[:2] if loads else operands[::-1]))
    elif "global" in name:
        target, source, nbytes, *rest = operands
        nbytes, mask = int(nbytes, 0), machine.mask
        wanted = machine.each(rest[0], "s32") if rest else np.full(machine.count, nbytes)
        machine.mask = (wanted > 0) & (True if mask is None else mask)
        values = np.zeros((machine.count, nbytes), np.uint8)
        if machine.mask.any():
            values = machine.read("global", machine.address(source, "global"), "b8", nbytes)
        machine.mask = mask
        values = values * (np.arange(nbytes) < wanted[:, None])
        machine.write("shared", machine.address(target, "shared"), values)


def _copy_box(machine, loads, shared, described):
    """The mock driver's `cuTensorMapEncodeTiled` says what the words of a descriptor are."""
    descriptor, *start = (machine.active(machine.each(x, "s32")) for x in items(described))
    words = machine.parameters[int(descriptor[0])].view(np.int64)
    address, _, itemsize, swizzle, columns, rows, stride, width, height = map(int, words[:9])
    memory = machine.allocation(address)
    data = memory[address - memory.ctypes.data :][: (rows - 1) * stride + columns * itemsize]
    data = data.view(f"u{itemsize}")
    down, across = np.divmod(np.arange(height * width), width)
    staged = machine.shared.reshape(machine.cta[-1] + 1, -1).view(data.dtype)
    places = machine.active(machine.address(shared, "shared"))
    for cta, place, x, y in zip(machine.active(machine.cta), places, *start, strict=True):
        assert place % 128 == 0 and x * itemsize % 16 == 0, "a misaligned TMA copy"
        row, column = y + down, x + across
        inside = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
        far = (row * (stride // itemsize) + column)[inside]
        near = swizzled(place + np.arange(down.size) * itemsize, 16 << swizzle) // itemsize
        if loads:
            staged[cta, near] = 0
            staged[cta, near[inside]] = data[far]
        else:
            data[far] = staged[cta, near[inside]]


@instruction("mbarrier")
def _wait_for_copies(machine, name, *operands):
    if "try_wait" in name:
        machine.put(operands[0], np.ones(1, bool))
