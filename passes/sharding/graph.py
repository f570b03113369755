"""A function as sharding inference sees it: values, and the ways to run each op."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import BlockArgument, Operation, SSAValue

from meshloom.core.errors import ShardingError
from meshloom.core.layout import Layout, place
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Cut, Placement, R, Segment, Shard
from meshloom.dialects.dist import AnnotateOp, DistTensorType
from meshloom.dialects.relax.function import CHECK, result_attributes, return_op
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.passes.sharding.axis_graph import Way, ways


@dataclass(frozen=True, eq=False)
class Node:
    """An op with its ways, or else with the placement that it is `given`."""

    op: Operation
    operands: tuple[SSAValue, ...]
    results: tuple[SSAValue, ...]
    ways: tuple[Way, ...] = ()
    updated: tuple[int, ...] = ()
    given: Placement | None = None


@dataclass(frozen=True)
class Graph:
    """`named` has the arguments that the user placed. The others are inference's to place."""

    mesh: Mesh
    arguments: tuple[SSAValue, ...]
    named: dict[SSAValue, Placement]
    nodes: tuple[Node, ...]

    @staticmethod
    def of(function: func.FuncOp, mesh: Mesh, kernels: Kernels) -> Graph:
        arguments, returned = function.body.block.args, return_op(function)
        named: dict[SSAValue, Placement] = {
            value: _spelled_out(value.type.layout)
            for value in arguments
            if isinstance(value.type, DistTensorType)
        }
        nodes = []
        for op in list(function.body.block.ops)[:-1]:
            operands, results = tuple(op.operands), tuple(op.results)
            if any(isinstance(value.type, DistTensorType) for value in results):
                raise ShardingError(
                    "give every value a dist type, or only arguments and annotations"
                )
            if isinstance(op, AnnotateOp):
                given = _checked(op.source, mesh, op.sharding.data.placement)
                if isinstance(op.source, BlockArgument) and op.source.has_one_use():
                    named.setdefault(op.source, given)
                nodes.append(Node(op, operands, results, given=given))
            elif isinstance(op, TensorOp | CallTIROp):
                nodes.append(Node(op, operands, results, ways(kernels.of(op)), tuple(op.updated)))
            else:
                raise ShardingError(
                    f"cannot place {op.name}; canonicalize removes calls and tuples"
                )
        for value, attributes in zip(returned.operands, result_attributes(function), strict=True):
            if not isinstance(value.owner, AnnotateOp) and CHECK not in attributes:
                nodes.append(Node(returned, (value,), (), given=(R,) * len(mesh.axes)))
        return Graph(mesh, tuple(arguments), named, tuple(nodes))


def expect_supported(layout: Layout) -> None:
    shards = [entry for entry in layout.placement if isinstance(entry, Shard)]
    if len({entry.dim for entry in shards}) < len(shards):
        raise ShardingError(f'"{layout}": one dimension on two mesh axes is not supported yet')
    if any(entry.cut and not entry.cut.single for entry in shards):
        raise ShardingError(f'"{layout}": a cut of several segments is not supported yet')


def _spelled_out(layout: Layout) -> Placement:
    """The placement with each cut written, so that inference cannot choose another."""
    expect_supported(layout)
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
