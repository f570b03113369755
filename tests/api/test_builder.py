"""Operators that users define, and graphs that they write, against NumPy and PyTorch."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from targets import on_every_target

import meshloom as ml
from meshloom import builder as mb
from meshloom.dialects.text.module import parse

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def module_of(function, *specs):
    g = mb.Graph()
    results = function(*(g.input(f"x{n}", *spec) for n, spec in enumerate(specs)))
    return g.finish(*(results if isinstance(results, tuple) else [results]))


def run(function, *arrays, **options):
    module = module_of(function, *((array.shape, array.dtype) for array in arrays))
    with ml.compile(module, **{"target": "cpu"} | options) as program:
        return program(*arrays)


@mb.op(precision="never")
def moments(k, x):
    rows, width = x.shape
    total = k.reduce("sum", (rows,), (width,), lambda i, r: x[i + r])
    mean = k.compute((rows,), lambda i: total[i] / width)
    return mean, k.reduce("sum", (rows,), (width,), lambda i, r: (x[i + r] - mean[i]) ** 2 / width)


@mb.op(precision="always")
def product(k, a, b):
    k.expect(a.shape[1] == b.shape[0], "the inner sizes differ")
    shape = a.shape[0], b.shape[1]
    return k.reduce("sum", shape, b.shape[:1], lambda i, r: a[i[0], r[0]] * b[r[0], i[1]])


@mb.op(precision="follow")
def striped(k, x, ids, *, period):
    def element(i):
        row, column = i
        picked = x[ids[row], x.shape[1] - 1 - column]
        is_marked = (column % period == 0) | (x.shape[0] - 1 == row) | (row > column + 2)
        return mb.where(is_marked, row // 2 * 0.5, mb.gelu_tanh(picked) + x[row - 1, column])

    return k.scan(x.shape, -1, element)


WINDOWS = mb.op("""
tir.func @windows(%x: !tir.buffer<[n], f32>, %gain: f32) -> (%y: !tir.buffer<[n - w + 1], f32>) {
  tir.block spatial(i: n - w + 1) reduce(r: w) {
    %v = tir.load %x[i + r]
    %scaled = arith.mulf %v, %gain : f32
    tir.store sum %scaled, %y[i]
  }
}""")


@on_every_target
@pytest.mark.parametrize(("placement", "collectives"), [("S[0]", 1), ("S[1]", 2)])
@pytest.mark.slow_on_mock
def test_reductions_are_sharded_at_symbolic_sizes(target, placement, collectives):
    module = module_of(moments, (("m", "n"),))
    with ml.compile(module, mesh=ml.Mesh(tp=3), shard={"x0": placement}, target=target) as program:
        assert len(program.report.collectives) == collectives
        for x in (normal(4, 10), normal(1, 2)):
            np.testing.assert_allclose(program(x), [x.mean(1), x.var(1)], atol=1e-5)


@on_every_target
def test_indices_as_values_conditions_and_lookups(target):
    x, ids = normal(7, 5), np.array([6, 0, 3, 3, 1, 2, 5])
    row, column = np.indices(x.shape)
    picked = torch.nn.functional.gelu(torch.tensor(x[ids, ::-1].copy()), approximate="tanh")
    above = np.concatenate([np.zeros((1, 5)), x[:-1]])
    is_marked = (column % 3 == 0) | (row == 6) | (row > column + 2)
    wanted = np.where(is_marked, row // 2 * 0.5, picked.numpy() + above).cumsum(1)
    options = {"mesh": ml.Mesh(tp=2), "shard": {"output": "S[0]"}, "target": target}
    found = run(lambda x, ids: striped(x, ids, period=3), x, ids, **options)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_product_gets_the_tensor_cores_and_its_neighbours():
    module = module_of(lambda a, b: mb.relu(product(a, b) + 1), ((64, 64),), ((64, 64),))
    a, b = normal(64, 64), normal(64, 64)
    with ml.compile(module, precision="bf16", target="interpret") as program:
        assert any("dot(" in kernel.source for kernel in program.report.kernels)
        assert program.report.launches == 1
        np.testing.assert_allclose(program(a, b), np.maximum(a @ b + 1, 0), atol=0.25)


@pytest.mark.parametrize(("overrides", "size"), [({}, 2), ({"product": "never"}, 4)])
def test_the_class_holds_for_each_use_unless_it_is_overridden(overrides, size):
    g, weights = mb.Graph(), {"a": normal(8, 16), "b": normal(16, 4)}
    x = g.input("x", (2, 8))
    for name, weight in weights.items():
        x = product(x, g.weight(name, weight.shape))
    precision = ml.Precision("f16", overrides=overrides, missing="error")
    with ml.compile(g.finish(x), weights=weights, precision=precision, target="cpu") as program:
        assert program.report.weight_bytes == [192 * size]


def test_an_op_without_a_class_is_reported():
    with pytest.warns(UserWarning, match="no class is set for @windows"):
        run(lambda x: WINDOWS(x, 2, w=3), normal(8), precision="bf16")


def test_narrow_floats_are_computed_wide_and_rounded_once():
    x = np.full((1, 70_000), 1000, np.float16)
    mean, variance = run(moments, x)
    assert (mean.dtype, mean.round(-1), variance.round()) == (np.float16, 1000, 0)
    scaled = run(lambda x: x * 1e-9 * 1e9, np.array([60_000], np.float16))
    assert scaled.dtype == np.float16 and scaled == pytest.approx(60_000, rel=1e-3)


def test_an_op_can_return_an_operand_or_one_array_twice():
    @mb.op
    def thrice(k, x):
        return x, *[k.compute(x.shape, lambda i: x[i].cast("bf16"))] * 2

    same, *rounded = run(thrice, x := normal(5))
    np.testing.assert_array_equal(same, x)
    np.testing.assert_array_equal(rounded, [x.astype(ml_dtypes.bfloat16)] * 2)


def test_text_binds_its_symbols_apart_from_the_callers():
    module = module_of(lambda x, y: WINDOWS(x, 2, w=y.shape[0]), (("w",),), (("n",),))
    with ml.compile(module, target="cpu") as program:
        x = normal(9)
        np.testing.assert_allclose(program(x, normal(3)), np.convolve(x, [2] * 3, "valid"), 1e-5)


def test_a_changed_definition_is_not_served_from_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHLOOM_CACHE_DIR", str(tmp_path))
    for gain in (2, 3):

        @mb.op
        def scaled(k, x, gain=gain):
            return k.compute(x.shape, lambda i: x[i] * gain)

        assert run(scaled, np.ones(1, np.float32)) == gain


def test_a_defined_op_in_text_reads_as_a_call():
    text = """!t = !relax.tensor<[2], f32>
    func.func @moments(%x: !relax.tensor<[2, 4], f32>) -> !t {
      %mean, %variance = relax.moments %x : !t, !t
      func.return %variance : !t
    }"""
    with ml.compile(parse(text), target="cpu") as program:
        np.testing.assert_allclose(program(x := normal(2, 4)), x.var(1), 1e-5)
    with pytest.raises(ml.Error, match=r"relax.moments gives <\[2\], f32>, <\[2\], f32>"):
        parse(text.replace("[2], f32", "[3], f32"))


def test_arithmetic_on_tensors():
    def function(x, n):
        ramp = x.graph.arange(x.shape[1], "f32") + x.graph.constant([[1], [2]])
        return (1 - x) / 2**ramp, -n % 3, 7 // n, (n >= 2) & ~(n == 3) ^ (n != 1)

    x, n = normal(2, 3), np.array([1, 2, 3, -4])
    wanted = (1 - x) / 2 ** np.array([[1, 2, 3], [2, 3, 4]]), -n % 3, 7 // n
    for found, each in zip(
        run(function, x, n), (*wanted, (n >= 2) & ~(n == 3) ^ (n != 1)), strict=True
    ):
        np.testing.assert_allclose(found, each, 1e-6)


def test_state():
    g = mb.Graph()
    at, row = g.input("at", (1,), "i64"), g.input("row", (1, 2))
    module = g.finish(mb.sum(mb.update(g.state("rows", (3, 2)), at, row, axis=0), axes=[0]))
    with ml.compile(module, target="cpu") as program:
        sums = [program(np.array([at]), np.ones((1, 2), np.float32))[0] for at in (0, 2, 0)]
    assert sums == [1, 2, 2]


def test_graphs_need_no_torch():
    code = """
import sys, meshloom as ml
g = ml.builder.Graph()
module = g.finish(ml.builder.exp(ml.random.normal(g.input("key", (), "i64"), (2,))))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (lambda k, x, i: x[i] if x[i] > 0 else 0, "cannot decide an if"),
        (lambda k, x, i: x[i] if i[0] == 0 else 0, "cannot decide an if"),
        (lambda k, x, i: max(x[i], 0), "cannot decide an if"),
        (lambda k, x, i: x[-1], "does not count from the end"),
        (lambda k, x, i: x[i[0], 0], "x has 1 dimensions, and is given 2"),
        (lambda k, x, i: x[x[i]], "an index is a size, or a value of type i32 or i64, not f32"),
        (lambda k, x, i: x[i].cast("i32") * 0.5, "0.5 is no i32 value"),
        (lambda k, x, i: x[i] + x[i].cast("f16"), "f16"),
        (lambda k, x, i: x[i[0] // 0], "divided by zero"),
        (lambda k, x, i: mb.broadcast(x[i], shape=(2,)), "works on tensors"),
        (lambda k, x, i: k.compute((2,), lambda j: x[i])[0], "inside an element"),
        (lambda k, x, i: None, "cannot be a NoneType"),
        (lambda k, x, i: {}["a"], "KeyError"),
    ],
)
def test_a_faulty_definition_is_named_with_its_line(element, message):
    @mb.op
    def faulty(k, x):
        return k.compute(x.shape, lambda i: element(k, x, i))

    with pytest.raises(ml.Error, match=rf"(?s)faulty: .*{message}.*at .*test_builder.py:\d+"):
        module_of(faulty, ((4,),))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda g, x: product(x, x), "product: the inner sizes differ"),
        (lambda g, x: product(x), "missing 1 required"),
        (lambda g, x: product(np.ones(2), 1), "tensors of a Graph"),
        (lambda g, x: WINDOWS(x, 1, w=2), r"x must be <\[2\], f32>, not <\[2, 3\], f32>"),
        (lambda g, x: WINDOWS(g.input("y", (4,)), 1), 'no operand determines "w"'),
        (lambda g, x: WINDOWS(g.input("y", (4,)), 1, w=9), "negative size"),
        (lambda g, x: WINDOWS(g.input("y", (4,)), 1, w=2, n=5), "x must be"),
        (lambda g, x: WINDOWS(x, 1, width=2), 'no option "width"'),
        (lambda g, x: x + mb.Graph().input("x", (3,)), "another graph"),
        (lambda g, x: x + np.ones(3), "cannot be a ndarray"),
        (lambda g, x: g.input("x", (1,)), "a name of its own"),
        (lambda g, x: g.weight("w", ("n",)), "symbolic size"),
        (lambda g, x: g.input("y", (2,), "f24"), 'no type "f24"'),
        (lambda g, x: g.finish(x) and x + 1, "finished"),
        (lambda g, x: mb.softmax(x, axes=1), 'did you mean "axis"'),
        (lambda g, x: mb.op("func.func @f() { func.return }"), "one tir.func"),
        (lambda g, x: mb.op(lambda k: 0, precision="often"), "no precision class"),
        (lambda g, x: product.bind("nowhere::nothing"), "has no op"),
        (lambda g, x: product.bind(torch.ops.aten.mm), "overloads"),
        (lambda g, x: product.bind(torch.ops.aten.mm.default), "built in"),
    ],
)
def test_misuse(misuse, message):
    g = mb.Graph()
    with pytest.raises(ml.Error, match=message):
        misuse(g, g.input("x", (2, 3)))


@torch.library.custom_op("meshloom_tests::blend", mutates_args=())
def blend(
    parts: list[torch.Tensor], shift: torch.Tensor | None = None, gain: float = 1, mode: str = "sum"
) -> tuple[torch.Tensor, torch.Tensor]:
    total = sum(parts) * gain + (0 if shift is None else shift)
    return total, total > 0


@blend.register_fake
def _(parts, shift=None, gain=1, mode="sum"):
    return torch.empty_like(parts[0]), parts[0] > 0


class Blending(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x):
        return blend([x, x.exp()], **self.options)


def test_arguments_of_a_bound_op():
    @mb.op
    def blended(k, *parts, gain):
        total = k.compute(parts[0].shape, lambda i: sum(part[i] for part in parts) * gain)
        return total, k.compute(total.shape, lambda i: total[i] > 0)

    blended.bind(blend)
    model, dynamic = Blending(gain=0.5), {"x": {0: "n"}}
    with ml.compile(model, (torch.randn(4, 3),), dynamic=dynamic, target="cpu") as program:
        torch.testing.assert_close(program(x := torch.randn(7, 3)), model(x))
    with pytest.raises(ml.Error, match='blended has no option "mode"'):
        ml.trace(Blending(mode="max"), (x,))


def test_a_bound_op_must_give_the_types_that_pytorch_does():
    @mb.op
    def short(k, a, b, *, gain):
        return k.compute(a.shape[:1], lambda i: 1.0), a

    short.bind("meshloom_tests::blend")
    with pytest.raises(ml.Error, match=r"short gives <\[4\], f32>, .* PyTorch gives <\[4, 3\]"):
        ml.trace(Blending(), (torch.randn(4, 3),))
