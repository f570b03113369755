"""Loads and stores that never leave their buffers.

Where an index is not proved to be inside, a vector access is masked, and a scalar one is sent
elsewhere: a load to a constant zero, and a store to a spare slot. So no access needs a branch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce

from meshloom.core.bounds import Ranges, is_nonnegative
from meshloom.core.sizes import Atom, Call, Expr, Size, atoms, minimum, of, product, substitute
from meshloom.dialects.tir.lanes import LANE, MOST_SHUFFLED_STRIDE, flat_offset, repeats, strided
from meshloom.dialects.tir.terms import Buffer, Load, Term
from meshloom.lowering.llvm.builder import Builder, Value, constant, type_text
from meshloom.lowering.llvm.indices import Indices
from meshloom.lowering.llvm.scalars import from_memory, memory_type, to_memory

_ZERO_BYTES = 1024
"""Enough for the widest strided load."""


@dataclass(frozen=True)
class Point:
    """Values for the axes of a block. That of a vectorised axis is in terms of `LANE`.

    In the last vector of an axis, only the first `active` lanes are points of the block.
    """

    at: Mapping[Expr, Size]
    lanes: int = 1
    active: Size | None = None

    def __getitem__(self, size: Size) -> Size:
        return substitute(size, self.at)

    def lane(self, number: int) -> Point:
        """That lane alone, or the last active one if it is past them."""
        lane = number if self.active is None or not number else minimum(number, self.active - 1)
        return Point({name: substitute(size, {LANE: lane}) for name, size in self.at.items()})


class Memory:
    """The accesses of one block. Its `ranges` prove which indices are inside their buffers.

    A load moves out of loops as far as the depth `floor`, where the block is known to have points.
    """

    def __init__(
        self, indices: Indices, pointers: Mapping[Buffer, Value], spare: Value, ranges: Ranges
    ) -> None:
        self.b, self.indices, self.ranges = indices.b, indices, ranges
        self.floor = self.b.depth
        self._pointers, self._spare = pointers, spare

    def load(self, access: Load, point: Point, data: Sequence[Value]) -> Value:
        """`data` has the values of the entries that are terms."""
        return from_memory(self.b, self._load(access, point, data), access.dtype)

    def _load(self, access: Load, point: Point, data: Sequence[Value]) -> Value:
        b, element, lanes = self.b, memory_type(access.dtype), point.lanes
        start, stride = self._layout(access, point, data)
        if isinstance(stride, int) and -1 <= stride <= MOST_SHUFFLED_STRIDE:
            inside, mask = self._guards(access, point, data, varies=stride != 0)
            first = start - (lanes - 1) * (stride < 0)
            pointer = self._pointer(access, first, data, inside, inside and self._zeros())
            if stride == 0 and mask is None:
                return self._read(pointer, element, 1, None)
            if stride in (1, -1):
                turned = partial(self._reversed, stride < 0)
                return turned(self._read(pointer, element, lanes, mask and turned(mask)))
            if stride > 1:
                return self._every(stride, pointer, element, lanes, mask)
        if lanes > 1 and (steps := repeats(access, point.at, lanes)):
            return self._repeated(access, point, steps)
        each = ((point.lane(n), [b.extract(v, n) for v in data]) for n in range(lanes))
        return b.vector_of([self._load(access, *lane) for lane in each])

    def store(self, access: Load, point: Point, data: Sequence[Value], value: Value) -> None:
        value = to_memory(self.b, self.b.splat(value, point.lanes), access.dtype)
        self._store(access, point, data, value)

    def _store(self, access: Load, point: Point, data: Sequence[Value], value: Value) -> None:
        b, (start, stride) = self.b, self._layout(access, point, data)
        if point.lanes > 1 and stride != 1:
            # A lane past the active ones goes to the last of them, which then overwrites it.
            for n in range(point.lanes)[:: 1 if point.active is None else -1]:
                own = [self._active_lane(each, n, point) for each in data]
                self._store(access, point.lane(n), own, b.extract(value, n))
            return
        inside, mask = self._guards(access, point, data, varies=point.lanes > 1)
        pointer = self._pointer(access, start, data, inside, self._spare)
        if mask is None:
            b.effect(f"store {value}, {pointer}, align 1")
        else:
            b.effect(b.call_text(_masked(b, "store", value), "void", (value, pointer, mask)))

    def prefetch(self, access: Load, offset: Size, data: Sequence[Value]) -> None:
        """Asks for the cache line at this offset. That is harmless outside any buffer."""
        pointer = self._pointer(access, offset, data, None, None)
        options = [constant(n, "i32") for n in (0, 3, 1)]
        self.b.effect(self.b.call_text("llvm.prefetch.p0", "void", (pointer, *options)))

    def _active_lane(self, vector: Value, number: int, point: Point) -> Value:
        if point.active is None or vector.lanes == 1:
            return self.b.extract(vector, number)
        lane = self.indices.scalar(minimum(number, point.active - 1))
        return self.b.pure(f"extractelement {vector}, {lane}", vector.element, 1, vector, lane)

    def _layout(
        self, access: Load, point: Point, data: Sequence[Value]
    ) -> tuple[Size, Size | None]:
        """The first lane's offset and the stride, which is None if lanes need an address each."""
        found = strided(point[flat_offset(access, self.ranges)], point.lanes)
        return found if found and all(value.lanes == 1 for value in data) else (0, None)

    def _guards(
        self, access: Load, point: Point, data: Sequence[Value], varies: bool
    ) -> tuple[Value | None, Value | None]:
        """What must hold for the access to be made: for all of its lanes, and for each."""
        below, values = partial(self.indices.is_below, lanes=point.lanes), iter(data)
        tests = [below(LANE, point.active)] if varies and point.active is not None else []
        for entry, length in zip(access.index, access.buffer.shape, strict=True):
            if isinstance(entry, Term):
                tests.append(self.b.compare("ult", next(values), self.indices.scalar(length)))
                continue
            if not is_nonnegative(entry, self.ranges):
                tests.append(below(-1, point[entry]))
            if not is_nonnegative(length - 1 - entry, self.ranges):
                tests.append(below(point[entry], length))
            elif _may_wrap_at_zero(entry, self.ranges):
                tests.append(below(0, length))
        tests.sort(key=lambda test: test.depth)
        groups = ([t for t in tests if (t.lanes > 1) == is_mask] for is_mask in (False, True))
        inside, mask = (reduce(partial(self.b.binary, "and"), g) if g else None for g in groups)
        return inside, mask

    def _pointer(
        self,
        access: Load,
        offset: Size,
        data: Sequence[Value],
        inside: Value | None,
        otherwise: Value | None,
    ) -> Value:
        b, shape = self.b, access.buffer.shape
        dims = [dim for dim, entry in enumerate(access.index) if isinstance(entry, Term)]
        steps = [
            b.binary("mul", value, self.indices.scalar(product(shape[dim + 1 :])))
            for dim, value in zip(dims, data, strict=False)
        ]
        steps += [step for step in self.indices.summands(offset) if step.number != 0]
        pointer, element = self._pointers[access.buffer], memory_type(access.dtype)
        for step in sorted(steps, key=lambda step: (step.number is not None, step.depth)):
            pointer = b.pure(f"getelementptr {element}, {pointer}, {step}", "ptr", 1, pointer, step)
        return b.select(inside, pointer, otherwise) if inside and otherwise else pointer

    def _read(self, pointer: Value, element: str, lanes: int, mask: Value | None) -> Value:
        b, kind = self.b, type_text(element, lanes)
        text = f"load {kind}, {pointer}, align 1"
        if mask is not None:
            zero = constant(0, element, lanes)
            text = b.call_text(_masked(b, "load", zero), kind, (pointer, mask, zero))
        return b.emit(text, element, lanes, max(self.floor, pointer.depth, (mask or pointer).depth))

    def _every(
        self, stride: int, pointer: Value, element: str, lanes: int, mask: Value | None
    ) -> Value:
        """Every `stride`-th element, from whole vectors. The last of those ends with the lanes."""
        b, places = self.b, range(0, stride * lanes, stride)
        result = constant(0, element, lanes)
        for start in (*range(0, (stride - 1) * lanes, lanes), places[-1] + 1 - lanes):
            window = range(start, start + lanes)
            wanted = [places.index(at) if at in places else lanes for at in window]
            own = mask and b.shuffle(mask, constant(0, "i1", lanes), wanted)
            text = f"getelementptr {element}, {pointer}, i64 {start}"
            part = self._read(b.pure(text, "ptr", 1, pointer), element, lanes, own)
            picks = [lanes + at - start if at in window else n for n, at in enumerate(places)]
            result = b.shuffle(result, part, picks)
        return result

    def _repeated(self, access: Load, point: Point, steps: Sequence[int]) -> Value:
        """Each element is read once, under the mask of the first lane that takes it."""
        inside, mask = self._guards(access, point, (), varies=True)
        start = point.lane(0)[flat_offset(access, self.ranges)]
        pointer = self._pointer(access, start, (), inside, inside and self._zeros())
        takers = [steps.index(step) for step in range(steps[-1] + 1)]
        if mask:
            # LLVM takes a mask of fewer lanes apart, one by one.
            takers += [point.lanes] * (point.lanes - len(takers))
            mask = self.b.shuffle(mask, constant(0, "i1", point.lanes), takers)
        elements = self._read(pointer, memory_type(access.dtype), len(takers), mask)
        return self.b.shuffle(elements, None, steps)

    def _reversed(self, is_reversed: bool, value: Value) -> Value:
        return self.b.shuffle(value, None, range(value.lanes)[::-1]) if is_reversed else value

    def _zeros(self) -> Value:
        self.b.globals["zeros"] = f"@zeros = private constant [{_ZERO_BYTES} x i8] zeroinitializer"
        return Value("@zeros", "ptr")


@lru_cache(maxsize=1 << 12)
def _may_wrap_at_zero(entry: Size, ranges: Ranges) -> bool:
    """Proofs take `i % n` to be below `n`. That fails at `n = 0`, if the block has points then."""

    def leaves_no_points(factor: Atom) -> bool:
        extents = (substitute(axis.extent, {of(factor): 0}) for axis in ranges)
        return any(is_nonnegative(-extent) for extent in extents)

    def is_doubtful(call: Call) -> bool:
        is_safe = call.function != "mod" or is_nonnegative(call.right - 1)
        is_safe = is_safe or all(map(leaves_no_points, atoms(call.right)))
        return not is_safe or any(_may_wrap_at_zero(s, ranges) for s in (call.left, call.right))

    return any(is_doubtful(atom) for atom in atoms(entry) if isinstance(atom, Call))


def _masked(b: Builder, kind: str, like: Value) -> str:
    """The function for a masked access. Most processors have none for lanes under 32 bits, and LLVM
    writes a branch for each lane, so those go to a helper that the module has once.
    """
    intrinsic = f"llvm.masked.{kind}.{like.suffix}.p0"
    if like.element not in ("i8", "i16"):
        return intrinsic
    pointer, mask = Value("", "ptr"), Value("", "i1", like.lanes)

    def body(inner: Builder, *arguments: Value) -> Value | None:
        if kind == "store":
            inner.effect(inner.call_text(intrinsic, "void", arguments))
            return None
        return inner.call(intrinsic, like.element, like.lanes, *arguments)

    name = f"masked.{kind}.{like.suffix}"
    b.helper(name, (pointer, mask, like) if kind == "load" else (like, pointer, mask), body)
    return name
