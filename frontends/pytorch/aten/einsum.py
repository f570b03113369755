"""`einsum` as matrix products that merge no dimensions but contracted ones, and so shard well."""

from collections.abc import Sequence
from typing import NamedTuple

from meshloom.core.errors import ModelError
from meshloom.core.sizes import Shape, product
from meshloom.frontends.graph import Value
from meshloom.frontends.pytorch.table import Call, rule

# Labels for the dimensions under an ellipsis, which are aligned on the right.
_UNNAMED = "".join(map(chr, range(0x100, 0x140)))


class _Factor(NamedTuple):
    value: Value
    labels: str

    def sizes(self, labels: str) -> Shape:
        """1 for a label that it lacks."""
        own = dict(zip(self.labels, self.value.shape, strict=True))
        return tuple(own.get(label, 1) for label in labels)

    def arranged(self, labels: str) -> Value:
        """With a dimension for each of `labels`, and summed over its other labels."""
        value, kept = self.value, [label for label in self.labels if label in labels]
        if axes := tuple(n for n, label in enumerate(self.labels) if label not in labels):
            value = value.graph.emit("sum", value, axes=axes)
        order = [kept.index(label) for label in labels if label in kept]
        return value.transpose(order).reshape(self.sizes(labels))


def _spelled(term: str, rank: int) -> str:
    return term.replace("...", _UNNAMED[: rank - len(term) + len("...")][::-1])


def _multiplied(left: _Factor, right: _Factor, needed: str) -> _Factor:
    graph = left.value.graph
    labels = [label for label in dict.fromkeys(left.labels + right.labels) if label in needed]
    summed = "".join(n for n in left.labels if n in right.labels and n not in needed)
    if not summed:
        kept = "".join(labels)
        return _Factor(left.arranged(kept) * right.arranged(kept), kept)
    row = "".join([n for n in labels if n not in right.labels][-1:])
    column = "".join([n for n in labels if n not in left.labels][-1:])
    batch = "".join(n for n in labels if n not in row + column)
    inner = graph.common_shape(left.sizes(summed), right.sizes(summed))
    a = left.arranged(batch + row + summed).broadcast((*left.sizes(batch + row), *inner))
    b = right.arranged(batch + summed + column)
    b = b.broadcast((*right.sizes(batch), *inner, *right.sizes(column)))
    result = graph.emit(
        "matmul",
        a.reshape((*left.sizes(batch), product(left.sizes(row)), product(inner))),
        b.reshape((*right.sizes(batch), product(inner), product(right.sizes(column)))),
    )
    shape = (*result.shape[:-2], *left.sizes(row), *right.sizes(column))
    return _Factor(result.reshape(shape), batch + row + column)


@rule("einsum", ignores=["path"])
def einsum(call: Call, equation: str, tensors: Sequence[Value]) -> Value:
    terms, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(n for n in terms if n.isalpha() and terms.count(n) == 1))
    output = _spelled(output, len(call.shape))
    result, *others = factors = [
        _Factor(call.typed(x), _spelled(term, x.rank))
        for x, term in zip(tensors, terms.split(","), strict=True)
    ]
    if any(len(set(factor.labels)) < len(factor.labels) for factor in factors):
        raise ModelError("a subscript that repeats within one operand is not supported")
    for position, factor in enumerate(others):
        later = "".join(each.labels for each in others[position + 1 :])
        result = _multiplied(result, factor, output + later)
    return result.arranged(output)
