"""ONNX's loops and recurrent layers are one kernel, for any length."""

import numpy as np
import pytest
from onnx_models import assert_matches, model, normal

import meshloom as ml
from meshloom.frontends.onnx import import_onnx


def is_rolled(proto, *inputs):
    return "@recurrence" in str(import_onnx(proto, inputs or None).module)


@pytest.mark.parametrize(("layer", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_takes_any_length(layer, gates):
    text = f"""g (float[t, 2, 3] x, int32[2] lengths) => (float[t, 2, 2, 4] y, float[2, 2, 4] h) {{
        y, h = {layer} <direction = "bidirectional", hidden_size = 4> (x, w, r, b, lengths)
    }}"""
    shapes = {"w": (2, gates * 4, 3), "r": (2, gates * 4, 4), "b": (2, gates * 8)}
    proto = model(text, **{name: normal(*shape) / 2 for name, shape in shapes.items()})
    with ml.compile(proto, target="cpu" if layer == "LSTM" else "numpy") as program:
        for length in (1, 1100 if layer == "LSTM" else 6):
            lengths = np.array([length, (length + 1) // 2], np.int32)
            assert_matches(program, proto, normal(length, 2, 3), lengths)


def test_a_scan_takes_any_length_in_each_direction():
    text = """g (float[3] s, float[3, t] a, float[t, 3] b) => (float[3] last, float[3, t] y) {
        last, y = Scan <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = step (float[3] h, float[3] u, float[3] v) => (float[3] new, float[3] out) {
                m = Mul (h, u)
                out = Add (m, v)
                new = Tanh (out)
            }
        > (s, a, b)
    }"""
    with ml.compile(proto := model(text), target="numpy") as program:
        for length in (1, 9):
            assert_matches(program, proto, normal(3), normal(3, length), normal(length, 3))


LOOP = """g (float[T, 3] x, int64[T] ids) => (float[3] last, float[T, 3] y) {
    n = Shape <end = 1> (x)
    count = Squeeze (n)
    last, y = Loop <
        body = step (int64 i, bool go, float[3] h) => (bool on, float[3] new, float[3] out) {
            on = Identity (go)
            row = Gather (x, i)
            id = Gather (ids, i)
            gain = Gather (table, id)
            out = Mul (h, gain)
            new = Add (out, row)
        }
    > (count, yes, start)
}"""


def test_a_loop_takes_any_length_and_checks_its_indices():
    proto = model(LOOP, table=normal(5, 3) / 2, yes=np.True_, start=normal(3))
    with ml.compile(proto, target="numpy") as program:
        for length in (1, 20):
            assert_matches(program, proto, normal(length, 3), np.arange(length) % 7 - 2)
        with pytest.raises(ml.Error, match=r"index 5, outside \[0, 5\)"):
            program(normal(3, 3), np.array([0, 5, 1]))


COUNTING = """g (float[2, 20] x) => (float[?, ?] y) {
    size, z = Loop <
        body = step (int64 i, bool go, int64[1] n, float[2, 20] h) => (bool on, int64[1] m, new) {
            on = ON
            m = Add (n, one)
            new = Cos (h)
        }
    > (count, yes, zero, x)
    shape = Concat <axis = 0> (size, rest)
    y = RESULT
}"""


@pytest.mark.parametrize(
    ("on", "result", "rolls"),
    [
        ("Identity (go)", "Identity (z)", True),
        ("Identity (go)", "Reshape (z, shape)", False),
        ("Less (i, three)", "Identity (z)", False),
    ],
)
def test_a_loop_that_ends_early_or_gives_a_shape_is_unrolled(on, result, rolls):
    numbers = {"count": 20, "three": 3, "one": [1], "zero": [0], "rest": [-1], "yes": True}
    proto = model(COUNTING.replace("= ON", f"= {on}").replace("RESULT", result), **numbers)
    assert is_rolled(proto) == rolls
    with ml.compile(proto, target="numpy") as program:
        assert_matches(program, proto, normal(2, 20))
