"""Random numbers: published answers, and the same values on every mesh and target."""

import numpy as np
import pytest
import torch
from graphs import philox, threefry
from offline import compile_all
from scipy import stats
from targets import on_every_target

import meshloom as ml
from meshloom import builder as mb
from meshloom.driver.building import build_executable

by_generator = pytest.mark.parametrize("generator", ["threefry", "philox"])

# Random123's known answers for threefry2x32-20: two words each of counter, key and result.
KNOWN = """
00000000 00000000 00000000 00000000 6b200159 99ba4efe
ffffffff ffffffff ffffffff ffffffff 1cb996fc bb002be7
243f6a88 85a308d3 13198a2e 03707344 c4923a9c 483df7a0
"""


@on_every_target
def test_threefry_gives_the_published_answers(target):
    words = np.array([int(word, 16) for word in KNOWN.split()], ">u4").reshape(3, 6)
    given = words[:, :4].copy().view(">i8").T.astype(np.int64)
    g = mb.Graph()
    operands = [g.input(name, (3,), "i64") for name in ("counter", "key")]
    module = g.finish(*(mb.threefry(*operands, word=word) for word in (0, 1)))
    with ml.compile(module, target=target) as program:
        np.testing.assert_array_equal(program(*given), words[:, 4:].T)
    np.testing.assert_array_equal([threefry(*given, word) for word in (0, 1)], words[:, 4:].T)


def test_threefry_agrees_with_jax():
    halves = ml.random.split(0, 3).astype(">i8").view(">u4").tolist()
    assert halves == [1797259609, 2579123966, 928981903, 3453687069, 4146024105, 2718843009]
    assert ml.random.uniform(0) == pytest.approx(0.947667, abs=1e-6)


def words(generator, key, shape):
    counter = np.arange(np.prod(shape)).reshape(shape)
    if generator == "philox":
        return [philox(counter, 0, key, word) for word in (0, 1)]
    return [threefry(counter, key, word) for word in (0, 1)]


def drawing(generator, shape):
    g = mb.Graph()
    key, like = g.input("key", (), "i64"), g.input("like", shape)
    kinds = ml.random.bits, ml.random.uniform, ml.random.normal
    return g.finish(*(draw(key, like.shape, generator=generator) for draw in kinds))


@by_generator
@on_every_target
@pytest.mark.parametrize(
    ("mesh", "placement"),
    [({}, None), ({"tp": 3}, "S[1]"), ({"dp": 2, "tp": 2}, "S[0], S[1]")],
    ids=str,
)
@pytest.mark.slow_on_mock
def test_the_same_values_on_any_mesh_and_target(generator, target, mesh, placement):
    options = {"mesh": ml.Mesh(**mesh), "shard": placement and {"output": placement}}
    with ml.compile(drawing(generator, ("n", 7)), target=target, **options) as program:
        assert not program.report.collectives
        for rows, key in ((5, -(2**63) + 12345), (1, 2**40 + 1)):
            bits, uniform, normal = program(np.int64(key), np.zeros((rows, 7), np.float32))
            first, second = words(generator, key, (rows, 7))
            np.testing.assert_array_equal(bits, first ^ second)
            np.testing.assert_array_equal(uniform, (bits >> 9) / 2**23)
            wanted = np.sqrt(-2 * np.log((first + 0.5) / 2**32)) * np.cos(second * np.pi / 2**31)
            np.testing.assert_allclose(normal, wanted, atol=2e-5)


@by_generator
def test_distributions(generator):
    first, second = ml.random.split(1, generator=generator)
    uniform = ml.random.uniform(first, (20_000,), generator=generator)
    normal = ml.random.normal(second, (20_000,), generator=generator)
    assert stats.kstest(uniform, "uniform").pvalue > 0.01
    assert stats.kstest(normal, "norm").pvalue > 0.01
    assert abs(np.corrcoef(uniform, normal)[0, 1]) < 0.03


def test_each_of_several_keys_draws_as_it_would_alone():
    keys = ml.random.split(3, 4)
    np.testing.assert_array_equal(
        ml.random.bits(keys, (2, 3)), [ml.random.bits(key, (2, 3)) for key in keys]
    )


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(8, 12)

    def forward(self, x, key):
        first, second = ml.random.split(key)
        y = self.up(x)
        kept = ml.random.uniform(first, y.shape, generator="Philox") < 0.5
        return y * kept + ml.random.normal(second, y.shape), kept


def test_a_model_draws_the_same_eagerly_and_compiled():
    model, key = Noisy(), torch.tensor(5)
    options = {"mesh": ml.Mesh(tp=2), "shard": {"up.weight": "S[0]"}, "precision": "bf16"}
    with ml.compile(model, (torch.randn(4, 8), key), dynamic={"x": {0: "n"}}, **options) as program:
        x = torch.randn(9, 8)
        (y, kept), (wanted, mask) = program(x, key), model(x, key)
        assert torch.equal(kept, mask) and not torch.equal(kept, program(x, key + 1)[1])
        torch.testing.assert_close(y, wanted, atol=0.03, rtol=0)


def test_a_draw_without_a_key_is_refused():
    class Implicit(torch.nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    with pytest.raises(ml.Error, match=r"meshloom\.random"):
        ml.compile(Implicit(), (torch.zeros(3),))


def test_the_kernel_compiles_for_a_card():
    g = mb.Graph()
    module = g.finish(ml.random.normal(g.input("key", (), "i64"), (64, 64)))
    (kernel,) = compile_all(build_executable(module, "cuda")).values()
    assert "xor.b" in kernel.asm["ptx"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ml.random.uniform(0, generator="mt"), "there are threefry and philox"),
        (lambda: ml.random.uniform(0.5), "a key is an integer"),
        (lambda: ml.random.uniform(2**64), "does not fit"),
        (lambda: ml.random.uniform(np.zeros(2, np.int32)), "a key is an i64 tensor, not i32"),
        (lambda: ml.random.uniform(0, 3), "a shape is a tuple"),
        (lambda: ml.random.uniform(0, (-1,)), "negative size"),
        (lambda: ml.random.uniform(0, ("n",)), "only in a graph"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(ml.Error, match=message):
        call()
