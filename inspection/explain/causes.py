"""Which op each collective is there for, and why."""

from collections.abc import Iterator

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, FileLineColLoc, FusedLoc, NameLoc
from xdsl.ir import Attribute, Operation, SSAValue

from meshloom.core import executable as ex
from meshloom.core.placement import Partial
from meshloom.dialects.dist import AnnotateOp, ReshardOp, layout_of
from meshloom.dialects.relax.function import parameters
from meshloom.driver.reference.sites import label_of, name_of
from meshloom.inspection.explain.facts import Cause, Name, OpLocation
from meshloom.passes.precision.views import is_view
from meshloom.passes.probes import is_cast

_INSIDE = {
    "all_reduce": "it reduces along a sharded dimension",
    "all_gather": "it starts from the totals of the earlier shards",
    "broadcast": "the last shard has the end of its scan",
    "halo_exchange": "it needs a halo or a carry from other shards",
}
"""Why an op has a collective of each kind within it."""


def _parts(location: Attribute) -> Iterator[Attribute]:
    if isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
        yield from (part for inner in location.locations.data for part in _parts(inner))
    else:
        yield location


def _unwrapped(location: Attribute) -> tuple[list[str], str]:
    """The names around a location, outermost first, and its `FILE:LINE`."""
    names, location = [], next(_parts(location), location)
    while isinstance(location, NameLoc):
        names.append(location.desc.data)
        location = location.location
    if isinstance(location, FileLineColLoc):
        return names, f"{location.filename.data}:{location.line.data}"
    return names, ""


def site_of(op: Operation) -> OpLocation:
    return OpLocation(name_of(op), Name(label_of(op)), _unwrapped(op.location)[1])


def _is_partial(value: SSAValue) -> bool:
    return any(isinstance(entry, Partial) for entry in layout_of(value).placement)


def _first_partial(value: SSAValue) -> SSAValue:
    while isinstance(op := value.owner, Operation) and any(map(_is_partial, op.operands)):
        value = next(filter(_is_partial, op.operands))
    return value


def _reader(op: Operation) -> Operation | None:
    """The first op that takes its result, beyond reshards and casts."""
    first = None
    for user in (use.operation for use in op.results[0].uses):
        first = user if first is None or user.is_before_in_block(first) else first
    return _reader(first) if first and (isinstance(first, ReshardOp) or is_cast(first)) else first


class Causes:
    """Reads the function as `propagate-sharding` left it, if it was not one worker's already.

    A collective has the very location object of the reshard that it was made from, which is how
    the two are matched: equal locations would not tell one operand of an op from another.
    """

    def __init__(self, placed: func.FuncOp | None) -> None:
        self._is_written = placed is None
        ops = placed.body.block.ops if placed else ()
        located = (op for op in ops if isinstance(op.location, NameLoc | FileLineColLoc))
        self._reshards = {id(op.location): op for op in located if isinstance(op, ReshardOp)}
        self._arguments: dict[SSAValue, OpLocation] = {
            p.value: OpLocation(f"the {p.role}", Name(p.name))
            for p in (parameters(placed) if placed else ())
        }

    def of(self, step: ex.Collective, op: Operation) -> tuple[Cause, ...]:
        """`op` is the one that the step runs."""
        if step.kind == "send":
            maker = op.operands[0].owner
            site = site_of(maker if isinstance(maker, Operation) else op)
            where = f"from {step.axis}={step.root} to {step.axis}={step.receiver}"
            return (Cause(site, f"its result goes {where}"),)
        if self._is_written:
            return (Cause(site_of(op), "it is written in the IR"),)
        return tuple(dict.fromkeys(self._at(part, step.kind) for part in _parts(op.location)))

    def _at(self, location: Attribute, kind: str) -> Cause:
        if reshard := self._reshards.get(id(location)):
            return self._of_reshard(reshard, reduces="reduce" in kind)
        # Lowering puts the name of the op in front of that of its module.
        names, source = _unwrapped(location)
        name, module, *_ = *names, "", ""
        is_inside = bool(name) and not name.startswith("ccl.")
        reason = _INSIDE.get(kind, "") if is_inside else ""
        reason = reason or "it is written in the IR"
        return Cause(OpLocation(name or ReshardOp.name, Name(module), source), reason)

    def _maker(self, value: SSAValue) -> OpLocation:
        """A cast or a view says less than the op before it, or the argument."""
        while isinstance(op := value.owner, Operation):
            if not (is_cast(op) or is_view(op) or isinstance(op, ReshardOp)) or op.operands[1:]:
                return site_of(op)
            value = op.operands[0]
        return self._arguments[value]

    def _of_reshard(self, reshard: ReshardOp, reduces: bool) -> Cause:
        """A reduction is laid at the op that made the partial result, and any other collective at
        the op that cannot use its operand as it lies.
        """
        value = reshard.source
        while isinstance(value.owner, ReshardOp):
            value = value.owner.source
        held, needed = layout_of(value), layout_of(reshard.result)
        maker, reader = self._maker(_first_partial(value) if reduces else value), _reader(reshard)
        is_annotated = _unwrapped(reshard.location)[0][:1] == [AnnotateOp.name]
        needs = "is placed to take" if is_annotated else "needs"
        is_returned = any(isinstance(use.operation, func.ReturnOp) for use in reshard.result.uses)
        if reader is None or isinstance(reader, func.ReturnOp) or (is_annotated and is_returned):
            return Cause(maker, f"a result is {needed}, and comes from it as {held}")
        if reduces:
            return Cause(
                maker, f"it gives {held}, and {{}} {needs} {needed}", OpLocation(name_of(reader))
            )
        return Cause(site_of(reader), f"it {needs} {needed}, and gets {held} from {{}}", maker)
