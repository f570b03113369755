"""The `cuda` target: compiled Triton kernels, replayed from CUDA graphs."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import triton
import triton.language as tl
from torch.profiler import ProfilerActivity, profile

from meshloom.core.errors import ExecutionError
from meshloom.core.executable import KernelCode
from meshloom.runtime.arrays import Array, to_numpy
from meshloom.runtime.collector import collector_paused
from meshloom.runtime.targets.compiling import compile_together
from meshloom.runtime.targets.device import Action, Activity, Clock
from meshloom.runtime.targets.launching import BoundLaunch, bind_launch
from meshloom.runtime.targets.tensors import TensorDevice

_CAPTURE_LOCK = threading.Lock()
"""torch allows one capture at a time in a process."""


class CudaDevice(TensorDevice):
    compiles_late = True

    def __init__(self, gpu: int) -> None:
        if not isinstance(tl.sum, triton.JITFunction):
            raise ExecutionError('the target "cuda" cannot run with TRITON_INTERPRET set; unset it')
        super().__init__(torch.device("cuda", gpu))
        self._gpu = gpu
        self._stream = torch.cuda.current_stream(gpu)
        self._replays = WeakSet[_Replay]()

    def fetch(self, sources: Sequence[torch.Tensor]) -> Callable[[], list[Array]]:
        # A copy that does not block lands in pinned memory, which torch pools.
        copies = [source.to("cpu", non_blocking=True) for source in sources]
        arrived = self._stream.record_event()

        def wait() -> list[Array]:
            arrived.synchronize()
            return list(map(to_numpy, copies))

        return wait

    def bind(
        self,
        kernel: KernelCode,
        buffers: Sequence[torch.Tensor],
        sizes: Sequence[int],
        programs: int,
    ) -> Action:
        return bind_launch(kernel, buffers, sizes, programs, interpret=False)

    def prepare(self, actions: Sequence[object]) -> None:
        with torch.cuda.device(self.place):
            compile_together([action for action in actions if isinstance(action, BoundLaunch)])

    def schedule(self, work: Action) -> Action:
        self._replays.add(replay := _Replay(work, self.place))
        return replay

    def reset_graphs(self) -> None:
        for replay in self._replays:
            replay.reset()

    def selected(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.place)

    def resume(self) -> None:
        current = torch.cuda.current_stream(self._gpu)
        if current != self._stream:
            current.wait_stream(self._stream)
            self._stream = current

    def synchronize(self) -> None:
        self._stream.synchronize()

    def clock(self) -> Clock:
        return EventClock()

    def trace(self, work: Action) -> list[Activity]:
        # One cycle is all there is; without `acc_events`, torch 2.11 warns about losing others.
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            work()
        return [
            Activity(event.name, event.time_range.start / 1e6, event.time_range.end / 1e6)
            for event in profiler.events()
            if event.device_type.name == "CUDA" and event.device_index == self._gpu
        ]


class EventClock(Clock):
    """Its marks are events on the current stream, which a graph can capture."""

    def __init__(self) -> None:
        event = partial(torch.cuda.Event, enable_timing=True, external=True)
        self._events: dict[int, Any] = defaultdict(event)

    def mark(self, number: int) -> None:
        self._events[number].record()

    def between(self, first: int, second: int) -> float:
        return float(self._events[first].elapsed_time(self._events[second])) / 1e3


class _Replay:
    """Runs `work` eagerly the first time, and from a graph after that.

    The eager run loads the kernels and connects NCCL, neither of which a capture allows.
    """

    def __init__(self, work: Action, place: torch.device) -> None:
        self._work = work
        self._place = place
        self._warm = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._graph is None:
            # Triton launches on the current device, wherever its arguments lie.
            with torch.cuda.device(self._place):
                if not self._warm:
                    self._work()
                    self._warm = True
                    return
                self._graph = self._capture()
        self._graph.replay()

    def __del__(self) -> None:
        # A traceback or a debugger may hold on to the graph itself.
        self.reset()

    def reset(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            graph.reset()

    # A capture makes tensors for torch's random state, which later captures write in any mode.
    @torch.inference_mode(False)
    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # torch's default capture stream belongs to the first device that used it.
        stream = torch.cuda.Stream(self._place)  # type: ignore[no-untyped-call]
        # Other threads, NCCL's watchdog among them, must stay free to call CUDA.
        capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        # Collecting another session's graphs in the middle of a capture would invalidate it.
        try:
            with _CAPTURE_LOCK, collector_paused(), capture:
                self._work()
        except BaseException:
            graph.reset()
            raise
        return graph
