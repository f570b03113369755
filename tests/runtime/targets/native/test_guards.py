"""The checking mode notices each fault of a native kernel that it is there for."""

import numpy as np
import pytest
from native_kernels import kernel

from meshloom.core.dtypes import DType
from meshloom.core.errors import ExecutionError


@pytest.fixture
def run(build, monkeypatch):
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "1")

    def run(body, programs=1):
        """`%x` has 5 bytes between two others of the arena, and `%scratch` has 128."""
        b = build("cpu")
        _, x, _ = (b.scratch([5], DType.U8) for _ in range(3))
        empty, y = b.scratch([0], DType.U8), b.tensor([], DType.U8)
        source = kernel("f", "ptr %x, ptr %empty, ptr %y", body)
        b.launch("f", source, x, empty, y, programs=programs, scratch=128, language="llvm")
        b.output(y, [])
        return b.open().call([])[0]

    return run


@pytest.mark.parametrize("access", ["load volatile i8, ptr %at", "store i8 1, ptr %at"])
def test_one_byte_outside_at_either_end(run, access):
    def touch(tensor, offset):
        run(f"%at = getelementptr i8, ptr %{tensor}, i64 {offset}\n{access}")

    for place in (("x", 0), ("x", 4), ("scratch", 0), ("scratch", 127)):
        touch(*place)
    outside = ("x", -1), ("x", 5), ("x", 10**7), ("scratch", -1), ("scratch", 128), ("empty", 0)
    for place in outside:
        with pytest.raises(ExecutionError, match="the kernel f touched memory"):
            touch(*place)


def test_an_illegal_instruction(run):
    with pytest.raises(ExecutionError, match=r"the kernel f raised SIG(ILL|TRAP)"):
        run("call void @llvm.trap()")


def test_programs_that_depend_on_each_other(run):
    with pytest.raises(ExecutionError, match="other bytes when its programs run apart"):
        run("%n = trunc i64 %i to i8\nstore i8 %n, ptr %y", programs=2)


def test_scratch_starts_as_poison(run):
    assert run("%n = load i8, ptr %scratch\nstore i8 %n, ptr %y") == np.uint8(255)
