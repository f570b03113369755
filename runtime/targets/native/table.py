"""Recorded commands, laid out in memory for the pool. ir/pool.ll names the fields."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from meshloom.runtime.arrays import address_of
from meshloom.runtime.targets.native.commands import Recording
from meshloom.runtime.targets.native.jit import Module

_ENTRY_WORDS = 10
_STARTED, _ENDED = 8, 9
_TIMED = 4


class Table:
    """`streams` numbers the workers, `modules` are by source, and `stop` is that word's address."""

    def __init__(
        self,
        recordings: Sequence[Recording],
        streams: Mapping[int, int],
        modules: Mapping[str, Module],
        stop: int,
    ) -> None:
        commands = [command for each in recordings for command in each.commands]
        self.scratch = max((command.scratch for command in commands), default=0)
        self.work = sum(command.work for command in commands)
        self.is_parallel = len(streams) > 1 or any(command.programs > 1 for command in commands)
        self._modules = modules
        self._counts = [len(each.commands) for each in recordings]
        needs, successors = _order(recordings)
        owners = [streams[each.workers[0]] for each in recordings for _ in each.commands]
        # The first and the last entry are the start and the end of the call.
        self._entries = np.zeros((len(needs), _ENTRY_WORDS), np.int64)
        arguments: list[int] = []
        starts, patches = [], []
        for command in commands:
            starts.append(len(arguments))
            for span in command.spans:
                if span.origin:
                    patches.append((8 * len(arguments), span.origin, span.offset))
                arguments.append(span.offset)
            arguments += command.sizes
        self._arguments = np.array(arguments, np.int64)
        self._patches = np.array(patches, np.int64).reshape(-1, 3)
        self._patches[:, 0] += address_of(self._arguments)
        following = np.array([entry for each in successors for entry in each], np.int64)
        self._successors = address_of(self._entries) + 8 * _ENTRY_WORDS * following
        counts = np.array(list(map(len, successors)), np.int64)
        launches = self._entries[1:-1]
        launches[:, 0] = [modules[each.source].address(each.name) for each in commands]
        launches[:, 1] = address_of(self._arguments) + 8 * np.array(starts, np.int64)
        launches[:, 2] = [command.programs for command in commands]
        launches[:, 3] = owners
        self._entries[:, 4] = needs
        self._entries[:, 6] = address_of(self._successors) + 8 * (counts.cumsum() - counts)
        self._entries[:, 7] = counts
        places = map(address_of, (self._entries, self._patches))
        self._header = np.array([*places, len(patches), stop, 0], np.int64)
        self.address = address_of(self._header)

    def start_timing(self) -> None:
        """For the next call."""
        self._entries[:, _STARTED], self._entries[:, _ENDED] = -1, 0
        self._header[_TIMED] = 1

    def end_timing(self) -> list[float]:
        """The seconds of each recording, from its first claim to the end of its last program."""
        self._header[_TIMED] = 0
        laps = ((self._entries[1:-1, _ENDED] - self._entries[1:-1, _STARTED]) / 1e9).tolist()
        ends = accumulate(self._counts)
        return [sum(laps[end - count : end]) for end, count in zip(ends, self._counts, strict=True)]


def _order(recordings: Sequence[Recording]) -> tuple[list[int], list[list[int]]]:
    """For each entry, how many it waits for, and which wait for it."""
    needs, successors, latest = [0], [list[int]()], dict[int, int]()

    def add(earlier: set[int]) -> int:
        for each in earlier:
            successors[each].append(len(needs))
        needs.append(len(earlier))
        successors.append([])
        return len(needs) - 1

    for workers, commands in recordings:
        for _ in commands:
            entry = add({latest.get(worker, 0) for worker in workers})
            for worker in workers:
                latest[worker] = entry
    add({*latest.values()} or {0})
    return needs, successors
