"""A language model's head and its cross-entropy, for a few tokens at a time.

A token's cotangent does not depend on the loss's value. So the forward and the backward pass of one
chunk of tokens can run before the next one starts, with nothing computed twice.
"""

from collections.abc import Callable, Collection, Mapping, Reversible, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.sizes import Expr, Shape, Size, evaluate, leaves, power_of_two, product
from meshloom.dialects.relax.function import is_overwritten, updated_by
from meshloom.dialects.relax.operator import TensorOp, build, is_named, producer
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.relax.types import spec_of
from meshloom.passes.analysis.streaming import expected
from meshloom.passes.autodiff.likelihood import Likelihood

_LARGE = 1 << 24
"""The logits from which chunks are worth their launches."""

_LEAST_TOKENS, _MOST_CHUNKS = 256, 8
_POINTWISE = ("cast", "add", "multiply", "divide", "tanh")

_Step: TypeAlias = Callable[..., list[SSAValue]]


def _is_last(op: TensorOp) -> bool:
    return op.options["axis"] in (-1, len(spec_of(op.result).shape) - 1)


def _head(loss: Likelihood, protected: Collection[SSAValue]) -> list[TensorOp] | None:
    """The ops from a `linear` to the `log_softmax`, if they work on each token alone, and nothing
    but the loss reads them.
    """
    if not _is_last(loss.logs):
        return None
    chain, classes = [loss.logs], spec_of(loss.logs.result).shape[-1:]
    while chain[0].OPERATOR.name != "linear":
        op = chain[0].inputs[0].owner
        if not isinstance(op, TensorOp) or spec_of(op.result).shape[-1:] != classes:
            return None
        name, others = op.OPERATOR.name, (spec_of(each).shape for each in op.inputs[1:])
        is_view = name == "reshape" or (name == "slice" and not _is_last(op))
        is_pointwise = name in _POINTWISE and all(len(shape) <= 1 for shape in others)
        if not (is_view or is_pointwise or name == "linear"):
            return None
        chain.insert(0, op)
    replaced = (*chain, *loss.readers, *filter(None, [loss.weighting]))
    is_private = all(op.result.has_one_use() for op in chain[:-1])
    is_private = is_private and not any(op.result in protected for op in replaced)
    is_steady = not any(is_overwritten(each) for op in chain for each in op.inputs)
    return chain if is_private and is_steady else None


def _chunk_count(tokens: Size, chain: Sequence[TensorOp], usual: Mapping[Expr, int]) -> int:
    """Each chunk adds to the whole gradient of the weight, so it needs enough tokens."""
    classes, width = map(expected, spec_of(chain[0].inputs[1]).shape)
    count = evaluate(tokens, usual) if leaves(tokens) <= usual.keys() else expected(tokens)
    if count * classes < _LARGE:
        return 1
    return min(power_of_two(count // max(_LEAST_TOKENS, width // 2)), _MOST_CHUNKS)


class _Chunks:
    """Writes the head and the readers of its logarithms again, in front of the op `before`.

    A step takes hidden states and their labels, and gives a value for each of `loss.readers`. All
    have the same dimensions but for the last.
    """

    def __init__(self, loss: Likelihood, chain: Sequence[TensorOp], before: Operation) -> None:
        self.made: list[Operation] = []
        self._loss, self._chain, self._before = loss, chain, before

    def _emit(
        self, name: str, *operands: SSAValue, like: TensorOp | None = None, **options: Any
    ) -> SSAValue:
        op = build(name, *operands, **options)
        op.location = (like or self._loss.pick).location
        op.attributes |= like.attributes if like else {}
        Rewriter.insert_op(op, InsertPoint.before(self._before))
        self.made.append(op)
        return op.result

    def _with_tokens(self, value: SSAValue, tokens: Shape) -> SSAValue:
        return self._emit("reshape", value, shape=tokens + spec_of(value).shape[-1:])

    def _whole(self, hidden: SSAValue, labels: SSAValue) -> list[SSAValue]:
        value, loss = hidden, self._loss
        for op in (op for op in self._chain if op.OPERATOR.name not in ("reshape", "slice")):
            options = op.options | ({"axis": -1} if op is loss.logs else {})
            value = self._emit(op.OPERATOR.name, value, *op.inputs[1:], like=op, **options)
        found = [self._emit("take_along", value, labels, like=loss.pick, axis=-1)]
        if loss.weighting:
            value = self._emit("multiply", value, *loss.weights, like=loss.weighting)
        if loss.spread:
            sums = self._emit("sum", value, like=loss.spread, axes=(-1,))
            found.append(self._emit("reshape", sums, shape=spec_of(labels).shape))
        return found

    def _joined(
        self, given: Sequence[SSAValue], ends: Sequence[Size], steps: Sequence[_Step]
    ) -> list[SSAValue]:
        """Each step on its run of the last dimension of tokens."""
        axis = len(spec_of(given[0]).shape) - 2

        def part(whole: SSAValue, start: Size, end: Size) -> SSAValue:
            own = resized(spec_of(whole).shape, axis, end - start)
            return self._emit("slice", whole, shape=own, axis=axis, start=start)

        runs = zip(steps, pairwise([0, *ends]), strict=True)
        parts = [step(*(part(each, *run) for each in given)) for step, run in runs]
        return [self._emit("concat", *each, axis=axis) for each in zip(*parts, strict=True)]

    def _by_position(self, count: int, *given: SSAValue) -> list[SSAValue]:
        """Cuts the positions of a sequence, and so leaves the batch and the classes to the mesh."""
        length = spec_of(given[0]).shape[-2]
        ends = [*(length // count * n for n in range(1, count)), length]
        return self._joined(given, ends, [self._whole] * count)

    def _by_turns(self, count: int, *given: SSAValue) -> list[SSAValue]:
        """Rows take turns, so that each worker of a sharded batch has its share of every chunk."""
        rows = spec_of(given[0]).shape[0]
        if rows % count == 0:
            folded = (self._with_tokens(each, (rows // count, count)) for each in given)
            return [self._with_tokens(x, (rows,)) for x in self._by_position(count, *folded)]
        steps = partial(self._by_turns, count), self._whole
        return self._joined(given, [rows // count * count, rows], steps)

    def results(self, count: int) -> list[SSAValue]:
        hidden = self._chain[0].inputs[0]
        width = spec_of(hidden).shape[-1:]
        if (view := producer(hidden, "reshape")) and spec_of(view.inputs[0]).shape[-1:] == width:
            hidden = max(hidden, view.inputs[0], key=lambda each: len(spec_of(each).shape))
        for op in (op for op in self._chain if op.OPERATOR.name == "slice"):
            source = self._with_tokens(hidden, spec_of(op.inputs[0]).shape[:-1])
            options = op.options | {"shape": op.options["shape"][:-1] + width}
            hidden = self._emit("slice", source, **options)
        tokens, step = spec_of(hidden).shape[:-1], self._by_position
        if len(tokens) < 2 or expected(tokens[-1]) < count:
            tokens, step = (product(tokens),), self._by_turns
        given = (self._with_tokens(each, tokens) for each in (hidden, self._loss.pick.inputs[1]))
        pairs = zip(step(count, *given), self._loss.readers, strict=True)
        return [self._emit("reshape", new, shape=spec_of(old.result).shape) for new, old in pairs]


def cut_logits(
    ops: Sequence[Operation], protected: Collection[SSAValue], usual: Mapping[Expr, int]
) -> set[Operation]:
    """Gives the ops of the chunks. The `protected` values stay, and `usual` are typical sizes."""
    made: set[Operation] = set()
    for loss in list(filter(None, map(Likelihood.match, ops))):
        tokens = product(spec_of(loss.pick.result).shape)
        if (
            not (chain := _head(loss, protected))
            or (count := _chunk_count(tokens, chain, usual)) < 2
        ):
            continue
        old = [*chain, *filter(None, [loss.weighting]), *loss.readers]
        last = max(loss.readers, key=ops.index)
        chunks = _Chunks(loss, chain, last)
        for reader, new in zip(loss.readers, chunks.results(count), strict=True):
            reader.result.replace_all_uses_with(new)
        _move_readers(min(loss.readers, key=ops.index), chunks.made, last)
        for op in reversed(old):
            Rewriter.erase_op(op)
        made.update(chunks.made)
    return made


def _move_readers(first: Operation, made: Sequence[Operation], last: Operation) -> None:
    """The ops that lie between the two, and now depend on those that were made, follow them."""
    moving: set[object] = set(made)
    op = first.next_op if first is not last else None
    while op and op is not made[0]:
        following = op.next_op
        if op.parent and not moving.isdisjoint(value.owner for value in op.operands):
            moving.add(op)
            Rewriter.insert_op(op.parent.detach_op(op), InsertPoint.before(last))
        op = following


def _add_sources(needed: set[object], ops: Reversible[Operation]) -> None:
    for op in reversed(ops):
        needed.update(value.owner for value in op.operands if op in needed)


def interleave(chunks: set[Operation], forward: Sequence[Operation], end: Operation) -> None:
    """Moves each of the chunks' ops, and of those that depend on them, down to its first reader."""
    waiting: dict[Operation, None] = {}
    for op in forward:
        if op in chunks or any(value.owner in waiting for value in op.operands):
            waiting[op] = None
    if not waiting or any(
        updated_by(op) or any(map(is_overwritten, op.operands)) for op in waiting
    ):
        return
    reader: Operation | None = forward[-1]
    block = end.parent
    assert block is not None
    while reader and (reader := reader.next_op):
        needed: set[object] = {*waiting} if reader is end else {x.owner for x in reader.operands}
        if needed.isdisjoint(waiting):
            continue
        _add_sources(needed, waiting)
        # What the loss takes from a chunk goes with it, or its logits would wait for the last one.
        taken: set[object] = {op for op in needed & chunks if is_named(op, "log_softmax")}
        for op in (op for op in waiting if op in chunks and not is_named(op, "concat")):
            taken.update([op] * any(value.owner in taken for value in op.operands))
        needed |= taken
        _add_sources(needed, waiting)
        for op in [op for op in waiting if op in needed]:
            del waiting[op]
            block.detach_op(op)
            Rewriter.insert_op(op, InsertPoint.before(reader))
