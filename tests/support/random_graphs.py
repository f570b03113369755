"""Seeded random graphs, meshes and placements."""

import functools
import itertools
import math
import random

from graphs import Graph, N

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.sizes import product

SIZES = (1, 2, 3, 4, 6, 7, 9, 12, 16, 20, 36)
MESHES = (
    *({"tp": workers} for workers in (2, 3, 4, 5)),
    *({"dp": dp, "tp": tp} for dp, tp in ((2, 2), (3, 2), (2, 3), (1, 4))),
    {"dp": 2, "ep": 2, "tp": 2},
)


def cut(draw, length):
    """Any list of segments, shared or not, that has this length."""
    if not isinstance(length, int):
        return f"{draw.choice(('', '~'))}{length}"
    repeat = draw.choice([n for n in (1, 1, 2, 3) if length % n == 0])
    ends = sorted({length // repeat, *draw.choices(range(length // repeat + 1), k=2)})
    segments = []
    for start, end in itertools.pairwise([0, *ends[-draw.randint(1, 3) :]]):
        unit = draw.choice([n for n in (1, 1, 2, 3, 4) if (end - start) % n == 0])
        segments.append(f"{draw.choice(('', '', '~'))}{(end - start) // unit} x {unit}")
    return f"{repeat} times " + " | ".join(segments)


def placement(draw, mesh, shape, may_be_partial):
    entries = ["R"]
    for dim, length in enumerate(shape):
        entries += [f"S[{dim}: {cut(draw, length)}]" if draw.random() < 0.25 else f"S[{dim}]"] * 2
    if may_be_partial and draw.random() < 0.25:
        entries += [f"P({kind})" for kind in ("sum", "sum", "max", "prod")]
    return ", ".join(draw.choices(entries, k=len(mesh.axes)))


class Drawer:
    """Each `step_` method gives a new value from `x`, or None if it does not apply."""

    def __init__(self, seed, annotates=False):
        self.draw = random.Random(seed)
        self.graph = Graph(seed, n=self.draw.choice((1, 2, 5, 17)))
        shape = [self.draw.choice(SIZES) for _ in range(self.draw.randint(1, 3))]
        if self.draw.random() < 0.4:
            shape[0] = N
        self.mesh = ml.Mesh(**self.draw.choice(MESHES))
        self.annotates = annotates
        self.values = [self.graph.input("x", *shape)]

    def fresh(self, *shape):
        name = f"v{len(self.graph.arguments)}"
        static = all(isinstance(size, int) for size in shape) and shape
        return (self.graph.weight if static else self.graph.input)(name, *shape)

    def axis(self, x):
        return self.draw.randrange(len(x.shape))

    def step_unary(self, x):
        return self.graph.op(self.draw.choice(("relu", "tanh", "silu", "negative", "sin")), x)

    def step_binary(self, x):
        others = [value for value in self.values if value.shape == x.shape]
        shape = [size if self.draw.random() < 0.7 else 1 for size in x.shape][self.axis(x) :]
        other = self.draw.choice(others) if self.draw.random() < 0.6 else self.fresh(*shape)
        return self.graph.op(self.draw.choice(("add", "subtract", "multiply", "maximum")), x, other)

    def step_linear(self, x):
        return self.graph.linear(x, self.fresh(self.draw.choice(SIZES), x.shape[-1]))

    def step_mlp(self, x):
        width = self.draw.choice(SIZES)
        gate, up = (self.graph.linear(x, self.fresh(width, x.shape[-1])) for _ in range(2))
        return self.step_linear(self.graph.multiply(self.graph.silu(gate), up))

    def step_gram(self, x):
        if len(x.shape) >= 2:
            order = (*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2)
            return self.graph.tanh(self.graph.matmul(x, self.graph.transpose(x, order=order)))
        return None

    def step_reduce(self, x):
        name, keepdims = (
            self.draw.choice(("sum", "mean", "max", "min", "logsumexp")),
            self.draw.random() < 0.6,
        )
        axes = tuple({self.axis(x), self.axis(x)})
        return self.graph.op(name, x, axes=axes, keepdims=keepdims)

    def step_norm(self, x):
        name = self.draw.choice(("softmax", "log_softmax", "cumsum", "rms_norm", "layer_norm"))
        options = {"epsilon": 0.1} if "norm" in name else {}
        return self.graph.op(name, x, axis=self.axis(x), **options)

    def step_transpose(self, x):
        order = self.draw.sample(range(len(x.shape)), len(x.shape))
        return self.graph.transpose(x, order=tuple(order))

    def step_reshape(self, x):
        axis = self.axis(x)
        merged = product(x.shape[axis : axis + 2])
        factors = [n for n in (1, 2, 3, 4) if merged % n == 0]
        factor = self.draw.choice(factors)
        middle = self.draw.choice(
            [(merged,), (factor, merged // factor), (merged // factor, factor)]
        )
        return self.graph.reshape(x, shape=(*x.shape[:axis], *middle, *x.shape[axis + 2 :]))

    def step_slice(self, x):
        axis = self.axis(x)
        length = x.shape[axis]
        start, step, count = length - 1, -1, self.draw.choice((1, length))
        if isinstance(length, int) and self.draw.random() < 0.7:
            start, step = self.draw.randrange(length), self.draw.choice((1, 1, 2))
            count = self.draw.randint(1, math.ceil((length - start) / step))
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return self.graph.slice(x, shape=shape, axis=axis, start=start, step=step)

    def part(self, x, axis, start, count):
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return self.graph.slice(x, shape=shape, axis=axis, start=start)

    def step_split(self, x):
        axis = self.axis(x)
        count = next((n for n in self.draw.sample((2, 3), 2) if x.shape[axis] % n == 0), 1)
        length = x.shape[axis] // count
        parts = [self.part(x, axis, n * length, length) for n in range(count)]
        return functools.reduce(self.graph.multiply, parts)

    def step_fused_mlp(self, x):
        width = self.draw.choice(SIZES)
        both, last = self.graph.linear(x, self.fresh(2 * width, x.shape[-1])), len(x.shape) - 1
        gate, up = (self.part(both, last, start, width) for start in (0, width))
        return self.step_linear(self.graph.multiply(self.graph.silu(gate), up))

    def step_concat(self, x):
        axis = self.axis(x)
        other = self.draw.choice([value for value in self.values if value.shape == x.shape])
        parts = [x, self.graph.negative(other)]
        if self.draw.random() < 0.5:
            parts.append(
                self.fresh(*x.shape[:axis], self.draw.choice(SIZES[:5]), *x.shape[axis + 1 :])
            )
        return self.graph.concat(*self.draw.sample(parts, len(parts)), axis=axis)

    def step_choose(self, x):
        """The values at the chosen positions, which a near tie cannot change much."""
        axis = self.axis(x)
        if isinstance(length := x.shape[axis], int) and self.draw.random() < 0.5:
            shape = (*x.shape[:axis], self.draw.randint(1, min(length, 4)), *x.shape[axis + 1 :])
            found = self.graph.topk(x, shape=shape, axis=axis, largest=self.draw.random() < 0.5)
        else:
            found = self.graph.op(
                self.draw.choice(("argmax", "argmin")), x, axes=(axis,), keepdims=True
            )
        return self.graph.take_along(x, found, axis=axis)

    def step_annotate(self, x):
        return (
            self.graph.annotate(x, self.mesh, placement(self.draw, self.mesh, x.shape, True))
            if self.annotates
            else None
        )

    def update_state(self, x):
        """Two updates of one state, with a reader after each."""
        axis, graph = self.axis(x), self.graph
        if not all(isinstance(size, int) for size in x.shape):
            return None
        length = x.shape[axis] + self.draw.choice((0, 3))
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        state, seen = graph.state(f"state{len(graph.arguments)}", *shape), []
        for values in (x, graph.sin(x)):
            at = self.draw.sample(range(length), x.shape[axis])
            ids = graph.input(f"ids{len(graph.arguments)}", len(at), dtype=DType.I64, values=at)
            state = graph.update(state, ids, values, axis=axis)
            seen.append(
                graph.cumsum(state, axis=self.axis(x))
                if self.draw.random() < 0.3
                else graph.tanh(state)
            )
        return graph.add(*seen)

    def step_repeat(self, x):
        return self.graph.repeat(x, axis=self.axis(x), times=self.draw.choice((2, 3)))

    def step_iota(self, x):
        ramp = self.graph.arange(shape=x.shape[-1:], dtype=DType.F32)
        return self.graph.add(x, self.graph.sin(ramp))

    def step_take(self, x):
        axis = self.axis(x)
        values = [self.draw.randrange(x.array.shape[axis]) for _ in range(3)]
        name = f"ids{len(self.graph.arguments)}"
        return self.graph.take(
            x, self.graph.input(name, 3, dtype=DType.I64, values=values), axis=axis
        )

    def step_attention(self, x):
        if len(x.shape) != 2:
            return None
        graph, width = self.graph, self.draw.choice((2, 16))
        heads, groups = self.draw.choice(((4, 2), (9, 3), (4, 4), (3, 1)))

        counts, fused = (heads, groups, groups), None
        if self.draw.random() < 0.5:
            fused = graph.linear(x, self.fresh(sum(counts) * width, x.shape[1]))

        def project(number):
            count = counts[number]
            if fused:
                flat = self.part(fused, 1, sum(counts[:number]) * width, count * width)
            else:
                flat = graph.linear(x, self.fresh(count * width, x.shape[1]))
            split = graph.reshape(flat, shape=(x.shape[0], count, width))
            return graph.transpose(split, order=(1, 0, 2))

        causal = self.draw.random() < 0.5
        mixed = graph.attention(*map(project, range(3)), scale=0.3, causal=causal)
        flat = graph.reshape(
            graph.transpose(mixed, order=(1, 0, 2)), shape=(x.shape[0], heads * width)
        )
        return self.step_linear(flat)

    def results(self, has_state=True):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.update_state] * 2 * (self.annotates and has_state)
        for _ in range(self.draw.randint(2, 8)):
            x = self.draw.choice(self.values[-2:])
            value = self.draw.choice(steps)(x) if 0 < len(x.shape) <= 4 else None
            # Large values would turn the rounding of f32 into large errors further on.
            if value is not None and value.array.size <= 4096 and abs(value.array).max() < 32:
                self.values.append(value)
        return [self.values[-1], self.draw.choice(self.values)]

    def sharding(self, results):
        named = {**self.graph.arguments, "output.0": results[0], "output.1": results[1]}
        shard = {}
        for name in self.draw.sample(sorted(named), self.draw.randint(1, 3)):
            is_fixed = name in self.graph.weights or name.startswith(("ids", "state"))
            shard[name] = placement(self.draw, self.mesh, named[name].shape, not is_fixed)
        return {"mesh": self.mesh, "shard": shard}


def draw(seed, annotates=False, has_state=True):
    """A graph, its results, and the `mesh` and `shard` to compile it with.

    With `annotates`, the graph may itself place values on that mesh, and may have state.
    """
    drawer = Drawer(seed, annotates)
    results = drawer.results(has_state)
    return drawer.graph, results, drawer.sharding(results)


class WindowDrawer(Drawer):
    """Graphs on `[batch, channels, length]` whose ops read along the length, which is sharded."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.graph = Graph(seed, n=self.draw.choice((1, 3, 8, 17)))
        self.mesh = ml.Mesh(**self.draw.choice(MESHES[:-1]))
        self.values = [self.graph.input("x", 2, 2, self.draw.choice((N, 3, 7, 16, 21)))]

    def window(self, x):
        """Padded so that the result is never empty."""
        taps, stride, gap = (
            self.draw.choice(each) for each in ((2, 3, 5), (1, 1, 2, 3), (1, 1, 2))
        )
        shape = (*x.shape[:2], (x.shape[2] + stride - 1) // stride)
        pad = gap * self.draw.randrange(taps)
        return taps, {"shape": shape, "strides": (stride,), "padding": (pad,), "dilation": (gap,)}

    def along_convolution(self, x):
        (taps, options), groups = self.window(x), self.draw.choice((1, 2))
        if transposed := self.draw.random() < 0.3:
            options["shape"] = (*x.shape[:2], x.shape[2] * options["strides"][0])
        weight = self.fresh(2, 2 // groups, taps)
        return self.graph.convolution(x, weight, groups=groups, transposed=transposed, **options)

    def along_pool(self, x):
        taps, options = self.window(x)
        return self.graph.max_pool(x, window=(taps,), **options)

    def along_shift(self, x):
        count = self.draw.randint(1, 4)
        parts = self.draw.sample([x, self.fresh(*x.shape[:2], count)], 2)
        padded = self.graph.concat(*parts, axis=2)
        return self.graph.add(x, self.part(padded, 2, self.draw.randint(0, count), x.shape[2]))

    def along_flip(self, x):
        return self.graph.slice(x, shape=x.shape, axis=2, start=x.shape[2] - 1, step=-1)

    def along_scan(self, x):
        name = self.draw.choice(("cumsum", "cummax", "cumprod", "logcumsumexp"))
        return self.graph.op(name, self.graph.tanh(x), axis=2)

    def along_attention(self, x):
        graph, length, mask = self.graph, x.shape[2], []
        tokens = graph.transpose(x, order=(0, 2, 1))
        if self.draw.random() < 0.7:
            back, ahead = self.draw.randint(0, 5), self.draw.randint(0, 2)
            first, last, keys = (
                graph.arange(shape=(length,), dtype=DType.I64, start=start)
                for start in (-back, ahead, 0)
            )
            first, last = (graph.reshape(each, shape=(length, 1)) for each in (first, last))
            mask = [graph.op("and", graph.less_equal(first, keys), graph.less_equal(keys, last))]
        queries = tokens if self.draw.random() < 0.7 else self.fresh(*tokens.shape)
        causal = self.draw.random() < 0.5
        mixed = graph.attention(queries, tokens, graph.sin(tokens), *mask, scale=0.5, causal=causal)
        return graph.transpose(mixed, order=(0, 2, 1))

    def results(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("along_")]
        for _ in range(self.draw.randint(1, 3)):
            self.values.append(self.draw.choice([*steps, self.step_binary])(self.values[-1]))
        return [self.values[-1]]

    def sharding(self, results):
        def along(value):
            own = f"S[2: {cut(self.draw, value.shape[2])}]" if self.draw.random() < 0.2 else "S[2]"
            others = self.draw.choices((own, "R", "S[0]", "S[1]"), k=len(self.mesh.axes) - 1)
            return ", ".join([*others, own])

        return {"mesh": self.mesh, "shard": {"x": along(self.values[0]), "output": along(*results)}}


def draw_windows(seed):
    drawer = WindowDrawer(seed)
    results = drawer.results()
    return drawer.graph, results, drawer.sharding(results)
