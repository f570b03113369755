"""Writing the user's `shard` into a module, as `dist.annotate` ops."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.errors import ShardingError, suggestion
from meshloom.core.layout import place
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Placement, parse_placement
from meshloom.dialects.dist import MESH, AnnotateOp, MeshAttr, Sharding, mesh_of
from meshloom.dialects.relax.function import entry_function, parameters, return_op
from meshloom.dialects.relax.types import spec_of


def _patterns_near(key: str, names: list[str]) -> list[str]:
    """The names, with a `*` wherever the key has one, so that a glob's suggestion is a glob."""
    if "*" not in key:
        return names
    numbered = (".".join("*" if part.isdigit() else part for part in n.split(".")) for n in names)
    return list(numbered)


def _resolve(
    shard: Mapping[str, str], names: Mapping[str, str], outputs: list[str]
) -> dict[str, Placement]:
    """`names` maps each way to name an argument to its name in the IR. A full name beats a glob."""
    chosen: dict[str, tuple[bool, str, Placement]] = {}
    for key, text in shard.items():
        if not (isinstance(key, str) and isinstance(text, str)):
            raise ShardingError(f"shard: {key!r}: {text!r} must map a name to a placement string")
        if text == "auto":
            raise ShardingError('shard: "auto" is not supported yet; name placements')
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
        try:
            placement = parse_placement(text)
        except ShardingError as error:
            raise ShardingError(f'shard: "{key}": {error}') from None
        for name in matches:
            was_exact, other, before = chosen.setdefault(name, (exact, key, placement))
            if was_exact == exact and before != placement:
                raise ShardingError(f'shard: "{other}" and "{key}" place "{name}" differently')
            if exact:
                chosen[name] = exact, key, placement
    return {name: placement for name, (_, _, placement) in chosen.items()}


def annotate(
    module: ModuleOp, mesh: Mesh | None, shard: Mapping[str, str] | None, aliases: Mapping[str, str]
) -> None:
    own = mesh_of(module)
    if not isinstance(mesh := own if mesh is None else mesh, Mesh):
        raise ShardingError(f"mesh: expected a meshloom.Mesh, such as Mesh(tp=2), not {mesh!r}")
    if own not in (mesh, Mesh()):
        raise ShardingError(f"mesh: the module is written for {own!r}, not {mesh!r}")
    if shard is not None and not isinstance(shard, Mapping):
        raise ShardingError(
            f'shard: {shard!r} is not supported; name placements, such as {{"fc1.weight": "S[0]"}}'
        )
    if mesh.axes:
        module.attributes[MESH] = MeshAttr(mesh)
    function = entry_function(module)
    arguments, returned = {p.name: p.value for p in parameters(function)}, return_op(function)
    outputs = [f"output.{position}" for position in range(len(returned.operands))]
    placements = _resolve(shard or {}, {**{name: name for name in arguments}, **aliases}, outputs)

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
