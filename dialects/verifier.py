"""Checking a module, with errors that a user can act on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeAlias

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    FileLineColLoc,
    IntegerAttr,
    ModuleOp,
    StringAttr,
    TupleType,
    UnitAttr,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.utils.exceptions import DiagnosticException, VerifyException

from meshloom.core.dtypes import DType
from meshloom.core.errors import CompileError, suggestion
from meshloom.dialects import plugins, stages
from meshloom.dialects.accumulation import ACCUMULATOR
from meshloom.dialects.arena import ARENA, OFFSETS, offsets_of
from meshloom.dialects.dist import (
    ARENAS,
    AUTO,
    GLOBAL,
    LARGEST_SIZES,
    LOCAL_VIEW,
    MEMORY_LIMIT,
    MESH,
    TRAINING,
    USUAL_SIZES,
    DistTensorType,
    MeshAttr,
)
from meshloom.dialects.recipes import (
    ENCODING,
    LOAD,
    QUANTIZED,
    EncodingAttr,
    QuantizedAttr,
    RecipeAttr,
)
from meshloom.dialects.relax import marks
from meshloom.dialects.relax.function import BOUND, CHECK, FAULTS, REQUIRES, ROLES
from meshloom.dialects.relax.types import SizesAttr, TensorLike, spec_of
from meshloom.dialects.syntax import require
from meshloom.dialects.text.diagnostics import Source, locate
from meshloom.dialects.tir.ops import FuncOp, KernelOp, SubscriptAttr
from meshloom.dialects.tir.reader import KernelError, read_kernel

_Attributes: TypeAlias = Mapping[str, type[Attribute]]

_MODULE_ATTRIBUTES: _Attributes = {
    MESH: MeshAttr,
    LOCAL_VIEW: UnitAttr,
    MEMORY_LIMIT: IntegerAttr,
    ARENAS: ArrayAttr,
    TRAINING: UnitAttr,
    USUAL_SIZES: DictionaryAttr,
    LARGEST_SIZES: DictionaryAttr,
    marks.LEFT_AS_FLOATS: DictionaryAttr,
}
_FUNCTION_ATTRIBUTES: _Attributes = {REQUIRES: SizesAttr, ARENA: SizesAttr}
_RESULT_ATTRIBUTES: _Attributes = {
    BOUND: SizesAttr,
    GLOBAL: DistTensorType,
    CHECK: UnitAttr,
    AUTO: UnitAttr,
    FAULTS: ArrayAttr,
}
_ARGUMENT_ATTRIBUTES: _Attributes = {
    **{f"relax.{role}": StringAttr for role in ROLES},
    BOUND: SizesAttr,
    GLOBAL: DistTensorType,
    LOAD: RecipeAttr,
    QUANTIZED: QuantizedAttr,
    ENCODING: EncodingAttr,
    AUTO: UnitAttr,
    ACCUMULATOR: IntegerAttr,
    **marks.ON_WEIGHT,
}


class InvalidIRError(CompileError):
    """The module breaks a rule of its dialects."""


def verify(
    module: ModuleOp, where: Callable[[Operation], Attribute] = lambda op: op.location
) -> None:
    """Unlike xDSL's check, this shows only the op at fault, and needs definitions before uses."""
    defined: set[SSAValue] = set()
    for op in module.walk():
        if not defined.issuperset(op.operands):
            raise _fault(op, "an operand is used before it is defined", where(op))
        defined.update(op.results, *(block.args for r in op.regions for block in r.blocks))
        if op.regions and isinstance(op, IRDLOperation):
            # The ops inside read its properties, which generic syntax can leave out.
            with _blaming(op, where):
                op.get_irdl_definition().verify(op)
    # Kernels first: a call is checked against a kernel that is known to be well formed.
    tops = sorted(module.ops, key=lambda top: isinstance(top, func.FuncOp))
    for op in (*(op for top in tops for op in top.walk(region_first=True)), module):
        with _blaming(op, where):
            op.verify(verify_nested_ops=False)
            if isinstance(op, FuncOp):
                read_kernel(op)  # Reading checks the whole body.
            _verify_in_context(op, module)


@contextmanager
def _blaming(op: Operation, where: Callable[[Operation], Attribute]) -> Iterator[None]:
    try:
        yield
    except DiagnosticException as error:
        op = error.op if isinstance(error, KernelError) else op
        raise _fault(op, str(error), where(op)) from None


def _verify_in_context(op: Operation, module: ModuleOp) -> None:
    """The rules that span dialects: what may stand where, and the attributes of xDSL's ops."""
    parent = op.parent_op()
    if op is module:
        _verify_attributes(op.attributes, {**_MODULE_ATTRIBUTES, **stages.ON_MODULE})
        stages.verify_pipeline(module)
    elif parent is module:
        require(isinstance(op, func.FuncOp | KernelOp), "a module holds only functions and kernels")
        if isinstance(op, func.FuncOp):
            _verify_function(op, module)
    elif isinstance(parent, func.FuncOp):
        dialect = op.dialect_name()
        on_tensors = dialect in ("relax", "dist", "ccl", "func") and not op.regions
        is_allowed = on_tensors or dialect in plugins.installed(plugins.DIALECTS)
        require(is_allowed, f"{op.name} cannot be inside a func.func")
        _verify_attributes(op.attributes, {OFFSETS: SubscriptAttr, **marks.ON_OP})
        marks.verify_marks(op)
        require(len(offsets_of(op)) == len(op.results), f"{OFFSETS} needs one entry a result")


def _verify_function(function: func.FuncOp, module: ModuleOp) -> None:
    require(len(function.body.blocks) == 1, "a function needs a body of one block")
    require(function.body.block.last_op, "a function must end with func.return")
    _verify_attributes(function.attributes, {**_FUNCTION_ATTRIBUTES, **stages.ON_FUNCTION})
    for types, given, known in (
        (function.function_type.inputs, function.arg_attrs, _ARGUMENT_ATTRIBUTES),
        (function.function_type.outputs, function.res_attrs, _RESULT_ATTRIBUTES),
    ):
        ports = [dict(port.data) for port in given] if given else [{}] * len(types)
        require(len(ports) == len(types), "each argument and result has one set of attributes")
        for kind, attributes in zip(types, ports, strict=True):
            _verify_attributes(attributes, {**known, **stages.ON_PORT})
            _verify_port(kind, attributes, module)


def _verify_port(kind: Attribute, attributes: Mapping[str, Attribute], module: ModuleOp) -> None:
    require(_holds_tensors(kind), f"a function takes and gives tensors and tuples, not {kind}")
    roles = [role for role in ROLES if f"relax.{role}" in attributes]
    require(len(roles) <= 1, f"an argument has one role, not {' and '.join(roles)}")
    if isinstance(faults := attributes.get(FAULTS), ArrayAttr):
        is_text = all(isinstance(fault, StringAttr) for fault in faults)
        is_code = CHECK in attributes and spec_of(kind).dtype is DType.I32
        require(is_text and is_code, f"{FAULTS} needs strings, on a {CHECK} of i32")
    for how in attributes.values():
        if isinstance(how, QuantizedAttr | EncodingAttr):
            how.verify_on(spec_of(attributes.get(GLOBAL, kind)))
    if isinstance(whole := attributes.get(GLOBAL), DistTensorType):
        mesh = MeshAttr(whole.layout.mesh)
        local = LOCAL_VIEW in module.attributes and module.attributes.get(MESH) == mesh
        require(local, f"{GLOBAL} needs a module with {LOCAL_VIEW} and {MESH} = {mesh}")
        require(whole.local == kind, f"a shard of {whole} is {whole.local}, not {kind}")


def _holds_tensors(kind: Attribute) -> bool:
    if isinstance(kind, TupleType):
        return all(map(_holds_tensors, kind.types))
    return isinstance(kind, TensorLike)


def _verify_attributes(given: Mapping[str, Attribute], known: _Attributes) -> None:
    """A misspelled `relax.weight` would otherwise quietly make a weight an input."""
    for name, value in given.items():
        if name in known:
            require(isinstance(value, known[name]), f"{name} needs a {known[name].name} attribute")
        elif name.startswith(("relax.", "dist.")):
            raise VerifyException(f"there is no attribute {name} here{suggestion(name, known)}")


def _fault(op: Operation, message: str, location: Attribute) -> InvalidIRError:
    if isinstance(location, FileLineColLoc) and isinstance(location.filename.data, Source):
        locate(error := InvalidIRError(message), location)
        return error
    header = op.name
    # An op's printer may assume that the op is well formed.
    with suppress(LookupError, AttributeError, ValueError, DiagnosticException):
        header = str(op).splitlines()[0].removesuffix(" {")
    locate(error := InvalidIRError(f"{message}\n  in: {header}"), location)
    return error
