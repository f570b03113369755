"""Refusing a program that its devices cannot hold, and finding a mesh that could."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Protocol

from meshloom.core.errors import Error, ExecutionError, ShardingError
from meshloom.core.executable import Executable, reads
from meshloom.core.memory import OverLimitError, format_bytes, rounded_bytes
from meshloom.core.mesh import MAX_WORKERS, STAGE_AXIS, Mesh
from meshloom.core.placement import Shard
from meshloom.core.sizes import Expr, symbol
from meshloom.runtime.saved.compiled import Compiled, Description
from meshloom.runtime.session.capacity import footprints, shortfall
from meshloom.runtime.session.options import SessionChoice, SessionOptions
from meshloom.runtime.session.signature import bind_inputs
from meshloom.runtime.targets import devices

PREFILL_CHUNK = 512
"""A longer prompt is fed in chunks of this many tokens, which bounds the arena."""

_NO_MESH = "no larger mesh was found to fit"

_LEAST_GAIN = 0.02
"""If twice the workers shrink a worker's share by less than this, more are not tried."""


class Recompile(Protocol):
    def __call__(self, mesh: Mesh, *, automatic: bool = False, limited: bool = True) -> Compiled:
        """The same model on this mesh, by default with the user's placements and memory limit."""


def expected_sizes(description: Description) -> dict[Expr, int]:
    """The examples' sizes, or a language model's largest chunk."""
    executable = description.executable
    if description.examples:
        return bind_inputs(executable, description.examples)
    decoder = description.decoder
    ones = dict.fromkeys(executable.symbols, 1)
    if decoder is None:
        return ones
    return ones | {symbol("seq"): min(PREFILL_CHUNK, decoder.chunk or decoder.context)}


def _most_held(description: Description) -> int:
    return max(map(sum, footprints(description.executable, expected_sizes(description))))


def _dividing_axes(executable: Executable) -> list[str]:
    """Those along which more workers would each hold less."""
    layouts = [read.layout for weight in executable.weights for read in reads(weight.recipe)]
    layouts += [port.layout for port in (*executable.states, *executable.inputs)]
    sharding = (
        axis
        for layout in layouts
        for axis, entry in zip(layout.mesh.axes, layout.placement, strict=True)
        if isinstance(entry, Shard)
    )
    return list(dict.fromkeys((*sharding, *[STAGE_AXIS] * executable.is_pipeline)))


def _fewest(held: Callable[[int], float], start: int, most: int, capacity: int) -> int | None:
    """The least count for which `held` fits, given that it does not rise with the count."""
    low, high = 0, start
    while (needed := held(high)) > capacity:
        if math.isinf(needed) or high == most or (low and needed > held(low) * (1 - _LEAST_GAIN)):
            return None
        low, high = high, min(max(2 * high, math.ceil(high * needed / capacity)), most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if held(middle) <= capacity else (middle, high)
    return high


def _smallest(
    mesh: Mesh, axes: Sequence[str], measure: Callable[[Mesh], float], capacity: int
) -> tuple[Mesh, float] | None:
    """The smallest mesh that fits and differs in one of these axes, and what it measures."""
    sizes = dict(zip(mesh.axes, mesh.shape, strict=True))

    @cache
    def held(axis: str, count: int) -> float:
        try:
            with warnings.catch_warnings(action="ignore"):
                return measure(Mesh(**sizes | {axis: count}))
        except Error:
            return math.inf

    found = []
    for axis in axes:
        start = sizes.get(axis, 1)
        most = MAX_WORKERS // (mesh.size // start)
        if count := _fewest(partial(held, axis), start, most, capacity):
            found.append((Mesh(**sizes | {axis: count}), held(axis, count)))
    return min(found, key=lambda pair: (pair[0].size, pair[1]), default=None)


def _free_axis(mesh: Mesh) -> str:
    """The one that grows when the compiler chooses the placements."""
    return (*mesh.of_stage.axes[-1:], "tp")[0]


def _remedy(description: Description, recompile: Recompile | None, capacity: int) -> str:
    executable, each = description.executable, "with a device of this size for each worker"
    if recompile is None:
        if _most_held(description) <= capacity:
            return f"its own mesh, {executable.mesh}, would fit {each}"
        needed = sum(map(sum, footprints(executable, expected_sizes(description))))
        count = max(math.ceil(needed / capacity), executable.mesh.size + 1)
        return f"compile it again for a mesh of about {count} workers or more, {each}"
    mesh, free = executable.mesh, [_free_axis(executable.mesh)]

    def measure(automatic: bool, other: Mesh) -> int:
        if other.size == mesh.size and not (automatic and mesh.size > 1):
            return _most_held(description)
        return _most_held(recompile(other, automatic=automatic).description)

    # A language model has its own placements for any mesh, even if this one divides nothing.
    dividing = _dividing_axes(executable) or free * (description.decoder is not None)
    for automatic, axes in ((False, dividing), (True, free)):
        if found := _smallest(mesh, axes, partial(measure, automatic), capacity):
            how = ' with shard="auto"' * automatic
            return (
                f"the smallest mesh that would fit is {found[0]}{how}: {each},\n"
                f"  the fullest holds {format_bytes(int(found[1]))}"
            )
    return f"{_NO_MESH}; use a lower precision, or smaller inputs or state"


def check_fit(
    description: Description, recompile: Recompile | None = None, session: SessionChoice = None
) -> None:
    """Raises unless this machine's devices can hold the program in a call of the expected size."""
    executable = description.executable
    devices.require(executable.target)
    gpus = devices.place_workers(executable.mesh, executable.target, SessionOptions.of(session))
    if lack := shortfall(executable, expected_sizes(description), gpus):
        remedy = _remedy(description, recompile, lack.capacity)
        raise ExecutionError(f"the program does not fit: {lack}\n  {remedy}")


@contextmanager
def explaining_limit(recompile: Recompile, mesh: Mesh) -> Iterator[None]:
    """Adds a worker's figures and the smallest mesh to a refusal for the user's memory limit."""

    def needed(refusal: OverLimitError, other: Mesh) -> int:
        if other.size == mesh.size:
            return refusal.needed
        try:
            recompile(other)
        except OverLimitError as error:
            return error.needed
        return 0

    try:
        yield
    except OverLimitError as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                description = recompile(mesh, limited=False).description
        except Error:
            # A module may carry a limit of its own.
            raise error from None
        executable = description.executable
        fullest = max(footprints(executable, expected_sizes(description)), key=sum)
        held = ", ".join(f"{name} {rounded_bytes(n)}" for name, n in fullest._asdict().items())
        axes = _dividing_axes(executable) or [_free_axis(mesh)]
        found = _smallest(mesh, axes, partial(needed, error), error.limit)
        remedy = f"the smallest mesh that would fit is {found[0]}" if found else _NO_MESH
        raise ShardingError(
            f"{error}\n  without the limit, the fullest worker holds: {held}\n  {remedy}"
        ) from None
