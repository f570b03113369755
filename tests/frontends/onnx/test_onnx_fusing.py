"""Norms and attention that are spelled out become one op, and what only resembles them does not."""

import numpy as np
import pytest
from onnx_models import assert_matches, model, normal, operators

import meshloom as ml

CONSTANTS = {
    **{"g": normal(8), "b": normal(8, seed=1), "rows": normal(4, 1)},
    **{
        name: np.float32(value)
        for name, value in {"eps": 0.1, "zero": 0, "two": 2, "eight": 8, "low": -3e38}.items()
    },
}
MEAN = "m = ReduceMean <axes = [-1]> (x)  c = Sub (x, m)"
ROOT = "e = Add (v, eps)  r = Sqrt (e)"
VARIANCE = f"{MEAN}  s = Pow (c, two)  v = ReduceMean <axes = [2]> (s)  {ROOT}"
POWER = f"s = Mul (x, x)  v = ReduceMean <axes = [-1]> (s)  {ROOT}"
NORMS = {
    "torch": (f"{VARIANCE}  n = Div (c, r)  h = Mul (n, g)  y = Add (b, h)", ["layer_norm"]),
    "keras": (
        f"{VARIANCE}  i = Reciprocal (r)  f = Mul (i, g)  p = Mul (x, f)  q = Mul (m, f) "
        "t = Sub (b, q)  y = Add (p, t)",
        ["layer_norm"],
    ),
    "flax": (
        "t = ReduceSum <axes = [2]> (x)  m = Div (t, eight)  c = Sub (x, m)  s = Mul (x, x) "
        "p = ReduceMean <axes = [2]> (s)  q = Mul (m, m)  d = Sub (p, q)  v = Max (zero, d) "
        f"{ROOT}  i = Reciprocal (r)  f = Mul (i, g)  h = Mul (c, f)  y = Add (h, b)",
        ["layer_norm"],
    ),
    "rms": (f"{POWER}  i = Reciprocal (r)  n = Mul (x, i)  y = Mul (g, n)", ["rms_norm"]),
    "a gain by row": (f"{POWER}  n = Div (x, r)  y = Mul (n, rows)", ["rms_norm", "multiply"]),
    "a variance over another axis": (
        VARIANCE.replace("[2]", "[1]") + "  y = Div (c, r)",
        ["mean", "subtract", "square", "mean", "constant", "add", "sqrt", "divide"],
    ),
}


@pytest.mark.parametrize("case", NORMS)
def test_norms(case):
    body, expected = NORMS[case]
    proto = model(f"g (float[n, 4, 8] x) => (float[n, 4, 8] y) {{ {body} }}", 11, **CONSTANTS)
    assert operators(ml.trace(proto)) == expected
    with ml.compile(proto, target="cpu") as program:
        assert_matches(program, proto, normal(3, 4, 8))


SOFTMAX = "w = Softmax <axis = -1> (s)"
ATTENTION = {
    "a mask that is added": (
        f"p = MatMul (q, t)  d = Div (p, two)  s = Add (bias, d)  {SOFTMAX}",
        1,
    ),
    "scaled factors, and a guard": (
        "a = Mul (q, eps)  c = Mul (two, t)  p = MatMul (a, c)  s = Add (p, bias) "
        "u = Softmax (s)  nan = IsNaN (u)  w = Where (nan, zero, u)",
        1,
    ),
    "two masks": (f"p = MatMul (q, t)  d = Where (keep, p, low)  s = Add (d, bias)  {SOFTMAX}", 1),
    "a softmax that is spelled out": (
        "s = MatMul (q, t)  c = ReduceMax <axes = [3]> (s)  d = Sub (s, c)  e = Exp (d) "
        "last = Constant <value_ints = [-1]> ()  z = ReduceSum (e, last)  w = Div (e, z)",
        1,
    ),
    "a fill that leaves a weight": (f"p = MatMul (q, t)  s = Where (keep, p, two)  {SOFTMAX}", 0),
    "a softmax over queries": ("s = MatMul (q, t)  w = Softmax <axis = 2> (s)", 0),
}


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(case):
    body, count = ATTENTION[case]
    text = f"""g (float[2, 3, n, 8] q, float[2, m, 3, 8] k, float[2, 3, m, 8] v,
                  float[2, 1, 1, m] bias, bool[n, m] keep) => (float[2, 3, n, 8] y) {{
        t = Transpose <perm = [0, 2, 3, 1]> (k)
        {body}
        y = MatMul (w, v)
    }}"""
    proto, keep = model(text, 13, **CONSTANTS), np.tri(4, 5, -1, bool)
    assert operators(ml.trace(proto)).count("attention") == count
    inputs = normal(2, 3, 4, 8), normal(2, 5, 3, 8), normal(2, 3, 5, 8), normal(2, 1, 1, 5), keep
    with ml.compile(proto, mesh=ml.Mesh(tp=2), shard={"q": "S[1]"}, target="cpu") as program:
        assert_matches(program, proto, *inputs)
