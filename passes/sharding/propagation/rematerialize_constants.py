"""Constants and index ranges are made again where they are needed, rather than sent."""

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.dialects.dist import AnnotateOp
from meshloom.passes.sharding.propagation.graph import Node
from meshloom.passes.sharding.propagation.inference import Inferred
from meshloom.passes.sharding.reshard_steps import sends


def rematerialize_constants(inferred: Inferred) -> bool:
    """Only an annotation divides a constant against a reader's need, so that reader gets a copy
    made without annotations. Says whether any did.
    """
    makers: list[Node] = []
    annotated: dict[SSAValue, bool] = {}
    for node in inferred.graph.nodes:
        is_annotation = isinstance(node.op, AnnotateOp)
        is_cheap = is_annotation or (node.kernel and not node.reduces and not node.updated)
        if is_cheap and all(value in annotated for value in node.operands):
            makers.append(node)
            found = is_annotation or any(annotated[value] for value in node.operands)
            annotated |= dict.fromkeys(node.results, found)
    readers = [
        (node.op, value)
        for node, needs in inferred.needs.items()
        for value, need in zip(node.operands, needs, strict=True)
        if annotated.get(value) and sends(inferred.layouts[value], need)
    ]
    copies: dict[SSAValue, SSAValue] = {}
    for node in makers if readers else ():
        if isinstance(node.op, AnnotateOp):
            copies[node.op.result] = copies[node.op.source]
        else:
            Rewriter.insert_op(node.op.clone(copies), InsertPoint.before(node.op))
    for op, value in readers:
        op.operands = [copies[value] if each is value else each for each in op.operands]
    return bool(readers)
