"""A language model's head and its cross-entropy, for a few tokens at a time.

A token's cotangent does not depend on the loss's value. So the forward and the backward pass of one
chunk of tokens can run before the next one starts, with nothing computed twice.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.sizes import Expr, Size, evaluate, leaves, power_of_two, product
from meshloom.dialects.relax.function import is_overwritten, updated_by
from meshloom.dialects.relax.operator import TensorOp, build, producer
from meshloom.dialects.relax.rules import resized
from meshloom.dialects.relax.types import spec_of
from meshloom.passes.analysis.streaming import expected

_LARGE = 1 << 24
"""The logits from which chunks are worth their launches."""

_LEAST_TOKENS, _MOST_CHUNKS = 256, 8
_POINTWISE = ("cast", "add", "multiply", "divide", "tanh")


def _is_last(op: TensorOp) -> bool:
    return op.options["axis"] in (-1, len(spec_of(op.result).shape) - 1)


def _head(pick: TensorOp, protected: Collection[SSAValue]) -> list[TensorOp] | None:
    """The ops from a `linear` to the `log_softmax` that `pick` reads, if they work on each token
    alone, and nothing else reads them.
    """
    logs = producer(pick.inputs[0], "log_softmax")
    if not (logs and _is_last(logs) and _is_last(pick)):
        return None
    chain, classes = [logs], spec_of(logs.result).shape[-1:]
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
    is_private = all(op.result.has_one_use() and op.result not in protected for op in chain)
    is_steady = not any(is_overwritten(each) for op in (*chain, pick) for each in op.inputs)
    return chain if is_private and is_steady else None


def _chunk_count(tokens: Size, chain: Sequence[TensorOp], usual: Mapping[Expr, int]) -> int:
    """Each chunk adds to the whole gradient of the weight, so it needs enough tokens."""
    classes, width = map(expected, spec_of(chain[0].inputs[1]).shape)
    count = evaluate(tokens, usual) if leaves(tokens) <= usual.keys() else expected(tokens)
    if count * classes < _LARGE:
        return 1
    return min(power_of_two(count // max(_LEAST_TOKENS, width // 2)), _MOST_CHUNKS)


def _rewrite(pick: TensorOp, chain: Sequence[TensorOp], count: int) -> list[Operation]:
    """Cuts the positions of a sequence, and so leaves the batch and the classes to the mesh."""
    made: list[Operation] = []

    def emit(name: str, *operands: SSAValue, like: TensorOp = pick, **options: Any) -> SSAValue:
        op = build(name, *operands, **options)
        op.location = like.location
        op.attributes |= like.attributes if name == like.OPERATOR.name else {}
        Rewriter.insert_op(op, InsertPoint.before(pick))
        made.append(op)
        return op.result

    hidden = chain[0].inputs[0]
    width = spec_of(hidden).shape[-1:]
    for op in (op for op in chain if op.OPERATOR.name == "slice"):
        source = emit("reshape", hidden, shape=spec_of(op.inputs[0]).shape[:-1] + width)
        hidden = emit("slice", source, **op.options | {"shape": op.options["shape"][:-1] + width})
    shape = spec_of(hidden).shape
    axis, picked = len(shape) - 2, list[SSAValue]()
    labels = emit("reshape", pick.inputs[1], shape=shape[:-1] + spec_of(pick.result).shape[-1:])

    def part(whole: SSAValue, start: Size, end: Size) -> SSAValue:
        own = resized(spec_of(whole).shape, axis, end - start)
        return emit("slice", whole, shape=own, axis=axis, start=start)

    for span in pairwise([*(shape[axis] // count * n for n in range(count)), shape[axis]]):
        value = part(hidden, *span)
        for op in (op for op in chain if op.OPERATOR.name not in ("reshape", "slice")):
            options = op.options | ({"axis": -1} if op is chain[-1] else {})
            value = emit(op.OPERATOR.name, value, *op.inputs[1:], like=op, **options)
        picked.append(emit("take_along", value, part(labels, *span), axis=-1))
    whole = emit("concat", *picked, axis=axis)
    pick.result.replace_all_uses_with(emit("reshape", whole, shape=spec_of(pick.result).shape))
    for op in (pick, *reversed(chain)):
        Rewriter.erase_op(op)
    return made


def cut_logits(
    ops: Sequence[Operation], protected: Collection[SSAValue], usual: Mapping[Expr, int]
) -> set[Operation]:
    """Gives the ops of the chunks. The `protected` values stay, and `usual` are typical sizes."""
    made: set[Operation] = set()
    for pick in ops:
        is_pick = isinstance(pick, TensorOp) and pick.OPERATOR.name == "take_along"
        if not (isinstance(pick, TensorOp) and is_pick) or pick.result in protected:
            continue
        if (chain := _head(pick, protected)) and len(spec_of(chain[0].result).shape) > 2:
            tokens = product(spec_of(pick.result).shape[:-1])
            if (count := _chunk_count(tokens, chain, usual)) > 1:
                made.update(_rewrite(pick, chain, count))
    return made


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
        for op in reversed(waiting):
            needed.update(value.owner for value in op.operands if op in needed)
        for op in [op for op in waiting if op in needed]:
            del waiting[op]
            block.detach_op(op)
            Rewriter.insert_op(op, InsertPoint.before(reader))
