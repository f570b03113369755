"""The copies and reductions of collectives, as native launches."""

import math
from collections.abc import Sequence

from meshloom.runtime.targets.native.commands import Command, Span
from meshloom.runtime.targets.native.jit import packaged
from meshloom.runtime.targets.native.reduce_kernel import reduce_source

_PROGRAM_BYTES = 1 << 16


class Recorder:
    """Stands in for a device whose buffers are spans, and notes what it is asked to do."""

    def __init__(self) -> None:
        self.commands: list[Command] = []

    def copy(self, target: Span, source: Span) -> None:
        if (target.origin, target.offset) != (source.origin, source.offset):
            self._add("copy", packaged("bytes"), [target, source], [], target.nbytes, 1)

    def fill(self, target: Span, byte: int) -> None:
        self._add("fill", packaged("bytes"), [target], [byte], target.nbytes, 1)

    def reduce(self, reduction: str, parts: Sequence[Span], target: Span) -> None:
        source = reduce_source(reduction, target.dtype, len(parts))
        count = math.prod(target.shape)
        self._add("reduce", source, [target, *parts], [], count, target.dtype.itemsize)

    def _add(
        self, name: str, source: str, spans: list[Span], sizes: list[int], count: int, width: int
    ) -> None:
        """The last arguments are the `count` of items, and how many of them make a program."""
        if count:
            each = _PROGRAM_BYTES // width
            programs = -(-count // each)
            self.commands.append(Command(name, source, spans, [*sizes, count, each], programs))
