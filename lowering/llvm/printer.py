"""From a scheduled tir kernel to LLVM IR: a module with one function for each launch."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from meshloom.core import executable as ex
from meshloom.core.bounds import Ranges, point_count
from meshloom.core.errors import CompileError
from meshloom.core.naming import Namer
from meshloom.core.sizes import Size, ceildiv, in_order, product
from meshloom.dialects.tir.kernel import Bind, Block, Kernel, Loop, Statement, buffers_used
from meshloom.dialects.tir.lanes import stride_along
from meshloom.dialects.tir.terms import Buffer, Load, substitute_term
from meshloom.lowering.llvm.block import BlockWriter
from meshloom.lowering.llvm.builder import Builder, Value, constant
from meshloom.lowering.llvm.indices import Indices
from meshloom.lowering.llvm.scalars import memory_type

_ZERO = constant(0, "i64")


class _Launch:
    """The function of one grid. `scratch` is the bytes that a thread needs for it, of which the
    first are the spare slot that takes dropped stores.
    """

    def __init__(self, kernel: Kernel, loop: Loop) -> None:
        self.b = b = Builder({})
        self.kernel, self.loop = kernel, loop
        self.scratch: Size = ex.ALIGNMENT
        kinds = {"arguments": "ptr", "first": "i64", "last": "i64", "scratch": "ptr", "stop": "ptr"}
        self.arguments = [b.argument(*each) for each in kinds.items()]
        words, self._first, self._last, self._memory, self._stop = self.arguments
        self._used = buffers_used((loop,))

        def word(position: int, element: str, name: str) -> Value:
            place = b.pure(f"getelementptr i64, {words}, i64 {position}", "ptr", 1)
            return b.pure(f"load {element}, {place}", element, 1, name=name)

        parameters = kernel.parameters
        self.pointers = {
            buffer: word(n, "ptr", buffer.name)
            for n, buffer in enumerate(parameters)
            if buffer in self._used
        }
        self.sizes = in_order(name for name in kernel.leaves if name.leaf.kind != "var")
        values = enumerate(self.sizes, len(parameters))
        self.indices = Indices(b, {size: word(n, "i64", size.leaf.name) for n, size in values})

    def write(self) -> None:
        self._allocate([buffer for buffer in self.kernel.scratch if buffer in self._used])
        self.b.loop("program", self._first, self._last, 1, self._program)

    def _program(self, number: Value, _: object) -> list[Value]:
        b, axes = self.b, self.loop.axes
        assert self.loop.grid
        if self.loop.grid.reversed:
            number = b.binary("sub", self.indices.scalar(_points(axes) - 1), number)
        for name, extent in axes[:0:-1]:
            divisor = b.intrinsic("smax", self.indices.scalar(extent), 1)
            self.indices.names[name] = b.binary("urem", number, divisor)
            number = b.binary("udiv", number, divisor)
        self.indices.names.update((name, number) for name, _ in axes[:1])
        self._body(self.loop, axes)
        return []

    def _allocate(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            start = self.indices.scalar(self.scratch)
            text = f"getelementptr i8, {self._memory}, {start}"
            self.pointers[buffer] = self.b.pure(text, "ptr", 1, start, name=buffer.name)
            nbytes = product(map(point_count, buffer.shape)) * buffer.dtype.itemsize
            self.scratch += ceildiv(nbytes, ex.ALIGNMENT) * ex.ALIGNMENT

    def _body(self, loop: Loop, ranges: Ranges) -> None:
        self._allocate(loop.scratch)
        for statement in loop.body:
            self._statement(statement, ranges)
            ranges += (statement.axis,) if isinstance(statement, Bind) else ()

    def _statement(self, statement: Statement, ranges: Ranges) -> None:
        b = self.b
        if isinstance(statement, Loop):
            self._loops(statement, 0, ranges)
        elif isinstance(statement, Block):
            assert self.loop.grid
            ahead = dict.fromkeys(self.kernel.inputs, self.loop.grid.prefetch)
            places = self.indices, self.pointers, self._memory
            later = self._upcoming(statement, ranges), self._epilogue(statement)
            BlockWriter(statement, *places, ranges, ahead, *later).write()
        else:
            element = memory_type(statement.source.dtype)
            value = b.emit(
                f"load {element}, {self.pointers[statement.source]}", element, 1, b.depth
            )
            b.forget_loads()
            value = value if element == "i64" else b.convert("sext", value, "i64")
            value = b.intrinsic("smin", value, self.indices.scalar(statement.limit))
            self.indices.names[statement.var] = b.intrinsic("smax", value, 0)

    def _upcoming(self, block: Block, ranges: Ranges) -> list[Load]:
        """With several stages, what the block reads of the arguments in its loop's next trip."""
        assert self.loop.grid
        if self.loop.grid.stages == 1 or ranges[-1:] == self.loop.axes[-1:]:
            return []
        trip, given = ranges[-1].var, self.kernel.parameters
        moving = (read for read in block.reads if read.buffer in given and trip in read.leaves)
        later = (substitute_term(read, {trip: trip + 1}) for read in moving)
        return [read for read in later if isinstance(read, Load)]

    def _epilogue(self, block: Block) -> list[Load]:
        """What the program's last block reads and writes of the arguments, at a sum's points."""
        assert self.loop.grid
        last, given = self.loop.body[-1], self.kernel.parameters
        if not (self.loop.grid.early_results and block.reduce and isinstance(last, Block)):
            return []
        own, known = dict(block.spatial).keys(), dict(last.spatial).keys()
        accesses = (last.target, *last.reads) if own == known else ()
        along = next((name for name, _ in block.vectorize), None)
        whole = (a for a in accesses if a.buffer in given and not a.operands and own <= a.leaves)
        return [each for each in whole if along and stride_along(each, along, 2) == 1]

    def _loops(self, loop: Loop, position: int, ranges: Ranges) -> None:
        if position == len(loop.axes):
            self._body(loop, ranges + loop.axes)
            return
        b, (name, extent) = self.b, loop.axes[position]

        def body(counter: Value, _: object) -> list[Value]:
            self.indices.names[name] = counter
            self._loops(loop, position + 1, ranges)
            return []

        b.loop(name.leaf.name, _ZERO, self.indices.scalar(extent), 1, body, stop=self._stop)


def _points(axes: Ranges) -> Size:
    return product(point_count(axis.extent) for axis in axes)


def _launches(kernel: Kernel) -> Iterator[Loop]:
    loops = [loop for loop in kernel.body if isinstance(loop, Loop)]
    for buffer in kernel.scratch:
        if sum(buffer in buffers_used((loop,)) for loop in loops) > 1:
            raise CompileError(f"several grids use the scratch %{buffer.name}; make it a result")
    yield from loops


@lru_cache(maxsize=1 << 12)
def _printed(kernel: Kernel, loop: Loop) -> tuple[_Launch, Callable[[str], str]]:
    launch = _Launch(kernel, loop)
    launch.write()

    def source(name: str) -> str:
        head = f"void @{name}({', '.join(map(str, launch.arguments))}) nounwind"
        return "\n\n".join([launch.b.define(head), *launch.b.globals.values()]) + "\n"

    return launch, source


def llvm_namer() -> Namer:
    """One that avoids the functions of the C library that generated code may call."""
    of_math = (*dir(math), "sincos", "round", "roundeven", "rint", "fma")
    return Namer(("zeros", "memcpy", "memmove", "memset", *of_math, *(f"{n}f" for n in of_math)))


def print_llvm(kernel: Kernel, name: Callable[[str], str], origin: str) -> list[ex.KernelCode]:
    """`name` gives each function a name of its own, which is close to `origin`."""
    found = []
    for loop in _launches(kernel):
        assert loop.grid
        (launch, source), own = _printed(kernel, loop), name(origin)
        comment = origin.encode("unicode_escape").decode().replace(".", ", ")
        found.append(
            ex.KernelCode(
                own,
                f"; From {comment}.\n{source(own)}",
                launch.sizes,
                tuple(high - low for low, high in loop.grid.conditions),
                _points(loop.axes),
                bytes=loop.grid.cost[0],
                flops=loop.grid.cost[1],
                language="llvm",
                scratch=launch.scratch,
            )
        )
    return found
