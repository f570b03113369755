"""Recurrences over the tensors of a graph."""

from collections.abc import Callable, Sequence
from typing import Any

from meshloom.core.errors import CompileError, ModelError
from meshloom.frontends.builder.graphs import Graph, Tensor
from meshloom.frontends.composites import recurrence, shapes
from meshloom.frontends.graph import Value


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, tuple | list) else [] if given is None else [given]


def _like(form: object, graph: Graph, values: Sequence[Value]) -> Any:
    """One tensor, a tuple of them or None, as `form` is."""
    tensors = tuple(Tensor(graph, value) for value in values)
    return tensors if isinstance(form, tuple | list) else next(iter(tensors), None)


class _Time:
    """Brings the axis of time to the front, in the order of the steps, and takes it back."""

    def __init__(self, xs: object, axis: int, reverse: bool) -> None:
        if not (tensors := _listed(xs)) or not isinstance(tensors[0], Tensor):
            raise CompileError("a scan runs over a tensor of a Graph, or a tuple of them")
        self.graph, self._reverse = tensors[0].graph, reverse
        values = self.values(xs)
        if not all(-x.rank <= axis < x.rank for x in values):
            raise CompileError(f"a tensor of the scan has no axis {axis}")
        self._axis = axis % values[0].rank
        self.xs = [self._ordered(shapes.moved(x, axis % x.rank, 0)) for x in values]
        if len({x.shape[0] for x in self.xs}) > 1:
            raise CompileError(f"the tensors of a scan differ in their length along axis {axis}")

    def values(self, given: object, count: int | None = None) -> list[Value]:
        found = list(map(self.graph.value_of, _listed(given)))
        if count not in (None, len(found)):
            raise CompileError(f"a step gives {len(found)} tensors for a state of {count}")
        return found

    def _ordered(self, x: Value) -> Value:
        return shapes.flip(x, 0) if self._reverse else x

    def restored(self, stacked: Sequence[Value]) -> list[Value]:
        return [shapes.moved(self._ordered(x), 0, min(self._axis, x.rank - 1)) for x in stacked]


def _written(write: Callable[[], list[Value]]) -> list[Value]:
    try:
        return write()
    except ModelError as error:
        raise CompileError(f"scan: {error}") from None


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    initial: Any,
    xs: Any,
    *,
    axis: int = 0,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """A recurrence along `axis` of `xs`, as one kernel. Gives the last state, and the outputs of
    all steps along that axis.

    `step(state, x)` is called once, and gives the next state and the step's output. Each of those
    is a tensor or a tuple of them, as `initial` and `xs` are. The output may be None.
    """
    time, forms = _Time(xs, axis, reverse), []
    graph, first = time.graph, time.values(initial)

    def traced(state: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
        given = step(_like(initial, graph, state), _like(xs, graph, items))
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise CompileError("a step gives a pair: the next state, and its output")
        forms.append(given[1])
        return time.values(given[0], len(state)), time.values(given[1])

    found = _written(lambda: recurrence.scan(first, time.xs, traced))
    last, stacked = found[: len(first)], time.restored(found[len(first) :])
    return _like(initial, graph, last), _like(forms[0], graph, stacked)


def associative_scan(
    combine: Callable[[Any, Any], Any], xs: Any, *, axis: int = 0, reverse: bool = False
) -> Any:
    """The running results of `combine(earlier, later)` along `axis` of a tensor, or of a tuple of
    them. It must be associative, since chunks of long rows run side by side.
    """
    time = _Time(xs, axis, reverse)

    def traced(left: list[Value], right: list[Value]) -> list[Value]:
        given = combine(_like(xs, time.graph, left), _like(xs, time.graph, right))
        return time.values(given, len(left))

    found = _written(lambda: recurrence.associative_scan(time.xs, traced))
    return _like(xs, time.graph, time.restored(found))
