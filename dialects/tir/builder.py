"""Writing a kernel in Python, one tensor at a time."""

from collections.abc import Callable, Sequence

from meshloom.core.bounds import Axis, Ranges
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import Shape, var
from meshloom.dialects.tir.kernel import Block, Kernel, Loop, Statement, blocks, buffers_used
from meshloom.dialects.tir.terms import Buffer, Subscript, Term, is_less, select


def axes_over(shape: Shape, prefix: str = "i") -> tuple[Ranges, Shape]:
    """Axes that cover a shape, and the index that they spell. A dimension of 1 needs no axis."""
    axes = [Axis(var(f"{prefix}{dim}"), size) for dim, size in enumerate(shape)]
    index = tuple(0 if axis.extent == 1 else axis.var for axis in axes)
    return tuple(axis for axis in axes if axis.extent != 1), index


class KernelBuilder:
    """Collects blocks. Each `element` function gets indices and returns a scalar term."""

    def __init__(self, inputs: Sequence[Buffer]) -> None:
        self.inputs = tuple(inputs)
        self._body: list[Statement] = []
        self._name = Namer(buffer.name for buffer in inputs)

    def compute(self, shape: Shape, element: Callable[[Shape], Term], name: str = "out") -> Buffer:
        return self.reduce("sum", shape, (), lambda i, _: element(i), name)

    def reduce(
        self,
        combiner: str,
        shape: Shape,
        extents: Shape,
        element: Callable[[Shape, Shape], Term],
        name: str,
    ) -> Buffer:
        (spatial, i), (reduce, r) = axes_over(shape), axes_over(extents, "r")
        value = element(i, r)
        buffer = self.buffer(shape, value.dtype, name)
        self.add(Block(spatial, buffer[i], value, reduce, combiner if reduce else None))
        return buffer

    def scatter(
        self,
        shape: Shape,
        extents: Shape,
        place: Callable[[Shape], Subscript],
        element: Callable[[Shape], Term],
        name: str,
    ) -> Buffer:
        """Stores each element of `extents` at its `place`. Each place is taken exactly once."""
        spatial, i = axes_over(extents)
        value = element(i)
        buffer = self.buffer(shape, value.dtype, name)
        self.add(Block(spatial, buffer[place(i)], value))
        return buffer

    def scan(
        self,
        shape: Shape,
        axis: int,
        element: Callable[[Shape], Term],
        name: str,
        combine: Callable[[Term, Term], Term] | None = None,
    ) -> Buffer:
        """Running sums along `axis`, or else what `combine` makes of the result so far."""
        step = Axis(var("t"), shape[axis])
        spatial, i = axes_over((*shape[:axis], 1, *shape[axis + 1 :]))
        here, before = ((*i[:axis], at, *i[axis + 1 :]) for at in (step.var, step.var - 1))
        value = element(here)
        buffer = self.buffer(shape, value.dtype, name)
        if combine:
            value = select(is_less(step.var, 1), value, combine(buffer[before], value))
        else:
            value = buffer[before] + value
        self.repeat(step, Block(spatial, buffer[here], value))
        return buffer

    def buffer(self, shape: Shape, dtype: DType, name: str) -> Buffer:
        """One that the caller's own blocks will write."""
        return Buffer(self._name(name), shape, dtype)

    def repeat(self, step: Axis, *body: Block) -> None:
        """Runs the blocks for each value of `step`, in order."""
        self._body.append(Loop((step,), body))

    def add(self, block: Block) -> None:
        self._body.append(block.simplified())

    def finish(self, *outputs: Buffer) -> Kernel:
        """The kernel, without the statements that no output needs."""
        needed, kept = set(outputs), list[Statement]()
        for statement in reversed(self._body):
            if any(block.buffer in needed for block in blocks((statement,))):
                needed.update(buffers_used((statement,)))
                kept.append(statement)
        body = tuple(reversed(kept))
        written = dict.fromkeys(block.buffer for block in blocks(body))
        scratch = tuple(buffer for buffer in written if buffer not in outputs)
        return Kernel(self.inputs, outputs, body, scratch)
