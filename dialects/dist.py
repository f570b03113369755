"""The dist dialect: tensors placed on a mesh, in the global view."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple, Self

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerAttr, ModuleOp
from xdsl.ir import Attribute, Data, Dialect, SSAValue, TypeAttribute
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from meshloom.core.dtypes import DType
from meshloom.core.errors import ShardingError
from meshloom.core.layout import Layout, place
from meshloom.core.memory import parse_limit
from meshloom.core.mesh import Mesh
from meshloom.core.placement import Placement, format_placement, parse_placement
from meshloom.core.sizes import Expr, symbol
from meshloom.dialects.identity import ByInheritance
from meshloom.dialects.relax.function import Annotation, graph_functions
from meshloom.dialects.relax.types import TensorLike, TensorType, spec_of
from meshloom.dialects.syntax import Spec, as_parse_error, parse_spec, parse_value, require

MESH = "dist.mesh"
"""On the module: its mesh, which the local view no longer has in its types."""

LOCAL_VIEW = "dist.local_view"
"""On the module: its functions are one worker's, and take that worker's shards."""

GLOBAL = "dist.global"
"""On an argument or result in the local view: the type of the whole tensor."""

AUTO = "dist.auto"
"""On an argument: `plan-sharding` is to choose its placement."""

MEMORY_LIMIT = "dist.memory_limit"
"""On the module: the most bytes of weights, state and arena that a worker may hold."""

ARENAS = "dist.arenas"
"""On the module: in order, the bytes of arena with which earlier attempts passed that limit."""

LARGEST_SIZES = "dist.largest_sizes"
"""On the module: the values of symbols at which the arena counts, where those are not the usual."""

TRAINING = "dist.training"
"""On the module: it is a training step. Its gradients cross in buckets, and values that the
backward pass needs may be computed again.
"""

USUAL_SIZES = "dist.usual_sizes"
"""On the module: the values of symbols for which a plan is to be fast."""


def _parse_mesh(parser: AttrParser) -> Mesh:
    def axis() -> str:
        name = parser.parse_identifier()
        parser.parse_punctuation("=")
        return f"{name}={parser.parse_integer(allow_boolean=False)}"

    with as_parse_error(parser):
        axes = parser.parse_comma_separated_list(parser.Delimiter.ANGLE, axis)
        return Mesh.parse(",".join(axes), keep_case=True) if axes else Mesh()


class Sharding(NamedTuple):
    """`mesh<dp=2, tp=4>, "R, S[0]"`"""

    mesh: Mesh
    placement: Placement

    def __str__(self) -> str:
        return f'mesh<{self.mesh}>, "{format_placement(self.placement)}"'

    @staticmethod
    def parse(parser: AttrParser) -> Sharding:
        parser.parse_keyword("mesh")
        mesh = _parse_mesh(parser)
        parser.parse_punctuation(",")
        with as_parse_error(parser):
            return Sharding(mesh, parse_placement(parser.parse_str_literal()))


@irdl_attr_definition
class MeshAttr(Data[Mesh]):
    """`#dist.mesh<dp=2, tp=4>`"""

    name = "dist.mesh"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Mesh:
        return _parse_mesh(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class ShardingAttr(Data[Sharding]):
    """An annotation's mesh and placement, as the generic syntax shows them."""

    name = "dist.sharding"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Sharding:
        with parser.in_angle_brackets():
            return Sharding.parse(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class DistTensorType(
    Data[tuple[Layout, DType]], TypeAttribute, TensorLike, metaclass=ByInheritance
):
    """`!dist.tensor<[576, 64], f32, mesh<tp=2>, "S[0: 9 x 64]">`, with the global shape."""

    name = "dist.tensor"

    @property
    def layout(self) -> Layout:
        return self.data[0]

    @cached_property
    def spec(self) -> Spec:
        return Spec(self.layout.shape, self.data[1])

    @property
    def local(self) -> TensorType:
        return TensorType(Spec(self.layout.local_shape, self.data[1]))

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Layout, DType]:
        with parser.in_angle_brackets(), as_parse_error(parser):
            spec = parse_spec(parser)
            parser.parse_punctuation(",")
            return place(spec.shape, *Sharding.parse(parser)), spec.dtype

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.spec}, {Sharding(self.layout.mesh, self.layout.placement)}>")


@irdl_op_definition
class AnnotateOp(IRDLOperation, Annotation, metaclass=ByInheritance):
    """`%w1 = dist.annotate %w mesh<tp=2>, "S[0]"`: the result must have this placement.

    If it is the only use of a function argument, the argument arrives with that placement.
    `mesh<>, "R"` replicates a tensor on whatever mesh the module is given.
    """

    name = "dist.annotate"
    source = operand_def()
    sharding = prop_def(ShardingAttr)
    result = result_def()

    def __init__(self, source: SSAValue, sharding: Sharding) -> None:
        super().__init__(
            operands=[source],
            properties={"sharding": ShardingAttr(sharding)},
            result_types=[source.type],
        )

    def verify_(self) -> None:
        require(self.source.type == self.result.type, "the result has the operand's type")
        try:
            place(spec_of(self.source).shape, *self.sharding.data)
        except ShardingError as error:
            raise VerifyException(str(error)) from None

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(parse_value(parser), Sharding.parse(parser))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.source)
        printer.print_string(f" {self.sharding.data}")


@irdl_op_definition
class ReshardOp(IRDLOperation, metaclass=ByInheritance):
    """`%y = dist.reshard %x : type`: the same tensor with another placement."""

    name = "dist.reshard"
    source = operand_def(DistTensorType)
    result = result_def(DistTensorType)
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, result: Attribute) -> None:
        super().__init__(operands=[source], result_types=[result])

    def verify_(self) -> None:
        require(spec_of(self.source) == spec_of(self.result), "a reshard keeps shape and type")
        require(layout_of(self.source).mesh == layout_of(self.result).mesh, "the meshes differ")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source = parse_value(parser)
        parser.parse_punctuation(":")
        return cls(source, parser.parse_type())

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.source)
        printer.print_string(" : ")
        printer.print_attribute(self.result.type)


def layout_of(value: SSAValue) -> Layout:
    if not isinstance(value.type, DistTensorType):
        raise ShardingError("a tensor has no placement; run propagate-sharding first")
    return value.type.layout


def has_global_view(module: ModuleOp) -> bool:
    return DistTensorType in {type(value.type) for value in _used_or_made(module)}


def _used_or_made(module: ModuleOp) -> list[SSAValue]:
    """The values of its graphs, less the arguments that nothing reads."""
    blocks = [block for function in graph_functions(module) for block in function.body.blocks]
    used = [value for block in blocks for value in block.args if value.first_use]
    return [*used, *(value for block in blocks for op in block.ops for value in op.results)]


def expect_local_view(module: ModuleOp, step: str) -> None:
    if has_global_view(module):
        raise ShardingError(
            f"{step} needs the local view; run lower-global-view-to-local-view first"
        )


def memory_limit_of(module: ModuleOp) -> int | None:
    limit = module.attributes.get(MEMORY_LIMIT)
    return parse_limit(limit.value.data) if isinstance(limit, IntegerAttr) else None


def set_memory_limit(module: ModuleOp, limit: object) -> None:
    module.attributes[MEMORY_LIMIT] = IntegerAttr(min(parse_limit(limit), 2**63 - 1), 64)


def arenas_of(module: ModuleOp) -> list[int]:
    given = module.attributes.get(ARENAS)
    items = given.data if isinstance(given, ArrayAttr) else ()
    found = [item.value.data for item in items if isinstance(item, IntegerAttr)]
    if len(found) < len(items) or min(found, default=0) < 0:
        raise ShardingError(f"{ARENAS} needs numbers of bytes, not {given}")
    return found


def set_arenas(module: ModuleOp, arenas: Iterable[int]) -> None:
    module.attributes[ARENAS] = ArrayAttr(IntegerAttr(nbytes, 64) for nbytes in arenas)


def usual_sizes_of(module: ModuleOp, key: str = USUAL_SIZES) -> dict[Expr, int]:
    given, sizes = module.attributes.get(key), {}
    for name, size in given.data.items() if isinstance(given, DictionaryAttr) else ():
        if not isinstance(size, IntegerAttr) or size.value.data < 0:
            raise ShardingError(f'{key}: "{name}" needs a size, not {size}')
        sizes[symbol(name)] = size.value.data
    return sizes


def set_usual_sizes(module: ModuleOp, sizes: Mapping[Expr, int], key: str = USUAL_SIZES) -> None:
    entries = {str(name): IntegerAttr(size, 64) for name, size in sizes.items()}
    module.attributes[key] = DictionaryAttr(dict(sorted(entries.items())))


def mesh_of(module: ModuleOp) -> Mesh:
    """The one mesh that the module names anywhere, or else a single worker."""
    declared = module.attributes.get(MESH)
    meshes = {declared.data} if isinstance(declared, MeshAttr) else set()
    for value in _used_or_made(module):
        if isinstance(op := value.owner, AnnotateOp) and op.sharding.data.mesh.axes:
            meshes.add(op.sharding.data.mesh)
        if isinstance(kind := value.type, DistTensorType):
            meshes.add(kind.layout.mesh)
    if len(meshes) > 1:
        raise ShardingError(f"a module has one mesh, not {' and '.join(sorted(map(repr, meshes)))}")
    return meshes.pop() if meshes else Mesh()


DIST = Dialect("dist", [AnnotateOp, ReshardOp], [MeshAttr, ShardingAttr, DistTensorType])
