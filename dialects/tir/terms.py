"""Scalar computations as immutable expression graphs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy)
import numpy as np

from meshloom.core.bounds import Ranges, is_nonnegative
from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError
from meshloom.core.sizes import Expr, Shape, Size, from_terms, leaves, substitute, terms
from meshloom.dialects.syntax import Spec

COMPARISONS = ("eq", "ne", "lt", "le")
SHIFTS = ("shl", "shr")
"""The amount counts modulo the type's width in bits, and "shr" keeps the sign."""

COMBINERS = {"sum": "add", "prod": "mul", "min": "min", "max": "max"}
"""Each reduction, and the operation that it repeats."""
BITCASTS = {(DType.I16, DType.F16), (DType.F32, DType.I32), (DType.F64, DType.I64)}
"""The types between which the same bits can pass, from the first to the second."""

_instances: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()


class Interned(type):
    """Makes equal instances one object, so that comparing and hashing a graph takes one step."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        # Most are made again and again, and finding one is several times as quick as making it.
        if not kwargs and cls is not Const and (known := _instances.get((cls, *args))) is not None:
            return known
        made = super().__call__(*args, **kwargs)
        # By their text, 0.0 differs from -0.0, and NaN equals itself.
        fields = [repr(value) if type(value) is float else value for value in vars(made).values()]
        return _instances.setdefault((cls, *fields), made)


@dataclass(frozen=True, eq=False)
class Buffer(metaclass=Interned):
    name: str
    shape: Shape
    dtype: DType

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    def __getitem__(self, index: Subscript | Size | Term) -> Load:
        return Load(self.dtype, self, index if isinstance(index, tuple) else (index,))


@dataclass(frozen=True, eq=False)
class Term(metaclass=Interned):
    """A scalar. Python's arithmetic operators build larger terms; `==` compares structure."""

    dtype: DType

    @property
    def operands(self) -> tuple[Term, ...]:
        return ()

    @cached_property
    def _below(self) -> list[Term]:
        """The rest of its `walk`. Passes walk the same few terms again and again."""
        return _in_postorder(self.operands)

    @cached_property
    def leaves(self) -> frozenset[Expr]:
        """The variables, symbols and ranks on which the value depends."""
        found = frozenset[Expr]().union(*(operand.leaves for operand in self.operands))
        match self:
            case Index(_, size):
                return leaves(size)
            case Load(_, _, index):
                return found | leaves(*sizes_in(index))
            case Reduce(_, _, axes, _):
                return (found | leaves(*(a.extent for a in axes))) - {a.var for a in axes}
        return found

    def __add__(self, other: Term | float) -> Term:
        return apply("add", self, other)

    def __sub__(self, other: Term | float) -> Term:
        return apply("sub", self, other)

    def __mul__(self, other: Term | float) -> Term:
        return apply("mul", self, other)

    def __truediv__(self, other: Term | float) -> Term:
        return apply("div", self, other)

    def __neg__(self) -> Term:
        return apply("neg", self) if self.dtype.is_float else apply("sub", 0, self)


Subscript: TypeAlias = "tuple[Size | Term, ...]"
"""An entry that is a `Term` depends on data."""


@dataclass(frozen=True, eq=False)
class Const(Term):
    value: float


@dataclass(frozen=True, eq=False)
class Index(Term):
    """A size or an index used as a value."""

    size: Size


@dataclass(frozen=True, eq=False)
class Load(Term):
    """An element of a buffer, or zero if the index lies outside it."""

    buffer: Buffer
    index: Subscript

    @cached_property
    def operands(self) -> tuple[Term, ...]:
        return tuple(entry for entry in self.index if isinstance(entry, Term))


@dataclass(frozen=True, eq=False)
class Apply(Term):
    op: str
    args: tuple[Term, ...]

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class Reduce(Term):
    """A reduction inside a term. Analyses use it; in the IR each is a block of its own."""

    combiner: str
    axes: Ranges
    body: Term

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.body,)


def sizes_in(index: Subscript) -> list[Size]:
    return [entry for entry in index if not isinstance(entry, Term)]


def const(value: float, dtype: DType) -> Const:
    return _const(value, dtype, value == 0 and math.copysign(1, value) < 0)


@lru_cache(maxsize=1 << 12, typed=True)
def _const(value: float, dtype: DType, is_negative_zero: bool) -> Const:
    """The cache would take -0.0 for 0.0, were it not for the last argument."""
    if isinstance(value, int) and not dtype.is_float and not -(1 << 63) <= value < 1 << 64:
        raise CompileError(f"the integer {value} does not fit in 64 bits")
    with np.errstate(over="ignore"):
        return Const(dtype, np.array(value).astype(dtype.library_name).item())


def index_value(size: Size) -> Term:
    return const(size, DType.I64) if isinstance(size, int) else Index(DType.I64, size)


def identity(combiner: str, dtype: DType) -> Const:
    """The value that leaves any other unchanged when they are combined."""
    least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return const({"sum": 0, "prod": 1, "min": greatest, "max": least}[combiner], dtype)


def for_dtype(op: str, dtype: DType) -> str:
    """On booleans, arithmetic is logic."""
    logic = {"add": "or", "max": "or", "mul": "and", "min": "and"}
    return logic.get(op, op) if dtype is DType.BOOL else op


def apply(op: str, *args: Term | float) -> Term:
    """A Python number takes the type of the term beside it."""
    dtype = next(arg.dtype for arg in args if isinstance(arg, Term))
    typed = tuple(arg if isinstance(arg, Term) else const(arg, dtype) for arg in args)
    if dtype is DType.U8:
        # The operations on integers are the signed ones.
        wide = apply(op, *(cast(arg, DType.I32) for arg in typed))
        return wide if op in COMPARISONS else cast(wide, dtype)
    op = for_dtype(op, dtype)
    if op in ("mul", "div") and typed[1] is const(1, dtype):
        return typed[0]
    return Apply(DType.BOOL if op in COMPARISONS else dtype, op, typed)


def is_exact(source: DType, target: DType) -> bool:
    """Whether converting from `source` to `target` keeps every value."""
    return source in (target, DType.BOOL) or (
        source.is_float == target.is_float and source.itemsize < target.itemsize
    )


def cast(term: Term, dtype: DType) -> Term:
    if term.dtype is dtype:
        return term
    if dtype is DType.BOOL:
        return apply("ne", term, 0)
    if isinstance(term, Const) and (dtype.is_float or not term.dtype.is_float):
        return const(term.value, dtype)
    if isinstance(term, Apply) and term.op == "cast" and is_exact(term.args[0].dtype, term.dtype):
        return cast(term.args[0], dtype)
    return Apply(dtype, "cast", (term,))


def bitcast(term: Term, dtype: DType) -> Term:
    """The same bits, in a type of the same width."""
    return Apply(dtype, "bitcast", (term,))


def detached(term: Term, stand_in: Term) -> Term:
    """The value of `term`, with the gradient of `stand_in`."""
    return cast(apply("detach", widen(term), widen(stand_in)), term.dtype)


def dot_of_halves(left: Term, right: Term) -> Term:
    """Each i32 holds two signed 16-bit numbers. This is the sum of their two products."""
    low = [apply("shr", apply("shl", each, 16), 16) for each in (left, right)]
    return low[0] * low[1] + apply("shr", left, 16) * apply("shr", right, 16)


def widen(term: Term) -> Term:
    return cast(term, term.dtype.wide)


def unwidened(term: Term) -> Term:
    """The 16-bit float that this term only widens, or else the term."""
    if isinstance(term, Apply) and term.op == "cast" and term.args[0].dtype.is_narrow:
        return term.args[0] if term.dtype is DType.F32 else term
    return term


def select(condition: Term, then: Term, otherwise: Term) -> Term:
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    if isinstance(then, Apply) and then.op == "select" and then.args[0] is condition:
        then = then.args[1]
    if isinstance(otherwise, Apply) and otherwise.op == "select" and otherwise.args[0] is condition:
        otherwise = otherwise.args[2]
    return Apply(then.dtype, "select", (condition, then, otherwise))


def also_storing(value: Term, target: Term, other: Term) -> Term:
    """The value, in a nest that stores `other` at `target` too. The IR has a block for each."""
    return Apply(value.dtype, "also", (value, target, other))


def is_less(left: Size, right: Size, ranges: Ranges = ()) -> Term:
    """`left < right`, in one form for all equal comparisons, and constant if `ranges` decide it."""
    if is_nonnegative(right - left - 1, ranges) or is_nonnegative(left - right, ranges):
        return const(is_nonnegative(right - left - 1, ranges), DType.BOOL)
    positive = from_terms(term for term in terms(left - right) if term[1] > 0)
    return apply("lt", index_value(positive), index_value(positive - (left - right)))


def walk(*roots: Term) -> Iterator[Term]:
    """Each distinct term once, after its operands."""
    return chain(roots[0]._below, roots) if len(roots) == 1 else iter(_in_postorder(roots))


def _in_postorder(roots: tuple[Term, ...]) -> list[Term]:
    found: list[Term] = []
    seen: set[Term] = set()
    path: list[Term] = []
    waiting = [iter(roots)]
    while waiting:
        for term in waiting[-1]:
            if term not in seen:
                seen.add(term)
                if operands := term.operands:
                    path.append(term)
                    waiting.append(iter(operands))
                    break
                found.append(term)
        else:
            waiting.pop()
            if path:
                found.append(path.pop())
    return found


def loads(*roots: Term) -> list[Load]:
    return [term for term in walk(*roots) if isinstance(term, Load)]


def reductions(*roots: Term) -> list[Reduce]:
    return [term for term in walk(*roots) if isinstance(term, Reduce)]


def with_operands(term: Term, new: Callable[[Term], Term]) -> Term:
    """The term rebuilt on `new(operand)` for each of its operands."""
    old = term.operands
    return term if not old or old == (args := tuple(map(new, old))) else _rebuilt(term, args)


@lru_cache(maxsize=1 << 16)
def _rebuilt(term: Term, args: tuple[Term, ...]) -> Term:
    match term:
        case Load(_, buffer, index):
            data = iter(args)
            return buffer[tuple(next(data) if isinstance(e, Term) else e for e in index)]
        case Apply(dtype, "cast"):
            return cast(args[0], dtype)
        case Apply(dtype, "bitcast"):
            return bitcast(args[0], dtype)
        case Apply(_, "also"):
            return also_storing(*args)
        case Apply(_, "select"):
            return select(*args)
        case Apply(_, op):
            return apply(op, *args)
        case Reduce(dtype, combiner, axes):
            return Reduce(dtype, combiner, axes, args[0])
    return term


def transform(root: Term, rewrite: Callable[[Term], Term]) -> Term:
    """Applies `rewrite` to every term, operands first."""
    done: dict[Term, Term] = {}
    for term in walk(root):
        done[term] = rewrite(with_operands(term, done.__getitem__))
    return done[root]


def replace_terms(root: Term, replacements: Mapping[Term, Term]) -> Term:
    """Replaces the outermost occurrences of the given terms."""
    done = dict(replacements)
    for term in walk(root):
        if term not in done:
            done[term] = with_operands(term, done.__getitem__)
    return done[root]


def map_subscript(index: Subscript, rewrite: Callable[[Size], Size]) -> Subscript:
    return tuple([entry if isinstance(entry, Term) else rewrite(entry) for entry in index])


def map_sizes(term: Term, rewrite: Callable[[Size], Size]) -> Term:
    """Rewrites the sizes that the term itself holds, and not those of its operands."""
    if isinstance(term, Load):
        index = map_subscript(term.index, rewrite)
        return term if index == term.index else term.buffer[index]
    return index_value(rewrite(term.size)) if isinstance(term, Index) else term


def substitute_term(root: Term, values: Mapping[Expr, Size]) -> Term:
    """Replaces free variables. No value may use a variable that a `Reduce` in `root` binds."""
    used = tuple((name, values[name]) for name in root.leaves if name in values)
    return _substituted(root, used) if any(name is not value for name, value in used) else root


@lru_cache(maxsize=1 << 14)
def _substituted(root: Term, pairs: tuple[tuple[Expr, Size], ...]) -> Term:
    values, done = dict(pairs), dict[Term, Term]()
    for term in walk(root):
        if term.leaves.isdisjoint(values):
            done[term] = term
        elif isinstance(term, Reduce):
            free = {name: values[name] for name in term.leaves if name in values}
            done[term] = Reduce(
                term.dtype, term.combiner, term.axes, substitute_term(term.body, free)
            )
        else:
            rebuilt = with_operands(term, done.__getitem__)
            own = isinstance(term, Index | Load)
            done[term] = map_sizes(rebuilt, lambda s: substitute(s, values)) if own else rebuilt
    return done[root]
