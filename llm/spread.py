"""How a language model is to lie on the workers. Checking that imports no compiler."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from meshloom.core.errors import ShardingError
from meshloom.core.memory import parse_limit
from meshloom.core.mesh import Mesh
from meshloom.frontends import huggingface

if TYPE_CHECKING:
    from meshloom.frontends.huggingface import CausalModel
    from meshloom.frontends.imported import Imported


@dataclass(frozen=True)
class Spread:
    """Every field is part of the key under which a compilation is cached."""

    mesh: Mesh
    automatic: bool
    memory_limit: int | None
    stages: tuple[tuple[str, int], ...]

    @staticmethod
    def of(
        mesh: Mesh | None,
        shard: object = None,
        memory_limit: int | str | None = None,
        stages: Mapping[str, int] | None = None,
    ) -> Spread:
        if shard not in (None, "auto"):
            raise ShardingError(f'shard: a language model takes only "auto", not {shard!r}')
        limit = None if memory_limit is None else parse_limit(memory_limit)
        automatic = shard is not None or limit is not None
        return Spread(mesh or Mesh(), automatic, limit, tuple(sorted((stages or {}).items())))

    def annotated(self, model: CausalModel, decoder: Imported, slots: int = 1) -> Imported:
        """A copy of the model's decoder, with its placements and stages."""
        from meshloom.driver.annotate import note_examples
        from meshloom.driver.building import import_model
        from meshloom.driver.staging import Staging

        shard = huggingface.default_plan(model, self.mesh, self.automatic)
        staging = Staging(dict(self.stages) or None, modules=decoder.modules)
        limit = self.memory_limit
        imported = import_model(decoder.module, None, self.mesh, shard, None, limit, staging)
        # Most steps decode, so that is what a plan must make fast.
        note_examples(imported.module, [(slots, 1)])
        return imported
