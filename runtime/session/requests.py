"""What a controller asks of its workers, and the interface of the ways to reach them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from meshloom.core.executable import Executable
from meshloom.runtime.weights.checkpoint import Weights

T = TypeVar("T")

Replies: TypeAlias = dict[int, Any]
"""By worker."""


class ByWorker(dict[int, T]):
    """An argument of which each process gets only its own workers' entries."""


class Request(NamedTuple):
    """A call of `method` in every process: on its `Host`, or on the `program` with this handle.

    The method gives `Replies` or None. In a `collective` request workers wait for each other, so
    after a failure they cannot go on. A `slow` one gets `START_SECONDS` beyond the timeout. The
    arguments of an `agreed` one follow from what `Workers.agree_on` has compared.
    """

    method: Callable[..., Replies | None]
    arguments: tuple[Any, ...] = ()
    program: int | None = None
    collective: bool = False
    slow: bool = False
    agreed: bool = False

    def share(self, worker: int) -> "Request":
        arguments = (
            {w: each[w] for w in (worker,) if w in each} if isinstance(each, ByWorker) else each
            for each in self.arguments
        )
        return Request(self.method, tuple(arguments), self.program)


class Workers(Protocol):
    """All the workers of a session, wherever they run. One thread at a time may use it."""

    pids: list[int]

    served: Collection[int]
    """The workers for which this process has to prepare arguments."""

    failure: str | None = None
    """Why they have stopped, if they have."""

    def ask(self, request: Request) -> Replies: ...

    def repeat(self, request: Request, count: int, ahead: int) -> Iterator[Replies]:
        """May ask up to `ahead` times beyond the reply that it waits for. `ask` ends it."""
        return (self.ask(request) for _ in range(count))

    def drop(self, handles: Sequence[int]) -> None:
        """Frees these, without waiting for it."""

    def agree_on(self, executable: Executable, weights: Weights) -> None:
        """Where there are several controllers, raises unless all of them have this program."""
        return

    def from_first(self, value: T) -> T:
        """Where there are several controllers, the value that the first one gave."""
        return value

    def close(self) -> None: ...
