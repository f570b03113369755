"""A function as sharding inference sees it: values, and each op's strategies."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects import func
from xdsl.ir import BlockArgument, Operation, SSAValue

from meshloom.core.errors import ShardingError
from meshloom.core.layout import Layout, place
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Cut, Entry, Placement, R, Segment, Shard
from meshloom.core.sizes import leaves
from meshloom.dialects.accumulation import MICROBATCH
from meshloom.dialects.ccl import CollectiveOp
from meshloom.dialects.dist import AUTO, AnnotateOp, DistTensorType
from meshloom.dialects.local_call import stated_types
from meshloom.dialects.recipes import QUANTIZED
from meshloom.dialects.relax.function import (
    CHECK,
    result_attributes,
    return_op,
    role_of,
    unannotated,
    updated_by,
)
from meshloom.dialects.relax.marks import BACKWARD
from meshloom.dialects.relax.operator import TensorOp, producer
from meshloom.dialects.relax.ops import CallTIROp, KernelCallOp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, describe_location, kernel_name
from meshloom.dialects.text.diagnostics import at, blaming
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import sizes_in
from meshloom.passes.precision.views import is_view, sources
from meshloom.passes.sharding.axis_graph import strategies
from meshloom.passes.sharding.exactness import (
    are_safe_multipliers,
    multiplier_operands,
    regroups_stores,
)
from meshloom.passes.sharding.strategy import Strategy


def without_cut(entry: Entry) -> Entry:
    return Shard(entry.dim) if isinstance(entry, Shard) and entry.cut else entry


def _is_safe_multiplier(value: SSAValue) -> bool:
    """A constant that is, or the scales of a quantised weight."""
    if constant := producer(value := unannotated(value), "constant"):
        return are_safe_multipliers(constant.options["values"])
    if isinstance(value, BlockArgument):
        function = value.block.parent_op()
        assert isinstance(function, func.FuncOp)
        return bool(function.arg_attrs and QUANTIZED in function.arg_attrs.data[value.index].data)
    return is_view(value.owner) and all(map(_is_safe_multiplier, sources(value)))


@dataclass(frozen=True, eq=False)
class Node:
    """An op with its kernel, or else with the placement that each of its values is `given`."""

    op: Operation
    operands: tuple[SSAValue, ...]
    results: tuple[SSAValue, ...]
    kernel: Kernel | None = None
    updated: tuple[int, ...] = ()
    given: tuple[Placement, ...] | None = None

    @property
    def values(self) -> tuple[SSAValue, ...]:
        return self.operands + self.results

    @cached_property
    def strategies(self) -> tuple[Strategy, ...]:
        found = filter(self._is_exact, strategies(self.kernel)) if self.kernel else ()
        return tuple(filter(self._serves_every_microbatch, found))

    def _serves_every_microbatch(self, strategy: Strategy) -> bool:
        """A dimension in which each reads its own place would be cut differently for each."""
        if not self.kernel or MICROBATCH not in self.kernel.leaves:
            return True
        entries = dict(zip(self.kernel.inputs, strategy.operands, strict=True))
        return not any(
            isinstance(entry := entries.get(read.buffer), Shard)
            and MICROBATCH in leaves(*sizes_in(read.index[entry.dim : entry.dim + 1]))
            for block in self.kernel.blocks
            for read in block.reads
        )

    def _is_exact(self, strategy: Strategy) -> bool:
        if not (self.kernel and (strategy.passes_partials or strategy.reducing)):
            return True
        if regroups_stores(self.kernel, strategy) and BACKWARD not in self.op.attributes:
            return False
        scaling = multiplier_operands(self.kernel, strategy)
        return scaling is not None and all(_is_safe_multiplier(self.operands[n]) for n in scaling)

    @property
    def reduces(self) -> bool:
        return self.kernel is not None and any(block.reduce for block in self.kernel.blocks)

    @property
    def name(self) -> str:
        op = self.op
        return kernel_name(op) if isinstance(op, TensorOp | KernelCallOp) else op.name

    def given_strategy(self, axis: int) -> Strategy:
        assert self.given is not None
        entries = tuple(without_cut(placement[axis]) for placement in self.given)
        return Strategy(entries[: len(self.operands)], entries[len(self.operands) :])

    def cannot_update(self) -> ShardingError:
        where = ", ".join(filter(None, (self.name, describe_location(self.op))))
        return ShardingError(
            f"{where}: state cannot be updated in place with the placement that it has\n"
            "  name another placement for the state, or none"
        )


@dataclass(frozen=True)
class ShardingGraph:
    """`named` has the arguments that the user placed. The others are inference's to place."""

    mesh: Mesh
    arguments: tuple[SSAValue, ...]
    named: dict[SSAValue, Placement]
    nodes: tuple[Node, ...]

    def _derived(self, sources: Iterable[SSAValue]) -> set[SSAValue]:
        found = set(sources)
        for node in self.nodes:
            found.update(node.results if found.issuperset(node.operands) else ())
        return found

    @cached_property
    def constants(self) -> set[SSAValue]:
        """The values that depend on no argument."""
        return self._derived(())

    @cached_property
    def weights(self) -> set[SSAValue]:
        """The values that depend on weights, and on no other argument."""
        return self._derived(v for v in self.arguments if role_of(v) == "weight") - self.constants

    @staticmethod
    def of(function: func.FuncOp, mesh: Mesh, kernels: Kernels) -> ShardingGraph:
        arguments, returned = function.body.block.args, return_op(function)
        named: dict[SSAValue, Placement] = {
            value: _spelled_out(value.type.layout)
            for value in arguments
            if isinstance(value.type, DistTensorType)
        }
        nodes = []
        for op in list(function.body.block.ops)[:-1]:
            operands, results = tuple(op.operands), tuple(op.results)
            if stated := stated_types(op):
                placements = tuple(_spelled_out(kind.layout) for kind in stated)
                nodes.append(Node(op, operands, results, None, tuple(updated_by(op)), placements))
            elif isinstance(op, AnnotateOp):
                with blaming(op):
                    given = _checked(op.source, mesh, op.sharding.data.placement)
                if isinstance(op.source, BlockArgument) and op.source.has_one_use():
                    named.setdefault(op.source, given)
                nodes.append(Node(op, operands, results, given=(given, given)))
            elif any(isinstance(value.type, DistTensorType) for value in results):
                raise at(
                    op,
                    ShardingError(
                        f"give every value a dist type, or else none to a result of {op.name}; "
                        "dist.annotate can place it"
                    ),
                )
            elif isinstance(op, CollectiveOp):
                raise at(
                    op, ShardingError(f"{op.name} needs dist types, unless it is in the local view")
                )
            elif isinstance(op, TensorOp | CallTIROp):
                nodes.append(Node(op, operands, results, kernels.of(op), tuple(op.updated)))
            else:
                raise at(op, ShardingError(f"cannot place {op.name}, which has no kernel"))
        ports = zip(function.function_type.outputs, result_attributes(function), strict=True)
        for value, (kind, attributes) in zip(returned.operands, ports, strict=True):
            is_placed = isinstance(value.owner, AnnotateOp) or isinstance(kind, DistTensorType)
            if not is_placed and attributes.keys().isdisjoint((CHECK, AUTO)):
                nodes.append(Node(returned, (value,), (), given=((R,) * len(mesh.axes),)))
        return ShardingGraph(mesh, tuple(arguments), named, tuple(nodes))


def _spelled_out(layout: Layout) -> Placement:
    """The placement with each cut written, so that inference cannot choose another."""
    return tuple(
        Shard(entry.dim, entry.cut or Cut((Segment(layout.shape[entry.dim]),)))
        if isinstance(entry, Shard)
        else entry
        for entry in layout.placement
    )


def _checked(value: SSAValue, mesh: Mesh, written: Placement) -> Placement:
    """What the user wrote, in canonical form, with the cuts that they left open still open."""
    layout = place(spec_of(value).shape, mesh, written)
    open_dims = {entry.dim for entry in written if isinstance(entry, Shard) and entry.cut is None}
    return tuple(
        Shard(entry.dim) if isinstance(entry, Shard) and entry.dim in open_dims else entry
        for entry in _spelled_out(layout)
    )
