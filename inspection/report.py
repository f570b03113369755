"""What a compiled program holds, sends and launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from meshloom.core import executable as ex
from meshloom.core.errors import CompileError, suggestion
from meshloom.core.sizes import Size, evaluate, evaluate_shape, product
from meshloom.driver.placement_checks import named_ports
from meshloom.runtime.saved.source_paths import without_folders
from meshloom.runtime.session.signature import bind_inputs


@dataclass(frozen=True)
class ReportedCollective:
    """`bytes` is the most that one worker puts in. `cause` names the op that needs it."""

    kind: str
    axis: str
    bytes: int
    cause: str


@dataclass(frozen=True)
class KernelSource:
    name: str
    source: str = field(repr=False)


@dataclass(frozen=True)
class Report:
    """Figures that depend on a symbol use the example inputs' sizes, or else 1.

    collectives: one for each that a call runs.
    placements: of each weight, state, input and output, by name.
    weight_bytes, state_bytes, arena_bytes: one entry for each worker.
    kernels: the distinct kernels.
    launches: kernel launches in one call, on the first worker of the stage that has most.
    notes: the tensors of which some worker holds nothing, and the stages that do nothing.
    stages: in a pipeline, those that hold each weight, state, input and output, by name.
    kept_wide: the ops that calibration kept in f32, each with `module`, `op`, `source` and
        `reason`.
    left_as_floats: with quantised weights, the matrices that are not, each with the reason.
    """

    collectives: list[ReportedCollective]
    placements: dict[str, str]
    weight_bytes: list[int]
    state_bytes: list[int]
    arena_bytes: list[int]
    kernels: list[KernelSource]
    launches: int
    notes: list[str]
    stages: dict[str, list[int]]
    kept_wide: list[ex.KeptWide]
    left_as_floats: dict[str, str]


class Amounts:
    """An executable's sizes on each worker, for inputs of these shapes, or else symbols of 1."""

    def __init__(self, executable: ex.Executable, examples: Sequence[tuple[int, ...]]) -> None:
        declared = executable.symbols
        self.symbols = bind_inputs(executable, examples) if examples else dict.fromkeys(declared, 1)
        mesh = executable.mesh
        self._values = [self.symbols | mesh.rank_values(worker) for worker in range(mesh.size)]
        self.on_each = cache(self._on_each)

    def _on_each(self, size: Size) -> list[int]:
        return [evaluate(size, values) for values in self._values]

    def runs(self, kernel: ex.KernelCode, worker: int = 0) -> bool:
        conditions = (*kernel.conditions, kernel.programs - 1)
        return all(self.on_each(size)[worker] >= 0 for size in conditions)


def resized(
    executable: ex.Executable, examples: Sequence[tuple[int, ...]], sizes: Mapping[str, int]
) -> tuple[tuple[int, ...], ...]:
    """The inputs' shapes with other values for some symbols."""
    symbols = Amounts(executable, examples).symbols
    names = [symbol.leaf.name for symbol in symbols]
    for name in sorted(sizes.keys() - names):
        raise CompileError(f'no input has the size "{name}"{suggestion(name, names)}')
    values = {symbol: sizes.get(symbol.leaf.name, size) for symbol, size in symbols.items()}
    return tuple(evaluate_shape(port.layout.shape, values) for port in executable.inputs)


def _stages(executable: ex.Executable) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for port in named_ports(executable) if executable.is_pipeline else ():
        held = executable.tensors[port.tensor].stages
        found[port.name] = sorted({*found.get(port.name, ()), *held})
    return found


def describe(
    executable: ex.Executable, examples: Sequence[tuple[int, ...]], aliases: Mapping[str, str]
) -> Report:
    executable = without_folders(executable)
    mesh, tensors, stages = executable.mesh, executable.tensors, _stages(executable)
    layouts = {port.name: port.layout for port in named_ports(executable)}
    amounts = Amounts(executable, examples)
    on_each = amounts.on_each

    def held(positions: Sequence[int]) -> list[int]:
        sizes = [(position, on_each(tensors[position].nbytes)) for position in positions]
        return [
            sum(each[worker] for position, each in sizes if executable.holds(worker, position))
            for worker in range(mesh.size)
        ]

    launches = [step for step in executable.steps if isinstance(step, ex.Launch)]
    by_stage = [
        [step.kernel for step in launches if executable.holds(first, *step.tensors)]
        for first, *_ in executable.stages
    ]
    launched = [step.kernel for step in launches]
    placements = {name: str(layout) for name, layout in layouts.items()}
    shards = {
        name: [on_each(product(layout.local_shape))[worker] for worker in executable.stages[0]]
        for name, layout in layouts.items()
    }
    idle = [stage for stage, kernels in enumerate(by_stage) if stages and not kernels]
    return Report(
        collectives=[
            ReportedCollective(step.kind, step.axis, max(held([step.source])), step.cause)
            for step in executable.steps
            if isinstance(step, ex.Collective)
        ],
        placements=placements | {name: placements[own] for name, own in aliases.items()},
        weight_bytes=held([weight.tensor for weight in executable.weights]),
        state_bytes=held([state.tensor for state in executable.states]),
        arena_bytes=list(on_each(executable.arena_bytes)),
        kernels=list({k.name: KernelSource(k.name, k.source) for k in launched}.values()),
        launches=max(sum(map(amounts.runs, kernels)) for kernels in by_stage),
        notes=[
            f'{counts.count(0)} of {len(counts)} workers hold nothing of "{name}"'
            for name, counts in shards.items()
            if any(counts) and not all(counts)
        ]
        + [f"stage {stage} has nothing to compute" for stage in idle],
        stages=stages | {name: stages[own] for name, own in aliases.items() if own in stages},
        kept_wide=list(executable.kept_wide),
        left_as_floats=dict(executable.left_as_floats),
    )
