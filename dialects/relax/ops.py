"""The relax ops that are not operators: calls of kernels, and tuples."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Self, cast

from xdsl.dialects.builtin import ArrayAttr, IntAttr, ModuleOp, SymbolRefAttr, TupleType
from xdsl.ir import Attribute, Operation, SSAValue, TypeAttribute
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import (
    EffectInstance,
    MemoryEffect,
    MemoryEffectKind,
    Pure,
)
from xdsl.utils.exceptions import VerifyException

from meshloom.core.binding import bind_symbols
from meshloom.core.bounds import is_nonnegative
from meshloom.core.sizes import Expr, Size, substitute
from meshloom.dialects.identity import ByInheritance
from meshloom.dialects.relax.function import verify_update
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.syntax import (
    Spec,
    parse_list,
    parse_tuple,
    parse_value,
    require,
    with_direct_access,
)
from meshloom.dialects.tir.ops import KernelOp, SubscriptAttr, parameter_spec


def bind_call(declared: Sequence[Spec], actual: Sequence[Spec]) -> dict[Expr, Size]:
    """What a kernel's symbols stand for in one call. The rest are the caller's, by name."""
    pairs = zip(declared, actual, strict=True)
    values = bind_symbols(pair for d, a in pairs for pair in zip(d.shape, a.shape, strict=False))
    return {name: value for name, value in values.items() if name != value}


@lru_cache(maxsize=1 << 12)
def _call_properties(callee: str, updated: tuple[Size, ...]) -> Mapping[str, Attribute]:
    return {"callee": SymbolRefAttr(callee), "in_place": SubscriptAttr(updated)}


class CallEffect(MemoryEffect):
    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        assert isinstance(op, KernelCallOp)
        return {EffectInstance(MemoryEffectKind.WRITE)} if op.updated else set()


def _agree(declared: Spec, actual: Spec) -> bool:
    """Sizes that depend on a worker's coordinate have several forms."""
    return declared == actual or (
        (declared.dtype, len(declared.shape)) == (actual.dtype, len(actual.shape))
        and all(
            is_nonnegative(a - b) and is_nonnegative(b - a)
            for a, b in zip(declared.shape, actual.shape, strict=True)
        )
    )


class KernelCallOp(IRDLOperation, metaclass=ByInheritance):
    """A call of a kernel, with `in_place [0]` if it updates operands."""

    inputs = var_operand_def()
    callee = prop_def(SymbolRefAttr)
    in_place = prop_def(SubscriptAttr)
    outputs = var_result_def()
    traits = traits_def(CallEffect())

    def __init__(
        self,
        callee: str,
        inputs: Sequence[SSAValue],
        results: Sequence[Attribute],
        updated: Sequence[Size] = (),
    ) -> None:
        properties = _call_properties(callee, tuple(updated))
        # IRDL's constructor takes twice as long, and passes make many calls.
        Operation.__init__(self, operands=inputs, properties=properties, result_types=results)

    @property
    def kernel_name(self) -> str:
        return self.callee.root_reference.data

    @property
    def updated(self) -> list[int]:
        """The positions of the operands that it overwrites."""
        return [position for position in self.in_place.data if isinstance(position, int)]

    @property
    def specs(self) -> tuple[Spec, ...]:
        """What the kernel is given, and then what it must give."""
        return tuple(map(spec_of, self.inputs + self.results))

    def describe(self, position: int) -> str:
        return f"<{self.specs[position]}>"

    def lookup(self) -> KernelOp:
        # xDSL's own search asks each op for its traits, and a training step has hundreds.
        module, name = self.parent_op(), self.kernel_name
        while module and not isinstance(module, ModuleOp):
            module = module.parent_op()
        for op in module.regions[0].ops if module and not self.callee.nested_references else ():
            is_named = getattr(op.properties.get("sym_name"), "data", None) == name
            if is_named and isinstance(op, KernelOp):
                return op
        raise VerifyException(f"there is no kernel @{name}")

    def verify_(self) -> None:
        name, kernel = f"@{self.kernel_name}", self.lookup()
        counts = len(kernel.inputs), len(kernel.outputs)
        require(
            counts == (len(self.inputs), len(self.outputs)),
            f"{name} takes {counts[0]} operands and gives {counts[1]} results",
        )
        declared = [parameter_spec(value) for value in (*kernel.inputs, *kernel.outputs)]
        values = bind_call(declared, self.specs)
        for position, (spec, actual) in enumerate(zip(declared, self.specs, strict=True)):
            wanted = Spec(tuple(substitute(size, values) for size in spec.shape), spec.dtype)
            if not _agree(wanted, actual):
                given = self.describe(position)
                raise VerifyException(f"{name} needs <{wanted}> where the call has {given}")
        updated = [position for position in kernel.positions if position < counts[0]]
        require(updated == self.updated, f"a call of {name} must say in_place {updated}")
        for position in updated:
            verify_update(self, self.inputs[position])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.parse_with(parser, lambda: parse_value(parser))

    @classmethod
    def parse_with(cls, parser: Parser, operand: Callable[[], SSAValue]) -> Self:
        callee = parser.parse_symbol_name().data
        inputs = parse_tuple(parser, operand)
        in_place = parser.parse_optional_keyword("in_place")
        updated = parse_list(parser, parser.parse_integer) if in_place else ()
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        results = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        op = cls(callee, inputs, results, updated)
        op.attributes |= attributes
        return op

    def print_inputs(self, printer: Printer) -> None:
        printer.print_operands(self.inputs)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_attribute(self.callee)
        self.print_inputs(printer)
        printer.print_string(f" in_place {self.updated}" if self.updated else "")
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_list(self.result_types, printer.print_attribute)


@with_direct_access
@irdl_op_definition
class CallTIROp(KernelCallOp):
    """`%y = relax.call_tir @kernel(%x, %w) : type`. The kernel has the shapes of these types."""

    name = "relax.call_tir"


@irdl_op_definition
class TupleOp(IRDLOperation):
    """`%t = relax.tuple(%a, %b)`: groups values, until `canonicalize` removes it."""

    name = "relax.tuple"
    items = var_operand_def()
    result = result_def(TupleType)
    traits = traits_def(Pure())

    def __init__(self, items: Sequence[SSAValue]) -> None:
        super().__init__(operands=[items], result_types=[_tuple_type(items)])

    def verify_(self) -> None:
        require(self.result.type == _tuple_type(self.items), "a tuple has its items' types")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(parse_tuple(parser, lambda: parse_value(parser)))

    def print(self, printer: Printer) -> None:
        printer.print_operands(self.items)


def _tuple_type(items: Sequence[SSAValue]) -> TupleType:
    return TupleType(ArrayAttr(cast(TypeAttribute, item.type) for item in items))


def _item_type(source: SSAValue, position: int) -> Attribute | None:
    types = source.type.types.data if isinstance(source.type, TupleType) else ()
    return types[position] if 0 <= position < len(types) else None


@irdl_op_definition
class TupleGetOp(IRDLOperation):
    """`%a = relax.tuple_get %t[0]`: one item of a tuple."""

    name = "relax.tuple_get"
    source = operand_def(TupleType)
    position = prop_def(IntAttr[int])
    result = result_def()
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, position: int) -> None:
        super().__init__(
            operands=[source],
            properties={"position": IntAttr(position)},
            result_types=[_item_type(source, position)],
        )

    def verify_(self) -> None:
        item = _item_type(self.source, self.position.data)
        require(self.result.type == item, "the result must have the item's type")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source = parse_value(parser)
        start = parser.pos
        with parser.in_square_brackets():
            position = parser.parse_integer()
        if _item_type(source, position) is None:
            parser.raise_error(f"{source.type} has no item {position}", start, start + 1)
        return cls(source, position)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.source)
        printer.print_string(f"[{self.position.data}]")
