"""What a session does with a program: loading its weights, and calling it."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from meshloom.core.errors import Error, ExecutionError
from meshloom.core.executable import Executable, reads
from meshloom.core.targets import TRITON_TARGETS
from meshloom.runtime.arrays import Array, numpy_dtype
from meshloom.runtime.execute.host import Host
from meshloom.runtime.execute.loaded_executable import KEPT_PLANS, LoadedExecutable, Symbols
from meshloom.runtime.execute.loop import Loop, make_loop
from meshloom.runtime.execute.timing import Times
from meshloom.runtime.faults import StoppedError
from meshloom.runtime.saved.weights import Resident
from meshloom.runtime.session.admission import checked_signature
from meshloom.runtime.session.controller import Controller
from meshloom.runtime.session.native_calls import NativeCalls, can_call_natively
from meshloom.runtime.session.references import Handle
from meshloom.runtime.session.requests import ByWorker, Replies, Request
from meshloom.runtime.session.signature import FailedCheckError, Signature, check_types
from meshloom.runtime.weights.checkpoint import Weights
from meshloom.runtime.weights.loader import check_weights, pack_weight
from meshloom.runtime.workers.inline import Inline

T = TypeVar("T")

_DTYPE, _SHAPE = attrgetter("dtype"), attrgetter("shape")
_SPOILING = FailedCheckError, StoppedError, KeyboardInterrupt, SystemExit


class ProgramCalls:
    """One executable on a controller's workers.

    If the workers were there before the program, `close` only unloads it from them.
    """

    def __init__(self, executable: Executable, controller: Controller, is_owner: bool) -> None:
        self._controller = controller
        self.executable = executable
        self.weight_bytes = [0] * executable.mesh.size
        self.gpu = next(iter(controller.gpus.values()))
        self.runs = 0
        """It rises with each use of this program that may change its state or its weights."""
        self._is_owner = is_owner
        check = partial(checked_signature, executable, controller.gpus)
        self._signature = lru_cache(KEPT_PLANS)(check)
        self._dtypes = [numpy_dtype(executable.tensors[p.tensor].dtype) for p in executable.inputs]
        self._handle: Handle | None = Handle(controller)
        self._program = self._handle.number
        self._spoiled_by: str | None = None
        controller.ask(Request(Host.open_program, (self._program, executable), slow=True))
        self._direct: Callable[[Sequence[Any]], list[Any] | None] | None = None
        if isinstance(workers := controller.workers, Inline):
            loaded = partial(workers.host.held.__getitem__, self._program)
            if executable.target in TRITON_TARGETS:
                # It needs torch, which the other targets do without.
                from meshloom.runtime.session.direct import DirectCalls

                self._direct = DirectCalls(executable, loaded, self._signature).run
            elif can_call_natively(executable) and not workers.host.is_checking:
                threads = workers.host.threads
                self._direct = NativeCalls(executable, loaded, self._signature, threads).run
        if self._direct and executable.states:
            self._direct = partial(self._updating, self._direct)

    @property
    def is_closed(self) -> bool:
        return self._handle is None or self._controller.is_closed

    @property
    def turns(self) -> int:
        """How often the workers have been used."""
        return self._controller.turns

    @property
    def needs_reset(self) -> bool:
        """Whether a call has failed with the state partly updated."""
        return self._spoiled_by is not None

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
            self.runs += 1
            for position, weight in enumerate(self.executable.weights):
                if any(read.source[0] in names for read in reads(weight.recipe)):
                    self._load(weights, position)

    def load_states(self, values: Weights) -> None:
        """Overwrites each state that has a tensor of its name among these."""
        residents, first = self.executable.residents, len(self.executable.weights)
        states = enumerate(self.executable.states, first)
        positions = [position for position, port in states if port.name in values.names]
        loaded = replace(self.executable, weights=tuple(residents[n] for n in positions))
        check_weights(loaded, values)
        with self._turn():
            self.runs += 1
            self._controller.workers.agree_on(loaded, values)
            for position in positions:
                self._load(values, position)

    def keep_states(self) -> None:
        """After a call that failed a check, for a program that then leaves its state as it was."""
        self._spoiled_by = None

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        """Runs the program. Inputs that are refused leave the session as it was. A call that
        fails once it has begun to update state makes later ones fail, until `reset`.
        """
        return self._controller.in_turn(self._call, inputs)

    def call_directly(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The same call on the caller's own tensors. Gives None, and does nothing, unless the
        workers are in this process and the inputs are where they compute.
        """
        if self._direct is None or self._handle is None:
            return None
        return self._controller.in_turn(self._direct, inputs)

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
            signature, shards = self._cut(inputs)
            loop = make_loop(self.executable, dict(signature.symbols), count, feed, watch)
            self._ask(LoadedExecutable.begin, signature.symbols, shards, loop)
            return self._follow(signature, loop, self._controller.turns)

    def time_steps(self, inputs: Sequence[Array], runs: int = 9) -> Times:
        """Each step's median time, on the first worker of its stage. It counts as one call."""
        with self._turn():
            signature, shards = self._cut(inputs)
            times = self._time(signature.symbols, shards, runs)
            self.call(inputs)
        return times

    def read_weight(self, position: int, workers: Sequence[int]) -> dict[int, Array]:
        """Copies of what these workers hold of the executable's resident at this position."""
        with self._turn():
            return self._ask(LoadedExecutable.read, position, workers)

    def with_weights(self, use: Callable[[Resident], None]) -> None:
        """Calls `use` with `read_weight`. Under torchrun only rank 0 does, and the others serve
        it and share its outcome.
        """
        if 0 not in self._controller.workers.served:
            nothing: Any = None
            while isinstance(step := self._controller.from_first(nothing), tuple):
                self.read_weight(*step)
            if isinstance(step, Error):
                raise step
            return
        try:
            use(lambda *step: self.read_weight(*self._controller.from_first(step)))
        except Error as error:
            raise error if self.is_closed else self._controller.from_first(error) from None
        self._controller.from_first(None)

    def reset(self) -> None:
        """Zeroes the states."""
        with self._turn():
            self.runs += 1
            self._ask(LoadedExecutable.reset)
            self._spoiled_by = None

    def _call(self, inputs: Sequence[Array]) -> list[Array]:
        self._check_open()
        signature, shards = self._cut(inputs)
        try:
            wholes = signature.assemble(self._ask(LoadedExecutable.run, signature.symbols, shards))
        except _SPOILING as error:
            self._spoil(error)
            raise
        return list(map(wholes.__getitem__, range(len(self.executable.outputs))))

    def _updating(self, run: Callable[[Any], T], given: Any) -> T:
        self._check_state()
        self.runs += 1
        try:
            return run(given)
        except _SPOILING as error:
            self._spoil(error)
            raise

    def _spoil(self, error: BaseException) -> None:
        if self.executable.states:
            reason = str(error).partition("\n")[0] if isinstance(error, Error) else None
            self._spoiled_by = reason or "it was interrupted"

    def _check_state(self) -> None:
        if self._spoiled_by:
            raise ExecutionError(
                f"an earlier call failed after it had updated the state: {self._spoiled_by}\n"
                "  call program.session.reset() to start again"
            )

    def _load(self, weights: Weights, position: int) -> Replies:
        parcels = pack_weight(
            self.executable, position, weights, [*self._controller.workers.served]
        )
        arguments = position, ByWorker(parcels)
        return self._controller.ask(
            Request(LoadedExecutable.load, arguments, self._program, slow=True, agreed=True)
        )

    def _ask(self, method: Callable[..., Replies | None], *arguments: Any) -> Replies:
        """It must be this thread's turn."""
        request = Request(method, arguments, self._program, collective=True)
        return self._controller.workers.ask(request)

    def _cut(self, inputs: Sequence[Array]) -> tuple[Signature, ByWorker[list[Array]]]:
        self._check_state()
        self.runs += 1
        arrays = list(map(np.asarray, inputs))
        if list(map(_DTYPE, arrays)) != self._dtypes:
            check_types(self.executable, arrays)
        signature = self._signature(tuple(map(_SHAPE, arrays)))
        return signature, signature.cut(arrays)

    def _time(self, symbols: Symbols, shards: Mapping[int, list[Array]], runs: int) -> Times:
        def measure(traced: bool) -> Times | None:
            by_worker = self._ask(LoadedExecutable.time, symbols, shards, runs, traced)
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
        request = Request(LoadedExecutable.advance, program=self._program, collective=True)
        steps = controller.workers.repeat(request, loop.count, loop.ahead)

        def step(earlier: Mapping[int, Array]) -> dict[int, Array]:
            self._check_open()
            signature.check_feeds(loop.feeds, earlier)
            return signature.assemble(next(steps))

        for turn in range(last, last + loop.count):
            wholes = controller.in_turn(self._updating, step, wholes, after=turn)
            yield [wholes[position] for position in loop.watched]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._controller.turn():
            self._check_open()
            yield

    def _check_open(self) -> None:
        if self._handle is None:
            raise ExecutionError("the program is closed")
