"""Triton's interpreter, switched on for one launch at a time."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from meshloom.core.errors import ExecutionError

SOFTMAX = """
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

@triton.jit
def shifted(row):
    return row - tl.max(row, 0)

@triton.jit
def softmax(x, out, rank: tl.constexpr):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    e = tl.exp(shifted(tl.load(x + i))) + tl.zeros([8], tl.float32)
    y = tl.sigmoid(e / e.sum(0))
    if INTERPRETED:
        y += rank
    tl.store(out + i, y)
"""

SCRIPT = """
import os, pickle, sys
import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from meshloom.runtime.weights.checkpoint import ArrayWeights
from meshloom.runtime.session.session import open_session
from meshloom.runtime.targets.source import define

executable, x, expected = pickle.load(sys.stdin.buffer)
before = os.environ.get("TRITON_INTERPRET"), triton.knobs.runtime.interpret
session = open_session(executable, ArrayWeights({}))
np.testing.assert_allclose(session.call([x])[0], expected, rtol=1e-5)
assert before == (os.environ.get("TRITON_INTERPRET"), triton.knobs.runtime.interpret)
if not triton.knobs.runtime.interpret:
    function = define("softmax", executable.steps[0].kernel.source)
    types = {"x": "*fp32", "out": "*fp32", "rank": "constexpr"}
    source = triton.compiler.ASTSource(function, types, {"rank": 0})
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
    np.testing.assert_allclose(session.call([x])[0], expected, rtol=1e-5)
"""


@pytest.mark.parametrize(
    "preset", [{}, {"TRITON_INTERPRET": "1"}], ids=["compiling", "interpreting"]
)
def test_library_functions_run_however_triton_was_imported(build, tmp_path, preset):
    b = build("interpret", tp=2)
    source, out = b.input("x", [4, 8], "S[0]"), b.tensor([2, 8])
    b.launch("softmax", SOFTMAX, source, out, sizes=b.mesh.ranks, programs=2)
    b.output(out, [4, 8], "S[0]")
    x = np.random.default_rng(0).random((4, 8), np.float32)
    softmax = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    expected = 1 / (1 + np.exp(-softmax)) + [[0], [0], [1], [1]]
    subprocess.run(
        [sys.executable, "-c", SCRIPT],
        input=pickle.dumps((b.executable(), x, expected)),
        env={**os.environ, "TRITON_CACHE_DIR": str(tmp_path), **preset},
        check=True,
    )


def test_a_failed_launch_leaves_triton_as_it_was(build):
    import triton.language as tl
    import triton.runtime.interpreter

    owners = tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction
    before = [dict(vars(owner)) for owner in owners]
    b = build("interpret")
    source = SOFTMAX.replace("tl.zeros([8]", "tl.zeros([4]")
    b.launch("softmax", source, b.tensor([8]), b.tensor([8]), sizes=(0,))
    with pytest.raises(ExecutionError, match="worker 0 failed in softmax"):
        b.open().call([])
    assert [dict(vars(owner)) for owner in owners] == before


def test_an_empty_tensor_can_be_passed_to_a_launch(build):
    b = build("interpret")
    x, empty = b.input("x", [8]), b.scratch([0, 3])
    b.launch("softmax", SOFTMAX.replace("(x, out,", "(x, out, empty,"), x, x, empty, sizes=(0,))
    b.output(x, [8])
    (y,) = b.open().call([np.zeros(8, np.float32)])
    np.testing.assert_allclose(y, 1 / (1 + np.exp(-1 / 8)), rtol=1e-5)


def test_a_session_opened_in_inference_mode_works_outside_it(build):
    import torch

    b = build("interpret")
    total = b.state([2])
    b.add(total, b.input("x", [2]), total)
    b.output(total, [2])
    x = np.ones(2, np.float32)
    with torch.inference_mode():
        session = b.open()
        session.call([x])
    assert session.call([x])[0].tolist() == [2, 2]


RACING = """
import triton
import triton.language as tl

@triton.jit
def racing(scratch, out):
    program = tl.program_id(0)
    tl.store(scratch + program, 1.0)
    tl.store(out + program, tl.load(scratch))
"""


def test_a_program_that_relies_on_an_earlier_one_reads_poison_in_every_call(build):
    b = build("interpret")
    out = b.tensor([2])
    b.launch("racing", RACING, b.scratch([2]), out, programs=2)
    b.output(out, [2])
    session = b.open()
    for _ in range(2):
        np.testing.assert_array_equal(session.call([])[0], [1, np.nan])
