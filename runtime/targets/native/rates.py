"""How fast this CPU's threads copy and multiply, measured with native code and kept on disk."""

import hashlib
import json
import math
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from meshloom.core.dtypes import DType
from meshloom.runtime.arrays import address_of
from meshloom.runtime.atomic import write_file
from meshloom.runtime.cache_folder import cache_root, warn_unusable
from meshloom.runtime.cores import ThreadGroup, core_count
from meshloom.runtime.targets.native import processor
from meshloom.runtime.targets.native.commands import Command, Recording, Span
from meshloom.runtime.targets.native.device import NativeDevice
from meshloom.runtime.targets.native.jit import packaged
from meshloom.runtime.targets.native.recorder import Recorder

_RUNS = 16
_COPY_BYTES, _PROGRAM_BYTES = 1 << 27, 1 << 16
"""With its copy, more than a cache holds; and the part of it that one program reads."""

_SUMS, _STEPS, _PROGRAMS = 12, 1 << 14, 16
"""Enough independent sums to fill the FMA units, and the programs of a run for each thread."""

_MULTIPLY = """\
define void @multiply(ptr %arguments, i64 %first, i64 %last, ptr %scratch, ptr %stop) {{
entry:
  %programs = sub i64 %last, %first
  %steps = mul i64 %programs, {steps}
  store volatile {vector} splat ({element} 0.5), ptr %scratch
  %half = load volatile {vector}, ptr %scratch
  br label %step
step:
  %i = phi i64 [0, %entry], [%next, %step]
{phis}
{products}
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %steps
  br i1 %more, label %step, label %end
end:
{stores}
  ret void
}}
"""

_KNOWN: dict[tuple[object, ...], tuple[float, float]] = {}


def cpu_rates(threads: int, dtype: DType = DType.F32, anew: bool = False) -> tuple[float, float]:
    """The bytes read and written, and the FLOPs, in a second: the best that were ever measured.

    The first is that of a copy or of a plain read, whichever is faster.
    It measures only if nothing is known, or if asked to do so `anew`.
    """
    key = processor.host_processor(), core_count(), threads, dtype.wide.text
    root = cache_root()
    file = root and root / f"rates-{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.json"
    known = _KNOWN.get(key) or _read(file)
    if anew or known is None:
        copy, multiply = _measure(threads, dtype.wide)
        known = max(copy, known[0] if known else 0), max(multiply, known[1] if known else 0)
        _write(file, known)
    _KNOWN[key] = known
    return known


def _read(file: Path | None) -> tuple[float, float] | None:
    with suppress(OSError, ValueError, TypeError):
        if file:
            copy, multiply = map(float, json.loads(file.read_bytes()))
            if 1 <= copy < math.inf and 1 <= multiply < math.inf:
                return copy, multiply
    return None


def _write(file: Path | None, rates: tuple[float, float]) -> None:
    if file:
        try:
            write_file(file, json.dumps(rates).encode(), durable=False)
        except OSError as error:
            warn_unusable(file.parent, error.strerror)


def _measure(threads: int, dtype: DType) -> tuple[float, float]:
    """Each run takes about a millisecond, so that most escape the machine's other work."""
    lanes, programs = processor.host_cpu().lanes * 4 // dtype.itemsize, _PROGRAMS * threads
    multiply = Command("multiply", _multiply_source(dtype, lanes), (), (), programs, 128)
    parts = max(1, _RUNS >> (threads - 1).bit_length())
    memory, nbytes = np.ones((parts, 2, _COPY_BYTES // parts), np.uint8), _COPY_BYTES // parts
    pairs = [[Span(0, address_of(row), row.shape, DType.U8) for row in pair] for pair in memory]
    copies = Recorder()
    for target, source in pairs:
        copies.copy(target, source)
    count = nbytes // _PROGRAM_BYTES
    reads = [Command("read", packaged("read"), pair, [_PROGRAM_BYTES], count) for pair in pairs]
    with closing(NativeDevice((ThreadGroup((0,), threads),))) as device:

        def seconds(commands: Sequence[Command]) -> float:
            """Of one of them, at the lower quartile."""
            runs = islice(cycle(commands), _RUNS)
            return sorted(device.replay([Recording((0,), [c]) for c in runs]).timed())[_RUNS // 4]

        return (
            2 * nbytes / min(seconds(copies.commands), seconds(reads)),
            2 * lanes * _SUMS * _STEPS * programs / seconds([multiply]),
        )


def _multiply_source(dtype: DType, lanes: int) -> str:
    element = "double" if dtype is DType.F64 else "float"
    vector, fma = f"<{lanes} x {element}>", f"@llvm.fma.v{lanes}{dtype.text}"

    def for_each_sum(line: str) -> str:
        return "\n".join(f"  {line}".replace("#", str(n)) for n in range(_SUMS))

    half = f"{vector} %half"
    return _MULTIPLY.format(
        steps=_STEPS,
        element=element,
        vector=vector,
        phis=for_each_sum(f"%sum# = phi {vector} [splat ({element} #.0), %entry], [%new#, %step]"),
        products=for_each_sum(f"%new# = call {vector} {fma}({half}, {half}, {vector} %sum#)"),
        stores=for_each_sum(f"store volatile {vector} %new#, ptr %scratch"),
    )
