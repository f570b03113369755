"""One suite of collectives, run against every back end."""

import itertools

import numpy as np
import pytest

from meshloom.core.dtypes import DType
from meshloom.core.mesh import Mesh
from meshloom.core.sizes import symbol
from meshloom.runtime.arrays import numpy_dtype
from meshloom.runtime.session.options import SessionOptions

N = symbol("n")
REDUCE = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
CASES = [
    ("all_gather", None),
    ("all_to_all", None),
    *((kind, None) for kind in ("broadcast", "scatter", "gather", "send")),
    *itertools.product(["all_reduce", "reduce_scatter"], REDUCE),
]

pytestmark = pytest.mark.filterwarnings("ignore:.*workers share")


def exchange(b, kind, axis, reduction, dtype, row=(N,)):
    """Adds a collective whose input and output have a leading dimension for each mesh axis."""
    mesh = b.mesh
    workers = mesh.shape[mesh.axes.index(axis)]
    placement = ", ".join(f"S[{dim}]" for dim in range(len(mesh.axes)))
    before = (workers, *row) if kind in ("reduce_scatter", "all_to_all", "scatter") else row
    after = (workers, *row) if kind in ("all_gather", "all_to_all", "gather") else row
    local = (1,) * len(mesh.axes)
    source = b.input(kind, (*mesh.shape, *before), placement, dtype)
    target = b.tensor((*local, *after), dtype)
    sent, received = b.scratch(before, dtype), b.scratch(after, dtype)
    if kind == "all_reduce" and reduction != "prod":
        received = sent
    b.copy(source, sent)
    b.collective(kind, axis, sent, received, reduction, root=1, receiver=0)
    b.copy(received, target)
    b.output(target, (*mesh.shape, *after), placement)


def expected(x, kind, reduction, along, rank):
    """`along` is the mesh axis, of `rank`, and dimension `rank` of `x` is a worker's first."""
    workers = x.shape[along]
    if kind == "all_to_all":
        return x.swapaxes(along, rank)
    if kind == "all_gather":
        return np.expand_dims(x, rank).repeat(workers, rank).swapaxes(along, rank)
    if kind == "scatter":
        return np.moveaxis(x.take(1, along), rank - 1, along)
    if kind in ("broadcast", "gather", "send"):
        gathered = expected(x, "all_gather", None, along, rank)
        y = gathered if kind == "gather" else gathered.take(1, rank)
        worker = np.arange(workers).reshape(-1, *[1] * (y.ndim - 1 - along))
        gets = {"broadcast": True, "gather": worker == 1, "send": worker == 0}[kind]
        return np.where(gets, y, np.zeros_like(y))
    with np.errstate(invalid="ignore"):
        total = REDUCE[reduction].reduce(x.astype(np.float64), along).astype(x.dtype)
    if kind == "all_reduce":
        return np.expand_dims(total, along).repeat(workers, along)
    return np.moveaxis(total, rank - 1, along)


@pytest.mark.parametrize(
    ("target", "kind", "mesh"),
    [
        ("cpu", "thread", "dp=2,tp=3"),
        ("numpy", "thread", "dp=2,tp=3"),
        ("cpu", "process", "dp=2,tp=2"),
        ("interpret", "thread", "tp=3"),
        ("interpret", "process", "tp=2"),
        pytest.param("cuda", "thread", "dp=2,tp=2", marks=pytest.mark.gpu),
        pytest.param("cuda", "process", "tp=2", marks=pytest.mark.gpu),
    ],
)
def test_every_kind_reduction_and_type(build, target, kind, mesh):
    mesh = Mesh.parse(mesh)
    b = build(target, **dict(zip(mesh.axes, mesh.shape, strict=True)))
    dtypes = DType.BOOL, DType.I16, DType.I64, DType.F16, DType.BF16, DType.F32
    cases = list(itertools.product(CASES, mesh.axes, dtypes, [(N,)]))
    cases += itertools.product(CASES, mesh.axes, [DType.BF16], [()])
    for (name, reduction), axis, dtype, row in cases:
        exchange(b, name, axis, reduction, dtype, row)
    session, random = b.open(kind), np.random.default_rng(0)
    # On a GPU, three calls with one binding are run, captured and replayed.
    for n in (0, 5, 5, 5) if target == "cuda" else (0, 5):
        inputs = []
        for port, (_, _, dtype, _) in zip(b.inputs, cases, strict=True):
            shape = [n if size == N else size for size in port.layout.shape]
            x = random.integers(0, 2, shape) * random.integers(-4, 5, shape)
            if dtype.is_float:
                x = np.where(random.random(shape) < 0.1, np.nan, x)
            inputs.append(x.astype(numpy_dtype(dtype)))
        for case, x, y in zip(cases, inputs, session.call(inputs), strict=True):
            want = expected(x, *case[0], mesh.axes.index(case[1]), len(mesh.axes))
            assert y.dtype == x.dtype
            np.testing.assert_array_equal(
                y.astype(float), want.astype(float), str(case), strict=True
            )


@pytest.mark.parametrize("target", ["cpu", "numpy", "interpret"])
def test_narrow_sums_accumulate_in_f32(build, target):
    b = build(target, tp=3)
    exchange(b, "all_reduce", "tp", "sum", DType.F16)
    x = np.array([[60000, 2048], [60000, 1], [-60000, 1]], np.float16)
    assert b.open().call([x])[0].tolist() == [[60000, 2050]] * 3


@pytest.mark.parametrize("dtype", DType)
@np.errstate(invalid="ignore")
def test_native_reductions_give_numpys_bits(build, dtype):
    """On random bits, over several programs, each with a vector loop and a remainder."""
    x = np.random.default_rng(0).integers(0, 256, (3, 70_003 * dtype.itemsize), np.uint8)
    x = (x & 1 if dtype is DType.BOOL else x).view(numpy_dtype(dtype))
    results = []
    for target in ("cpu", "numpy"):
        b = build(target, tp=3)
        for reduction in REDUCE:
            exchange(b, "all_reduce", "tp", reduction, dtype)
        results.append(b.open(SessionOptions("thread", threads=2)).call([x] * len(REDUCE)))
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_array_equal(found != found, is_nan := wanted != wanted)
        # Which of two zeros is the least differs between NumPy's own loops.
        is_plain = ~is_nan & (x != 0).all(0) if dtype.is_float else ~is_nan
        assert found[is_plain].tobytes() == wanted[is_plain].tobytes()


def test_large_sums_between_processes_agree_to_the_bit(build):
    b, random = build(tp=3), np.random.default_rng(0)
    exchange(b, "all_reduce", "tp", "sum", DType.F32)
    exchange(b, "reduce_scatter", "tp", "sum", DType.F32)
    x, rows = random.random((3, 1 << 18), np.float32), random.random((3, 3, 1 << 18), np.float32)
    totals, scattered = b.open("process").call([x, rows])
    assert (totals == totals[0]).all()
    np.testing.assert_allclose(totals[0], x.sum(0), rtol=1e-6)
    np.testing.assert_allclose(scattered, rows.sum(0), rtol=1e-6)
