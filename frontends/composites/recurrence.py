"""Recurrences over time. The ops of one step become the body of one kernel's loop."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from xdsl.ir import SSAValue

from meshloom.core.bounds import Axis, typical, typical_points
from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError
from meshloom.core.naming import Namer
from meshloom.core.precision import Rule
from meshloom.core.sizes import Size, ceildiv, has_variables, minimum, product, var
from meshloom.dialects.relax.defined import Definition
from meshloom.dialects.relax.operator import NEVER, producer
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.axes import batched, parallel_axes
from meshloom.dialects.tir.builder import KernelBuilder, axes_over
from meshloom.dialects.tir.kernel import Block, Kernel, Loop, Statement, blocks
from meshloom.dialects.tir.terms import Buffer, Load, apply, const, detached, select, widen
from meshloom.frontends.composites.indexing import checked
from meshloom.frontends.composites.shapes import concat, flip
from meshloom.frontends.graph import Graph, Value, Written

Step: TypeAlias = Callable[[Size, list[Value]], tuple[Sequence[Value], Sequence[Value]]]
"""From a step's number and the state before it, to the state after it and the step's outputs."""

LONG, MOST_UNROLLED = 16, 1024
"""A loop of a fixed length is unrolled below the first, and if it is heavy, up to the second."""

_OWN_GRADIENT = frozenset(
    {"cotangent", "own_backward", "max", "min", "max_pool", "adaptive_max_pool", "attention"}
    | {"scatter", "scatter_min", "scatter_max"}
)
"""Their gradients, as at ties, are not those of their kernels' statements one by one."""

_CHUNK, _FEW_ROWS = 512, 64
"""With fewer rows than these, an associative scan works on its chunks side by side."""

_LIGHT, _PASSES = 1 << 14, 4
"""The points of a light step in one program, and the points that it has for each of its state."""


class HeavyStepError(ModelError):
    """A step would be much faster in kernels of its own."""


def _call(graph: Graph, name: str, kernel: Kernel, operands: Sequence[Value]) -> list[Value]:
    return graph.call(Definition(name, lambda *_: kernel, Rule(NEVER)), operands, {})


def element(x: Value, at: Size) -> Value:
    """The slice at one position of the first dimension."""
    return x.slice(0, at, 1).reshape(x.shape[1:])


def overwritten(x: Value, values: Value, axis: int, start: Size) -> Value:
    """`x` with a slice replaced, at a start that depends on the step."""
    old, new = Buffer("x", x.shape, x.dtype), Buffer("values", values.shape, x.dtype)
    k, (axes, i) = KernelBuilder([old, new]), axes_over(values.shape)
    out = k.compute(x.shape, old.__getitem__)
    k.add(Block(axes, out[resized(i, axis, start + i[axis])], new[i]))
    return _call(x.graph, "overwrite", k.finish(out), [x, values])[0]


def _copy(source: Buffer, target: Buffer, *row: Size) -> Block:
    axes, i = axes_over(source.shape)
    return Block(axes, target[(*row, *i)], source[i])


def _expect_inlinable(op: Written, is_differentiated: bool) -> None:
    if is_differentiated and op.is_operator and op.name in _OWN_GRADIENT:
        raise ModelError(f"the gradient of {op.name} cannot be taken inside a loop")
    if op.kernel.is_in_place:
        raise ModelError("a step updates state in place; carry it, and update it after the loop")
    if any(has_variables(size) for value in op.results for size in spec_of(value).shape):
        raise ModelError("the shape of a tensor changes from step to step")


def _with_its_gradient(op: Written) -> Kernel:
    """Inside a loop, only the terms say what an op's gradient is."""
    if not (op.is_operator and op.name in ("detach", "relu")):
        return op.kernel
    (block,), (x, *others) = op.kernel.blocks, op.kernel.inputs
    at, zero = block.target.index, const(0, x.dtype)
    if op.name == "relu":
        stand_in = select(apply("le", widen(x[at]), 0), zero, x[at])
    else:
        stand_in = others[0][at] if others else zero
    return replace(op.kernel, body=(replace(block, value=detached(block.value, stand_in)),))


def _unchecked(op: Written) -> Iterator[tuple[SSAValue, Size | None]]:
    """Its indices, each with their bound, and its integer divisors. The passes that have them
    checked see only the loop's kernel.
    """
    operands = dict(zip(op.kernel.inputs, op.operands, strict=True)) if op.is_operator else {}
    for access in (a for block in op.kernel.blocks for a in (*block.reads, block.target)):
        for entry, bound in zip(access.index, access.buffer.shape, strict=True):
            if isinstance(entry, Load) and entry.buffer in operands:
                yield operands[entry.buffer], bound
    if op.is_operator and op.name == "floor_divide":
        divisor = producer(op.operands[1], "constant")
        if divisor is None or 0 in divisor.options["values"]:
            yield op.operands[1], None


def _check(stacked: Value, bound: Size | None) -> Value:
    """True, by way of an op that uses the values of all steps as each step has used its own."""
    if bound is None:
        found = abs(stacked.like(1).apply("floor_divide", stacked))
    else:
        found = checked(stacked, bound)
    return stacked.graph.emit("min", found, axes=tuple(range(found.rank))) >= 0


def _needed(
    ops: Sequence[Written], following: dict[SSAValue, SSAValue], *roots: SSAValue
) -> set[SSAValue]:
    """The values that the roots come from, in this step and in earlier ones."""
    sources = {result: op.operands for op in ops for result in op.results}
    found, pending = set[SSAValue](), list(roots)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += [following[value]] if value in following else sources.get(value, ())
    return found


class _Writer:
    """The buffers of a recurrence's kernel. A value that the step does not make is an input."""

    def __init__(self) -> None:
        self.name = Namer()
        self.inputs: dict[SSAValue, Buffer] = {}
        self.made: dict[SSAValue, Buffer] = {}
        self.temporary: list[Buffer] = []

    def new(self, name: str, spec: Spec) -> Buffer:
        return Buffer(self.name(name), *spec)

    def read(self, value: SSAValue) -> Buffer:
        if value not in self.made and value not in self.inputs:
            self.inputs[value] = self.new(value.name_hint or "x", spec_of(value))
        return self.made.get(value) or self.inputs[value]

    def local(self, name: str, spec: Spec) -> Buffer:
        self.temporary.append(self.new(name, spec))
        return self.temporary[-1]

    def inlined(self, op: Written, kernel: Kernel) -> tuple[Statement, ...]:
        wired = dict(zip(kernel.inputs, map(self.read, op.operands), strict=True))
        wired |= {b: self.local(op.name, b.spec) for b in (*kernel.outputs, *kernel.scratch)}
        wired |= {b: self.new(b.name, b.spec) for b in kernel.buffers if b not in wired}
        self.made.update(zip(op.results, map(wired.__getitem__, kernel.outputs), strict=True))
        return kernel.with_buffers(wired).body

    def updates(self, following: dict[SSAValue, SSAValue]) -> list[Block]:
        """A state that becomes another is copied first, since that may be overwritten."""
        early, late = [], []
        for old, new in following.items():
            source = self.read(new)
            if new in following:
                early.append(_copy(source, kept := self.local("kept", source.spec)))
                source = kept
            late.append(_copy(source, self.made[old]))
        return early + late


def recur(
    graph: Graph,
    length: Size,
    initial: Sequence[Value],
    step: Step,
    wanted: Collection[int] | None = None,
    *,
    chunk: int | None = None,
    only_if_light: bool = False,
) -> list[Value]:
    """The final state, and then each output of the steps, stacked along a new first dimension.
    Of those, it gives and computes only the `wanted` positions.

    With `chunk`, each run of that many steps has a state of its own, so the initial and the final
    state have a first dimension for the runs. With `only_if_light`, it refuses a step that would
    be much faster in kernels of its own, as one that multiplies large matrices would.
    """
    depth = len(graph.assumptions.steps)
    time = Axis(var(f"step{depth or ''}"), minimum(chunk, length) if chunk else length)
    runs = Axis(var(f"run{depth or ''}"), ceildiv(length, chunk or 1))
    at = runs.var * chunk + time.var if chunk else time.var
    specs = [Spec(x.shape[bool(chunk) :], x.dtype) for x in initial]
    with graph.stepping((runs, time) if chunk else (time,), specs) as (state, ops):
        after, outputs = step(at, state)
        after = [_like(new, old) for new, old in zip(after, state, strict=True)]
    for op in ops:
        if op.name == "own_backward":
            _expect_inlinable(op, graph.is_differentiated)
    results = [*state, *outputs]
    chosen = range(len(results)) if wanted is None else sorted(wanted)
    if not chosen:
        return []
    following = {old.ssa: new.ssa for old, new in zip(state, after, strict=True)}
    needed = _needed(ops, following, *(results[n].ssa for n in chosen))
    k, steps = _Writer(), [op for op in ops if not needed.isdisjoint(op.results)]
    carried = [(old.ssa, x) for old, x in zip(state, initial, strict=True) if old.ssa in needed]
    held = {old: k.new("state", spec_of(old)) for old, _ in carried}
    first = [k.new("initial", buffer.spec) for buffer in held.values()]
    k.made |= held
    body: list[Statement] = []
    for op in steps:
        _expect_inlinable(op, graph.is_differentiated)
        body += k.inlined(op, _with_its_gradient(op) if graph.is_differentiated else op.kernel)
    stored, last = list[Buffer](), list[Block]()
    checks = dict.fromkeys(each for op in steps for each in _unchecked(op))
    given = [(results[n].ssa, n < len(state)) for n in chosen] + [(x, False) for x, _ in checks]
    for value, is_state in given:
        source = k.read(value)
        if is_state:
            last.append(_copy(source, k.new("final", source.spec)))
        else:
            stored.append(k.new("out", Spec((length, *source.shape), source.dtype)))
            body.append(_copy(source, stored[-1], at))
    body += k.updates({old: following[old] for old in held})
    finals, loop = [block.buffer for block in last], Loop((time,), (*body,), (*k.temporary,))
    kernel = Kernel(
        (*first, *k.inputs.values()),
        (*finals, *stored),
        (*map(_copy, first, held.values()), loop, *last),
        (*held.values(),),
    )
    if only_if_light and not _is_light(kernel, loop):
        raise HeavyStepError("a step does too much work for one program")
    if chunk:
        own = (b for b in kernel.buffers if b not in (*k.inputs.values(), *stored))
        kernel = batched(kernel, runs, list(own))
    operands = [*(x for _, x in carried), *(Value(graph, value) for value in k.inputs)]
    made = _call(graph, "recurrence", kernel, operands)
    found = made[: len(chosen)]
    # An op that no result depends on would be dropped, and its check with it.
    for stacked, (_, bound) in zip(made[len(chosen) :], checks, strict=True):
        is_checked = _check(stacked, bound)
        found = [x.where(is_checked, 0) for x in found]
    return found


def rolled(
    graph: Graph, length: Size, initial: Sequence[Value], step: Step, is_reversed: bool = False
) -> list[Value] | None:
    """What `recur` gives, unless the loop is better `unrolled`. With `is_reversed`, it takes the
    steps from the last to the first, and each output still has the place of its step's number.
    """
    can_unroll = isinstance(length, int) and 0 < length <= MOST_UNROLLED
    if isinstance(length, int) and 0 < length < LONG:
        return None

    def turned(at: Size, state: list[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        return step(length - 1 - at if is_reversed else at, state)

    try:
        found = recur(graph, length, initial, turned, only_if_light=can_unroll)
    except HeavyStepError:
        return None
    return [flip(x, 0) if is_reversed and n >= len(initial) else x for n, x in enumerate(found)]


def unrolled(
    length: Size, initial: Sequence[Value], step: Step, is_reversed: bool = False
) -> list[Value]:
    """The same results, from the ops of each step."""
    assert isinstance(length, int)
    state, outputs = initial, {}
    for at in range(length)[:: -1 if is_reversed else 1]:
        state, outputs[at] = step(at, list(state))
    columns = zip(*map(outputs.get, range(length)), strict=True)
    return [*state, *(concat([x.reshape((1, *x.shape)) for x in xs], 0) for xs in columns)]


def _like(new: Value, old: Value) -> Value:
    example = old.graph.assumptions.example
    if (new.dtype, [*map(example, new.shape)]) != (old.dtype, [*map(example, old.shape)]):
        raise ModelError(
            f"the state <{spec_of(old.ssa)}> becomes <{spec_of(new.ssa)}> in a step; "
            "it must keep its shape and type"
        )
    return new.fit(old.shape)


def _is_light(kernel: Kernel, loop: Loop) -> bool:
    """Whether a step is a few passes over the state, of which each program can hold its part."""
    # A result that is filled step by step is carried too, but fusion removes its copies.
    filled = {b.buffer.shape for b in blocks(loop.body) if not b.defines_buffer}
    sizes = (
        typical_points(b.axes)
        for b in blocks(loop.body)
        if b.reduce or b.buffer.shape not in filled
    )
    heaviest, private = max(sizes, default=0), frozenset(kernel.buffers) - {*kernel.parameters}
    rows = typical(product(axis.extent for axis in parallel_axes(kernel.body, private)))
    state = sum(typical(product(b.shape)) for b in kernel.scratch if b.shape not in filled)
    return heaviest <= _LIGHT or heaviest <= min(_PASSES * state, _LIGHT * rows)


def scan(
    initial: Sequence[Value],
    xs: Sequence[Value],
    step: Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]],
    wanted: Collection[int] | None = None,
) -> list[Value]:
    """A recurrence whose step takes the state, and a slice of each of `xs` along dimension 0."""
    length = xs[0].shape[0]
    xs = [x.fit((length, *x.shape[1:])) for x in xs]

    def sliced(at: Size, state: list[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        return step(state, [element(x, at) for x in xs])

    return recur(xs[0].graph, length, initial, sliced, wanted)


def associative_scan(
    xs: Sequence[Value],
    combine: Callable[[list[Value], list[Value]], Sequence[Value]],
    wanted: Collection[int] | None = None,
    *,
    may_divide: bool = True,
) -> list[Value]:
    """The running results along dimension 0. `combine` takes the earlier operands first."""
    graph, length, count = xs[0].graph, xs[0].shape[0], len(xs)
    xs = [x.fit((length, *x.shape[1:])) for x in xs]
    stacks = [count + n for n in (range(count) if wanted is None else wanted)]

    def restarting(period: int | None) -> Step:
        def step(at: Size, state: list[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
            items = [element(x, at) for x in xs]
            is_first = graph.tensor(at % period if period else at, DType.I64).equals(0)
            pairs = zip(items, combine(state, items), strict=True)
            running = [item.where(is_first, _like(both, item)) for item, both in pairs]
            return running, running

        return step

    def zeros(*leading: Size) -> list[Value]:
        return [x.like(0).broadcast((*leading, *x.shape[1:])) for x in xs]

    is_wide = max(typical(product(x.shape[1:])) for x in xs) >= _FEW_ROWS
    if is_wide or not may_divide or graph.assumptions.proves(2 * _CHUNK - length):
        return recur(graph, length, zeros(), restarting(None), stacks)
    runs = ceildiv(length, _CHUNK)
    totals = recur(graph, length, zeros(runs), restarting(_CHUNK), range(count), chunk=_CHUNK)
    pairs = zip(zeros(1), associative_scan(totals, combine, may_divide=False), strict=True)
    before = [graph.emit("concat", *pair, axis=0).slice(0, 0, runs) for pair in pairs]
    return recur(graph, length, before, restarting(None), stacks, chunk=_CHUNK)
