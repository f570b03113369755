"""Standard generic syntax. MLIR lacks xDSL's `#builtin.int<3>`, so that is written `3 : i64`."""

from xdsl.dialects.builtin import ArrayAttr, IntAttr, IntegerAttr, ModuleOp
from xdsl.ir import Attribute, Operation
from xdsl.irdl import IRDLOperation


def standardised(module: ModuleOp) -> ModuleOp:
    """A copy that is only fit to be printed."""
    for op in (module := module.clone()).walk():
        op.properties = {name: _typed(value) for name, value in op.properties.items()}
    return module


def restore(op: Operation) -> None:
    """Undoes `standardised` on an op that has just been read."""
    declared = op.get_irdl_definition().properties if isinstance(op, IRDLOperation) else {}
    for name in declared.keys() & op.properties.keys():
        if not declared[name].constr.verifies(op.properties[name]):
            op.properties[name] = _bare(op.properties[name])


def _typed(value: Attribute) -> Attribute:
    if isinstance(value, ArrayAttr):
        return ArrayAttr(map(_typed, value.data))
    return IntegerAttr(value.data, 64) if isinstance(value, IntAttr) else value


def _bare(value: Attribute) -> Attribute:
    if isinstance(value, ArrayAttr):
        return ArrayAttr(map(_bare, value.data))
    return IntAttr(value.value.data) if isinstance(value, IntegerAttr) else value
