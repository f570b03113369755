"""Fewer, larger kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TypeGuard

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import FusedLoc, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.bounds import typical
from meshloom.core.cpus import CPUS, DEFAULT_CPU
from meshloom.core.gpus import DEFAULT_GPU, GPUS
from meshloom.core.rates import Rates
from meshloom.core.targets import CodeGenerator, Target, nominal_rates
from meshloom.dialects.ccl import CollectiveOp
from meshloom.dialects.dist import TRAINING, expect_local_view
from meshloom.dialects.locations import fused_location
from meshloom.dialects.relax.function import CHECK, graph_functions, is_overwritten, parameters
from meshloom.dialects.relax.marks import keep_mark
from meshloom.dialects.relax.ops import CallTIROp
from meshloom.dialects.relax.types import spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels, rewrite_graphs
from meshloom.dialects.stages import MICROBATCHES
from meshloom.dialects.tir.kernel import Kernel
from meshloom.passes.buffers.load_steps import load_step
from meshloom.passes.fusion.lifetimes import would_hold_longer
from meshloom.passes.fusion.loop_bodies import with_fused_steps
from meshloom.passes.fusion.loops import fuse_loop_readers
from meshloom.passes.fusion.merge import Wiring, fused_name, is_cheap, is_view, merge, merge_keeping
from meshloom.passes.fusion.siblings import MergeSiblingMatmuls
from meshloom.passes.fusion.streams import fuse_streams

_TRAINING_REACH = 16
"""A gradient's matmul that joined a distant sum would keep its activations alive until then."""


def _users(value: SSAValue) -> Iterator[Operation]:
    return (use.operation for use in value.uses)


@dataclass
class FuseSteps(RewritePattern):
    kernels: Kernels

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        kernel = self.kernels.of(op)
        if not kernel.is_flat and (fused := with_fused_steps(kernel)) is not kernel:
            rewriter.replace(op, self.kernels.call(op.kernel_name, fused, op.inputs))


def _following(op: Operation) -> Iterator[Operation]:
    while op.next_op:
        yield (op := op.next_op)


def _is_part_of_message(op: CallTIROp) -> bool:
    """One tensor out of a bucket. Its offset would make each reader's kernel one of a kind."""
    sender = op.inputs[0].owner if len(op.inputs) == 1 else None
    return isinstance(sender, CollectiveOp) and isinstance(sender.location, FusedLoc)


def _takes_little(op: CallTIROp) -> bool:
    """Whether an intermediate that it reads is far larger than its result, as a table is."""
    sizes = [typical(spec_of(x).nbytes) for x in op.inputs if isinstance(x.owner, Operation)]
    return max(sizes, default=0) > 4 * typical(spec_of(op.outputs[0]).nbytes)


def _pinned(module: ModuleOp) -> set[SSAValue]:
    """The states whose readers stay where they are. One that reads across rows would keep a
    pipeline's microbatches from updating their own, if it joined the update.
    """
    if MICROBATCHES not in module.attributes or TRAINING in module.attributes:
        return set()
    ops = (op for function in graph_functions(module) for op in function.body.block.ops)
    return {value for op in ops for value in op.operands if is_overwritten(value)}


@dataclass
class _Pull(RewritePattern):
    kernels: Kernels
    weights: set[SSAValue]
    stale: set[SSAValue] = field(default_factory=set, kw_only=True)
    """The states that the calls visited so far have overwritten."""

    def note_updates(self, op: CallTIROp) -> None:
        self.stale.update(op.inputs[position] for position in op.updated)

    def is_movable(self, op: object) -> TypeGuard[CallTIROp]:
        """Whether it is a call with one result, which would read the same values further down."""
        return (
            isinstance(op, CallTIROp)
            and len(op.outputs) == 1
            and op.outputs[0] not in self.weights
            and CHECK not in op.attributes
            and not any(v in self.stale for n, v in enumerate(op.inputs) if n not in op.updated)
        )

    def merged(
        self,
        source: CallTIROp,
        op: CallTIROp,
        how: Callable[[Kernel, Kernel, Wiring], Kernel | None],
    ) -> CallTIROp | None:
        (value,) = source.outputs
        inputs = list(dict.fromkeys(v for v in (*source.inputs, *op.inputs) if v is not value))
        result = inputs.index(source.inputs[source.updated[0]]) if source.updated else None
        wiring = tuple(
            tuple(result if v is value else inputs.index(v) for v in call.inputs)
            for call in (source, op)
        )
        if (kernel := how(self.kernels.of(source), self.kernels.of(op), wiring)) is None:
            return None
        named = [call for call in (source, op) if not is_cheap(self.kernels.of(call))] or [op]
        fused = self.kernels.call(fused_name(named), kernel, inputs)
        fused.location = fused_location(named) or op.location
        keep_mark(CHECK, op, fused)
        return fused


@dataclass
class PullProducers(_Pull):
    """A call absorbs each producer that only it uses, and a copy of each cheap one.

    Calls are visited in order, so pointwise work joins the matmul before it, as an epilogue,
    before the matmul after it can claim it as a prologue. With a `reach`, a producer moves down by
    at most so many calls, unless it is cheap and keeps little more alive than its result.
    Nor does it move if that keeps a large operand alive beside another.
    """

    generator: CodeGenerator
    rates: Rates
    reach: int | None = None

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: CallTIROp, rewriter: PatternRewriter) -> None:
        self.note_updates(op)
        if op.outputs[0] in self.weights:
            return
        while fused := next(filter(None, (self._fused(op, value) for value in op.inputs)), None):
            producers = dict.fromkeys(value.owner for value in op.inputs)
            rewriter.replace(op, fused)
            for producer in producers:
                if self._is_pure(producer) and not producer.outputs[0].uses:
                    rewriter.erase(producer)
            op = fused

    def _is_pure(self, op: object) -> TypeGuard[CallTIROp]:
        return self.is_movable(op) and not op.updated and not is_overwritten(op.outputs[0])

    def _may_move(self, source: CallTIROp, op: CallTIROp) -> bool:
        if _is_part_of_message(source):
            return False
        is_free = is_cheap(self.kernels.of(source)) and not _takes_little(source)
        return is_free or op in islice(_following(source), self.reach)

    def _fused(self, op: CallTIROp, value: SSAValue) -> CallTIROp | None:
        if not self._is_pure(source := value.owner):
            return None
        if self.reach and not self._may_move(source, op):
            return None
        if not is_cheap(self.kernels.of(source)):
            if any(user is not op for user in _users(value)):
                return None
            # A view is better folded into the index of what reads it.
            read_by_calls = all(isinstance(user, CallTIROp) for user in _users(op.results[0]))
            if is_view(self.kernels.of(op)) and read_by_calls:
                return None
        if self.reach and would_hold_longer(source, op, is_cheap(self.kernels.of(source))):
            return None
        return self.merged(source, op, partial(merge, generator=self.generator, rates=self.rates))


@dataclass
class FuseMultiOutput(_Pull):
    """The first user of a value absorbs its producer, and gives the value as an extra output.

    So a residual sum joins the matmul that reads it, and the update of a cache joins attention.
    """

    visited: set[Operation] = field(default_factory=set)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        self.visited.add(self._grown(op, rewriter) if isinstance(op, CallTIROp) else op)

    def _grown(self, op: CallTIROp, rewriter: PatternRewriter) -> CallTIROp:
        self.note_updates(op)
        for value in () if op.updated else reversed(dict.fromkeys(op.inputs)):
            source = value.owner
            if not self.is_movable(source) or not self.visited.isdisjoint(_users(value)):
                continue
            if fused := self.merged(source, op, merge_keeping):
                hints = [result.name_hint for result in (*op.results, value)]
                rewriter.replace(op, fused, fused.results[:-1])
                rewriter.replace(source, [], fused.results[-1:])
                for result, hint in zip(fused.results, hints, strict=True):
                    result.name_hint = hint
                op = fused
        return op


def _hoist_loads(function: func.FuncOp, kernels: Kernels) -> set[SSAValue]:
    """The values that are known at load time. Their calls move to the top of the function,
    because siblings merge where the first of them stands, and need all their weights there.
    """
    block, early = function.body.block, []
    weights: set[SSAValue] = {p.value for p in parameters(function) if p.role == "weight"}
    for call in block.ops:
        if isinstance(call, CallTIROp) and load_step(call, kernels, weights):
            weights.update(call.outputs)
            early.append(call)
    for call in reversed(early):
        block.detach_op(call)
        Rewriter.insert_op(call, InsertPoint.at_start(block))
    return weights


@dataclass(frozen=True)
class FuseKernels(ModulePass):
    """Merges sibling matmuls of one input, then producers into consumers.

    Two kernels merge if the result is still one launch, repeats no reduction, and is no
    slower by the cost model, at the nominal speeds of the GPU or CPU `arch`. Then a matmul absorbs
    the producer of its rows, and attention absorbs the updates of its KV cache; those values
    become extra outputs. Work on weights alone is left for `lift-weight-transforms`.

    A producer also joins a consumer that reads it through a window, as a pool or a convolution
    does. It must be cheap enough to recompute, unless `rolling` is set, as it is for `numpy`.

    In a kernel's own loop, the blocks of a step fuse with each other. The loop absorbs pointwise
    producers, and a reader that reduces each step's result.
    """

    name = "fuse-kernels"
    rolling: bool = False
    arch: str = DEFAULT_GPU.arch

    @staticmethod
    def of(target: Target) -> "FuseKernels":
        arch = target.arch if target.arch in (*CPUS, *GPUS) else None
        usual = DEFAULT_GPU if target.generator == "triton" else DEFAULT_CPU
        return FuseKernels(target.generator == "numpy", arch or usual.arch)

    @property
    def _generator(self) -> CodeGenerator:
        return "numpy" if self.rolling else "llvm" if self.arch in CPUS else "triton"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expect_local_view(op, self.name)
        with editing_kernels(op) as kernels:
            functions = graph_functions(op)
            weights = {value for function in functions for value in _hoist_loads(function, kernels)}
            order = {o: n for f in functions for n, o in enumerate(f.body.block.ops)}
            rewrite_graphs(op, MergeSiblingMatmuls(kernels, weights, order))
            rewrite_graphs(op, FuseSteps(kernels))
            reach = _TRAINING_REACH if TRAINING in op.attributes else None
            rates = nominal_rates(self.arch)
            pull = PullProducers(kernels, weights, self._generator, rates, reach, stale=_pinned(op))
            rewrite_graphs(op, pull)
            for function in functions:
                fuse_streams(function, kernels)
                fuse_loop_readers(function, kernels)
            # `recompute` could make an extra output again only together with its matmul.
            if TRAINING not in op.attributes:
                rewrite_graphs(op, FuseMultiOutput(kernels, weights, stale=_pinned(op)))
