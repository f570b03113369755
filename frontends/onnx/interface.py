"""A model's inputs and results: their sizes, their examples, and how a call names them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, TypeProto

from meshloom.core.convention import Constant, Container, Convention, Parameter, Tree, is_tensor
from meshloom.core.dtypes import DType
from meshloom.core.errors import ModelError, suggestion
from meshloom.core.naming import Namer
from meshloom.core.sizes import Expr, Size, format_shape, symbol
from meshloom.dialects.syntax import Spec
from meshloom.frontends.dynamic import Dynamic, named_dimensions
from meshloom.frontends.graph import Value
from meshloom.frontends.onnx.draft import Draft
from meshloom.frontends.onnx.reading import element_type
from meshloom.frontends.onnx.static_values import Pins
from meshloom.frontends.onnx.table import Datum, expect

_NONE = Constant("None")


@dataclass(frozen=True)
class _Declared:
    """Each of `dims` is a number, a name, or "" for neither."""

    dtype: DType
    dims: tuple[int | str, ...]

    @property
    def shape(self) -> tuple[int | str, ...]:
        return self.dims


class Interface:
    """`examples` has the example of each tensor that came with one, and `sizes` its symbols'.

    An input that is a sequence has a tensor for each item of its example: `name.0` and so on.
    """

    def __init__(self, graph: GraphProto, inputs: Any, dynamic: Dynamic | None) -> None:
        stored = {each.name for each in graph.initializer}
        stored |= {each.values.name for each in graph.sparse_initializer}
        types = {each.name: each.type for each in graph.input if each.name not in stored}
        given = _by_name(list(types), inputs)
        self.examples: dict[str, Any] = {}
        self.sizes: dict[Expr, int] = {}
        self._outputs = [each.name for each in graph.output]
        self._declared: dict[str, _Declared] = {}
        self._leaves = {name: self._flatten(name, kind, given) for name, kind in types.items()}
        dimensions = named_dimensions(dynamic or {}, self._declared | self.examples)
        self.asked = set(dimensions.values())
        self._namer = Namer(name.leaf.name for name in self.asked)
        self._symbols: dict[str, Expr] = {name.leaf.name: name for name in self.asked}
        self._shapes = {name: self._shape(name, dimensions) for name in self._declared}
        self.symbols = {n for shape in self._shapes.values() for n in shape if isinstance(n, Expr)}

    def _flatten(
        self, name: str, kind: TypeProto, given: Mapping[str, Any]
    ) -> str | list[str] | None:
        example = given.get(name)
        if kind.HasField("optional_type"):
            if name in given and example is None:
                return None
            kind = kind.optional_type.elem_type
        if kind.HasField("sequence_type"):
            is_list = isinstance(example, list | tuple)
            expect(is_list, f'the input "{name}" is a sequence, so it needs a list as its example')
            items = {f"{name}.{position}": item for position, item in enumerate(example or ())}
            for leaf in items:
                self._declare(leaf, kind.sequence_type.elem_type, items)
            return list(items)
        self._declare(name, kind, given)
        return name

    def _declare(self, name: str, kind: TypeProto, given: Mapping[str, Any]) -> None:
        subject, tensor = f'the input "{name}"', kind.tensor_type
        expect(kind.HasField("tensor_type"), f"{subject} is no dense tensor")
        try:
            dtype = element_type(tensor.elem_type)
        except ModelError as error:
            raise ModelError(f"{subject}: {error}") from None
        dims = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
            for dim in tensor.shape.dim
        )
        if name in given:
            example = self.examples[name] = _example(subject, given[name], dtype)
            dims = dims if tensor.HasField("shape") else tuple(map(int, example.shape))
            pairs = zip(dims, example.shape, strict=False)
            expect(
                len(dims) == len(example.shape) and all(type(a) is str or a == b for a, b in pairs),
                f"{subject} has the shape [{', '.join(str(dim) or '?' for dim in dims)}], "
                f"but its example has {format_shape(example.shape)}",
            )
        else:
            expect(tensor.HasField("shape"), f"{subject} declares no shape; give an example of it")
        self._declared[name] = _Declared(dtype, dims)

    def _shape(self, name: str, dimensions: Mapping[tuple[str, int], Expr]) -> tuple[Size, ...]:
        shape: list[Size] = []
        for axis, dim in enumerate(self._declared[name].dims):
            example = int(self.examples[name].shape[axis]) if name in self.examples else None
            size: Size | None = dimensions.get((name, axis))
            if size is None:
                size = dim if isinstance(dim, int) else self._symbol(dim, f"{name}_{axis}", example)
            known = dim if isinstance(dim, int) else example
            if isinstance(size, Expr) and known is not None:
                self.sizes.setdefault(size, known)
            shape.append(size)
        return tuple(shape)

    def _symbol(self, text: str, place: str, example: int | None) -> Expr:
        """Exporters reuse a name for sizes that differ, so it counts only if the examples agree."""
        shared = self._symbols.get(text)
        if shared is not None and example in (None, self.sizes.get(shared, example)):
            return shared
        fresh = symbol(self._namer(text if any(map(str.isalpha, text)) else place))
        if any(map(str.isalpha, text)):
            self._symbols.setdefault(text, fresh)
        return fresh

    def arguments(self, graph: Draft, pins: Pins) -> dict[str, Datum]:
        def argument(name: str) -> Value:
            dtype = self._declared[name].dtype
            if name in pins.inputs:
                return graph.constant(np.array(self.examples[name].tolist(), dtype.library_name))
            sizes = self._shapes[name]
            shape = (
                self.sizes[n] if isinstance(n, Expr) and n in pins.symbols else n for n in sizes
            )
            return graph.input(name, Spec(tuple(shape), dtype))

        return {
            name: list(map(argument, own))
            if isinstance(own, list)
            else (own and argument(own)) or None
            for name, own in self._leaves.items()
        }

    def feeds(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The model's inputs, from these tensors and the examples of the others."""

        def value(name: str) -> Any:
            dtype = self._declared[name].dtype.library_name
            return given[name] if name in given else np.array(self.examples[name].tolist(), dtype)

        return {
            name: list(map(value, own)) if isinstance(own, list) else own and value(own)
            for name, own in self._leaves.items()
        }

    def convention(self, pins: Pins, results: Sequence[Datum]) -> Convention:
        """One result is returned bare, and several as a named tuple."""
        fixed = {name: _NONE for name, own in self._leaves.items() if own is None}
        fixed |= {
            name: Constant(repr(self.examples[name].tolist())) for name in sorted(pins.inputs)
        }
        positions = count()
        trees = tuple(_tree(result, positions) for result in results)
        keys = tuple(Constant(repr(name)) for name in self._outputs)
        return Convention(
            tuple(map(Parameter, self._leaves)),
            tuple(name for name in self._declared if name not in fixed),
            trees[0] if len(trees) == 1 else Container("namedtuple", trees, keys, "Outputs"),
            fixed,
        )


def _tree(result: Datum, positions: Iterator[int]) -> Tree:
    if isinstance(result, list):
        return Container("list", tuple(next(positions) for _ in result))
    return _NONE if result is None else next(positions)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    takes = f"the model takes ({', '.join(names)})"
    if inputs is None or isinstance(inputs, Mapping):
        for name in inputs or ():
            near = suggestion(str(name), names)
            expect(name in names, f'inputs: there is no input "{name}"; {takes}{near}')
        return inputs or {}
    given = inputs if isinstance(inputs, tuple | list) else (inputs,)
    expect(len(given) == len(names), f"inputs: {takes}, but there are {len(given)} examples")
    return dict(zip(names, given, strict=True))


def _example(subject: str, value: Any, dtype: DType) -> Any:
    """A tensor of any library stays as it is."""
    if not is_tensor(value):
        expect(isinstance(value, int | float | list | tuple), f"{subject} needs an array")
        try:
            value = np.asarray(value)
        except ValueError:
            raise ModelError(f"{subject} needs an array") from None
    is_right = DType.named(str(value.dtype)) is dtype
    expect(is_right, f"{subject} is {dtype.library_name}, but its example is {value.dtype}")
    return value
