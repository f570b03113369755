"""Sessions: workers on a mesh, and the programs that are loaded on them."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from os import PathLike
from typing import Any, Self, TypeVar

import numpy as np

from meshloom.core.errors import Error, ExecutionError
from meshloom.core.executable import Collective, Executable, Target, reads
from meshloom.core.mesh import Mesh
from meshloom.runtime.arrays import Array
from meshloom.runtime.execute.host import Host
from meshloom.runtime.execute.loaded_executable import KEPT_PLANS, Symbols, Team
from meshloom.runtime.execute.loop import Loop, make_loop
from meshloom.runtime.execute.timing import Times
from meshloom.runtime.saved.compiled import read_program
from meshloom.runtime.saved.weights import Resident
from meshloom.runtime.session.capacity import shortfall
from meshloom.runtime.session.controller import Controller
from meshloom.runtime.session.operations import Operations
from meshloom.runtime.session.options import SessionChoice, SessionOptions
from meshloom.runtime.session.options import check_kind as check_kind
from meshloom.runtime.session.program import LoadedProgram, folder_at
from meshloom.runtime.session.references import Handle
from meshloom.runtime.session.requests import ByWorker, Replies, Request
from meshloom.runtime.session.signature import Signature, check_addressable, check_types
from meshloom.runtime.targets.devices import check_card, parse_target, place_workers, require
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.runtime.weights.loader import check_weights, pack_weight
from meshloom.runtime.workers.inline import Inline

T = TypeVar("T")


class Session(Operations):
    """Starts a worker for each place in `mesh`. Any thread may call it; calls run one at a time.

    kind: "thread", "process" or "torchrun". The default is "process" for several GPUs.
    target: "cpu", "cuda" or "interpret". The default is "cuda" if there is a GPU.
    devices: the GPUs, which workers take in turn.
    timeout: the seconds after which a worker that has not answered counts as stuck.
    backend: the name of a collective back end.
    """

    def __init__(
        self,
        mesh: Mesh | None = None,
        kind: SessionChoice = None,
        *,
        target: Target | None = None,
        devices: Sequence[int] | None = None,
        timeout: float | None = None,
        backend: str | None = None,
    ) -> None:
        if not isinstance(mesh, Mesh | None):
            raise ExecutionError(f"mesh: expected one such as ml.Mesh(tp=2), not {mesh!r}")
        options = SessionOptions.of(kind, devices, timeout, backend)
        super().__init__(Controller(mesh or Mesh(), parse_target(target), options))

    @property
    def mesh(self) -> Mesh:
        return self._controller.mesh

    @property
    def kind(self) -> str:
        return self._controller.kind

    @property
    def target(self) -> Target:
        return self._controller.target

    @property
    def options(self) -> SessionOptions:
        return self._controller.options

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

    def load(self, path: str | PathLike[str]) -> LoadedProgram:
        """Loads a saved program, which must be for this mesh and target, on every worker."""
        compiled, weights = read_program(folder_at(path))
        return LoadedProgram(open_session(compiled.description.executable, weights, self), compiled)

    def synchronize(self) -> None:
        """Waits until every worker has finished all that it was asked."""
        self._controller.ask(Request(Host.synchronize))

    def from_first(self, value: T) -> T:
        """Under torchrun, the value that rank 0 gave, such as a fresh seed. Otherwise `value`."""
        with self._controller.turn():
            return self._controller.workers.from_first(value)

    def close(self) -> None:
        """Stops the workers and frees their memory, as garbage collection and exit also do."""
        self._controller.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class ProgramSession(Session):
    """A session as one of its programs sees it. Made by `open_session`.

    If the workers were there before the program, `close` only unloads it from them.
    """

    def __init__(self, executable: Executable, controller: Controller, is_owner: bool) -> None:
        Operations.__init__(self, controller)
        self.executable = executable
        self.weight_bytes = [0] * executable.mesh.size
        self.gpu = next(iter(controller.gpus.values()))
        self._is_owner = is_owner
        check = partial(_checked_signature, executable, controller.gpus)
        self._signature = lru_cache(KEPT_PLANS)(check)
        self._handle: Handle | None = Handle(controller)
        self._team = self._handle.number
        controller.ask(Request(Host.open_program, (self._team, executable), slow=True))
        self._direct = None
        if isinstance(controller.workers, Inline) and executable.target != "cpu":
            # It needs torch, which the `cpu` target does without.
            from meshloom.runtime.session.direct import DirectCalls

            self._direct = DirectCalls(executable, controller.workers.host.held[self._team].device)

    @property
    def is_closed(self) -> bool:
        return self._handle is None or self._controller.is_closed

    def close(self) -> None:
        self._handle = None
        if self._is_owner:
            self._controller.close()

    def load_weights(self, weights: Weights, progress: Callable[[int, int], None] | None) -> None:
        """Goes one weight at a time, so that little is in flight beyond what stays resident."""
        count = len(self.executable.weights)
        for position in range(count):
            for worker, nbytes in self._load(weights, position).items():
                self.weight_bytes[worker] += nbytes
            if progress is not None:
                progress(position + 1, count)

    def reload_weights(self, weights: Weights, names: Collection[str]) -> None:
        """Loads again, in place, the weights that are made from these tensors."""
        with self._turn():
            for position, weight in enumerate(self.executable.weights):
                if any(read.source[0] in names for read in reads(weight.recipe)):
                    self._load(weights, position)

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        """Runs the program. Inputs that are refused leave the session as it was."""
        with self._turn():
            signature, pieces = self._cut(inputs)
            results = self._ask(Team.run, signature.symbols, pieces)
            wholes = signature.assemble(results)
        return [wholes[position] for position in range(len(self.executable.outputs))]

    def call_directly(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The same call on torch tensors, from device to device. Gives None, and does nothing,
        unless the workers are in this process and the inputs are where they compute.
        """
        if self._direct is None or not self._direct.accepts(inputs):
            return None
        workers = self._controller.workers
        assert isinstance(workers, Inline)
        with self._turn():
            signature = self._signature(tuple([tuple(each.shape) for each in inputs]))
            plan = workers.host.held[self._team].plan(signature.symbols)
            return self._direct.run(plan, signature, inputs)

    def repeat(
        self, inputs: Sequence[Array], count: int, feed: Mapping[str, str], watch: Sequence[str]
    ) -> Iterator[list[Array]]:
        """Runs `count` calls, and gives the outputs named in `watch` from each.

        After a call, each input named in `feed` takes the value of the output that it maps to,
        without leaving its worker. A GPU runs a few calls ahead, so a loop that is abandoned or
        fails may have updated the state more often than it has yielded. Any other use of the
        session ends the loop.
        """
        with self._turn():
            signature, pieces = self._cut(inputs)
            loop = make_loop(self.executable, dict(signature.symbols), count, feed, watch)
            self._ask(Team.begin, signature.symbols, pieces, loop)
            return self._follow(signature, loop, self._controller.turns)

    def time_steps(self, inputs: Sequence[Array], runs: int = 9) -> Times:
        """Each step's median time, on the first worker of its stage. It counts as one call."""
        with self._turn():
            signature, pieces = self._cut(inputs)
            times = self._time(signature.symbols, pieces, runs)
            self.call(inputs)
        return times

    def read_weight(self, position: int, workers: Sequence[int]) -> dict[int, Array]:
        """Copies of what these workers hold of the executable's weight at this position."""
        with self._turn():
            return self._ask(Team.read, position, workers)

    def with_weights(self, use: Callable[[Resident], None]) -> None:
        """Calls `use` with `read_weight`. Under torchrun only rank 0 does, and the others serve
        it and share its outcome.
        """
        if not self.is_first:
            nothing: Any = None
            while isinstance(step := self.from_first(nothing), tuple):
                self.read_weight(*step)
            if isinstance(step, Error):
                raise step
            return
        try:
            use(lambda *step: self.read_weight(*self.from_first(step)))
        except Error as error:
            raise error if self.is_closed else self.from_first(error) from None
        self.from_first(None)

    def reset(self) -> None:
        """Zeroes the states."""
        with self._turn():
            self._ask(Team.reset)

    def _load(self, weights: Weights, position: int) -> Replies:
        parcels = pack_weight(
            self.executable, position, weights, [*self._controller.workers.served]
        )
        arguments = position, ByWorker(parcels)
        return self._controller.ask(
            Request(Team.load, arguments, self._team, slow=True, agreed=True)
        )

    def _ask(self, method: Callable[..., Replies | None], *arguments: Any) -> Replies:
        """It must be this thread's turn."""
        request = Request(method, arguments, self._team, collective=True)
        return self._controller.workers.ask(request)

    def _cut(self, inputs: Sequence[Array]) -> tuple[Signature, ByWorker[list[Array]]]:
        arrays = [np.asarray(each) for each in inputs]
        check_types(self.executable, arrays)
        signature = self._signature(tuple(array.shape for array in arrays))
        return signature, ByWorker(signature.cut(arrays))

    def _time(self, symbols: Symbols, pieces: Mapping[int, list[Array]], runs: int) -> Times:
        def measure(traced: bool) -> Times | None:
            by_worker = self._ask(Team.time, symbols, pieces, runs, traced)
            found = [
                t for first, *_ in self.executable.stages if (t := by_worker[first]) is not None
            ]
            if len(found) < len(self.executable.stages):
                return None
            # Both ends time a send, and the one that came first also waited for the other.
            steps = zip(*found, strict=True)
            return [min((t for t in step if t is not None), default=None) for step in steps]

        # The choice is made here, because all workers must run the same collectives.
        if self.executable.target == "cuda":
            if (times := measure(traced=True)) is not None:
                return times
            message = "CUPTI gave no full trace, so each time includes that of a CUDA event"
            warnings.warn(message, stacklevel=3)
        times = measure(traced=False)
        assert times is not None
        return times

    def _follow(self, signature: Signature, loop: Loop, last: int) -> Iterator[list[Array]]:
        controller, wholes = self._controller, dict[int, Array]()
        request = Request(Team.advance, team=self._team, collective=True)
        steps = controller.workers.repeat(request, loop.count, loop.ahead)
        for turn in range(last, last + loop.count):
            with self._turn(after=turn):
                signature.check_feeds(loop.feeds, wholes)
                results = next(steps)
            wholes = signature.assemble(results)
            yield [wholes[position] for position in loop.watched]

    @contextmanager
    def _turn(self, after: int | None = None) -> Iterator[None]:
        with self._controller.turn(after):
            if self._handle is None:
                raise ExecutionError("the program is closed")
            yield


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
        _check(executable, weights, controller.gpus)
    else:
        options = SessionOptions.of(kind)
        require(target)
        _check(executable, weights, place_workers(mesh, target, options))
        controller = Controller(mesh, target, options)
    is_owner = not isinstance(kind, Session)
    try:
        with controller.turn():
            controller.workers.agree_on(executable, weights)
            if operations := _operations(executable):
                controller.require(operations)
            session = ProgramSession(executable, controller, is_owner)
            session.load_weights(weights, progress)
    except BaseException:
        if is_owner:
            controller.close()
        raise
    return session


def _check(executable: Executable, weights: Weights, gpus: Mapping[int, int | None]) -> None:
    check_addressable(executable, {})
    check_weights(executable, weights, list(gpus))
    for gpu in dict.fromkeys(gpus.values()):
        if gpu is not None:
            check_card(executable, gpu)
    if lack := shortfall(executable, dict.fromkeys(executable.symbols, 1), gpus):
        raise ExecutionError(f"the program does not fit: {lack}")


def _operations(executable: Executable) -> list[str]:
    """Workers that never exchange anything are spared the start of a back end."""
    kinds = [step.kind for step in executable.steps if isinstance(step, Collective)]
    # A loop may send a result from one stage to another.
    return list(dict.fromkeys(kinds + ["send"] * (len(executable.stages) > 1)))


def _checked_signature(
    executable: Executable, gpus: Mapping[int, int | None], shapes: tuple[tuple[int, ...], ...]
) -> Signature:
    signature = Signature(executable, shapes)
    if lack := shortfall(executable, dict(signature.symbols), gpus):
        sizes = ", ".join(f"{name} = {value}" for name, value in signature.symbols)
        raise ExecutionError(
            f"a call with {sizes} does not fit: {lack}\n  use smaller inputs, or more devices"
        )
    return signature
