"""The layout in memory that suits a weight, from the indices at which a matmul reads it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from meshloom.core.bounds import Ranges, typical, typical_points
from meshloom.core.dtypes import DType
from meshloom.core.executable import Recipe, Transform
from meshloom.core.quantization import WORD_BITS
from meshloom.core.sizes import Size, leaves
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.kernel import Kernel, map_blocks
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Load,
    Subscript,
    Term,
    apply,
    cast,
    index_value,
    loads,
)
from meshloom.passes.analysis.structure import used_by
from meshloom.passes.fusion.inlining import inline_pointwise

_FEWEST_ELEMENTS = 256
"""A matmul that reads fewer of a weight's elements gains nothing from their order."""


@dataclass(frozen=True)
class MatmulRead:
    """How a matmul reads a weight: which dimension holds its output `columns`, and over which it
    sums. One group of a convolution, or one expert, has `width` columns and sums `depth` terms.
    """

    columns: int
    summed: tuple[int, ...]
    width: int
    depth: int


def _along(access: Load, dim: int, axes: Ranges) -> Ranges:
    entry = access.index[dim]
    used = entry.leaves if isinstance(entry, Term) else leaves(entry)
    return tuple(axis for axis in axes if axis.var in used)


def _matmul_read(access: Load, columns: Ranges, reduce: Ranges) -> MatmulRead | None:
    """If several dimensions hold columns, it takes the one that has the most."""
    dims = range(len(access.index))
    summed = tuple(dim for dim in dims if _along(access, dim, reduce))
    widths = [
        (min(typical_points(axes), typical(access.buffer.shape[dim])), dim)
        for dim in dims
        if dim not in summed and (axes := _along(access, dim, columns))
    ]
    if not (summed and widths):
        return None
    width, dim = max(widths)
    return MatmulRead(dim, summed, width, typical_points(reduce))


def _matmul_reads(kernel: Kernel, weights: set[Buffer]) -> Iterator[tuple[Buffer, MatmulRead]]:
    # A grouped convolution's own block has an axis for the group. Its nest may not.
    for block in (inline_pointwise(kernel) if kernel.is_flat else kernel).blocks:
        value = block.value
        if not (block.combiner == "sum" and isinstance(value, Apply) and value.op == "mul"):
            continue
        for ours, theirs in (value.args, value.args[::-1]):
            columns = tuple(a for a in used_by(ours, block.spatial) if a.var not in theirs.leaves)
            # Rows that only have a table added to them, as of positions, are no columns.
            if any(used_by(read, columns) for read in loads(ours) if read.buffer not in weights):
                continue
            for access in loads(ours):
                if access.buffer in weights and (
                    found := _matmul_read(access, columns, block.reduce)
                ):
                    yield access.buffer, found


@lru_cache(maxsize=1 << 12)
def matmul_reads(kernel: Kernel, weights: tuple[int, ...]) -> dict[int, MatmulRead]:
    """Of the inputs at these positions, how the first matmul that reads each does so."""
    found = reversed(list(_matmul_reads(kernel, {kernel.inputs[n] for n in weights})))
    return {kernel.inputs.index(buffer): read for buffer, read in found}


def _divmod(entry: Size | Term, count: int) -> tuple[Size | Term, Size | Term]:
    """`count` is a power of two. An index outside its dimension gives a quotient outside."""
    if isinstance(entry, Term):
        wide = cast(entry, DType.I64)
        return apply("shr", wide, count.bit_length() - 1), apply("and", wide, count - 1)
    return entry // count, entry % count


@dataclass(frozen=True)
class Packing:
    """A weight's dimensions in this `order`, and then two divisions, each padded with zeros.

    If its elements have 4 `bits`, each eight along the last dimension are one i32, the first in
    its lowest bits. With a `panel`, the dimension at `columns` counts panels of that many columns,
    and a new last one counts within a panel.
    """

    order: tuple[int, ...]
    columns: int = 0
    panel: int = 0
    bits: int = 0

    @staticmethod
    def of(rank: int, read: MatmulRead | None, panel: int, bits: int) -> "Packing | None":
        """None if the weight is best left as it is. `bits` is 0 for elements of whole bytes."""
        if read is None:
            return Packing(tuple(range(rank)), bits=bits) if bits else None
        if 2 * read.width < panel or read.width * read.depth < _FEWEST_ELEMENTS:
            panel = 0
        if not (panel or bits):
            return None
        others = [dim for dim in range(rank) if dim != read.columns and dim not in read.summed]
        order = (*others, read.columns, *read.summed[1:], read.summed[0])
        return Packing(order, len(others), panel, bits)

    def recipe(self, source: Recipe) -> Recipe:
        if self.order != tuple(sorted(self.order)):
            source = Transform("transpose", self.order, (source,))
        if self.bits:
            source = Transform("words", (self.bits,), (source,))
        return Transform("panels", (self.columns, self.panel), (source,)) if self.panel else source

    def spec(self, plain: Spec) -> Spec:
        shape, dtype = [plain.shape[dim] for dim in self.order], plain.dtype
        if self.bits:
            count = WORD_BITS // self.bits
            shape[-1], dtype = (shape[-1] + count - 1) // count, DType.I32
        if self.panel:
            shape[self.columns] = (shape[self.columns] + self.panel - 1) // self.panel
            shape.append(self.panel)
        return Spec(tuple(shape), dtype)

    def applied(self, kernel: Kernel, position: int) -> Kernel:
        """The kernel that takes this input packed."""
        plain = kernel.inputs[position]
        packed = Buffer(plain.name, *self.spec(plain.spec))
        made: dict[Term, Term] = {}

        def rewrite(term: Term) -> Term:
            if isinstance(term, Load) and term.buffer is plain:
                value = self._element(packed, term.index)
                made[narrowed := cast(value, plain.dtype)] = value
                return narrowed
            # A value that comes out of a word fits a byte, so it need not pass through one.
            if isinstance(term, Apply) and term.op == "cast" and term.args[0] in made:
                return cast(made[term.args[0]], term.dtype)
            return term

        body = map_blocks(kernel.body, lambda block: block.map_terms(rewrite))
        inputs = (*kernel.inputs[:position], packed, *kernel.inputs[position + 1 :])
        return replace(kernel, inputs=inputs, body=body)

    def _element(self, packed: Buffer, index: Subscript) -> Term:
        """What the plain weight has at `index`."""
        at, place = [index[dim] for dim in self.order], None
        if self.bits:
            at[-1], place = _divmod(at[-1], WORD_BITS // self.bits)
        if self.panel:
            at[self.columns], lane = _divmod(at[self.columns], self.panel)
            at.append(lane)
        if place is None:
            return packed[tuple(at)]
        spare = WORD_BITS - self.bits
        if isinstance(place, Term):
            above = apply("sub", spare, place * self.bits)
        else:
            above = index_value(spare - self.bits * place)
        return apply("shr", apply("shl", packed[tuple(at)], cast(above, DType.I32)), spare)
