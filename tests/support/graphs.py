"""Relax graphs built beside their values, which plain NumPy computes in f64."""

import itertools
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Region, SSAValue

from meshloom.core.dtypes import DType
from meshloom.core.placement import parse_placement
from meshloom.core.sizes import evaluate, evaluate_shape, symbol
from meshloom.dialects.dist import AnnotateOp, Sharding
from meshloom.dialects.relax.function import update_signature
from meshloom.dialects.relax.operator import OPS, build
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.syntax import Spec

N = symbol("n")


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def update(state, indices, values, rows=None, *, axis):
    updated = state.copy()
    if rows is None:
        updated[(slice(None),) * axis + (indices,)] = values
    else:
        for row, own, new in zip(rows, indices, values, strict=True):
            updated[row] = update(updated[row], own, new, axis=axis - 1)
    return updated


def attention(query, key, value, mask=None, sinks=None, *, scale, causal=False):
    key, value = (np.repeat(x, query.shape[-3] // key.shape[-3], -3) for x in (key, value))
    scores = query @ key.swapaxes(-1, -2) * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    if sinks is not None:
        extra = np.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
        return softmax(np.concatenate([scores, extra], -1), -1)[..., :-1] @ value
    hidden = np.isneginf(scores).all(-1, keepdims=True)
    return np.where(hidden, 0, softmax(scores, -1)) @ value


def normalised(x, gain, bias, axis, epsilon, centred):
    axes = tuple(range(axis % x.ndim, x.ndim))
    x = x - x.mean(axes, keepdims=True) if centred else x
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon) * gain + bias


def reduction(function):
    return lambda x, axes, keepdims=False: function(x, axis=axes, keepdims=keepdims)


def position(function):
    return lambda x, axes, keepdims=False: function(x, axis=axes[0], keepdims=keepdims)


def philox(counter, stream, key, word=0):
    """Philox4x32-10 in unsigned words."""
    wide = (np.asarray(x).astype(np.uint64) for x in np.broadcast_arrays(counter, stream, key))
    *x, k0, k1 = (half for value in wide for half in divmod(value, 2**32)[::-1])
    for _ in range(10):
        (h0, l0), (h1, l1) = divmod(0xD2511F53 * x[0], 2**32), divmod(0xCD9E8D57 * x[2], 2**32)
        x = [h1 ^ x[1] ^ k0, l1, h0 ^ x[3] ^ k1, l0]
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return x[word].astype(np.int64)


def threefry(counter, key, word=0):
    """Threefry2x32-20 in words that wrap."""
    wide = (np.asarray(x).astype(np.uint64) for x in np.broadcast_arrays(counter, key))
    x0, x1, *keys = (half.astype(np.uint32) for value in wide for half in divmod(value, 2**32))
    keys.append(keys[0] ^ keys[1] ^ np.uint32(0x1BD11BDA))
    with np.errstate(over="ignore"):
        for step in range(21):
            if step % 4 == 0:
                n = step // 4
                x0, x1 = x0 + keys[n % 3], x1 + keys[(n + 1) % 3] + np.uint32(n)
            if step < 20:
                places = (13, 15, 26, 6, 17, 29, 16, 24)[step % 8]
                x0 = x0 + x1
                x1 = (x1 << places | x1 >> 32 - places) ^ x0
    return (x0, x1)[word].astype(np.int64)


def dropout_attention(query, key, value, seed, mask=None, *, dropout, **options):
    each_key = np.broadcast_to(np.eye(key.shape[-2]), (*key.shape[:-1], key.shape[-2]))
    weights = attention(query, key, each_key, mask, **options)
    counter = np.arange(weights.size).reshape(weights.shape)
    kept = (threefry(counter, seed, 0) ^ threefry(counter, seed, 1)) / 2**32 >= dropout
    return weights * kept / (1 - dropout) @ value.repeat(query.shape[-3] // key.shape[-3], -3)


def argsort(x, axis, descending=False):
    """Stable in both directions, with NaN the greatest."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def awkward(*shape):
    """Many ties and infinities. The first row is mostly NaN, and the last mostly minus infinity."""
    random = np.random.default_rng(0)
    special = [np.nan, np.inf, -np.inf, 0.0, -0.0]
    x = random.choice([*special, *range(-20, 20)], shape)
    for row, value in ((0, np.nan), (-1, -np.inf)):
        x[row] = np.where(random.random(shape[1:]) < 3 / max(shape[-1], 1), np.inf, value)
    return x


def topk(x, shape, axis, largest=True):
    return argsort(x, axis, largest).take(np.arange(shape[axis]), axis)


def compare_to_rank(x, ranks, axis):
    places = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.sign(places - np.take_along_axis(np.sort(places, axis), ranks, axis))


def searchsorted(rows, values, after_equals=False):
    side = "right" if after_equals else "left"
    search = np.vectorize(lambda row, own: row.searchsorted(own, side), signature="(n),(m)->(m)")
    return search(rows, values)


def pooled(x, shape, spans, combine):
    """`spans` lists, for each pooled dimension, the positions that each result covers."""
    lead, lengths, results = x.ndim - len(spans), x.shape[-len(spans) :], []
    for at in np.ndindex(*shape):
        window = [span[i] for span, i in zip(spans, at[lead:], strict=True)]
        inside = [[p for p in w if 0 <= p < n] for w, n in zip(window, lengths, strict=True)]
        flat = np.arange(math.prod(lengths)).reshape(lengths)[np.ix_(*inside)].ravel()
        results.append(combine(x[at[:lead]].ravel()[flat], flat, window))
    return np.reshape(results, shape)


def sliding(shape, window, strides=(), padding=(), dilation=()):
    rank = len(window)
    steps = strides or [1] * rank, padding or [0] * rank, dilation or [1] * rank
    return [
        [range(i * step - pad, i * step - pad + taps * gap, gap) for i in range(count)]
        for count, taps, step, pad, gap in zip(shape[-rank:], window, *steps, strict=True)
    ]


def adaptive(x, shape, dimensions):
    return [
        [range(math.floor(i * n / m), math.ceil((i + 1) * n / m)) for i in range(m)]
        for n, m in zip(x.shape[-dimensions:], shape[-dimensions:], strict=True)
    ]


def greatest(positions):
    return lambda values, flat, _: flat[values.argmax()] if positions else values.max()


def avg_pool(x, shape, window, strides=(), padding=(), count_padding=True, divisor=0):
    margins = padding if padding and count_padding else [0] * len(window)

    def mean(values, _, spans):
        dims = zip(spans, x.shape[-len(window) :], margins, strict=True)
        count = math.prod(sum(-pad <= p < n + pad for p in span) for span, n, pad in dims)
        return values.sum() / (divisor or count)

    return pooled(x, shape, sliding(shape, window, strides, padding), mean)


def convolution(x, weight, shape, strides=(), padding=(), dilation=(), groups=1, transposed=False):
    """One product for each pair of an input and an output position that a tap joins."""
    rank, result = x.ndim - 2, np.zeros(shape)
    steps, pads, gaps = (
        np.array(a or [b] * rank) for a, b in ((strides, 1), (padding, 0), (dilation, 1))
    )
    coarse, fine = (x.shape[2:], shape[2:]) if transposed else (shape[2:], x.shape[2:])
    for at, tap in itertools.product(np.ndindex(coarse), np.ndindex(weight.shape[2:])):
        other = steps * at + gaps * tap - pads
        if (other >= 0).all() and (other < fine).all():
            source, target = (at, other) if transposed else (other, at)
            parts = np.split(x[:, :, *source], groups, 1), np.split(weight[:, :, *tap], groups)
            products = [a @ (w if transposed else w.T) for a, w in zip(*parts, strict=True)]
            result[:, :, *target] += np.concatenate(products, 1)
    return result


def scatter(combine):
    def reference(x, indices, values, axis):
        result, indices = x.copy(), np.broadcast_to(indices, values.shape)
        for at in np.ndindex(values.shape):
            place = (*at[:axis], indices[at], *at[axis:][1:])
            result[place] = combine(result[place], values[at])
        return result

    return reference


erf = np.vectorize(math.erf, otypes=[float])

REFERENCE = {
    **{name: getattr(np, name) for name in OPS if isinstance(getattr(np, name, None), np.ufunc)},
    **{name: reduction(getattr(np, name)) for name in ("sum", "prod", "max", "min", "mean")},
    "where": np.where,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "erf": erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "cast": lambda x, dtype: x.astype(dtype.library_name),
    "constant": lambda shape, dtype, values: np.resize(np.array(values, dtype.library_name), shape),
    "arange": lambda shape, dtype, start=0, step=1: start + step * np.arange(*shape),
    "philox": philox,
    "threefry": threefry,
    "argmax": position(np.argmax),
    "argmin": position(np.argmin),
    "topk": topk,
    "argsort": argsort,
    "searchsorted": searchsorted,
    "compare_to_rank": compare_to_rank,
    "cumsum": np.cumsum,
    "cumprod": np.cumprod,
    "cummin": np.minimum.accumulate,
    "cummax": np.maximum.accumulate,
    "logcumsumexp": np.logaddexp.accumulate,
    "scatter": scatter(lambda old, new: new),
    "scatter_sum": scatter(np.add),
    "scatter_prod": scatter(np.multiply),
    "scatter_min": scatter(np.minimum),
    "scatter_max": scatter(np.maximum),
    "logsumexp": reduction(np.logaddexp.reduce),
    "convolution": convolution,
    "max_pool": lambda x, shape, positions=False, **windows: pooled(
        x, shape, sliding(shape, **windows), greatest(positions)
    ),
    "avg_pool": avg_pool,
    "adaptive_max_pool": lambda x, shape, dimensions, positions=False: pooled(
        x, shape, adaptive(x, shape, dimensions), greatest(positions)
    ),
    "adaptive_avg_pool": lambda x, shape, dimensions: pooled(
        x, shape, adaptive(x, shape, dimensions), lambda values, *_: values.mean()
    ),
    "take_along": np.take_along_axis,
    "softmax": softmax,
    "log_softmax": lambda x, axis: np.log(softmax(x, axis)),
    "rms_norm": lambda x, gain=1, *, axis, epsilon: normalised(x, gain, 0, axis, epsilon, False),
    "layer_norm": lambda x, g=1, b=0, *, axis, epsilon: normalised(x, g, b, axis, epsilon, True),
    "linear": lambda x, weight: x @ weight.T,
    "routed_matmul": lambda x, weight, chosen: (x[:, :, None] @ weight[chosen])[:, :, 0],
    "attention": attention,
    "dropout_attention": dropout_attention,
    "update": update,
    "detach": lambda x, stand_in=None: x,
    "cotangent": lambda y, number: np.zeros_like(y),
    "own_backward": lambda seed, *pairs: np.zeros_like(seed),
    "assign": lambda state, values: values,
    "reshape": lambda x, shape: np.reshape(x, shape),
    "transpose": lambda x, order: x.transpose(order),
    "broadcast": np.broadcast_to,
    "repeat": lambda x, axis, times: np.repeat(x, times, axis),
    "slice": lambda x, shape, axis, start=0, step=1: x.take(
        start + step * np.arange(shape[axis]), axis
    ),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "take": lambda table, indices, axis=0: table.take(indices, axis),
}


@dataclass(frozen=True, eq=False)
class Value:
    ssa: SSAValue
    array: np.ndarray

    @property
    def shape(self):
        return spec_of(self.ssa).shape

    @property
    def dtype(self):
        return spec_of(self.ssa).dtype


class Graph:
    """`graph.add(a, b)` builds `relax.add`. The symbol `N` has the value `n`."""

    def __init__(self, seed=0, n=5):
        self.random = np.random.default_rng(seed)
        self.sizes = {N: n}
        self.block = Block()
        self.attributes, self.steps = [], []
        self.inputs, self.weights, self.arguments = {}, {}, {}

    def _argument(self, role, name, shape, dtype, values):
        if values is None:
            values = self.random.standard_normal(evaluate_shape(shape, self.sizes))
        array = np.asarray(values).astype(dtype.library_name)
        (self.inputs if role == "input" else self.weights)[name] = array
        self.attributes.append({f"relax.{role}": StringAttr(name)})
        ssa = self.block.insert_arg(TensorType(Spec(shape, dtype)), len(self.block.args))
        self.arguments[name] = Value(ssa, array.astype(float) if dtype.is_float else array)
        return self.arguments[name]

    def input(self, name, *shape, dtype=DType.F32, values=None):
        return self._argument("input", name, shape, dtype, values)

    def weight(self, name, *shape, dtype=DType.F32, values=None):
        if values is None:
            values = self.random.standard_normal(shape) / math.sqrt(max(shape[-1], 1))
        return self._argument("weight", name, shape, dtype, values)

    def state(self, name, *shape):
        state = self._argument("state", name, shape, DType.F32, np.broadcast_to(0.0, shape))
        self.weights.pop(name, None)
        return state

    def op(self, name, *operands, **options):
        op = build(name, *(operand.ssa for operand in operands), **options)
        self.block.add_op(op)
        if "shape" in options:
            options["shape"] = evaluate_shape(options["shape"], self.sizes)
        if "start" in options:
            options["start"] = evaluate(options["start"], self.sizes)
        self.steps.append((op, partial(REFERENCE[name], **options)))
        with np.errstate(all="ignore"):
            array = np.asarray(REFERENCE[name](*(x.array for x in operands), **options))
        return Value(op.result, array.astype(float) if spec_of(op.result).dtype.is_float else array)

    def annotate(self, x, mesh, placement):
        op = AnnotateOp(x.ssa, Sharding(mesh, parse_placement(placement)))
        self.block.add_op(op)
        self.steps.append((op, np.asarray))
        return Value(op.result, x.array)

    def replay(self, arguments, *results):
        """What the results would be, had some arguments these other values."""
        arrays = {x.ssa: arguments.get(name, x.array) for name, x in self.arguments.items()}
        for op, compute in self.steps:
            arrays[op.result] = np.asarray(compute(*(arrays[x] for x in op.operands)))
        return [arrays[result.ssa] for result in results]

    def __getattr__(self, name):
        return lambda *operands, **options: self.op(name, *operands, **options)

    def module(self, *results):
        self.block.add_op(func.ReturnOp(*(result.ssa for result in results)))
        function = func.FuncOp("main", ((), ()), Region(self.block))
        update_signature(function, self.attributes)
        return ModuleOp([function])


def check(graph, *results, tolerance=2e-5, **options):
    """Compiles and runs the graph, holds each result against NumPy's, and gives the report."""
    import meshloom as ml

    inputs = tuple(graph.inputs.values())
    options.setdefault("target", "cpu")
    with ml.compile(graph.module(*results), inputs, weights=graph.weights, **options) as program:
        outputs = program(*inputs)
    for result, output in zip(results, outputs if results[1:] else [outputs], strict=True):
        assert (output.shape, output.dtype.name) == (result.array.shape, result.dtype.library_name)
        wanted = result.array.astype(float)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(output.astype(float), wanted, rtol=0, atol=tolerance * scale)
    return program.report


def kinds(report):
    return [collective.kind for collective in report.collectives]
