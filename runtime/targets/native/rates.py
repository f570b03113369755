"""How fast this CPU's threads copy and multiply, measured with native code and kept on disk."""

import hashlib
import json
import math
from contextlib import closing, suppress
from pathlib import Path
from time import perf_counter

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

_RUNS = 5
_COPY_BYTES, _PROGRAM_BYTES = 1 << 27, 1 << 16
"""With its copy, more than a cache holds; and the part of it that one program reads."""

_SUMS, _STEPS, _PROGRAMS = 12, 1 << 14, 64
"""Enough independent sums to fill the FMA units, and a few milliseconds for each thread."""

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
    lanes, programs = processor.host_cpu().lanes * 4 // dtype.itemsize, _PROGRAMS * threads
    multiply = Command("multiply", _multiply_source(dtype, lanes), (), (), programs, 128)
    memory = np.ones((2, _COPY_BYTES), np.uint8)
    target, source = (Span(0, address_of(row), row.shape, DType.U8) for row in memory)
    with closing(NativeDevice((ThreadGroup((0,), threads),))) as device:

        def least(recording: Recording) -> float:
            replay, times = device.replay([recording]), []
            for _ in range(_RUNS):
                start = perf_counter()
                replay()
                times.append(perf_counter() - start)
            return min(times)

        copy = device.record((0,), lambda recorder: recorder.copy(target, source))
        read = Command(
            "read",
            packaged("read"),
            (target, source),
            [_PROGRAM_BYTES],
            _COPY_BYTES // _PROGRAM_BYTES,
        )
        return (
            2 * _COPY_BYTES / min(least(copy), least(Recording((0,), [read]))),
            2 * lanes * _SUMS * _STEPS * programs / least(Recording((0,), [multiply])),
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
