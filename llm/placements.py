"""How a language model's step lies on the workers. Checking the options imports no compiler."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from meshloom.core.errors import ShardingError
from meshloom.core.memory import parse_limit
from meshloom.core.mesh import Mesh
from meshloom.driver.fitting import PREFILL_CHUNK
from meshloom.driver.options import CompileOptions
from meshloom.frontends import huggingface
from meshloom.frontends.huggingface.form import PAGE_SIZE

if TYPE_CHECKING:
    from meshloom.frontends.huggingface import CausalModel
    from meshloom.frontends.imported import Imported

_USUAL_LENGTH = 16


def placement_key(options: CompileOptions) -> tuple[object, ...]:
    """All that `place_step` reads of the options, for the cache."""
    limit = None if options.memory_limit is None else parse_limit(options.memory_limit)
    stages = sorted((options.stages or {}).items())
    return options.mesh or Mesh(), _is_automatic(options), limit, stages, options.microbatches


def _is_automatic(options: CompileOptions) -> bool:
    if options.shard not in (None, "auto"):
        raise ShardingError(f'shard: a language model takes only "auto", not {options.shard!r}')
    return options.shard is not None or options.memory_limit is not None


def place_step(
    model: CausalModel, step: Imported, options: CompileOptions, context: int, slots: int = 1
) -> Imported:
    """A copy of the model's step, with its placements and stages.

    A memory limit counts the arena of a prompt's longest chunk, at the end of the `context`.
    """
    from meshloom.dialects.dist import LARGEST_SIZES
    from meshloom.driver.annotate import note_examples
    from meshloom.driver.importing import distribute
    from meshloom.frontends.ir import as_imported

    mesh = options.mesh or Mesh()
    shard = huggingface.default_plan(model, mesh, _is_automatic(options))
    imported = replace(as_imported(step.module.clone()), modules=step.modules)
    distribute(imported, replace(options, mesh=mesh, shard=shard, stages=options.stages or None))
    # Most steps decode, so that is what a plan must make fast.
    usual = {"tokens": (slots, 1), "past": (_USUAL_LENGTH,), "source": (0, _USUAL_LENGTH)}
    form = model.survey.form
    usual |= {"scored": (1,), "pages": (slots, form.least_pages(context))}
    note_examples(imported.module, [usual.get(name, ()) for name in step.convention.inputs])
    if options.memory_limit is not None:
        chunk = min(form.chunk(context) or context, PREFILL_CHUNK)
        largest = usual | {"tokens": (1, chunk), "pages": (1, -(context // -PAGE_SIZE))}
        shapes = [largest.get(name, ()) for name in step.convention.inputs]
        note_examples(imported.module, shapes, LARGEST_SIZES)
    return replace(imported, aliases=step.aliases)
