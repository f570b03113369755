"""Attention that is written out as one kernel, where its ops would send keys or hold scores.

Op by op, a softmax needs all of a row's scores before the second matmul can start. One kernel with
accumulators has the strategies of the attention op: a ring, a band, or keys that stay sharded.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from meshloom.core.bounds import Axis, Ranges
from meshloom.core.sizes import var
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels
from meshloom.dialects.tir.builder import KernelBuilder
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import (
    Term,
    apply,
    const,
    identity,
    replace_terms,
    select,
    substitute_term,
)
from meshloom.passes.analysis.attention import Attention
from meshloom.passes.analysis.cost import multiplications
from meshloom.passes.analysis.streaming import in_passes
from meshloom.passes.analysis.structure import used_by
from meshloom.passes.analysis.totals import Totals, finished
from meshloom.passes.fusion.groups import Call, composed, ends_of, replace_group
from meshloom.passes.fusion.inlining import inline_pointwise
from meshloom.passes.fusion.streams import has_matmul, is_large, stream_group
from meshloom.passes.sharding.propagation.inference import Inferred
from meshloom.passes.sharding.reshard_steps import sends


def _combiners(op: Call, kernels: Kernels) -> set[str | None]:
    return {block.combiner for block in kernels.of(op).blocks if block.reduce}


def _sources(top: Call, kernels: Kernels) -> Iterator[Call]:
    """The sums from which pointwise ops make the op's operand."""
    rank, seen = len(spec_of(top.inputs[0]).shape), set[Operation]()
    pending = list(top.inputs[:1])
    while pending:
        op = (value := pending.pop()).owner
        if not isinstance(op, Call) or op in seen or len(spec_of(value).shape) < min(rank, 2):
            continue
        seen.add(op)
        if not (found := _combiners(op, kernels)):
            pending += reversed(op.inputs)
        elif found == {"sum"} and len(op.results) == 1:
            yield op


def _with_accumulators(nest: Block, match: Attention) -> Kernel:
    """As the attention op is written: the scores, the greatest, the sums, and then the result."""
    given = tuple(dict.fromkeys(read.buffer for read in nest.reads))
    k, key = KernelBuilder((*given, nest.buffer)), Axis(var("key"), match.keys.extent)
    held: dict[Term, Term] = {}

    def reduced(name: str, combiner: str, axes: Ranges, over: Ranges, body: Term) -> Term:
        element = k.buffer(tuple(a.extent for a in axes), body.dtype, name)[tuple(dict(axes))]
        spatial, depth = (tuple(key if a == match.keys else a for a in x) for x in (axes, over))
        value = substitute_term(replace_terms(body, held), {match.keys.var: key.var})
        k.add(Block(spatial, element.buffer[tuple(dict(spatial))], value, depth, combiner))
        return element

    for term in (each.term for each in match.matmuls):
        axes = used_by(term, (*match.scored, match.keys))
        held[term] = reduced("scores", "sum", axes, term.axes, term.body)
    rows, keys, weight = match.scored, (match.keys,), match.score
    top = reduced("top", "max", rows, keys, weight) if match.is_softmax else None
    shift = top and apply("max", top, match.dtype.limits[0])
    weight, sums = apply("exp", weight - shift) if shift else weight, list[Term]()
    for each in match.sums:
        body = weight * each.scale if each.scale else weight
        axes, body = (rows + match.widths, body * each.value) if each.value else (rows, body)
        sums.append(reduced("mixed" if each.value else "total", "sum", axes, keys, body))
        if top and each.is_total and not match.is_top(each.shifts):
            # Under a finite shift, as that of a log-sum-exp is, an infinite score gives no NaN.
            is_infinite = apply("eq", top, identity("min", match.dtype))
            sums[-1] = select(is_infinite, const(1, match.dtype), sums[-1])
    plain = [
        top
        if top and (term.combiner, body) == ("max", match.score)
        else reduced(term.combiner, term.combiner, used_by(term, rows), keys, body)
        for term, body in match.plain
    ]
    known = finished(match, Totals(shift, sums, plain))
    k.add(replace(nest, value=replace_terms(nest.value, known)))
    return replace(k.finish(nest.buffer), inputs=given)


@lru_cache(maxsize=1 << 12)
def _passes(kernel: Kernel) -> tuple[Kernel, ...]:
    """A kernel for each pass over the keys, if one of them is a softmax that weights values."""
    found = in_passes(inline_pointwise(kernel), lambda _: False) or ()
    matches = list(filter(None, map(Attention.match, found)))
    if any(m.before or multiplications(m) > 2 * multiplications(m, once=True) for m in matches):
        return ()
    is_wanted = any(match.is_softmax and match.widths for match in matches)
    return tuple(map(_with_accumulators, found, matches)) if is_wanted else ()


def _join(calls: list[Call], kernels: Kernels) -> list[Operation]:
    inputs, outputs = ends_of(calls)
    kernel, _ = composed(calls, list(map(kernels.of, calls)), inputs, outputs)
    if not (outputs and (parts := _passes(kernel))):
        return []
    pairs = zip(kernel.outputs, outputs, strict=True)
    marks = {buffer: v.owner.attributes for buffer, v in pairs if isinstance(v.owner, Operation)}
    whole = replace_group(calls, kernel, inputs, outputs, kernels)
    values, made = dict(zip(kernel.inputs, inputs, strict=True)), list[Operation]()
    for part in parts:
        made.append(call := kernels.call("attention", part, [values[b] for b in part.inputs]))
        call.location = whole.location
        call.attributes |= marks.get(part.outputs[0], {})
        values[part.outputs[0]] = call.results[0]
    Rewriter.replace_op(whole, made, [values[buffer] for buffer in kernel.outputs])
    return made


def join_attentions(inferred: Inferred, kernels: Kernels) -> set[Operation]:
    """Gives the calls that it makes."""
    sending = {
        node.op
        for node, needs in inferred.needs.items()
        if any(sends(inferred.layouts[v], n) for v, n in zip(node.operands, needs, strict=True))
        or (
            any(choice.strategies[node].exchanges for choice in inferred.choices)
            and any(map(is_large, node.operands))
        )
    }
    ops, joined = [node.op for node in inferred.graph.nodes] if sending else [], set[Operation]()
    for top in (op for op in ops if op.parent and isinstance(op, Call)):
        if "max" in _combiners(top, kernels) and not has_matmul(kernels.of(top)):
            groups = (stream_group(seed, kernels) for seed in _sources(top, kernels))
            found = (g for g in groups if g and top in g and not sending.isdisjoint(g))
            joined.update(next(filter(None, (_join(group, kernels) for group in found)), ()))
    return joined
