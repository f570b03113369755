"""Sessions: workers on a mesh, and the programs that are loaded on them."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Self, TypeVar

from meshloom.core.errors import ExecutionError
from meshloom.core.executable import Executable
from meshloom.core.mesh import Mesh
from meshloom.core.targets import TargetName
from meshloom.runtime.execute.host import Host
from meshloom.runtime.saved.compiled import read_program
from meshloom.runtime.session.admission import check_program, operations_needed
from meshloom.runtime.session.controller import Controller
from meshloom.runtime.session.operations import Operations
from meshloom.runtime.session.options import SessionChoice, SessionOptions
from meshloom.runtime.session.program import LoadedProgram, folder_at
from meshloom.runtime.session.program_calls import ProgramCalls
from meshloom.runtime.session.requests import Request
from meshloom.runtime.targets.devices import parse_target, place_workers, require
from meshloom.runtime.weights.checkpoint import Weights

T = TypeVar("T")


class Session(Operations):
    """Starts a worker for each place in `mesh`. Any thread may call it; calls run one at a time.

    kind: "thread", "process" or "torchrun". The default is "process" for several GPUs.
    target: "cpu", "numpy", "cuda" or "interpret". The default is "cuda" if there is a GPU.
    devices: the GPUs, which workers take in turn.
    timeout: the seconds after which a worker that has not answered counts as stuck.
    backend: the name of a collective back end.
    threads: how many run the native code of all workers on this host. The default is
        OMP_NUM_THREADS, or else the cores that the process may use.
    """

    def __init__(
        self,
        mesh: Mesh | None = None,
        kind: SessionChoice = None,
        *,
        target: TargetName | None = None,
        devices: Sequence[int] | None = None,
        timeout: float | None = None,
        backend: str | None = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(mesh, Mesh | None):
            raise ExecutionError(f"mesh: expected one such as ml.Mesh(tp=2), not {mesh!r}")
        options = SessionOptions.of(kind, devices, timeout, backend, threads)
        super().__init__(Controller(mesh or Mesh(), parse_target(target), options))

    @property
    def mesh(self) -> Mesh:
        return self._controller.mesh

    @property
    def kind(self) -> str:
        return self._controller.kind

    @property
    def target(self) -> TargetName:
        return self._controller.target

    @property
    def options(self) -> SessionOptions:
        return self._controller.options

    @property
    def threads(self) -> int:
        """How many run the native code of this host's workers, or under torchrun of this rank."""
        return sum(group.threads for group in self._controller.threads)

    @property
    def pids(self) -> list[int]:
        """Each worker's process, on its own host."""
        return list(self._controller.workers.pids)

    @property
    def is_closed(self) -> bool:
        return self._controller.is_closed

    @property
    def is_first(self) -> bool:
        """False only under torchrun, on the ranks that should leave output to rank 0."""
        return 0 in self._controller.workers.served

    def load(self, path: str | PathLike[str]) -> "LoadedProgram[ProgramSession]":
        """Loads a saved program, which must be for this mesh and target, on every worker."""
        compiled, weights = read_program(folder_at(path))
        return LoadedProgram(open_session(compiled.description.executable, weights, self), compiled)

    def synchronize(self) -> None:
        """Waits until every worker has finished all that it was asked."""
        self._controller.ask(Request(Host.synchronize))

    def from_first(self, value: T) -> T:
        """Under torchrun, the value that rank 0 gave, such as a fresh seed. Otherwise `value`."""
        return self._controller.from_first(value)

    def close(self) -> None:
        """Stops the workers and frees their memory, as garbage collection and exit also do."""
        self._controller.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class ProgramSession(ProgramCalls, Session):
    """A session as one of its programs sees it. Made by `open_session`."""

    def __init__(self, executable: Executable, controller: Controller, is_owner: bool) -> None:
        Operations.__init__(self, controller)
        ProgramCalls.__init__(self, executable, controller, is_owner)


def open_session(
    executable: Executable,
    weights: Weights,
    kind: SessionChoice | Session = None,
    progress: Callable[[int, int], None] | None = None,
) -> ProgramSession:
    """Loads a program on new workers, or on a session's, telling `progress` how many weights of
    how many.
    """
    mesh, target = executable.mesh, executable.target
    if isinstance(kind, Session):
        controller = kind._controller
        if (controller.mesh, controller.target) != (mesh, target):
            raise ExecutionError(
                f'the program is for {mesh!r} and the target "{target}", but the session has '
                f'{controller.mesh!r} and "{controller.target}"; they must be the same'
            )
        check_program(executable, weights, controller.gpus)
    else:
        options = SessionOptions.of(kind)
        require(target)
        check_program(executable, weights, place_workers(mesh, target, options))
        controller = Controller(mesh, target, options)
    is_owner = not isinstance(kind, Session)
    try:
        with controller.turn():
            controller.workers.agree_on(executable, weights)
            if operations := operations_needed(executable):
                controller.require(operations)
            session = ProgramSession(executable, controller, is_owner)
            session.load_weights(weights, progress)
    except BaseException:
        if is_owner:
            controller.close()
        raise
    return session
