"""The checking mode notices each kind of fault that it is there for."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import Graph

import meshloom as ml
from meshloom.core.executable import Launch
from meshloom.driver.building import build_executable
from meshloom.runtime.session.session import open_session
from meshloom.runtime.weights.checkpoint import ArrayWeights

on_host = pytest.mark.parametrize("target", ["numpy", "interpret"])
X = np.linspace(-1, 1, 256, dtype=np.float32).reshape(16, 16)


@pytest.fixture(autouse=True)
def _checking(monkeypatch):
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "1")


def squarings(target):
    """Four launches, each of which reads the tensor before it."""
    g = Graph()
    x = g.input("x", 16, 16)
    for _ in range(4):
        x = g.matmul(x, x)
    return build_executable(ml.trace(g.module(x)), target)


def call(executable):
    return open_session(executable, ArrayWeights({})).call([X / 4])[0]


def with_tensor(executable, position, **changes):
    tensors = list(executable.tensors)
    tensors[position] = replace(tensors[position], **changes)
    return replace(executable, tensors=tuple(tensors))


def with_step(executable, position, **changes):
    steps = list(executable.steps)
    steps[position] = replace(steps[position], **changes)
    return replace(executable, steps=tuple(steps))


@on_host
def test_a_sound_program_passes(target):
    expected = np.linalg.matrix_power(X.astype(float) / 4, 16)
    np.testing.assert_allclose(call(squarings(target)), expected, atol=1e-4 * abs(expected).max())


def test_live_tensors_that_overlap():
    with pytest.raises(ml.Error, match="tensors 1 and 2 overlap in the arena"):
        call(with_tensor(with_tensor(squarings("numpy"), 1, offset=0), 2, offset=128))


@on_host
def test_dead_memory_is_poison(target):
    """The last launch reads what the first wrote, by a name that no step has written."""
    executable = squarings(target)
    first, *_, last = executable.steps
    stale = len(executable.tensors)
    last = replace(last, tensors=tuple(stale if n == 3 else n for n in last.tensors))
    tensors = (*executable.tensors, executable.tensors[1])
    assert np.isnan(call(replace(executable, tensors=tensors, steps=(first, last)))).all()


def test_scratch_starts_as_poison():
    executable = squarings("numpy")
    source = "import numpy as np\ndef f(*given):\n    given[-1][...] = np.empty((16, 16), 'f4')\n"
    kernel = replace(executable.steps[-1].kernel, name="f", source=source)
    assert np.isnan(call(with_step(executable, -1, kernel=kernel))).all()


@pytest.mark.parametrize("subscript", ["8:17", "-1", "-2:", "np.array([0, -3])", ":, 0:17"])
def test_numpy_subscripts_that_would_be_clamped_or_wrapped(subscript):
    executable = squarings("numpy")
    source = f"import numpy as np\ndef f(x, *_):\n    x.T[{subscript}]\n"
    kernel = replace(executable.steps[0].kernel, name="f", source=source)
    with pytest.raises(ml.Error, match="is outside a dimension of 16"):
        call(with_step(executable, 0, kernel=kernel))


@pytest.mark.parametrize(("step", "access"), [(0, "store"), (1, "load")])
def test_a_pointer_that_leaves_its_tensor_but_not_the_arena(step, access):
    executable = with_tensor(squarings("interpret"), 1, shape=(8, 16))
    with pytest.raises(ml.Error, match=f"a {access} at byte 512 is outside a tensor of 512 bytes"):
        call(replace(executable, steps=executable.steps[step:]))


@on_host
def test_an_overwritten_input(target):
    executable = squarings(target)
    last = executable.steps[-1]
    astray = Launch(last.kernel, (*last.tensors[:-1], executable.inputs[0].tensor))
    with pytest.raises(ml.Error, match='the call overwrote the input "x"'):
        call(replace(executable, steps=(*executable.steps, astray)))


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "please")
    with pytest.raises(ml.Error, match='MESHLOOM_CHECK_MEMORY must be 0 or 1, not "please"'):
        call(squarings("numpy"))
