"""Checking a call's arguments and results against an executable's ports."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from meshloom.core.binding import bind_symbols
from meshloom.core.errors import Error, ExecutionError
from meshloom.core.executable import MAX_NARROW_INDEX, Executable, Launch, Port
from meshloom.core.sizes import (
    Expr,
    Shape,
    evaluate,
    format_shape,
    in_order,
    leaves,
    substitute,
)
from meshloom.core.targets import TRITON_TARGETS
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.execute.loop import Feeds
from meshloom.runtime.execute.plan import Results
from meshloom.runtime.session.requests import ByWorker
from meshloom.runtime.session.requirements import in_words
from meshloom.runtime.shard_map import ShardMap


class FailedCheckError(ExecutionError):
    """A call is refused for what it computed, and so after it has run."""


_BYTES_PER_THREAD = 1 << 22


class Signature:
    """An executable's ports, for inputs of the given shapes. Refuses shapes that do not fit."""

    def __init__(self, executable: Executable, shapes: tuple[tuple[int, ...], ...]) -> None:
        values = bind_inputs(executable, shapes)
        check_addressable(executable, values)
        self.symbols = tuple((name, values[name]) for name in in_order(values))
        self._executable = executable

        def shards(ports: Sequence[Port]) -> list[ShardMap]:
            return [ShardMap(p.layout, executable.tensors[p.tensor].dtype, values) for p in ports]

        def bounds(ports: Sequence[Port]) -> list[int | None]:
            return [None if p.bound is None else evaluate(p.bound, values) for p in ports]

        self.inputs = shards(executable.inputs)
        self.results = shards((*executable.outputs, *executable.checks))
        self._input_bounds = bounds(executable.inputs)
        self._check_bounds = bounds(executable.checks)
        self.bounded = [i for i, bound in enumerate(self._input_bounds) if bound is not None]
        self._ranks = list(map(executable.rank_in_stage, range(executable.mesh.size)))
        self._taken = [
            [i for i, port in enumerate(executable.inputs) if executable.holds(worker, port.tensor)]
            for worker in range(executable.mesh.size)
        ]

    def cut(self, inputs: Sequence[Array]) -> ByWorker[list[Array]]:
        """Each worker's shards of the inputs that it takes, if they keep their bounds."""
        for position in self.bounded:
            self.check_input(position, inputs[position])
        shards: ByWorker[list[Array]] = ByWorker()
        for worker, taken in enumerate(self._taken):
            shards[worker] = own = []
            for position in taken:
                own.append(self.inputs[position].cut(inputs[position], self._ranks[worker]))
        return shards

    def assemble(self, results: Results) -> dict[int, Array]:
        """The whole of each result that is there, by position, provided that the checks hold."""
        wholes: dict[int, Array] = {}
        divided: dict[int, dict[int, Array]] = {}
        for worker, held in results.items():
            for position, shard in held.items():
                if self.results[position].is_whole:
                    wholes[position] = shard
                else:
                    divided.setdefault(position, {})[self._ranks[worker]] = shard
        for position, shards in divided.items():
            wholes[position] = self.results[position].assemble(shards)
        for number, bound in enumerate(self._check_bounds):
            port = self._executable.checks[number]
            found = wholes[len(self._executable.outputs) + number]
            if port.faults and 0 < (age := found.max(initial=0)) <= len(port.faults):
                raise FailedCheckError(port.faults[-age])
            _check_bound(port.name, found, bound, FailedCheckError)
        return wholes

    def check_input(self, position: int, indices: Array, threads: int = 1) -> None:
        """Many indices take as long to read here as in their kernel, so `threads` share them."""
        if (bound := self._input_bounds[position]) is None:
            return
        subject = f'the input "{self._executable.inputs[position].name}"'
        if (count := min(threads, indices.nbytes // _BYTES_PER_THREAD)) <= 1:
            _check_bound(subject, indices, bound)
            return
        own, *others = np.array_split(indices.reshape(-1), count)
        with ThreadPoolExecutor(len(others), "meshloom-check") as executor:
            checks = [executor.submit(_check_bound, subject, part, bound) for part in others]
            _check_bound(subject, own, bound)
        for each in checks:
            each.result()

    def check_feeds(self, feeds: Feeds, wholes: Mapping[int, Array]) -> None:
        """Checks the results of one step against the bounds of the inputs that they become."""
        for target, source in feeds:
            if source in wholes:
                self.check_input(target, wholes[source])


def check_types(executable: Executable, inputs: Sequence[Array]) -> None:
    ports = executable.inputs
    if len(inputs) != len(ports):
        names = ", ".join(port.name for port in ports)
        count = f"{len(ports)} input{'s' * (len(ports) != 1)}"
        raise ExecutionError(f"the program takes {count} ({names}), not {len(inputs)}")
    for port, array in zip(ports, inputs, strict=True):
        dtype = numpy_dtype(executable.tensors[port.tensor].dtype)
        if array.dtype != dtype:
            raise ExecutionError(f'the input "{port.name}" must be {dtype}, not {array.dtype}')


def check_addressable(executable: Executable, symbols: Mapping[Expr, int]) -> None:
    """Refuses tensors of a negative size or beyond a kernel's indices, where `symbols` fix it."""
    shapes = {tensor.shape for tensor in executable.tensors}
    launches = (step for step in executable.steps if isinstance(step, Launch))
    narrow = (
        each for each in launches if executable.target in TRITON_TARGETS and not each.kernel.wide
    )
    limited = {executable.tensors[tensor].shape for each in narrow for tensor in each.tensors}
    for worker in range(executable.mesh.size):
        values = {**symbols, **executable.mesh.rank_values(worker)}
        for shape in shapes:
            if not leaves(*shape) <= values.keys():
                continue
            sizes = [evaluate(size, values) for size in shape]
            if any(size < 0 for size in sizes):
                raise ExecutionError(
                    f"the inputs are too small: {format_shape(shape)} is {format_shape(sizes)}"
                )
            if shape in limited and math.prod(sizes) > MAX_NARROW_INDEX:
                raise ExecutionError(
                    f"worker {worker} would hold a tensor of shape {format_shape(sizes)}, but a "
                    "kernel for it was compiled for fewer than 2**31 elements; use smaller inputs, "
                    'or compile with the pass option "convert-tir-to-tile.wide-indices=true"'
                )


def bind_inputs(executable: Executable, shapes: Sequence[tuple[int, ...]]) -> dict[Expr, int]:
    """The symbols' values for inputs of these shapes."""
    pairs = list(zip(executable.inputs, shapes, strict=True))
    for port, shape in pairs:
        if len(shape) != len(port.layout.shape):
            raise _misfit(port, shape, {})
    solved = bind_symbols(
        pair for port, shape in pairs for pair in zip(port.layout.shape, shape, strict=True)
    )
    values = {name: n for name, n in solved.items() if isinstance(n, int) and n >= 0}
    for port, shape in pairs:
        if tuple(substitute(size, values) for size in port.layout.shape) != shape:
            raise _misfit(port, shape, values)
    for size in executable.requires:
        if evaluate(size, values) < 0:
            given = ", ".join(f"{name} = {values[name]}" for name in in_order(leaves(size)))
            raise ExecutionError(
                f"the program does not accept {given}: the model needs {in_words(size, values)}"
            )
    return values


def _misfit(port: Port, shape: Shape, values: Mapping[Expr, int]) -> ExecutionError:
    known = in_order(leaves(*port.layout.shape) & values.keys())
    where = " with " + ", ".join(f"{name} = {values[name]}" for name in known) if known else ""
    return ExecutionError(
        f'the input "{port.name}" must have shape {format_shape(port.layout.shape)}{where}, '
        f"not {format_shape(shape)}"
    )


def _check_bound(
    subject: str, indices: Array, bound: int | None, kind: type[Error] = ExecutionError
) -> None:
    if bound is None or indices.size == 0:
        return
    # Read as unsigned, a negative index is the greatest, so one pass clears many indices.
    if indices.size > 1 and indices.view(f"u{indices.itemsize}").max() < min(
        bound, 1 << 8 * indices.itemsize - 1
    ):
        return
    # A decode step has one index, and a GPU waits while it is checked.
    extremes = [indices.item()] if indices.size == 1 else [indices.min(), indices.max()]
    for index in map(int, extremes):
        if not 0 <= index < bound:
            raise kind(f"{subject} holds the index {index}, outside [0, {bound})")
