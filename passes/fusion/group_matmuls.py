"""One grouped matmul in place of a matmul for each row."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.core.bounds import Axis, Ranges, is_nonnegative, simplify, typical, typical_points
from meshloom.core.dtypes import DType
from meshloom.core.naming import Namer
from meshloom.core.sizes import Shape, Size, leaves, minimum, product, var
from meshloom.dialects.dist import expect_local_view
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.scans import cumsum
from meshloom.dialects.relax.structural import flat_index
from meshloom.dialects.rewriting import Kernels, editing_kernels, kernel_name, rewrite_graphs
from meshloom.dialects.tir.builder import KernelBuilder, axes_over
from meshloom.dialects.tir.kernel import Block, Kernel, buffers_used
from meshloom.dialects.tir.terms import (
    Apply,
    Buffer,
    Index,
    Load,
    Term,
    apply,
    cast,
    const,
    index_value,
    is_less,
    loads,
    replace_terms,
    select,
    sizes_in,
    substitute_term,
    transform,
    walk,
)
from meshloom.passes.analysis.routing import routing_of
from meshloom.passes.analysis.structure import used_by
from meshloom.passes.fusion.inlining import inline_pointwise

_TILE_ROWS = 64


def _vanishes(term: Term, choice: Term) -> bool:
    """Whether it is zero for a choice that lies outside the tables."""
    match term:
        case Load():
            return choice in term.operands
        case Apply(_, "cast" | "bitcast" | "add" | "sub", args):
            return all(_vanishes(operand, choice) for operand in args)
        case Apply(_, "mul" | "and", args):
            return any(_vanishes(operand, choice) for operand in args)
    return False


def _is_below(term: Term, end: Size) -> Term:
    return apply("and", apply("le", 0, term), apply("lt", term, index_value(end)))


def _kernel_of(*body: Block) -> Kernel:
    """The last block gives the result."""
    *scratch, result = written = [block.buffer for block in body]
    inputs = tuple(buffer for buffer in buffers_used(body) if buffer not in written)
    return Kernel(inputs, (result,), body, tuple(scratch))


class _Grouping(NamedTuple):
    """A sum whose `rows`, the leading axes, each choose one of so many `experts`.

    The first `few` along the first axis stay out of the groups.
    """

    block: Block
    choice: Term
    rows: Ranges
    experts: Size
    few: Size

    @property
    def grouped(self) -> Shape:
        return (self.rows[0].extent - self.few, *(axis.extent for axis in self.rows[1:]))

    def route(self) -> Kernel:
        """Gives each row's slot, and each tile's expert, number of rows and those rows' indices.

        An expert's rows fill whole tiles, in their order. There are tiles enough for any routing.
        """
        k = KernelBuilder(list(dict.fromkeys(access.buffer for access in loads(self.choice))))
        shape, experts, pairs = self.grouped, self.experts, product(self.grouped)
        tiles, height = minimum(pairs, pairs // _TILE_ROWS + experts), _TILE_ROWS

        def row(i: Shape) -> Shape:
            return (i[0] + self.few, *i[1:])

        def chosen(i: Shape) -> Term:
            at = {axis.var: entry for axis, entry in zip(self.rows, row(i), strict=False)}
            return cast(substitute_term(self.choice, at), DType.I64)

        hits = k.scatter(
            (pairs, experts),
            (*shape, experts),
            lambda i: (flat_index(shape, i[:-1]), i[-1]),
            lambda i: cast(apply("eq", chosen(i), index_value(i[-1])), DType.I64),
            "hits",
        )
        counts = cumsum(k, hits, axis=0)

        def needed(expert: Size) -> Term:
            return apply("floordiv", counts[pairs - 1, expert] + (height - 1), height)

        def earlier(i: Shape, r: Shape) -> Term:
            return select(is_less(r[0], i[0]), needed(r[0]), index_value(0))

        firsts = k.reduce("sum", (experts,), (experts,), earlier, "firsts")

        def slot(i: Shape) -> Term:
            found = firsts[chosen(i)] * height + counts[flat_index(shape, i), chosen(i)] - 1
            return select(_is_below(chosen(i), experts), found, index_value(-1))

        def of_owner(is_count: bool, i: Shape, r: Shape) -> Term:
            within = index_value(i[0]) - firsts[r[0]]
            is_own = apply("and", apply("le", 0, within), apply("lt", within, needed(r[0])))
            value = counts[pairs - 1, r[0]] - within * height if is_count else index_value(r[0])
            return select(is_own, value, index_value(0))

        slots = k.compute(shape, slot, "slots")
        owners = k.reduce("sum", (tiles,), (experts,), partial(of_owner, False), "owners")
        filled = k.reduce("sum", (tiles,), (experts,), partial(of_owner, True), "filled")
        sources = k.compute((len(shape), tiles * height), lambda _: index_value(0), "sources")
        axes, (digit, *i) = axes_over((len(shape), *shape))
        *others, value = map(index_value, row(tuple(i)))
        for number, other in reversed(list(enumerate(others))):
            value = select(is_less(digit, number + 1), other, value)
        k.add(Block(axes, sources[digit, slots[tuple(i)]], value))
        return k.finish(slots, owners, filled, sources)

    def multiply(self, owners: Buffer, filled: Buffer, sources: Buffer, name: Namer) -> Kernel:
        """A mask hides the rows that stay empty, and the schedules skip those."""
        block = self.block
        tile, row = Axis(var("tile"), owners.shape[0]), Axis(var("row"), _TILE_ROWS)
        slot = tile.var * _TILE_ROWS + row.var
        data: dict[Size | Term, Term] = {a.var: sources[n, slot] for n, a in enumerate(self.rows)}

        def gathered(term: Term) -> Term:
            if isinstance(term, Load):
                return term.buffer[tuple(data.get(entry, entry) for entry in term.index)]
            return term

        expert = cast(owners[tile.var], self.choice.dtype)
        value = transform(replace_terms(block.value, {self.choice: expert}), gathered)
        spatial = (tile, row, *(axis for axis in block.spatial if axis not in self.rows))
        shape, dtype = tuple(axis.extent for axis in spatial), block.buffer.dtype
        sums, products = (
            Buffer(name(label), shape, dtype)[tuple(axis.var for axis in spatial)]
            for label in ("sums", "products")
        )
        is_filled = apply("lt", index_value(row.var), filled[tile.var])
        masked = Block(spatial, products, select(is_filled, sums, const(0, dtype)))
        return _kernel_of(replace(block, spatial=spatial, target=sums, value=value), masked)

    def by_own(self, name: Namer) -> Kernel:
        """The first few rows each read their own expert, unless that is not on this worker."""
        block, first = self.block, Axis(self.rows[0].var, self.few)
        spatial = tuple(first if axis == self.rows[0] else axis for axis in block.spatial)
        shape, dtype = tuple(axis.extent for axis in spatial), block.buffer.dtype
        sums, own = (
            Buffer(name(label), shape, dtype)[tuple(axis.var for axis in spatial)]
            for label in ("sums", "own")
        )
        body = [replace(block, spatial=spatial, target=sums)]
        if not isinstance(self.choice, Load):
            is_here = _is_below(cast(self.choice, DType.I64), self.experts)
            body.append(Block(spatial, own, select(is_here, sums, const(0, dtype))))
        return _kernel_of(*body)


@lru_cache(maxsize=1 << 12)
def _grouping(kernel: Kernel) -> _Grouping | None:
    """None if the kernel is no routed matmul, or has too few rows for any two to share weights."""
    if (routing := routing_of(kernel)) is None:
        return None
    block, choice, tables = routing
    rows, value = used_by(choice, block.spatial), block.value
    if not rows or rows != block.spatial[: len(rows)] or block.combiner != "sum":
        return None
    if not (isinstance(value, Apply) and value.op == "mul" and _vanishes(value, choice)):
        return None
    names, rest = (
        {axis.var for axis in rows},
        replace_terms(value, {choice: const(0, choice.dtype)}),
    )
    for term in walk(rest):
        sizes = (
            [s for s in sizes_in(term.index) if s not in names] if isinstance(term, Load) else []
        )
        is_table = isinstance(term, Load) and term.buffer in tables
        sizes += [term.size] if isinstance(term, Index) else []
        if not names.isdisjoint(term.leaves if is_table else leaves(*sizes)):
            return None
    experts = next(table.shape[dim] for table, dim in tables.items())
    count = rows[0].extent
    few: Size = typical(experts) // max(typical_points(rows[1:]), 1)
    if is_nonnegative(few - count):
        return None
    few = 0 if is_nonnegative(count - few - 1) else simplify(minimum(count, few), ())
    return _Grouping(block, choice, rows, experts, few)


@dataclass
class GroupRows(RewritePattern):
    """`routes` lets the matmuls of one routing share it."""

    kernels: Kernels
    routes: dict[tuple[object, ...], tuple[SSAValue, ...]] = field(default_factory=dict)

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        if not self.kernels.is_tir(op) or not (found := _grouping(kernel := self.kernels.of(op))):
            return
        values = dict(zip(kernel.inputs, op.inputs, strict=True))
        name, route = Namer(buffer.name for buffer in kernel.buffers), found.route()

        def call(label: str, part: Kernel) -> Buffer:
            made = self.kernels.call(label, part, [values[buffer] for buffer in part.inputs])
            values.update(zip(part.outputs, rewriter.insert(made).outputs, strict=True))
            return part.outputs[0]

        route = route.with_buffers({b: replace(b, name=name(b.name)) for b in route.outputs})
        key = (route.anonymous, *(values[buffer] for buffer in route.inputs))
        if key not in self.routes:
            call("route", route)
            self.routes[key] = tuple(values[buffer] for buffer in route.outputs)
        values.update(zip(route.outputs, self.routes[key], strict=True))
        slots, owners, filled, sources = route.outputs
        products = call(kernel_name(op), found.multiply(owners, filled, sources, name))
        shape = (products.shape[0] * _TILE_ROWS, *products.shape[2:])
        reshape = self.kernels.call_operator("reshape", values[products], shape=shape)
        flat = Buffer(name("rows"), shape, products.dtype)
        (values[flat],) = rewriter.insert(reshape).outputs

        block, count = found.block, len(found.rows)
        first, *index = (axis.var for axis in block.spatial)
        value: Term = flat[(slots[(first - found.few, *index[: count - 1])], *index[count - 1 :])]
        if found.few != 0:
            own = call(kernel_name(op), found.by_own(name))
            value = select(is_less(first, found.few), own[(first, *index)], value)
        rest = _kernel_of(Block(block.spatial, block.target, value), *kernel.blocks[1:])
        rewriter.replace(op, [], [values[call("take", inline_pointwise(rest))]])


@dataclass(frozen=True)
class GroupMatmuls(ModulePass):
    """Where each row of a matmul looks up its own weights, as in a mixture of experts, sorts the
    rows by their choice into tiles of 64, so that a tile shares each weight that it reads.

    It runs in the local view, so a worker groups only its own rows, for its own experts. The first
    few rows, which are all that a decode step has, each read their own expert.
    """

    name = "group-matmuls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        with editing_kernels(op) as kernels:
            rewrite_graphs(op, GroupRows(kernels))
