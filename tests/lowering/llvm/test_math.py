"""The vector math functions, against NumPy and SciPy in f64."""

import ctypes
import re
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
import scipy.special
import torch

from meshloom.lowering.llvm.builder import Builder, constant
from meshloom.lowering.llvm.math import FUNCTIONS

UNARY = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": scipy.special.erf,
    "sin": np.sin,
    "cos": np.cos,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
BINARY = {"pow": np.power, "fmod": np.fmod}
WIDTHS = (1, 4, 8, 16)

MANUAL = (Path(__file__).parents[3] / "docs/cpu.md").read_text()
STATED_ULPS = {
    name: float(ulps) for name, ulps in re.findall(r"^\| `(\w+)` \| ([\d.]+) \|", MANUAL, re.M)
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def source_of(function, arity, element, lanes):
    """A module whose function `apply` maps `function` over arrays."""
    b = Builder(module := {})
    count = b.argument("count", "i64")
    pointers = [b.argument("array", "ptr") for _ in range(arity + 1)]

    def body(index, carried):
        *inputs, output = (
            b.pure(f"getelementptr {element}, {array}, {index}", "ptr", 1, index)
            for array in pointers
        )
        loaded = constant(0, element, lanes).type
        operands = [b.pure(f"load {loaded}, {at}, align 4", element, lanes, at) for at in inputs]
        b.effect(f"store {function(b, *operands)}, {output}, align 4")
        return carried

    b.loop("i", constant(0, "i64"), count, lanes, body)
    head = f"void @apply({', '.join(map(str, [count, *pointers]))})"
    return "\n".join([b.define(head), *module.values()])


def machine_for(triple, processor, features=""):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(processor, features)


@cache
def engine_for(source, generic):
    host = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    machine = machine_for(llvm.get_process_triple(), *(["generic"] if generic else host))
    module = llvm.parse_assembly(source)
    module.verify()
    return llvm.create_mcjit_compiler(module, machine)


def run(function, *arrays, lanes=8, generic=False):
    size, dtype = len(arrays[0]), arrays[0].dtype
    element = "float" if dtype == np.float32 else "double"
    engine = engine_for(source_of(function, len(arrays), element, lanes), generic)
    padded = [np.pad(array, (0, -size % lanes)) for array in arrays]
    padded.append(np.empty_like(padded[0]))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(padded))
    signature(engine.get_function_address("apply"))(size, *(a.ctypes.data for a in padded))
    return padded[-1][:size]


def ulps(actual, exact):
    """The error in units of the f32 spacing at `exact`. A wrong sign or NaN is an infinite one."""
    spacing = np.ldexp(1.0, np.frexp(np.clip(abs(exact), 2.0**-126, 2.0**127))[1] - 24)
    got, wanted = (np.clip(a.astype(np.float64), -(2.0**128), 2.0**128) for a in (actual, exact))
    error = abs(got - wanted) / spacing
    special = np.isinf(exact) | (exact == 0)
    wrong = np.isnan(actual) | (np.signbit(actual) != np.signbit(exact)) | special & (error > 0)
    return np.where(np.isnan(exact), np.where(np.isnan(actual), 0, np.inf), error) + np.where(
        wrong & ~np.isnan(exact), np.inf, 0
    )


def assert_within_stated_error(name, *operands):
    exact = (UNARY | BINARY)[name](*(x.astype(np.float64) for x in operands))
    errors = ulps(run(FUNCTIONS[name], *operands), exact)
    worst = errors.argmax()
    assert errors[worst] <= STATED_ULPS[name], [x[worst] for x in operands]


def assert_same_bits(actual, expected):
    """All NaNs count as one, since processors differ in which they produce."""
    bits = (np.where(np.isnan(a), np.nan, a).view(f"u{a.itemsize}") for a in (actual, expected))
    np.testing.assert_array_equal(*bits)


def every(stride):
    return np.arange(0, 2**32, stride, dtype=np.uint32).view(np.float32)


def around(*numbers, reach):
    """The numbers and their nearest neighbours, with both signs."""
    bits = np.array(numbers, np.float32).view(np.int32)[:, None] + np.arange(-reach, reach + 1)
    values = bits.astype(np.int32).view(np.float32).ravel()
    return np.concatenate([values, -values])


EDGES = around(
    *(0, 2.0**-126, 0.5**0.5, 1, 2**0.5, 3.93, 9.5, 2.0**16, 2.0**24, np.inf),
    *(np.log(2) * n for n in (0.5, 126, 127.5, 128, 149, 150, 254)),
    *(89, 104, np.pi / 4, np.pi / 2, np.pi),
    reach=40,
)
RIGHT_ANGLES = around(*np.pi / 2 * np.arange(1, 50_000), reach=1)
EDGE_PAIRS = [
    axis.ravel()
    for axis in np.meshgrid(
        *[around(0, 2.0**-126, 0.5, 1, 2, 2.5, 3, 128, 149, 2.0**23, 2.0**24, np.inf, reach=1)] * 2
    )
]


@pytest.mark.parametrize("name", UNARY)
def test_unary_error_is_as_stated(name):
    common = np.linspace(-12, 12, 500_001, dtype=np.float32)
    assert_within_stated_error(name, np.concatenate([every(4099), common, EDGES, RIGHT_ANGLES]))


@pytest.mark.parametrize("name", BINARY)
def test_binary_error_is_as_stated(name):
    x = every(40_009)
    assert_within_stated_error(name, *EDGE_PAIRS)
    assert_within_stated_error(name, x, np.random.default_rng(0).permutation(x))


def test_powers_that_neither_overflow_nor_vanish():
    x = np.concatenate([abs(every(8191)), np.linspace(0.5, 2, 500_000, dtype=np.float32)])
    y = (np.random.default_rng(0).uniform(-152, 130, len(x)) / np.log2(x)).astype(np.float32)
    assert_within_stated_error("pow", x, y)
    assert_within_stated_error("pow", -x, np.rint(y))


def test_powers_that_f32_holds_are_exact():
    x, y = (axis.ravel() for axis in np.mgrid[-40:41, 0:25].astype(np.float32))
    exact = x.astype(np.float64) ** y
    fits = abs(exact) <= 2**24
    np.testing.assert_array_equal(run(FUNCTIONS["pow"], x, y)[fits], exact[fits])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, -2, 0.5, -0.5])
def test_constant_exponents_give_pytorchs_results(exponent, dtype):
    def power(b, x):
        return FUNCTIONS["pow"](b, x, constant(exponent, x.element))

    x = EDGES.astype(dtype)
    actual, expected = run(power, x), torch.from_numpy(x).pow(exponent).numpy()
    # PyTorch's vector square root may be off by one ULP.
    np.testing.assert_allclose(actual, expected, rtol=2 * np.finfo(dtype).eps * (exponent % 1 != 0))
    assert "fma" not in source_of(power, 1, "float", 8)


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        *[("exp", 0, 1), ("exp", -np.inf, 0), ("exp", -1e9, 0), ("exp", 89, np.inf)],
        *[("cos", 0, 1), ("tanh", 10, 1), ("tanh", -np.inf, -1), ("erf", 4, 1), ("erf", -9, -1)],
    ],
)
def test_exact_values(name, x, expected):
    assert run(FUNCTIONS[name], np.float32([x])) == expected


@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_never_exceed_one(name):
    x = np.concatenate([np.linspace(-20, 20, 1_000_001, dtype=np.float32), RIGHT_ANGLES])
    assert abs(run(FUNCTIONS[name], x)).max() == 1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_lane_has_the_same_bits_at_any_width_and_without_vector_extensions(name):
    # Shuffled, so that a vector mixes angles that go to the C library with ones that do not.
    random = np.random.default_rng(0)
    x = np.concatenate([every(200_003), EDGES, random.normal(0, 3, 20_000).astype(np.float32)])
    operands = [random.permutation(x) for _ in range(1 + (name in BINARY))]
    scalar, *vectors = (run(FUNCTIONS[name], *operands, lanes=lanes) for lanes in WIDTHS)
    for actual in [*vectors, run(FUNCTIONS[name], *operands, lanes=4, generic=True)]:
        assert_same_bits(actual, scalar)


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("position", [0, 1])
def test_a_scalar_operand_fills_the_lanes(name, dtype, position):
    def mixed(b, *operands):
        return FUNCTIONS[name](
            b, *(b.extract(x, 0) if at == position else x for at, x in enumerate(operands))
        )

    operands = [x.astype(dtype) for x in EDGE_PAIRS]
    operands[position] = operands[position][::4].repeat(4)
    assert_same_bits(run(mixed, *operands, lanes=4), run(FUNCTIONS[name], *operands, lanes=4))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_f64(name):
    operands = [x.astype(np.float64) for x in (EDGE_PAIRS if name in BINARY else [EDGES])]
    actual = run(FUNCTIONS[name], *operands, lanes=4)
    np.testing.assert_allclose(actual, (UNARY | BINARY)[name](*operands), rtol=1e-15)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "pow"])
@pytest.mark.parametrize(
    ("triple", "processor", "lanes"),
    [
        ("x86_64-linux-gnu", "haswell", 8),
        ("x86_64-linux-gnu", "icelake-server", 16),
        ("aarch64-linux-gnu", "generic", 4),
    ],
)
def test_vector_code_has_no_call_and_no_scalar_arithmetic(name, triple, processor, lanes):
    module = llvm.parse_assembly(source_of(FUNCTIONS[name], 1 + (name in BINARY), "float", lanes))
    module.triple = triple
    assembly = machine_for(triple, processor).emit_assembly(module)
    assert re.search(r"vfmadd\d+p[sd]|fmla\tv", assembly)
    assert not re.search(r"\t(callq|bl|v(add|mul|div|fmadd\d+)s[sd]|fmadd)\t", assembly)
