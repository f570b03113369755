"""Sizes and indices as canonical integer polynomials.

A `Size` is an `int` or an `Expr`. Arithmetic returns an `int` whenever the result is constant, and
polynomials that are equal term by term compare equal.
"""

from __future__ import annotations

import ast
import keyword
import math
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, TypeAlias
from weakref import WeakValueDictionary

from meshloom.core.errors import CompileError

MAX_TERMS = 512


@dataclass(frozen=True)
class Leaf:
    """A name in a polynomial. Every leaf is non-negative.

    A `symbol` is a size fixed for one call, a `var` is an axis or loop variable of a kernel, and a
    `rank` is the worker's coordinate on the mesh axis `name`, which has `workers` workers.
    """

    kind: Literal["symbol", "var", "rank"]
    name: str
    workers: int = 0

    @cached_property
    def key(self) -> str:
        return f"{self.kind}:{self.name}:{self.workers}"


@dataclass(frozen=True)
class Call:
    """`floordiv`, `mod`, `min` or `max` of two sizes, where it does not simplify."""

    function: str
    left: Size
    right: Size

    @cached_property
    def key(self) -> str:
        return f"~{self.function}({_key(self.left)},{_key(self.right)})"


Atom: TypeAlias = Leaf | Call
Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial that is not constant. Build one from `symbol`, `var` or `rank`.

    Equal polynomials are one object, so comparing and hashing them runs no Python.
    """

    terms: tuple[tuple[Monomial, int], ...]
    key: str

    def __new__(cls, terms: tuple[tuple[Monomial, int], ...]) -> Expr:
        key = "+".join([f"{c}*{_monomial_key(monomial)}" for monomial, c in terms])
        if (known := _EXPRS.get(key)) is not None:
            return known
        made = super().__new__(cls)
        made.terms, made.key = terms, key
        with _INTERNING:
            return _EXPRS.setdefault(key, made)

    def __reduce__(self) -> tuple[type[Expr], tuple[object]]:
        return Expr, (self.terms,)

    def __repr__(self) -> str:
        return format_size(self)

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, _SIZES) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, _SIZES) else NotImplemented

    def __radd__(self, other: int) -> Size:
        return self + other

    def __rmul__(self, other: int) -> Size:
        return self * other

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return _mod(self, other)

    def __rmod__(self, other: int) -> Size:
        return _mod(other, self)

    @cached_property
    def atom(self) -> Atom | None:
        """The atom that this polynomial is, if it is nothing more."""
        (monomial, coefficient), *others = self.terms
        return monomial[0] if not others and coefficient == 1 and len(monomial) == 1 else None

    @property
    def leaf(self) -> Leaf:
        """The leaf of an expression that is known to be one."""
        assert isinstance(self.atom, Leaf)
        return self.atom

    @cached_property
    def leaves(self) -> frozenset[Expr]:
        found: set[Expr] = set()
        for atom in atoms(self):
            found |= {of(atom)} if isinstance(atom, Leaf) else leaves(atom.left, atom.right)
        return frozenset(found)


_EXPRS = WeakValueDictionary[str, Expr]()
_INTERNING = threading.RLock()
_SIZES = int, Expr

Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


def _key(size: Size) -> str:
    return size.key if isinstance(size, Expr) else str(size)


def _monomial_key(monomial: Monomial) -> str:
    return "*".join([atom.key for atom in monomial]) or "~~"


# A model's layers repeat the same arithmetic, so its results are remembered.
_remembered = lru_cache(maxsize=1 << 16, typed=True)


@_remembered
def _add(left: Expr, right: Size) -> Size:
    return from_terms((*left.terms, *terms(right)))


@_remembered
def _multiply(left: Expr, right: Size) -> Size:
    return from_terms(
        (tuple(sorted(m + n, key=lambda atom: atom.key)), c * d)
        for m, c in left.terms
        for n, d in terms(right)
    )


@_remembered
def of(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def symbol(name: str) -> Expr:
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise CompileError(f'"{name}" cannot name a size: use ASCII letters, digits and "_"')
    return of(Leaf("symbol", name))


def var(name: str) -> Expr:
    return of(Leaf("var", name))


def rank(axis: str, workers: int) -> Size:
    return of(Leaf("rank", axis, workers)) if workers > 1 else 0


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Expr) else (((), size),)


def from_terms(items: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in items:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = sorted(((m, c) for m, c in sums.items() if c), key=lambda term: _monomial_key(term[0]))
    return Expr(tuple(kept)) if any(m for m, _ in kept) else sums.get((), 0)


def atoms(size: Size) -> list[Atom]:
    """The factors of the polynomial's terms, without looking inside calls."""
    return list(dict.fromkeys(atom for monomial, _ in terms(size) for atom in monomial))


def leaves(*sizes: Size) -> frozenset[Expr]:
    return frozenset().union(*(size.leaves for size in sizes if isinstance(size, Expr)))


def has_variables(size: Size) -> bool:
    """Whether it depends on an axis or a loop."""
    return any(name.leaf.kind == "var" for name in leaves(size))


def in_order(names: Iterable[Expr]) -> tuple[Expr, ...]:
    """A set of leaves in an order that is the same in every process."""
    return tuple(sorted(names, key=_key))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return from_terms(term for size in sizes for term in terms(size))


def ceildiv(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def power_of_two(count: int) -> int:
    """The least that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def linear_in(size: Size, atom: Expr) -> tuple[Size, Size] | None:
    """`(scale, rest)` with `size == scale * atom + rest`, unless `atom` has a higher power."""
    if any(monomial.count(atom.atom) > 1 for monomial, _ in terms(size)):
        return None
    scale = from_terms(
        (tuple(a for a in m if a != atom.atom), c) for m, c in terms(size) if atom.atom in m
    )
    return scale, size - scale * atom


def _divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a remainder with `size == quotient * divisor + remainder`."""
    if divisor == 0:
        raise ZeroDivisionError
    lead, scale = max(terms(divisor), key=lambda term: len(term[0]))
    quotient = []
    for monomial, coefficient in terms(size):
        if not Counter(lead) - Counter(monomial):
            times = coefficient // scale
            if monomial and coefficient % scale and times < 0:
                times += 1
            quotient.append((tuple((Counter(monomial) - Counter(lead)).elements()), times))
    whole = from_terms(quotient)
    remainder = size - whole * divisor
    return (whole, remainder) if len(terms(divisor)) == 1 or remainder == 0 else (0, size)


def _is_reduced(remainder: Size, divisor: Size) -> bool:
    if isinstance(remainder, int):
        return remainder == 0 or isinstance(divisor, int)
    atom = remainder.atom
    return isinstance(atom, Leaf) and isinstance(divisor, int) and 0 < atom.workers <= divisor


@_remembered
def _floordiv(size: Size, divisor: Size) -> Size:
    whole, rest = _divide(size, divisor)
    if _is_reduced(rest, divisor):
        return whole
    if isinstance(divisor, int) and isinstance(rest, Expr) and divisor > 0:
        name, *others = rest.leaves
        if not others and name.leaf.workers == 2:
            first, second = (substitute(rest, {name: worker}) // divisor for worker in (0, 1))
            return whole + first + (second - first) * name
        common = math.gcd(divisor, *(c for m, c in rest.terms if m))
        if common > 1:
            return whole + from_terms((m, c // common) for m, c in rest.terms) // (
                divisor // common
            )
        if isinstance(rest.atom, Call) and rest.atom.function == "floordiv":
            return whole + rest.atom.left // (rest.atom.right * divisor)
    return whole + of(Call("floordiv", rest, divisor))


@_remembered
def _mod(size: Size, divisor: Size) -> Size:
    _, rest = _divide(size, divisor)
    return rest if _is_reduced(rest, divisor) else of(Call("mod", rest, divisor))


@_remembered
def _extreme(function: str, left: Size, right: Size) -> Size:
    difference = left - right
    if all(isinstance(atom, Leaf) for atom in atoms(difference)):
        if all(c >= 0 for _, c in terms(difference)):
            return left if function == "max" else right
        if all(c <= 0 for _, c in terms(difference)):
            return right if function == "max" else left
    return of(Call(function, *sorted((left, right), key=_key)))


def minimum(left: Size, right: Size) -> Size:
    return _extreme("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    return _extreme("max", left, right)


def common_factor(left: Size, right: Size) -> Size:
    """A size that divides both: for integers, their greatest common divisor."""
    if isinstance(left, int) and isinstance(right, int):
        return math.gcd(left, right)
    for small, large in ((left, right), (right, left)):
        if small != 0 and large % small == 0:
            return small
    both = (*terms(left), *terms(right))
    shared = Counter(both[0][0])
    for monomial, _ in both:
        shared &= Counter(monomial)
    return from_terms([(tuple(shared.elements()), math.gcd(*(c for _, c in both)))])


# Dividing by a size of zero indexes nothing, so any result will do.
FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": lambda left, right: left // right if right != 0 else 0,
    "mod": lambda left, right: left % right if right != 0 else 0,
    "min": minimum,
    "max": maximum,
}


def map_atoms(size: Size, replace: Callable[[Atom], Size]) -> Size:
    if isinstance(size, int):
        return size
    return total(c * product(map(replace, monomial)) for monomial, c in size.terms)


def substitute(size: Size, values: Mapping[Expr, Size]) -> Size:
    """Replaces leaves, all at once."""
    if isinstance(size, int) or size.leaves.isdisjoint(values):
        return size
    if size in values:
        return values[size]
    return _substitute(size, *[values.get(name, name) for name in size.leaves])


@_remembered
def _substitute(size: Expr, *replacements: Size) -> Size:
    values = dict(zip(size.leaves, replacements, strict=True))

    def replace(atom: Atom) -> Size:
        if isinstance(atom, Leaf):
            return values[of(atom)]
        function = FUNCTIONS[atom.function]
        return function(substitute(atom.left, values), substitute(atom.right, values))

    return map_atoms(size, replace)


def evaluate(size: Size, values: Mapping[Expr, int]) -> int:
    if isinstance(size, int):
        return size
    result = 0
    for monomial, term in size.terms:
        for atom in monomial:
            term *= _evaluate_atom(atom, values)
        result += term
    return result


def _evaluate_atom(atom: Atom, values: Mapping[Expr, int]) -> int:
    if isinstance(atom, Leaf):
        if (value := values.get(of(atom))) is None:
            raise CompileError(f"no input gives a value to {of(atom)}")
        return value
    left, right = evaluate(atom.left, values), evaluate(atom.right, values)
    if atom.function in ("min", "max"):
        return min(left, right) if atom.function == "min" else max(left, right)
    return 0 if right == 0 else left // right if atom.function == "floordiv" else left % right


def evaluate_shape(shape: Shape, values: Mapping[Expr, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, values) for size in shape)


def _spell_atom(atom: Atom) -> str:
    if isinstance(atom, Call):
        return f"{atom.function}({atom.left}, {atom.right})"
    return f"rank({atom.name}, {atom.workers})" if atom.kind == "rank" else atom.name


def format_size(size: Size, spell: Callable[[Atom], str] = _spell_atom) -> str:
    """The polynomial as a sum of products, with each atom as `spell` writes it."""
    text = ""
    for monomial, c in sorted(terms(size), key=lambda term: term[1] < 0):
        factors = [str(abs(c))] * (abs(c) != 1 or not monomial) + list(map(spell, monomial))
        sign = (" - " if c < 0 else " + ") if text else "-" * (c < 0)
        text += sign + " * ".join(factors)
    return text


def format_shape(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"


_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


def parse_size(text: str) -> Size:
    """The inverse of `str`. Every name is read as a symbol."""

    def read(node: ast.expr) -> Size:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name):
                return symbol(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                result: Size = _OPERATORS[type(op)](read(left), read(right))
                # A product of a few dozen sums would otherwise take years to multiply out.
                if len(terms(result)) > MAX_TERMS:
                    raise CompileError(
                        f"a size can have {MAX_TERMS} terms once it is multiplied out"
                    )
                return result
            case ast.Call(ast.Name("rank"), [ast.Name(axis), ast.Constant(int(workers))]):
                return rank(axis, workers)
            case ast.Call(ast.Name(name), [left, right]) if name in FUNCTIONS:
                divisor = read(right)
                if name in ("min", "max") or isinstance(divisor, Expr) or divisor > 0:
                    return FUNCTIONS[name](read(left), divisor)
        raise SyntaxError

    try:
        return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise CompileError(
            f'"{text.strip()}" is not a size: use integers, names, +, -, *, min, max, '
            "and floordiv or mod by a positive size"
        ) from None
