"""Hand-built executables for the runtime's tests."""

import native_kernels
import pytest

from meshloom.core.dtypes import DType
from meshloom.core.executable import (
    Collective,
    Executable,
    KernelCode,
    Launch,
    Port,
    Read,
    Tensor,
    Weight,
)
from meshloom.core.layout import place
from meshloom.core.mesh import Mesh
from meshloom.core.placement import parse_placement
from meshloom.core.sizes import ceildiv, product
from meshloom.runtime.session.session import open_session
from meshloom.runtime.weights.checkpoint import ArrayWeights

NUMPY_ADD = """
def add(left, right, out, count):
    out[...] = left + right
"""

TRITON_ADD = """
import triton
import triton.language as tl

@triton.jit
def add(left, right, out, count):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    total = tl.load(left + i, mask=i < count) + tl.load(right + i, mask=i < count)
    tl.store(out + i, total, mask=i < count)
"""

NUMPY_COPY = """
def copy(source, out, count):
    out[...] = source.reshape(out.shape)
"""

TRITON_COPY = """
import triton
import triton.language as tl

@triton.jit
def copy(source, out, count):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + i, tl.load(source + i, mask=i < count), mask=i < count)
"""


class Builder:
    """Collects the parts of an executable. Methods that make a tensor return its position."""

    def __init__(self, sessions, target="numpy", **axes):
        self.mesh, self.target = Mesh(**axes), target
        self.tensors, self.steps, self.weights = [], [], []
        self.inputs, self.states, self.outputs, self.checks = [], [], [], []
        self.arena_bytes = 0
        self._sessions = sessions

    def layout(self, shape, placement="R"):
        return place(tuple(shape), self.mesh, parse_placement(placement))

    def tensor(self, shape, dtype=DType.F32):
        self.tensors.append(Tensor(tuple(shape), dtype))
        return len(self.tensors) - 1

    def scratch(self, shape, dtype=DType.F32):
        self.tensors.append(Tensor(tuple(shape), dtype, self.arena_bytes))
        self.arena_bytes += ceildiv(self.tensors[-1].nbytes, 128) * 128
        return len(self.tensors) - 1

    def input(self, name, shape, placement="R", dtype=DType.F32, bound=None):
        layout = self.layout(shape, placement)
        self.inputs.append(Port(name, layout, self.tensor(layout.local_shape, dtype), bound))
        return self.inputs[-1].tensor

    def state(self, shape):
        self.states.append(Port("state", self.layout(shape), self.tensor(shape)))
        return self.states[-1].tensor

    def weight(self, name, shape, placement="R", dtype=DType.F32):
        layout = self.layout(shape, placement)
        return self.derived(Read(name, layout, dtype), layout.local_shape, dtype)

    def derived(self, recipe, shape, dtype=DType.F32):
        self.weights.append(Weight(recipe, self.tensor(shape, dtype)))
        return self.weights[-1].tensor

    def output(self, tensor, shape, placement="R"):
        self.outputs.append(Port("output", self.layout(shape, placement), tensor))

    def launch(self, name, source, *tensors, **options):
        self.steps.append(Launch(KernelCode(name, source, **options), tensors))

    def add(self, left, right, out, **options):
        self._pointwise("add", NUMPY_ADD, TRITON_ADD, left, right, out, **options)

    def copy(self, source, out):
        self._pointwise("copy", NUMPY_COPY, TRITON_COPY, source, out)

    def _pointwise(self, name, numpy_source, triton_source, *tensors, **options):
        count = product(self.tensors[tensors[-1]].shape)
        if self.target == "cpu":
            source = getattr(native_kernels, name)(self.tensors[tensors[-1]].dtype)
            self.launch(name, source, *tensors, programs=count, language="llvm", **options)
            return
        source = numpy_source if self.target == "numpy" else triton_source
        self.launch(name, source, *tensors, sizes=(count,), programs=ceildiv(count, 16), **options)

    def collective(self, kind, axis, source, target, reduction=None, **peers):
        self.steps.append(Collective(kind, axis, source, target, reduction, **peers))

    def executable(self):
        parts = self.tensors, self.inputs, self.weights, self.states, self.outputs, self.checks
        return Executable(
            self.mesh, self.target, *map(tuple, parts), tuple(self.steps), self.arena_bytes
        )

    def open(self, kind="thread", weights=None, **options):
        source = weights if hasattr(weights, "names") else ArrayWeights(weights or {})
        self._sessions.append(open_session(self.executable(), source, kind, **options))
        return self._sessions[-1]


@pytest.fixture
def build():
    """Makes a `Builder` from a target and mesh axes, and closes the sessions that it opened."""
    sessions = []
    yield lambda *target, **axes: Builder(sessions, *target, **axes)
    for session in sessions:
        session.close()
