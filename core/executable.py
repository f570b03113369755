"""A compiled program as plain data: what the compiler writes and the runtime reads.

One executable serves all workers. Its sizes are in terms of symbols, which the inputs of a call
fix, and of the worker's coordinates. Tensors are dense, row-major, and named by their position in
`Executable.tensors`.

In a pipeline, each tensor names the stages that hold it, and a worker runs the steps whose tensors
it holds. Layouts are then on the mesh of one stage.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from meshloom.core.cpus import Cpu
from meshloom.core.dtypes import DType
from meshloom.core.gpus import Gpu
from meshloom.core.layout import Layout
from meshloom.core.mesh import STAGE_AXIS, Mesh
from meshloom.core.quantization import Quantized
from meshloom.core.sizes import Expr, Shape, Size, leaves, product
from meshloom.core.targets import Target, TargetName

ALIGNMENT = 128
MAX_NARROW_INDEX = 2**31 - 1


@dataclass(frozen=True)
class Tensor:
    """One worker's shard. `offset` is its place in the arena in bytes, if it lives there.

    `stages` are those that hold it. Outside a pipeline there are none, and every worker does.
    A view lies in the earlier tensor `base`, which is no view, and `offset` counts from there.
    """

    shape: Shape
    dtype: DType
    offset: Size | None = None
    stages: tuple[int, ...] = ()
    base: int | None = None

    @cached_property
    def nbytes(self) -> Size:
        return product(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Port:
    """A whole tensor that crosses between the caller and the workers, or stays on them as state.

    `bound` says that it indexes a dimension of that length, so each value must be in `[0, bound)`.
    With `faults`, if its greatest element is `n > 0`, the call failed with `faults[-n]`.
    Of a `sparse` state, much may never be written, and on the host that takes no memory.
    """

    name: str
    layout: Layout
    tensor: int
    bound: Size | None = None
    faults: tuple[str, ...] = ()
    sparse: bool = False


@dataclass(frozen=True)
class Read:
    """The worker's shard of the stored tensor `name`, converted to `dtype`.

    If it is `quantized`, no tensor is stored under `name`: the loader makes it from another. With
    `bits`, its values take only that many each, and share bytes along the last dimension.
    """

    name: str
    layout: Layout
    dtype: DType
    quantized: Quantized | None = None
    bits: int = 0

    @property
    def source(self) -> tuple[str, Shape]:
        """The name and shape of the stored tensor."""
        if self.bits:
            *rows, length = self.layout.shape
            return self.name, (*rows, (length * self.bits + 7) // 8)
        if self.quantized is None:
            return self.name, self.layout.shape
        pairs = zip(self.layout.shape, self.quantized.strides, strict=True)
        return self.quantized.source, tuple(size * stride for size, stride in pairs)


@dataclass(frozen=True)
class Transform:
    """A named step on local shards: `cast(dtype)`, `transpose(*order)`, `concatenate(axis)`,
    `words(bits)` or `panels(axis, columns)`.
    """

    step: str
    arguments: tuple[int | str, ...]
    inputs: tuple[Recipe, ...]


Recipe: TypeAlias = Read | Transform


def reads(recipe: Recipe) -> list[Read]:
    if isinstance(recipe, Read):
        return [recipe]
    return [read for source in recipe.inputs for read in reads(source)]


@dataclass(frozen=True)
class Weight:
    """A tensor that is loaded once and stays on the worker."""

    recipe: Recipe
    tensor: int


@dataclass(frozen=True)
class Descriptor:
    """A launch's tensor at `position`, as a matrix whose columns are its last dimension. TMA
    copies tiles of it, whose shape is `box`.
    """

    position: int
    box: tuple[int, int]


@dataclass(frozen=True)
class KernelCode:
    """A module that defines the function `name`, in Python or in LLVM IR.

    In LLVM it is `void(ptr arguments, i64 first, i64 last, ptr scratch, ptr stop)`, which runs the
    programs in `[first, last)`, of `programs` independent ones. `arguments` holds a word of 64 bits
    for each tensor's address, and then for each of `sizes`. `scratch` points to that many bytes of
    the thread's own, aligned to `ALIGNMENT`. Once the i32 at `stop` is not zero, it may return
    early.

    A Python function takes its tensors, then its `descriptors`, then the values of `sizes`. On the
    host the tensors are NumPy arrays, and the function is simply called. Otherwise it is a
    Triton kernel, launched on a one-dimensional grid of `programs`. It is skipped unless each of
    `conditions` is non-negative and `programs` is positive. A `dependent` kernel waits for the one
    before it by itself, so it may start early. Unless a Triton kernel is `wide`, its tensors may
    have at most `MAX_NARROW_INDEX` elements.

    `bytes` is what it must read and write, each byte counted once, and `flops` is the
    multiplications and additions in its matmuls. A loop that data can cut short counts in full.
    """

    name: str
    source: str
    sizes: tuple[Size, ...] = ()
    conditions: tuple[Size, ...] = ()
    programs: Size = 1
    warps: int = 4
    stages: int = 1
    descriptors: tuple[Descriptor, ...] = ()
    dependent: bool = False
    bytes: Size = 0
    flops: Size = 0
    wide: bool = False
    language: Literal["python", "llvm"] = "python"
    scratch: Size = 0


@dataclass(frozen=True)
class Launch:
    """`modules` are the paths of the model's modules whose ops it runs."""

    kernel: KernelCode
    tensors: tuple[int, ...]
    modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Collective:
    """An exchange among the W workers along one mesh axis, whose shapes agree.

    | kind             | source   | target   |
    | `all_reduce`     | [...]    | [...]    | (they may be the same memory)
    | `all_gather`     | [...]    | [W, ...] |
    | `reduce_scatter` | [W, ...] | [...]    |
    | `all_to_all`     | [W, ...] | [W, ...] | (row j goes to worker j)
    | `broadcast`      | [...]    | [...]    | (from `root`)
    | `scatter`        | [W, ...] | [...]    | (from `root`)
    | `gather`         | [...]    | [W, ...] | (only the target of `root` is written)
    | `send`           | [...]    | [...]    | (from `root` to `receiver`; no other takes part)
    | `halo_exchange`  | [m, ...] | [n, ...] | (`m` and `n` differ between workers)

    The source and target of a halo exchange are runs of one tensor's rows, from `first_rows` on.
    Its `axis` may name several, as in `"dp,tp"`, which act as one.
    """

    kind: str
    axis: str
    source: int
    target: int
    reduction: str | None = None
    cause: str = ""
    root: int = 0
    receiver: int = 0
    first_rows: tuple[Size, ...] = ()


@dataclass(frozen=True)
class KeptWide:
    """An op that calibration kept in f32, and what happens if it alone is converted."""

    module: str
    op: str
    source: str
    reason: str


@dataclass(frozen=True)
class Executable:
    """`states` start as zeros and keep their contents between calls.

    `checks` are read after a call like `outputs`, but only to be checked against their bounds
    or faults. An output may be the same tensor as an input, a weight or another output.
    A call is refused unless each size in `requires` is non-negative. `gpu` or `cpu` is the
    hardware that the kernels were tiled for. NumPy kernels have neither.
    """

    mesh: Mesh
    target: TargetName
    tensors: tuple[Tensor, ...]
    inputs: tuple[Port, ...]
    weights: tuple[Weight, ...]
    states: tuple[Port, ...]
    outputs: tuple[Port, ...]
    checks: tuple[Port, ...]
    steps: tuple[Launch | Collective, ...]
    arena_bytes: Size
    requires: tuple[Size, ...] = ()
    gpu: Gpu | None = None
    cpu: Cpu | None = None
    kept_wide: tuple[KeptWide, ...] = ()
    left_as_floats: tuple[tuple[str, str], ...] = ()
    """The weights that were not quantised though that was asked for, each with the reason."""

    @property
    def compiled_for(self) -> Target:
        return Target(self.target, self.gpu or self.cpu)

    @property
    def symbols(self) -> frozenset[Expr]:
        """The symbols that the inputs of a call fix."""
        return leaves(*(size for port in self.inputs for size in port.layout.shape))

    @cached_property
    def residents(self) -> tuple[Weight, ...]:
        """All that stays on the workers: the weights, then each state as if it were one."""
        dtypes = (self.tensors[port.tensor].dtype for port in self.states)
        pairs = zip(self.states, dtypes, strict=True)
        return (*self.weights, *(Weight(Read(p.name, p.layout, d), p.tensor) for p, d in pairs))

    @cached_property
    def is_pipeline(self) -> bool:
        return any(tensor.stages for tensor in self.tensors)

    @cached_property
    def stages(self) -> list[tuple[int, ...]]:
        """The workers of each stage. Outside a pipeline, all of them are one stage."""
        if not self.is_pipeline:
            return [tuple(range(self.mesh.size))]
        return list(zip(*self.mesh.groups(STAGE_AXIS), strict=True))

    @cached_property
    def _places(self) -> dict[int, tuple[int, int]]:
        return {w: (s, n) for s, workers in enumerate(self.stages) for n, w in enumerate(workers)}

    def rank_in_stage(self, worker: int) -> int:
        """Its number within its stage, by which layouts know it."""
        return self._places[worker][1]

    def holds(self, worker: int, *tensors: int) -> bool:
        if not self.is_pipeline:
            return True
        stage = self._places[worker][0]
        return all(stage in (self.tensors[tensor].stages or (stage,)) for tensor in tensors)

    def owner(self, tensor: int) -> int:
        """The tensor whose memory this one is, or is a view of."""
        base = self.tensors[tensor].base
        return tensor if base is None else base

    def holders(self, tensor: int) -> tuple[int, ...]:
        """By rank in the stage, the workers of the first stage that holds it."""
        return self.stages[min(self.tensors[tensor].stages, default=0)]
