"""The values of a block's terms, at the points that one iteration computes in registers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from meshloom.core.dtypes import DType
from meshloom.core.sizes import Expr, Size
from meshloom.dialects.tir.kernel import Block
from meshloom.dialects.tir.lanes import LANE, is_transposed
from meshloom.dialects.tir.terms import Apply, Const, Index, Load, Term, dot_of_halves, walk
from meshloom.lowering.llvm import scalars
from meshloom.lowering.llvm.builder import Builder, Value
from meshloom.lowering.llvm.memory import Memory, Point


@dataclass(frozen=True)
class RegisterTile:
    """`spans` has each axis's first value, and how many are left from there unless that fills
    the tile.
    """

    points: tuple[Point, ...]
    spans: Mapping[Expr, tuple[Size, Size | None]] = field(default_factory=dict)


class TileValues:
    """A term is written once for all the points that agree on its axes."""

    def __init__(self, block: Block, tile: RegisterTile, memory: Memory) -> None:
        self._block, self._tile, self._memory, self._b = block, tile, memory, memory.b
        self._known: dict[tuple[object, ...], Value] = {}
        self._squares: dict[tuple[object, ...], list[Value]] = {}

    def value(self, root: Term, point: Point) -> Value:
        values: dict[Term, Value] = {}
        for term in walk(root):
            key = (term, *(at for name, at in point.at.items() if name in term.leaves))
            if key not in self._known:
                self._known[key] = self._new(term, point, [values[t] for t in term.operands])
            values[term] = self._known[key]
        return values[root]

    def data(self, access: Load, point: Point) -> list[Value]:
        """The entries of a subscript that are terms."""
        return self._as_indices([self.value(entry, point) for entry in access.operands])

    def _as_indices(self, values: Sequence[Value]) -> list[Value]:
        return [v if v.element == "i64" else self._b.convert("sext", v, "i64") for v in values]

    def _new(self, term: Term, point: Point, args: list[Value]) -> Value:
        b, indices = self._b, self._memory.indices
        match term:
            case Const(dtype, value):
                return scalars.number(value, dtype)
            case Index(_, size):
                return indices.vector(point[size], point.lanes)
            case Load():
                data = self._as_indices(args)
                return self._by_transposing(term, point, data) or self._memory.load(
                    term, point, data
                )
            case Apply(dtype, "cast", (operand,)):
                return scalars.convert(b, args[0], operand.dtype, dtype)
            case Apply(dtype, "bitcast", (operand,)):
                bits = scalars.to_memory(b, args[0], operand.dtype)
                if bits.element != (element := scalars.memory_type(dtype)):
                    bits = b.convert("bitcast", bits, element)
                return scalars.from_memory(b, bits, dtype)
            case Apply(
                DType.I32,
                "add",
                (_, Apply(_, "mul", (Apply(_, "shr", (x, _)), Apply(_, "shr", (y, _))))),
            ) if term is dot_of_halves(x, y):
                return scalars.dot_of_halves(b, self.value(x, point), self.value(y, point))
            case Apply(_, "select", _):
                return b.select(*args)
            case Apply(_, "lt" | "le" as op, (Index(_, left), Index(_, right))):
                return indices.is_below(point[left] - int(op == "le"), point[right], point.lanes)
            case Apply(_, "lt" | "le" as op, (Index(_, left), _)) if args[1].lanes == 1:
                return indices.is_below(point[left] - int(op == "le"), args[1], point.lanes)
        assert isinstance(term, Apply), term
        return scalars.rounded(b, scalars.operate(b, term.op, *args), term.dtype)

    def _by_transposing(self, read: Load, point: Point, data: Sequence[Value]) -> Value | None:
        """If the tile is square and the load is contiguous along its other side, it reads the
        vectors of that side and transposes them in registers.
        """
        block, lanes = self._block, point.lanes
        if lanes == 1 or block.reduce or block.target.operands or any(v.lanes > 1 for v in data):
            return None
        ((along, _),) = block.vectorize
        for across in (name for name, count in block.unroll if count == lanes and name != along):
            if is_transposed(read, along, across, lanes, self._memory.ranges):
                start, left = self._tile.spans[across]
                key = (read, *(at for name, at in point.at.items() if name != across))
                if key not in self._squares:
                    sides = ({**point.lane(n).at, across: start + LANE} for n in range(lanes))
                    rows = [self._memory.load(read, Point(at, lanes, left), data) for at in sides]
                    self._squares[key] = _transposed(self._b, rows)
                places = list(dict.fromkeys(each.at[across] for each in self._tile.points))
                return self._squares[key][places.index(point.at[across])]
        return None


def _transposed(b: Builder, square: Sequence[Value]) -> list[Value]:
    """A square of vectors. Each round but the last ones stays inside groups of four lanes, where
    shuffles are cheapest.
    """
    rows, lanes = list(square), len(square)

    def exchange(distance: int, width: int, group: int) -> None:
        """Rows that far apart interleave their runs of `width` lanes, within each `group`."""

        def picks(half: int) -> list[int]:
            runs = ((n // group * group, n % group // width, n % width) for n in range(lanes))
            first = half * group // 2
            return [g + first + run // 2 * width + n + run % 2 * lanes for g, run, n in runs]

        for low in (n for n in range(lanes) if not n & distance):
            pair = rows[low], rows[low + distance]
            rows[low], rows[low + distance] = (b.shuffle(*pair, picks(half)) for half in (0, 1))

    exchange(1, 1, min(lanes, 4))
    if lanes > 2:
        exchange(2, 2, 4)
        rows = [rows[n & ~3 | (n & 1) << 1 | n >> 1 & 1] for n in range(lanes)]
    for width in (4, 8):
        if width < lanes:
            exchange(width, width, 2 * width)
    return rows
