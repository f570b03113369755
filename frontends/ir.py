"""A model that is already IR: a module, or the path of a `.mlir` file."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp, TupleType
from xdsl.ir import Attribute

from meshloom.core.errors import ExecutionError, ModelError
from meshloom.dialects.relax.function import entry_function, parameters
from meshloom.dialects.text import parse, parse_errors, verify
from meshloom.frontends.imported import Imported


def _read(path: Path) -> ModuleOp:
    if path.suffix != ".mlir":
        raise ModelError(f'cannot compile "{path}": a model given by path must be a .mlir file')
    try:
        with parse_errors():
            return parse(path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def _leaves(name: str, kind: Attribute, value: Any) -> Iterator[Any]:
    if not isinstance(kind, TupleType):
        yield value
    elif isinstance(value, tuple | list) and len(value) == len(kind.types):
        for item_kind, item in zip(kind.types, value, strict=True):
            yield from _leaves(name, item_kind, item)
    else:
        raise ExecutionError(f'the input "{name}" must have the structure {kind}')


def _nested(kind: Attribute, results: Iterator[Any]) -> Any:
    if isinstance(kind, TupleType):
        return tuple(_nested(item, results) for item in kind.types)
    return next(results)


def import_ir(model: ModuleOp | str | PathLike[str], inputs: Any) -> Imported:
    """The caller's module is copied. A function with one result returns it bare."""
    if isinstance(model, ModuleOp):
        verify(module := model.clone())
    else:
        module = _read(Path(model))
    function = entry_function(module)
    kinds = {p.name: p.value.type for p in parameters(function) if p.role == "input"}
    results = function.function_type.outputs.data

    def flatten(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(kinds, args, strict=False)) | dict(kwargs)
        if given.keys() != kinds.keys() or len(args) + len(kwargs) != len(kinds):
            raise ExecutionError(f"the program takes the inputs ({', '.join(kinds)})")
        return [leaf for name, kind in kinds.items() for leaf in _leaves(name, kind, given[name])]

    def unflatten(flat: Sequence[Any]) -> Any:
        remaining = iter(flat)
        nested = tuple(_nested(kind, remaining) for kind in results)
        return nested[0] if len(nested) == 1 else nested

    examples = (
        []
        if inputs is None
        else flatten(inputs if isinstance(inputs, tuple | list) else (inputs,), {})
    )
    return Imported(module, {}, {}, examples, flatten, unflatten)
