"""Writing the user's `pp` axis, `stages` and `microbatches` into a module, as its attributes."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral

from xdsl.dialects.builtin import DictionaryAttr, ModuleOp

from meshloom.core.errors import ShardingError
from meshloom.core.mesh import STAGE_AXIS, Mesh
from meshloom.core.placement import R, parse_placement
from meshloom.dialects.dist import LOCAL_VIEW, MESH, AnnotateOp, MeshAttr, has_global_view, mesh_of
from meshloom.dialects.relax.function import entry_function
from meshloom.dialects.stages import (
    MAX_MICROBATCHES,
    MICROBATCHES,
    PIPELINE,
    STAGES,
    integer,
    pipeline_mesh,
)
from meshloom.driver.options import CompileOptions
from meshloom.frontends.imported import Imported
from meshloom.passes.stages.naming import check_keys, names_in


def _count(value: object, least: int, most: int) -> int | None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        return None
    return int(value) if least <= int(value) <= most else None


def _ordinary_use(module: ModuleOp, mesh: Mesh, shard: object) -> str | None:
    """What places a tensor on `pp` as on any other axis, which then holds no stages."""
    for key, text in shard.items() if isinstance(shard, Mapping) else ():
        with suppress(ShardingError):
            placement = parse_placement(str(text))
            if len(placement) == len(mesh.axes) and placement != (R,):
                return f'the placement "{text}" of "{key}"'
    is_placed = (
        LOCAL_VIEW in module.attributes
        or has_global_view(module)
        or any(isinstance(op, AnnotateOp) or op.dialect_name() == "ccl" for op in module.walk())
    )
    return "the module" if is_placed and STAGE_AXIS in mesh_of(module).axes else None


def declare_stages(imported: Imported, options: CompileOptions) -> Mesh | None:
    """Gives the mesh that placements are for."""
    module, mesh = imported.module, options.mesh
    own = pipeline_mesh(module) or mesh_of(module)
    if not isinstance(whole := own if mesh is None else mesh, Mesh):
        return mesh
    if STAGE_AXIS in own.axes and own != whole:
        raise ShardingError(f"mesh: the module is written for {own!r}, not {whole!r}")
    if STAGE_AXIS not in whole.axes:
        _refuse_stages(options, f"{whole!r} has no axis {STAGE_AXIS}; add one, as in Mesh(pp=2)")
        return mesh
    if use := _ordinary_use(module, whole, options.shard):
        _refuse_stages(options, f"{use} has an entry for {STAGE_AXIS}; list only the other axes")
        return mesh
    if STAGE_AXIS not in own.axes and own not in (whole.of_stage, Mesh()):
        raise ShardingError(
            f"mesh: the module is written for {own!r}, so its stages need a mesh such as "
            f"Mesh({STAGE_AXIS}={whole.stage_count}, {own}), not {whole!r}"
        )
    if own == whole and PIPELINE not in module.attributes:
        del module.attributes[MESH]
    module.attributes[PIPELINE] = MeshAttr(whole)
    if options.stages is not None:
        module.attributes[STAGES] = _checked_stages(options.stages, whole)
        paths = names_in(entry_function(module)).union(filter(None, imported.modules))
        check_keys(options.stages, paths)
    if options.microbatches is not None:
        if (count := _count(options.microbatches, 1, MAX_MICROBATCHES)) is None:
            raise ShardingError(
                f"microbatches: expected 1 to {MAX_MICROBATCHES}, not {options.microbatches!r}"
            )
        module.attributes[MICROBATCHES] = integer(count)
    return whole.of_stage


def _refuse_stages(options: CompileOptions, reason: str) -> None:
    if options.stages or options.microbatches not in (None, 1):
        raise ShardingError(f"{'stages' if options.stages else 'microbatches'}: {reason}")


def _checked_stages(stages: object, mesh: Mesh) -> DictionaryAttr:
    if not (isinstance(stages, Mapping) and all(isinstance(key, str) for key in stages)):
        raise ShardingError(
            f'stages: expected paths and stages, such as {{"fc1": 0}}, not {stages!r}'
        )
    checked, last = {}, mesh.stage_count - 1
    for key, given in stages.items():
        if (stage := _count(given, 0, last)) is None:
            raise ShardingError(
                f'stages: "{key}" cannot be in stage {given!r}: {mesh!r} has stages 0 to {last}'
            )
        checked[key] = integer(stage)
    return DictionaryAttr(checked)
