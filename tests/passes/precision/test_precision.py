"""Mixed precision halves the weights, and keeps wide what would break."""

import numpy as np
import pytest
from graphs import Graph, check
from random_graphs import draw
from targets import on_every_target
from xdsl.context import Context

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.dialects.text.module import parse
from meshloom.passes.precision.to_mixed_precision import ToMixedPrecision

SEEDS = 32

narrow = pytest.mark.parametrize("precision", ["f16", "bf16"])


def scalar(g, value):
    return g.constant(shape=(), dtype=DType.F32, values=(value,))


def block(g):
    ids, table = g.input("ids", 3, dtype=DType.I64, values=[1, 9, 4]), g.weight("table", 12, 16)
    x = g.take(table, ids)
    normed = g.rms_norm(x, axis=-1, epsilon=1e-5)
    hidden = g.silu(g.linear(normed, g.weight("up", 32, 16)))
    return g.linear(g.add(x, g.linear(hidden, g.weight("down", 16, 32))), table)


@on_every_target
@narrow
def test_weights_take_half_the_bytes_and_a_tied_one_is_held_once(target, precision):
    tolerance = {"f16": 2e-3, "bf16": 2e-2}[precision]
    report = check(g := Graph(), block(g), target=target, precision=precision, tolerance=tolerance)
    assert report.weight_bytes == [2 * (12 * 16 + 2 * 32 * 16)]


@pytest.mark.parametrize(("precision", "added"), [("bf16", 0), ("f16", 4)])
def test_casts_add_no_launch_but_those_that_look_for_an_overflow(precision, added):
    """In f16, three casts are checked, and the norm before one no longer joins its matmul."""
    wide = check(g := Graph(), block(g), target="numpy")
    mixed = check(g := Graph(), block(g), precision=precision, tolerance=2e-2, target="numpy")
    assert mixed.launches == wide.launches + added


@narrow
def test_a_second_run_changes_nothing(precision):
    module = (g := Graph()).module(block(g))
    before = str(module)
    ToMixedPrecision(precision).apply(Context(), module)
    once = str(module)
    ToMixedPrecision(precision).apply(Context(), module)
    assert before != once == str(module)


def test_the_exponential_of_a_product_may_exceed_f16():
    g = Graph()
    x, w = g.input("x", 1, 2, values=[[4, 4]]), g.weight("w", 1, 2, values=[[2, 3]])
    check(g, g.exp(g.linear(x, w)), precision="f16")


@narrow
def test_constants_that_do_not_fit_stay_wide(precision):
    g = Graph()
    y = g.linear(g.input("x", 1, 2, values=[[1, 2]]), g.weight("w", 1, 2, values=[[3, 4]]))
    check(g, g.multiply(g.multiply(y, scalar(g, 1e9)), scalar(g, 1e-9)), precision=precision)


@narrow
def test_a_mask_of_the_least_f32_gives_no_nan(precision):
    g = Graph()
    q, k, v = (g.input(name, 1, 4, 8) for name in "qkv")
    mask = g.input("mask", 4, 4, values=np.triu(np.full((4, 4), np.finfo(np.float32).min)))
    check(g, g.attention(q, k, v, mask, scale=0.3), precision=precision, tolerance=2e-2)


@narrow
def test_positions_stay_wide_on_their_way_to_a_cosine(precision):
    g = Graph()
    positions = g.input("positions", 3, 1, dtype=DType.I64, values=[[1001], [2049], [4099]])
    angles = g.matmul(
        g.cast(positions, dtype=DType.F32), g.weight("rates", 1, 2, values=[[1, 0.5]])
    )
    check(g, g.cos(g.concat(angles, angles, axis=1)), precision=precision)


@narrow
def test_integers_stay_wide_in_products_up_to_a_bounded_function(precision):
    g = Graph()
    counts = g.cast(g.input("n", 1, 2, dtype=DType.I64, values=[[70001, 70000]]), dtype=DType.F32)
    mixed = g.linear(counts, g.weight("a", 2, 2, values=np.eye(2)))
    bounded = g.tanh(g.linear(mixed, g.weight("b", 1, 2, values=[[1, -1]])))
    result = g.linear(bounded, g.weight("c", 2, 1))
    assert check(g, result, precision=precision, tolerance=1e-2).weight_bytes == [16 + 8 + 4]


def test_a_placed_activation_moves_narrow():
    g, mesh = Graph(), ml.Mesh(tp=2)
    hidden = g.annotate(g.linear(g.input("x", 3, 8), g.weight("a", 6, 8)), mesh, "R")
    options = {"mesh": mesh, "shard": {"a": "S[0]", "b": "R"}, "tolerance": 2e-2}
    report = check(g, g.linear(hidden, g.weight("b", 4, 6)), precision="bf16", **options)
    assert [(each.kind, each.bytes) for each in report.collectives] == [("all_gather", 3 * 3 * 2)]


def test_f32_widens_a_narrow_model():
    g = Graph()
    x, w = g.input("x", 4, 64, dtype=DType.BF16), g.weight("w", 64, 64, dtype=DType.BF16)
    result = g.cast(g.tanh(g.linear(x, w)), dtype=DType.F32)
    assert check(g, result, precision="f32").weight_bytes == [4 * 64 * 64]


def product(g, *values):
    """A row of these values, as the result of a product."""
    x = g.input("x", 1, len(values), values=[values])
    return g.linear(x, g.weight("w", len(values), len(values), values=np.eye(len(values))))


def looked_up(g, *values):
    """A row of these values, in the narrow type."""
    table = g.weight("table", 1, len(values), values=[values])
    return g.take(table, g.input("ids", 1, dtype=DType.I64, values=[0]))


@narrow
def test_a_sum_of_70000_ones(precision):
    g = Graph()
    ones = g.linear(
        g.input("x", 70_000, 1, values=np.ones((70_000, 1))), g.weight("w", 1, 1, values=[[1]])
    )
    options = {"mesh": ml.Mesh(tp=2), "shard": {"x": "S[0]"}, "tolerance": 0}
    check(g, g.sum(ones, axes=(0,)), precision=precision, **options)


@narrow
@pytest.mark.parametrize("source", [product, looked_up])
def test_a_norm_is_safe_whole_and_spelled_out(precision, source):
    x = source(g := Graph(), 800, -800)
    power = g.mean(g.multiply(x, x), axes=(1,), keepdims=True)
    by_product = g.sqrt(g.linear(x, x))
    results = g.multiply(x, g.rsqrt(power)), g.layer_norm(x, axis=1, epsilon=1e-5), by_product
    check(g, *results, precision=precision)


def test_a_spelled_out_softmax_subtracts_wide():
    x = looked_up(g := Graph(), 3.015625, 0.0126953125, 2)
    powers = g.exp(g.subtract(x, g.max(x, axes=(1,), keepdims=True)))
    result = g.divide(powers, g.sum(powers, axes=(1,), keepdims=True))
    check(g, result, precision="bf16", tolerance=1e-6)


@narrow
def test_a_row_that_is_masked_whole_gives_no_nan(precision):
    scores = looked_up(g := Graph(), 1, 2)
    least = g.broadcast(scalar(g, float(np.finfo(np.float32).min)), shape=(1, 2))
    masked = g.where(g.input("keep", 1, 2, dtype=DType.BOOL, values=[[0, 0]]), scores, least)
    check(
        g,
        g.softmax(masked, axis=1),
        precision=ml.Precision(precision, overrides={"where": "always"}),
    )


@pytest.mark.parametrize("factor", [1e9, 1e-9])
def test_a_product_of_what_a_constant_took_out_of_range_stays_wide(factor):
    scaled = (g := Graph()).multiply(product(g, 3, 4), scalar(g, factor))
    y = g.multiply(g.linear(scaled, g.weight("wide", 2, 2)), scalar(g, 1 / factor))
    report = check(g, g.linear(y, g.weight("narrow", 2, 2)), precision="f16", tolerance=2e-3)
    assert report.weight_bytes == [4 * (2 + 4 + 2)]


@pytest.mark.parametrize("value", [1e6, 1e-9])
def test_a_weight_that_does_not_fit_stays_wide(value):
    g = Graph()
    y = g.linear(g.input("x", 2, 2), g.weight("wide", 2, 2, values=np.eye(2) * value))
    y = g.linear(g.rms_norm(y, axis=1, epsilon=0.0), g.weight("narrow", 2, 2))
    assert check(g, y, precision="f16", tolerance=2e-3).weight_bytes == [4 * (4 + 2)]


def test_the_loader_checks_a_checkpoint(tmp_path):
    from safetensors.numpy import save_file

    module = (g := Graph()).module(product(g, 1, 2))
    save_file({"w": np.eye(2, dtype=np.float32) * 1e6}, path := tmp_path / "w.safetensors")
    with pytest.raises(ml.Error, match=r'"w" holds 1e\+06, which is infinite in f16.*"never"'):
        ml.compile(module, weights=path, precision="f16", target="cpu")
    precision = ml.Precision("f16", overrides={"w": "never"})
    with ml.compile(module, weights=path, precision=precision, target="cpu") as program:
        np.testing.assert_equal(program(g.inputs["x"]), [[1e6, 2e6]])


def test_a_weight_is_converted_before_it_is_rearranged():
    g = Graph()
    y = g.linear(g.input("x", 2, 8), g.reshape(g.weight("w", 32), shape=(4, 8)))
    assert check(g, y, precision="bf16", tolerance=2e-2).weight_bytes == [2 * 32]


SPLIT = {"mesh": ml.Mesh(tp=2), "shard": {"w": "S[1]"}}


def test_partial_sums_may_exceed_f16():
    g = Graph()
    x, w = g.input("x", 1, 2, values=[[1000, -990]]), g.weight("w", 1, 2, values=[[100, 100]])
    check(g, g.linear(x, w), precision="f16", tolerance=0, **SPLIT)


@pytest.mark.parametrize(
    ("dtype", "chosen", "itemsize"),
    [
        ("f16", None, 4),
        ("bf16", None, 4),
        ("bf16", "bf16", 2),
        ("bf16", "f32", 4),
        ("f16", "f16", 2),
        ("f16", "bf16", 2),
    ],
)
def test_the_type_of_partial_sums(dtype, chosen, itemsize):
    g = Graph()
    y = g.add(g.linear(g.input("x", 3, 8), g.weight("w", 5, 8)), g.weight("b", 5))
    precision = ml.Precision(dtype, partial_sums=chosen)
    (collective,) = check(g, y, precision=precision, tolerance=2e-2, **SPLIT).collectives
    assert collective.bytes == 3 * 5 * itemsize


@on_every_target
def test_a_product_is_rounded_after_its_bias_is_added(target):
    g = Graph()
    y = g.linear(g.input("x", 1, 2, values=[[256, 1]]), g.weight("w", 2, 2, values=np.ones((2, 2))))
    y = g.add(y, g.weight("b", 2, values=[-256, -255]))
    check(g, y, precision="bf16", target=target, tolerance=0)


def round_trips(module):
    """The casts that undo another, and those that repeat one."""
    casts = [
        op
        for op in module.walk()
        if op.name == "relax.cast" and op.inputs[0].type != op.result.type
    ]
    undoing = [
        op
        for op in casts
        if op.inputs[0].owner in casts and op.inputs[0].owner.inputs[0].type == op.result.type
    ]
    return len(undoing) + len(casts) - len({(op.inputs[0], op.result.type) for op in casts})


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_graphs_convert_once_and_stay_near(seed):
    g, results, sharding = draw(seed, annotates=seed % 3 == 0)
    dtype, weights = ("f16", "bf16")[seed % 2], (None, "int8")[seed % 4 // 2]
    module = g.module(*results)
    once = module.clone()
    ToMixedPrecision(dtype, weights=weights).apply(Context(), once)
    ToMixedPrecision(dtype, weights=weights).apply(Context(), twice := parse(str(once)))
    assert str(twice) == str(parse(str(once)))
    assert round_trips(once) <= round_trips(module)
    inputs, precision = tuple(g.inputs.values()), ml.Precision(dtype, weights=weights)
    options = {"weights": g.weights, "precision": precision, "target": "cpu", **sharding}
    with ml.compile(module, inputs, **options) as program:
        outputs = program(*inputs)
    for result, output in zip(results, outputs if results[1:] else [outputs], strict=True):
        assert output.dtype.name == result.dtype.library_name
        if result.dtype.is_float:
            error = np.linalg.norm(output.astype(float) - result.array)
            assert error <= 0.05 * max(np.linalg.norm(result.array), 1)
