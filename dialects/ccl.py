"""The ccl dialect: collectives along one mesh axis, on what each worker holds.

Every worker passes the same shape. Shards are stacked on a leading dimension with one entry for
each worker; kernels around the collective pad them and put them in place. In the global view,
a collective acts on the shards of its `!dist.tensor` operand, and gives those of its result.
Only in a halo exchange do the workers' shapes differ.
"""

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import I64, IntAttr, IntegerAttr, ModuleOp, StringAttr, i64
from xdsl.ir import Attribute, Dialect, Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    base,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from meshloom.core.layout import Layout
from meshloom.core.mesh import STAGE_AXIS
from meshloom.core.placement import REDUCTIONS, Partial, R, Shard
from meshloom.core.sizes import Size, has_variables, leaves, rank
from meshloom.dialects.dist import MESH, DistTensorType, MeshAttr
from meshloom.dialects.identity import ByInheritance
from meshloom.dialects.relax.types import SizesAttr, TensorType, spec_of
from meshloom.dialects.stages import pipeline_mesh, stage_of
from meshloom.dialects.syntax import Spec, parse_size, parse_value, require

_TENSOR = base(TensorType) | base(DistTensorType)


def crosses_stages(op: Operation) -> bool:
    """Whether it is one stage's end of a transfer to or from another stage."""
    is_end = isinstance(op, SendOp | RecvOp) and op.axis.data == STAGE_AXIS
    return is_end and stage_of(op.parent_op()) is not None


def _workers(op: Operation, axis: str) -> int:
    module = op.get_toplevel_object()
    if isinstance(module, ModuleOp) and crosses_stages(op) and (whole := pipeline_mesh(module)):
        return whole.stage_count
    mesh = module.attributes.get(MESH) if isinstance(module, ModuleOp) else None
    placed = (t for t in op.operand_types if isinstance(t, DistTensorType))
    mesh = next((MeshAttr(kind.layout.mesh) for kind in placed), mesh)
    if not isinstance(mesh, MeshAttr) or axis not in mesh.data.axes:
        raise VerifyException(f"the module's {MESH} has no axis {axis}")
    return mesh.data.shape[mesh.data.axes.index(axis)]


def _verify_peer(op: Operation, axis: str, worker: int) -> None:
    require(0 <= worker < _workers(op, axis), f"there is no worker {worker} along {axis}")


def _shard(value: SSAValue) -> Spec:
    return spec_of(value.type.local if isinstance(value.type, DistTensorType) else value)


def _verify_same_shape(op: Operation, axis: str, spec: Spec) -> None:
    own = rank(axis, _workers(op, axis)) in leaves(*spec.shape)
    require(not own, "the workers of a collective must pass the same shape")


class CollectiveOp(IRDLOperation, metaclass=ByInheritance):
    """`%y = ccl.all_reduce sum %x along "tp" : type`, with `root 0` where one worker is special."""

    REDUCES: ClassVar[bool] = False
    ROOTED: ClassVar[bool] = False
    TAKES_STACK: ClassVar[bool] = False
    GIVES_STACK: ClassVar[bool] = False
    REPLICATES: ClassVar[bool] = False

    source = operand_def(_TENSOR)
    axis = prop_def(StringAttr)
    reduction = opt_prop_def(StringAttr)
    root = opt_prop_def(IntAttr[int])
    result = result_def(_TENSOR)

    def __init__(
        self,
        source: SSAValue,
        axis: str,
        result: Attribute,
        reduction: str | None = None,
        root: int | None = None,
    ) -> None:
        properties = {
            "axis": StringAttr(axis),
            "reduction": None if reduction is None else StringAttr(reduction),
            "root": None if root is None else IntAttr(root),
        }
        super().__init__(operands=[source], properties=properties, result_types=[result])

    @property
    def combiner(self) -> str | None:
        return self.reduction.data if self.reduction else None

    @classmethod
    def result_spec(cls, source: Spec, workers: int) -> Spec:
        shard = source.shape[cls.TAKES_STACK :]
        return Spec((workers,) * cls.GIVES_STACK + shard, source.dtype)

    def verify_(self) -> None:
        workers, source = _workers(self, self.axis.data), _shard(self.source)
        reduction = self.combiner
        if self.REDUCES:
            require(reduction in REDUCTIONS, f"{self.name} takes one of {', '.join(REDUCTIONS)}")
        else:
            require(reduction is None, f"{self.name} takes no reduction")
        rooted = self.root is not None
        require(rooted == self.ROOTED, f"{self.name} takes {'a' if self.ROOTED else 'no'} root")
        if self.root is not None:
            _verify_peer(self, self.axis.data, self.root.data)
        _verify_same_shape(self, self.axis.data, source)
        stacked = not self.TAKES_STACK or source.shape[:1] == (workers,)
        require(stacked, f"the operand needs a leading dimension of {workers}")
        wanted = self.result_spec(source, workers)
        before, after = self.source.type, self.result.type
        if isinstance(before, DistTensorType) and isinstance(after, DistTensorType):
            self._verify_placements(before.layout, after.layout)
            given = f"shards of <{wanted}>, and those of its result are <{_shard(self.result)}>"
            require(wanted == _shard(self.result), f"{self.name} gives {given}")
        else:
            mixed = type(before) is not type(after)
            require(not mixed, "its operand and its result both need a !dist.tensor type")
            require(wanted == spec_of(self.result), f"{self.name} gives <{wanted}>")

    def _verify_placements(self, before: Layout, after: Layout) -> None:
        require(before.mesh == after.mesh, "the meshes differ")
        entries = zip(before.placement, after.placement, strict=True)
        for name, workers, (old, new) in zip(
            before.mesh.axes, before.mesh.shape, entries, strict=True
        ):
            clashes = isinstance(old, Partial) and self.combiner not in (None, old.reduction)
            require(not clashes, f"the operand is {old} along {name}, not P({self.combiner})")
            if name != self.axis.data:
                moved = self.GIVES_STACK - self.TAKES_STACK
                old = Shard(old.dim + moved) if isinstance(old, Shard) else old
                new = Shard(new.dim) if isinstance(new, Shard) else new
                require(old == new, f"along {name}, the result must be {old}, not {new}")
            elif workers > 1:
                require(old != R or not self.REDUCES, f"the operand is already whole along {name}")
                verdict = "is R" if self.REPLICATES else "cannot be R"
                require((new == R) == self.REPLICATES, f"the result {verdict} along {name}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        reduction = parser.parse_optional_keyword_in(REDUCTIONS)
        source = parse_value(parser)
        parser.parse_keyword("along")
        axis = parser.parse_str_literal()
        root = parser.parse_integer() if parser.parse_optional_keyword("root") else None
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        op = cls(source, axis, parser.parse_type(), reduction, root)
        op.attributes |= attributes
        return op

    @property
    def options_text(self) -> str:
        return "" if self.root is None else f" root {self.root.data}"

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.reduction.data} " if self.reduction else " ")
        printer.print_operand(self.source)
        printer.print_string(f' along "{self.axis.data}"{self.options_text}')
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_attribute(self.result.type)


@irdl_op_definition
class AllReduceOp(CollectiveOp):
    """`ccl.all_reduce sum %x along "tp"`: every worker gets the reduction of all operands."""

    name = "ccl.all_reduce"
    REPLICATES: ClassVar[bool] = True
    REDUCES: ClassVar[bool] = True


@irdl_op_definition
class AllGatherOp(CollectiveOp):
    """`ccl.all_gather %x along "tp"`: every worker gets all operands, stacked."""

    name = "ccl.all_gather"
    REPLICATES: ClassVar[bool] = True
    GIVES_STACK: ClassVar[bool] = True


@irdl_op_definition
class ReduceScatterOp(CollectiveOp):
    """`ccl.reduce_scatter sum %x along "tp"`: worker `w` gets the reduction of every worker's entry
    `w`.
    """

    name = "ccl.reduce_scatter"
    REDUCES: ClassVar[bool] = True
    TAKES_STACK: ClassVar[bool] = True


@irdl_op_definition
class AllToAllOp(CollectiveOp):
    """`ccl.all_to_all %x along "tp"`: worker `w` gets every worker's entry `w`, stacked."""

    name = "ccl.all_to_all"
    TAKES_STACK: ClassVar[bool] = True
    GIVES_STACK: ClassVar[bool] = True


@irdl_op_definition
class BroadcastOp(CollectiveOp):
    """`ccl.broadcast %x along "tp" root 0`: every worker gets the root's operand."""

    name = "ccl.broadcast"
    REPLICATES: ClassVar[bool] = True
    ROOTED: ClassVar[bool] = True


@irdl_op_definition
class ScatterOp(CollectiveOp):
    """`ccl.scatter %x along "tp" root 0`: worker `w` gets the root's entry `w`."""

    name = "ccl.scatter"
    ROOTED: ClassVar[bool] = True
    TAKES_STACK: ClassVar[bool] = True


@irdl_op_definition
class GatherOp(CollectiveOp):
    """`ccl.gather %x along "tp" root 0`: the root gets all operands, stacked. The other workers get
    zeros.
    """

    name = "ccl.gather"
    ROOTED: ClassVar[bool] = True
    GIVES_STACK: ClassVar[bool] = True


@irdl_op_definition
class HaloExchangeOp(CollectiveOp):
    """`ccl.halo_exchange %x along "tp" gives 4 * rank(tp, 2) + 3 takes 4 * rank(tp, 2) - 1`: the
    operand and the result are runs of one tensor's rows, which start at these two positions. Each
    row of the result comes from the one other worker that gives it.

    It is for the local view. Along `"dp,tp"`, those mesh axes act as one.
    """

    name = "ccl.halo_exchange"
    first_rows = prop_def(SizesAttr)

    @classmethod
    def of(
        cls, axes: Sequence[str], first_rows: tuple[Size, Size], result: Attribute, source: SSAValue
    ) -> Self:
        op = cls(source, ",".join(axes), result)
        op.first_rows = SizesAttr(first_rows)
        return op

    def verify_(self) -> None:
        is_local = all(isinstance(v.type, TensorType) for v in (self.source, self.result))
        require(is_local, f"{self.name} takes one worker's tensors, with no placement")
        require(self.reduction is None and self.root is None, "it takes no reduction and no root")
        axes, firsts = self.axis.data.split(","), self.first_rows.data
        require(len(set(axes)) == len(axes), "it names a mesh axis twice")
        require(len(firsts) == 2 and not any(map(has_variables, firsts)), "it needs two first rows")
        given, taken = spec_of(self.source), spec_of(self.result)
        fits = given.shape and taken.shape and given.shape[1:] == taken.shape[1:]
        require(fits and given.dtype is taken.dtype, "only the number of rows may differ")
        for axis in axes:
            _verify_same_shape(self, axis, Spec(given.shape[1:], given.dtype))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source = parse_value(parser)
        parser.parse_keyword("along")
        axis = parser.parse_str_literal()
        parser.parse_keyword("gives")
        given = parse_size(parser)
        parser.parse_keyword("takes")
        taken = parse_size(parser)
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        op = cls.of([axis], (given, taken), parser.parse_type(), source)
        op.attributes |= attributes
        return op

    @property
    def options_text(self) -> str:
        return " gives {} takes {}".format(*self.first_rows.data)


@irdl_op_definition
class SendOp(IRDLOperation, metaclass=ByInheritance):
    """`ccl.send %x along "pp" to 1 : type`: pairs with a `ccl.recv` in that stage's function.

    In a function that all workers along the axis run, it pairs with the next receive along it that
    has no send yet, which names the sender. Every worker but the receiver then gets zeros.
    """

    name = "ccl.send"
    source = operand_def(TensorType)
    axis = prop_def(StringAttr)
    peer = prop_def(IntegerAttr[I64])
    assembly_format = "$source `along` $axis `to` $peer attr-dict `:` type($source)"

    def __init__(self, source: SSAValue, axis: str, peer: int) -> None:
        properties = {"axis": StringAttr(axis), "peer": IntegerAttr(peer, i64)}
        super().__init__(operands=[source], properties=properties)

    def verify_(self) -> None:
        _verify_peer(self, self.axis.data, self.peer.value.data)
        _verify_same_shape(self, self.axis.data, spec_of(self.source))


@irdl_op_definition
class RecvOp(IRDLOperation, metaclass=ByInheritance):
    """`%x = ccl.recv along "pp" from 0 : type`: what its `ccl.send` gives."""

    name = "ccl.recv"
    axis = prop_def(StringAttr)
    peer = prop_def(IntegerAttr[I64])
    result = result_def(TensorType)
    assembly_format = "`along` $axis `from` $peer attr-dict `:` type($result)"

    def __init__(self, result: Attribute, axis: str, peer: int) -> None:
        properties = {"axis": StringAttr(axis), "peer": IntegerAttr(peer, i64)}
        super().__init__(result_types=[result], properties=properties)

    def verify_(self) -> None:
        _verify_peer(self, self.axis.data, self.peer.value.data)


CCL = Dialect(
    "ccl",
    [
        AllReduceOp,
        AllGatherOp,
        ReduceScatterOp,
        AllToAllOp,
        BroadcastOp,
        ScatterOp,
        GatherOp,
        HaloExchangeOp,
        SendOp,
        RecvOp,
    ],
    [],
)
