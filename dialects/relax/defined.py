"""Operators that users define.

A use of one is a call of its kernel, and the module holds that kernel. So a module means the same
where the definition is unknown, and the cache and saved programs need nothing else.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Operation, SSAValue
from xdsl.parser import Parser
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.naming import Namer
from meshloom.core.precision import Rule
from meshloom.dialects.relax.marks import OWN_CLASS, OWN_NAME
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.options import parse_options
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.syntax import Spec, as_parse_error, parse_values
from meshloom.dialects.tir.kernel import Kernel
from meshloom.dialects.tir.writer import write_kernel


@dataclass(frozen=True)
class Definition:
    """`kernel` takes the operands' types and the options, and raises `CompileError` on a misfit."""

    name: str
    kernel: Callable[[Sequence[Spec], Mapping[str, Any]], Kernel]
    precision: Rule | None


DEFINITIONS: dict[str, Definition] = {}
"""By their names in text, `relax.<name>`. A later one takes the place of an earlier."""


class Uses:
    """The calls of defined operators in a module that is being written."""

    def __init__(self) -> None:
        self.kernels: dict[CallTIROp, Kernel] = {}

    def call(
        self, definition: Definition, inputs: Sequence[SSAValue], options: Mapping[str, Any]
    ) -> CallTIROp:
        kernel = definition.kernel(list(map(spec_of, inputs)), options)
        results = [TensorType(buffer.spec) for buffer in kernel.outputs]
        updated = [kernel.inputs.index(b) for b in kernel.outputs if b in kernel.inputs]
        op = CallTIROp(definition.name, inputs, results, updated)
        op.attributes[OWN_NAME] = StringAttr(definition.name)
        if definition.precision:
            op.attributes[OWN_CLASS] = StringAttr(str(definition.precision))
        self.kernels[op] = kernel
        return op

    def forget(self, op: Operation) -> None:
        """For an op that the module will not hold after all."""
        if isinstance(op, CallTIROp):
            del self.kernels[op]

    def syntax(self, definition: Definition) -> type[CallTIROp]:
        """For the parser: an op that is written like a built-in operator, and reads as a call."""
        return type(definition.name, (CallTIROp,), {"parse": partial(self._parse, definition)})

    def _parse(self, definition: Definition, parser: Parser) -> CallTIROp:
        with as_parse_error(parser):
            op = self.call(definition, parse_values(parser), parse_options(parser).values)
        attributes = parser.parse_optional_attr_dict_with_keyword()
        op.attributes |= attributes.data if attributes else {}
        parser.parse_punctuation(":")
        start = parser.pos
        declared = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        if declared != list(op.result_types):
            actual = ", ".join(f"<{spec_of(result)}>" for result in op.results)
            parser.raise_error(f"relax.{definition.name} gives {actual}", start, start + 1)
        return op

    def declare(self, module: ModuleOp) -> None:
        """Writes each distinct kernel into the module, under a name that is free there."""
        namer = Namer(op.sym_name.data for op in module.ops if hasattr(op, "sym_name"))
        names: dict[Kernel, str] = {}
        for call, kernel in self.kernels.items():
            if kernel.anonymous not in names:
                name = names[kernel.anonymous] = namer(call.kernel_name)
                Rewriter.insert_op(
                    write_kernel(name, kernel), InsertPoint.at_start(module.body.block)
                )
            call.callee = SymbolRefAttr(names[kernel.anonymous])
