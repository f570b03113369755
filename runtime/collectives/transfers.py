"""The shapes of a collective on references, and its refusal where they do not fit."""

import math
from collections.abc import Sequence

from meshloom.core.errors import ExecutionError
from meshloom.core.mesh import Mesh
from meshloom.runtime.collectives.backend import groups_along
from meshloom.runtime.session.options import is_count
from meshloom.runtime.session.values import Form, Transfer

REDUCTIONS = ("sum", "prod", "min", "max", "mean")

_CUTTING = ("reduce_scatter", "all_to_all", "scatter")
_JOINING = ("all_gather", "all_to_all", "gather")
_FROM_ONE = ("broadcast", "scatter", "send")


def check_coordinate(operation: str, name: str, value: int, count: int) -> None:
    if not (is_count(value) and value < count):
        raise ExecutionError(f"{operation}: `{name}` must be from 0 to {count - 1}, not {value!r}")


def plan_transfer(
    mesh: Mesh,
    kind: str,
    held: Sequence[Form | None],
    axis: str | None,
    reduction: str,
    root: int,
    receiver: int,
) -> Transfer:
    """`held` is what each worker holds. Groups may differ from each other."""
    if axis is not None and axis not in mesh.axes:
        known = ", ".join(mesh.axes) or "none"
        raise ExecutionError(f'{kind}: the mesh has no axis "{axis}"; it has {known}')
    if reduction not in REDUCTIONS:
        known = ", ".join(REDUCTIONS)
        raise ExecutionError(f'{kind}: there is no reduction "{reduction}"; there are {known}')
    groups = groups_along(mesh, axis)
    count = len(groups[0])
    check_coordinate(kind, "sender" if kind == "send" else "root", root, count)
    check_coordinate(kind, "receiver", receiver, count)
    if kind == "send" and root == receiver:
        raise ExecutionError(f"send: `sender` and `receiver` are both {root}")
    forms: dict[int, tuple[Form, Form]] = {}
    shapes: dict[int, tuple[int, ...]] = {}
    for group in groups:
        shape, dtype = _common(kind, held, [group[root]] if kind in _FROM_ONE else group)
        if reduction == "mean" and not dtype.is_float:
            raise ExecutionError(f"{kind}: a mean needs floats, not {dtype}; take the sum")
        part = _part(kind, shape, count) if kind in _CUTTING else shape
        source, target = ((count, *part) if kind in each else part for each in (_CUTTING, _JOINING))
        result = (count * math.prod(part[:1]), *part[1:]) if kind in _JOINING else part
        members = (group[root], group[receiver]) if kind == "send" else group
        keepers = {"gather": [group[root]], "send": [group[receiver]]}.get(kind, group)
        forms |= dict.fromkeys(members, (Form(source, dtype), Form(target, dtype)))
        shapes |= dict.fromkeys(keepers, result)
    return Transfer(kind, axis, reduction, int(root), int(receiver), forms, shapes)


def _common(kind: str, held: Sequence[Form | None], workers: Sequence[int]) -> Form:
    first = held[workers[0]]
    for worker in workers:
        if held[worker] is None:
            raise ExecutionError(f"{kind}: `source` holds no tensor on worker {worker}")
        if held[worker] != first:
            raise ExecutionError(
                f"{kind}: `source` is {first} on worker {workers[0]} but {held[worker]} on "
                f"worker {worker}; they must be the same"
            )
    assert first is not None
    return first


def _part(kind: str, shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    if not shape or shape[0] % count:
        raise ExecutionError(
            f"{kind}: the first dimension of `source`, of shape {list(shape)}, does not divide "
            f"among {count} workers; pad it, or give uneven parts with `send_to_workers`"
        )
    return shape[0] // count, *shape[1:]
