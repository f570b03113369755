"""Finding the passes that a user names, among Meshloom's and those of installed packages."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from xdsl.passes import ModulePass

from meshloom.core.errors import CompileError, suggestion
from meshloom.dialects import plugins
from meshloom.driver.pass_manager.levels import LEVELS
from meshloom.driver.pass_manager.registry import PASSES, anchor_of
from meshloom.driver.pass_manager.typed_options import typed_options, with_options


def pass_names() -> list[str]:
    return [*PASSES, *plugins.installed(plugins.PASSES)]


def find_pass(name: object, others: Sequence[str] = ()) -> type[ModulePass]:
    """`others` are further names to suggest."""
    if not isinstance(name, str):
        raise CompileError(f'expected the name of a pass, such as "fuse-kernels", not {name!r}')
    if name in plugins.installed(plugins.PASSES):
        found = plugins.load(plugins.PASSES, name)
        if not (isinstance(found, type) and issubclass(found, ModulePass)):
            raise CompileError(f'the plugin "{name}" is no subclass of ModulePass, but {found!r}')
        if _own_name(found) != name:
            raise CompileError(f'the plugin "{name}" gives a pass of another name, "{found.name}"')
        return found
    if name not in PASSES:
        raise CompileError(f'there is no pass "{name}"{suggestion(name, [*pass_names(), *others])}')
    return PASSES[name]


def _own_name(kind: type[ModulePass]) -> str:
    """The name of a user's pass."""
    if not isinstance(name := getattr(kind, "name", None), str):
        raise CompileError(f'{kind.__name__} needs a name, as in `name = "my-pass"`')
    if name in PASSES:
        raise CompileError(f'"{name}" is the name of a built-in pass; give that one by its name')
    if (anchor := anchor_of(kind)) not in PASSES:
        near = suggestion(str(anchor), PASSES)
        raise CompileError(f'{name} cannot come after "{anchor}", which is no built-in pass{near}')
    return name


class Resolved(NamedTuple):
    """The fields of a `PassContext` that name passes."""

    required: tuple[str, ...]
    disabled: frozenset[str]
    config: Mapping[str, Mapping[str, object]]
    added: tuple[ModulePass, ...]


def resolve(
    required: Sequence[object], disabled: Sequence[object], config: Mapping[str, object]
) -> Resolved:
    given = {_own_name(type(each)): each for each in required if isinstance(each, ModulePass)}

    def kind_of(name: object) -> type[ModulePass]:
        if isinstance(name, ModulePass):
            name = name.name
        is_given = isinstance(name, str) and name in given
        return type(given[str(name)]) if is_given else find_pass(name, list(given))

    unwanted = frozenset(kind_of(name).name for name in disabled)
    for name in sorted(unwanted & PASSES.keys() - LEVELS.keys()):
        raise CompileError(
            f"{name} cannot be disabled: a right program needs it\n"
            f"  the optional passes are {', '.join(LEVELS)}"
        )
    options: dict[str, dict[str, object]] = {}
    for key, value in config.items():
        name, _, option = str(key).strip().rpartition(".")
        if not (name and option):
            raise CompileError(f'"{key}" names no option of a pass; write PASS.OPTION=VALUE')
        options.setdefault(name, {}).update(typed_options(kind_of(name), {option: value}))
    wanted = {kind.name: kind for kind in map(kind_of, required) if kind.name not in unwanted}
    added = tuple(
        with_options(given.get(name, kind), options.get(name, {}))
        for name, kind in wanted.items()
        if name == "dce" or name not in PASSES
    )
    frozen = {name: MappingProxyType(values) for name, values in options.items()}
    return Resolved(tuple(wanted), unwanted, MappingProxyType(frozen), added)
