"""Where a session's workers run: in this process, in its children, or in the ranks of a job."""

from collections.abc import Mapping

from meshloom.core.mesh import Mesh
from meshloom.core.targets import TargetName
from meshloom.runtime.collectives.backend import Membership
from meshloom.runtime.session.options import DEFAULT_TIMEOUT
from meshloom.runtime.session.requests import Workers
from meshloom.runtime.workers.inline import Inline, Watched
from meshloom.runtime.workers.processes import Processes


def start_workers(
    kind: str, mesh: Mesh, target: TargetName, gpus: Mapping[int, int | None], timeout: float | None
) -> Workers:
    membership = Membership(mesh, gpus, timeout=timeout or DEFAULT_TIMEOUT, kind=kind)
    if kind == "thread":
        return (Inline if timeout is None else Watched)(target, membership)
    if kind == "process":
        return Processes(target, membership)
    # It needs torch, which the others do without.
    from meshloom.runtime.workers.ranks import Ranks

    return Ranks(target, membership)
