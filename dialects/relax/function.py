"""The entry function, and the attributes that say what its arguments and results are.

| attribute        | on               | says                                                       |
| `relax.input`    | argument         | the caller passes it, under this name (the default)        |
| `relax.weight`   | argument         | it is loaded once, under this name                         |
| `relax.state`    | argument         | it starts as zeros, and keeps its updates between calls    |
| `relax.bound`    | argument, result | its values index a dimension of this length                |
| `relax.check`    | result           | not returned, only checked against its bound or faults     |
| `relax.faults`   | result           | messages; an element `n > 0` raises the `n`th from last    |
| `relax.requires` | function         | sizes that must be non-negative in every call              |
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, FunctionType, ModuleOp, StringAttr
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue

from meshloom.core.errors import CompileError
from meshloom.dialects.syntax import require

Role: TypeAlias = Literal["input", "weight", "state"]
ROLES: tuple[Role, ...] = ("weight", "state", "input")
BOUND, CHECK, REQUIRES = "relax.bound", "relax.check", "relax.requires"
FAULTS = "relax.faults"


class Annotation:
    """Marks an op whose result is its one operand, with a remark on it."""


class Parameter(NamedTuple):
    value: BlockArgument
    role: Role
    name: str
    attributes: dict[str, Attribute]


def graph_functions(module: ModuleOp) -> list[func.FuncOp]:
    return [op for op in module.ops if isinstance(op, func.FuncOp) and op.body.blocks]


def entry_function(module: ModuleOp) -> func.FuncOp:
    """`@main`, or else the only function that is not private."""
    functions = graph_functions(module)
    found = [f for f in functions if f.sym_name.data == "main"] or [
        f for f in functions if f.sym_visibility != StringAttr("private")
    ]
    if len(found) != 1:
        raise CompileError("the module needs a func.func @main, or exactly one public function")
    return found[0]


def return_op(function: func.FuncOp) -> Operation:
    last = function.body.block.last_op
    assert last is not None
    return last


def _unpack(array: ArrayAttr[DictionaryAttr] | None, count: int) -> list[dict[str, Attribute]]:
    return [dict(item.data) for item in array] if array else [{} for _ in range(count)]


def _pack(items: Iterable[Mapping[str, Attribute]]) -> ArrayAttr[DictionaryAttr] | None:
    packed = [DictionaryAttr(dict(item)) for item in items]
    return ArrayAttr(packed) if any(item.data for item in packed) else None


def parameters(function: func.FuncOp) -> list[Parameter]:
    """An argument without a role is an input, named as it is in the text."""
    arguments, found, names = function.body.block.args, [], set()
    for value, attributes in zip(
        arguments, _unpack(function.arg_attrs, len(arguments)), strict=True
    ):
        role = role_of(value)
        given = attributes.get(f"relax.{role}")
        name = given.data if isinstance(given, StringAttr) else value.name_hint
        if not name or (name in names and not isinstance(given, StringAttr)):
            name = f"{name or 'arg'}_{value.index}"
        names.add(name)
        found.append(Parameter(value, role, name, attributes | {f"relax.{role}": StringAttr(name)}))
    return found


def result_attributes(function: func.FuncOp) -> list[dict[str, Attribute]]:
    return _unpack(function.res_attrs, len(return_op(function).operands))


def unannotated(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, Annotation) and isinstance(value.owner, Operation):
        value = value.owner.operands[0]
    return value


def argument_attributes(value: SSAValue) -> Mapping[str, Attribute]:
    """Those of the function argument that it is or annotates. Any other value has none."""
    value = unannotated(value)
    function = value.owner.parent_op() if isinstance(value.owner, Block) else None
    if not (isinstance(function, func.FuncOp) and function.arg_attrs):
        return {}
    assert isinstance(value, BlockArgument)
    return function.arg_attrs.data[value.index].data


def role_of(value: SSAValue) -> Role:
    """What a function argument is. Any other value counts as an input."""
    if not (attributes := argument_attributes(value)):
        return "input"
    return next((role for role in ROLES if f"relax.{role}" in attributes), "input")


def update_signature(
    function: func.FuncOp,
    arguments: Sequence[Mapping[str, Attribute]] | None = None,
    results: Sequence[Mapping[str, Attribute]] | None = None,
) -> None:
    """Takes the function's type from its body, and replaces the attributes that are given."""
    function.function_type = FunctionType.from_lists(
        function.body.block.arg_types, return_op(function).operand_types
    )
    if arguments is not None:
        function.arg_attrs = _pack(arguments)
    if results is not None:
        function.res_attrs = _pack(results)


def updated_by(op: object) -> Sequence[int]:
    """The positions of the operands that an op overwrites."""
    return getattr(op, "updated", ())


def is_overwritten(value: SSAValue) -> bool:
    """Whether an op updates it in place. If so, no rewrite may move a read of it later."""
    # Asking that first spares a look at each use of a value that every layer reads.
    return _is_state(value) and any(use.index in updated_by(use.operation) for use in value.uses)


def _is_state(value: SSAValue) -> bool:
    owner = unannotated(value).owner
    return role_of(value) == "state" if isinstance(owner, Block) else bool(updated_by(owner))


def verify_update(op: Operation, old: SSAValue) -> None:
    """Other values are free to be shared and recomputed, so only state can be overwritten."""
    require(
        _is_state(old),
        "only a relax.state argument, or the result of an update, can be updated in place",
    )
    require(
        sum(operand is old for operand in op.operands) == 1
        and all(use.operation is op or use.operation.is_before_in_block(op) for use in old.uses),
        "a value is read after it was updated in place; read the update's result instead",
    )
