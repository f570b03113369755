"""Where a session's workers run: in this process, in its children, or in the ranks of a job."""

from meshloom.core.targets import TargetName
from meshloom.runtime.collectives.backend import Membership
from meshloom.runtime.session.requests import Workers
from meshloom.runtime.workers.inline import Inline, Watched
from meshloom.runtime.workers.processes import Processes


def start_workers(target: TargetName, membership: Membership, is_watched: bool) -> Workers:
    """A thread session keeps to its timeout only if it `is_watched`."""
    if membership.kind == "thread":
        return (Watched if is_watched else Inline)(target, membership)
    if membership.kind == "process":
        return Processes(target, membership)
    # It needs torch, which the others do without.
    from meshloom.runtime.workers.ranks import Ranks

    return Ranks(target, membership)
