"""Where a session's workers run: in this process, in its children, or in the ranks of a job."""

from collections.abc import Mapping

from meshloom.core.mesh import Mesh
from meshloom.core.targets import TargetName
from meshloom.runtime import cores
from meshloom.runtime.collectives.backend import Membership
from meshloom.runtime.job import place_in_job
from meshloom.runtime.session.options import DEFAULT_TIMEOUT, SessionOptions
from meshloom.runtime.session.requests import Workers
from meshloom.runtime.workers.inline import Inline, Watched
from meshloom.runtime.workers.processes import Processes


def start_workers(
    kind: str,
    mesh: Mesh,
    target: TargetName,
    gpus: Mapping[int, int | None],
    options: SessionOptions,
) -> Workers:
    timeout, threads = options.timeout, _threads(kind, list(gpus), options.threads)
    membership = Membership(mesh, gpus, None, timeout or DEFAULT_TIMEOUT, kind, threads)
    if kind == "thread":
        return (Inline if timeout is None else Watched)(target, membership)
    if kind == "process":
        return Processes(target, membership)
    # It needs torch, which the others do without.
    from meshloom.runtime.workers.ranks import Ranks

    return Ranks(target, membership)


def _threads(kind: str, workers: list[int], count: int | None) -> cores.ThreadGroups:
    """`count` is for all the workers of this host together."""
    if kind != "torchrun":
        return cores.group_threads(workers, count or cores.default_threads())
    place = place_in_job()
    ranks = range(place.local_size)
    # A launcher sets OpenMP's variable for each rank.
    count = count or len(ranks) * (cores.threads_from_environment() or 0) or cores.core_count()
    own = cores.group_of(cores.group_threads(ranks, count), (place.local_rank or 0) % len(ranks))
    return (own._replace(workers=tuple(workers)),)
