"""Writing the user's `shard` into a module, as `dist.annotate` ops and `dist.auto` marks."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.binding import bind_symbols
from meshloom.core.errors import ShardingError, suggestion
from meshloom.core.layout import place
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Placement, parse_placement
from meshloom.dialects.accumulation import ACCUMULATOR
from meshloom.dialects.dist import (
    AUTO,
    MEMORY_LIMIT,
    MESH,
    USUAL_SIZES,
    AnnotateOp,
    MeshAttr,
    Sharding,
    mesh_of,
    set_memory_limit,
    set_usual_sizes,
)
from meshloom.dialects.relax.function import entry_function, parameters, return_op, update_signature
from meshloom.dialects.relax.types import spec_of
from meshloom.driver.options import Shard


def _patterns_near(key: str, names: list[str]) -> list[str]:
    """The names, with a `*` wherever the key has one, so that a glob's suggestion is a glob."""
    if "*" not in key:
        return names
    numbered = (".".join("*" if part.isdigit() else part for part in n.split(".")) for n in names)
    return list(numbered)


def _resolve(
    shard: Mapping[str, str], names: Mapping[str, str], outputs: list[str]
) -> dict[str, Placement | None]:
    """`names` maps each way to name an argument to its name in the IR. "auto" gives None.

    A full name beats a glob, and among globs a placement beats "auto".
    """
    claims: dict[str, list[tuple[int, str, Placement | None]]] = {}
    for key, text in shard.items():
        if not (isinstance(key, str) and isinstance(text, str)):
            raise ShardingError(f"shard: {key!r}: {text!r} must map a name to a placement string")
        exact = key in names or key in outputs
        if exact:
            matches = [names.get(key, key)]
        elif key in ("output", "output.*"):
            matches = outputs
        else:
            matches = [own for name, own in names.items() if fnmatchcase(name, key)]
        if not matches:
            near = suggestion(key, _patterns_near(key, [*names, "output", *outputs]))
            raise ShardingError(f'shard: "{key}" matches no parameter or input{near}')
        is_auto = text.strip().lower() == "auto"
        if is_auto and matches[0] in outputs:
            raise ShardingError(f'shard: "{key}": a result needs a placement, not "auto"')
        try:
            placement = None if is_auto else parse_placement(text)
        except ShardingError as error:
            raise ShardingError(f'shard: "{key}": {error}') from None
        for name in matches:
            claims.setdefault(name, []).append((2 if exact else int(not is_auto), key, placement))
    chosen = {}
    for name, found in claims.items():
        rank, first, chosen[name] = max(found, key=lambda claim: claim[0])
        for other_rank, key, placement in found:
            if other_rank == rank and placement != chosen[name]:
                raise ShardingError(f'shard: "{first}" and "{key}" place "{name}" differently')
    return chosen


def note_examples(
    module: ModuleOp, shapes: Sequence[Sequence[int]], key: str = USUAL_SIZES
) -> None:
    """A plan is made, and a memory limit is kept, for the sizes of the example inputs."""
    arguments = parameters(entry_function(module))
    is_needed = MEMORY_LIMIT in module.attributes or any(AUTO in p.attributes for p in arguments)
    if is_needed and key not in module.attributes:
        declared = (spec_of(p.value).shape for p in arguments if p.role == "input")
        # Examples that do not fit are refused later, as any inputs are.
        pairs = (
            p for ends in zip(declared, shapes, strict=False) for p in zip(*ends, strict=False)
        )
        if found := {k: n for k, n in bind_symbols(pairs).items() if isinstance(n, int) and n >= 0}:
            set_usual_sizes(module, found, key)


def annotate(
    module: ModuleOp,
    mesh: Mesh | None,
    shard: Shard | None,
    aliases: Mapping[str, str],
    memory_limit: int | str | None = None,
) -> None:
    own = mesh_of(module)
    if not isinstance(mesh := own if mesh is None else mesh, Mesh):
        raise ShardingError(f"mesh: expected a meshloom.Mesh, such as Mesh(tp=2), not {mesh!r}")
    # A command's flag loses the case of its letters.
    if str(own).lower() == str(mesh):
        mesh = own
    if own not in (mesh, Mesh()):
        raise ShardingError(f"mesh: the module is written for {own!r}, not {mesh!r}")
    if memory_limit is not None:
        set_memory_limit(module, memory_limit)
        shard = "auto" if shard is None else shard
    if not (shard is None or isinstance(shard, Mapping) or str(shard).strip().lower() == "auto"):
        raise ShardingError(
            f'shard: expected "auto" or placements such as {{"fc1.weight": "S[0]"}}, not {shard!r}'
        )
    if mesh.axes:
        module.attributes[MESH] = MeshAttr(mesh)
    function = entry_function(module)
    arguments = {p.name: p.value for p in parameters(function) if ACCUMULATOR not in p.attributes}
    returned = return_op(function)
    outputs = [f"output.{position}" for position in range(len(returned.operands))]
    wanted = dict.fromkeys(arguments, shard) if isinstance(shard, str) else shard or {}
    chosen = _resolve(wanted, {**{name: name for name in arguments}, **aliases}, outputs)
    placements = {name: placement for name, placement in chosen.items() if placement is not None}
    if automatic := chosen.keys() - placements.keys():
        marked = [
            p.attributes | ({AUTO: UnitAttr()} if p.name in automatic else {})
            for p in parameters(function)
        ]
        update_signature(function, marked)

    def annotation(name: str, value: SSAValue, where: InsertPoint) -> AnnotateOp:
        try:
            place(spec_of(value).shape, mesh, placements[name])
        except ShardingError as error:
            raise ShardingError(f'shard: "{name}": {error}') from None
        op = AnnotateOp(value, Sharding(mesh, placements[name]))
        op.result.name_hint = value.name_hint
        Rewriter.insert_op(op, where)
        return op

    for name, value in reversed(arguments.items()):
        if name in placements:
            op = annotation(name, value, InsertPoint.at_start(function.body.block))
            for use in list(value.uses):
                if use.operation is not op:
                    use.operation.operands[use.index] = op.result
    for position, name in enumerate(outputs):
        if name in placements:
            result = returned.operands[position]
            returned.operands[position] = annotation(
                name, result, InsertPoint.before(returned)
            ).result
