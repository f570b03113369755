"""Which stage the user's `stages` gives each module path and weight."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from xdsl.dialects import func
from xdsl.ir import Operation

from meshloom.core.errors import ShardingError, suggestion
from meshloom.dialects.dist import ReshardOp
from meshloom.dialects.locations import module_paths
from meshloom.dialects.relax.function import parameters


def path_of(op: Operation) -> str:
    """The module that it came from, or "". A reshard's location names its cause instead."""
    return "" if isinstance(op, ReshardOp) else next(iter(module_paths(op)), "")


def lineage(name: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = name.split(".") if name else []
    return [".".join(parts[: n + 1]) for n in range(len(parts))]


def names_in(function: func.FuncOp) -> set[str]:
    """Its module paths, weights and states, and the modules around them."""
    stored = (p.name for p in parameters(function) if p.role != "input")
    found = {*map(path_of, function.body.block.ops), *stored}
    return {outer for name in found for outer in lineage(name)}


def _covered(key: str, names: set[str]) -> set[str]:
    named = {key} if key in names else {name for name in names if fnmatchcase(name, key)}
    return {name for name in names if not named.isdisjoint(lineage(name))}


def check_keys(keys: Iterable[str], names: set[str]) -> None:
    for key in keys:
        if not _covered(key, names):
            inner = sorted((n for n in names if n.endswith(f".{key}")), key=lambda n: (len(n), n))
            near = f'\n  did you mean "{inner[0]}"?' if inner else suggestion(key, sorted(names))
            raise ShardingError(f'stages: "{key}" matches no module or weight{near}')


def stages_by_name(stages: Mapping[str, int], names: set[str]) -> dict[str, int]:
    """A key covers what it matches and all inside that. Of two keys, the one that covers only a
    part of the other wins, and otherwise a full name beats a glob.
    """
    covered = {key: _covered(key, names) for key in stages}

    def beats(key: str, other: str) -> bool:
        if covered[key] < covered[other] or covered[other] < covered[key]:
            return covered[key] < covered[other]
        return key in names and other not in names

    found: dict[str, int] = {}
    for name in sorted(names):
        keys = [key for key in stages if name in covered[key]]
        best = [key for key in keys if not any(beats(other, key) for other in keys)] or keys
        for key in best:
            if found.setdefault(name, stages[key]) != stages[key]:
                raise ShardingError(
                    f'stages: "{best[0]}" and "{key}" give "{name}" different stages'
                )
    return found
