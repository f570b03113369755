"""What ptxas records in a cubin, which is an ELF file."""

import struct
from collections import defaultdict
from typing import NamedTuple

_SIZED, _FRAME_SIZE, _REGISTER_COUNT = 0x04, 0x11, 0x2F


class Cubin(NamedTuple):
    """`local_bytes` is a thread's stack, which holds the PTX's arrays and the spilled registers."""

    ptx: str
    registers: int
    local_bytes: int


def read_cubin(read):
    """`read` takes an offset and a count of bytes."""
    (table,), (size, count, names) = (
        struct.unpack("Q", read(40, 8)),
        struct.unpack("3H", read(58, 6)),
    )
    headers = [struct.unpack("I20xQQ", read(table + n * size, 40)) for n in range(count)]
    strings = read(*headers[names][1:])
    sections = {strings[name:].partition(b"\0")[0]: place for name, *place in headers}
    text = read(*sections[b".nv_debug_ptx_txt"]).replace(b"\0", b"\n").decode()
    info, attributes = read(*sections[b".nv.info"]), defaultdict(list)
    while info:
        form, attribute, length = struct.unpack_from("BBH", info)
        end = 4 + length * (form == _SIZED)
        attributes[attribute].append(int.from_bytes(info[end - 4 : end], "little"))
        info = info[end:]
    return Cubin(text, max(attributes[_REGISTER_COUNT]), max(attributes[_FRAME_SIZE]))
