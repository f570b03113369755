"""What every pass needs to rewrite a graph: a driver, and a table of kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count

from xdsl.dialects.builtin import (
    ArrayAttr,
    FileLineColLoc,
    FusedLoc,
    ModuleOp,
    NameLoc,
    StringAttr,
    SymbolRefAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from meshloom.core.errors import CompileError, Error
from meshloom.dialects.dist import DistTensorType
from meshloom.dialects.local_call import LocalCallOp
from meshloom.dialects.relax.function import graph_functions
from meshloom.dialects.relax.marks import OWN_NAME
from meshloom.dialects.relax.operator import OPS, TensorOp
from meshloom.dialects.relax.ops import CallTIROp, KernelCallOp, bind_call
from meshloom.dialects.relax.types import TensorType, spec_of, tensor_type
from meshloom.dialects.syntax import Spec
from meshloom.dialects.text import diagnostics
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.ops import FuncOp, KernelOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.dialects.tir.writer import write_kernel


@dataclass
class _Located(RewritePattern):
    """Tries patterns in turn. New ops take the location of the op that was matched."""

    patterns: Sequence[RewritePattern]

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        def locate(new: Operation) -> None:
            if type(new.location) is UnknownLoc:
                new.location = op.location

        rewriter.operation_insertion_handler.append(locate)
        try:
            for pattern in self.patterns:
                if not rewriter.has_done_action:
                    pattern.match_and_rewrite(op, rewriter)
        except Error as error:
            diagnostics.locate(error, op.location)
            raise
        rewriter.operation_insertion_handler.remove(locate)


def rewrite_graphs(module: ModuleOp, *patterns: RewritePattern, repeat: bool = False) -> None:
    """Applies patterns to each graph op in order, once or until none matches. Drops dead ops."""
    for function in graph_functions(module):
        walker = PatternRewriteWalker(_Located(patterns), apply_recursively=repeat)
        # An argument's hint can be its name, and xDSL gives it that of any value that it replaces.
        hints = {argument: argument.name_hint for argument in function.body.block.args}
        walker.rewrite_region(function.body)
        for argument, hint in hints.items():
            argument.name_hint = hint
        for op in reversed(list(function.body.block.ops)):
            if is_trivially_dead(op):
                Rewriter.erase_op(op)


def describe_location(op: Operation) -> str:
    """The module path and source line that an op came from, as far as they are known.

    A merged op came from several.
    """
    return _describe(op.location)


def _describe(location: Attribute) -> str:
    if isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
        return "; ".join(dict.fromkeys(filter(None, map(_describe, location.locations.data))))
    parts: list[str] = []
    while isinstance(location, NameLoc):
        parts.append(location.desc.data)
        location = location.location
    if isinstance(location, FileLineColLoc):
        parts.append(f"{location.filename.data}:{location.line.data}")
    return ", ".join(filter(None, parts))


@lru_cache(maxsize=1 << 12)
def _instantiate(kernel: Kernel, actual: tuple[Spec, ...]) -> Kernel:
    values = bind_call([buffer.spec for buffer in kernel.inputs + kernel.outputs], actual)
    kernel = kernel.substituted(values) if values else kernel
    pairs = zip(kernel.inputs + kernel.outputs, actual, strict=True)
    respelled = {b: replace(b, shape=spec.shape) for b, spec in pairs if b.spec != spec}
    return kernel.with_buffers(respelled) if respelled else kernel


def result_types(kernel: Kernel) -> list[TensorType]:
    return [tensor_type(buffer.spec) for buffer in kernel.outputs]


class Kernels:
    """The kernel behind each op. New kernels reach the module only if they are still called when
    the pass ends, and equal ones are written once.
    """

    def __init__(self, module: ModuleOp) -> None:
        self._module = module
        self.written = {op.sym_name.data: op for op in module.ops if isinstance(op, KernelOp)}
        self._called = {call.kernel_name for call in self._calls()}
        self._read: dict[str, Kernel] = {}
        self._new: dict[Operation, Kernel] = {}

    def _calls(self) -> list[KernelCallOp]:
        ops = (op for function in graph_functions(self._module) for op in function.body.block.ops)
        return [op for op in ops if isinstance(op, KernelCallOp)]

    @property
    def uncalled(self) -> list[FuncOp]:
        found = (op for name, op in self.written.items() if name not in self._called)
        return [op for op in found if isinstance(op, FuncOp)]

    def is_tir(self, call: KernelCallOp) -> bool:
        """Whether its kernel is not yet in the tile dialect."""
        return call in self._new or isinstance(self.written[call.kernel_name], FuncOp)

    def of(self, op: TensorOp | KernelCallOp) -> Kernel:
        """In terms of the op's own sizes."""
        if isinstance(op, TensorOp):
            return op.kernel
        if op in self._new:
            return self._new[op]
        name = op.kernel_name
        if not isinstance(self.written[name], FuncOp):
            raise CompileError(f"@{name} is already in the tile dialect, and this step needs tir")
        if name not in self._read:
            self._read[name] = read_kernel(self.written[name])
        return _instantiate(self._read[name], op.specs)

    def call(
        self,
        name: str,
        kernel: Kernel,
        inputs: Sequence[SSAValue],
        results: Sequence[Attribute] | None = None,
    ) -> CallTIROp:
        updated = [kernel.inputs.index(b) for b in kernel.outputs if b in kernel.inputs]
        op = CallTIROp(name, inputs, results or result_types(kernel), updated)
        self._new[op] = kernel
        return op

    def replace(
        self, call: CallTIROp, kernel: Kernel, results: Sequence[Attribute] | None = None
    ) -> None:
        """Puts a call of another kernel in its place, with its name, operands and attributes."""
        made = self.call(call.kernel_name, kernel, call.inputs, results)
        made.location, made.attributes = call.location, call.attributes
        Rewriter.replace_op(call, made)

    def call_locally(
        self,
        name: str,
        kernel: Kernel,
        inputs: Sequence[SSAValue],
        types: Sequence[DistTensorType],
    ) -> LocalCallOp:
        """A call of one worker's kernel. `types` place the operands, and then the results."""
        op = LocalCallOp.of(name, inputs, types[: len(inputs)], types[len(inputs) :])
        self._new[op] = kernel
        return op

    def call_operator(self, name: str, *inputs: SSAValue, **options: object) -> CallTIROp:
        """A call of the kernel of `relax.<name>`."""
        kernel = OPS[name].OPERATOR.kernel(list(map(spec_of, inputs)), **options)
        return self.call(name, kernel, inputs)

    def commit(self) -> None:
        calls = self._calls()
        for name in self._called - {call.kernel_name for call in calls if call not in self._new}:
            Rewriter.erase_op(self.written[name])
        taken = {op.sym_name.data for op in self._module.ops if hasattr(op, "sym_name")}
        names: dict[Kernel, SymbolRefAttr] = {}
        for call in calls:
            if (kernel := self._new.get(call)) is None:
                continue
            if kernel.anonymous not in names:
                wanted = (call.kernel_name + f"_{n}" * (n > 0) for n in count())
                name = next(n for n in wanted if n not in taken)
                names[kernel.anonymous] = SymbolRefAttr(name)
                taken.add(name)
                first_graph = InsertPoint.before(graph_functions(self._module)[0])
                Rewriter.insert_op(write_kernel(name, kernel), first_graph)
            call.callee = names[kernel.anonymous]


@contextmanager
def editing_kernels(module: ModuleOp) -> Iterator[Kernels]:
    kernels = Kernels(module)
    yield kernels
    kernels.commit()


def kernel_name(op: TensorOp | KernelCallOp) -> str:
    """A user's operator has one name, whichever of its kernels is called."""
    if isinstance(op, TensorOp):
        return op.OPERATOR.name
    own = op.attributes.get(OWN_NAME)
    return own.data if isinstance(own, StringAttr) else op.kernel_name
