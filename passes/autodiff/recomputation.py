"""Computing an activation again where the backward pass reads it, if that costs next to nothing.

Such a value is pointwise work on what the backward pass holds anyway, as a norm's result is of its
input. The copies of its ops fuse into their reader, and the forward pass need not keep it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

from xdsl.dialects.builtin import IntegerAttr, UnitAttr
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.bounds import typical
from meshloom.core.sizes import product
from meshloom.dialects.relax.function import is_overwritten, role_of, unannotated
from meshloom.dialects.relax.marks import BACKWARD, NARROWED, RECOMPUTED
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import walk

_MOST_OPS, _MOST_TERMS = 10, 24
_SMALL = 8
"""An operand with this many times fewer elements than the value costs nothing to keep."""


def _elements(value: SSAValue) -> int:
    return typical(product(spec_of(value).shape))


@lru_cache(maxsize=1 << 12)
def _is_pointwise(kernel: Kernel) -> bool:
    (block, *others) = kernel.blocks
    is_direct = block.defines_buffer and not any(read.operands for read in block.reads)
    is_short = len(list(walk(block.value))) <= _MOST_TERMS
    return not (others or block.reduce or kernel.is_in_place) and is_direct and is_short


def _recipe(
    value: SSAValue, kept: set[SSAValue], shared: set[SSAValue], readers: int
) -> tuple[list[TensorOp], set[SSAValue]]:
    """The ops that give the value, in order, and what must be kept for them. With no ops, that is
    the value itself. Several ops of the forward pass read each `shared` value.
    """
    ops, large = dict[TensorOp, None](), set[SSAValue]()

    def reach(each: SSAValue, depth: int) -> bool:
        op = each.owner
        if is_overwritten(each) or depth > _MOST_OPS:
            return False
        if each is not value and _elements(each) * _SMALL <= _elements(value):
            return True
        if each in kept or isinstance(unannotated(each), BlockArgument):
            large.add(each)
            return True
        if not (isinstance(op, TensorOp) and _is_pointwise(op.kernel)):
            # What is stored for several readers in any case may be kept in the value's place.
            is_stored = each in shared and spec_of(each) == spec_of(value)
            large.update([each] * is_stored)
            return is_stored and each is not value
        found = op in ops or all(reach(operand, depth + 1) for operand in op.inputs)
        ops.setdefault(op)
        return found and len(ops) <= _MOST_OPS

    # Each further operand is one more pass over memory for each reader. Not storing it saves one.
    if reach(value, 0) and (len(large) - 1) * readers <= 1 and len((large - kept) & shared) <= 1:
        return list(ops), large
    return [], {value}


def recompute_pointwise(forward: Sequence[Operation], backward: Sequence[Operation]) -> None:
    """Work on weights alone is left as it is."""
    readers: dict[SSAValue, dict[Operation, None]] = defaultdict(dict)
    for op in backward:
        for value in op.operands:
            readers[value][op] = None
    activations, kept = set[SSAValue](), set[SSAValue]()
    uses = Counter(value for op in forward for value in set(op.operands))
    shared = {value for value, count in uses.items() if count > 1}
    numbers = {op: IntegerAttr(n, 64) for n, op in enumerate(backward)}
    for op in forward:
        inputs = (x for x in op.operands if isinstance(x, BlockArgument) and role_of(x) == "input")
        if any(inputs) or not activations.isdisjoint(op.operands):
            activations.update(op.results)
        for value in (each for each in op.results if each in readers):
            recipe, needed = _recipe(value, kept, shared, len(readers[value]))
            if not (recipe and value in activations):
                kept.add(value)
                continue
            kept |= needed
            for reader in readers[value]:
                _repeat(recipe, reader, numbers[reader])


def _repeat(recipe: Sequence[TensorOp], reader: Operation, number: IntegerAttr) -> None:
    """The number keeps `cse` from merging one reader's copies with another's."""
    values: dict[SSAValue, SSAValue] = {}
    for op in recipe:
        copy = op.clone(values)
        copy.location = op.location
        copy.attributes.pop(NARROWED, None)
        copy.attributes |= {BACKWARD: UnitAttr(), RECOMPUTED: number}
        Rewriter.insert_op(copy, InsertPoint.before(reader))
    old = recipe[-1].result
    reader.operands = [values[old] if each is old else each for each in reader.operands]
