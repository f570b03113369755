"""The checking mode, in which a call proves that it keeps to its memory plan.

It takes lifetimes from the executable's steps, and so shares no reasoning with the planner.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from meshloom.core.errors import ExecutionError
from meshloom.core.executable import ALIGNMENT, Executable, Launch
from meshloom.runtime.execute.bindings import Binding
from meshloom.runtime.targets.device import POISON, Action

VARIABLE = "MESHLOOM_CHECK_MEMORY"


def is_checking() -> bool:
    setting = os.environ.get(VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise ExecutionError(f'{VARIABLE} must be 0 or 1, not "{setting}"')
    return setting == "1"


class _Life(NamedTuple):
    """The steps that use a tensor of the arena or a view of it, and its bytes."""

    tensor: int
    steps: list[int]
    span: range


class Checker:
    """What one worker does before a call, after each step, and after the call."""

    def __init__(self, executable: Executable, worker: int, binding: Binding) -> None:
        self._executable, self._worker, self._binding = executable, worker, binding
        given = {port.tensor: f'the input "{port.name}"' for port in executable.inputs}
        given |= {weight.tensor: "a weight" for weight in executable.weights}
        self._given = {n: name for n, name in given.items() if executable.holds(worker, n)}
        self._sums: dict[int, int] = {}
        self._lives = sorted(self._find_lives(), key=lambda life: life.steps[0])
        self._dying: dict[int, list[int]] = defaultdict(list)
        live: list[_Life] = []
        inherited = set[int]()
        for life in self._lives:
            live = [each for each in live if each.steps[-1] >= life.steps[0]]
            for other in (each for each in live if _overlap(each.span, life.span)):
                self._check_handover(other, life)
                inherited.add(min(other, life, key=lambda each: each.steps[-1]).tensor)
            live.append(life)
        for life in self._lives:
            if life.tensor not in inherited:
                self._dying[life.steps[-1]].append(life.tensor)

    def begin(self) -> None:
        binding = self._binding
        self._sums = self._checksums()
        for tensor in (*binding.loose, *(life.tensor for life in self._lives)):
            if tensor not in self._given:
                self._poison(tensor)

    def after(self, step: int) -> list[Action]:
        return [partial(self._poison, tensor) for tensor in self._dying.get(step, ())]

    def end(self) -> None:
        for tensor, checksum in self._checksums().items():
            if checksum != self._sums[tensor]:
                raise self._fault(f"the call overwrote {self._given[tensor]}")

    def _find_lives(self) -> Iterator[_Life]:
        executable, binding, uses = self._executable, self._binding, defaultdict(list)
        for number, step in enumerate(executable.steps):
            used = step.tensors if isinstance(step, Launch) else (step.source, step.target)
            for tensor in used:
                uses[executable.owner(tensor)].append(number)
        for port in (*executable.outputs, *executable.checks):
            uses[executable.owner(port.tensor)].append(len(executable.steps))
        for tensor, steps in uses.items():
            offset, nbytes = executable.tensors[tensor].offset, binding.nbytes(tensor)
            if offset is not None and nbytes and executable.holds(self._worker, tensor):
                start = binding.value(offset)
                if start % ALIGNMENT or start + nbytes > binding.value(executable.arena_bytes):
                    raise self._fault(f"tensor {tensor} is not aligned within the arena")
                yield _Life(tensor, steps, range(start, start + nbytes))

    def _check_handover(self, old: _Life, new: _Life) -> None:
        """Two tensors may be the same bytes only in steps that are given both."""
        together = range(new.steps[0], min(old.steps[-1], new.steps[-1]) + 1)
        if old.span != new.span or not {*together} <= {*old.steps} & {*new.steps}:
            raise self._fault(
                f"tensors {old.tensor} and {new.tensor} overlap in the arena while both are live"
            )

    def _poison(self, tensor: int) -> None:
        self._binding.device.fill(self._binding.buffers[tensor], POISON)

    def _checksums(self) -> dict[int, int]:
        device, buffers = self._binding.device, self._binding.buffers
        contents: Any = (device.read(buffers[n]).reshape(-1).view(np.uint8) for n in self._given)
        return dict(zip(self._given, map(crc32, contents), strict=True))

    def _fault(self, what: str) -> ExecutionError:
        return ExecutionError(f"memory check: on worker {self._worker}, {what}")


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)
