"""Collective back ends by name. Each is imported on demand, so that `local` needs no torch."""

from collections.abc import Callable
from functools import partial

from meshloom.core.errors import ExecutionError
from meshloom.runtime.collectives.backend import Backend, Membership
from meshloom.runtime.collectives.local import LocalBackend


def _distributed(transport: str, membership: Membership) -> Backend:
    from meshloom.runtime.collectives.distributed import DistributedBackend

    return DistributedBackend(transport, membership)


BACKENDS: dict[str, Callable[[Membership], Backend]] = {
    "local": lambda membership: LocalBackend(),
    "gloo": partial(_distributed, "gloo"),
    "nccl": partial(_distributed, "nccl"),
}


def connect(name: str, membership: Membership) -> Backend:
    if name not in BACKENDS:
        known = ", ".join(BACKENDS)
        raise ExecutionError(f'there is no collective back end "{name}"; there are {known}')
    return BACKENDS[name](membership)
