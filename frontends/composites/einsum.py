"""`einsum` as matmuls that merge no dimensions but contracted ones, and so shard well."""

from collections.abc import Sequence
from typing import NamedTuple

from meshloom.core.sizes import Shape, product
from meshloom.frontends.composites.indexing import diagonal
from meshloom.frontends.graph import Value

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


def _without_repeats(value: Value, labels: str) -> _Factor:
    """A label that stands twice in one operand selects a diagonal."""
    for first, label in enumerate(labels):
        if (second := labels.find(label, first + 1)) > 0:
            rest = [n for n in range(len(labels)) if n not in (first, second)]
            picked = diagonal(value.transpose([*rest, first, second]))
            return _without_repeats(picked, "".join(labels[n] for n in rest) + label)
    return _Factor(value, labels)


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    terms, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(n for n in terms if n.isalpha() and terms.count(n) == 1))
    result, *others = factors = [
        _without_repeats(x, _spelled(term, x.rank))
        for x, term in zip(operands, terms.split(","), strict=True)
    ]
    unnamed = max(sum(label in _UNNAMED for label in factor.labels) for factor in factors)
    output = output.replace("...", _UNNAMED[:unnamed][::-1])
    for position, factor in enumerate(others):
        later = "".join(each.labels for each in others[position + 1 :])
        result = _multiplied(result, factor, output + later)
    return result.arranged(output)
