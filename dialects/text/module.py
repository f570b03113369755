"""Reading and printing a module as text."""

import re
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from io import StringIO
from pathlib import Path
from typing import IO

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.arith import Arith
from xdsl.dialects.builtin import (
    Builtin,
    LocationAttr,
    ModuleOp,
    UnknownLoc,
)
from xdsl.dialects.math import Math
from xdsl.ir import Dialect, Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.utils.lexer import Span

from meshloom.core.errors import CompileError, Error, ModelError, suggestion
from meshloom.dialects import plugins
from meshloom.dialects.arena import ViewOp
from meshloom.dialects.ccl import CCL
from meshloom.dialects.dist import DIST
from meshloom.dialects.local_call import LocalCallOp
from meshloom.dialects.recipes import EncodingAttr, QuantizedAttr, RecipeAttr
from meshloom.dialects.relax import RELAX
from meshloom.dialects.relax.defined import DEFINITIONS, Uses
from meshloom.dialects.text import generic
from meshloom.dialects.text.diagnostics import Source, locate
from meshloom.dialects.text.limits import MAX_BYTES, Aliases, check_alias, check_text, too_large
from meshloom.dialects.tile import TILE
from meshloom.dialects.tir import TIR
from meshloom.dialects.verifier import verify

# These need modules that build on relax, so they join relax only here.
_RELAX = Dialect(
    RELAX.name,
    [*RELAX.operations, LocalCallOp, ViewOp],
    [*RELAX.attributes, RecipeAttr, QuantizedAttr, EncodingAttr],
)

_DIALECTS = (Builtin, func.Func, Arith, Math, _RELAX, TIR, DIST, CCL, TILE)
_PLAIN = re.compile(rb'[^\x00-\x1f"\\\x7f-\xff]*')
"""A string that needs no escapes."""


class IRSyntaxError(CompileError):
    """The text cannot be read as IR."""


def load_dialects(context: Context) -> Context:
    """Meshloom's, and those of installed packages, each of which loads when it is first used."""
    for dialect in _DIALECTS:
        context.load_dialect(dialect)
    for name in plugins.installed(plugins.DIALECTS):
        if any(name == dialect.name for dialect in _DIALECTS):
            raise CompileError(f'a plugin is named "{name}", as a built-in dialect is')
        context.register_dialect(name, partial(plugins.load_dialect, name))
    return context


def read_text(file: Path | IO[bytes], name: str | None = None) -> str:
    """Without a byte order mark, and with one kind of line end."""
    name = name or str(file)
    try:
        with file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise too_large(name)
        return StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CompileError(f"{name}:{line}: this is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None


class _Parser(Parser):
    def __init__(self, context: Context, text: str, name: str) -> None:
        super().__init__(context, text, name)
        self.uses = Uses()
        self.starts: dict[Operation, int] = {}
        self._aliases: Aliases = {}

    def parse_operation(self) -> Operation:
        start = self.pos
        try:
            op = super().parse_operation()
        except (Error, DiagnosticException) as error:
            self.raise_error(str(error), start)
        self.starts[op] = start
        return op

    def _parse_generic_operation(self, op_type: type[Operation]) -> Operation:
        generic.restore(op := super()._parse_generic_operation(op_type))
        return op

    def _parse_alias_def(self) -> None:
        name, start = self._current_token.text, self._current_token.span.end
        super()._parse_alias_def()  # type: ignore[no-untyped-call]
        check_alias(name, Span(start, self.pos, self.lexer.input), self._aliases)

    def _get_op_by_name(self, name: str) -> type[Operation]:
        if name in DEFINITIONS:
            return self.uses.syntax(DEFINITIONS[name])
        if self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack) is None:
            near = suggestion(name, [*(op.name for op in self.ctx.loaded_ops), *DEFINITIONS])
            start = max(self.lexer.input.content.rfind(name, 0, self.pos), 0)
            self.raise_error(f"there is no op {name}{near}", start, start + len(name))
        return super()._get_op_by_name(name)


def _parsed(
    context: Context, text: str, source: Source, implicit_module: bool
) -> tuple[ModuleOp, Mapping[Operation, int]]:
    """The module, and where in the text each op starts."""
    parser = None
    try:
        check_text(text, source)
        if (parser := _Parser(context, text, source)).pos >= len(text):
            raise CompileError(f"{source} holds no IR")
        parser.uses.declare(module := parser.parse_module(implicit_module))
        return module, parser.starts
    except ParseError as error:
        message, start, width = error.msg.strip(), error.span.start, error.span.len
        if start >= len(text):
            message = "the text ends too early"
        elif message.startswith("in "):
            message = f"this cannot stand {message}"
    except RecursionError:
        message, start, width = "the input is nested too deeply", parser.pos if parser else 0, 1
    except (Error, MemoryError):
        raise
    except Exception as error:
        # xDSL's parser leaves some malformed text to the constructors that it calls.
        message, start, width = f"cannot read this: {error!r}", parser.pos if parser else 0, 1
    locate(
        failure := IRSyntaxError(message), source.location(min(start, len(text.rstrip()))), width
    )
    raise failure


def read(
    context: Context,
    text: str,
    name: str | None,
    first_line: int = 1,
    *,
    implicit_module: bool = True,
    verified: bool = True,
) -> ModuleOp:
    """If the text has a name, functions, kernels and graph ops without a location get their own."""
    plugins.import_ops()
    source = Source.of(name or "<text>", text, first_line)
    module, starts = _parsed(context, text, source, implicit_module)

    def where(op: Operation) -> LocationAttr:
        return source.location(starts[op]) if op in starts else op.location

    if verified:
        verify(module, where)
    for top in module.ops if name else ():
        for op in top.walk() if isinstance(top, func.FuncOp) else (top,):
            if isinstance(op.location, UnknownLoc):
                op.location = where(op)
    return module


def parse(text: str, name: str | None = None) -> ModuleOp:
    return read(load_dialects(Context()), text.removeprefix("\ufeff"), name)


class _Printer(Printer):
    """xDSL's own option also locates block arguments, where a kernel's syntax has no place."""

    def print_op(self, op: Operation) -> None:
        super().print_op(op)
        if not isinstance(op.location, UnknownLoc):
            self.print_string(" ")
            self.print_attribute(op.location)

    def print_bytes_literal(self, bytestring: bytes) -> None:
        """xDSL prints a byte at a time, and each location has a path."""
        if _PLAIN.fullmatch(bytestring):
            self.print_string(f'"{bytestring.decode()}"')
        else:
            super().print_bytes_literal(bytestring)


def print_module(module: ModuleOp) -> str:
    """With the locations, which `str` leaves out."""
    _Printer(stream := StringIO()).print_op(module)
    return f"{stream.getvalue()}\n"
