"""The cuts that inference finds from a plain `S[d]`, and what happens where none exists."""

import numpy as np
import pytest
from graphs import Graph, N, attention, check, kinds
from targets import on_every_target

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.dialects.text.module import parse

TP2, TP4, GRID = ml.Mesh(tp=2), ml.Mesh(tp=4), ml.Mesh(dp=2, tp=2)


def columns(g, x, start, count):
    return g.slice(x, shape=(*x.shape[:-1], count), axis=-1, start=start)


def attend(g, q, k, v):
    """From `[tokens, heads, width]`, to the output projection."""
    mixed = g.attention(*(g.transpose(x, order=(1, 0, 2)) for x in (q, k, v)), scale=0.5)
    flat = g.reshape(g.transpose(mixed, order=(1, 0, 2)), shape=(N, q.shape[1] * q.shape[2]))
    return g.linear(flat, g.weight("o", 12, flat.shape[1]))


def fused_attention(g, heads, groups):
    fused = g.linear(g.input("x", N, 12), g.weight("qkv", (heads + 2 * groups) * 4, 12))
    counts, starts = (heads, groups, groups), (0, heads, heads + groups)
    parts = (columns(g, fused, 4 * at, 4 * n) for at, n in zip(starts, counts, strict=True))
    return attend(g, *(g.reshape(x, shape=(N, x.shape[1] // 4, 4)) for x in parts))


@on_every_target
@pytest.mark.parametrize(
    ("heads", "groups", "mesh", "named", "cut"),
    [
        (9, 3, TP2, "S[0]", "S[0: 9 x 4 | ~3 x 4 | ~3 x 4]"),
        (8, 4, TP4, "S[0]", "S[0: 32 | 16 | 16]"),
        (4, 4, ml.Mesh(tp=3), "S[0]", "S[0: 3 times 4 x 4]"),
        (4, 1, TP2, "S[0]", "S[0: 16 | ~1 x 8]"),
        (4, 1, TP2, "S[0: 16 | ~1 x 8]", "S[0: 16 | ~1 x 8]"),
        (9, 3, GRID, "S[0], S[0]", ", ".join(["S[0: 9 x 4 | ~3 x 4 | ~3 x 4]"] * 2)),
    ],
)
@pytest.mark.slow_on_mock
def test_a_fused_weight_is_cut_by_segments(target, heads, groups, mesh, named, cut):
    result = fused_attention(g := Graph(), heads, groups)
    report = check(g, result, target=target, mesh=mesh, shard={"qkv": named})
    assert (report.placements["qkv"], kinds(report)) == (cut, ["all_reduce"] * len(mesh.axes))


def test_a_fused_weight_is_placed_from_the_one_after_it():
    report = check(g := Graph(), fused_attention(g, 9, 3), mesh=TP2, shard={"o": "S[1]"})
    assert report.placements["qkv"] == "S[0: 9 x 4 | ~3 x 4 | ~3 x 4]"


def test_a_lone_key_head_is_held_by_all():
    g = Graph()
    x = g.input("x", N, 12)
    q, k, v = (
        g.reshape(g.linear(x, g.weight(name, count * 4, 12)), shape=(N, count, 4))
        for name, count in (("q", 4), ("k", 1), ("v", 1))
    )
    report = check(g, attend(g, q, k, v), mesh=TP2, shard=dict.fromkeys("qkv", "S[0]"))
    assert ([report.placements[n] for n in "qkv"], kinds(report)) == (
        ["S[0]", "R", "R"],
        ["all_reduce"],
    )


def test_a_lone_head_is_claimed_wherever_it_gets_its_dimension():
    g = Graph()
    fused = g.reshape(g.linear(g.input("x", N, 12), g.weight("qkv", 24, 12)), shape=(N, 1, 24))
    q, k, v = (columns(g, fused, at, count) for at, count in ((0, 16), (16, 4), (20, 4)))
    result = attend(g, g.reshape(q, shape=(N, 4, 4)), k, v)
    report = check(g, result, mesh=TP2, shard={"qkv": "S[0]"})
    assert (report.placements["qkv"], kinds(report)) == ("S[0: 16 | ~1 x 8]", ["all_reduce"])


def test_a_constant_that_is_made_in_parts_adds_no_boundary():
    g = Graph()
    slopes = g.concat(*(g.arange(shape=(n,), dtype=DType.F32) for n in (4, 3)), axis=0)
    report = check(g, g.add(g.input("x", 7), slopes), mesh=TP2, shard={"x": "S[0]"})
    assert report.placements["x"] == "S[0]"


def test_only_attention_claims_a_factor_of_one():
    g = Graph()
    hidden = g.reshape(g.linear(g.input("x", 2, 8), g.weight("a", 8, 8)), shape=(2, 1, 8))
    result = g.linear(hidden, g.weight("b", 8, 8))
    report = check(g, result, mesh=TP2, shard=dict.fromkeys("ab", "S[0]"))
    assert report.placements["a"] == "S[0]"


@pytest.mark.parametrize(("axis", "cut"), [(1, "S[0: 3 times 5 x 4]"), (2, "S[0: 5 x 12]")])
def test_a_reshape_passes_over_a_factor_that_is_unbound(axis, cut):
    g = Graph()
    fused = g.linear(g.input("x", N, 12), g.weight("qkv", 60, 12))
    split = g.reshape(fused, shape=(N, 3, 5, 4) if axis == 1 else (N, 5, 3, 4))
    shape = (*split.shape[:axis], 1, *split.shape[axis + 1 :])
    parts = (g.slice(split, shape=shape, axis=axis, start=n) for n in range(3))
    result = attend(g, *(g.reshape(part, shape=(N, 5, 4)) for part in parts))
    report = check(g, result, mesh=TP2, shard={"qkv": "S[0]"})
    assert (report.placements["qkv"], kinds(report)) == (cut, ["all_reduce"])


def test_concatenated_weights_are_joined_as_they_load():
    g = Graph()
    weight = g.concat(g.weight("gate", 10, 8), g.weight("up", 10, 8), axis=0)
    both = g.linear(g.input("x", 4, 8), weight)
    hidden = g.multiply(columns(g, both, 0, 10), columns(g, both, 10, 10))
    report = check(g, g.linear(hidden, g.weight("down", 8, 10)), mesh=TP4, shard={"gate": "S[0]"})
    assert (report.placements["up"], kinds(report)) == ("S[0]", ["all_reduce"])
    assert not any("concat" in kernel.name for kernel in report.kernels)


@on_every_target
@pytest.mark.parametrize("n", [1, 3])
def test_an_inner_dimension_stays_divided_through_a_merge_with_a_symbol(target, n):
    g = Graph(n=n)
    flat = g.reshape(g.input("x", N, 7, 3), shape=(7 * N, 3))
    counted = g.add(flat, g.reshape(g.arange(shape=(7 * N,), dtype=DType.F32), shape=(7 * N, 1)))
    shard = {"x": "S[1]", "output.0": "S[1]", "output.1": "S[0]"}
    results = g.reshape(counted, shape=(N, 7, 3)), counted
    report = check(g, *results, target=target, mesh=TP4, shard=shard)
    assert (report.placements["output.1"], kinds(report)) == ("S[0: n times 7]", [])


def test_a_reshape_may_merge_and_split_at_once():
    g = Graph()
    result = g.reshape(g.input("x", 2, 6 * 4), shape=(2 * 6, 4))
    report = check(g, result, mesh=TP4, shard={"x": "S[1]", "output": "S[0]"})
    assert (report.placements, kinds(report)) == (
        {"x": "S[1: 6 x 4]", "output": "S[0: 2 times 6]"},
        [],
    )


def test_a_lookup_finds_its_row_in_any_segment():
    g = Graph()
    ids = g.input("ids", 14, dtype=DType.I64, values=range(14))
    result = g.take(g.weight("table", 14, 3), ids)
    report = check(g, result, mesh=TP4, shard={"table": "S[0: 2 times ~2 x 2 | 3]"}, tolerance=0)
    assert kinds(report) == ["all_reduce"]


def test_the_last_of_a_symbolic_number_of_rows_is_fetched_alone():
    g = Graph(n=9)
    last = g.slice(g.input("x", N, 3), shape=(1, 3), axis=0, start=N - 1)
    report = check(g, last, mesh=TP4, shard={"x": "S[0]"}, tolerance=0)
    assert [(c.kind, c.bytes) for c in report.collectives] == [("all_reduce", 12)]


@pytest.mark.parametrize("length", [9, 200])
def test_a_shift_has_no_cut_and_the_named_tensor_stays_divided(length):
    g = Graph()
    x = g.input("x", length)
    result = g.subtract(columns(g, x, 1, length - 1), columns(g, x, 0, length - 1))
    report = check(g, result, mesh=TP4, shard={"x": "S[0]", "output": "S[0]"})
    assert (report.placements["x"], set(kinds(report))) == ("S[0]", {"halo_exchange"})


def test_a_cut_may_have_64_segments():
    lengths = [3 + n % 7 for n in range(65)]
    most, more = (f"S[0: {' | '.join(map(str, each))}]" for each in (lengths[:64], lengths))
    g = Graph()
    result = g.relu(g.input("x", sum(lengths[:64])))
    assert kinds(check(g, result, mesh=TP4, shard={"x": most}, tolerance=0)) == ["all_gather"]
    with pytest.raises(ml.Error, match="can list 64 segments, not 65"):
        ml.trace(parse(CACHE), mesh=TP4, shard={"x": more})


def test_a_cut_that_is_written_out_is_kept():
    g = Graph()
    both = g.linear(g.input("x", 4, 8), g.weight("w", 24, 8))
    result = g.multiply(columns(g, both, 0, 12), columns(g, both, 12, 12))
    report = check(g, result, mesh=TP4, shard={"w": "S[0: 24]"})
    assert report.placements["w"] == "S[0]"
    assert kinds(report) == [*["halo_exchange"] * 2, "all_gather"]


def test_dimensions_on_different_mesh_axes_cannot_both_be_merged():
    g = Graph()
    result = g.reshape(g.input("x", 3, 5), shape=(15,))
    report = check(g, result, mesh=GRID, shard={"x": "S[0], S[1]", "output": "S[0], R"})
    assert [(c.kind, c.axis) for c in report.collectives] == [("all_gather", "tp")]


CACHE = """
!cache = !relax.tensor<[2, 7, 4], f32>
!new = !relax.tensor<[2, n, 4], f32>
!at = !relax.tensor<[n], i64>
func.func @main(%cache: !cache {relax.state = "cache"}, %at: !at, %x: !new) -> !new {
  %keys = relax.update %cache, %at, %x {axis = 1} : !cache
  %y = relax.attention %x, %keys, %keys {scale = 0.5} : !new
  func.return %y : !new
}
"""


@on_every_target
@pytest.mark.parametrize("placement", ["S[1]", "S[1: ~2 x 2 | 3]", "S[2]"])
@pytest.mark.slow_on_mock
def test_a_cache_is_updated_in_its_pieces_along_any_dimension(target, placement):
    cache, random = np.zeros((2, 7, 4)), np.random.default_rng(0)
    options = {"mesh": ml.Mesh(tp=3), "shard": {"cache": placement}, "target": target}
    with ml.compile(parse(CACHE), **options) as program:
        for at in ([0, 1, 2], [6], [3, 5]):
            cache[:, at] = x = random.standard_normal((2, len(at), 4)).astype(np.float32)
            wanted = attention(x, cache, cache, scale=0.5)
            np.testing.assert_allclose(program(np.array(at), x), wanted, atol=1e-5)
    assert max(program.report.state_bytes) < cache.size * 4


def test_state_keeps_a_cut_that_its_readers_cannot_use():
    g = Graph()
    at = g.input("at", 2, dtype=DType.I64, values=[3, 0])
    keys = g.update(g.state("keys", 3, 5, 4), at, g.input("new", 3, 2, 4), axis=1)
    result = g.attention(g.input("q", 9, 2, 4), keys, keys, scale=0.5)
    report = check(g, result, mesh=TP2, shard={"q": "S[0]", "keys": "S[0: 3]"})
    assert report.placements["keys"] == "S[0]"


def test_state_that_no_way_can_update_is_refused():
    with pytest.raises(ml.Error, match="update: state cannot be updated in place"):
        ml.compile(parse(CACHE), mesh=TP2, shard={"cache": "P(max)"})
