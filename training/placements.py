"""What the user's placements imply for a step: where parameters are gathered, and gradients lie."""

from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.errors import ShardingError
from meshloom.core.mesh import STAGE_AXIS, Mesh
from meshloom.core.placement import R, Shard, format_placement, parse_placement
from meshloom.dialects.dist import AnnotateOp, Sharding
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.relax.operator import producer
from meshloom.dialects.relax.types import spec_of
from meshloom.driver.annotate import annotate
from meshloom.driver.options import CompileOptions
from meshloom.driver.options import Shard as Placements


def refuse_stages(options: CompileOptions) -> None:
    if options.stages or (isinstance(options.mesh, Mesh) and STAGE_AXIS in options.mesh.axes):
        raise ShardingError(
            f"training has no pipeline stages yet, so its mesh cannot have the axis {STAGE_AXIS}; "
            "shard the parameters along the batch's axis to spread them over the workers"
        )


def place_arguments(module: ModuleOp, options: CompileOptions, aliases: Mapping[str, str]) -> None:
    """No glob shards a scalar, such as the key or a norm's count of batches."""
    shard = options.shard
    if isinstance(shard, Mapping):
        given = (p for p in parameters(entry_function(module)) if p.role != "state")
        shard = {p.name: "R" for p in given if not spec_of(p.value).shape} | dict(shard)
    annotate(module, options.mesh, shard, aliases, options.memory_limit)


def placed(argument: SSAValue) -> AnnotateOp | None:
    """The annotation that places an argument."""
    user = argument.get_user_of_unique_use()
    return user if isinstance(user, AnnotateOp) else None


def pinned(value: SSAValue, sharding: Sharding, where: InsertPoint | None = None) -> SSAValue:
    """The value with this placement. Without `where`, it moves as soon as it is computed."""
    op = AnnotateOp(value, sharding)
    if where is None:
        assert isinstance(value.owner, Operation)
        where, op.location = InsertPoint.after(value.owner), value.owner.location
    Rewriter.insert_op(op, where)
    return op.result


def pin_uses(value: SSAValue, sharding: Sharding) -> None:
    uses = list(value.uses)
    new = pinned(value, sharding)
    for use in uses:
        use.operation.operands[use.index] = new


def gather_parameters(module: ModuleOp) -> None:
    """A weight that is sharded along the batch's mesh axis is whole along it wherever it is read,
    which is fully sharded data parallelism. It travels in the type that it is read in.
    """
    function = entry_function(module)
    annotations = [(p, op) for p in parameters(function) if (op := placed(p.value))]
    batch_axes = {
        axis
        for p, op in annotations
        for axis, entry in enumerate(op.sharding.data.placement)
        if p.role == "input" and isinstance(entry, Shard) and entry.dim == 0
    }
    order = {op: position for position, op in enumerate(function.body.block.ops)}
    for p, op in annotations:
        mesh, held = op.sharding.data
        wanted = tuple(R if axis in batch_axes else entry for axis, entry in enumerate(held))
        if p.role == "input" or wanted == held:
            continue
        sharding, uses = Sharding(mesh, wanted), []
        for use in list(op.result.uses):
            if use.operation.results and producer(use.operation.results[0], "cast"):
                pin_uses(use.operation.results[0], sharding)
            else:
                uses.append(use)
        if uses:
            first = min((use.operation for use in uses), key=order.__getitem__)
            whole = pinned(op.result, sharding, InsertPoint.before(first))
            assert isinstance(whole.owner, Operation)
            whole.owner.location = first.location
            for use in uses:
                use.operation.operands[use.index] = whole


def on_other_mesh(shard: Placements | None, old: Mesh, new: Mesh) -> Placements | None:
    """Each entry stays with the axis of its name. Along a new axis, all is replicated."""
    if not isinstance(shard, Mapping):
        return shard

    def moved(text: str) -> str:
        if text.strip().lower() == "auto":
            return text
        entries = dict(zip(old.axes, parse_placement(text), strict=False))
        return format_placement(tuple(entries.get(axis, R) for axis in new.axes) or (R,))

    return {name: moved(text) for name, text in shard.items()}
