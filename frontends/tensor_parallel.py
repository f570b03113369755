"""The mesh axis over which a language model's default plan shards. It imports no framework."""

from meshloom.core.errors import ShardingError
from meshloom.core.mesh import Mesh


def parallel_axis(mesh: Mesh) -> str | None:
    """The one axis with several workers, or nothing for a single worker."""
    axes = [axis for axis, size in zip(mesh.axes, mesh.shape, strict=True) if size > 1]
    if len(axes) > 1 or {"dp", "pp"}.intersection(axes):
        raise ShardingError(
            f"mesh: a language model is sharded over one tensor-parallel axis, not over {mesh}; "
            f"write tp={mesh.size}"
        )
    return next(iter(axes), None)
