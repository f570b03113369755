"""How many threads run native code, and on which cores."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

MAX_THREADS = 1024

ROOT = Path("/")
"""Where Linux's /proc and /sys are."""


class ThreadGroup(NamedTuple):
    """Workers that share `threads`, which keep to these `cores`, if any are named."""

    workers: tuple[int, ...]
    threads: int
    cores: frozenset[int] = frozenset()


ThreadGroups: TypeAlias = tuple[ThreadGroup, ...]


def allowed_cores() -> frozenset[int]:
    is_known = sys.platform == "linux"
    return frozenset(os.sched_getaffinity(0) if is_known else range(os.cpu_count() or 1))


def core_count() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    return min([len(allowed_cores()), *map(math.ceil, _quotas())])


def threads_from_environment() -> int | None:
    """OpenMP's setting, which may list a count for each level. Like OpenMP, it skips a bad one."""
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(text), MAX_THREADS) or None if text.isdecimal() else None


def default_threads() -> int:
    return threads_from_environment() or core_count()


def group_threads(workers: Sequence[int], threads: int) -> ThreadGroups:
    """Gives workers that are neighbours the same NUMA nodes, if that leaves all groups alike."""
    nodes = _nodes()
    count = math.gcd(len(workers), len(nodes)) if nodes else 1
    cores = [frozenset[int]().union(*nodes[share(len(nodes), count, n)]) for n in range(count)]
    if count == 1 or threads < count or len({*map(len, cores)}) > 1:
        return (ThreadGroup(tuple(workers), threads),)
    return tuple(
        ThreadGroup(tuple(workers[share(len(workers), count, n)]), _part(threads, count, n), each)
        for n, each in enumerate(cores)
    )


def group_of(groups: ThreadGroups, worker: int) -> ThreadGroup:
    """What a worker gets in a process of its own: its part of its group's threads, or one."""
    workers, threads, cores = next(group for group in groups if worker in group.workers)
    return ThreadGroup((worker,), _part(threads, len(workers), workers.index(worker)) or 1, cores)


def share(total: int, parts: int, number: int) -> slice:
    """One of that many consecutive runs, whose lengths differ by one at most."""
    return slice(-(-total * number // parts), -(-total * (number + 1) // parts))


@contextmanager
def pinned(cores: frozenset[int]) -> Iterator[None]:
    """Keeps the calling thread on these cores, if there are any and they are still allowed."""
    before = None
    with suppress(OSError):
        if cores:
            before = os.sched_getaffinity(0)
            os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        if before is not None:
            os.sched_setaffinity(0, before)


def _part(total: int, parts: int, number: int) -> int:
    return len(range(total)[share(total, parts, number)])


def _nodes() -> list[frozenset[int]]:
    """The allowed cores of each NUMA node that has some."""
    found, allowed = [], allowed_cores()
    for file in (ROOT / "sys/devices/system/node").glob("node[0-9]*/cpulist"):
        spans = [[*map(int, each.split("-"))] for each in _words(file, ",")]
        found.append(allowed & {core for s in spans for core in range(s[0], s[-1] + 1)})
    return sorted(filter(None, found), key=min)


def _quotas() -> Iterator[float]:
    """In cores, from the process's control group and from each one above it."""
    for line in _words(ROOT / "proc/self/cgroup", "\n"):
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for each in (own, *own.parents):
            folder = ROOT / "sys/fs/cgroup" / ("cpu" if controllers else "") / each
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            figures = [word for name in names for word in _words(folder / name)]
            # Without a limit, the quota is "max" or -1.
            if len(figures) == 2 and all(map(str.isdecimal, figures)):
                yield int(figures[0]) / int(figures[1])


def _words(file: Path, separator: str | None = None) -> list[str]:
    """None if the file is missing."""
    try:
        return [word for word in file.read_text().strip().split(separator) if word]
    except OSError:
        return []
