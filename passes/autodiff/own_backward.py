"""A backward pass that the model has written itself, such as an `autograd.Function`'s.

Its ops stand in the forward pass, after a `cotangent` for each result, and before an `own_backward`
for each. The backward pass copies them, with the real cotangents put in.
"""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from meshloom.core.errors import CompileError
from meshloom.dialects.relax.operator import TensorOp, is_named


class OwnBackward:
    """`cotangents` has the real one for each result of a `cotangent` op that has one."""

    def __init__(self, forward: Sequence[Operation]) -> None:
        self.cotangents: dict[SSAValue, SSAValue] = {}
        self._order = {op: position for position, op in enumerate(forward)}
        self._pairs: Sequence[SSAValue] = ()
        self._seeded: set[Operation] = set()
        for op in forward:
            reads_one = not self._seeded.isdisjoint(x.owner for x in op.operands)
            if is_named(op, "cotangent") or (reads_one and not is_named(op, "own_backward")):
                self._seeded.add(op)

    def reach(self, op: TensorOp, cotangent: SSAValue) -> None:
        seed, *pairs = op.inputs
        if not is_named(seed.owner, "cotangent"):
            raise CompileError("its first operand must be the result of a relax.cotangent")
        if self._pairs and pairs != self._pairs:
            raise CompileError("it stands among the ops of another")
        self.cotangents[seed], self._pairs = cotangent, pairs

    def take(self) -> list[tuple[SSAValue, SSAValue]]:
        """Each value with its gradient, for the call whose results have been reached."""
        pairs, self._pairs = self._pairs, ()
        return list(zip(pairs[::2], pairs[1::2], strict=True))

    def ops(self, start: Operation, gradients: Sequence[SSAValue]) -> list[Operation]:
        """In order, those that the gradients need, if they follow `start` or read a cotangent."""
        found, waiting = set[Operation](), list(gradients)
        while waiting:
            op = waiting.pop().owner
            if not isinstance(op, Operation) or op in found:
                continue
            if op in self._seeded or self._order[op] > self._order[start]:
                found.add(op)
                waiting += () if is_named(op, "cotangent") else op.operands
        return sorted(found, key=self._order.__getitem__)
