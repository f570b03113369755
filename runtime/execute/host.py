"""All that one process holds for a session: devices, a back end, programs and values."""

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Executable
from meshloom.core.targets import TargetName
from meshloom.runtime.collectives import Connect
from meshloom.runtime.collectives.backend import Backend, Membership, operations_of
from meshloom.runtime.cores import default_threads, group_threads
from meshloom.runtime.execute.checking import is_checking
from meshloom.runtime.execute.loaded_executable import LoadedExecutable
from meshloom.runtime.faults import blame, fault
from meshloom.runtime.session.requests import Replies, Request
from meshloom.runtime.targets import open_device


class Host:
    """For all of a thread session's workers, or for the one worker of a process.

    `held` has what the controller knows by a handle: a `LoadedExecutable` for a program, a user's
    function, or each worker's value.
    """

    def __init__(self, target: TargetName, membership: Membership) -> None:
        self.membership = membership
        self.backend = Backend(membership)
        self.held: dict[int, Any] = {}
        self.is_checking = is_checking()
        gpus = membership.gpus
        threads = membership.threads or group_threads(list(gpus), default_threads())
        self.threads = sum(group.threads for group in threads)
        opened = {
            gpu: open_device(target, gpu, self.is_checking, threads) for gpu in {*gpus.values()}
        }
        self.devices = {worker: opened[gpu] for worker, gpu in gpus.items()}

    def answer(self, request: Request) -> Replies:
        """Raises nothing but an `Error`."""
        try:
            owner = self if request.program is None else self.held[request.program]
            return request.method(owner, *request.arguments) or {}
        except Exception as error:
            raise fault(min(self.devices), f"in {request.method.__name__}", error) from None

    def connect(self, connect: Connect) -> Replies:
        """Gives the operations that the back end has."""
        self.backend = connect(self.membership)
        return dict.fromkeys(self.devices, operations_of(self.backend))

    def open_program(self, handle: int, executable: Executable) -> None:
        # Kernels import it, which takes seconds that a call's timeout should not have to cover.
        import_module("ml_dtypes")
        self.held[handle] = LoadedExecutable(
            executable, self.backend, self.devices, self.is_checking
        )

    def drop(self, handles: Sequence[int]) -> None:
        for handle in handles:
            if isinstance(dropped := self.held.pop(handle, None), LoadedExecutable):
                dropped.close()

    def synchronize(self) -> None:
        for worker, device in self.devices.items():
            with blame(worker, "in work that it had started"):
                device.synchronize()

    def abandon(self) -> None:
        """Cuts short the native call that another thread may be in, and refuses later ones."""
        for device in self.devices.values():
            device.close()

    def close(self) -> None:
        self.abandon()
        self.drop(list(self.held))
        # After a fault, a GPU refuses even to be waited for.
        with suppress(ExecutionError):
            self.synchronize()
        self.backend.close()
