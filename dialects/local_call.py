"""A call of one worker's kernel from the global view."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Self

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from meshloom.core.layout import place
from meshloom.core.placement import R
from meshloom.core.sizes import Size, leaves
from meshloom.dialects.ccl import CollectiveOp
from meshloom.dialects.dist import AnnotateOp, DistTensorType, ReshardOp
from meshloom.dialects.relax.ops import KernelCallOp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.syntax import Spec, as_parse_error, parse_value, require
from meshloom.dialects.tir.kernel import Bind, Block, Kernel, statements
from meshloom.dialects.tir.ops import FuncOp
from meshloom.dialects.tir.reader import read_kernel
from meshloom.dialects.tir.terms import Buffer


@irdl_op_definition
class LocalCallOp(KernelCallOp):
    """`%y = relax.call_tir_local_view @kernel(%x as !rows, %w) : !partial`

    The kernel takes and gives one worker's shards of these `!dist.tensor` types. An operand needs
    no `as` if its own type, or the annotation that gives it, says how it is placed.
    """

    name = "relax.call_tir_local_view"
    placements = prop_def(ArrayAttr[DistTensorType])

    @classmethod
    def of(
        cls,
        callee: str,
        inputs: Sequence[SSAValue],
        placements: Iterable[DistTensorType],
        results: Sequence[Attribute],
        updated: Sequence[Size] = (),
    ) -> Self:
        op = cls(callee, inputs, results, updated)
        op.placements = ArrayAttr(placements)
        return op

    @property
    def stated(self) -> list[DistTensorType]:
        """The types of the operands as the kernel needs them, then those of the results."""
        results = (kind for kind in self.result_types if isinstance(kind, DistTensorType))
        return [*self.placements, *results]

    @property
    def specs(self) -> tuple[Spec, ...]:
        return tuple(kind.local.spec for kind in self.stated)

    def describe(self, position: int) -> str:
        return f"{super().describe(position)}, one worker's shard of {self.stated[position]}"

    def verify_(self) -> None:
        values, stated = (*self.inputs, *self.outputs), self.stated
        require(len(self.placements) == len(self.inputs), "each operand needs one placement")
        require(len(stated) == len(values), "each result needs a !dist.tensor type")
        for value, kind in zip(values, stated, strict=True):
            require(spec_of(value) == kind.spec, f"<{spec_of(value)}> cannot be taken as {kind}")
        require(len({kind.layout.mesh for kind in stated}) <= 1, "the meshes differ")
        super().verify_()
        callee = self.lookup()
        for position, result in zip(callee.positions, stated[len(self.inputs) :], strict=True):
            is_kept = position not in self.updated or stated[position] == result
            require(is_kept, "an update in place cannot change a placement")
        if isinstance(callee, FuncOp):
            self._verify_replicas(read_kernel(callee))

    def _verify_replicas(self, kernel: Kernel) -> None:
        """Later passes take any one worker's copy of a result that is said to be `R`."""
        mesh, count = self.stated[0].layout.mesh, len(self.inputs)
        for axis, (name, rank) in enumerate(zip(mesh.axes, mesh.ranks, strict=True)):
            is_whole = [kind.layout.placement[axis] == R for kind in self.stated]
            shards = {b for b, whole in zip(kernel.inputs, is_whole, strict=False) if not whole}
            differing = _differing(kernel, shards, rank)
            for buffer, whole in zip(kernel.outputs, is_whole[count:], strict=True):
                require(
                    not (whole and buffer in differing),
                    f"%{buffer.name} of @{self.kernel_name} differs between the workers along "
                    f"{name}, so it cannot be R there; state a shard, or a partial such as P(sum)",
                )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        placements: list[DistTensorType] = []

        def operand() -> SSAValue:
            start, value = parser.pos, parse_value(parser)
            with as_parse_error(parser):
                kind = parser.parse_type() if parser.parse_optional_keyword("as") else _own(value)
            if not isinstance(kind, DistTensorType):
                advice = "write `as !dist.tensor<...>` after it, or annotate it"
                parser.raise_error(f"this operand needs a placement: {advice}", start, start + 1)
            placements.append(kind)
            return value

        op = cls.parse_with(parser, operand)
        op.placements = ArrayAttr(placements)
        return op

    def print_inputs(self, printer: Printer) -> None:
        def operand(pair: tuple[SSAValue, DistTensorType]) -> None:
            value, kind = pair
            printer.print_operand(value)
            if kind != _own(value):
                printer.print_string(" as ")
                printer.print_attribute(kind)

        with printer.in_parens():
            printer.print_list(zip(self.inputs, self.placements, strict=True), operand)


def _own(value: SSAValue) -> Attribute:
    """The value's type, with the placement of its annotation if it has one."""
    if not isinstance(value.owner, AnnotateOp):
        return value.type
    shape, dtype = spec_of(value)
    return DistTensorType((place(shape, *value.owner.sharding.data), dtype))


def _differing(kernel: Kernel, shards: set[Buffer], rank: Size) -> set[Buffer]:
    """The buffers whose contents follow from `shards` or from the worker's coordinate."""
    found, names = set(shards), set(leaves(rank))
    while True:
        known = len(found) + len(names)
        for statement, outer in statements(kernel.body):
            if isinstance(statement, Bind) and statement.source in found:
                names.add(statement.var)
            elif isinstance(statement, Block):
                extents = leaves(*(axis.extent for axis in outer + statement.axes))
                used = extents | statement.value.leaves | statement.target.leaves
                if names & used or any(read.buffer in found for read in statement.reads):
                    found.add(statement.buffer)
        if len(found) + len(names) == known:
            return found


def stated_types(op: Operation) -> list[DistTensorType]:
    """Of the operands and then the results, if the op means nothing with other placements."""
    if isinstance(op, LocalCallOp):
        return op.stated
    types = (*op.operand_types, *op.result_types)
    is_stated = isinstance(op, ReshardOp | CollectiveOp)
    return [kind for kind in types if is_stated and isinstance(kind, DistTensorType)]
