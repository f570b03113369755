"""Bringing equal graphs to one form."""

from abc import abstractmethod
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from meshloom.dialects.relax.function import is_overwritten
from meshloom.dialects.relax.operator import TensorOp, build, producer
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import rewrite_graphs
from meshloom.dialects.tir.terms import is_exact
from meshloom.passes.simplify.flatten import flatten


class DropIdentity(RewritePattern):
    """An op whose kernel only copies each element to where it was, such as a trivial reshape.
    A `detach` is left for `differentiate`.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: TensorOp, rewriter: PatternRewriter) -> None:
        kernel = op.kernel
        (block, *others) = kernel.blocks
        if others or op.updated or block.reduce or not block.defines_buffer:
            return
        if op.OPERATOR.name == "detach":
            return
        for value, buffer in zip(op.inputs, kernel.inputs, strict=True):
            copies = value.type == op.result.type and block.value is buffer[block.target.index]
            if copies and not is_overwritten(value):
                rewriter.replace(op, [], [value])
                return


class Simplification(RewritePattern):
    """Replaces one kind of operator. Placed ops are left alone: new ops would lack a placement."""

    operator: str

    @abstractmethod
    def rewritten(self, op: TensorOp) -> list[TensorOp] | None: ...

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if not (isinstance(op, TensorOp) and op.OPERATOR.name == self.operator):
            return
        if isinstance(op.result.type, TensorType) and (new := self.rewritten(op)):
            new[-1].attributes |= op.attributes
            rewriter.replace(op, new)


class MergeReshapes(Simplification):
    operator = "reshape"

    def rewritten(self, op: TensorOp) -> list[TensorOp] | None:
        inner = producer(op.inputs[0], "reshape")
        return [build("reshape", *inner.inputs, **op.options)] if inner else None


class MergeTransposes(Simplification):
    operator = "transpose"

    def rewritten(self, op: TensorOp) -> list[TensorOp] | None:
        if (inner := producer(op.inputs[0], "transpose")) is None:
            return None
        order = tuple(inner.options["order"][dim] for dim in op.options["order"])
        return [build("transpose", *inner.inputs, order=order)]


class SkipExactCast(Simplification):
    operator = "cast"

    def rewritten(self, op: TensorOp) -> list[TensorOp] | None:
        inner = producer(op.inputs[0], "cast")
        if inner is None or not is_exact(spec_of(inner.inputs[0]).dtype, inner.options["dtype"]):
            return None
        return [build("cast", *inner.inputs, **op.options)]


class MatmulOfTransposeToLinear(Simplification):
    operator = "matmul"

    def rewritten(self, op: TensorOp) -> list[TensorOp] | None:
        inner = producer(op.inputs[1], "transpose")
        if inner is None or inner.options["order"] != (1, 0):
            return None
        return [build("linear", op.inputs[0], *inner.inputs, **op.options)]


class BroadcastThenMergeToRepeat(Simplification):
    """`[n, 1] -> [n, g] -> [n * g]` reads element `i // g`, an index that sharding understands."""

    operator = "reshape"

    def rewritten(self, op: TensorOp) -> list[TensorOp] | None:
        if (inner := producer(op.inputs[0], "broadcast")) is None:
            return None
        before, after = spec_of(inner.inputs[0]).shape, spec_of(inner.result).shape
        grown = [dim for dim in range(len(after)) if before[dim : dim + 1] != (after[dim],)]
        if len(before) != len(after) or len(grown) != 1 or grown == [0]:
            return None
        dim, times = grown[0], after[grown[0]]
        merged = (*after[: dim - 1], after[dim - 1] * times, *after[dim + 1 :])
        if not isinstance(times, int) or times == 0 or op.options["shape"] != merged:
            return None
        plain = build("reshape", *inner.inputs, shape=(*before[:dim], *before[dim + 1 :]))
        return [plain, build("repeat", plain.result, axis=dim - 1, times=times)]


def _is_prefix(op: Operation, axis: int) -> bool:
    """Whether it is a slice of the first elements along that axis."""
    if not (isinstance(op, TensorOp) and op.OPERATOR.name == "slice"):
        return False
    options, rank = op.options, len(spec_of(op.result).shape)
    from_start = (options.get("start", 0), options.get("step", 1)) == (0, 1)
    return from_start and (options["axis"] - axis) % rank == 0


class PrefixOfSortToTopK(Simplification):
    """Where only the first few in order are read, the rest need be neither sorted nor gathered."""

    operator = "slice"

    def rewritten(self, op: TensorOp) -> list[TensorOp] | None:
        (source,) = op.inputs
        lookup = producer(source, "take_along")
        if (order := producer(lookup.inputs[1] if lookup else source, "argsort")) is None:
            return None
        axis = order.options["axis"]
        if not _is_prefix(op, axis) or not _only_prefixes(order.result, axis):
            return None
        largest = order.options.get("descending", False)
        first = build("topk", *order.inputs, shape=op.options["shape"], axis=axis, largest=largest)
        if lookup is None:
            return [first]
        return [first, build("take_along", lookup.inputs[0], first.result, axis=axis)]


def _only_prefixes(positions: SSAValue, axis: int) -> bool:
    """Whether only prefixes are read, of the positions and of what is looked up with them."""

    def reads_prefix(op: Operation) -> bool:
        if not (isinstance(op, TensorOp) and op.OPERATOR.name == "take_along"):
            return _is_prefix(op, axis)
        is_along = op.options["axis"] == axis and op.inputs[0] is not positions
        return is_along and all(_is_prefix(use.operation, axis) for use in op.result.uses)

    return all(reads_prefix(use.operation) for use in positions.uses)


@dataclass
class GroupQueryHeads(Simplification):
    """Attention reads a key head for a run of query heads itself, so it needs no copies."""

    operator: str

    def rewritten(self, op: TensorOp) -> list[TensorOp] | None:
        query, key, value, *mask = op.inputs
        keys, values = producer(key, "repeat"), producer(value, "repeat")
        if (
            keys is None
            or values is None
            or not (_on_heads(key, keys) and _on_heads(value, values))
        ):
            return None
        if keys.options["times"] != values.options["times"]:
            return None
        return [build(self.operator, query, *keys.inputs, *values.inputs, *mask, **op.options)]


def _on_heads(value: SSAValue, repeat: TensorOp) -> bool:
    return repeat.options["axis"] in (-3, len(spec_of(value).shape) - 3)


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    """Inlines calls, flattens tuples, drops ops that change nothing, merges chains of views, turns
    the start of a sorted row into a top-k, and folds the copies that grouped-query attention is
    spelled with into the attention op.
    """

    name = "canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        flatten(op)
        rewrite_graphs(
            op,
            DropIdentity(),
            MergeReshapes(),
            MergeTransposes(),
            SkipExactCast(),
            MatmulOfTransposeToLinear(),
            BroadcastThenMergeToRepeat(),
            PrefixOfSortToTopK(),
            *map(GroupQueryHeads, ("attention", "dropout_attention")),
            repeat=True,
        )
