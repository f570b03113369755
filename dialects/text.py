"""Reading and checking a module, with errors that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.arith import Arith
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.dialects.math import Math
from xdsl.ir import Dialect, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.utils.exceptions import DiagnosticException, ParseError

from meshloom.core.errors import CompileError
from meshloom.dialects.ccl import CCL
from meshloom.dialects.dist import DIST
from meshloom.dialects.recipes import RecipeAttr
from meshloom.dialects.relax import RELAX
from meshloom.dialects.tile import TILE
from meshloom.dialects.tir import TIR

# A recipe holds dist types, and dist builds on relax, so it joins relax only here.
_RELAX = Dialect(RELAX.name, list(RELAX.operations), [*RELAX.attributes, RecipeAttr])


def load_dialects(context: Context) -> Context:
    for dialect in (Builtin, func.Func, Arith, Math, _RELAX, TIR, DIST, CCL, TILE):
        context.load_dialect(dialect)
    return context


@contextmanager
def parse_errors() -> Iterator[None]:
    try:
        yield
    except (ParseError, DiagnosticException) as error:
        raise CompileError(str(error).strip()) from None
    except UnicodeDecodeError as error:
        raise CompileError(f"the input is not UTF-8 text: {error}") from None
    except RecursionError:
        raise CompileError("the input is nested too deeply") from None


def parse(text: str, name: str = "<text>") -> ModuleOp:
    with parse_errors():
        module = Parser(load_dialects(Context()), text, name).parse_module()
    verify(module)
    return module


def verify(module: ModuleOp) -> None:
    """Unlike xDSL's check, this shows only the op at fault, and needs definitions before uses."""
    defined: set[SSAValue] = set()
    for op in module.walk():
        if not defined.issuperset(op.operands):
            raise _fault(op, "an operand is used before it is defined")
        if isinstance(op, func.FuncOp) and len(op.body.blocks) != 1:
            raise _fault(op, "a function needs a body of one block")
        defined.update(op.results, *(block.args for r in op.regions for block in r.blocks))
    # Kernels first: a call is checked against a kernel that is known to be well formed.
    tops = sorted(module.ops, key=lambda top: isinstance(top, func.FuncOp))
    for op in (*(op for top in tops for op in top.walk(region_first=True)), module):
        try:
            op.verify(verify_nested_ops=False)
        except DiagnosticException as error:
            raise _fault(op, str(error)) from None


def _fault(op: Operation, message: str) -> CompileError:
    return CompileError(f"{message}\n  in: {str(op).splitlines()[0].removesuffix(' {')}")
