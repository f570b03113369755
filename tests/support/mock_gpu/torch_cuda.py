"""The part of `torch.cuda` that Meshloom, Triton and the benchmark call."""

import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from mock_gpu import devices
from mock_gpu.devices import this_thread
from mock_gpu.tensors import index_of


def _is_outside_torch():
    """PyTorch's own code would go on to call what a CPU build lacks."""
    return sys._getframe(2).f_globals["__name__"].split(".")[0] not in ("torch", "transformers")


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._timed, self._external, self._time = enable_timing, external, None

    def record(self, stream=None):
        self._stream = stream or _current_stream()
        if this_thread.capture and not self._external:
            return
        self._stream.submit(lambda: setattr(self, "_time", time.perf_counter()), name=None)
        self._number = self._stream.submitted

    def synchronize(self):
        self._stream.synchronize(self._number)

    def elapsed_time(self, end):
        if not (self._timed and self._time and end._time):
            devices.refuse("both events must have been recorded, with timing")
        return (end._time - self._time) * 1e3


def _record_event(stream):
    event = Event()
    event.record(stream)
    return event


def _current_stream(device=None):
    return devices.Stream.current(index_of(device))


def _synchronize(device=None):
    devices.use(gpu := index_of(device))
    for stream in list(devices.streams.values()):
        if stream.gpu == gpu:
            stream.synchronize()


class Device:
    """As in PyTorch, entering makes a context unless the GPU is the current one already."""

    def __init__(self, device):
        self._gpu = index_of(device)

    def __enter__(self):
        self._before = this_thread.gpu
        if self._gpu != self._before:
            devices.select(self._gpu)

    def __exit__(self, *error):
        this_thread.gpu = self._before
        if self._before in devices.contexts and self._gpu != self._before:
            this_thread.context = self._before


@contextmanager
def _stream(stream):
    before = dict(this_thread.streams)
    this_thread.streams[stream.gpu] = stream
    try:
        with Device(stream.gpu):
            yield
    finally:
        this_thread.streams = before


@contextmanager
def _graph(graph, pool=None, stream=None, capture_error_mode="global"):
    _synchronize()
    graph.stream = stream or devices.Stream(this_thread.gpu)
    with _stream(graph.stream):
        this_thread.capture = graph
        try:
            yield
        finally:
            this_thread.capture = None
    devices.note("capture", len(graph.nodes))


@contextmanager
def _profile(**options):
    def events():
        return [
            SimpleNamespace(
                name=name,
                device_type=SimpleNamespace(name="CUDA"),
                device_index=gpu,
                time_range=SimpleNamespace(start=start * 1e6, end=end * 1e6),
            )
            for name, gpu, start, end in trace
        ]

    devices.traces.append(trace := [])
    try:
        yield SimpleNamespace(events=events)
    finally:
        devices.traces.pop()


def install():
    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls, "cpu")

    def capability(device=None):
        found = devices.properties(index_of(device))
        return found.major, found.minor

    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: _is_outside_torch(),
        device_count=lambda: len(devices.capabilities()) * _is_outside_torch(),
        current_device=lambda: this_thread.gpu,
        set_device=lambda device: devices.select(index_of(device)),
        device=Device,
        get_device_properties=lambda device=None: devices.properties(index_of(device)),
        get_device_name=lambda device=None: devices.properties(index_of(device)).name,
        get_device_capability=capability,
        current_stream=_current_stream,
        Stream=type(
            "Stream",
            (devices.Stream,),
            {"__init__": lambda self, device=None: devices.Stream.__init__(self, index_of(device))},
        ),
        stream=_stream,
        synchronize=_synchronize,
        Event=Event,
        CUDAGraph=devices.Graph,
        graph=_graph,
    )
    devices.Stream.record_event = _record_event
    torch._C._cuda_getCurrentRawStream = lambda gpu: _current_stream(gpu).cuda_stream
    torch.profiler.profile, torch.Generator = _profile, Generator
    # Inductor needs a CUDA build. Its options are still checked, and Dynamo captures the graph.
    torch._TorchCompileInductorWrapper.__call__ = lambda self, graph, inputs, **_: graph.forward
