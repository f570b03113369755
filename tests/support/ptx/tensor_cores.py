"""Matmuls of 16-bit floats, by a warp (`mma`) and by a warpgroup (`wgmma`)."""

import numpy as np

from ptx.machine import TYPES, instruction, items
from ptx.transfers import swizzled


def _matrices(machine, registers, kind, down):
    """A matrix for each warp. A register holds a pair of neighbours in an 8 x 8 tile, or one of
    them if they are f32, and the tiles run down `down` rows of tiles first.
    """
    values = np.stack([machine.each(register, "b32") for register in items(registers)], 1)
    pairs = values.view(TYPES[kind]).astype(np.float32)
    warps = machine.count // 32
    tiles = pairs.reshape(warps, 8, 4, -1, down, 2)
    return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(warps, 8 * down, -1)


def _put_sums(machine, registers, sums):
    tiles = sums.reshape(len(sums), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    for register, value in zip(items(registers), tiles.reshape(-1, machine.count), strict=True):
        machine.put(register, value)


@instruction("mma")
def _multiply(machine, name, targets, left, right, start):
    assert name[3].startswith("m16n8") and name[-1] == "f32" and TYPES[name[-2]].itemsize == 2
    left, right = _matrices(machine, left, name[-3], 2), _matrices(machine, right, name[-2], 1)
    _put_sums(machine, targets, left @ right.swapaxes(1, 2) + _matrices(machine, start, "f32", 2))


def _staged(machine, descriptor, kind, rows, transposed):
    """For each warpgroup, the `rows` by 16 matrix in shared memory that its descriptor names."""
    words = machine.each(descriptor, "u64")[::128]
    running = np.ones(len(words), bool) if machine.mask is None else machine.mask[::128]
    word = int(words[running][0])
    leading, stride = ((word >> shift & 0x3FFF) << 4 for shift in (16, 32))
    width = (16, 128, 64, 32)[word >> 62]
    row, k = np.ogrid[:rows, :16]
    if width == 16:
        within = k % 8 * 16 + row % 8 * 2 if transposed else row % 8 * 16 + k % 8 * 2
        offsets = row // 8 * stride + k // 8 * leading + within
    elif transposed:
        offsets = 2 * row // width * leading + 2 * row % width + k // 8 * stride + k % 8 * width
    else:
        offsets = row // 8 * stride + row % 8 * width + 2 * k
    starts = ((words & 0x3FFF) << 4).astype(np.int64)
    at = swizzled(starts[:, None, None] + offsets, width) // 2 * running[:, None, None]
    memory = machine.shared.reshape(machine.cta[-1] + 1, -1).view(TYPES[kind])
    return memory[machine.cta[::128, None, None], at].astype(np.float32)


@instruction("wgmma")
def _multiply_async(machine, name, *operands):
    if name[1] != "mma_async":
        return
    targets, left, right, accumulates, *flags = operands
    kind, columns = name[-1], 2 * len(items(targets))
    assert flags[:2] == ["1", "1"] and name[-3] == "f32" and TYPES[kind].itemsize == 2
    if left.startswith("{"):
        left = _matrices(machine, left, kind, 2).reshape(-1, 64, 16)
    else:
        left = _staged(machine, left, kind, 64, flags[2] == "1")
    right = _staged(machine, right, kind, columns, flags[-1] == "1")
    sums = (left @ right.swapaxes(1, 2)).reshape(-1, 16, columns)
    kept = machine.each(accumulates, "pred")[::32, None, None]
    _put_sums(machine, targets, np.where(kept, sums + _matrices(machine, targets, "f32", 2), sums))
