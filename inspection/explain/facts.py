"""What an explanation says, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

from meshloom.core.layout import Layout
from meshloom.core.mesh import Mesh
from meshloom.core.sizes import Expr
from meshloom.inspection.report import Report


class Name(str):
    """The path of a module or a tensor, in which a number may count layers."""


@dataclass(frozen=True)
class OpLocation:
    """An op, its module, and the `FILE:LINE` that it was written at, as far as they are known.

    For an argument, `op` is such as "the weight", and `module` its name.
    """

    op: str
    module: Name = field(default_factory=Name)
    source: str = ""

    def __str__(self) -> str:
        joint = " " if self.op.startswith("the ") else " in "
        return joint.join(filter(None, (self.op, self.module)))


@dataclass(frozen=True)
class Origin:
    """Where a placement came from.

    asked: what was written, if the compiler then chose the cut.
    sources: for each mesh axis that cuts an inferred tensor, the nearest one that it follows.
    """

    how: Literal["named", "default plan", "planned", "inferred", "tied", "default", "unknown"]
    asked: str = ""
    sources: tuple[tuple[str, Name], ...] = ()


@dataclass(frozen=True)
class Placed:
    """`dtype` is the type that workers hold, and `bytes` the most that one of them does."""

    name: Name
    role: str
    shape: tuple[int, ...]
    dtype: str
    layout: Layout
    bytes: int
    stages: tuple[int, ...]
    origin: Origin


@dataclass(frozen=True)
class Cause:
    """The op to look at. If another is part of the `reason`, that has a `{}` for it."""

    site: OpLocation
    reason: str
    other: OpLocation | None = None

    @property
    def why(self) -> str:
        return self.reason.format(self.other) if self.other else self.reason


@dataclass(frozen=True)
class CollectiveFact:
    """A collective. One that small ones were merged into has the causes of them all."""

    kind: str
    axis: str
    bytes: int
    causes: tuple[Cause, ...]


@dataclass(frozen=True)
class Wide:
    site: OpLocation
    reason: str


@dataclass(frozen=True)
class Estimate:
    """The cost model's seconds for one call, at the rates of `arch`. Not a measurement."""

    arch: str
    computation: float
    communication: float
    has_measured_rates: bool = False

    @property
    def basis(self) -> str:
        if self.has_measured_rates:
            return "this CPU's measured rates"
        return f"the nominal rates of {self.arch}"

    @property
    def seconds(self) -> float:
        return self.computation + self.communication


@dataclass(frozen=True)
class Lodger:
    """A tensor in the arena, from its `first` step to its `last`, and the step that writes it."""

    first: int
    last: int
    offset: int
    bytes: int
    label: str
    is_received: bool


@dataclass(frozen=True)
class Arena:
    """That of one stage's fullest worker, who takes so many `steps`."""

    worker: int
    bytes: int
    steps: int
    lodgers: tuple[Lodger, ...]


@dataclass(frozen=True)
class Listing:
    """A fused kernel, the modules that call it, and the source of each function that it became."""

    name: str
    calls: int
    modules: tuple[Name, ...]
    tir: str
    triton: tuple[str, ...]
    host: tuple[str, ...]


@dataclass(frozen=True)
class Facts:
    """`stages` has the workers of each stage, and `sizes` the symbols' values in all figures."""

    mesh: Mesh
    stages: list[tuple[int, ...]]
    target: str
    arch: str | None
    precision: str
    sizes: dict[Expr, int]
    report: Report
    tensors: list[Placed]
    collectives: list[CollectiveFact]
    wide: list[Wide]
    estimate: Estimate | None
    arenas: list[Arena]
    notes: list[Name]
