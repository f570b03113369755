"""Seeded random graphs, meshes and placements."""

import math
import random

from graphs import Graph, N

import meshloom as ml
from meshloom.core.dtypes import DType
from meshloom.core.sizes import product

SIZES = (1, 2, 3, 4, 6, 7, 9, 12, 16, 20, 36)
MESHES = ({"tp": 2}, {"tp": 3}, {"tp": 4}, {"tp": 5}, {"dp": 2, "tp": 2}, {"dp": 3, "tp": 2})


class Drawer:
    """Each `step_` method gives a new value from `x`, or None if it does not apply."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.graph = Graph(seed, n=self.draw.choice((1, 2, 5, 17)))
        shape = [self.draw.choice(SIZES) for _ in range(self.draw.randint(1, 3))]
        if self.draw.random() < 0.4:
            shape[0] = N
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
        name, keepdims = self.draw.choice(("sum", "mean", "max", "min")), self.draw.random() < 0.6
        axes = tuple({self.axis(x), self.axis(x)})
        return self.graph.op(name, x, axes=axes, keepdims=keepdims)

    def step_norm(self, x):
        name = self.draw.choice(("softmax", "cumsum", "rms_norm", "layer_norm"))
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

    def step_concat(self, x):
        other = self.draw.choice([value for value in self.values if value.shape == x.shape])
        return self.graph.concat(x, self.graph.negative(other), axis=self.axis(x))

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

        def project(count):
            flat = graph.linear(x, self.fresh(count * width, x.shape[1]))
            return graph.transpose(
                graph.reshape(flat, shape=(x.shape[0], count, width)), order=(1, 0, 2)
            )

        causal = self.draw.random() < 0.5
        mixed = graph.attention(*map(project, (heads, groups, groups)), scale=0.3, causal=causal)
        flat = graph.reshape(
            graph.transpose(mixed, order=(1, 0, 2)), shape=(x.shape[0], heads * width)
        )
        return self.step_linear(flat)

    def results(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.draw.randint(2, 8)):
            x = self.draw.choice(self.values[-2:])
            value = self.draw.choice(steps)(x) if 0 < len(x.shape) <= 4 else None
            if value is not None and value.array.size <= 4096:
                self.values.append(value)
        return [self.values[-1], self.draw.choice(self.values)]

    def sharding(self, results):
        mesh = ml.Mesh(**self.draw.choice(MESHES))
        named = {**self.graph.arguments, "output.0": results[0], "output.1": results[1]}
        shard = {}
        for name in self.draw.sample(sorted(named), self.draw.randint(1, 3)):
            entries = [f"S[{dim}]" for dim in range(len(named[name].shape))] + ["R"] * len(
                mesh.axes
            )
            entries += ["P(sum)"] * (
                self.draw.random() < 0.2 and name not in self.graph.weights and "ids" not in name
            )
            shard[name] = ", ".join(self.draw.sample(entries, len(mesh.axes)))
        return {"mesh": mesh, "shard": shard}


def draw(seed):
    """A graph, its results, and the `mesh` and `shard` to compile it with."""
    drawer = Drawer(seed)
    results = drawer.results()
    return drawer.graph, results, drawer.sharding(results)
