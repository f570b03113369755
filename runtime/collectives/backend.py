"""The interface of a collective back end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshloom.core.mesh import Mesh
from meshloom.runtime.cores import ThreadGroups
from meshloom.runtime.session.options import DEFAULT_TIMEOUT
from meshloom.runtime.targets.device import Device

OPERATIONS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "scatter",
    "gather",
    "send",
)


def groups_along(mesh: Mesh, axis: str | None) -> list[tuple[int, ...]]:
    """Without an axis, all workers are one group."""
    return [tuple(range(mesh.size))] if axis is None else mesh.groups(axis)


@dataclass(frozen=True)
class Membership:
    """A process's part in a mesh: its workers, each with its GPU or None.

    `kind` is the session's. The processes of a process session meet at `rendezvous`, a free path in
    a private folder. Under torchrun, `torch.distributed` is initialised. A collective should give
    up after `timeout` seconds. `threads` are those that run its workers' native code.
    """

    mesh: Mesh
    gpus: Mapping[int, int | None]
    rendezvous: Path | None = None
    timeout: float = DEFAULT_TIMEOUT
    kind: str = "thread"
    threads: ThreadGroups = ()

    def groups(self, axis: str | None) -> list[tuple[int, ...]]:
        return groups_along(self.mesh, axis)


@dataclass(frozen=True)
class Exchange:
    """One group's collective. The buffers are those of its workers in this process, in order.

    They are contiguous and not empty, and have the shapes that `Collective` gives. A send has
    only the source of `root` and the target of `receiver`, as far as those are in this process.
    """

    axis: str | None
    reduction: str
    device: Device[Any]
    sources: Sequence[Any]
    targets: Sequence[Any]
    root: int = 0
    receiver: int = 0


class Backend:
    """A subclass has a method, which takes an `Exchange`, for each of `OPERATIONS` that it offers.

    An all-reduce gives every worker the same bits. A sender may wait until the receiver has come
    to the same step.
    """

    def __init__(self, membership: Membership) -> None:
        self.membership = membership

    def abort(self) -> None:
        """Comes before `close` after a failure. Ends the collectives that a GPU is waiting in."""

    def close(self) -> None:
        """Lets go of connections, so that peers which wait in a collective get an error."""


def operations_of(backend: Backend) -> list[str]:
    return [name for name in OPERATIONS if callable(getattr(backend, name, None))]
