"""From a lowered module to the executable that the runtime reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import TypeAlias

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue

from meshloom.core import executable as ex
from meshloom.core.bounds import typical
from meshloom.core.cpus import Cpu
from meshloom.core.errors import CompileError
from meshloom.core.gpus import Gpu
from meshloom.core.mesh import STAGE_AXIS
from meshloom.core.sizes import Expr, Size, leaves, maximum, minimum, rank, substitute, total
from meshloom.core.targets import Target, TargetName
from meshloom.dialects import ccl, tile
from meshloom.dialects.accumulation import ACCUMULATOR, MICROBATCH, Accumulation
from meshloom.dialects.arena import ARENA, Lifetimes, ViewOp, offsets_of
from meshloom.dialects.dist import mesh_of
from meshloom.dialects.locations import module_paths
from meshloom.dialects.recipes import recipe_of, whole_layout
from meshloom.dialects.relax.function import (
    BOUND,
    CHECK,
    FAULTS,
    REQUIRES,
    parameters,
    result_attributes,
    return_op,
    updated_by,
)
from meshloom.dialects.relax.marks import left_as_floats
from meshloom.dialects.relax.ops import CallTIROp, bind_call
from meshloom.dialects.relax.types import SizesAttr, spec_of
from meshloom.dialects.rewriting import Kernels, describe_location
from meshloom.dialects.stages import LINK, PORT, entry_functions, number, pipeline_mesh, stage_of
from meshloom.dialects.syntax import Spec
from meshloom.dialects.text import diagnostics
from meshloom.dialects.tir.kernel import Kernel, Loop
from meshloom.dialects.tir.ops import AllocOp, parameter_spec
from meshloom.lowering.llvm.printer import llvm_namer, print_llvm
from meshloom.lowering.numpy.printer import numpy_library, print_numpy
from meshloom.lowering.step_order import Transfer, ordered
from meshloom.lowering.triton.printer import print_triton, triton_library

_Port: TypeAlias = tuple[str, SSAValue, dict[str, Attribute]]


def _sizes(attribute: Attribute | None) -> tuple[Size, ...]:
    return attribute.data if isinstance(attribute, SizesAttr) else ()


class _Sources:
    """The functions that a call launches. Each distinct kernel is printed once."""

    def __init__(self, kernels: Kernels, target: Target) -> None:
        self.kernels, self.is_native = kernels, target.generator == "llvm"
        self.library = triton_library() if target.generator == "triton" else numpy_library()
        self.name = llvm_namer() if self.is_native else self.library.namer()
        self.printed: dict[Kernel | tuple[str, tuple[Spec, ...]], list[ex.KernelCode]] = {}

    def of(self, call: CallTIROp) -> list[ex.KernelCode]:
        op = self.kernels.written[call.kernel_name]
        key = (
            (call.kernel_name, call.specs)
            if isinstance(op, tile.KernelOp)
            else self.kernels.of(call)
        )
        if key not in self.printed and self.is_native:
            assert isinstance(key, Kernel)
            self.printed[key] = print_llvm(key, self.name, call.kernel_name)
        if key not in self.printed:
            if isinstance(key, Kernel):
                name = call.kernel_name
                found = [_with_cost(print_numpy(key, self.name(name), name), key)]
            else:
                assert isinstance(op, tile.KernelOp)
                found = [_bound(kernel, op, call) for kernel in print_triton(op, self.name)]
            self.printed[key] = [replace(k, source=self.library.module([k.source])) for k in found]
        return self.printed[key]


def _bound(kernel: ex.KernelCode, op: tile.KernelOp, call: CallTIROp) -> ex.KernelCode:
    """The launch in terms of the caller's sizes."""
    values = bind_call([parameter_spec(value) for value in (*op.inputs, *op.outputs)], call.specs)
    return _substituted(kernel, values)


def _substituted(kernel: ex.KernelCode, values: Mapping[Expr, Size]) -> ex.KernelCode:
    def bound(*sizes: Size) -> tuple[Size, ...]:
        return tuple(substitute(size, values) for size in sizes)

    programs, moved, flops, scratch = bound(
        kernel.programs, kernel.bytes, kernel.flops, kernel.scratch
    )
    kernel = replace(kernel, programs=programs, bytes=moved, flops=flops, scratch=scratch)
    return replace(kernel, sizes=bound(*kernel.sizes), conditions=bound(*kernel.conditions))


def _with_cost(printed: ex.KernelCode, kernel: Kernel) -> ex.KernelCode:
    """One NumPy function runs all the grids."""
    costs = [s.grid.cost for s in kernel.body if isinstance(s, Loop) and s.grid]
    moved, flops = (total(cost[n] for cost in costs) for n in range(2))
    return replace(printed, bytes=moved, flops=flops)


def _check_plan(function: func.FuncOp, lifetimes: Lifetimes, arena: Size) -> None:
    """A pass after `plan-memory` can make a tensor live longer than its place in the arena."""
    live: dict[SSAValue, range] = {}
    for op in function.body.block.ops:
        ending = lifetimes.ending_at(op)
        for value, offset in zip(op.results, offsets_of(op), strict=False):
            if offset is None:
                continue
            span = range(typical(offset), typical(offset + spec_of(value).nbytes))
            clashes = span and any(
                held and not (other in ending and held == span)
                for other, held in live.items()
                if span.start < held.stop and held.start < span.stop
            )
            if (
                clashes
                or span.stop > typical(arena)
                or lifetimes.last_use[lifetimes.storage[value]] is return_op(function)
            ):
                raise CompileError("the memory plan does not fit this graph; run plan-memory again")
            live[lifetimes.storage[value]] = span
        for value in ending:
            live.pop(value, None)


def _steps(
    op: Operation | Transfer, sources: _Sources, tensor: Mapping[SSAValue, int]
) -> list[ex.Launch | ex.Collective]:
    if isinstance(op, Transfer):
        ends, cause = (tensor[op.send.source], tensor[op.recv.result]), describe_location(op.send)
        return [ex.Collective("send", op.send.axis.data, *ends, None, cause, *op.peers)]
    if isinstance(op, ViewOp):
        return []
    if isinstance(op, CallTIROp):
        positions = sources.kernels.written[op.kernel_name].positions
        fresh = [v for v, p in zip(op.outputs, positions, strict=True) if p not in op.updated]
        arguments = tuple(tensor[value] for value in (*op.inputs, *fresh))
        return [ex.Launch(kernel, arguments, module_paths(op)) for kernel in sources.of(op)]
    if isinstance(op, ccl.CollectiveOp):
        kind, root = op.name.removeprefix("ccl."), 0 if op.root is None else op.root.data
        ends = tensor[op.source], tensor[op.result]
        rows = op.first_rows.data if isinstance(op, ccl.HaloExchangeOp) else ()
        cause = describe_location(op)
        return [ex.Collective(kind, op.axis.data, *ends, op.combiner, cause, root, 0, rows)]
    raise diagnostics.at(op, CompileError(f"{op.name} cannot be run; no pass has lowered it"))


def _runs(functions: list[func.FuncOp]) -> list[list[Operation | Transfer]]:
    """In order, the ops that run for each microbatch, and last those that run once."""
    ops, (updates, length, count) = list(ordered(functions)), Accumulation.of(functions[0])
    if any(updated_by(op) and op not in updates.values() for op in ops[:length]):
        raise CompileError("a state is updated before the last accumulator, in every microbatch")
    return [*[ops[:length]] * count, ops[length:]]


def entry_ops(module: ModuleOp) -> list[Operation]:
    return [op for function in entry_functions(module) for op in function.body.block.ops]


def step_origins(module: ModuleOp, target: TargetName) -> list[int]:
    """For each of the executable's steps, the position among `entry_ops` of the op that it runs."""
    written, origins = Kernels(module).written, []
    positions = {op: position for position, op in enumerate(entry_ops(module))}
    for op in chain.from_iterable(_runs(entry_functions(module))):
        kernel = written[op.kernel_name] if isinstance(op, CallTIROp) else None
        # One NumPy function runs all of a kernel's grids. Other targets launch each.
        launches = kernel.body.ops if kernel and target != "numpy" else [op]
        count = sum(not isinstance(each, AllocOp) for each in launches)
        count *= not isinstance(op, ViewOp)
        origins += [positions[op.send if isinstance(op, Transfer) else op]] * count
    return origins


class _Tensors:
    """The executable's `tensors`, and the `position` among them of each value."""

    def __init__(self) -> None:
        self.tensors: list[ex.Tensor] = []
        self.position: dict[SSAValue, int] = {}
        self._inputs: dict[int, int] = {}

    def add(self, function: func.FuncOp, lifetimes: Lifetimes) -> None:
        """An input is one tensor, however many stages take it."""
        stages = () if (stage := stage_of(function)) is None else (stage,)
        ports: dict[SSAValue, int | None] = {
            p.value: number(p.attributes, PORT) for p in parameters(function)
        }
        offsets: dict[SSAValue, Size | None] = {
            lifetimes.storage[value]: offset
            for op in function.body.block.ops
            for value, offset in zip(op.results, offsets_of(op), strict=False)
            if offset is not None
        }
        for owner in dict.fromkeys(lifetimes.storage.values()):
            at, port = len(self.tensors), ports.get(owner)
            at = self.position[owner] = at if port is None else self._inputs.setdefault(port, at)
            if at == len(self.tensors):
                self.tensors.append(ex.Tensor(*spec_of(owner), offsets.get(owner)))
            self.tensors[at] = replace(self.tensors[at], stages=self.tensors[at].stages + stages)
        self.position |= {value: self.position[owner] for value, owner in lifetimes.storage.items()}
        for view, start in lifetimes.views.items():
            self.tensors.append(ex.Tensor(*spec_of(view), start, stages, self.position[view]))
            self.position[view] = len(self.tensors) - 1

    def anew(self, ops: Sequence[Operation | Transfer]) -> dict[SSAValue, int]:
        """The positions for one more run of these ops. What they make in the arena is other tensors
        at the same places, so that each tensor is written once.
        """
        calls = [op for op in ops if isinstance(op, Operation)]
        kept = {self.position[op.operands[n]] for op in calls for n in updated_by(op)}
        copies: dict[int, int] = {}
        for at in (self.position[value] for op in calls for value in op.results):
            tensor = self.tensors[at]
            if tensor.base in copies:
                tensor = replace(tensor, base=copies[tensor.base])
            elif tensor.base is not None or tensor.offset is None or at in kept:
                continue
            copies[at] = len(self.tensors)
            self.tensors.append(tensor)
        return {value: copies.get(at, at) for value, at in self.position.items()}


def _all_steps(
    functions: list[func.FuncOp], sources: _Sources, table: _Tensors
) -> Iterator[ex.Launch | ex.Collective]:
    """What follows the microbatches reads the tensors of the last."""
    runs = _runs(functions)
    for microbatch, ops in enumerate(runs):
        tensor = table.anew(ops) if microbatch < len(runs) - 2 else table.position
        numbered = cache(partial(_substituted, values={MICROBATCH: microbatch}))
        for step in (step for op in ops for step in _steps(op, sources, tensor)):
            if isinstance(step, ex.Launch) and microbatch < len(runs) - 1:
                step = replace(step, kernel=numbered(step.kernel))
            yield step


def _on_stage(size: Size, stage: int | None, count: int) -> Size:
    """The size on the workers of that stage, and zero on the others."""
    if stage is None:
        return size
    distance = rank(STAGE_AXIS, count) - stage
    return size * (1 - minimum(maximum(distance, -distance), 1))


def _in_order(ports: list[_Port]) -> list[_Port]:
    """A pipeline's inputs or results as the caller sees them, each once."""
    numbered = {number(attributes, PORT): (name, v, attributes) for name, v, attributes in ports}
    return ports if None in numbered else [numbered[n] for n in range(len(numbered))]


def assemble(module: ModuleOp, target: Target) -> ex.Executable:
    """The module must be in the local view, with only calls and collectives in its graphs."""
    functions, mesh, kernels = entry_functions(module), mesh_of(module), Kernels(module)
    whole = mesh if stage_of(functions[0]) is None else pipeline_mesh(module) or mesh
    table, arenas = _Tensors(), []
    for function in functions:
        lifetimes = Lifetimes(function, kernels)
        (arena,) = _sizes(function.attributes.get(ARENA)) or (0,)
        _check_plan(function, lifetimes, arena)
        table.add(function, lifetimes)
        arenas.append(_on_stage(arena, stage_of(function), len(functions)))

    def port(name: str, value: SSAValue, attributes: dict[str, Attribute]) -> ex.Port:
        layout = whole_layout(value.type, attributes, mesh)
        bound, given = next(iter(_sizes(attributes.get(BOUND))), None), attributes.get(FAULTS)
        faults = tuple(each.data for each in given) if isinstance(given, ArrayAttr) else ()
        return ex.Port(name, layout, table.position[value], bound, faults)

    given = [p for f in functions for p in parameters(f) if ACCUMULATOR not in p.attributes]
    for p in given:
        if LINK in p.attributes:
            raise CompileError("the stages are not connected; run connect-stages first")
        if p.role != "input" and any(
            n.leaf.kind == "symbol" for n in leaves(*spec_of(p.value).shape)
        ):
            raise CompileError(f'the {p.role} "{p.name}" needs a shape without symbols')
    inputs = _in_order([(p.name, p.value, p.attributes) for p in given if p.role == "input"])
    returned = (zip(return_op(f).operands, result_attributes(f), strict=True) for f in functions)
    results = _in_order([("", value, a) for pairs in returned for value, a in pairs])
    requires = (size for f in functions for size in _sizes(f.attributes.get(REQUIRES)))
    steps = tuple(_all_steps(functions, _Sources(kernels, target), table))
    return ex.Executable(
        whole,
        target.name,
        tensors=tuple(table.tensors),
        inputs=tuple(port(*each) for each in inputs),
        weights=tuple(
            ex.Weight(recipe_of(p, mesh), table.position[p.value])
            for p in given
            if p.role == "weight"
        ),
        states=tuple(port(p.name, p.value, p.attributes) for p in given if p.role == "state"),
        outputs=tuple(
            port(f"output.{n}", v, a) for n, (_, v, a) in enumerate(results) if CHECK not in a
        ),
        checks=tuple(port("a computed index", v, a) for _, v, a in results if CHECK in a),
        steps=steps,
        arena_bytes=total(arenas),
        requires=tuple(requires),
        left_as_floats=tuple(left_as_floats(module).items()),
        gpu=target.hardware if isinstance(target.hardware, Gpu) else None,
        cpu=target.hardware if isinstance(target.hardware, Cpu) else None,
    )
