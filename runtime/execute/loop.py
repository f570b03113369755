"""Repeating a call on the workers, with outputs fed back to inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from meshloom.core.errors import ExecutionError, suggestion
from meshloom.core.executable import Executable, Port
from meshloom.core.sizes import Expr, evaluate_shape
from meshloom.core.targets import TargetName

STEPS_AHEAD: dict[TargetName, int] = {"cuda": 4, "cpu": 0, "numpy": 0, "interpret": 0}
"""Only a device that works while the host does gains from steps that nobody has asked for yet."""

Feeds: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of an input's position, and that of the output which replaces it after each step."""


@dataclass(frozen=True)
class Loop:
    """`count` steps, of which `ahead` may have been started beyond the one that is waited for.

    `reported` are the positions, among the outputs and checks, of what the host gets from each
    step: the `watched` outputs, and whatever must be checked against a bound.
    """

    count: int
    ahead: int
    feeds: Feeds
    watched: tuple[int, ...]
    reported: tuple[int, ...]


def make_loop(
    executable: Executable,
    symbols: Mapping[Expr, int],
    count: int,
    feed: Mapping[str, str],
    watch: Sequence[str],
) -> Loop:
    """`feed` maps the names of inputs to those of outputs. Refuses pairs that do not fit."""
    inputs, outputs = executable.inputs, executable.outputs

    def form(port: Port) -> tuple[object, ...]:
        dtype = executable.tensors[port.tensor].dtype
        return evaluate_shape(port.layout.shape, symbols), dtype, port.layout.placement

    feeds = tuple((_find(i, inputs, "input"), _find(o, outputs, "output")) for i, o in feed.items())
    for target, source in ((inputs[i], outputs[o]) for i, o in feeds):
        if form(target) != form(source):
            raise ExecutionError(
                f'"{source.name}" cannot feed "{target.name}": '
                "they differ in shape, element type or placement"
            )
    watched = tuple(_find(name, outputs, "output") for name in watch)
    results = (*outputs, *executable.checks)
    bounded = (o for i, o in feeds if inputs[i].bound is not None)
    reported = tuple(dict.fromkeys((*watched, *bounded, *range(len(outputs), len(results)))))
    overwritten = {inputs[i].tensor for i, _ in feeds}
    for port in (results[position] for position in (*reported, *(o for _, o in feeds))):
        if executable.owner(port.tensor) in overwritten:
            raise ExecutionError(f'"{port.name}" is itself an input that each step overwrites')
    return Loop(count, STEPS_AHEAD[executable.target], feeds, watched, reported)


def _find(name: str, ports: Sequence[Port], role: str) -> int:
    names = [port.name for port in ports]
    if name not in names:
        raise ExecutionError(f'the program has no {role} "{name}"{suggestion(name, names)}')
    return names.index(name)
