"""Writing the user's `pp` axis, `stages` and `microbatches` into a module, as its attributes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Staging:
    """What the user asked for, unchecked. `modules` are paths that IR has no ops of."""

    stages: Mapping[str, int] | None = None
    microbatches: int | None = None
    modules: Sequence[str] = ()

    def declare(self, imported: Imported, mesh: Mesh | None, shard: object) -> Mesh | None:
        """Gives the mesh that placements are for."""
        module, modules = imported.module, (*imported.modules, *self.modules)
        own = pipeline_mesh(module) or mesh_of(module)
        if not isinstance(whole := own if mesh is None else mesh, Mesh):
            return mesh
        if STAGE_AXIS in own.axes and own != whole:
            raise ShardingError(f"mesh: the module is written for {own!r}, not {whole!r}")
        if STAGE_AXIS not in whole.axes:
            self._refuse(f"{whole!r} has no axis {STAGE_AXIS}; add one, as in Mesh(pp=2)")
            return mesh
        if use := _ordinary_use(module, whole, shard):
            self._refuse(f"{use} has an entry for {STAGE_AXIS}; list only the other axes")
            return mesh
        if STAGE_AXIS not in own.axes and own not in (whole.of_stage, Mesh()):
            raise ShardingError(
                f"mesh: the module is written for {own!r}, so its stages need a mesh such as "
                f"Mesh({STAGE_AXIS}={whole.stage_count}, {own}), not {whole!r}"
            )
        if own == whole and PIPELINE not in module.attributes:
            del module.attributes[MESH]
        module.attributes[PIPELINE] = MeshAttr(whole)
        if self.stages is not None:
            module.attributes[STAGES] = self._checked_stages(whole)
            check_keys(self.stages, names_in(entry_function(module)).union(filter(None, modules)))
        if self.microbatches is not None:
            if (count := _count(self.microbatches, 1, MAX_MICROBATCHES)) is None:
                raise ShardingError(
                    f"microbatches: expected 1 to {MAX_MICROBATCHES}, not {self.microbatches!r}"
                )
            module.attributes[MICROBATCHES] = integer(count)
        return whole.of_stage

    def _refuse(self, reason: str) -> None:
        if self.stages or self.microbatches not in (None, 1):
            raise ShardingError(f"{'stages' if self.stages else 'microbatches'}: {reason}")

    def _checked_stages(self, mesh: Mesh) -> DictionaryAttr:
        if not (isinstance(self.stages, Mapping) and all(isinstance(k, str) for k in self.stages)):
            raise ShardingError(
                f'stages: expected paths and stages, such as {{"fc1": 0}}, not {self.stages!r}'
            )
        checked, last = {}, mesh.stage_count - 1
        for key, given in self.stages.items():
            if (stage := _count(given, 0, last)) is None:
                raise ShardingError(
                    f'stages: "{key}" cannot be in stage {given!r}: {mesh!r} has stages 0 to {last}'
                )
            checked[key] = integer(stage)
        return DictionaryAttr(checked)
