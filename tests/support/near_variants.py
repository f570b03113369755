"""Random small programs around the structures that the schedules look for.

A drawer takes a `Case`, asks it for tensors, and gives a function of them. Sizes have names, so
that some can be symbols, which a second call then changes.
"""

import math
import random
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import meshloom as ml

INF = math.inf
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
FLOATS = (*[torch.float32] * 4, torch.float64, torch.float16, torch.bfloat16)
EXACT = (torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)


class Case(torch.nn.Module):
    def __init__(self, drawer, seed, scale=1):
        """`scale` multiplies each size but 1."""
        super().__init__()
        self.scale = scale
        self.random, self.choices = random.Random(seed), []
        self.generator = torch.Generator().manual_seed(seed)
        self.sizes, self.later, self.specs, self.weights = {}, {}, [], torch.nn.ParameterList()
        # The type of the tensors that are drawn, and afterwards the one that sets the tolerance.
        self.dtype, self.has_ties = torch.float32, False
        self.function = drawer(self)

    def pick(self, *options):
        self.choices.append(choice := self.random.choice(options))
        return choice

    def size(self, name, *options, later=()):
        """With `later`, it may be a symbol that takes one of those values too."""
        chosen = self.pick(*options)
        self.sizes[name] = chosen * self.scale if chosen > 1 else chosen
        if later and self.sizes[name] > 1 and self.random.random() < 0.3:
            self.later[name] = self.random.choice(later)
        return name

    def values(self, shape, dtype, sizes):
        x = torch.randn([sizes.get(n, n) for n in shape], generator=self.generator)
        if self.has_ties:
            x = (4 * x).round()
            x = x.masked_fill(x == 9, math.nan).masked_fill(x == 8, INF).masked_fill(x == -8, -INF)
        if dtype is torch.bool:
            return x > -0.5
        return (x if dtype.is_floating_point else (3 * x.nan_to_num(9, 8, -8)).int()).to(dtype)

    def tensor(self, *shape, dtype=None, may_be_weight=False):
        """Gives a function that finds it among the inputs or the weights."""
        dtype = dtype or self.dtype
        if may_be_weight and self.later.keys().isdisjoint(shape) and self.pick("weight", None):
            at = len(self.weights)
            self.weights.append(torch.nn.Parameter(self.values(shape, dtype, self.sizes), False))
            return lambda _: self.weights[at]
        self.specs.append((shape, dtype))
        return itemgetter(len(self.specs) - 1)

    def forward(self, x):
        return self.function(x)

    def inputs(self, sizes):
        return [self.values(shape, dtype, sizes) for shape, dtype in self.specs]

    def compiled(self, inputs, target):
        named = ({d: n for d, n in enumerate(shape) if n in self.later} for shape, _ in self.specs)
        dynamic = {f"x.{n}": each for n, each in enumerate(named) if each}
        return ml.compile(self.eval(), (inputs,), target=target, dynamic=dynamic)

    def compare(self, results, inputs):
        for found, wanted in zip(results, self(inputs), strict=True):
            tolerance = max(TOLERANCES.get(t, 0) for t in (self.dtype, wanted.dtype))
            sizes = wanted.double().nan_to_num(0, 0, 0).abs().flatten()
            limit = tolerance * float(F.pad(sizes, (0, 1), value=1).max())
            limit *= wanted.is_floating_point()
            torch.testing.assert_close(found, wanted, atol=limit, rtol=0, equal_nan=True)

    def check(self, target):
        """The results, and that the program does no more work than a few times the source's."""
        calls = [self.inputs(self.sizes)]
        calls += [self.inputs(self.sizes | self.later)] if self.later else []
        with self.compiled(calls[0], target) as program:
            for given in calls:
                self.compare(program(given), given)
            steps = program.profile(calls[0]).steps
        with FlopCounterMode(display=False) as counter, Traffic() as traffic:
            self(calls[0])
        assert sum(s.operations for s in steps) <= 4 * (
            counter.get_total_flops() + traffic.elements
        )
        # A sort passes over its keys and their positions several times.
        assert sum(step.bytes for step in steps) <= 16 * 8 * traffic.elements

    def __repr__(self):
        return f"{self.choices}, sizes {self.sizes}, later {self.later}"


class Traffic(TorchDispatchMode):
    """Counts the elements that eager PyTorch's ops read and write."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        tensors = filter(torch.is_tensor, tree_leaves((args, results)))
        self.elements += 0 if op.is_view else sum(each.numel() for each in tensors)
        return results


def attention(c):
    c.dtype = c.pick(*FLOATS)
    h, m = c.size("h", 1, 2, 3), c.size("m", 1, 5, 70, 101, later=(0, 1, 9, 130))
    n, d = c.size("n", 65, 70, 129, later=(1, 3, 64, 150)), c.size("d", 1, 4, 9, 4, 9, 520)
    q, k, v = c.tensor(h, m, d), c.tensor(h, n, d), c.tensor(h, n, c.size("w", 1, 3, 8))
    keep, row = c.tensor(m, n, dtype=torch.bool), c.tensor(h, m, 1)
    ends, square = c.tensor(h, 1, 1, dtype=torch.int64), c.tensor(d, d, may_be_weight=True)
    score = c.pick("plain", "plain", "capped", "two depths", "projected", "normed", "less a bias")
    mask = c.pick(None, "causal", "window", "ahead", "length", "given", "chunks", "first", "last")
    fill, wide = c.pick(-INF, -INF, -INF, -1e4, 0.0), c.pick(False, False, "f32")
    weigh = c.pick("softmax", "softmax", "spelled", "logs", "total", "sink", "relu", "sigmoid")
    extra = c.pick(None, None, "total", "top", "keys", "residual", "masked rows")

    def function(x):
        a, b = q(x), k(x)
        depth = a.shape[-1]
        a = a @ square(x) / depth**0.5 if score == "projected" else a
        s = (F.normalize(a, dim=-1) if score == "normed" else a) @ b.mT / depth**0.5
        s = s + a[..., :2] @ b[..., :2].flip(1).mT if score == "two depths" else s
        s = s.tanh() * 3 if score == "capped" else s - row(x) if score == "less a bias" else s
        s = s.float() if wide else s
        i, j = torch.arange(s.shape[1])[:, None], torch.arange(s.shape[2])
        hidden = {
            "causal": lambda: j > i,
            "window": lambda: (i - j).abs() > 7,
            "ahead": lambda: j < i + 60,
            "length": lambda: j >= ends(x) * 20,
            "given": lambda: ~keep(x),
            "chunks": lambda: i // 24 != j // 24,
            "first": lambda: j < 4,
            "last": lambda: j >= s.shape[2] - 4,
        }
        s = s.masked_fill(hidden[mask](), fill) if mask else s
        p = {
            "softmax": lambda: s.softmax(-1),
            "spelled": lambda: (e := (s - s.amax(-1, True)).exp()) / e.sum(-1, True),
            "logs": lambda: s.log_softmax(-1).exp(),
            "total": lambda: (s.float() - s.float().logsumexp(-1, True)).exp(),
            "sink": lambda: torch.cat([s, row(x)], -1).softmax(-1)[..., :-1],
            "relu": lambda: s.relu(),
            "sigmoid": lambda: s.sigmoid(),
        }[weigh]().to(a.dtype)
        y = p @ v(x)
        return {
            None: lambda: (y,),
            "total": lambda: (y, s.logsumexp(-1)),
            "top": lambda: (y, s.amax(-1)),
            "keys": lambda: (y, p @ b),
            "residual": lambda: (y * row(x) + a.sum(-1, True),),
            "masked rows": lambda: (torch.where(row(x) > 0, y, 1),),
        }[extra]()

    if c.dtype is torch.float64 and (wide or weigh == "total"):
        c.dtype = torch.float32
    return function


def matmul(c):
    c.dtype = c.pick(*FLOATS, torch.int64)
    b, m = c.size("b", 1, 1, 3, later=(0, 2)), c.size("m", 1, 5, 25, 31, 270, later=(0, 1, 24, 50))
    k, n = c.size("k", 1, 7, 40, 300, later=(0, 260)), c.size("n", 1, 3, 17, 50, later=(0, 1, 33))
    turns = c.pick(False, "left", "right", "both")
    batch = c.pick((), (), (b,))
    shapes = (b, m, k), (*batch, k, n)
    flips = turns in ("left", "both"), turns in ("right", "both")
    left, right = ((*s[:-2], s[-1], s[-2]) if f else s for s, f in zip(shapes, flips, strict=True))
    lefts = c.tensor(*left), c.tensor(*left)
    rights = [c.tensor(*right, may_be_weight=True) for _ in range(2)]
    keep, bias = c.tensor(b, m, 1, dtype=torch.bool), c.tensor(n, may_be_weight=True)
    before = c.pick(None, None, "relu", "masked", "flipped", "right relu")
    after = c.pick(
        None, "bias", "same right", "same left", "two depths", "masked", "sums", "turned"
    )

    def function(x):
        a, other = (each(x).mT if flips[0] else each(x) for each in lefts)
        w, u = (each(x).mT if flips[1] else each(x) for each in rights)
        a = a.relu() if before == "relu" else a.flip(-1) if before == "flipped" else a
        a, w = a * keep(x) if before == "masked" else a, w.relu() if before == "right relu" else w
        y = {
            None: lambda: a @ w,
            "bias": lambda: (a @ w + bias(x)).relu(),
            "same right": lambda: torch.minimum(a @ w, other @ w),
            "same left": lambda: torch.maximum(a @ w, a @ u),
            "two depths": lambda: a[..., :5] @ u[..., :5, :] + a @ w,
            "masked": lambda: torch.where(keep(x), a @ w, bias(x)),
            "sums": lambda: a @ w + w.sum(-2, True) + a.sum(-1, True),
            "turned": lambda: (a @ w).permute(2, 0, 1) + 1,
        }[after]()
        return (y,)

    return function


def convolution(c):
    c.dtype = c.pick(*FLOATS)
    rank, groups, transposed = c.pick(1, 1, 2, 2, 3), c.pick(1, 1, 2, 5), c.pick(False, False, True)
    reads, gives = c.pick(1, 1, 3, 18), c.pick(1, 2, 9, 17)
    taps, strides, gaps, pads = (
        [c.pick(*options) for _ in range(rank)]
        for options in ((1, 2, 3, 4), (1, 1, 2, 3), (1, 1, 2), (0, 0, 1, 2))
    )
    lengths = (7, 9, 12, 37)[: 5 - rank]
    image = [c.size(f"s{n}", *lengths, later=(8, 21) * (rank < 3)) for n in range(rank)]
    x = c.tensor(c.size("b", 1, 2, later=(1, 3)), groups * reads, *image)
    sides = (groups * reads, gives) if transposed else (groups * gives, reads)
    w, bias = (c.tensor(*s, may_be_weight=True) for s in ((*sides, *taps), (groups * gives,)))
    behind = [c.pick(0, stride - 1) * transposed for stride in strides]
    before = c.pick(None, "exp", "flipped")
    after = c.pick(None, "relu", "twice", "fewer taps", "mean")

    def function(given):
        def convolved(a, weight):
            options = strides, pads, gaps, transposed, behind, groups
            return torch.convolution(a, weight, bias(given), *options)

        a = x(given)
        a = (a / 2).exp() if before == "exp" else a.flip(-1) if before == "flipped" else a
        y = convolved(a, w(given))
        if after == "fewer taps" and not transposed:
            return (convolved(a, w(given)[..., :1])[..., : y.shape[-1]] + y,)
        y = y + convolved(a.relu(), w(given)) if after == "twice" else y
        return (y.relu() if after == "relu" else y.mean(-1) if after == "mean" else y,)

    return function


def _rows(c, lengths):
    """A tensor with one long axis, a view of it, and that axis in the view."""
    shape = [c.size(name, 1, 3, 9, later=(1, 2, 17)) for name in "ab"[: c.pick(0, 1, 1, 2)]]
    shape.insert(axis := c.pick(*range(len(shape) + 1)), c.size("n", *lengths, later=lengths[1:]))
    x, view = c.tensor(*shape), c.pick(None, None, "flipped", "turned", "strided")

    def viewed(given):
        a = x(given)
        a = a.flip(axis) if view == "flipped" else a[..., ::2] if view == "strided" else a
        return a.movedim(axis, 0) if view == "turned" else a

    return viewed, 0 if view == "turned" else axis


def reduction(c):
    c.dtype, c.has_ties = c.pick(*FLOATS, *EXACT), c.pick(False, False, True)
    x, axis = _rows(c, (1, 7, 33, 300, 4200))
    kinds = ["sum", "all axes", "extremes", "position", "any", "three lengths"]
    floats = ["softmax", "norm", "total", "shared"] * 2
    kind = c.pick(*kinds, *floats) if c.dtype.is_floating_point else c.pick(*kinds)

    def function(given):
        a = x(given)
        head = a.movedim(axis, 0)[:5].movedim(0, axis)
        return {
            "sum": lambda: (a.sum(axis),),
            "all axes": lambda: (a.sum(), a.amax()),
            "extremes": lambda: (a.amax(axis), a.amin(axis)),
            "position": lambda: a.max(axis),
            "any": lambda: ((a > 0).any(axis), (a == a.amax(axis, True)).sum(axis)),
            "three lengths": lambda: (head.sum(axis) + a.sum(axis) + head.amax(axis),),
            "softmax": lambda: (a.softmax(axis),),
            "norm": lambda: ((a - a.mean(axis, True)) / (a.var(axis, False, True) + 1).sqrt(),),
            "total": lambda: (a.logsumexp(axis),),
            "shared": lambda: (
                head.tanh().sum(axis) * head.tanh().amax(axis) + a.tanh().sum(axis),
            ),
        }[kind]()

    return function


def ordering(c):
    c.dtype, c.has_ties = c.pick(*FLOATS, *EXACT[:-1]), c.pick(False, True)
    x, axis = _rows(c, (1, 7, 257, 600, 1100))
    kind = c.pick("sort", "top", "sums", "products", "extremes", "search", "scatter")
    falls, how = c.pick(False, True), c.pick("sum", "amax", "amin")

    def function(given):
        a = x(given)
        if kind == "search":
            rows = a.movedim(axis, -1).nan_to_num().contiguous()
            return (torch.searchsorted(rows.sort().values, rows, right=falls),)
        if kind == "scatter":
            places = a.nan_to_num(0, 0, 0).long() % a.shape[axis]
            wide = a.double() if a.is_floating_point() else a
            return (wide.scatter_reduce(axis, places, wide, how),)
        return {
            "sort": lambda: a.sort(dim=axis, descending=falls, stable=True),
            "top": lambda: (a.topk(min(3, c.sizes["n"] // 2), axis, falls).values,),
            "sums": lambda: (a.cumsum(axis),),
            "products": lambda: (((a > -1) * (5.0 if falls else 1.0)).cumprod(axis),),
            "extremes": lambda: (a.cummax(axis) if falls else a.cummin(axis))[:1],
        }[kind]()

    return function


def recurrence(c):
    c.dtype = c.pick(torch.float32, torch.float32, torch.float64)
    t, b = c.size("t", 16, 21, later=(1, 40)), c.size("b", 1, 2, later=(1, 3))
    k, v = c.size("k", 1, 4, 9), c.size("v", 1, 5, 40)
    keys, values, gates = c.tensor(b, t, k), c.tensor(b, t, v), c.tensor(b, t, c.pick(1, k))
    start = c.tensor(b, k, v)
    update, read = (
        c.pick("add", "add", "delta", "max", "tanh"),
        c.pick("sum", "matmul", "norm", "all"),
    )
    is_filled, backwards = c.pick(False, True), c.pick(False, False, True)

    def function(x):
        key, value, decay, state = keys(x).tanh() / keys(x).shape[2], values(x), gates(x), start(x)
        out, outputs, length = torch.zeros_like(value), [], value.shape[1]
        for at in range(length - 1, -1, -1) if backwards else range(length):
            own, state = key[:, at, :, None], state * decay[:, at, :, None].sigmoid()
            new = value[:, at, None] - ((state * own).sum(1, True) if update == "delta" else 0)
            state = state.maximum(own * new) if update == "max" else state + own * new
            state = state.tanh() if update == "tanh" else state
            y = (own.mT @ state)[:, 0] if read == "matmul" else (own * state).sum(1)
            y = y * (y.square().mean(-1, True) + 1).rsqrt() if read == "norm" else y
            if is_filled:
                out[:, at] = y
            else:
                outputs.append(state if read == "all" else y)
        return out if is_filled else torch.stack(outputs, 1).cos().sum(2), state

    return function


DRAWERS = (attention, matmul, convolution, reduction, ordering, recurrence)
