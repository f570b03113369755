"""Where a call's time goes, and how close each step comes to the device's limits."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Executable, Launch
from meshloom.core.sizes import Size, evaluate
from meshloom.inspection.text_table import printable
from meshloom.runtime.arrays import Array
from meshloom.runtime.session.session import ProgramSession
from meshloom.runtime.session.signature import bind_inputs
from meshloom.runtime.targets.peak_rates import Limits, measure_limits

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class Entry:
    """The sums over `count` steps. `kind` is "kernel" or "collective".

    `share` is the time that the bytes or the FLOPs (`operations`) would take at the device's limit,
    whichever is longer, over the time taken. A collective's bytes are those that it reads and
    writes on one worker, and they too are compared with the copy rate.
    """

    name: str
    kind: str
    modules: tuple[str, ...]
    count: int
    seconds: float
    bytes: int
    operations: int
    share: float


@dataclass(frozen=True)
class Profile:
    """The `steps` of each stage's first worker, with median times. Rich prints it as a table."""

    steps: list[Entry]
    limits: Limits

    @property
    def total(self) -> Entry:
        return _sum("total", "call", (), self.steps)

    @property
    def folded(self) -> list[Entry]:
        """With the same step of repeated layers as one entry, the slowest first."""
        groups: dict[tuple[str, str, tuple[str, ...]], list[Entry]] = {}
        for step in self.steps:
            modules = tuple(_LAYER_NUMBER.sub("*", path) for path in step.modules)
            groups.setdefault((step.name, step.kind, modules), []).append(step)
        entries = (
            group[0] if len(group) == 1 else _sum(name, kind, tuple(dict.fromkeys(modules)), group)
            for (name, kind, modules), group in groups.items()
        )
        return sorted(entries, key=lambda entry: -entry.seconds)

    def as_dict(self) -> dict[str, Any]:
        return {"total": asdict(self.total), **asdict(self)}

    def save_trace(self, path: str | PathLike[str]) -> None:
        """Writes the steps end to end, in Chrome's trace format, which Perfetto also opens."""
        events, clock = [], 0.0
        for step in self.steps:
            place = {"ph": "X", "pid": 0, "tid": 0, "ts": clock, "dur": step.seconds * 1e6}
            events.append({"name": step.name, "cat": step.kind, **place, "args": asdict(step)})
            clock += step.seconds * 1e6
        trace = {"traceEvents": events, "otherData": asdict(self.limits)}
        try:
            Path(path).write_text(json.dumps(trace), encoding="utf-8")
        except OSError as error:
            raise ExecutionError(f"cannot write {path}: {error.strerror}") from None

    def __rich__(self) -> Table:
        total, limits = self.total, self.limits
        figures = "calls", "time, us", "of call", "MB", "of limit"
        table = Table(
            Column("step and modules", overflow="fold"),
            *(Column(title, justify="right", no_wrap=True) for title in figures),
            box=box.SIMPLE_HEAD,
            caption=f"limits: {limits.copy_rate / 1e9:,.1f} GB/s read and written, "
            f"{limits.multiply_rate / 1e9:,.0f} GFLOP/s",
        )
        for entry in (*self.folded, total):
            label = Text(printable(entry.name))
            if entry.modules:
                label.append(f"\n  {printable(_abridged(entry.modules))}", "dim")
            table.add_row(
                label,
                str(entry.count),
                f"{entry.seconds * 1e6:,.1f}",
                f"{entry.seconds / (total.seconds or 1):.1%}",
                f"{entry.bytes / 1e6:,.2f}",
                f"{entry.share:.0%}",
                style="bold" if entry is total else None,
            )
        return table


def take_profile(session: ProgramSession, inputs: Sequence[Array]) -> Profile:
    """Leaves the state as one call with these inputs does."""
    executable, times = session.executable, session.time_steps(inputs)
    symbols = bind_inputs(executable, [each.shape for each in inputs])
    value = cache(partial(evaluate, values=symbols | executable.mesh.rank_values(0)))
    limits = measure_limits(
        executable.target, _matmul_dtype(executable, value), session.gpu, session.threads
    )
    entries, users = [], dict[int, tuple[str, ...]]()
    for step, seconds in zip(executable.steps, times, strict=True):
        if seconds is None:
            continue
        if isinstance(step, Launch):
            name, kind, modules = step.kernel.name, "kernel", step.modules
            moved, operations = value(step.kernel.bytes), value(step.kernel.flops)
            users |= dict.fromkeys(step.tensors, modules)
        else:
            name, kind = f"{step.kind} over {step.axis}", "collective"
            modules, operations = users.get(step.source, ()), 0
            moved = sum(value(executable.tensors[t].nbytes) for t in (step.source, step.target))
        share = limits.floor(moved, operations) / seconds if seconds else 0.0
        entries.append(Entry(name, kind, modules, 1, seconds, moved, operations, share))
    return Profile(entries, limits)


def _matmul_dtype(executable: Executable, value: Callable[[Size], int]) -> DType:
    """The float type that makes up most of the weights and inputs."""
    held = Counter({DType.F32: 0})
    positions = [w.tensor for w in executable.weights] + [p.tensor for p in executable.inputs]
    for tensor in (executable.tensors[position] for position in positions):
        if tensor.dtype.is_float:
            held[tensor.dtype] += value(tensor.nbytes)
    return held.most_common(1)[0][0]


def _sum(name: str, kind: str, modules: tuple[str, ...], entries: Sequence[Entry]) -> Entry:
    seconds = sum(entry.seconds for entry in entries)
    floor = sum(entry.share * entry.seconds for entry in entries)
    moved, operations = sum(e.bytes for e in entries), sum(e.operations for e in entries)
    share = floor / seconds if seconds else 0.0
    return Entry(name, kind, modules, len(entries), seconds, moved, operations, share)


def _abridged(paths: Sequence[str]) -> str:
    """`a.{b, c}` for `a`, `a.b` and `a.c`: a module is left out for those inside it."""
    inner = [p.split(".") for p in paths if not any(q.startswith(f"{p}.") for q in paths)]
    shared = 0
    while all(parts[shared + 1 :] and parts[shared] == inner[0][shared] for parts in inner):
        shared += 1
    prefix = "".join(f"{part}." for part in inner[0][:shared])
    rests = ", ".join(".".join(parts[shared:]) for parts in inner)
    return f"{prefix}{{{rests}}}" if prefix and len(inner) > 1 else prefix + rests
