"""Following partial results through a kernel: they pass only what commutes with their reduction."""

from collections.abc import Set

from meshloom.core.dtypes import DType
from meshloom.core.placement import Entry, Partial
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Apply, Buffer, Const, Load, Term, loads


def partial_buffers(
    kernel: Kernel, reducing: Set[int], sums: Set[Buffer]
) -> dict[Buffer, Entry] | None:
    """The written buffers that end up partial, or None if some block would compute nonsense.

    The blocks numbered in `reducing` see only part of their reduction axis, and the operands in
    `sums` are partial sums.
    """
    written = [block.buffer for block in kernel.blocks]
    if not kernel.is_flat or kernel.is_in_place or len(set(written)) < len(written):
        return None
    kinds = dict.fromkeys(sums, "sum")
    for number, block in enumerate(kernel.blocks):
        read = {kinds[access.buffer] for access in block.reads if access.buffer in kinds}
        if not read and number not in reducing:
            continue
        kind, *others = read | ({block.combiner} if block.combiner else set())
        plain = block.defines_buffer and block.buffer.dtype is not DType.BOOL
        if others or not plain or (read and not _commutes(block.value, kind, kinds.keys())):
            return None
        kinds[block.buffer] = kind
    return {buffer: Partial(kinds[buffer]) for buffer in written if buffer in kinds}


def _commutes(term: Term, kind: str, partial: Set[Buffer]) -> bool:
    """Whether reducing the workers' values of `term` gives its value on the reduced buffers."""

    def is_whole(operand: Term) -> bool:
        return all(access.buffer not in partial for access in loads(operand))

    def passes(operand: Term) -> bool:
        return _commutes(operand, kind, partial)

    match term:
        case Load(_, buffer, _):
            return buffer in partial and all(map(is_whole, term.operands))
        case Apply(dtype, "cast", (operand,)):
            return dtype.is_float and operand.dtype.is_float and passes(operand)
        case _ if kind != "sum":
            return False
        case Const(_, value):
            return value == 0
        case Apply(_, "neg" | "add" | "sub", args):
            return all(map(passes, args))
        case Apply(_, "mul", (left, right)):
            return (is_whole(right) and passes(left)) or (is_whole(left) and passes(right))
        case Apply(_, "div", (left, right)):
            return is_whole(right) and passes(left)
        case Apply(_, "select", (condition, then, otherwise)):
            return is_whole(condition) and passes(then) and passes(otherwise)
    return False
