"""The pretend GPUs: their properties, contexts, memory and streams."""

import ctypes
import json
import os
import threading
import time
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np

_MODELS = {80: (163, 108), 90: (227, 132)}
"""By compute capability: KiB of shared memory, and SMs."""

events = []
"""What this process has asked of the driver: a kind, and then details."""
contexts = set()
graphs = weakref.WeakSet()
_allocations = {}
streams = weakref.WeakValueDictionary()
"""By GPU and handle."""
_default_streams = {}
_latest = {}
"""By GPU, the stream and number of the last work that the host has not waited for."""
traces = []
"""Each gets the name, GPU, start and end of the work that runs."""


class _Thread(threading.local):
    def __init__(self):
        self.gpu, self.context, self.streams, self.capture = 0, None, {}, None


this_thread = _Thread()


def note(*event):
    """`MOCK_GPU_LOG` names a file that gathers the events of all processes."""
    events.append(event)
    if path := os.environ.get("MOCK_GPU_LOG"):
        with open(path, "a") as file:
            file.write(json.dumps([os.getpid(), *event]) + "\n")


def refuse(reason):
    note("refused", reason)
    raise RuntimeError(f"CUDA error (mock): {reason}")


def capabilities():
    """`MOCK_GPUS` lists them, one for each GPU."""
    return [int(each) for each in os.environ.get("MOCK_GPUS", "90").split(",")]


def properties(gpu):
    if not 0 <= gpu < len(capabilities()):
        refuse("invalid device ordinal")
    capability = capabilities()[gpu]
    return SimpleNamespace(
        name=f"mock sm_{capability}",
        uuid=f"mock-{gpu}",
        major=capability // 10,
        minor=capability % 10,
        shared_memory_per_block_optin=_MODELS[capability][0] << 10,
        multi_processor_count=_MODELS[capability][1],
        total_memory=80 << 30,
        gpus=len(capabilities()),
    )


def use(gpu):
    """On a GPU, the first use costs a context of several hundred megabytes."""
    if gpu not in contexts:
        properties(gpu)
        contexts.add(gpu)
        note("context", gpu)
    if gpu == this_thread.gpu:
        this_thread.context = gpu


def select(gpu):
    this_thread.gpu = gpu
    use(gpu)


def adopt(storage, gpu):
    """Makes a host storage the memory of a GPU, for as long as it lives."""
    use(gpu)
    if storage.nbytes():
        start = storage.data_ptr()
        _allocations[start] = SimpleNamespace(size=storage.nbytes(), gpu=gpu)
        weakref.finalize(storage, _allocations.pop, start, None).atexit = False
        if this_thread.capture:
            this_thread.capture.pool.append(storage)


def owner(address):
    """The start of the allocation that holds an address, and its record."""
    for start, found in _allocations.copy().items():
        if start <= address < start + found.size:
            return start, found
    return None, None


def memory_at(address, gpu):
    start, found = owner(address)
    if found and found.gpu == gpu:
        return np.ctypeslib.as_array((ctypes.c_uint8 * found.size).from_address(start))
    return None


def not_capturing(what):
    if this_thread.capture:
        refuse(f"{what} is not permitted while a stream is capturing")


def _traced(work, name, gpu):
    start = time.perf_counter()
    work()
    for trace in traces:
        trace.append((name, gpu, start, time.perf_counter()))


class Stream:
    """Work runs at once. What a GPU would get wrong is refused, or comes out as poison: work that
    another stream's has not been ordered with, and a copy to the host that was not waited for.
    """

    def __init__(self, gpu, handle=None):
        self.gpu, self.cuda_stream = gpu, id(self) if handle is None else handle
        self.submitted, self.follows, self.arriving = 0, {}, []
        streams[gpu, self.cuda_stream] = self

    @staticmethod
    def current(gpu):
        if gpu not in _default_streams:
            _default_streams[gpu] = Stream(gpu, 0)
        return this_thread.streams.get(gpu, _default_streams[gpu])

    def submit(self, work, addresses=(), name="a kernel of PyTorch"):
        """A graph does not keep the memory at `addresses` alive, and fails if it has been freed."""
        use(self.gpu)
        work = partial(_traced, work, name, self.gpu) if name else work
        if graph := this_thread.capture:
            if self is not graph.stream:
                refuse("work went to another stream than the one that is capturing")
            graph.nodes.append(work)
            graph.needs |= {start: found for start, found in map(owner, addresses) if found}
            return
        other, number = _latest.get(self.gpu, (self, 0))
        if other is not self and self.follows.get(other, 0) < number:
            refuse("work on one stream races with work on another")
        self.submitted += 1
        _latest[self.gpu] = self, self.submitted
        work()

    def wait_stream(self, other):
        self.follows |= other.follows | {other: other.submitted}

    def synchronize(self, until=None):
        not_capturing("waiting")
        until = self.submitted if until is None else until
        while self.arriving and self.arriving[0][0] <= until:
            self.arriving.pop(0)[1]()
        other, number = _latest.get(self.gpu, (self, 0))
        if number <= (until if other is self else self.follows.get(other, 0)):
            _latest.pop(self.gpu, None)
        note("synchronize", self.gpu)


class Graph:
    def __init__(self):
        self.stream = None
        self.reset()
        graphs.add(self)

    def reset(self):
        self.nodes, self.needs, self.pool, self.groups = [], {}, [], set()

    def replay(self):
        note("replay", len(self.nodes))
        if any(_allocations.get(start) is not found for start, found in self.needs.items()):
            refuse("a graph uses memory that has been freed")
        Stream.current(self.stream.gpu).submit(lambda: [node() for node in self.nodes], name=None)
