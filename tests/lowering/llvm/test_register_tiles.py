"""Hand-written blocks give the same results whatever their `vectorize` and `unroll` say."""

import os
import random

import numpy as np
import pytest

import meshloom as ml
from meshloom.dialects.text.module import parse

SEEDS = int(os.environ.get("MESHLOOM_SEEDS", "16"))

ENTRIES = (
    *("i", "j", "k") * 2,
    *("i + k - 1", "2 * j + 1", "4 * i - 3", "5 * k", "n - 1 - j", "j - i"),
    *("floordiv(j, 4)", "mod(i + 3, 8)", "mod(j - 2, n)", "min(j, 5)", "max(i - k, 0)"),
)
TARGETS = ("i, j", "j, i", "i, 2 * j - 1", "m - 1 - i, n - 1 - j")
EXTENTS = ("m", "n", "n - 2", "5", "16", "19")
COMBINERS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
TYPES = {"f32": "f", "f64": "d", "i8": "b", "i32": "i", "i64": "q"}


@pytest.fixture(autouse=True)
def _checking(monkeypatch):
    monkeypatch.setenv("MESHLOOM_CHECK_MEMORY", "1")


def compiled(dtype, body):
    """A kernel from `%x` to `%y`, which starts as zeros. Both are `[m, n]`."""
    buffer, tensor = (f"!{kind}<[m, n], {dtype}>" for kind in ("tir.buffer", "relax.tensor"))
    text = f"""
    tir.func @kernel(%x: {buffer}) -> (%y: {buffer}) {{
      tir.grid () {{
        tir.block spatial(i: m, j: n) {{
          %zero = arith.constant {"0.0" if dtype[0] == "f" else 0} : {dtype}
          tir.store %zero, %y[i, j]
        }}
        {body}
      }}
    }}
    func.func @main(%x: {tensor}) -> {tensor} {{
      %y = relax.call_tir @kernel(%x) : {tensor}
      func.return %y : {tensor}
    }}"""
    return ml.compile(parse(text), target="cpu")


def evaluated(text, **names):
    functions = {"floordiv": lambda a, b: a // b, "mod": lambda a, b: a % b if b else 0}
    return eval(text, functions | names)


def is_inside(index, shape):
    return all(0 <= at < length for at, length in zip(index, shape, strict=True))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_register_tiles(seed):
    pick = random.Random(seed).choice
    dtype, combiner, target = pick([*TYPES]), pick([*COMBINERS]), pick(TARGETS)
    reduces, extents = pick((True, False)), [pick(EXTENTS) for _ in "ijk"]
    axes, lanes = "ijk" if reduces else "ij", pick((2, 4, 8, 16))
    reads = [f"{pick(ENTRIES)}, {pick(ENTRIES)}" for _ in "ab"]
    reads = reads if reduces else [pick(("j, i", "j - 1, i + 1")), reads[1].replace("k", "i")]
    unroll = ", ".join(f"{name}: {pick((1, 2, 3 if reduces else lanes))}" for name in axes)
    body = f"""
        tir.block spatial(i: {extents[0]}, j: {extents[1]}) {f"reduce(k: {extents[2]})" * reduces}
            vectorize({pick(axes)}: {lanes}) unroll({unroll}) {{
          %a = tir.load %x[{reads[0]}]
          %b = tir.load %x[{reads[1]}]
          %v = arith.sub{dtype[0]} %a, %b : {dtype}
          tir.store {combiner} %v, %y[{target}] accumulate
        }}"""
    with compiled(dtype, body) as program:
        for m, n in ((0, 3), (3, 0), (1, 1), (9, 21), (18, 7)):
            x = np.random.default_rng(seed).integers(-3, 4, (m, n)).astype(TYPES[dtype])
            wanted, counts = np.zeros_like(x), [max(evaluated(e, m=m, n=n), 0) for e in extents]
            for i, j, k in np.ndindex(*counts[:2], counts[2] if reduces else 1):
                at, *places = evaluated(
                    f"({target}), ({'), ('.join(reads)})", m=m, n=n, i=i, j=j, k=k
                )
                a, b = (x[place] if is_inside(place, x.shape) else 0 for place in places)
                if is_inside(at, x.shape):
                    wanted[at] = COMBINERS[combiner](wanted[at], a - b)
            np.testing.assert_array_equal(program(x), wanted, body)


def test_a_bound_variable_whose_limit_is_negative():
    body = """
        %wanted = tir.alloc : !tir.buffer<[], i64>
        tir.block {
          %first = tir.load %x[0, 0]
          tir.store %first, %wanted[]
        }
        tir.bind at: n - 1 = %wanted
        tir.block spatial(i: m) {
          %v = tir.load %x[i, at]
          tir.store %v, %y[i, at]
        }"""
    with compiled("i64", body) as program:
        assert program(np.zeros((3, 0), np.int64)).shape == (3, 0)
        np.testing.assert_array_equal(program(np.array([[7, 8], [1, 2]])), [[0, 8], [0, 2]])
