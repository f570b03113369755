"""Users' functions, which run on every worker."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from meshloom.core.errors import ExecutionError
from meshloom.core.mesh import Mesh
from meshloom.runtime.registry import Registry

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS = Registry[Callable[..., Any]]("function")


@overload
def register_function(name: str) -> Callable[[F], F]: ...


@overload
def register_function(name: str, function: F) -> F: ...


def register_function(name: str, function: F | None = None) -> F | Callable[[F], F]:
    """Names a function for `Session.call_function`. Without `function`, it is a decorator."""

    def register(given: F) -> F:
        FUNCTIONS.add(name, given)
        return given

    if callable(name):
        raise ExecutionError('register_function needs a name: write @register_function("name")')
    return register if function is None else register(function)


@dataclass(frozen=True)
class WorkerInfo:
    """`gpu` is None on the host."""

    number: int
    mesh: Mesh
    gpu: int | None

    @property
    def coordinates(self) -> dict[str, int]:
        return dict(zip(self.mesh.axes, self.mesh.coordinates(self.number), strict=True))


CURRENT_WORKER = ContextVar[WorkerInfo | None]("current_worker", default=None)


def current_worker() -> WorkerInfo:
    """The worker that runs the calling function."""
    if (worker := CURRENT_WORKER.get()) is None:
        raise ExecutionError("current_worker works only inside a function that a session calls")
    return worker
