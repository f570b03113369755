"""Defining an operator in one place.

An operator is a function that writes its kernel, with a precision class. Its op, syntax, verifier
and result type follow from that function, and so do its sharding, fusion and generated code.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Self, TypeGuard, TypeVar, get_args, get_origin, get_type_hints

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from meshloom.core.errors import CompileError, suggestion
from meshloom.core.precision import PrecisionClass
from meshloom.dialects.identity import ByInheritance
from meshloom.dialects.relax.function import is_overwritten, verify_update
from meshloom.dialects.relax.options import Options, OptionsAttr, parse_options
from meshloom.dialects.relax.types import spec_of, tensor_type
from meshloom.dialects.syntax import Spec, parse_values, require, with_direct_access
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.terms import Buffer

Definition = TypeVar("Definition", bound=Callable[..., Buffer])


ALWAYS, FOLLOW, NEVER = PrecisionClass


@dataclass(frozen=True, eq=False)
class Operator:
    """`define` takes a `KernelBuilder`, a buffer for each operand, and options by keyword.

    The options `shape` and `dtype` are not written in the IR: the result type gives them.
    `exempt` are the positions of operands that keep their type whatever the precision class. An
    operator that is `in_place` overwrites its first operand.
    """

    name: str
    define: Callable[..., Buffer]
    signature: inspect.Signature
    precision: PrecisionClass | Callable[[TensorOp], PrecisionClass]
    exempt: tuple[int, ...]
    in_place: bool

    def takes(self, option: str) -> bool:
        return option in self.signature.parameters

    def all_options(self, written: Options, result: Spec) -> dict[str, Any]:
        implied = result._asdict().items()
        return {**written.values, **{name: value for name, value in implied if self.takes(name)}}

    def kernel(self, operands: Sequence[Spec], **options: Any) -> Kernel:
        return _kernel(self, tuple(operands), Options.of(options))


class TensorOp(IRDLOperation, metaclass=ByInheritance):
    """`%y = relax.sum %x {axes = [1]} : !relax.tensor<[4], f32>`"""

    OPERATOR: ClassVar[Operator]

    inputs = var_operand_def()
    written_options = prop_def(OptionsAttr)
    result = result_def()

    def __init__(self, inputs: Sequence[SSAValue], options: Options, result: Attribute) -> None:
        properties = {"written_options": OptionsAttr(options)}
        # IRDL's constructor takes twice as long, to sort out variadics that this op lacks.
        Operation.__init__(self, operands=inputs, properties=properties, result_types=[result])

    @property
    def options(self) -> dict[str, Any]:
        """The options that are written, and those that the result type gives."""
        return self.OPERATOR.all_options(self.written_options.data, spec_of(self.result))

    @property
    def kernel(self) -> Kernel:
        operands = tuple(map(spec_of, self.inputs))
        return _kernel_of_op(
            self.OPERATOR, operands, self.written_options.data, spec_of(self.result.type)
        )

    @property
    def updated(self) -> tuple[int, ...]:
        return (0,) * self.OPERATOR.in_place

    def verify_(self) -> None:
        try:
            kernel = self.kernel
        except CompileError as error:
            raise VerifyException(str(error)) from None
        declared, actual = spec_of(self.result), kernel.outputs[0].spec
        require(declared == actual, f"{self.name} gives <{actual}>, not <{declared}>")
        if self.updated:
            verify_update(self, self.inputs[0])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        inputs = parse_values(parser)
        options = parse_options(parser)
        attributes = parser.parse_optional_attr_dict_with_keyword()
        parser.parse_punctuation(":")
        op = cls(inputs, options, parser.parse_type())
        op.attributes |= attributes.data if attributes else {}
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(" " * bool(self.inputs))
        printer.print_list(self.inputs, printer.print_operand)
        options = self.written_options.data
        printer.print_string(f" {options.text}" if options.values else "")
        printer.print_op_attributes(self.attributes, print_keyword=True)
        printer.print_string(" : ")
        printer.print_attribute(self.result.type)


OPS: dict[str, type[TensorOp]] = {}


def operator(
    precision: PrecisionClass | Callable[[TensorOp], PrecisionClass],
    name: str | None = None,
    *,
    exempt: tuple[int, ...] = (),
    in_place: bool = False,
) -> Callable[[Definition], Definition]:
    """Registers a function as the op `relax.<name>`."""

    def register(define: Definition) -> Definition:
        short = name or define.__name__
        members = {"name": f"relax.{short}", "traits": traits_def(*[Pure()] * (not in_place))}
        op: type[TensorOp] = irdl_op_definition(type(f"{short.title()}Op", (TensorOp,), members))
        op.OPERATOR = Operator(
            short, define, inspect.signature(define), precision, exempt, in_place
        )
        OPS[short] = with_direct_access(op)
        return define

    return register


def build(name: str, *inputs: SSAValue, **options: Any) -> TensorOp:
    """A new op, with the result type that its operator gives. Raises `CompileError` on misuse."""
    definition = OPS[name].OPERATOR
    kernel = definition.kernel([spec_of(value) for value in inputs], **options)
    written = {
        option: value
        for option, value in options.items()
        if option not in Spec._fields and value != definition.signature.parameters[option].default
    }
    return OPS[name](inputs, Options.of(written), tensor_type(kernel.outputs[0].spec))


def is_named(op: object, name: str) -> TypeGuard[TensorOp]:
    """Whether it is a `relax.<name>`."""
    return isinstance(op, TensorOp) and op.OPERATOR.name == name


def producer(value: SSAValue, name: str) -> TensorOp | None:
    """The op that gives `value`, if it is a `relax.<name>` whose operands can still be read."""
    if is_named(op := value.owner, name):
        return None if any(map(is_overwritten, op.inputs)) else op
    return None


def expect(condition: object, message: str) -> None:
    """States a type rule, in an operator's definition."""
    if not condition:
        raise CompileError(message)


def _has_type(value: object, hint: Any) -> bool:
    if get_origin(hint) is tuple:
        return isinstance(value, tuple) and all(_has_type(v, get_args(hint)[0]) for v in value)
    return isinstance(value, int | float if hint is float else hint)


@lru_cache(maxsize=1 << 12)
def _kernel_of_op(
    definition: Operator, operands: tuple[Spec, ...], written: Options, result: Spec
) -> Kernel:
    return definition.kernel(operands, **definition.all_options(written, result))


@lru_cache(maxsize=1 << 12)
def _kernel(definition: Operator, operands: tuple[Spec, ...], options: Options) -> Kernel:
    parameters = list(definition.signature.parameters.values())[1:]
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    inputs = [
        Buffer(names[n] if n < len(names) else f"x{n}", *spec) for n, spec in enumerate(operands)
    ]
    builder, hints = KernelBuilder(inputs), get_type_hints(definition.define)
    try:
        for option, value in options.values.items():
            expect(option in known, f'there is no option "{option}"{suggestion(option, known)}')
            expect(_has_type(value, hints[option]), f"{option} cannot be {value}")
        try:
            definition.signature.bind(builder, *inputs, **options.values)
        except TypeError as error:
            raise CompileError(str(error)) from None
        return builder.finish(definition.define(builder, *inputs, **options.values))
    except CompileError as error:
        raise CompileError(f"relax.{definition.name}: {error}") from None
