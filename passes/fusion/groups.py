"""Replacing a group of calls with one call of their kernels in sequence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.naming import Namer
from meshloom.dialects.locations import fused_location
from meshloom.dialects.relax.operator import TensorOp
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.kernel import Kernel, Statement
from meshloom.dialects.tir.terms import Buffer
from meshloom.passes.fusion.merge import fused_name

Call: TypeAlias = TensorOp | CallTIROp


def ends_of(calls: Sequence[Call]) -> tuple[list[SSAValue], list[SSAValue]]:
    """What the calls take from other ops, and what they give to others."""
    made = [value for call in calls for value in call.results]
    inputs = list(dict.fromkeys(v for call in calls for v in call.inputs if v not in made))
    return inputs, [v for v in made if any(use.operation not in calls for use in v.uses)]


def composed(
    calls: Sequence[Call],
    parts: Sequence[Kernel],
    inputs: Sequence[SSAValue],
    outputs: Sequence[SSAValue],
) -> tuple[Kernel, dict[SSAValue, Buffer]]:
    """The calls' kernels as one, and its buffer for each value."""
    name, wired = Namer(), dict[SSAValue, Buffer]()
    body, scratch = list[Statement](), list[Buffer]()
    for call, kernel in zip(calls, parts, strict=True):
        fresh = [
            v for b, v in zip(kernel.outputs, call.results, strict=True) if b not in kernel.inputs
        ]
        ends = dict(zip(kernel.parameters, (*call.inputs, *fresh), strict=True))
        for buffer, value in ends.items():
            if value not in wired:
                wired[value] = replace(buffer, name=name(buffer.name))
        own = {b: replace(b, name=name(b.name)) for b in kernel.buffers if b not in ends}
        body += kernel.with_buffers(own | {b: wired[value] for b, value in ends.items()}).body
        scratch += [own[buffer] for buffer in kernel.scratch]
        scratch += [wired[value] for value in fresh if value not in outputs]
    given, made = (tuple(wired[value] for value in values) for values in (inputs, outputs))
    return Kernel(given, made, tuple(body), tuple(scratch)), wired


def replace_group(
    calls: Sequence[Call],
    kernel: Kernel,
    inputs: Sequence[SSAValue],
    outputs: Sequence[SSAValue],
    kernels: Kernels,
) -> CallTIROp:
    """The new call stands where the last one did, and earlier readers of its results move there."""
    fused = kernels.call(fused_name(calls), kernel, inputs)
    fused.location = fused_location(calls) or calls[-1].location
    Rewriter.insert_op(fused, InsertPoint.after(calls[-1]))
    readers: dict[Operation, None] = dict.fromkeys(calls)
    op: Operation | None = calls[0]
    while op and (op := op.next_op) is not fused:
        if op and any(value.owner in readers for value in op.operands):
            readers[op] = None
    for reader in reversed([each for each in readers if each not in calls]):
        assert reader.parent
        reader.parent.detach_op(reader)
        Rewriter.insert_op(reader, InsertPoint.after(fused))
    for old, new in zip(outputs, fused.outputs, strict=True):
        new.name_hint = old.name_hint
        old.replace_all_uses_with(new)
    for call in reversed(calls):
        Rewriter.erase_op(call)
    return fused
