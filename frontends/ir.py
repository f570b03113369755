"""A model that is already IR: a module, or the path of a `.mlir` file."""

from collections.abc import Iterator, Sequence
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp, TupleType
from xdsl.ir import Attribute

from meshloom.core.convention import Container, Convention, Parameter
from meshloom.core.errors import ModelError
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.stages import stage_functions
from meshloom.dialects.text.module import parse, read_text
from meshloom.dialects.verifier import verify
from meshloom.frontends.formats import FILE_KINDS
from meshloom.frontends.imported import Imported


def _read(path: Path) -> ModuleOp:
    if path.suffix.lower() != ".mlir":
        raise ModelError(f'cannot compile "{path}": a model given by path must be {FILE_KINDS}')
    return parse(read_text(path), str(path))


def _leaves(name: str, kind: Attribute) -> Iterator[str]:
    if isinstance(kind, TupleType):
        for position, item in enumerate(kind.types):
            yield from _leaves(f"{name}.{position}", item)
    else:
        yield name


def _tree(kinds: Sequence[Attribute], positions: Iterator[int]) -> Container:
    items = (
        _tree(k.types.data, positions) if isinstance(k, TupleType) else next(positions)
        for k in kinds
    )
    return Container("tuple", tuple(items))


def import_ir(model: ModuleOp | str | PathLike[str], inputs: Any) -> Imported:
    """The caller's module is copied. A function with one result returns it bare."""
    if isinstance(model, ModuleOp):
        verify(module := model.clone())
    else:
        module = _read(Path(model))
    return as_imported(module, inputs)


def as_imported(module: ModuleOp, inputs: Any = None) -> Imported:
    """The module itself, which is taken to be valid."""
    if stage_functions(module):
        raise ModelError(
            "the module is split into stages already; compile it as one function, "
            "or run it with meshloom-opt --run"
        )
    function = entry_function(module)
    kinds = {p.name: p.value.type for p in parameters(function) if p.role == "input"}
    results = _tree(function.function_type.outputs.data, count())
    convention = Convention(
        tuple(map(Parameter, kinds)),
        tuple(leaf for name, kind in kinds.items() for leaf in _leaves(name, kind)),
        results.items[0] if len(results.items) == 1 else results,
    )
    args = inputs if isinstance(inputs, tuple | list) else (inputs,)
    examples = [] if inputs is None else convention.flatten(args, {})
    return Imported(module, {}, {}, examples, convention, convention.flatten, convention.unflatten)
