"""Finding a model's weights among the names in its checkpoint."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from transformers import conversion_mapping
from transformers import core_model_loading as loading

from meshloom.frontends.failures import reported

Conversion: TypeAlias = Any
"""JSON: the name of a stored tensor, or a step with its inputs and options, as a list of three."""

# Older checkpoints hold these, which today's models compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$")


class Match(NamedTuple):
    """`names` has the stored name for each in the state dict, and `aliases` for each other name
    of a tied weight. `conversions` make the weights that are stored in another form, such as an
    expert at a time. `unused` are the stored tensors that belong to no weight.
    """

    names: dict[str, str]
    aliases: dict[str, str]
    conversions: dict[str, Conversion]
    unused: list[str]


def match(module: Any, stored: Collection[str] | None, untied: Collection[str] = ()) -> Match:
    """A checkpoint may hold a tied weight under any of its names, and lack the base's prefix.

    Each of the names in `untied`, the model's or the checkpoint's, is a weight of its own. If the
    checkpoint lacks it, it is made of the tensor that it was tied to.
    """
    ties: dict[int, list[str]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        ties.setdefault(id(tensor), []).append(name)
    with reported("cannot match the checkpoint to the model"):
        renamed, conversions, taken = _converted(module, stored or ())
    found, held = Match({}, {}, conversions, []), {*(stored or ())} - taken | conversions.keys()
    for tied in ties.values():
        keys = {name: name if name in conversions else renamed.get(name, name) for name in tied}
        taken.update(keys.values())
        # One that is missing keeps its name, and the loader lists it with any other faults.
        source = next((key for key in keys.values() if key in held), tied[0])
        alone = [name for name in tied if name in untied or keys[name] in untied]
        for group in filter(None, [[n for n in tied if n not in alone], *([n] for n in alone)]):
            kept = next((keys[name] for name in group if keys[name] in held), group[0])
            if kept not in held and kept != source:
                conversions[kept] = conversions.get(source, source)
            found.names.update(dict.fromkeys(group, kept))
            found.aliases.update({keys[name]: kept for name in group if keys[name] != kept})
    buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
    prefix = f"{module.base_model_prefix}."
    harmless = "|".join([*_OBSOLETE, *(module._keys_to_ignore_on_load_unexpected or ())])
    for key in sorted({*(stored or ())} - taken, key=loading.dot_natural_key):
        if buffers.isdisjoint((key, prefix + key)) and not re.search(harmless, key):
            found.unused.append(key)
    return found


def _converted(
    module: Any, stored: Collection[str]
) -> tuple[dict[str, str], dict[str, Conversion], set[str]]:
    """By the model's names, what transformers would rename and what it would convert. Then the
    stored tensors that it would convert.
    """
    mapping = conversion_mapping.get_model_conversion_mapping(module)
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    owners = {pattern: each for each in converters for pattern in each.source_patterns}
    state, renamed = module.state_dict(), dict[str, str]()
    runs: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, module.base_model_prefix, state
        )
        if name in state and pattern is None:
            renamed[name] = key
        elif name in state and pattern is not None:
            runs[name][pattern].append(key)
    shapes = {name: list(tensor.shape) for name, tensor in state.items()}
    conversions: dict[str, Conversion] = {}
    for name, own in runs.items():
        conversions.update(_steps(module, name, owners[next(iter(own))], own, shapes))
    taken = {key for own in runs.values() for run in own.values() for key in run}
    return renamed, conversions, taken


def _steps(
    module: Any,
    name: str,
    converter: Any,
    runs: Mapping[str, list[str]],
    shapes: Mapping[str, list[int]],
) -> Iterator[tuple[str, Conversion]]:
    """`name` is the first of the weights that the converter makes of these runs of tensors."""
    first = converter.target_patterns[0]
    targets = [name.replace(first, each) for each in converter.target_patterns]
    parts: list[list[Conversion]] = [runs[p] for p in converter.source_patterns if p in runs]

    def keeps_start(step: Any, more: int) -> bool:
        """Whether, of a tensor with so many more rows than the weight, it gives the first ones."""
        given = torch.empty(shapes[name][0] + more, *shapes[name][1:], device="meta")
        about = {"model": module, "config": module.config, "full_layer_name": name}
        patterns = converter.source_patterns, converter.target_patterns
        try:
            (made,) = step.convert({next(iter(runs)): [given]}, *patterns, **about).values()
            layout = list(made.shape), made.stride(), made.storage_offset(), made._version
        except Exception:
            return False
        is_view = made is given or made._base is given
        return is_view and layout == (shapes[name], given.stride(), 0, 0)

    for step in converter.operations:
        kind, flat = type(step), [each for run in parts for each in run]
        if kind is loading.MergeModulelist:
            parts = [[["stack", run, {"axis": step.dim}]] for run in parts]
        elif kind is loading.Concatenate:
            parts = [[["concatenate", flat, {"axis": step.dim}]]]
        elif kind in (loading.Chunk, getattr(loading, "Split", None)):
            sizes = [shapes[each][step.dim] for each in targets]
            options = {"sizes": sizes, "axis": step.dim}
            parts = [[["split", flat, options | {"part": n}]] for n in range(len(targets))]
        elif kind is loading.Transpose:
            unless = shapes[name] if step.check_dims else None
            parts = [[["swap", flat, {"axes": [step.dim0, step.dim1], "unless": unless}]]]
        elif kind is getattr(loading, "Interleave", None) and not step.inverse:
            parts = [[["deinterleave", flat, {"axis": step.dim}]]]
        elif len(flat) == len(targets) == 1 and keeps_start(step, 0):
            # Some checkpoints pad their vocabulary.
            cut = [["first", flat, {"count": shapes[name][0]}]]
            parts = [cut if keeps_start(step, 1) else flat]
        else:
            parts = [[[kind.__name__, flat, {}]] for _ in targets]
            break
    return zip(targets, (run[0] for run in parts), strict=False)
